"""What the benchmarks share."""

import contextlib
import io
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import baseline
import torch

import labml_lm
from labml_lm.devices import CPU, has_fast_bfloat16

WHOLE_SPLIT = {"valid_tokens": 10**9}  # a short run would validate on a part. It does not affect the training.
Row = tuple[str, str, str]  # the work, our figure, and the peer's if there is one


@dataclass
class Bench:
    data: Path
    scratch: Path  # the working directory. The yardstick is measured once for each.
    pictures: Path

    @property
    def shakespeare(self) -> Path:
        return self.data / "tiny_shakespeare.txt"

    @cached_property
    def yardstick(self) -> baseline.Result:
        path = self.scratch / "yardstick.json"
        if not path.exists():
            path.write_text(json.dumps(vars(train_baseline(10, text=self.shakespeare))))
        return baseline.Result(**json.loads(path.read_text()))

    @property
    def B(self) -> float:
        return self.yardstick.seconds


def train_baseline(
    n_validations: int = 1, recipe: baseline.Recipe = baseline.ON_CPU, device: str = "cpu", **keys: Any
) -> baseline.Result:
    """The baseline on the same tokens that these keys give us. It has a process of its own, as its users would."""
    conf = labml_lm.LMConfigs()
    for name, value in keys.items():
        setattr(conf, name, value)
    ids = [torch.from_numpy(conf.text.tokens(split).take(slice(None))) for split in ("train", "valid")]
    with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(baseline.train, (*ids, conf.n_tokens, n_validations, recipe, device))


def train(config: dict[str, Any] | None = None, **keys: Any) -> labml_lm.Run:
    with contextlib.redirect_stderr(io.StringIO()):
        return labml_lm.train({"device": "cpu"} | (config or {}) | keys)


def three_seeds(**keys: Any) -> tuple[labml_lm.Run, str]:
    """The run with the median loss, and that loss beside all three."""
    runs = sorted((train(WHOLE_SPLIT, seed=seed, **keys) for seed in range(3)), key=lambda run: run.valid.loss)
    losses = ", ".join(f"{run.valid.loss:.3f}" for run in runs)
    return runs[1], f"**{runs[1].valid.loss:.3f}** ({losses}) in {max(run.train_seconds for run in runs):.2f} s"


def precisions() -> list[tuple[str, dict[str, str]]]:
    """A label and keys for the default precision and, on a CPU where that is bfloat16, for float32 too."""
    return [("", {}), *[(", in float32", {"precision": "float32"})] * has_fast_bfloat16(CPU)]


def shape_of(run: labml_lm.Run) -> str:
    return f"{run.config['n_layers']} × {run.config['d_model']} for {run.train_seconds:.0f} s"


def timed(action: Callable[[], Any]) -> tuple[float, Any]:
    start = time.perf_counter()
    result = action()
    return time.perf_counter() - start, result


def in_turns(actions: dict[str, Callable[[], Any]], rounds: int = 3) -> dict[str, float]:
    """Each action's median seconds. They take turns, so that a slow spell of the machine hits them alike."""
    times = [{name: timed(action)[0] for name, action in actions.items()} for _ in range(rounds)]
    return {name: statistics.median(each[name] for each in times) for name in actions}


@dataclass
class Finished:
    seconds: float
    peak_gb: float  # resident memory, mapped files included
    out: str

    @property
    def json(self) -> Any:
        return json.loads(self.out)


# A child's peak memory starts from its parent's, so a small process stands between this one and the one it measures.
_MEASURE = (
    "import resource, subprocess, sys, time; start = time.perf_counter(); subprocess.run(sys.argv[1:], check=True); "
    "print(time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss, file=sys.stderr)"
)


def python(*arguments: object) -> Finished:
    done = subprocess.run(
        [sys.executable, "-c", _MEASURE, sys.executable, *map(str, arguments)], capture_output=True, text=True
    )
    if done.returncode:
        raise RuntimeError(done.stderr)
    seconds, peak = done.stderr.split()[-2:]
    return Finished(float(seconds), int(peak) / (1e9 if sys.platform == "darwin" else 1e9 / 1024), done.stdout)


def command(*arguments: object) -> Finished:
    return python("-m", "labml_lm", *arguments)


def fresh(name: str) -> str:
    shutil.rmtree(name, ignore_errors=True)
    return name


def source_code(megabytes: float) -> Path:
    """Python source from the standard library and then from installed packages, as one text."""
    path = Path(f"code{megabytes:g}.txt")
    if not path.exists():
        library = Path(os.__file__).parent
        files = [
            *sorted(library.glob("*.py")),
            *sorted(Path(torch.__file__).parent.parent.rglob("*.py"), key=lambda file: file.name[::-1]),
        ]
        with path.open("wb") as out:
            for file in files:
                out.write(
                    file.read_bytes()
                    .decode("ascii", "ignore")
                    .replace("\0", "")
                    .encode()[: int(megabytes * 1e6) - out.tell()]
                )
                if out.tell() >= megabytes * 1e6:
                    break
    return path.resolve()
