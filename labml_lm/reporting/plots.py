"""Loss and accuracy curves. They are drawn without pyplot, so no window opens and no global state changes."""

import io
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from ..console import one_line
from ..errors import UserError, one_of, refuse
from ..storage import atomic, refuse_to_overwrite
from .metrics import Metrics, Series

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]  # Okabe and Ito's
MARKERS = "os^DvPX*"
_MAX_POINTS = 250
_MARK = "Plotted by labml_lm"  # in a picture's metadata. Only a picture that has it is ever replaced.
_MARKS: dict[str, dict[str, Any]] = {
    "png": {"metadata": {"Software": _MARK}},
    "svg": {"metadata": {"Creator": _MARK}},
    "pdf": {"metadata": {"Creator": _MARK}},
    "jpg": {"pil_kwargs": {"comment": _MARK}},
    "jpeg": {"pil_kwargs": {"comment": _MARK}},
    "webp": {"pil_kwargs": {"xmp": _MARK.encode()}},
}


class Plot(Figure):
    """A figure that a notebook shows by itself."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png", pil_kwargs={"compress_level": 3})
        return picture.getvalue()

    def save(self, path: Path) -> None:
        kind = path.suffix.lower().lstrip(".") or "png"
        if kind not in _MARKS:
            raise UserError(f"Cannot draw a .{kind} file. Use .png, .svg, .pdf or .jpg.")
        refuse_to_overwrite(path, _MARK.encode(), "a plot")
        with atomic(path) as partial:
            self.savefig(partial, format=kind, dpi=150, **_MARKS[kind])


def _points(series: Series, by: str) -> np.ndarray:
    """x and y, as the means of neighbouring values if there are many."""
    points = np.array([series.steps if by == "tokens" else series.seconds, series.values])
    if points.shape[1] <= _MAX_POINTS:
        return points
    return np.stack([part.mean(1) for part in np.array_split(points, _MAX_POINTS, axis=1)], 1)


def _zoom(axes: Axes) -> None:
    """Fit the y axis to all but the first tenth of each curve, which would flatten the rest."""
    curves = [np.asarray(line.get_xydata()) for line in axes.lines]
    late = np.concatenate([[], *(xy[xy[:, 0] >= 0.1 * xy[-1, 0], 1] for xy in curves)])
    late = late[np.isfinite(late)]
    if len(late) > 1 and (margin := 0.08 * np.ptp(late)):
        axes.set_ylim(late.min() - margin, late.max() + margin)


def draw(runs: Mapping[str, Metrics], by: str = "tokens") -> Plot:
    """One run's training and validation curves, or several runs' side by side, by `tokens` or by `time`."""
    refuse(one_of(["tokens", "time"], by=by))
    figure = Plot(figsize=(9, 3.4), dpi=90, facecolor="white")
    figure.subplots_adjust(left=0.075, right=0.985, top=0.96, bottom=0.15, wspace=0.22)
    for axes, name in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for i, (label, metrics) in enumerate(runs.items()):
            label = one_line(label).replace("$", r"\$").lstrip("_")
            for split in ("train", "valid"):
                if f"{name}.{split}" not in metrics:
                    continue
                is_valid, is_alone = split == "valid", len(runs) == 1
                style = (
                    {"marker": MARKERS[i % len(MARKERS)], "markersize": 4}
                    if is_valid
                    else {"linewidth": 1, "alpha": 0.8 if is_alone else 0.3}
                )
                colour = COLOURS[is_valid if is_alone else i % len(COLOURS)]
                is_named = is_valid or f"{name}.valid" not in metrics
                title = split if is_alone else label if is_named else None
                axes.plot(*_points(metrics[f"{name}.{split}"], by), color=colour, label=title, **style)
        _zoom(axes)
        axes.set_xlabel("training tokens" if by == "tokens" else "training seconds")
        axes.set_ylabel("loss (nats per token)" if name == "loss" else "accuracy")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_locator(MaxNLocator(5))
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        axes.grid(alpha=0.25)
        axes.spines[["top", "right"]].set_visible(False)
        if name == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if axes.lines and name == "loss":
            axes.legend(
                frameon=False,
                fontsize=9,
                loc="upper right",
                title=None if len(runs) == 1 else "valid (train is faint)",
                title_fontsize=9,
            )
    return figure
