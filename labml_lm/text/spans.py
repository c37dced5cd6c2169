"""Sets of positions, as arrays `[n, 2]` of sorted spans that do not overlap."""

import numpy as np

NO_SPANS = np.zeros((0, 2), np.int64)


def length(spans: np.ndarray) -> int:
    return int((spans[:, 1] - spans[:, 0]).sum())


def covers(spans: np.ndarray, positions: np.ndarray) -> np.ndarray:
    """Which of the positions lie in a span."""
    return np.searchsorted(spans.ravel(), positions, "right") % 2 == 1


def in_order(*parts: np.ndarray) -> np.ndarray:
    spans = np.concatenate(parts)
    return spans[np.argsort(spans[:, 0], kind="stable")]


def merged(spans: np.ndarray) -> np.ndarray:
    """Spans that are sorted by their starts, with those that overlap joined."""
    reach = np.maximum.accumulate(spans[:, 1])
    is_first = spans[:, 0] >= np.append(-1, reach[:-1])
    return np.stack([spans[is_first, 0], reach[np.roll(is_first, -1)]], 1)


def without(spans: np.ndarray, holes: np.ndarray) -> np.ndarray:
    if not len(holes):
        return spans
    edges = np.union1d(spans, holes)
    parts = np.stack([edges[:-1], edges[1:]], 1)
    return parts[covers(spans, parts[:, 0]) & ~covers(holes, parts[:, 0])]
