"""The project's root. labml looks for it beside the calling file, which for a command is in site-packages."""

import os
import stat
from pathlib import Path

import labml.internal.experiment as experiments
import labml.internal.lab as lab

from ..errors import UserError, working_directory

_set_path = lab.Lab.set_path


def _has_runs(folder: Path) -> bool:
    return os.path.exists(folder / "logs/.dashboard") or any(folder.glob("logs/*/*/config.json"))


def _unmarked_root(here: Path) -> Path:
    """The nearest folder that has runs or is the top of a project, so that a notebook in a subfolder shares them.

    The home folder and a shared one such as /tmp belong to no project, and nor does anything above them.
    """
    home = Path(os.path.expanduser("~")).resolve()
    for folder in [here, *here.parents][:-1]:
        if folder == home or folder.stat().st_mode & stat.S_ISVTX or not os.access(folder, os.W_OK):
            break
        if _has_runs(folder) or any(os.path.exists(folder / name) for name in (".git", "pyproject.toml")):
            return folder
    return here


def _set_root(self: lab.Lab, script: str) -> None:
    def is_marked(path: Path) -> bool:
        return any((folder / ".labml.yaml").is_file() for folder in [path, *path.parents])

    here, there = Path.cwd(), Path(script).resolve()
    self._Lab__current_path, self.found_from = None, here
    try:
        _set_path(self, str(here if is_marked(here) else there if is_marked(there) else _unmarked_root(here)))
    except Exception as error:  # labml passes on whatever YAML or its own checks raise
        raise UserError(f"Cannot use the project's .labml.yaml: {error}") from None


def project_folders() -> tuple[Path, Path]:
    """The folders for runs and for data: those of the experiment that is being set up, or else of this directory."""
    here = working_directory()
    if lab._internal is None:
        lab._internal = lab.Lab(Path(here.anchor))
    began_in = getattr(experiments.experiment_singleton(), "cwd", None) if experiments.has_experiment() else None
    if not here == began_in == getattr(lab._internal, "found_from", None):
        lab._internal.set_path(str(here))
    return lab._internal.experiments, lab._internal.data_path


def dashboard_folder() -> Path:
    return project_folders()[0] / ".dashboard"


lab.labml_notice = lambda *_, **__: None  # a project needs no .labml.yaml
lab.Lab.set_path = _set_root
