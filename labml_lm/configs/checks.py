"""Whether a config's names and files exist, and whether its keys fit together. Nothing here reads the corpus."""

import os
from collections.abc import Iterator
from typing import Any

from .. import processes
from ..errors import UserError, did_you_mean, import_extra, one_of
from ..labml_fixes import internal
from ..pretrained import is_pretrained
from ..text.builtin import NAMES
from ..text.finding import as_list, find_files
from ..text.subwords import MIN_VOCAB_SIZE
from .base import option_names
from .presets import LENGTHS


def problems(c: Any) -> list[str]:
    return [*_origin_problems(c)] or [*_name_problems(c), *_file_problems(c), *_fit_problems(c)]


def _origin_problems(c: Any) -> Iterator[str]:
    if not (origin := c._origin()):
        return
    for name in (*c._shape_keys, "vocab_size", "min_count"):
        if name in origin.config and c._own(name, origin.config[name]) != origin.config[name]:
            yield f"init_from keeps the shape and the tokenizer of its run, which has {name}={origin.config[name]}."
    for name in {"model", "tokenizer"} & {*origin.stored["code"]["from_class"], *origin.stored["code"]["objects"]}:
        if c._own(name) is None and origin.config.get(name) not in internal(c, "options")[name]:
            yield f"The run of init_from took its {name} from your own code. Give the same `{name}` here."
    if c._own("preset") == "auto":
        yield "preset=auto chooses a shape, and init_from has one already. Leave `preset` out."


def _name_problems(c: Any) -> Iterator[str]:
    for name, is_object in (("model", lambda value: hasattr(value, "state_dict")), ("tokenizer", callable)):
        value = c._setting(name)
        if (
            not is_pretrained(value)
            and not is_object(value)
            and not (isinstance(value, str) and value in internal(c, "options")[name])
        ):
            yield from one_of([*option_names(c, name), "hf:NAME"], **{name: str(value)[:60]})
    needed = ("optimizer", "objective", "samples", "device", "loss_func", "train_loader", "valid_loader")
    yield from (f"{name} is empty. Give it a value, or leave it out." for name in needed if c._setting(name) is None)
    for writer in () if c._is_loading else c._setting("writers"):
        try:
            import_extra(writer, writer)
        except UserError as error:
            yield str(error)


def _file_problems(c: Any) -> Iterator[str]:
    for name, value in ({} if c._is_loading else c._paths()).items():
        if not value or not all(isinstance(each, str | os.PathLike) for each in as_list(value)):
            yield f"{name} must be a file, a folder, a glob or a list of those, not {str(value)[:60]!r}."
            continue
        try:
            find_files(value)
        except UserError as error:
            hint = did_you_mean(str(value), option_names(c, name)) if "Did you mean" not in str(error) else ""
            yield f"{name}: {error}{hint}"


def _fit_problems(c: Any) -> Iterator[str]:
    get, kind, is_diffusion = c._setting, c._model_kind(), c._setting("objective") == "diffusion"
    if kind == "transformer" and get("d_model") % (2 * get("n_heads")):
        yield (
            f"d_model ({get('d_model')}) must be a multiple of twice n_heads ({get('n_heads')}): "
            "rotary positions turn pairs."
        )
    if get("accumulation_steps") > get("batch_size"):
        yield (
            f"accumulation_steps ({get('accumulation_steps')}) cannot be more than batch_size "
            f"({get('batch_size')}), which it divides up."
        )
    if get("tokenizer") == "bpe" and (get("vocab_size") or MIN_VOCAB_SIZE) < MIN_VOCAB_SIZE:
        yield f"vocab_size must be at least {MIN_VOCAB_SIZE} for bpe, which has a token for every byte."
    if (get("tokenizer") == "byte" or is_pretrained(get("tokenizer"))) and not c._saved:
        for name in filter(c._own, ("vocab_size", "min_count")):
            yield f"tokenizer={get('tokenizer')} has a fixed vocabulary, so `{name}` cannot bound it. Leave that out."
    for first, second in (("source", "target"), ("valid_source", "valid_target")):
        if (get(first) is None) != (get(second) is None):
            yield f"{first} and {second} go together, and one is missing."
    if c._is_pairs() and get("text") in NAMES:
        yield f"text={get('text')} has no pairs. With source and target, leave `text` out, or name a table."
    if not c._is_pairs() and get("valid_source"):
        yield "valid_source needs source and target."
    if not c._is_pairs() and get("text") is None:
        yield "text cannot be None, unless source and target are files."
    if c._is_pairs() and get("train_loader") == "sequential_train_loader":
        yield "Pairs do not follow one another, so train_loader cannot be sequential."
    if is_diffusion and kind == "lstm":
        yield "Diffusion needs a model that reads both ways, and the lstm does not. Use model=transformer."
    if is_diffusion and c._own("loss_func", "cross_entropy") != "cross_entropy":
        yield "Diffusion weights each token's loss, so it does not use loss_func. Override the `loss` hook instead."
    if kind == "pretrained" and not is_pretrained(get("tokenizer")):
        yield f"{get('model')} was trained with its own tokenizer, so leave `tokenizer` out."
    if c._preset_name() == "auto" and not c._saved and (kind != "transformer" or not get("max_seconds")):
        yield (
            "preset=auto sizes the built-in transformer to max_seconds. With another model or length, name a preset."
        )
    if not any(get(name) for name in LENGTHS):
        yield "The run has no length. Set epochs, max_steps or max_seconds."
    if processes.count() > 1 and c._overrides("step") and not c._is_loading:
        yield "An overridden `step` would not share its gradients between processes. Override `loss` instead."
