"""Kill a run at random moments, resume it each time, and compare its final weights with an undisturbed run's.

It saves after every step, so that many of the kills land inside a save.
"""

import argparse
import contextlib
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

import labml_lm

CONFIG = {
    "preset": "tiny",
    "ngram_rows": 2048,
    "dropout": 0.1,
    "accumulation_steps": 2,
    "valid_tokens": 500,
    "valid_every": 7,
    "sample_length": 5,
    "save_every": 1,
    "device": "cpu",
}


def kill_once(run: labml_lm.Run, delay: float) -> bool:
    """Returns whether the kill left half a checkpoint behind."""
    command = [sys.executable, "-m", "labml_lm", "resume", str(run.path)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL) as process:
        assert process.stderr is not None
        if b"parameters" not in (line := process.stderr.readline()):
            sys.exit(f"The run did not resume: {(line + process.stderr.read()).decode()}")
        time.sleep(delay)
        process.kill()
    return any(path.stat().st_mtime > time.time() - delay - 1 for path in (run.path / "checkpoints").glob(".*"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    kills, rng = parser.parse_args().kills, random.Random(0)
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        config = CONFIG | {"max_steps": 30 * kills}
        run = labml_lm.train(config, stop_after_steps=1)
        in_saves = sum(kill_once(run, rng.uniform(0, 0.15)) for _ in range(kills))
        reached = labml_lm.find_run(run.path).steps
        runs = [labml_lm.resume(run, save_every=None), labml_lm.train(config, save_every=None)]
        resumed, undisturbed = (load_file(Path(each) / "checkpoints/last.safetensors") for each in runs)
        torch.testing.assert_close(resumed, undisturbed, atol=0, rtol=0)
        assert runs[0].metrics["loss.valid"].values[1:] == runs[1].metrics["loss.valid"].values
    print(f"{kills} kills, {in_saves} of them inside a save, over {reached} steps: the weights are identical.")


if __name__ == "__main__":
    main()
