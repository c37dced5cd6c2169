"""`export`. Each format first says why it cannot take a run, from the run's small files, and then writes it."""

import os
from pathlib import Path

from .. import console
from ..caller import own_random_state
from ..configs.reopening import load_run
from ..errors import UserError, one_of, refuse
from ..runs import Run, RunName, find_run
from . import gguf_file, hf_folder, onnx_folder

FORMATS = {"hf": hf_folder, "gguf": gguf_file, "onnx": onnx_folder}


@own_random_state()
def export(
    run: RunName,
    out: str | os.PathLike[str],
    *,
    format: str | None = None,
    configs: type | None = None,
    checkpoint: str = "best",
    model: str | None = None,
) -> Path:
    """Write a run's model, with any LoRA adapters merged in. The format is hf, gguf or onnx.

    By default it is hf, or gguf for a name that ends so. `model` is where a LoRA run's base model has moved to.
    """
    out, found = Path(out).expanduser(), find_run(run, Run.can_export)
    format = format or ("gguf" if out.suffix.lower() == ".gguf" else "hf")
    refuse(one_of(FORMATS, format=format))
    writer = FORMATS[format]
    if not found.can_load():
        raise UserError(f"{found.path} has no checkpoint or no tokenizer, so there is no model to export.")
    if problem := next(writer.problems(found, out), None):
        raise UserError(problem)
    loaded = load_run(found, configs, checkpoint, {"device": "cpu"} | ({"model": model} if model else {}))
    console.say(f"Exporting {loaded.name}")
    writer.write(loaded, out)
    return out
