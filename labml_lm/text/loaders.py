"""Batches of `(data, target)`, each `[seq_len, batch]`. An epoch's batches depend on the seed and its number alone."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError, at_least, refuse
from .cache import Tokens

IGNORED = -100  # a target that is not scored
_DRIFT = 0.1  # of a training window, in each epoch
Batch = tuple[Tensor, ...]


def as_batch(data: np.ndarray, target: np.ndarray) -> Batch:
    """Rows of ids, turned to labml's layout."""
    return torch.from_numpy(data.T.copy()), torch.from_numpy(target.T.copy())


def worth_predicting(target: Tensor, multiple: int = 128) -> Tensor:
    """The positions that have a target, and enough others to make a round number.

    oneDNN compiles and keeps a kernel for each shape that it meets, which costs both time and memory.
    """
    is_scored = (target >= 0).flatten()
    return (is_scored | ((~is_scored).cumsum(0) <= -int(is_scored.sum()) % multiple)).view_as(target)


@dataclass(frozen=True)
class Windows:
    """The windows in which every token of a stream but the first is a target exactly once.

    Each window after the first begins with `context` tokens that were targets in the windows before it.
    """

    tokens: Tokens
    seq_len: int
    context: int = 0
    target_shift = 1  # how far a token stands after the position that predicts it

    def __post_init__(self) -> None:
        refuse(at_least(1, seq_len=self.seq_len) + at_least(0, context_window=self.context))
        if self.context >= self.seq_len:
            raise UserError(f"context_window ({self.context}) must be less than seq_len ({self.seq_len}).")

    def __len__(self) -> int:
        n_targets = len(self.tokens) - 1
        return max(math.ceil((n_targets - self.context) / (self.seq_len - self.context)), int(n_targets > 0))

    def target_counts(self) -> np.ndarray:
        ends = np.minimum(self.start_of(np.arange(len(self))) + self.seq_len, len(self.tokens) - 1)
        return np.diff(ends, prepend=0)

    def start_of(self, numbers: np.ndarray) -> np.ndarray:
        return numbers * (self.seq_len - self.context)

    def subset(self, max_tokens: int | None) -> np.ndarray:
        """The numbers of all the windows or, if they hold over `max_tokens`, of some that are spread evenly."""
        if max_tokens is None or len(self.tokens) - 1 <= max_tokens:
            return np.arange(len(self))
        count = min(max(max_tokens // (self.seq_len - self.context), 1), len(self))
        return np.arange(count) * len(self) // count

    def rows(self, numbers: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Data and targets, `[len(numbers), width]`. The short last window is padded if it stands beside others."""
        starts = self.start_of(numbers)[:, None]
        positions = starts + np.arange(min(self.seq_len + 1, len(self.tokens) - starts.min()))
        ids = self.tokens.take(np.minimum(positions, len(self.tokens) - 1))
        is_real = positions[:, 1:] < len(self.tokens)
        is_scored = is_real & ((positions[:, 1:] > starts + self.context) | (starts == 0))
        return np.where(is_real, ids[:, :-1], 0), np.where(is_scored, ids[:, 1:], IGNORED)

    def groups(self, numbers: np.ndarray, size: int) -> list[np.ndarray]:
        """The numbers in groups that need no padding: the last window, which may be short, stands alone."""
        n_full = int(np.searchsorted(numbers, len(self) - 1))
        groups = [*np.split(numbers[:n_full], range(size, n_full, size)), numbers[n_full:]]
        return [group for group in groups if len(group)]


class Loader(ABC):
    """A loader that can start anywhere. Iterating over it gives its first epoch."""

    is_sequential = False  # whether each column of a batch continues that of the batch before

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def epoch(self, number: int, start: int = 0) -> Iterator[Batch]:
        """The batches of an epoch, without the first `start`."""

    def __iter__(self) -> Iterator[Batch]:
        return self.epoch(0)


@dataclass(frozen=True)
class Order:
    """Of the windows, from one epoch to the next."""

    reshuffle_after: int = 1  # so many epochs share the first order
    with_replacement: bool = False


class ShuffledLoader(Loader):
    """Windows in a random order. They begin at a new offset in each epoch.

    While the order stays, they move on only a little, so most tokens come back after just one epoch, when weight decay
    has had the most time to forget them.
    """

    def __init__(self, tokens: Tokens, seq_len: int, batch_size: int, seed: int, order: Order) -> None:
        self.tokens, self.seq_len, self.batch_size = tokens, seq_len, batch_size
        self.seed, self.order = seed, order
        self.n_windows = (len(tokens) - 1) // seq_len

    def __len__(self) -> int:
        return math.ceil(self.n_windows / self.batch_size)

    def epoch(self, number: int, start: int = 0) -> Iterator[Batch]:
        keeps_order = number < self.order.reshuffle_after and not self.order.with_replacement
        shuffles, moves = (0, number) if keeps_order else (number, 0)
        rng = np.random.default_rng([self.seed, shuffles])
        offset = rng.integers(self.seq_len) + moves * math.ceil(_DRIFT * self.seq_len)
        if self.order.with_replacement:
            order = rng.integers(self.n_windows, size=self.n_windows, dtype=np.uint32)
        else:
            rng.shuffle(order := np.arange(self.n_windows, dtype=np.uint32))
        rows, columns = np.arange(self.seq_len + 1)[:, None], np.arange(self.batch_size)
        for index in range(start, len(self)):
            # The last batch is filled up from the first, so that every step has one shape.
            windows = order[(index * self.batch_size + columns) % self.n_windows].astype(np.int64)
            starts = (windows * self.seq_len + offset) % (self.n_windows * self.seq_len)
            starts[starts + self.seq_len >= len(self.tokens)] = 0  # the head of the text, which the offset left out
            ids = self.tokens.take(starts + rows)
            yield torch.from_numpy(ids[:-1].copy()), torch.from_numpy(ids[1:])


class SequentialLoader(Loader):
    """The text cut into `batch_size` stretches, which are read side by side."""

    is_sequential = True

    def __init__(self, tokens: Tokens, seq_len: int, batch_size: int) -> None:
        self.tokens, self.seq_len, self.batch_size = tokens, seq_len, batch_size
        self.stretch = (len(tokens) - 1) // batch_size
        if not self.stretch:
            raise UserError(f"The training text is too short: {len(tokens)} tokens for a batch_size of {batch_size}.")

    def __len__(self) -> int:
        return math.ceil(self.stretch / self.seq_len)

    def epoch(self, number: int, start: int = 0) -> Iterator[Batch]:
        for offset in range(start * self.seq_len, self.stretch, self.seq_len):
            rows = np.arange(offset, min(offset + self.seq_len, self.stretch) + 1)
            ids = self.tokens.take(np.arange(self.batch_size)[:, None] * self.stretch + rows)
            yield as_batch(ids[:, :-1], ids[:, 1:])


class ValidLoader(Loader):
    """The same windows in either arrangement, so that a model without memory gets the same loss from both."""

    def __init__(self, tokens: Tokens, seq_len: int, batch_size: int, max_tokens: int | None, sequential: bool) -> None:
        self.windows, self.is_sequential = Windows(tokens, seq_len), sequential
        numbers = self.windows.subset(max_tokens)
        self.is_capped = len(numbers) < len(self.windows)
        self.groups = self.windows.groups(numbers, batch_size)
        if sequential:  # a model with a memory needs the same columns throughout: windows past the end fill them up
            length = math.ceil(len(numbers) / batch_size)
            filled = np.append(numbers, np.full(-len(numbers) % length, len(self.windows)))
            self.groups = list(filled.reshape(-1, length).T)

    def __len__(self) -> int:
        return len(self.groups)

    def epoch(self, number: int, start: int = 0) -> Iterator[Batch]:
        return (as_batch(*self.windows.rows(group)) for group in self.groups[start:])
