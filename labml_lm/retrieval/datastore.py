"""A datastore on the disk: a key for each scored token of a corpus, the corpus itself, and an index of the keys."""

import json
import math
import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch

from ..errors import UserError
from ..escaping import one_line
from ..storage import damaged, read_json, reading
from ..text.cache import Tokens, read_tokens
from ..text.layouts import PAIRS
from ..text.tokenizers import Tokenizer
from .faiss_index import FaissIndex, empty_index

REMEDY = "Run `index` again, into a new folder."
N_CONTEXT = 20  # tokens shown before a neighbour
_MAX_CODE_BYTES = 1.6e9  # past this, the index holds keys more coarsely than at a byte for each number
_MAX_FLAT = 20_000


@dataclass
class Neighbor:
    distance: float
    before: str
    token: str
    file: str
    line: int

    def __str__(self) -> str:
        return one_line(f"{self.distance:9.2f}  {self.before}[[{self.token}]]  {self.file}:{self.line}")


class Keys:
    """The memory-mapped keys. What is read is copied out, and does not stay in the process's memory."""

    def __init__(self, path: Path, entries: int, width: int, dtype: str) -> None:
        if not path.exists() or path.stat().st_size != entries * width * np.dtype(dtype).itemsize:
            raise damaged(path, "it has the wrong size", REMEDY)
        with reading(path, REMEDY), path.open("rb") as file:
            mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        self._mapped = Tokens(np.frombuffer(mapping, dtype).reshape(entries, width), mapping=mapping)
        self.entries, self.width = entries, width

    def take(self, rows: np.ndarray | slice) -> np.ndarray:
        if isinstance(rows, np.ndarray) and len(rows) > 4096:  # each row that is touched maps its neighbours too
            return np.concatenate([self.take(rows[start : start + 4096]) for start in range(0, len(rows), 4096)])
        taken = torch.from_numpy(np.array(self._mapped.ids[rows])).float().numpy()  # numpy is slow at float16
        self._mapped.release()
        return taken

    def blocks(self, start: int, end: int) -> Iterator[tuple[int, np.ndarray]]:
        size = max((1 << 23) // self.width, 1)
        return ((first, self.take(slice(first, min(first + size, end)))) for first in range(start, end, size))


def is_datastore(folder: Path) -> bool:
    """Whether `index` made or began this folder. Another program may have a plan.json too."""
    with suppress(OSError, ValueError, AttributeError):
        return {"format", "model", "corpus"} <= json.loads((folder / "plan.json").read_bytes()).keys()
    return all(os.path.exists(folder / name) for name in ("keys.bin", "positions.bin"))


def fit_index(index: FaissIndex, keys: Keys, metric: str) -> None:
    """Make an index of the kind that suits the number of keys, trained on a sample of them."""
    n_cells = 2 ** round(math.log2(keys.entries) / 2)
    recipe = f"IVF{n_cells},SQ8"
    if keys.entries <= _MAX_FLAT:
        recipe = "Flat"
    elif keys.entries * keys.width > _MAX_CODE_BYTES:
        parts = [m for m in range(1, keys.width + 1) if keys.width % m == 0 and m * keys.entries <= 2 * _MAX_CODE_BYTES]
        recipe = f"IVF{n_cells},PQ{max(parts[:-1], default=1)}x4fsr"
    sample = None if recipe == "Flat" else np.random.default_rng(0).choice(keys.entries, 40 * n_cells, replace=False)
    index.create(keys.width, recipe, metric, None if sample is None else keys.take(np.sort(sample)))


class Datastore:
    def __init__(self, path: str | os.PathLike[str], facts: dict[str, Any] | None = None) -> None:
        """Open a finished datastore, or one that is being built from the facts so far."""
        self.path = Path(path).expanduser()
        if not is_datastore(self.path):
            raise UserError(f"{self.path} is not a datastore. Make one with: labml-lm index MODEL --out FOLDER")
        if facts is None and not (self.path / "datastore.json").exists():
            raise UserError(f"The datastore {self.path} is unfinished. Run the same `index` again to go on.")
        self.facts = facts or read_json(self.path / "datastore.json", REMEDY)
        self.entries: int = self.facts["entries"]
        self.keys = Keys(self.path / "keys.bin", self.entries, self.facts["width"], self.facts["dtype"])
        self.tokens = read_tokens(self.path, REMEDY)
        self.positions = self._array("positions.bin")
        if len(self.positions) != self.entries:
            raise damaged(self.path / "positions.bin", "it has the wrong size", REMEDY)

    def _array(self, name: str) -> np.ndarray:
        with reading(path := self.path / name, REMEDY):
            if not (size := path.stat().st_size) or size % 8:
                raise damaged(path, "it has the wrong size", REMEDY)
            return np.memmap(path, "<i8", "r")

    @cached_property
    def index(self) -> FaissIndex:
        index, path, remedy = empty_index(), self.path / "index.faiss", "Run the same `index` again."
        try:
            with reading(path, remedy):
                index.load(path)
        except RuntimeError:
            raise damaged(path, "faiss cannot read it", remedy) from None
        return index

    def search(self, queries: np.ndarray, k: int, probes: int, rescore: bool) -> tuple[np.ndarray, np.ndarray]:
        """Distances and entries, nearest first. Where too few were found, the entry is −1 and the distance ∞."""
        distances, entries = self.index.search(queries, min(k, self.entries), probes)
        is_l2 = self.facts["metric"] == "l2"
        if rescore:
            for query, found, row in zip(queries, entries, distances, strict=True):
                keys = self.keys.take(found.clip(min=0))
                row[:] = np.square(keys - query).sum(1) if is_l2 else keys @ query
        distances = np.where(entries < 0, np.inf, distances if is_l2 else -distances)
        if rescore:
            order = distances.argsort(1, kind="stable")
            return np.take_along_axis(distances, order, 1), np.take_along_axis(entries, order, 1)
        return distances, entries

    def exact(self, queries: np.ndarray, k: int, n_entries: int) -> np.ndarray:
        """The distances of the true nearest among the first `n_entries`."""
        asked, nearest = torch.from_numpy(queries), torch.zeros(len(queries), 0)
        for _, block in self.keys.blocks(0, n_entries):
            keys = torch.from_numpy(block)
            if self.facts["metric"] == "l2":
                distances = torch.addmm(keys.square().sum(1), asked, keys.T, alpha=-2) + asked.square().sum(1, True)
            else:
                distances = -(asked @ keys.T)
            distances = torch.cat([nearest, distances], 1)
            nearest = distances.topk(min(k, distances.shape[1]), largest=False).values
        return nearest.numpy()

    def values(self, entries: np.ndarray) -> np.ndarray:
        """The token that followed each entry's context."""
        return self.tokens.take(self.positions[entries.clip(min=0)])

    @cached_property
    def _lines(self) -> tuple[np.ndarray, list[str]]:
        files = json.loads((self.path / "files.json").read_bytes())["files"]
        return np.ascontiguousarray(self._array("lines.bin").reshape(-1, 3).T), files

    def describe(self, entry: int, distance: float, tokenizer: Tokenizer) -> Neighbor:
        (starts, files, lines), names = self._lines
        position = int(self.positions[entry])
        at = int(np.searchsorted(starts, position, "right")) - 1
        start = max(position - N_CONTEXT, 0) if self.tokens.layout != PAIRS else starts[at]
        before = self.tokens.take(slice(start, position)).tolist()
        texts = [tokenizer.decode(before)]
        if self.tokens.layout == PAIRS:  # the whole source, and the target so far
            end = before.index(tokenizer.end_id)
            texts = [tokenizer.decode(before[:end]), tokenizer.decode(before[end + 1 :])]
        token = tokenizer.spelling(int(self.tokens.ids[position]))
        return Neighbor(float(distance), " → ".join(texts), token, names[files[at]], int(lines[at]))
