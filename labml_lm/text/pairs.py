"""Batches of pairs and of chats.

A pair's row is the source, the end token, the target and the end token; only the last two are scored. In a chat's row,
the assistant's turns are.
"""

import math
from collections.abc import Iterator

import numpy as np

from ..errors import UserError
from .batching import batches_by_length
from .cache import Tokens
from .corpus import Corpus
from .layouts import FIRST, REPLY
from .loaders import IGNORED, Batch, Loader, as_batch

_POOL_BATCHES = 64  # this many batches' worth of pairs are sorted by length together


class PairTable:
    """Where each pair lies in a stream of tokens. Lengths include the end token."""

    target_shift = 1  # how far a token stands after the position that predicts it
    unit = "pair"

    def __init__(self, tokens: Tokens, end_id: int) -> None:
        ends = [np.flatnonzero(ids == end_id) + start + 1 for start, ids in tokens.blocks()]
        bounds = np.concatenate([[0], *ends]).astype(np.int64)
        self.tokens, self.end_id = tokens, end_id
        self.starts = bounds[:-1:2]
        self.source_lengths, self.target_lengths = np.diff(bounds)[::2], np.diff(bounds)[1::2]
        self.lengths = self.source_lengths + self._target_slots()

    def _target_slots(self) -> np.ndarray:
        return self.target_lengths

    def __len__(self) -> int:
        return len(self.starts)

    def hashes(self) -> np.ndarray:
        ends = self.starts + self.source_lengths + self.target_lengths
        return np.array(
            [hash(self.tokens.ids[start:end].tobytes()) for start, end in zip(self.starts, ends, strict=True)]
        )

    def target_counts(self) -> np.ndarray:
        return self.lengths - self.source_lengths

    def start_of(self, numbers: np.ndarray) -> np.ndarray:
        return self.starts[numbers]

    def check_lengths(self, limit: int, corpus: Corpus | None = None, by_side: bool = False) -> None:
        lengths = np.maximum(self.source_lengths, self.target_lengths) if by_side else self.lengths
        if (too_long := np.flatnonzero(lengths > limit)).size:
            number = int(too_long[0])
            where = corpus.location_of(number) if corpus else f"{self.unit.title()} {number + 1}"
            raise UserError(
                f"{where} takes {lengths[number]:,} tokens, and seq_len allows {limit:,}. "
                f"Shorten or remove the {self.unit}s that are too long ({len(too_long):,} in all), or raise seq_len."
            )

    def subset(self, max_tokens: int | None) -> np.ndarray:
        """The numbers of all the pairs or, if their targets hold over `max_tokens`, of some that are spread evenly."""
        share = min(max_tokens / max(int(self.target_lengths.sum()), 1), 1) if max_tokens else 1
        count = max(int(len(self) * share), min(len(self), 1))
        return np.arange(count) * len(self) // max(count, 1)

    def rows(self, numbers: np.ndarray, round_to: int = 1) -> tuple[np.ndarray, ...]:
        """Data and targets, `[len(numbers), width]`."""
        columns = np.arange(math.ceil(self.lengths[numbers].max() / round_to) * round_to)
        starts, n_source, n_target, lengths = (
            values[numbers, None] for values in (self.starts, self.source_lengths, self.target_lengths, self.lengths)
        )
        ids = self.tokens.take(starts + np.minimum(columns, n_source + n_target - 1))  # the end token repeats
        target = np.where(self._is_target(starts, n_source, columns) & (columns < lengths), ids, IGNORED)
        return self._data_and_target(ids, target, columns < lengths)

    def _is_target(self, starts: np.ndarray, n_source: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return columns >= n_source

    def _data_and_target(self, ids: np.ndarray, target: np.ndarray, is_real: np.ndarray) -> tuple[np.ndarray, ...]:
        return ids[:, :-1], target[:, 1:]


class ChatTable(PairTable):
    """A chat's replies count as its target, and all else as its source."""

    unit = "chat"

    def __init__(self, tokens: Tokens, end_id: int) -> None:
        assert tokens.parts is not None
        self.tokens, self.end_id, self.parts = tokens, end_id, tokens.parts
        starts, n_before, n_replied = [np.zeros(0, np.int64)], [np.zeros(0, np.int64)], 0
        for start, ids in tokens.blocks():
            parts = self.parts[start : start + len(ids)]
            firsts, replied = np.flatnonzero(parts == FIRST), n_replied + np.cumsum(parts == REPLY)
            starts, n_before, n_replied = [*starts, start + firsts], [*n_before, replied[firsts]], replied[-1]
        self.starts = np.concatenate(starts)
        self.lengths = np.diff(self.starts, append=len(tokens))
        self.target_lengths = np.diff(np.concatenate(n_before), append=n_replied)
        self.source_lengths = self.lengths - self.target_lengths

    def _is_target(self, starts: np.ndarray, n_source: np.ndarray, columns: np.ndarray) -> np.ndarray:
        return self.parts[np.minimum(starts + columns, len(self.parts) - 1)] == REPLY


def table_of(tokens: Tokens, end_id: int | None, of_pairs: type[PairTable] = PairTable) -> PairTable:
    assert end_id is not None
    return (ChatTable if tokens.layout.has_turns else of_pairs)(tokens, end_id)


class PairLoader(Loader):
    """Batches of rows of similar length, unless `by_length` is off. With a seed they are shuffled in each epoch."""

    def __init__(
        self, table: PairTable, batch_size: int, seed: int | None, max_tokens: int | None = None, by_length: bool = True
    ) -> None:
        self.table, self.batch_size, self.seed = table, batch_size, seed
        self.pool_size = batch_size * (_POOL_BATCHES if by_length else 1)
        self.numbers = table.subset(max_tokens)
        self.is_capped = len(self.numbers) < len(table)

    def __len__(self) -> int:
        return math.ceil(len(self.numbers) / self.batch_size)

    def batches(self, number: int) -> list[np.ndarray]:
        """The numbers of the rows in each batch of an epoch."""
        rng = np.random.default_rng([self.seed or 0, number])
        numbers = self.numbers if self.seed is None else rng.permutation(self.numbers)
        # Without a seed all are one pool, as `evaluate` has them: a pair's place seeds a diffusion model's masks.
        size = len(numbers) if self.seed is None else self.pool_size
        pools = np.split(numbers, range(size, len(numbers), size))
        batches = [
            pool[rows] for pool in pools for rows in batches_by_length(self.table.lengths[pool], self.batch_size)
        ]
        return batches if self.seed is None else [batches[index] for index in rng.permutation(len(self))]

    def epoch(self, number: int, start: int = 0) -> Iterator[Batch]:
        for rows in self.batches(number)[start:]:
            yield as_batch(*self.table.rows(rows, round_to=4))  # fewer shapes need fewer kernels
