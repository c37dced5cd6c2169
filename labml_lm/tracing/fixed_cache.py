"""The KV cache of a traced step: arrays that ONNX Runtime writes in place."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from .sessions import Session

_SPARE_SLOTS = 16  # attention reads the empty slots too, and making room copies the cache


class FixedCache:
    """Each of its arrays has the batch on its first axis, in any order: `places` says where each row is."""

    def __init__(self, step: Session, arrays: dict[str, np.ndarray], length: int = 0) -> None:
        self.step, self.arrays, self.length = step, arrays, length
        self.places = np.arange(len(arrays["real"]))
        self._run: Callable[[], None] | None = None

    @classmethod
    def empty(cls, step: Session, n_rows: int, sources: Mapping[str, np.ndarray]) -> FixedCache:
        names = [name for name in step.inputs if name.startswith(("buffer", "recent", "real"))]
        return cls(step, {name: step.zeros(name, n_rows, 0) for name in names} | dict(sources))

    def _make_room(self, needed: int) -> None:
        n_rows, room = len(self.places), needed + max(_SPARE_SLOTS, needed // 16)
        for name in [name for name in self.arrays if name.startswith("buffer")]:
            wider = self.step.zeros(name, n_rows, room)
            wider[:, :, : self.length] = self.arrays[name][:, :, : self.length]
            self.arrays[name] = wider
        self.arrays["real"], self._run = np.ones((n_rows, room), bool), None

    def _bind(self, n_rows: int, n_new: int) -> Callable[[], None]:
        self._tokens, self._start = np.zeros((n_rows, n_new), np.int64), np.zeros((), np.int64)
        self._states = self.step.zeros("states", n_rows, n_new)
        state = {name: self.arrays[name.removeprefix("new_")] for name in self.step.outputs if name != "states"}
        given = {"tokens": self._tokens, "start": self._start}
        return self.step.bound(self.arrays | given, state | {"states": self._states})

    def read(self, tokens: np.ndarray, real: np.ndarray | None) -> np.ndarray:
        if (end := self.length + tokens.shape[1]) > self.arrays["real"].shape[1]:
            self._make_room(end)
        if self._run is None or self._tokens.shape != tokens.shape:
            self._run = self._bind(*tokens.shape)
        if real is None:
            self.arrays["real"].fill(True)
        else:
            self.arrays["real"][self.places, :end] = real
        self._tokens[self.places], self._start[()], self.length = tokens, self.length, end
        self._run()
        return self._states.take(self.places, 0)

    def select(self, rows: np.ndarray) -> FixedCache:
        arrays = {name: array.take(self.places[rows], 0) for name, array in self.arrays.items()}
        return FixedCache(self.step, arrays, self.length)

    def reorder(self, rows: list[int], shared: Callable[[int, int], int | None]) -> None:
        """`select` in place, for no more rows than there are. A row moves only to fill a gap, or to be doubled.

        `shared` says for two rows in how many first slots they agree, or None if even their sources differ.
        """
        places = self.places.tolist()
        heirs = {row: i for i, row in enumerate(rows) if places[row] < len(rows)}
        dropped = (row for row, place in enumerate(places) if place < len(rows) and row not in heirs)
        self.places = self.places[rows]
        for i, row in enumerate(rows):
            if heirs.get(row) != i:
                self.places[i] = places[other := next(dropped)]
                self._copy(places[row], places[other], shared(row, other))
        if len(rows) < len(places):
            self.arrays, self._run = {name: array[: len(rows)] for name, array in self.arrays.items()}, None

    def _copy(self, origin: int, target: int, n_shared: int | None) -> None:
        slots = slice(n_shared, self.length)
        for name, array in self.arrays.items():
            if name.startswith("buffer"):
                array[target, :, slots] = array[origin, :, slots]
            elif n_shared is None or name.startswith("recent"):
                array[target] = array[origin]
