"""All that touches faiss. It imports no torch, so that it can run in a process of its own."""

import sys
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from ..errors import import_extra
from ..workers import Worker

# There the wheels of faiss and of torch each bring an OpenMP runtime, and a process that has both aborts.
NEEDS_OWN_PROCESS = sys.platform == "darwin"


class FaissIndex:
    """Files go through Python, because faiss cannot open a path outside ASCII on Windows."""

    def __init__(self) -> None:
        self.faiss = import_extra("faiss", "knn")
        self.index: Any = None

    def create(self, width: int, recipe: str, metric: str, sample: np.ndarray | None) -> None:
        kind = self.faiss.METRIC_L2 if metric == "l2" else self.faiss.METRIC_INNER_PRODUCT
        self.index = self.faiss.index_factory(width, recipe, kind)
        if sample is not None:
            self.index.cp.niter = 6
            self.index.train(sample)

    def add(self, keys: np.ndarray) -> None:
        self.index.add(keys)

    def search(self, queries: np.ndarray, k: int, probes: int) -> tuple[np.ndarray, np.ndarray]:
        if hasattr(self.index, "nprobe"):
            self.index.nprobe = probes
        return self.index.search(queries, k)

    def save(self, path: Path) -> None:
        with path.open("wb") as file:
            self.faiss.write_index(self.index, self.faiss.PyCallbackIOWriter(file.write))

    def load(self, path: Path) -> None:
        with path.open("rb") as file:
            self.index = self.faiss.read_index(self.faiss.PyCallbackIOReader(file.read))


class _Remote:
    def __init__(self) -> None:
        self.worker = Worker(FaissIndex)
        self.worker.call("__repr__")  # which fails now if faiss is missing

    def __getattr__(self, method: str) -> Any:
        return partial(self.worker.call, method)


def empty_index() -> FaissIndex:
    return _Remote() if NEEDS_OWN_PROCESS else FaissIndex()  # type: ignore[return-value]
