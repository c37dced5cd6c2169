"""The one streaming decoder. Training-time samples, `generate`, `fill` and `translate` all drain it."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

import torch
from torch import Tensor

from ..errors import UserError
from ..models.interface import PLAIN, Cache, Predictor, View
from .rules import Row
from .search import Choice, Search
from .templates import SLOT, Template


@dataclass(frozen=True, repr=False, eq=False)
class Memory:
    """The newest tokens of a sequence, and the model's KV cache for all but the last. Using it never changes it."""

    predictor: Predictor
    tokens: list[int]
    cache: Cache
    pending: str = ""  # the space that its text ended in, which joins the next token

    def __repr__(self) -> str:
        return f"Memory({len(self.tokens)} tokens)"


@dataclass(frozen=True)
class CustomAttention:
    """A caller's mask `[L, L]`, position ids `[L]` and bias `[L, L]`. Positions from `L` on are as usual."""

    mask: Tensor | None = None
    positions: Tensor | None = None
    bias: Tensor | None = None

    def view(self, start: int, end: int, device: torch.device) -> View:
        """How the tokens from `start` to `end` see those before `end`."""

        def over(usual: Tensor, given: Tensor | None) -> Tensor | None:
            if given is None:
                return None
            part = given[start:end, :end]
            usual[: part.shape[0], : part.shape[1]] = part
            return usual[None].to(device)

        rows, columns, positions = torch.arange(start, end), torch.arange(end), None
        if self.positions is not None:
            last = len(self.positions) - 1
            positions = (self.positions[columns.clamp(max=last)] + (columns - last).clamp(min=0))[None].to(device)
        causal = columns <= rows[:, None]
        return View(None, over(causal, self.mask), positions, over(torch.zeros(causal.shape), self.bias))


class Decoder:
    """Fills a batch of templates from left to right.

    When the window is full, the oldest tokens go and the rest are read again, which works with every kind of model
    at a steady cost. That happens at fixed steps, so a row sees the same tokens in any batch.
    """

    def __init__(
        self,
        predictor: Predictor,
        templates: list[Template],
        search: Search,
        window: int,
        memory: Memory | None = None,
        attention: CustomAttention | None = None,
        keeps_memory: bool = False,
    ) -> None:
        self.predictor, self.templates, self.search, self.window = predictor, templates, search, window
        self.memory, self.attention, self.keeps_memory = memory, attention, keeps_memory
        self.rows = [Row(number, list(template.prompt)) for number, template in enumerate(templates)]
        self.length = max(template.length for template in templates)
        self.has_bodies = any(template.body for template in templates)
        self.step = 0
        self.horizon = 0  # the step up to which the window has room
        self.width = 0  # the tokens in the window, those not yet read included
        self.n_read = 0
        self.padding: list[int] = []  # on the left, by template
        self.cache: Cache
        if attention and max(len(template.prompt) for template in templates) + self.length - 1 > window:
            raise UserError(f"With your own mask, positions or bias, all must fit in the window of {window} tokens.")

    def __iter__(self) -> Iterator[list[Row]]:
        """Yield the rows that each step has added to. Afterwards the search holds the results."""
        while self.rows:
            with self.predictor.inference():
                if self.step == self.horizon:
                    self._make_room()
                changed = self._advance()
            yield changed

    def _make_room(self) -> None:
        stride, left = max(self.window // 4, 1), self.length - self.step
        longest = max(len(row.tokens) for row in self.rows)
        self.width = min(longest, self.window + 1 - max(min(stride, left), 1))
        room = self.window + 1 - self.width
        self.horizon = self.length if left <= room else self.step + room // stride * stride
        self.padding = [0] * len(self.templates)
        for row in self.rows:
            self.padding[row.number] = max(self.width - len(row.tokens), 0)
        if self.memory and self.step == 0 and self.width == longest:
            self.cache = self.memory.cache.select(self._tensor([0] * len(self.rows)))
            self.n_read = len(self.memory.tokens) - 1
        else:
            sources = [source for row in self.rows if (source := self.templates[row.number].source) is not None]
            self.cache, self.n_read = self.predictor.new_cache(sources or None), 0

    def _tensor(self, values: list) -> Tensor:
        return torch.tensor(values, dtype=torch.long, device=self.predictor.device)

    def _read(self, ahead: list[list[int]], leave_last: bool = False) -> Tensor:
        """Read what the model has not yet seen of each row, and then its tokens in `ahead`."""
        n_unread = self.width - self.n_read
        tails = [row.tokens[-n_unread:] for row in self.rows]
        tokens = self._tensor(
            [[0] * (n_unread - len(tail)) + tail + more for tail, more in zip(tails, ahead, strict=True)]
        )
        tokens = tokens[:, :-1] if leave_last else tokens
        start, self.n_read = self.n_read, self.n_read + tokens.shape[1]
        view = self.attention.view(start, self.n_read, tokens.device) if self.attention else PLAIN
        if any(self.padding):
            padding = self._tensor([self.padding[row.number] for row in self.rows])
            view = View(real=torch.arange(self.n_read, device=tokens.device) >= padding[:, None])
        return self.predictor.read(tokens, self.cache, view) if tokens.shape[1] else tokens

    def _forced_stretch(self) -> list[list[int]]:
        """Each row's tokens from here on, as far as all rows have theirs given."""
        if not self.has_bodies:
            return [[]] * len(self.rows)
        templates = [self.templates[row.number] for row in self.rows]
        steps = range(self.step, min(self.horizon, *(template.length for template in templates)))
        given = list(takewhile(lambda step: all(template.at(step) != SLOT for template in templates), steps))
        return [[template.at(step) for step in given] for template in templates]

    def _advance(self) -> list[Row]:
        """One forward pass: over a stretch of forced tokens, if there is one, and on to the slot after it."""
        stretch = self._forced_stretch()
        n_forced = len(stretch[0])
        after = self.step + n_forced
        has_slot = after < self.horizon and all(after < self.templates[row.number].length for row in self.rows)
        is_first = self.step == 0
        states = self._read(stretch, leave_last=not has_slot)
        if n_forced:
            scored = states[:, states.shape[1] - n_forced - has_slot :][:, :n_forced]
            logprobs = self.predictor.score(scored.flatten(0, 1), self._tensor(stretch).flatten()).view(-1, n_forced)
            for row, tokens, values in zip(self.rows, stretch, logprobs.tolist(), strict=True):
                row.score += sum(values)
                for token, value in zip(tokens, values, strict=True):
                    row.add(token, value)
        parents = range(len(self.rows))
        choices: list[Choice] = list(enumerate(self.rows))
        if is_first and self.search.copies != range(1):  # a prompt is read once for all its samples
            choices = [(i, self._copy(row, copy)) for i, row in choices for copy in self.search.copies]
        if has_slot:
            with self.predictor.choosing():
                live, ended = self._choose(choices, states[:, -1])
        else:
            live = [choice for choice in choices if after < self.templates[choice[1].number].length]
            ended = [choice for choice in choices if after >= self.templates[choice[1].number].length]
        self.step, self.width = after + has_slot, self.width + n_forced + has_slot
        for parent, row in ended:
            self._finish(parent, row)
        if live and [parent for parent, _ in live] != list(parents):
            self.cache = self.predictor.reorder(self.cache, [parent for parent, _ in live])
        self.rows = [row for _, row in live]
        return self.rows + [row for _, row in ended]

    @staticmethod
    def _copy(row: Row, copy: int) -> Row:
        row = row.branch()
        row.copy = copy
        return row

    def _choose(self, choices: list[Choice], states: Tensor) -> tuple[list[Choice], list[Choice]]:
        parents, rows = [parent for parent, _ in choices], [row for _, row in choices]
        logits = self.predictor.logits(states)
        if len(rows) > len(states):
            logits = logits[parents]
        log_probs, n_tokens = logits.log_softmax(-1, dtype=torch.float32), self.predictor.n_tokens
        if logits.shape[-1] > n_tokens:
            logits, log_probs = logits[:, :n_tokens], log_probs[:, :n_tokens]
        forced = [self.templates[row.number].at(row.n_new) for row in rows] if self.has_bodies else []
        live, ended = self.search.step(rows, logits, log_probs, forced)
        return [(parents[i], row) for i, row in live], [(parents[i], row) for i, row in ended]

    def _finish(self, parent: int, row: Row) -> None:
        if self.keeps_memory and row.n_new == self.step:
            row.memory = Memory(self.predictor, row.tokens[-self.width :], self.cache.select(self._tensor([parent])))
        self.search.finish(row)
