"""Experiments: each run gets a locked folder and a clean tracker, and stores nothing of the user's other files."""

import os
import re
import socket
import subprocess
import sys
import zlib
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import labml.internal.experiment as experiments
import labml.internal.lab as lab
import labml.internal.util as util
import yaml
from labml.internal.tracker import tracker_singleton

from .. import processes
from ..errors import UserError
from ..storage import locked, read_json, write_json, writing
from .configs import IsolatedConfigs
from .logs import logging_to
from .project import project_folders

_create, _start, _finish = (getattr(experiments.Experiment, name) for name in ("__init__", "start", "finish"))
_experiment_numbers = count()


def _git(*arguments: str) -> list[str]:
    """Its lines of output. GitPython, which labml uses, cannot read a commit with a git before 2.42."""
    command = ["git", "--no-optional-locks", "-C", str(lab.lab_singleton().path), *arguments]
    return subprocess.check_output(command, stderr=subprocess.DEVNULL, encoding="utf-8", errors="replace").splitlines()


def _git_status() -> tuple[dict[str, Any], None]:
    """The commit alone. labml would also store the uncommitted changes to every file, which may hold secrets."""
    info: dict[str, Any] = {"remotes": [], "commit": "unknown", "commit_message": "", "is_dirty": False, "diff": None}
    with suppress(OSError, subprocess.CalledProcessError):  # a record of the commit is not worth failing for
        info |= {"commit": _git("rev-parse", "HEAD")[0], "is_dirty": bool(_git("status", "--porcelain", "-uno"))}
        urls = _git("remote", "get-url", "--all", "origin")
        info["remotes"] = [re.sub("//.*@", "//", url).partition("?")[0] for url in urls]
    return info, None


def commit() -> dict[str, Any]:
    """Of the project in which this experiment runs."""
    run = experiments.experiment_singleton().run
    return {"commit": None if run.commit == "unknown" else run.commit, "is_dirty": run.is_dirty}


def _create_experiment(self: Any, **arguments: Any) -> None:
    project_folders()
    if experiments.has_experiment():
        release_folder()
    _create(self, **arguments)
    self.cwd, self.run.python_file = Path.cwd(), Path(self.run.python_file).name
    if os.environ.get("TORCHELASTIC_ERROR_FILE"):  # after a restart, go on in the folder that this job has marked
        self.job = _job_marks()
        self.restarted = processes.on_main(lambda: _restarted(self.run.experiment_path, self.job))
        if self.restarted:
            _move(self.run, self.restarted)


def restarted_folder() -> Path | None:
    """The folder of the run that torchrun has restarted, if it had got as far as storing its config."""
    folder = getattr(experiments.experiment_singleton(), "restarted", None) if experiments.has_experiment() else None
    return folder if folder and (folder / "config.json").exists() else None


def move_run(folder: Path) -> None:
    """Make the experiment that is about to start go on in the folder of an earlier run."""
    _move(experiments.experiment_singleton().run, folder)


def _move(run: Any, folder: Path) -> None:
    for name, path in list(vars(run).items()):
        if isinstance(path, Path) and path.parent == run.run_path:
            setattr(run, name, folder / path.name)
    run.run_path, run.uuid = folder, folder.name


def _job_marks() -> dict[str, str]:
    """For each machine's torchrun, a name for this experiment that only a restart repeats, and which attempt this is.

    A job's id and address may be those of an earlier job, but each torchrun makes a new folder for its logs.
    """
    _, attempt, logs, *_ = Path(os.environ["TORCHELASTIC_ERROR_FILE"]).parents
    name = f"{logs.name} {zlib.crc32(ascii([socket.gethostname(), *sys.argv]).encode())} {next(_experiment_numbers)}"
    return dict(processes.gather((name, attempt.name)))


def _restarted(runs: Path, marks: dict[str, str]) -> Path | None:
    """After a failure torchrun counts a new attempt. When machines join or leave, it starts the same one again."""
    for file in runs.glob("*/.job"):
        with suppress(UserError):
            before = read_json(file)
            if before.keys() & marks.keys() and before != marks:
                return file.parent
    return None


def _start_experiment(self: Any, *, global_step: int = 0) -> Any:
    run, self.held, job = self.run, ExitStack(), getattr(self, "job", None)
    move_run(processes.on_main(lambda: run.run_path))
    self.is_evaluate |= not processes.is_main()  # which makes labml write nothing
    tracker_singleton().clear()
    tracker_singleton().set_global_step(None)
    if "app" in self.writers and isinstance(getattr(self.configs_processor, "configs", None), IsolatedConfigs):
        # We mirror the run's folder instead. labml's client retries for ever, and collects all output unasked.
        self.writers, self.server = self.writers - {"app"}, lab.lab_singleton().app_configs
    busy = f"Another process is training in {run.run_path}. Wait for it to end, or stop it."
    processes.on_main(lambda: None if self.is_evaluate else self.held.enter_context(locked(run.run_path, busy)))
    with writing(run.run_path), logging_to(lambda line: None):
        if not self.is_evaluate:
            run.pid_path.unlink(missing_ok=True)
            if job:
                write_json(run.run_path / ".job", job)
        with _without_computer():
            return _start(self, global_step=global_step)


@contextmanager
def _without_computer() -> Iterator[None]:
    """labml lists every project in the home folder, which may be read-only. Only its system monitor reads that."""
    import labml.internal.computer.configs as computer

    before = computer._internal
    computer._internal = before or SimpleNamespace(uuid="local", add_project=lambda path: None)
    try:
        yield
    finally:
        computer._internal = before


def server_elsewhere() -> Any:
    """The `url` and `open_browser` of the project's `app_url`, if this process should send its run there."""
    return getattr(experiments.experiment_singleton(), "server", None) if processes.is_main() else None


def release_folder() -> None:
    getattr(experiments.experiment_singleton(), "held", ExitStack()).close()


def _finish_experiment(self: Any, status: str, details: Any = None) -> None:
    with suppress(OSError):  # a full disk has been reported already
        _finish(self, getattr(self, "ended_as", status), details)
    release_folder()


def run_folder() -> Path:
    if not experiments.has_experiment() or not experiments.experiment_singleton().is_started:
        raise UserError("Call `conf.run()` inside `with experiment.start():`, or use `labml_lm.train`.")
    return experiments.experiment_singleton().run.run_path


def mark_interrupted() -> None:
    experiments.experiment_singleton().ended_as = "interrupted"


# labml's own records take a fifth of a second with PyYAML's Python emitter.
util.yaml_dump = partial(yaml.dump, Dumper=getattr(yaml, "CDumper", yaml.Dumper), default_flow_style=False)
experiments.get_git_status = _git_status
experiments.Experiment.__init__ = _create_experiment
experiments.Experiment.start = _start_experiment
experiments.Experiment.finish = _finish_experiment
