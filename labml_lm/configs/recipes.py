"""Which recipe a config follows, and whether its keys fit together. Nothing here reads the corpus, but `auto`."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from .. import processes
from ..errors import UserError, did_you_mean, import_extra, one_of
from ..labml_fixes import internal
from ..text.files import find_files
from ..text.subwords import MIN_VOCAB_SIZE
from . import presets
from .base import NOT_SET, CheckedConfigs, is_ours, option_names
from .optimizer import DEFAULTS
from .presets import LENGTHS, PRESETS, Recipe

PATH_KEYS = ("text", "valid_text", "test_text", "source", "target", "valid_source", "valid_target")
_LABML_NN = {"learning_rate": 0.01, "weight_decay": 0.0, "betas": (0.9, 0.999), "momentum": 0.5}
_LABML_NN_RECIPE: Recipe = {"optimizer.optimizer": "Adam"} | {
    f"optimizer.{name}": _LABML_NN | {"warmup": warmup}
    for name, warmup in {"Adam": 0, "SGD": 0, "AdamW": 2000, "Noam": 2000}.items()
}


def is_pretrained(value: Any) -> bool:
    return isinstance(value, str) and value.startswith("hf:")


class RecipeConfigs(CheckedConfigs):
    _has_default_preset = True
    _is_loading = False  # a saved run, whose corpus may be gone
    _saved: Path | None = None  # the folder of the run that this goes on with, or loads
    _automatic: Recipe | None = None  # what `auto` chose
    _earlier: Recipe | None = None  # all that it chose before torchrun restarted this job

    def _own(self, name: str, otherwise: Any = None) -> Any:
        """The user's value for a key, whatever a preset says."""
        value = self._chosen(name)
        return otherwise if value is NOT_SET else value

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
        return "auto" if by_time and self._model_kind() == "transformer" else "small"

    def _has_words(self) -> bool:
        """Whether the tokenizer's name promises a large vocabulary."""
        tokenizer = self._setting("tokenizer")
        return tokenizer in ("bpe", "whitespace", "basic_english") or is_pretrained(tokenizer)

    def _recipe(self, base: Recipe | None = None) -> Recipe:
        """The preset, as it applies to this model, objective and kind of data."""
        name, kind = self._preset_name(), self._model_kind()
        if name is None:
            return _LABML_NN_RECIPE | ({"seq_len": 1024} if self._is_pairs() else {})
        if self._earlier:
            return self._earlier
        recipe = base or PRESETS.get(name) or self._automatic or PRESETS["small"]
        recipe = presets.for_words(recipe) if self._has_words() else recipe
        recipe = presets.for_diffusion(recipe) if self._own("objective") == "diffusion" else recipe
        recipe = presets.for_pairs(recipe) if self._is_pairs() else recipe
        recipe = recipe if kind == "transformer" else presets.for_other_model(recipe, kind)
        if name == "auto":
            recipe = recipe | {"batch_size": max(recipe["batch_size"], self._own("accumulation_steps", 1))}
        return recipe if self._own("tokenizer") == "bpe" else recipe | {"vocab_size": None}

    def _fallback(self, name: str) -> Any:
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
        if name == "train_loader" and self._is_pairs():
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

    def _problems(self, has_others: bool = False) -> list[str]:
        problems = super()._problems()
        return problems or [*self._name_problems(), *self._file_problems(), *self._fit_problems(has_others)]

    def _name_problems(self) -> Iterator[str]:
        for name, is_object in (("model", lambda value: hasattr(value, "state_dict")), ("tokenizer", callable)):
            value = self._setting(name)
            if (
                not is_pretrained(value)
                and not is_object(value)
                and not (isinstance(value, str) and value in internal(self, "options")[name])
            ):
                yield from one_of([*option_names(self, name), "hf:NAME"], **{name: str(value)[:60]})
        needed = ("optimizer", "objective", "samples", "device", "loss_func", "train_loader", "valid_loader")
        yield from (
            f"{name} is empty. Give it a value, or leave it out." for name in needed if self._setting(name) is None
        )
        for writer in () if self._is_loading else self._setting("writers"):
            try:
                import_extra(writer, writer)
            except UserError as error:
                yield str(error)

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

    def _file_problems(self) -> Iterator[str]:
        for name, value in ({} if self._is_loading else self._paths()).items():
            if not value or not all(
                isinstance(each, str | os.PathLike) for each in (value if isinstance(value, list | tuple) else [value])
            ):
                yield f"{name} must be a file, a folder, a glob or a list of those, not {str(value)[:60]!r}."
                continue
            try:
                find_files(value)
            except UserError as error:
                hint = did_you_mean(str(value), option_names(self, name)) if "Did you mean" not in str(error) else ""
                yield f"{name}: {error}{hint}"

    def _fit_problems(self, has_others: bool) -> Iterator[str]:
        get, kind, is_diffusion = self._setting, self._model_kind(), self._setting("objective") == "diffusion"
        if (
            kind == "transformer"
            and get("d_model") % (2 * get("n_heads"))
            and not (has_others and not self._own("n_heads"))
        ):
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
        for first, second in (("source", "target"), ("valid_source", "valid_target")):
            if (get(first) is None) != (get(second) is None):
                yield f"{first} and {second} go together, and one is missing."
        if self._is_pairs() and get("text") in ("python_docs", "tiny_shakespeare"):
            yield f"text={get('text')} has no pairs. With source and target, leave `text` out, or name a table."
        if not self._is_pairs() and get("valid_source"):
            yield "valid_source needs source and target."
        if not self._is_pairs() and get("text") is None:
            yield "text cannot be None, unless source and target are files."
        if self._is_pairs() and get("train_loader") == "sequential_train_loader":
            yield "Pairs do not follow one another, so train_loader cannot be sequential."
        if is_diffusion and kind == "lstm":
            yield "Diffusion needs a model that reads both ways, and the lstm does not. Use model=transformer."
        if is_diffusion and self._own("loss_func", "cross_entropy") != "cross_entropy":
            yield "Diffusion weights each token's loss, so it does not use loss_func. Override the `loss` hook instead."
        if kind == "pretrained" and not is_pretrained(get("tokenizer")):
            yield f"{get('model')} was trained with its own tokenizer, so leave `tokenizer` out."
        if self._preset_name() == "auto" and not self._saved and (kind != "transformer" or not get("max_seconds")):
            yield (
                "preset=auto sizes the built-in transformer to max_seconds. With another model or length, "
                "name a preset."
            )
        if not any(get(name) for name in LENGTHS):
            yield "The run has no length. Set epochs, max_steps or max_seconds."
        if processes.count() > 1 and self._overrides("step") and not self._is_loading:
            yield "An overridden `step` would not share its gradients between processes. Override `loss` instead."
