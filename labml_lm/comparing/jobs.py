"""One run of a grid, in a worker process."""

import os
import pickle
import shutil
from contextlib import redirect_stderr, redirect_stdout, suppress
from pathlib import Path

from .. import labml_fixes, launch
from ..errors import DivergedError, UserError, cause_of
from ..runs import Run
from ..storage import is_locked
from .pool import Failure


def is_done(folder: Path) -> bool:
    with suppress(UserError):  # a damaged run is trained again
        return (run := Run.open(folder)).status in ("finished", "paused") and run.valid is not None
    return False


def train_in(folder: Path, pickled: bytes, seed: int) -> Failure | None:
    try:
        with open(os.devnull, "w", encoding="utf-8") as nowhere, redirect_stdout(nowhere), redirect_stderr(nowhere):
            _train(folder, pickled, seed)
    except DivergedError as error:
        return Failure(str(error).partition(":")[0], has_diverged=True)
    except Exception as error:
        return Failure(cause_of(error))
    return None if is_done(folder) else Failure("It was interrupted.")


def _train(folder: Path, pickled: bytes, seed: int) -> None:
    cls, values, options = pickle.loads(pickled)
    labml_fixes.restore_options(options)
    if folder.exists() and is_locked(folder):
        raise UserError(f"Another process is training in {folder}.")
    if (run := Run(folder)).has_checkpoint("last"):
        try:
            launch.resume(folder, {key: values[key] for key in run.stored["code"]["objects"]}, configs=cls)
            return
        except UserError as error:  # it is damaged, or was killed as it finished
            if isinstance(error, DivergedError):
                raise
    shutil.rmtree(folder, ignore_errors=True)
    launch.start(cls(), values | {"seed": seed}, folder.parent.name, run_id=folder.name)
