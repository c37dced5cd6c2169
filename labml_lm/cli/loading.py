"""From a command's arguments to a loaded model. A key that the command cannot use is refused."""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from .. import console
from ..caller import import_torch_for_good
from ..decoding.settings import Translating
from ..errors import UserError
from ..pretrained import is_pretrained
from ..retrieval.settings import Mixing
from ..runs import LOADING_KEYS, MODEL_KEYS, Run, find_run
from ..settings import Settings, setting
from ..text.reading import READ_KEYS
from .common import (
    is_setting,
    overrides_from,
    results_only,
    show_json,
    user_class,
)

if TYPE_CHECKING:
    from ..language_model import LanguageModel


@dataclasses.dataclass(frozen=True, kw_only=True)
class Loading(Settings):
    checkpoint: str = setting("best", "A run's best or last weights.")
    ensemble: Sequence[str] = setting((), "Another model to average with.")
    device: str | None = setting(None, "auto, cpu, cuda:N or mps.")
    precision: str | None = setting(None, "float32, the default, bfloat16 or int8.")
    traced: bool | None = setting(None, "Decode in ONNX Runtime from the start, or never. By default, once it pays.")
    user_module: str | None = setting(None, "FILE.py[:CLASS], where your own config class or options are.")


def usable_keys(
    arguments: list[str] | None, settings: dict[str, Any], usable: Iterable[str], *classes: Any
) -> dict[str, Any]:
    """The KEY=VALUE arguments, of which this command can use some. `classes` are its settings."""
    keys, usable = overrides_from(arguments or []), {*usable, *MODEL_KEYS}
    flags = {field.name for cls in (*classes, Mixing, Loading) for field in dataclasses.fields(cls)} | {"prompt"}
    for key in keys:
        if key in flags - usable:
            raise UserError(f"Write --{key.replace('_', '-')} VALUE here: KEY=VALUE sets the run's own keys.")
        if key in LOADING_KEYS and key not in usable:
            raise UserError(f"`{key}` would change nothing in this command, as it is called here.")
        if key in settings:
            raise UserError(f"`{key}` is given twice: as a flag, and as KEY=VALUE.")
    return keys


def reading_keys(
    arguments: list[str], settings: dict[str, Any], cls: Any, has_files: bool, of_corpus: Iterable[str]
) -> dict[str, Any]:
    """As `usable_keys`. With files, those that say how to read go into the settings. Else they are the run's."""
    keys = usable_keys(
        arguments, settings, (*READ_KEYS, "source", "target") if has_files else (*READ_KEYS, *of_corpus), cls
    )
    settings |= {key: keys.pop(key) for key in READ_KEYS if has_files and key in keys}
    return keys


def load_model(
    model: str,
    keys: dict[str, Any],
    settings: dict[str, Any],
    *checked: Any,
    is_fit: Callable[[Run], bool] = Run.can_load,
) -> LanguageModel:
    """Takes the flags of loading out of the settings, and refuses bad ones of the others before the model loads."""
    loading = Loading.taken_from(settings)
    for cls in checked:
        cls.taken_from(({"beams": 1} if cls is Translating else {}) | settings)
    overrides = {key: value for key in ("device", "precision") if (value := getattr(loading, key))} | keys
    models = [name if is_pretrained(name) else find_run(name, is_fit) for name in (model, *loading.ensemble)]
    wanted = models[0].stored["code"]["class"] if isinstance(models[0], Run) else None
    import_torch_for_good()
    from ..loading import load

    with results_only():
        cls = user_class(loading.user_module, wanted)
        lm = load(models, overrides, configs=cls, checkpoint=loading.checkpoint, traced=loading.traced)
    console.say(f"Using {lm.name}")
    return lm


def show_result(lm: LanguageModel, result: dict[str, Any]) -> None:
    show_json(result | {"model": {"name": lm.name, **lm.origin}})


def files_and_keys(arguments: list[str] | None) -> tuple[list[str], list[str]]:
    """The arguments that are files, and those that are KEY=VALUE."""
    from ..text.finding import find_files

    files = [each for each in arguments or [] if not is_setting(each)]
    find_files([file for file in files if file != "-"])
    return files, [each for each in arguments or [] if is_setting(each)]
