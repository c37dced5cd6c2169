"""Passes what a run has to say to its files, its display and the optional writers."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from .. import console, processes
from ..console import Styled
from .displays import Notebook, Terminal
from .metrics import Metrics, MetricsFile
from .writers import WRITERS, Table

OUTPUT_FILE = "output.txt"
_OWN = ("loss.train", "loss.valid", "accuracy.train", "accuracy.valid")


class Reporter:
    """In all processes but the main one, it only remembers the newest values."""

    def __init__(self, folder: Path, config: Mapping[str, Any], writers: Sequence[str], progress: Any) -> None:
        self.progress, self.latest = progress, dict[str, float]()
        self.output = folder / OUTPUT_FILE
        self.is_shown: Callable[[str], bool] = lambda name: False  # which other metrics a validation's line has
        self.file = MetricsFile(folder, progress.metrics_length) if processes.is_main() else None
        self.metrics = Metrics.read(folder) if console.notebook_shell() else None
        self.writers = [WRITERS[name](folder, config, progress.tokens) for name in writers if processes.is_main()]
        self.display: Terminal | Notebook = Terminal()
        with self._sparing(self.display, "The live plot"):
            self.display = self.display if self.metrics is None else Notebook(self.metrics)

    @contextmanager
    def _sparing(self, part: Any, name: str = "The display") -> Iterator[None]:
        """A display or a writer that fails is dropped. It must not cost the training."""
        try:
            yield
        except Exception as error:
            if part in self.writers:
                self.writers, name = [writer for writer in self.writers if writer is not part], type(part).__name__
            else:
                self.display = Terminal()
            with suppress(Exception):
                console.say(f"{name} failed ({error!r}). Training goes on without it.")

    def write(self, step: int, values: dict[str, float]) -> None:
        self.latest |= values
        if self.file:
            self.file.write(step, self.progress.steps, self.progress.seconds, values)
        if self.metrics is not None:
            self.metrics.add(step, self.progress.seconds, {name: values[name] for name in _OWN if name in values})
        for writer in self.writers:
            with self._sparing(writer):
                writer.write(step, values)

    def sync(self) -> int:
        """Put the metrics on the disk, and return the length of their file."""
        return self.file.sync() if self.file else 0

    def line(self, message: str | Styled) -> None:
        parts: Styled = [(message, "plain")] if isinstance(message, str) else message
        with self._sparing(self.display):
            self.display.line(parts)
        if self.file:
            # If the disk is full, the metrics will say so.
            with suppress(OSError), self.output.open("ab") as file:
                file.write(console.to_plain(parts).encode(errors="backslashreplace") + b"\n")

    def table(self, name: str, rows: Table) -> None:
        for writer in self.writers:
            with self._sparing(writer):
                writer.table(self.progress.tokens, name, rows)

    def _figures(self, split: str) -> str:
        loss, accuracy = self.latest.get(f"loss.{split}"), self.latest.get(f"accuracy.{split}")
        return (
            "" if loss is None else f"  {split} loss {loss:.3f}" + ("" if accuracy is None else f" acc {accuracy:.1%}")
        )

    def status(self, fraction: float) -> None:
        if self.display.is_due():
            left = console.duration(self.progress.seconds * (1 - fraction) / max(fraction, 1e-9))
            speed = self.progress.tokens / max(self.progress.seconds, 1e-9)
            text = f"{left} left  step {self.progress.steps:,}{self._figures('train')}  {speed:,.0f} tokens/s"
            with self._sparing(self.display):
                self.display.status(fraction, text)

    def validated(self, fraction: float) -> None:
        others = "".join(
            f"  {name} {value:.4g}" for name, value in self.latest.items() if name not in _OWN and self.is_shown(name)
        )
        with self._sparing(self.display):
            self.display.section()
        self.line(
            f"{fraction:4.0%}  step {self.progress.steps:,}{self._figures('train')}{self._figures('valid')}{others}"
        )

    def close(self) -> None:
        if self.file:
            self.file.close()
        for part in [self.display, *self.writers]:
            with self._sparing(part):
                part.close()
