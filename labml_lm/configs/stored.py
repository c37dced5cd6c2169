"""A config as a run's folder holds it, and the way back from there."""

import glob
import json
import os
import platform
import shlex
import time
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from .. import __version__
from ..errors import UserError, refuse
from ..labml_fixes import commit, internal
from ..migrations import read_config, read_tokenizer
from ..runs import LOADING_KEYS, Run
from ..storage import atomic_folder, to_json, write_json
from ..text.finding import as_list
from ..text.reading import READ_KEYS
from ..text.tokenizers import Tokenizer, restore_tokenizer
from .base import NOT_SET, CheckedConfigs, is_ours
from .presets import LENGTHS

_HOOKS = ("init", "loss", "step", "sample", "other_metrics")
NEEDED_TO_LOAD = {"model", "tokenizer", "text"}


def _is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(name, str) and _is_json(inner) for name, inner in value.items())
    return all(map(_is_json, value)) if isinstance(value, list | tuple) else isinstance(value, str | int | float | None)


def _absolute(location: Any) -> Any:
    if isinstance(location, list | tuple):
        return [_absolute(each) for each in location]
    path = Path(location).expanduser()
    return os.path.abspath(path) if os.path.exists(path) else str(Path(glob.escape(os.getcwd()), path))


def _values(conf: Any) -> dict[str, Any]:
    """Each key's value: for an option, its name; for one of our unnamed ones, what it gave."""
    values = {}
    for name in internal(conf, "types"):
        if isinstance(conf, CheckedConfigs):
            value = conf._setting(name)
            is_inherited = name not in conf._keys and conf._chosen(name) is NOT_SET
            option = internal(conf, "options").get(name, {}).get(value) if isinstance(value, str) else None
            if option and is_ours(option.func) and value.startswith("_"):
                value = internal(conf, "cached").get(name, NOT_SET)
            if is_inherited:
                continue
        else:  # a user's own nested config, which its option fills in again
            value = internal(conf, "values_override").get(name, NOT_SET)
        if _is_json(value):
            values[name] = value
    for name, nested in internal(conf, "cached_configs").items():
        values |= {f"{name}.{inner}": value for inner, value in _values(nested).items()}
    return values


def resolved(c: Any) -> dict[str, Any]:
    """Every key that JSON can hold, with paths that do not depend on the working directory."""
    values = _values(c) | {name: _absolute(value) for name, value in c._paths().items()}
    if isinstance(c._setting("device"), torch.device):
        values["device"] = str(c.device)
    if origin := c._origin():
        values["init_from"] = str(origin.path)
    if c.samples.save_dir:
        values["samples.save_dir"] = os.path.abspath(Path(c.samples.save_dir).expanduser())
    return values


def has_moved_corpus(c: Any, run: Run) -> bool:
    """Whether the paths of the training or the validation text differ from the run's."""
    paths = {name: _absolute(value) for name, value in c._paths().items() if name != "test_text"}
    return any(run.config.get(name) is None or _absolute(run.config[name]) != paths[name] for name in paths)


def _checksums(c: Any) -> dict[str, int]:
    text = c._dataset()
    return {split: tokens.checksum for split, tokens in text.tokenized().items()} if text else {}


def _read(c: Any) -> dict[str, Any] | None:
    if not (text := c._dataset()):
        return None
    tokens = {split: len(own) for split, own in text.tokenized().items()}
    return asdict(text.report) | {"tokens": tokens, "repeated_shares": c._repeated_shares()}


def _versions() -> dict[str, str]:
    return {"labml_lm": __version__, "torch": str(torch.__version__), "python": platform.python_version()}


def given_keys(c: Any) -> list[str]:
    """The keys that the user set: when the run began, or on resuming it."""
    config = c._resolved()
    if c._saved:
        before = read_config(c._saved)
        return [
            name
            for name in config
            if name in before["given"] or before["config"].get(name) != json.loads(to_json(config[name]))
        ]
    nested = [
        f"{name}.{inner}"
        for name, own in internal(c, "cached_configs").items()
        for inner in internal(own, "values_override")
    ]
    return [
        name for name in config if name in nested or (name in internal(c, "types") and c._chosen(name) is not NOT_SET)
    ]


def write(c: Any, folder: Path) -> None:
    config, given = c._resolved(), {**internal(c, "values"), **internal(c, "values_override")}
    if text := c._dataset():
        write_json(folder / "tokenizer.json", text.tokenizer.state(), indent=None)
    if c._model_kind() == "pretrained" and not (folder / "huggingface").exists():
        with atomic_folder(folder / "huggingface") as partial:
            c.model.save(partial, with_weights=False)
    # What only the user's code can give: hooks, options and objects of a subclass, and objects that were passed in.
    objects = [name for name in given if name not in config and name not in c._set_by_init]
    from_class = [hook for hook in _HOOKS if c._overrides(hook)]
    for name in internal(c, "cached"):
        value = c._chosen(name)
        option = internal(c, "options").get(name, {}).get(value) if isinstance(value, str) else None
        if (option and not is_ours(option.func)) or (value is not NOT_SET and name not in given and name not in config):
            from_class.append(name)
    base = next(cls for cls in type(c).__mro__ if is_ours(cls)).__name__
    code = {"class": type(c).__qualname__, "base": base, "from_class": from_class, "objects": objects}
    made_with = read_config(folder)["made_with"] if c._saved else []
    made_with += [] if (now := _versions() | commit()) in made_with else [now]
    facts = {"checksums": _checksums(c), "read": _read(c), "started_at": time.time(), "made_with": made_with}
    write_json(folder / "config.json", {"config": config, "given": given_keys(c), "code": code, **facts})


def check_corpus(c: Any, folder: Path) -> None:
    before = read_config(folder)
    for split, checksum in _checksums(c).items():
        if before["checksums"].get(split, checksum) != checksum:
            older = "" if before["read"] else ", or the older version that began the run misread it or split it"
            paths = [(name, each) for name, value in c._paths().items() for each in as_list(value)]
            names = [
                name for name in (*READ_KEYS, "source", "target") if name in before["given"] and name not in c._paths()
            ]
            keys = [("init_from", folder), *paths, *((name, c._setting(name)) for name in names)]
            raise UserError(
                f"The corpus has changed since this run began ({c._dataset().corpus(split).name}){older}, so the run "
                "cannot go on exactly. It is as it was. Restore the text, or point to a copy of it with text=PATH. "
                "To train these weights on the text as it reads now, start a new run from them:\n"
                f"  labml-lm train {shlex.join(f'{name}={value}' for name, value in keys)}"
            )


def saved_tokenizer(folder: Path, split: Any, checks_code: bool = False) -> Tokenizer:
    tokenizer = restore_tokenizer(state := read_tokenizer(folder), split)
    if checks_code and state.get("probe") and tokenizer.state()["probe"] != state["probe"]:
        raise UserError(
            "The tokenizer's code has changed since the run was trained: it now cuts a text in another way. "
            "Restore the code or, if the change is meant, set allow_code_change=true."
        )
    return tokenizer


def reopen(run: Run, cls: type | None, overrides: dict[str, Any], is_loading: bool) -> tuple[Any, dict[str, Any]]:
    """A config object for a saved run, and the values to give it."""
    from . import trainer

    code = run.stored["code"]
    conf = (cls or getattr(trainer, code["base"] if code["base"] == "NLPAutoRegressionConfigs" else "LMConfigs"))()
    conf._saved, conf._is_loading = run.path, is_loading
    overrides = conf._flat(overrides)

    def missing(names: list[str]) -> list[str]:
        return [name for name in names if name not in overrides and (not is_loading or name in NEEDED_TO_LOAD)]

    def is_supplied(name: str) -> bool:
        if name in _HOOKS:
            return conf._overrides(name)
        return name in internal(conf, "types") and (
            run.config.get(name) in internal(conf, "options").get(name, {}) or conf._chosen(name) is not NOT_SET
        )

    if names := [name for name in missing(code["from_class"]) if not is_supplied(name)]:
        raise UserError(
            f"This run took its {', '.join(names)} from your own code ({code['class']}), and a run holds no code. "
            f"Pass configs={code['class']} in Python, or --user-module FILE.py to the command."
        )
    if names := [name for name in missing(code["objects"]) if conf._chosen(name) is NOT_SET]:
        raise UserError(
            f"This run was given a Python object as {names[0]}, and a run holds no code. Pass it again: {names[0]}=..."
        )
    values = {name: value for name, value in run.config.items() if name.partition(".")[0] in internal(conf, "types")}
    if is_loading:  # nothing of the training is rebuilt, and the device is this machine's
        dropped = (
            "optimizer",
            "device",
            "samples",
            "writers",
            *(set(code["from_class"]) - NEEDED_TO_LOAD if cls is None else ()),
        )
        values = {name: value for name, value in values.items() if name.partition(".")[0] not in dropped}
    if any(name in overrides for name in LENGTHS):
        values |= dict.fromkeys(LENGTHS)
    return conf, values | {"stop_after_steps": None, "allow_code_change": False} | overrides


def refuse_changes(conf: Any, run: Run, overrides: dict[str, Any]) -> None:
    """Some keys define the model or the order of the data, and stay as they are."""
    problems = []
    for name in conf._flat(overrides):
        parent, _, inner = name.rpartition(".")
        rules = conf._nested.get(parent, conf)._keys.get(inner)
        value = internal(conf, "secondary_values").get(parent, {}).get(inner) if parent else conf._setting(name)
        is_free = conf._is_loading and name in ("seq_len", "batch_size", "seed", "shuffle_documents")
        if rules and rules.is_fixed and not is_free and run.config.get(name, value) != value:
            problems.append(
                f"{name} cannot change: this run was trained with {name}={run.config[name]}. Start a new run for that."
            )
    refuse(problems)


def refuse_unused(conf: Any, run: Run, overrides: dict[str, Any]) -> None:
    """Most keys shape the training alone. A loaded model refuses another value for one, which would change nothing."""
    is_own = conf._model_kind() == "own" or "text" in run.stored["code"]["from_class"]  # it may read any key
    ours, problems = next(cls for cls in type(conf).__mro__ if is_ours(cls))(), []
    for name, value in conf._flat(overrides).items():
        parent, _, inner = name.partition(".")
        is_ours_alone = parent in internal(ours, "types") and not (is_own and parent in internal(conf, "cached"))
        value = internal(conf, "secondary_values").get(parent, {}).get(inner, value) if inner else conf._setting(name)
        is_same = _is_json(value) and run.config.get(name, NOT_SET) == json.loads(to_json(value))
        is_needed = name in (*run.stored["code"]["objects"], *NEEDED_TO_LOAD)
        if is_ours_alone and parent not in LOADING_KEYS and not is_same and not is_needed:
            problems.append(f"`{name}` is a key of training, and would change nothing in a model that is loaded.")
    refuse(problems)
