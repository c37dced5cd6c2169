"""Which recipe a config follows, and what it gives for the keys that the user has left open."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import UserError
from ..labml_fixes import internal
from ..pretrained import is_pretrained
from ..runs import PATH_KEYS, Run, find_run
from . import checks, presets
from .base import NOT_SET, CheckedConfigs, is_ours, option_names
from .optimizer import DEFAULTS
from .presets import LENGTHS, PRESETS, Recipe

_FURTHER_RATE = 0.3  # of the first run's: a full rate would undo much of what that run learnt
_LABML_NN = {"learning_rate": 0.01, "weight_decay": 0.0, "betas": (0.9, 0.999), "momentum": 0.5}
_LABML_NN_RECIPE: Recipe = {"optimizer.optimizer": "Adam"} | {
    f"optimizer.{name}": _LABML_NN | {"warmup": warmup}
    for name, warmup in {"Adam": 0, "SGD": 0, "AdamW": 2000, "Noam": 2000}.items()
}


def _further_recipe(origin: Run) -> Recipe:
    """The recipe that a run followed, to train its weights further."""
    names = [*PRESETS["base"], *LENGTHS, "dropout", "train_loader"]
    recipe = {name: origin.config[name] for name in names if name in origin.config and name != "vocab_size"}
    if "optimizer.learning_rate" in recipe:
        recipe["optimizer.learning_rate"] *= _FURTHER_RATE
    return recipe | {"optimizer.warmup": origin.config.get("optimizer.warmup") or None}


class RecipeConfigs(CheckedConfigs):
    _has_default_preset = True
    _shape_keys = (
        "objective",
        "model",
        "tokenizer",
        "d_model",
        "n_layers",
        "n_heads",
        "ff_ratio",
        "n_local_layers",
        "ngram_rows",
    )
    _is_loading = False  # a saved run, whose corpus may be gone
    _saved: Path | None = None  # the folder of the run that this goes on with, or loads
    _automatic: Recipe | None = None  # what `auto` chose
    _earlier: Recipe | None = None  # all that it chose before torchrun restarted this job
    _found_origin: Run | None = None

    def _own(self, name: str, otherwise: Any = None) -> Any:
        """The user's value for a key, whatever a preset says."""
        value = self._chosen(name)
        return otherwise if value is NOT_SET else value

    def _origin(self) -> Run | None:
        """The run that `init_from` names. One that has begun from it needs it no more."""
        name = self._own("init_from")
        if name is None or (self._saved and (self._is_loading or any(self._saved.glob("checkpoints/last.*")))):
            return None
        if self._found_origin is None:  # once, since `latest` will soon be this run
            self._found_origin = find_run(name, Run.can_load)
        return self._found_origin

    def _source_folder(self) -> Path | None:
        """The run that has this one's tokenizer: itself, or the one that it starts from."""
        origin = self._origin()
        return origin.path if origin else self._saved

    def _model_kind(self) -> str:
        """transformer, lstm, pretrained or own."""
        model = self._setting("model")
        option = internal(self, "options")["model"].get(model) if isinstance(model, str) else None
        return "pretrained" if is_pretrained(model) else model if option and is_ours(option.func) else "own"

    def _is_pairs(self) -> bool:
        return self._own("source") is not None

    def _preset_name(self) -> str | None:
        if (preset := self._own("preset")) or not self._has_default_preset:
            return preset
        by_time = self._own("max_seconds") or not any(self._own(name) for name in LENGTHS)
        return "auto" if by_time and self._model_kind() == "transformer" and not self._origin() else "small"

    def _has_words(self) -> bool:
        """Whether the tokenizer's name promises a large vocabulary."""
        tokenizer = self._setting("tokenizer")
        return tokenizer in ("bpe", "whitespace", "basic_english") or is_pretrained(tokenizer)

    def _recipe(self, base: Recipe | None = None) -> Recipe:
        """The preset, as it applies to this model, objective and kind of data."""
        name, kind = self._preset_name(), self._model_kind()
        if (origin := self._origin()) and not self._own("preset"):
            return _further_recipe(origin)
        if name is None:
            return _LABML_NN_RECIPE | ({"seq_len": 1024} if self._is_pairs() else {})
        if self._earlier:
            return self._earlier
        recipe = base or PRESETS.get(name) or self._automatic or PRESETS["small"]
        recipe = presets.for_words(recipe) if self._has_words() else recipe
        recipe = presets.for_diffusion(recipe) if self._setting("objective") == "diffusion" else recipe
        recipe = presets.for_pairs(recipe) if self._is_pairs() else recipe
        recipe = recipe if kind == "transformer" else presets.for_other_model(recipe, kind)
        if name == "auto":
            recipe = recipe | {"batch_size": max(recipe["batch_size"], self._own("accumulation_steps", 1))}
        # `auto` chooses once the text is tokenized, which is too late for the size of the vocabulary.
        return recipe if self._own("tokenizer") == "bpe" and name != "auto" else recipe | {"vocab_size": None}

    def _fallback(self, name: str) -> Any:
        if name in self._shape_keys and (origin := self._origin()):
            return origin.config.get(name, NOT_SET)
        if name == "objective":  # which the recipe depends on
            return NOT_SET
        if name == "model":  # in labml_nn's class it has no default, so the first option that was registered is it
            theirs = [own for own, option in internal(self, "options")[name].items() if not is_ours(option.func)]
            return theirs[0] if theirs and not self._has_default_preset else NOT_SET
        if name == "text":
            return None if self._is_pairs() else NOT_SET
        if name == "tokenizer":
            return self._setting("model") if self._model_kind() == "pretrained" else NOT_SET
        if name == "preset":
            return self._preset_name()
        if name in LENGTHS and any(self._own(each) for each in LENGTHS):  # the user's length replaces all others
            return (
                self._recipe().get("epochs")
                if name == "epochs" and self._automatic and not self._own("max_steps")
                else None
            )
        if name == "max_seconds" and self._preset_name() == "auto":
            return presets.DEFAULT_SECONDS
        if name == "max_steps" and self._preset_name() == "auto":
            return None
        if name == "decay_share" and self._optimizer_name() == "Noam":  # which is a schedule itself
            return 0.0
        if name == "train_loader" and self._is_pairs():  # which an LSTM's recipe would make sequential
            return NOT_SET
        return self._recipe().get(name, NOT_SET)

    def _optimizer_name(self) -> Any:
        nested = internal(self, "cached_configs").get("optimizer")
        if isinstance(nested, CheckedConfigs):
            return nested._setting("optimizer")
        return internal(self, "secondary_values").get("optimizer", {}).get("optimizer")

    def _flat(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Also reads `optimizer=AdamW` as `optimizer.optimizer=AdamW`."""
        values = super()._flat(values)
        name = values.get("optimizer")
        is_ours_or_mistaken = name in tuple(DEFAULTS) or not option_names(self, "optimizer")
        if isinstance(name, str) and name not in internal(self, "options")["optimizer"] and is_ours_or_mistaken:
            values["optimizer.optimizer"] = values.pop("optimizer")
        return values

    def _problems(self) -> list[str]:
        try:
            self._origin()
        except UserError as error:
            return [f"init_from: {error}"]
        return super()._problems() or checks.problems(self)

    def _paths(self) -> dict[str, Any]:
        """The keys that name files here, with their values."""
        paths = {name: value for name in PATH_KEYS if (value := self._setting(name)) is not None}
        text = paths.get("text")
        if (isinstance(text, str) and text in internal(self, "options")["text"]) or hasattr(text, "itos"):
            del paths["text"]
        elif text is not None:
            paths.pop("source", None), paths.pop("target", None)  # they are columns
        if "valid_text" in paths:
            paths.pop("valid_source", None), paths.pop("valid_target", None)
        return paths
