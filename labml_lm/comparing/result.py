"""What `compare` gives: a table, a few sentences on what it shows, and the curves."""

import math
import os
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from ..console import counted, table
from ..escaping import one_line
from ..runs import Run
from ..storage import atomic
from . import formats
from .formats import check_destination, label, spelt
from .pool import Failure
from .statistics import CONFIDENCE, paired_difference

if TYPE_CHECKING:
    from ..reporting.plots import Plot

_UNITS = {"loss": "loss", "bits_per_byte": "bits per byte"}


@dataclass
class Row:
    """One combination of the varied keys. If a seed failed, the mean of the others would flatter it, so it has none."""

    keys: dict[str, Any]
    values: list[float]  # of the metric, by seed. NaN where the run failed.
    runs: list[Run] = field(repr=False)  # those that finished
    failures: list[Failure] = field(repr=False)
    difference: float = math.nan  # from the best row, seed by seed
    margin: float = math.nan  # half the width of its interval

    @classmethod
    def of(cls, keys: dict[str, Any], outcomes: Sequence[Run | Failure], metric: str) -> Row:
        def measured(run: Run) -> float:
            assert run.valid is not None
            if metric == "bits_per_byte":
                return math.nan if run.valid.bits_per_byte is None else run.valid.bits_per_byte
            return math.log(run.valid.perplexity) if run.valid.perplexity < math.inf else run.valid.loss  # no penalties

        values = [measured(each) if isinstance(each, Run) else math.nan for each in outcomes]
        runs, failures = ([each for each in outcomes if isinstance(each, kind)] for kind in (Run, Failure))
        return cls(keys, values, runs, failures)  # type: ignore[arg-type]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.values)

    @property
    def std(self) -> float:
        """Between the seeds."""
        return statistics.stdev(self.values) if len(self.values) > 1 and math.isfinite(self.mean) else math.nan

    @property
    def parameters(self) -> int | None:
        return self.runs[0].parameters if self.runs else None

    @property
    def seconds(self) -> float:
        """Of training, for one run."""
        return statistics.fmean(run.train_seconds for run in self.runs) if self.runs else math.nan

    @property
    def is_within_noise(self) -> bool:
        return self.difference <= self.margin

    def figures(self) -> dict[str, Any]:
        low, high = self.difference - self.margin, self.difference + self.margin
        differences = {"difference": self.difference, "difference_low": low, "difference_high": high}
        costs = {"parameters": self.parameters, "seconds": self.seconds, "failed": len(self.failures)}
        return {"mean": self.mean, "std": self.std, **differences, **costs}


class Comparison:
    """`rows` are in the order of the grid. A notebook shows the table and the curves."""

    def __init__(self, rows: list[Row], metric: str) -> None:
        self.rows, self.metric, self.best = rows, metric, _best(rows)
        for row in rows:
            if self.best and math.isfinite(row.mean):
                row.difference, row.margin = paired_difference(row.values, self.best.values)
        self._rate = next((key for key in rows[0].keys if key.endswith("learning_rate")), None)

    def _variant(self, row: Row) -> dict[str, Any]:
        return {key: value for key, value in row.keys.items() if key != self._rate}

    def _by_variant(self) -> list[list[Row]]:
        """The rows in groups that differ only in their learning rate."""
        groups: dict[str, list[Row]] = {}
        for row in self.rows:
            groups.setdefault(repr(self._variant(row)), []).append(row)
        return list(groups.values())

    @property
    def tuned(self) -> list[Row]:
        """Where the learning rate is varied beside other keys, each variant's row at its best rate. Else all rows."""
        variants = self._by_variant()
        chosen = self.rows if len(variants) == 1 else map(_best, variants)
        return [row for row in chosen if row and math.isfinite(row.mean)]

    @property
    def notes(self) -> list[str]:
        """What the table shows, and what it cannot."""
        notes = [*self._verdicts(), *self._edges()]
        for row in self.rows:
            if row.failures:
                count = f"{len(row.failures)} of {counted(len(row.values), 'run')}"
                notes.append(f"{count} failed with {label(row.keys) or 'this config'}: {row.failures[0].message}")
        runs = [run for row in self.rows for run in row.runs]
        if self.metric == "bits_per_byte":
            notes.append("The vocabularies differ, so the figures are in bits per byte.")
        if any(run.valid and run.valid.is_upper_bound for run in runs):
            notes.append("A diffusion model's figure is an upper bound: its true loss may be lower.")
        return [one_line(note) for note in notes]

    def _verdicts(self) -> Iterator[str]:
        if not self.best or not (others := [row for row in self.tuned if row is not self.best]):
            return
        yield f"The best is {label(self.best.keys)}."
        if len(self.best.values) == 1:
            yield "One seed cannot tell a difference from noise. Use three or more."
            return
        for row in sorted(others, key=lambda row: row.mean):
            amount = f"{row.difference:.4f} ± {row.margin:.4f}"
            verdict = f"within the noise of the best ({amount})" if row.is_within_noise else f"worse, by {amount}"
            if row.values == self.best.values:
                verdict = "exactly the same as the best, so these keys make no difference to the training"
            yield f"{label(row.keys)} is {verdict}."

    def _edges(self) -> Iterator[str]:
        if not (key := self._rate):
            return
        for rows in self._by_variant():
            rates, best = [row.keys[key] for row in rows], _best(rows)
            if best and len(rates) > 1 and all(isinstance(rate, int | float) for rate in rates):
                whose = f" for {label(self._variant(best))}" if self._variant(best) else ""
                if side := {min(rates): "lower", max(rates): "higher"}.get(best.keys[key]):
                    yield f"The best rate{whose}, {best.keys[key]:g}, is at the edge of the grid. Try a {side} one."

    def _cells(self) -> list[list[str]]:
        def figures(row: Row) -> list[str]:
            if not math.isfinite(row.mean):
                return ["diverged" if row.failures and row.failures[0].has_diverged else "failed", "", ""]
            margin = f" ± {row.margin:.4f}" if math.isfinite(row.margin) else ""
            distance = "best" if row is self.best else f"{row.difference:+.4f}{margin}"
            return [f"{row.mean:.4f}", "" if math.isnan(row.std) else f"{row.std:.4f}", distance]

        names = [key.removeprefix("optimizer.") for key in self.rows[0].keys]
        return [[*names, _UNITS[self.metric], "std", "from the best", "parameters", "seconds"]] + [
            [
                *(one_line(spelt(value)) for value in row.keys.values()),
                *figures(row),
                *([f"{row.parameters:,}", f"{row.seconds:.1f}"] if row.runs else ["", ""]),
            ]
            for row in self.rows
        ]

    def _lines(self) -> list[str]:
        count = len(self.rows[0].values)
        method = f"Means over {count} seeds. ± is the {CONFIDENCE:.0%} interval of the differences, seed by seed."
        return [*self.notes, *[method] * (count > 1)]

    def __str__(self) -> str:
        return "\n".join([table(self._cells()), "", *self._lines()]).strip()

    __repr__ = __str__

    def _repr_html_(self) -> str:
        return formats.as_html(self._cells(), self._lines(), self.plot()._repr_png_())

    def to_markdown(self) -> str:
        return formats.as_markdown(self._cells(), self._lines())

    def to_csv(self) -> str:
        return formats.as_csv(
            [row.keys | row.figures() | {"metric": self.metric, "seeds": len(row.values)} for row in self.rows]
        )

    def to_json(self) -> dict[str, Any]:
        def content(row: Row) -> dict[str, Any]:
            keys = {key: spelt(value) if callable(value) else value for key, value in row.keys.items()}
            verdict = {"is_best": row is self.best, "is_within_noise": row is not self.best and row.is_within_noise}
            return {
                "keys": keys,
                **row.figures(),
                **verdict,
                "values": row.values,
                "runs": [run.run for run in row.runs],
            }

        return {"metric": self.metric, "rows": [content(row) for row in self.rows], "notes": self.notes}

    def plot(self, by: str | None = None, rows: Sequence[Row] | None = None) -> "Plot":
        """Mean validation curves of `rows`, or of the `tuned` ones, by `tokens` or by `time`, with bands of ± std."""
        from ..reporting.plots import draw_bands

        name, by = f"{self.metric}.valid", by or ("tokens" if self.metric == "loss" else "time")
        curves = [
            (
                ", ".join(f"{key.removeprefix('optimizer.')}={spelt(value)}" for key, value in row.keys.items()),
                [run.metrics[name] for run in row.runs],
            )
            for row in (self.tuned if rows is None else rows)
            if row.runs
        ]
        return draw_bands(
            curves, by, f"validation {_UNITS[self.metric]}" + " (nats per token)" * (self.metric == "loss")
        )

    def save(self, path: str | os.PathLike[str]) -> None:
        """The table as .csv or .md, or the curves as .png, .svg or .pdf."""
        if (suffix := (path := check_destination(path)).suffix.lower()) in formats.PICTURES:
            return self.plot().save(path)
        with atomic(path) as partial:
            partial.write_text(self.to_csv() if suffix == ".csv" else self.to_markdown(), encoding="utf-8")
        return None


def _best(rows: Sequence[Row]) -> Row | None:
    return min((row for row in rows if math.isfinite(row.mean)), key=lambda row: row.mean, default=None)
