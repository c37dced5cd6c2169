"""Ways to choose the next token: each row by itself, or in a beam search."""

import random
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Callable, Sequence
from itertools import groupby, repeat

import torch
from torch import Tensor

from .rules import Row, Rule
from .templates import SLOT

Choice = tuple[int, Row]  # a row after a step, and the index of the row that it grew from
_Extension = tuple[
    int, int, float, float
]  # a beam's index, its next token, that token's log-probability, and the score
_BLOCK = 128


def draw(scores: Tensor, uniforms: list[float]) -> Tensor:
    """One token for each row of scores. The running sum is in float64, which keeps a large vocabulary's tail."""
    totals = scores.softmax(-1).to("cpu" if scores.is_mps else scores.device).cumsum(-1, dtype=torch.float64)
    marks = totals.new_tensor(uniforms)[:, None] * totals[:, -1:]
    return torch.searchsorted(totals, marks, right=True).clamp_(max=scores.shape[-1] - 1).to(scores.device)


def largest(scores: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """`topk`. In a large vocabulary it is several times faster to find the k best blocks first."""
    n_blocks = scores.shape[-1] // _BLOCK
    if n_blocks < 4 * k or not scores.is_cpu:
        return scores.topk(min(k, scores.shape[-1]))
    blocks = scores[:, : n_blocks * _BLOCK].unflatten(1, (n_blocks, _BLOCK)).amax(-1).topk(k).indices
    rest = torch.arange(n_blocks * _BLOCK, scores.shape[-1]).expand(len(scores), -1)
    places = torch.cat([(blocks[..., None] * _BLOCK + torch.arange(_BLOCK)).flatten(1), rest], 1)
    values, among = scores.gather(1, places).topk(k)
    return values, places.gather(1, among)


class Search(ABC):
    copies = range(1)  # the samples that each template starts with

    def __init__(self, rules: Sequence[Rule], has_ended: Callable[[Row], bool]) -> None:
        self.rules, self.has_ended = rules, has_ended
        self.finished: dict[int, list[Row]] = defaultdict(list)

    @abstractmethod
    def step(
        self, rows: list[Row], logits: Tensor, log_probs: Tensor, forced: list[int]
    ) -> tuple[list[Choice], list[Choice]]:
        """The rows that go on, and those that have ended. `forced` has each row's given token, or `SLOT`."""

    def finish(self, row: Row) -> None:
        self.finished[row.number].append(row)

    def results(self, number: int) -> list[Row]:
        return sorted(self.finished[number], key=lambda row: row.copy)

    def _scores(self, scores: Tensor, rows: list[Row], log_probs: Tensor, forced: list[int]) -> Tensor:
        given = [i for i, token in enumerate(forced) if token != SLOT]
        if self.rules or given:
            scores = scores.to(torch.float32, copy=True)
        for rule in self.rules:
            scores = rule(scores, rows)
        for i in given:
            scores[i] = -torch.inf
            scores[i, forced[i]] = log_probs[i, forced[i]]
        return scores


class Sampling(Search):
    """Greedy without `seeds`. With them, each sample has its own stream of random numbers, whatever its batch."""

    def __init__(
        self, rules: Sequence[Rule], has_ended: Callable[[Row], bool], copies: range, seeds: list[str]
    ) -> None:
        super().__init__(rules, has_ended)
        self.copies = copies
        self.streams = [{copy: random.Random(f"{seed} {copy}") for copy in copies} for seed in seeds]

    def step(
        self, rows: list[Row], logits: Tensor, log_probs: Tensor, forced: list[int]
    ) -> tuple[list[Choice], list[Choice]]:
        scores = self._scores(logits, rows, log_probs, forced)
        if self.streams:
            # A given token uses up no number, as it would not if its row were alone.
            pairs = zip(rows, forced or repeat(SLOT), strict=False)
            tokens = draw(
                scores, [self.streams[row.number][row.copy].random() if token == SLOT else 0.5 for row, token in pairs]
            )
        else:
            tokens = scores.argmax(-1, keepdim=True)
        chosen = zip(
            rows, tokens.tolist(), log_probs.gather(1, tokens).tolist(), scores.gather(1, tokens).tolist(), strict=True
        )
        live: list[Choice] = []
        ended: list[Choice] = []
        for i, (row, [token], [logprob], [score]) in enumerate(chosen):
            if is_allowed := score > -torch.inf:  # or the rules have left no token
                row.add(token, logprob)
            (live if is_allowed and not self.has_ended(row) else ended).append((i, row))
        return live, ended


class Beams(Search):
    """Keeps the `width` best rows of each template, and ranks those that end by score / n_new ^ length_penalty."""

    def __init__(
        self,
        rules: Sequence[Rule],
        has_ended: Callable[[Row], bool],
        width: int,
        n_best: int,
        length_penalty: float,
        n_ends: int,
    ) -> None:
        super().__init__(rules, has_ended)
        self.width, self.n_best, self.length_penalty = width, n_best, length_penalty
        self.n_candidates = width * max(2, 1 + n_ends)  # so that `width` are left if all the best ones end

    def rank(self, row: Row) -> float:
        return row.score / max(row.n_new, 1) ** self.length_penalty

    def results(self, number: int) -> list[Row]:
        return sorted(self.finished[number], key=self.rank, reverse=True)[: self.n_best]

    def step(
        self, rows: list[Row], logits: Tensor, log_probs: Tensor, forced: list[int]
    ) -> tuple[list[Choice], list[Choice]]:
        best, places = largest(self._scores(log_probs, rows, log_probs, forced), self.n_candidates)
        gains, tokens, logprobs = best.tolist(), places.tolist(), log_probs.gather(1, places).tolist()
        live: list[Choice] = []
        ended: list[Choice] = []
        for number, group in groupby(range(len(rows)), lambda i: rows[i].number):
            members = list(group)
            candidates = sorted(
                (-rows[i].score - gain, i, j) for i in members for j, gain in enumerate(gains[i]) if gain > -torch.inf
            )
            going: list[_Extension] = []
            ending = [] if candidates else [(i, rows[i]) for i in members]
            for place, (cost, i, j) in enumerate(candidates[: self.n_candidates]):
                if len(going) == self.width:
                    break
                rows[i].add(tokens[i][j], logprobs[i][j])
                if not self.has_ended(rows[i]):
                    going.append((i, tokens[i][j], logprobs[i][j], -cost))
                elif place < self.width:
                    ending.append((i, row := rows[i].branch()))
                    row.score = -cost
                rows[i].take_back(1)
            grown = _extended(rows, members, going) if going else []
            ranks = sorted(map(self.rank, self.finished[number] + [row for _, row in ending]), reverse=True)
            if len(ranks) < self.width or any(ranks[self.width - 1] < self.rank(row) for _, row in grown):
                live += grown
            ended += ending
        return live, ended


def _extended(rows: list[Row], members: list[int], going: list[_Extension]) -> list[Choice]:
    """A beam's best extension takes its row and its place. The others take those of beams that have dropped out.

    So neither a row's tokens nor its KV cache is copied whole.
    """
    heirs = {extension[0]: extension for extension in reversed(going)}
    free = [i for i in reversed(members) if i not in heirs]
    placed = {i: (rows[i], extension) for i, extension in heirs.items()}
    for n, extension in enumerate(each for each in going if heirs[each[0]] is not each):
        parent = rows[extension[0]]
        place = free.pop() if free else len(rows) + n
        placed[place] = rows[place].become(parent) if place < len(rows) else parent.branch(), extension
    grown = []
    for place in sorted(placed):
        row, (i, token, logprob, score) = placed[place]
        row.add(token, logprob)
        row.score = score
        grown.append((i, row))
    return grown
