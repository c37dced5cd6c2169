"""Training in one call."""

import re
import uuid
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from labml import experiment

from . import labml_fixes
from .caller import own_random_state, training_alone
from .configs import LMConfigs, assembly, reopening
from .errors import UserError, working_directory
from .runs import Run, RunName, find_run
from .training.checkpoints import path_of


def start(
    conf: Any, values: Mapping[str, Any], name: str, check: Callable[[], None] | None = None, run_id: str | None = None
) -> Run:
    with training_alone(), own_random_state():
        if labml_fixes.is_training():
            raise UserError("A run cannot start inside another. Call `train` again once that one has returned.")
        experiment.create(name=name, uuid=run_id or uuid.uuid4().hex, python_file=str(working_directory()))
        experiment.configs(conf, dict(values))
        if check:
            check()
        with assembly.own_process(conf):
            assembly.prepare(conf)
        with experiment.start():
            return conf.run()


def merged(config: Mapping[str, Any] | None, keys: dict[str, Any]) -> dict[str, Any]:
    if not isinstance(config, Mapping | None):
        raise UserError(f"The config must be a dict, such as {{'text': 'book.txt'}}, not {type(config).__name__}.")
    return {**(config or {}), **keys}


def run_name(name: str | None, values: Mapping[str, Any], ending: str = "") -> str:
    """The folder for a run: the given name, or that of its text with an ending."""
    if name is None:
        text = values.get("text") or values.get("source")
        parts = Path(text).parts if isinstance(text, str | Path) else ()
        stems = (re.sub(r"[^\w-]+", "", part.partition(".")[0])[:40] for part in reversed(parts))
        return next(filter(None, stems), "lm") + ending  # for reviews/*.jsonl.gz, "reviews"
    if not re.fullmatch(r"\w[\w .-]{0,99}", name):
        raise UserError(
            f"A run's name becomes a folder's, so {name!r} will not do. Use letters, digits, dashes and spaces."
        )
    return name


def train(
    config: Mapping[str, Any] | None = None, /, *, configs: type = LMConfigs, name: str | None = None, **keys: Any
) -> Run:
    """Train a model. Keys come in `config` or as keyword arguments, and the run goes to `logs/NAME/ID/`.

    After Ctrl-C, it saves and then raises KeyboardInterrupt, whose `run` is the run.
    """
    values = merged(config, keys)
    return start(configs(), values, run_name(name, values))


def resume(
    run: RunName = "latest", config: Mapping[str, Any] | None = None, /, *, configs: type | None = None, **keys: Any
) -> Run:
    """Go on from a run's last checkpoint, in its folder. A finished run needs a longer length."""
    found, overrides = find_run(run, Run.can_resume), merged(config, keys)
    if found.steps and not path_of(found.path, "last").exists():
        cause = "it stopped before its first was saved" if found.config["is_save_models"] else "is_save_models was off"
        raise UserError(f"{found.path} has no last checkpoint to go on from: {cause}. Start a new run.")
    conf, values = reopening.reopen(found, configs, overrides, is_loading=False)

    def check() -> None:
        reopening.refuse_changes(conf, found, overrides)
        labml_fixes.move_run(found.path)

    return start(conf, values, found.path.parent.name or "lm", check)
