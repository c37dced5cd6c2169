"""The way back from a run's folder to a config: to resume the run, or to load its model."""

import copy
import json
from dataclasses import dataclass, replace
from typing import Any

from torch import nn

from ..errors import UserError, refuse
from ..labml_fixes import Tables, is_ours
from ..language_model import LanguageModel
from ..runs import LOADING_KEYS, Run
from ..storage import to_json
from ..text.dataset import RunText
from ..text.opening import Opener
from ..training.checkpoints import load_weights, read_checkpoint, refuse_changed_code
from .base import overrides as overrides_hook
from .keys import LMConfigs, NLPAutoRegressionConfigs
from .presets import LENGTHS, layered
from .resolution import Config, resolution
from .stored import HOOKS, NEEDED_TO_LOAD, absolute, is_json, saved_tokenizer

_OF_TRAINING = ("optimizer", "device", "samples", "writers")  # not rebuilt on loading. The device is this machine's.


def reopen(run: Run, cls: type | None, overrides: dict[str, Any], is_loading: bool) -> tuple[Config, dict[str, Any]]:
    """A config object for a saved run, and the values to give it."""
    code = run.stored["code"]
    c = (cls or (NLPAutoRegressionConfigs if code["base"] == "NLPAutoRegressionConfigs" else LMConfigs))()
    r, overrides = resolution(c), c._flat(overrides)
    r.saved, r.is_loading = run, is_loading
    _require_code(c, run, overrides)
    dropped = {*_OF_TRAINING, *(set(code["from_class"]) - NEEDED_TO_LOAD if cls is None else ())} if is_loading else ()
    kept = r.tables.types.keys() - dropped
    values = {name: value for name, value in run.config.items() if name.partition(".")[0] in kept}
    values |= {"stop_after_steps": None, "allow_code_change": False}
    return c, dict.fromkeys(LENGTHS) | layered(values, overrides)


def _require_code(c: Config, run: Run, overrides: dict[str, Any]) -> None:
    r, code = resolution(c), run.stored["code"]

    def missing(names: list[str]) -> list[str]:
        needed = [name for name in names if not r.is_loading or name in NEEDED_TO_LOAD]
        return [name for name in needed if name not in overrides and name not in r.tables.chosen]

    def is_supplied(name: str) -> bool:
        return overrides_hook(c, name) if name in HOOKS else bool(r.tables.option(name, run.config.get(name)))

    if names := [name for name in missing(code["from_class"]) if not is_supplied(name)]:
        remedy = "Import your options first" if code["class"] == code["base"] else f"Pass configs={code['class']}"
        raise UserError(
            f"This run took its {', '.join(names)} from your own code, and a run holds no code. "
            f"{remedy} in Python, or give --user-module FILE.py to the command."
        )
    if names := missing(code["objects"]):
        raise UserError(
            f"This run was given a Python object as {names[0]}, and a run holds no code. Pass it again: {names[0]}=..."
        )


def _new_values(c: Config, overrides: dict[str, Any]) -> dict[str, Any]:
    """The overrides as the config has parsed them."""
    r, values = resolution(c), {}
    for name, given in c._flat(overrides).items():
        parent, _, inner = name.partition(".")
        values[name] = r.tables.waiting.get(parent, {}).get(inner, given) if inner else r.tables.in_dict[name]
    return values


def refuse_changes(c: Config, run: Run, overrides: dict[str, Any]) -> None:
    """Some keys define the model or the order of the data, and stay as they are."""
    problems = []
    for name, value in _new_values(c, overrides).items():
        parent, _, inner = name.rpartition(".")
        rules = c._nested.get(parent, c)._rules.get(inner)
        is_free = resolution(c).is_loading and name in ("seq_len", "batch_size", "seed", "shuffle_documents")
        is_free |= name == "model" and bool(run.config["lora_rank"])  # it may have moved, and its revision is checked
        if rules and rules.is_fixed and not is_free and run.config.get(name, value) != value:
            problems.append(
                f"{name} cannot change: this run was trained with {name}={run.config[name]}. Start a new run for that."
            )
    refuse(problems)


def _refuse_unused(c: Config, run: Run, overrides: dict[str, Any]) -> None:
    """Most keys shape the training alone. A loaded model refuses another value for one, which would change nothing."""
    r, code, problems = resolution(c), run.stored["code"], []
    reads_any_key = r.own_parts or "text" in code["from_class"]
    our_keys = Tables(next(cls for cls in type(c).__mro__ if is_ours(cls))()).types
    for name, value in _new_values(c, overrides).items():
        parent = name.partition(".")[0]
        is_ours_alone = parent in our_keys and not (reads_any_key and parent in r.tables.computed)
        is_same = is_json(value) and name in run.config and run.config[name] == json.loads(to_json(value))
        is_needed = name in (*code["objects"], *NEEDED_TO_LOAD)
        if is_ours_alone and parent not in LOADING_KEYS and not is_same and not is_needed:
            problems.append(f"`{name}` is a key of training, and would change nothing in a model that is loaded.")
    refuse(problems)


@dataclass(frozen=True)
class LoadedRun:
    """A run's config, with the weights of one of its checkpoints in its model."""

    c: Config
    run: Run
    checkpoint: str
    progress: dict[str, Any]  # of the loop, at that checkpoint

    @property
    def step(self) -> int:
        return self.progress["steps"]

    @property
    def name(self) -> str:
        return (
            f"run {self.run.id[:8]} of {self.run.path.parent.name} ({self.checkpoint} checkpoint, step {self.step:,})"
        )

    @property
    def has_own_code(self) -> bool:
        return bool(resolution(self.c).own_parts)

    def language_model(self) -> LanguageModel:
        c, r, run = self.c, resolution(self.c), self.run
        shares = (run.read or {}).get("repeated_shares", {})
        text = RunText(r.dataset, run.stored["checksums"], shares, r.new_read_keys)
        for split in text.checksums if self._has_moved_corpus() else ():
            text.tokens(split)  # it must be the same one
        columns = (c.source, c.target) if c.source and "text" in r.paths else None
        origin = {"run": run.run, "checkpoint": self.checkpoint, "step": self.step}
        opener = Opener(r.read_options, columns, r.new_read_keys, c.chat)
        return replace(c.lm, name=self.name, origin=origin, run_text=text, opener=opener)

    def _has_moved_corpus(self) -> bool:
        paths, before = resolution(self.c).paths, self.run.config
        names = paths.keys() - {"test_text"}
        return any(before.get(name) is None or absolute(before[name]) != absolute(paths[name]) for name in names)


def load_run(run: Run, cls: type | None, checkpoint: str, overrides: dict[str, Any]) -> LoadedRun:
    tensors, header = read_checkpoint(run.path, checkpoint)
    if not (run.path / "tokenizer.json").exists():
        raise UserError(f"{run.path} has no tokenizer.json, so it cannot read or write text.")
    # The caller's modules may go on training.
    overrides = {name: copy.deepcopy(each) if isinstance(each, nn.Module) else each for name, each in overrides.items()}
    c, values = reopen(run, cls, overrides, is_loading=True)
    c._set_values(values)
    refuse_changes(c, run, overrides)
    r = resolution(c)
    if c.text is not r.dataset and r.dataset.itos != saved_tokenizer(run.path, list).itos:
        raise UserError("Your `text` option now gives another vocabulary than the one that this run was trained with.")
    load_weights(c.model, tensors)
    c.model.eval()
    _refuse_unused(c, run, overrides)
    if r.checks_code:
        refuse_changed_code(c.model, header)
    if r.choices.has_lora:
        c.model.merge_adapters()
    return LoadedRun(c, run, header["which"], header["progress"])
