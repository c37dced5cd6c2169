"""A config as a run's folder holds it. `reopening.py` has the way back."""

import glob
import json
import os
import platform
import shlex
import time
from collections.abc import Container
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from ..conversion import is_plain
from ..errors import UserError
from ..fingerprint import fingerprint
from ..labml_fixes import Tables, commit, is_ours
from ..migrations import read_config, read_tokenizer
from ..storage import atomic_folder, to_json, write_json
from ..text.finding import as_list
from ..text.reading import READ_KEYS
from ..text.saved_tokenizers import restore_tokenizer
from ..text.tokenizers import Tokenizer
from ..version import __version__
from .base import CheckedConfigs, overrides, values_of
from .choices import PARTS
from .resolution import Config, resolution

HOOKS = ("init", "loss", "step", "sample", "other_metrics")
NEEDED_TO_LOAD = {"model", "tokenizer", "text", *PARTS}


def is_json(value: Any) -> bool:
    if isinstance(value, dict):
        return all(isinstance(name, str) and is_json(inner) for name, inner in value.items())
    return all(map(is_json, value)) if isinstance(value, list | tuple) else isinstance(value, str | int | float | None)


def absolute(location: Any) -> Any:
    if isinstance(location, list | tuple):
        return [absolute(each) for each in location]
    path = Path(location).expanduser()
    return os.path.abspath(path) if os.path.exists(path) else str(Path(glob.escape(os.getcwd()), path))


def _written_values(conf: CheckedConfigs) -> dict[str, Any]:
    """Each key's value: for an option, its name; for one of our unnamed ones, what it gave, if it has run."""
    tables, values, found = Tables(conf), values_of(conf), {}
    for name in (name for name in tables.types if name in conf._rules or name in tables.chosen):  # not labml's own
        option = tables.option(name, values[name])
        is_derived = option and is_ours(option) and values[name].startswith("_")
        is_as_read = is_derived or (not option and is_plain(tables.types[name]))  # the recipe may have changed since
        if is_as_read and name in tables.computed:
            found[name] = tables.computed[name]
        elif not is_derived:
            found[name] = values[name]
    return found


def _json_values(conf: Any) -> dict[str, Any]:
    """A user's own nested config keeps only what the dict gave it: its option fills in the rest again."""
    tables = Tables(conf)
    written = _written_values(conf) if isinstance(conf, CheckedConfigs) else tables.in_dict
    values = {name: value for name, value in written.items() if is_json(value)}
    for name, nested in tables.nested.items():
        values |= {f"{name}.{inner}": value for inner, value in _json_values(nested).items()}
    return values


def resolved(c: Config) -> dict[str, Any]:
    """Every key that JSON can hold, with paths that do not depend on the working directory."""
    r = resolution(c)
    values = _json_values(c) | r.optimizer_settings | {name: absolute(value) for name, value in r.paths.items()}
    if isinstance(r.values["device"], torch.device):
        values["device"] = str(c.device)
    if origin := r.origin:
        values["init_from"] = str(origin.path)
    if c.samples.save_dir:
        values["samples.save_dir"] = os.path.abspath(Path(c.samples.save_dir).expanduser())
    return values


def checksums(c: Config) -> dict[str, int]:
    text = resolution(c).dataset_in_use
    return {split: tokens.checksum for split, tokens in text.tokenized().items()} if text else {}


def repeated_shares(c: Config) -> dict[str, float]:
    text = resolution(c).dataset_in_use
    return {"valid": text.repeated_share("valid")} if text and "valid" in text.tokenized() else {}


def what_was_read(c: Config) -> dict[str, Any] | None:
    if not (text := resolution(c).dataset_in_use):
        return None
    sizes = {split: len(tokens) for split, tokens in text.tokenized().items()}
    return asdict(text.report) | {"tokens": sizes, "repeated_shares": repeated_shares(c)}


def given_keys(c: Config, config: dict[str, Any]) -> list[str]:
    """The keys that the user set: when the run began, or on resuming it."""
    r = resolution(c)
    if r.saved:
        before, now = r.saved.stored, json.loads(to_json(config))
        return [name for name in config if name in before["given"] or before["config"].get(name) != now[name]]
    dotted = [f"{name}.{inner}" for name, nested in r.tables.nested.items() for inner in Tables(nested).in_dict]
    return [name for name in config if name in dotted or name in r.optimizer_settings or name in r.tables.chosen]


def _code(c: Config, config: dict[str, Any], set_by_init: Container[str]) -> dict[str, Any]:
    """What only the user's code can give: hooks, options and objects of a subclass, and objects that were passed in."""
    tables = resolution(c).tables
    given, from_class = tables.on_instance | tables.in_dict, [hook for hook in HOOKS if overrides(c, hook)]
    for name in (name for name in tables.computed if name in tables.chosen):
        option = tables.option(name, tables.chosen[name])
        if (option and not is_ours(option)) or (name not in given and name not in config):
            from_class.append(name)
    objects = [name for name in given if name not in config and name not in set_by_init]
    base = next(cls for cls in type(c).__mro__ if is_ours(cls)).__name__
    code = {"class": type(c).__qualname__, "base": base, "from_class": from_class, "objects": objects}
    return code | {"model": _own_model(c)}


def _own_model(c: Config) -> str | None:
    """A name for a model that has code of the user's, which changes when that code does."""
    if not (parts := (r := resolution(c)).own_parts):
        return None
    classes = list(dict.fromkeys(type(module) for module in c.model.modules()))
    options = [r.tables.option(name, r.values[name]) for name in parts]
    return f"{type(c.model).__name__}#{fingerprint([classes, options])[:6]}"


def write(c: Config, folder: Path, config: dict[str, Any], set_by_init: Container[str]) -> None:
    r = resolution(c)
    if text := r.dataset_in_use:
        write_json(folder / "tokenizer.json", text.tokenizer.state(), indent=None)
    if r.choices.model_kind == "pretrained" and not (folder / "huggingface").exists():
        with atomic_folder(folder / "huggingface") as partial:
            c.model.save(partial, with_weights=False)
    now = {"labml_lm": __version__, "torch": str(torch.__version__), "python": platform.python_version()} | commit()
    before = r.saved.stored["made_with"] if r.saved else []
    content = {"config": config, "given": given_keys(c, config), "code": _code(c, config, set_by_init)}
    facts = {"checksums": checksums(c), "read": what_was_read(c), "started_at": time.time()}
    write_json(folder / "config.json", content | facts | {"made_with": before if now in before else [*before, now]})


def check_corpus(c: Config, folder: Path) -> None:
    r, before = resolution(c), read_config(folder)
    for split, checksum in checksums(c).items():
        if before["checksums"].get(split, checksum) != checksum:
            older = "" if before["read"] else ", or the older version that began the run misread it or split it"
            paths = [(name, each) for name, value in r.paths.items() for each in as_list(value)]
            names = [
                name
                for name in (*READ_KEYS, "source", "target", "chat")
                if name in before["given"] and name not in r.paths
            ]
            keys = [("init_from", folder), *paths, *((name, r.values[name]) for name in names)]
            raise UserError(
                f"The corpus has changed since this run began ({r.dataset.corpus(split).name}){older}, so the run "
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
