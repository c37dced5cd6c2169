"""Loss and accuracy curves. They are drawn without pyplot, so no window opens and no global state changes."""

import io
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import colormaps
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from ..errors import UserError, one_of, refuse
from ..escaping import one_line
from ..storage import atomic, refuse_to_overwrite
from .metrics import Metrics, Series

COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000"]  # Okabe and Ito's
MARKERS = "os^DvPX*"
_MAX_POINTS = 250
_MAX_NAMED_TOKENS = 40
_MARK = "Plotted by labml_lm"  # in a picture's metadata. Only a picture that has it is ever replaced.
_MARKS: dict[str, dict[str, Any]] = {
    "png": {"metadata": {"Software": _MARK}},
    "svg": {"metadata": {"Creator": _MARK}},
    "pdf": {"metadata": {"Creator": _MARK}},
    "jpg": {"pil_kwargs": {"comment": _MARK}},
    "jpeg": {"pil_kwargs": {"comment": _MARK}},
    "webp": {"pil_kwargs": {"xmp": _MARK.encode()}},
}


def refuse_other_picture(path: Path) -> None:
    refuse_to_overwrite(path, _MARK.encode(), "a plot")


class Plot(Figure):
    """A figure that a notebook shows by itself."""

    def _repr_png_(self) -> bytes:
        picture = io.BytesIO()
        self.savefig(picture, format="png", pil_kwargs={"compress_level": 3})
        return picture.getvalue()

    def save(self, path: str | os.PathLike[str]) -> None:
        kind = (path := Path(path)).suffix.lower().lstrip(".") or "png"
        if kind not in _MARKS:
            raise UserError(f"Cannot draw a .{kind} file. Use .png, .svg, .pdf or .jpg.")
        refuse_other_picture(path)
        with atomic(path) as partial:
            self.savefig(partial, format=kind, dpi=200, **_MARKS[kind])


def as_label(text: str) -> str:
    """A user's text, which matplotlib must not take for a formula or for a hidden label."""
    return one_line(text).replace("$", r"\$").lstrip("_")


def _colours(count: int) -> list[Any]:
    return COLOURS if count <= len(COLOURS) else list(colormaps["turbo"](np.linspace(0, 1, count)))


def _points(series: Series, by: str) -> np.ndarray:
    """x and y, as the means of neighbouring values if there are many."""
    points = np.array([series.steps if by == "tokens" else series.seconds, series.values])
    if points.shape[1] <= _MAX_POINTS:
        return points
    return np.stack([part.mean(1) for part in np.array_split(points, _MAX_POINTS, axis=1)], 1)


def _zoom(axes: Axes) -> None:
    """Fit the y axis to all but the start of each curve, which would flatten the rest. Marked points count sooner."""
    curves = [(np.asarray(line.get_xydata()), 0.1 if line.get_marker() == "None" else 0.015) for line in axes.lines]
    late = np.concatenate([[], *(xy[xy[:, 0] >= start * xy[-1, 0], 1] for xy, start in curves)])
    late = late[np.isfinite(late)]
    if len(late) > 1 and (margin := 0.08 * np.ptp(late)):
        axes.set_ylim(late.min() - margin, late.max() + margin)


def _label_axes(axes: Axes, by: str, y_label: str) -> None:
    axes.set_xlabel("training tokens" if by == "tokens" else "training seconds")
    axes.set_ylabel(y_label)
    axes.set_xlim(left=0)
    axes.xaxis.set_major_locator(MaxNLocator(5, integer=by == "tokens"))
    axes.xaxis.set_major_formatter(EngFormatter(sep="") if by == "tokens" else "{x:,g}")
    if not axes.lines:
        axes.set(xticks=[], yticks=[])
    axes.grid(alpha=0.25)
    axes.spines[["top", "right"]].set_visible(False)


def draw(runs: Mapping[str, Metrics], by: str = "tokens") -> Plot:
    """One run's training and validation curves, or several runs' side by side, by `tokens` or by `time`."""
    refuse(one_of(["tokens", "time"], by=by))
    # The legend stands under the axes. Sizes are in inches, by hand, since matplotlib's layout would triple the time.
    n_columns = max(min(100 // (max(map(len, runs), default=0) + 8), 4), 1)
    legend = 0.3 if len(runs) == 1 else 0.35 + 0.2 * math.ceil(len(runs) / n_columns)
    figure, colours = Plot(figsize=(9, 3.4 + legend), dpi=90, facecolor="white"), _colours(len(runs))
    figure.subplots_adjust(0.075, (0.5 + legend) / (3.4 + legend), 0.985, 1 - 0.14 / (3.4 + legend), wspace=0.22)
    for axes, name in zip(figure.subplots(1, 2), ("loss", "accuracy"), strict=True):
        for i, (label, metrics) in enumerate(runs.items()):
            label = as_label(label)
            for split in ("train", "valid"):
                if f"{name}.{split}" not in metrics:
                    continue
                is_valid, is_alone = split == "valid", len(runs) == 1
                style = (
                    {"marker": MARKERS[i % len(MARKERS)], "markersize": 4}
                    if is_valid
                    else {"linewidth": 1, "alpha": 0.8 if is_alone else 0.3}
                )
                colour = colours[is_valid if is_alone else i]
                is_named = is_valid or f"{name}.valid" not in metrics
                title = split if is_alone else label if is_named else None
                axes.plot(*_points(metrics[f"{name}.{split}"], by), color=colour, label=title, **style)
        _zoom(axes)
        _label_axes(axes, by, "loss (nats per token)" if name == "loss" else "accuracy")
        if name == "accuracy":
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        if axes.lines and name == "loss":
            title = None if len(runs) == 1 else "valid (train is faint)"
            figure.legend(frameon=False, fontsize=9, loc="lower center", ncols=n_columns, title=title, title_fontsize=9)
    return figure


def draw_bands(curves: Sequence[tuple[str, Sequence[Series]]], by: str, y_label: str) -> Plot:
    """For each label, the mean of its seeds' curves, in a band of one standard deviation."""
    refuse(one_of(["tokens", "time"], by=by))
    figure = Plot(figsize=(5.5, 3.5 + 0.2 * len(curves)), dpi=110, facecolor="white", layout="constrained")
    axes = figure.subplots()
    for i, (label, seeds) in enumerate(curves):
        points = [_points(series, by) for series in seeds]
        # Runs of so many seconds end at different points, so they are matched by the share of the run that is done.
        done = points[0][0] / points[0][0, -1]
        x = done * np.mean([xs[-1] for xs, _ in points])
        values = np.array([np.interp(done, xs / xs[-1], ys) for xs, ys in points])
        mean, spread, colour = values.mean(0), values.std(0, ddof=min(len(seeds) - 1, 1)), _colours(len(curves))[i]
        axes.fill_between(x, mean - spread, mean + spread, color=colour, alpha=0.2, linewidth=0)
        marks: dict[str, Any] = {
            "marker": MARKERS[i % len(MARKERS)],
            "markersize": 4,
            "markevery": max(len(x) // 10, 1),
        }
        axes.plot(x, mean, color=colour, linewidth=1.5, label=as_label(label) or "mean", **marks)
    _zoom(axes)
    _label_axes(axes, by, y_label)
    if curves:
        figure.legend(frameon=False, fontsize=9, loc="outside lower left")
    return figure


def draw_attention(maps: Mapping[int, Mapping[int, np.ndarray]], tokens: Sequence[str]) -> Plot:
    """A heat map for each head of each layer. A row is a token, and its columns are where it looks."""
    n_heads, names = len(next(iter(maps.values()))), [as_label(token.strip(" ") or "·") or "_" for token in tokens]
    side = min(max(0.13 * len(tokens), 2.2), 4)
    figure = Plot(
        figsize=(side * n_heads + 1.2, side * len(maps) + 0.6), dpi=90, facecolor="white", layout="constrained"
    )
    grid = figure.subplots(len(maps), n_heads, squeeze=False, sharex=True, sharey=True)
    for row, (layer, heads) in zip(grid, maps.items(), strict=True):
        for axes, (head, weights) in zip(row, heads.items(), strict=True):
            image = axes.imshow(weights, cmap="Blues", vmin=0, vmax=1)
            axes.set_title(f"layer {layer}, head {head}", fontsize=9)
            axes.tick_params(length=0, labelsize=7)
            axes.tick_params("x", rotation=90 if max(map(len, names)) > 2 else 0)
    if len(tokens) <= _MAX_NAMED_TOKENS:
        grid[0, 0].set(xticks=range(len(names)), xticklabels=names, yticks=range(len(names)), yticklabels=names)
    figure.supxlabel("looks at", fontsize=9)
    figure.supylabel("token", fontsize=9)
    figure.colorbar(image, ax=grid, shrink=min(1.5 / len(maps), 0.8))
    return figure
