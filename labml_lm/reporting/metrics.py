"""A run's `metrics.jsonl`: one JSON object for each time that values were saved."""

import json
import math
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ..errors import did_you_mean
from ..storage import damaged, to_json, whole_lines, writing

FILE = "metrics.jsonl"
STATISTICS = ("param.", "grad.", "module.")  # how the names of those of weights, gradients and activations begin


@dataclass
class Series:
    """A metric's values. A step is a count of training tokens. Unpacks to `steps, values`."""

    steps: list[int] = field(default_factory=list)
    values: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list, repr=False)  # of training

    def __iter__(self) -> Iterator[list]:
        return iter((self.steps, self.values))


class Metrics(dict[str, Series]):
    def add(self, step: int, seconds: float, values: Mapping[str, float | None]) -> None:
        for name, value in values.items():
            series = self.setdefault(name, Series())
            if series.steps and series.steps[-1] == step:  # saved twice in one step: the later value stands
                del series.steps[-1], series.values[-1], series.seconds[-1]
            series.steps.append(step)
            series.values.append(math.nan if value is None else value)
            series.seconds.append(seconds)

    def __missing__(self, name: str) -> Series:
        raise KeyError(f"This run has no metric {name!r}.{did_you_mean(name, self)}")

    def __repr__(self) -> str:
        shown = [name for name in self if not name.startswith(STATISTICS)]
        return (
            f"Metrics({', '.join(f'{name}={self[name].values[-1]:.4g}' for name in shown)}, "
            f"and {len(self) - len(shown)} statistics)"
        )

    @classmethod
    def read(cls, folder: Path) -> Metrics:
        return cls.parse(whole_lines(folder / FILE), folder)

    @classmethod
    def parse(cls, rows: bytes, folder: Path) -> Metrics:
        metrics = cls()
        for number, line in enumerate(rows.split(b"\n")[:-1], 1):
            try:
                row = json.loads(line)
                values = {name: row[name] for name in row.keys() - {"step", "seconds", "optimizer_step"}}
                metrics.add(row["step"], row["seconds"], values)
            except ValueError, KeyError, TypeError:
                raise damaged(folder / FILE, f"line {number} is not a row of metrics", "Remove that line.") from None
        return metrics


class MetricsFile:
    """Appends to the file, from the length that it had at the checkpoint: later rows are about to be made again."""

    def __init__(self, folder: Path, length: int) -> None:
        self.path = folder / FILE
        with writing(self.path):
            self.file = self.path.open("ab", buffering=0)
            if self.file.tell() > length:
                self.file.truncate(length)

    def write(self, step: int, optimizer_step: int, seconds: float, values: Mapping[str, float]) -> None:
        line = (
            to_json({**values, "step": step, "optimizer_step": optimizer_step, "seconds": round(seconds, 3)}) + "\n"
        ).encode()
        with writing(self.path):
            while line:
                line = line[self.file.write(line) :]

    def sync(self) -> int:
        """Put the rows on the disk, and return the file's length."""
        with writing(self.path):
            os.fsync(self.file.fileno())
            return os.fstat(self.file.fileno()).st_size

    def close(self) -> None:
        self.file.close()
