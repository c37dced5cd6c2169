"""What one config object stands for: the user's choices, the values that follow, and the runs that it builds on."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from functools import cached_property
from pathlib import Path
from typing import Any

from ..data_kinds import DataKind
from ..errors import UserError
from ..labml_fixes import Tables, is_ours
from ..models.predictors import transformers_in
from ..pretrained import from_pretrained, is_pretrained
from ..runs import PATH_KEYS, Run, find_run
from ..storage import to_json
from ..text.chats import holds_chats
from ..text.dataset import TextDataset
from ..text.finding import as_list
from ..text.reading import READ_KEYS, ReadOptions
from ..training.loop import Trainer
from ..training.step import Forward
from .base import CheckedConfigs, overrides, values_of
from .choices import BUILT_IN_MODELS, PARTS, Choices
from .presets import Recipe

Config = Any  # an `LMConfigs`. labml computes its keys as they are read, so no type checker could follow it.


class Resolution:
    """A key is read in one of two ways: `c.key` runs its option, and `values[key]` is what was written for it."""

    def __init__(self, c: Config) -> None:
        self.c, self.tables = c, Tables(c)
        self.saved: Run | None = None  # the run that this goes on with, or loads
        self.is_loading = False  # then its corpus may be gone
        self.automatic: Recipe | None = None  # what `preset=auto` chose
        self.speed = 0.0  # the tokens in a second that it measured for that, if it did
        self.is_choosing = False  # whether it is doing so now
        self.is_trial = False  # whether this is a copy, on which `auto` times a recipe
        self.is_sizable = False  # whether `auto` has found that it can size the user's own model
        self.optimizer_settings: dict[str, Any] = {}  # the dotted keys that went to a user's torch optimizer
        self.is_prepared = False  # these three are `assembly`'s
        self.forward: Forward | None = None
        self.trainer: Trainer
        self._origin: Run | None = None
        self._looked_at: dict[str, bool] = {}  # for `is_chat`, by the keys that say where to look

    @property
    def choices(self) -> Choices:
        own_models = [name for name, function in self.tables.options("model").items() if not is_ours(function)]
        if isinstance(nested := self.tables.nested.get("optimizer"), CheckedConfigs):
            optimizer = values_of(nested)["optimizer"]
        else:
            optimizer = self.tables.waiting.get("optimizer", {}).get("optimizer")
        chosen, origin = self.tables.chosen, self.origin
        extends = self.is_sizable or bool(transformers_in(self.tables.computed.get("model", chosen.get("model"))))
        return Choices(
            chosen,
            own_models,
            self.c._has_presets,
            origin.config if origin else None,
            optimizer,
            extends,
            self.is_sizable,
            self.is_chat,
        )

    @property
    def is_chat(self) -> bool:
        """Unless the user says, this looks at the first row of the text or, for pairs, at the model."""
        chosen = self.tables.chosen
        if "chat" in chosen:
            return bool(chosen["chat"])
        given = {name: chosen[name] for name in ("text", "source", "model", "objective", *READ_KEYS) if name in chosen}
        key = repr([each for each in given.items() if isinstance(each[1], str | list | tuple | os.PathLike)])
        if key not in self._looked_at:
            self._looked_at[key] = (
                self._has_messages(given) if given.get("source") is None else self._takes_chats(given)
            )
        return self._looked_at[key]

    def _has_messages(self, given: dict[str, Any]) -> bool:
        text: Any = given.get("text")
        if self.tables.option("text", text) or not all(isinstance(each, str | os.PathLike) for each in as_list(text)):
            return False
        written = {
            name: given[name] for name in READ_KEYS if name in given and not self.tables.option(name, given[name])
        }
        with suppress(LookupError):  # an encoding that there is not, which its own check will name
            return holds_chats(text, ReadOptions(**written))
        return False

    def _takes_chats(self, given: dict[str, Any]) -> bool:
        if origin := self.origin:
            is_of_pairs = origin.config.get("source") is not None and not origin.config["chat"]
            return not is_of_pairs and origin.config["objective"] != "diffusion"
        with suppress(UserError):  # loading the model will say what is wrong with it
            is_causal = is_pretrained(given.get("model")) and given.get("objective") != "diffusion"
            return is_causal and bool(from_pretrained("AutoTokenizer", given["model"]).chat_template)
        return False

    @property
    def values(self) -> Mapping[str, Any]:
        return values_of(self.c)

    @property
    def origin(self) -> Run | None:
        """The run that `init_from` names. One that has begun from it needs it no more."""
        name = self.tables.chosen.get("init_from")
        if name is None or (self.saved and (self.is_loading or self.saved.has_checkpoint("last"))):
            return None
        self._origin = self._origin or find_run(name, Run.can_load)  # once, since `latest` will soon be this run
        return self._origin

    @property
    def source_folder(self) -> Path | None:
        """The run that has this one's tokenizer: itself, or the one that it starts from."""
        return run.path if (run := self.origin or self.saved) else None

    @property
    def has_loss_hook(self) -> bool:
        """Whether the user's `loss` or `step` computes the loss."""
        return overrides(self.c, "loss") or overrides(self.c, "step")

    @property
    def is_built_in(self) -> bool:
        """Whether all of a step is our code."""
        return self.choices.model_kind in BUILT_IN_MODELS and not self.has_loss_hook

    @property
    def own_parts(self) -> list[str]:
        """The keys through which the model has got code of the user's."""
        values, tables = self.values, self.tables
        used = [name for name in PARTS if name in tables.computed and values[name] is not None]
        parts = [name for name in used if not ((option := tables.option(name, values[name])) and is_ours(option))]
        return ["model"] * (self.choices.model_kind == "own") + parts

    @property
    def checks_code(self) -> bool:
        """Whether the model should give what it gave when it was saved. A new value for a user's key may alter that."""
        before, given = self.saved.config if self.saved else {}, self.tables.in_dict
        keys = [name for name in before if "." not in name and (name not in self.c._rules or name == "seq_len")]
        is_same = all(to_json(given.get(name, before[name])) == to_json(before[name]) for name in keys)
        return is_same and not self.c.allow_code_change

    @cached_property
    def dataset(self) -> TextDataset:
        """`c.text`, which may be the user's own kind of object, as ours."""
        return TextDataset.adopt(self.c.text)

    @property
    def dataset_in_use(self) -> TextDataset | None:
        """None if the user's own loaders and model have never read the text."""
        return self.dataset if "text" in self.tables.computed else None

    @property
    def n_tokens_in_use(self) -> int:
        """Enough to try a model with. A user's own may never have read `n_tokens`."""
        return self.tables.computed.get("n_tokens", 2)

    @property
    def data(self) -> DataKind:
        choices = self.choices
        return choices.data(self.dataset, choices.objective, is_padded=not choices.is_from_transformers)

    @property
    def paths(self) -> dict[str, Any]:
        """The keys that name files here, with their values."""
        values = self.values
        paths = {name: values[name] for name in PATH_KEYS if values[name] is not None}
        text = paths.get("text")
        if self.tables.option("text", text) or hasattr(text, "itos"):
            del paths["text"]
        elif text is not None:
            paths.pop("source", None), paths.pop("target", None)  # they are columns
        if "valid_text" in paths:
            paths.pop("valid_source", None), paths.pop("valid_target", None)
        return paths

    @property
    def read_options(self) -> ReadOptions:
        return ReadOptions(**{name: getattr(self.c, name) for name in READ_KEYS})

    @property
    def new_read_keys(self) -> dict[str, Any]:
        """Those that differ from the run's own or, for a new run, from the defaults."""
        before = self.saved.config if self.saved else asdict(ReadOptions())
        return {name: value for name, value in asdict(self.read_options).items() if value != before[name]}


def resolution(c: Config) -> Resolution:
    if "_resolution" not in vars(c):
        c._resolution = Resolution(c)
    return c._resolution
