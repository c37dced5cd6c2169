"""Names of the form `hf:NAME`, and loading what they name through transformers."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .caller import environment
from .errors import UserError, first_line, import_extra


def is_pretrained(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("hf:")


@contextmanager
def quietly(transformers: Any) -> Iterator[None]:
    """Without transformers' notes and progress bars, which are afterwards as the caller had them."""
    logging = transformers.logging
    level, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if has_bars:
            logging.enable_progress_bar()


def positions_of(config: Any) -> int | None:
    """The most tokens that a model with this transformers config can read."""
    limits = [getattr(config.get_text_config(), name, None) for name in ("max_position_embeddings", "n_positions")]
    return next(filter(None, limits), None)


@contextmanager
def _loading(name: str) -> Iterator[Any]:
    os.environ.setdefault("USE_HUB_KERNELS", "NO")  # or transformers would download code for some layers, and run it
    transformers = import_extra("transformers", "hf")
    try:
        # Given a model with no safetensors weights, transformers would ask the hub to open a request to convert them.
        with quietly(transformers), environment(DISABLE_SAFETENSORS_CONVERSION="1"):
            yield transformers
    except Exception as error:  # the hub, the file readers and the model classes each raise their own kinds
        reason = first_line(error)
        raise UserError(f"Cannot load {name}, which must be a model on the hub or a folder: {reason}") from error


def from_pretrained(auto_class: str, name: str, **arguments: Any) -> Any:
    """Load a part of the Hugging Face model `hf:NAME`, from the hub or a folder, without running code from it."""
    with _loading(name) as transformers:
        location = name.removeprefix("hf:")
        return getattr(transformers, auto_class).from_pretrained(location, trust_remote_code=False, **arguments)


def newest_commit(name: str) -> str:
    """Of a model on the hub. The cache of downloads has each commit's files in a folder of that name."""
    with _loading(name) as transformers:
        return os.path.basename(
            os.path.dirname(transformers.utils.cached_file(name.removeprefix("hf:"), "config.json"))
        )
