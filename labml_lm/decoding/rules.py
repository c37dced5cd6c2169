"""Rules change the scores of the next token. They keep no state of their own, so they compose and can be reused.

A rule is any function of the scores `[rows, n_tokens]` and of the rows so far that returns new scores. It may write
to the scores that it is given. A score of −∞ forbids a token.
"""

from collections.abc import Callable, Collection, Container, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .tallies import NGramCounts, Tally, TokenCounts


@dataclass(slots=True)
class Row:
    """One sequence that is being generated."""

    number: int  # of its template in the batch
    tokens: list[int]  # the prompt, and then the new tokens
    logprobs: list[float] = field(default_factory=list)  # of the new tokens, from the model and before any rule
    n_new: int = 0
    score: float = 0.0  # what a beam search ranks it by
    copy: int = 0  # which of its template's samples it is
    memory: Any = None  # once it has ended, if the caller asked for the KV cache
    n_steps: int = 0  # diffusion: the forward passes that changed it
    history: Sequence[list[int]] = ()  # diffusion: its new tokens after each, if the caller asked for them
    tallies: dict[Any, Any] = field(default_factory=dict)

    def add(self, token: int, logprob: float) -> None:
        self.tokens.append(token)
        self.logprobs.append(logprob)
        self.n_new += 1

    def branch(self) -> Row:
        return Row(self.number, self.tokens.copy(), self.logprobs.copy(), self.n_new, self.score, self.copy)

    def take_back(self, count: int) -> None:
        """Remove the newest tokens."""
        length = len(self.tokens) - count
        for tally in self.tallies.values():
            tally.go_back(self.tokens, length)
        del self.tokens[length:], self.logprobs[len(self.logprobs) - count :]
        self.n_new -= count

    def become(self, other: Row) -> Row:
        """As `other.branch()` for two beams of one search, but at the cost of the tokens in which they differ."""
        shared = len(self.logprobs)
        while shared and self.logprobs[shared - 1] is not other.logprobs[shared - 1]:  # copies hold the same objects
            shared -= 1
        self.take_back(count := len(self.logprobs) - shared)
        for token, logprob in zip(other.tokens[len(other.tokens) - count :], other.logprobs[shared:], strict=True):
            self.add(token, logprob)
        return self

    def tally[T: Tally](self, kind: Callable[[int, int], T], size: int, counts_prompt: bool) -> T:
        """Running counts of its tokens, brought up to date."""
        if (key := (kind, size, counts_prompt)) not in self.tallies:
            self.tallies[key] = kind(0 if counts_prompt else len(self.tokens) - self.n_new, size)
        self.tallies[key].catch_up(self.tokens)
        return self.tallies[key]

    def new_tokens(self, limit: int | None = None) -> list[int]:
        count = min(self.n_new, len(self.tokens), limit or self.n_new)
        return self.tokens[len(self.tokens) - count :]


Rule = Callable[[Tensor, Sequence[Row]], Tensor]


def _pairs(tokens_by_row: list[Collection[int]]) -> tuple[list[int], list[int]]:
    return [i for i, tokens in enumerate(tokens_by_row) for _ in tokens], [t for row in tokens_by_row for t in row]


def temperature(value: float) -> Rule:
    """p ∝ exp(score / T)"""
    return lambda scores, rows: (scores - scores.amax(-1, keepdim=True)) / max(value, 1e-30)


def top_k(k: int) -> Rule:
    """Keep the k likeliest tokens."""

    def rule(scores: Tensor, rows: Sequence[Row]) -> Tensor:
        best = scores.topk(min(k, scores.shape[-1]))
        return torch.full_like(scores, -torch.inf).scatter_(-1, best.indices, best.values)

    return rule


def top_p(p: float) -> Rule:
    """Keep the fewest likeliest tokens with Σ probability ≥ p."""

    def rule(scores: Tensor, rows: Sequence[Row]) -> Tensor:
        probabilities, k = scores.softmax(-1), 256
        while True:  # a full sort of a large vocabulary would cost as much as a small model's step
            best = probabilities.topk(min(k, scores.shape[-1]))
            totals = best.values.cumsum(-1)
            if k >= scores.shape[-1] or not (totals[:, -1] < p).any():
                break
            k *= 16
        kept = scores.gather(-1, best.indices).masked_fill_(totals - best.values >= p, -torch.inf)
        return torch.full_like(scores, -torch.inf).scatter_(-1, best.indices, kept)

    return rule


def min_p(ratio: float) -> Rule:
    """Keep the tokens with probability ≥ ratio · the highest probability."""
    return lambda scores, rows: scores.masked_fill_((scores - scores.amax(-1, keepdim=True)).exp() < ratio, -torch.inf)


def repetition_penalty(penalty: float, counts_prompt: bool = True) -> Rule:
    """For a token that was seen: score / penalty if the score is positive, and score · penalty if not."""

    def rule(scores: Tensor, rows: Sequence[Row]) -> Tensor:
        counts = np.stack([row.tally(TokenCounts, scores.shape[-1], counts_prompt).counts for row in rows])
        lowered = torch.where(scores > 0, scores / penalty, scores * penalty)
        return torch.where(torch.from_numpy(counts > 0).to(scores.device), lowered, scores)

    return rule


def ban(ids: Tensor) -> Rule:
    """Forbid these tokens."""
    return lambda scores, rows: scores.index_fill_(-1, ids, -torch.inf)


def block_ngrams(n: int, counts_prompt: bool = True) -> Rule:
    """Forbid the tokens that would repeat an n-gram."""

    def rule(scores: Tensor, rows: Sequence[Row]) -> Tensor:
        scores[_pairs([row.tally(NGramCounts, n, counts_prompt).followers(row.tokens) for row in rows])] = -torch.inf
        return scores

    return rule


def only_at(steps: Sequence[Container[int]], is_allowed: Tensor) -> Rule:
    """At some steps of each template, forbid all but some tokens."""

    def rule(scores: Tensor, rows: Sequence[Row]) -> Tensor:
        if due := [i for i, row in enumerate(rows) if row.n_new in steps[row.number]]:
            scores[due] = scores[due].masked_fill(~is_allowed, -torch.inf)
        return scores

    return rule


def min_length(n_new: int, end_tokens: Tensor) -> Rule:
    """Forbid the end tokens until there are `n_new` new tokens."""
    return lambda scores, rows: ban(end_tokens)(scores, rows) if rows[0].n_new < n_new else scores
