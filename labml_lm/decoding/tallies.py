"""Running counts of a row's tokens, so that a rule against repetition need not look through them at every step."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Collection

import numpy as np


class Tally(ABC):
    """It follows one list of tokens, from the place `start` on."""

    def __init__(self, start: int) -> None:
        self.start = self.end = start

    @abstractmethod
    def _count(self, tokens: list[int], place: int, change: int) -> None: ...

    def catch_up(self, tokens: list[int]) -> None:
        for place in range(self.end, len(tokens)):
            self._count(tokens, place, 1)
        self.end = len(tokens)

    def go_back(self, tokens: list[int], length: int) -> None:
        """Before the list is cut to this length."""
        for place in range(length, self.end):
            self._count(tokens, place, -1)
        self.end = min(self.end, length)


class TokenCounts(Tally):
    def __init__(self, start: int, n_tokens: int) -> None:
        super().__init__(start)
        self.counts = np.zeros(n_tokens, np.int32)

    def _count(self, tokens: list[int], place: int, change: int) -> None:
        self.counts[tokens[place]] += change


class NGramCounts(Tally):
    def __init__(self, start: int, n: int) -> None:
        super().__init__(start)
        self.n = n
        self.after: dict[tuple[int, ...], Counter[int]] = defaultdict(Counter)  # what has followed each n − 1 tokens

    def _count(self, tokens: list[int], place: int, change: int) -> None:
        if (first := place - self.n + 1) >= self.start:
            followers = self.after[tuple(tokens[first:place])]
            followers[tokens[place]] += change
            if not followers[tokens[place]]:
                del followers[tokens[place]]

    def followers(self, tokens: list[int]) -> Collection[int]:
        """The tokens that would complete an n-gram that is there already."""
        return self.after.get(tuple(tokens[len(tokens) - self.n + 1 :]), ())
