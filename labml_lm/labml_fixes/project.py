"""The project's root. labml looks for it beside the calling file, which for a command is in site-packages."""

from pathlib import Path

import labml.internal.experiment as experiments
import labml.internal.lab as lab

from ..errors import UserError, working_directory

_set_path = lab.Lab.set_path


def _set_root(self: lab.Lab, script: str) -> None:
    def is_marked(path: Path) -> bool:
        return any((folder / ".labml.yaml").is_file() for folder in [path, *path.parents])

    here, there = Path.cwd(), Path(script).resolve()
    self._Lab__current_path, self.found_from = None, here
    try:
        _set_path(self, str(there if is_marked(there) and not is_marked(here) else here))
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
