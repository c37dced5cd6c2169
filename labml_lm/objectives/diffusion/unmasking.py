"""Sampling from a masked diffusion model: every slot starts as a mask, and each step reveals some."""

import math
import random
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import chain

import numpy as np
import torch
from torch import Tensor

from ...decoding.generator import Generator, masked_text
from ...decoding.results import Piece, State
from ...decoding.rules import Row, Rule
from ...decoding.search import draw
from ...decoding.settings import Generation
from ...decoding.templates import SLOT, Template
from ...models.interface import PLAIN, Predictor, View
from .masking import canvas_length, needs_left_to_right

_PAD = -2
_NEVER = np.iinfo(np.int64).max
_LEFT_TO_RIGHT = (
    "beams", "repetition_penalty", "no_repeat_ngram", "min_new_tokens", "stop", "end_tokens", "max_memory_length",
    "cache", "return_cache", "attention_mask", "position_ids", "attention_bias",
)  # fmt: skip


class Unmasking(Generator):
    target_shift = 0
    translation_defaults = {"beams": 1}  # noqa: RUF012
    keeps_history = False

    def _check_settings(self) -> None:
        for name in _LEFT_TO_RIGHT:
            value, default = getattr(self.settings, name), getattr(Generation, name)
            if value is not default and (default is None or (value != default and value != [])):
                raise needs_left_to_right(f"`{name}`")

    def target_room(self, n_prompt: int) -> int:
        return min(super().target_room(n_prompt), int(canvas_length(n_prompt)))

    def keep_history(self) -> None:
        self.keeps_history = True

    def _as_text(self, template: Template, has_slots: bool) -> Template:
        """A prompt starts a text. A template may be any part of one."""
        return template if has_slots else replace(template, prompt=[*self.start_ids, *template.prompt])

    def _may_differ(self, all_fit: bool) -> tuple[bool, bool]:
        return (can_pad := self.predictor.takes_masks and all_fit), can_pad

    def _unmasker(self, templates: list[Template], numbers: Sequence[int], copies: range) -> Unmasker:
        s = self.settings
        canvases = [template.ids() for template in templates for _ in copies]
        seeds = [f"{self.seed} {number} {copy}" for number in numbers for copy in copies]
        return Unmasker(
            self.predictor, canvases, self.rules, seeds, not s.temperature, s.steps, s.unmask == "confidence"
        )

    def _fill(self, templates: list[Template], numbers: Sequence[int], copies: range) -> list[list[Row]]:
        unmasker, by_row = self._unmasker(templates, numbers, copies), [each for each in templates for _ in copies]
        n_steps, histories = np.zeros(len(by_row), int), [list[list[int]]() for _ in by_row]
        for changed in unmasker:
            n_steps[changed] += 1
            for i in changed if self.keeps_history else ():
                histories[i].append(unmasker.row(i, by_row[i]).new_tokens())
        rows = [
            replace(unmasker.row(i, template), n_steps=int(n_steps[i]), history=histories[i])
            for i, template in enumerate(by_row)
        ]
        return [rows[start : start + len(copies)] for start in range(0, len(rows), len(copies))]

    def _stream(self, template: Template) -> Iterator[Piece]:
        unmasker = self._unmasker([template], [0], range(1))
        for _ in chain([None], unmasker):
            row = unmasker.row(0, template)
            tokens = self._first_document(row.new_tokens())
            text = masked_text(self.tokenizer, tokens, template.prompt, self.separator)
            yield State.of(text, tokens, row.logprobs[: len(tokens)])

    def stream_whole(self, template: Template) -> Iterator[Piece]:
        states, start = self.stream(template), self._given_start(template)
        return (State.of(start + state, template.prompt + state.tokens, state.logprobs) for state in states)


class Unmasker:
    """Fills a batch of canvases, which are lists of ids and `SLOT`s. `ids` and `logprobs` hold the state so far."""

    def __init__(
        self,
        predictor: Predictor,
        canvases: list[list[int]],
        rules: Sequence[Rule],
        seeds: list[str],
        is_greedy: bool,
        steps: int | None,
        by_confidence: bool,
    ) -> None:
        self.predictor, self.rules, self.is_greedy = predictor, rules, is_greedy
        self.steps, self.by_confidence = steps, by_confidence
        self.streams = [random.Random(seed) for seed in seeds]
        width = max(map(len, canvases))
        self.ids = np.array([canvas + [_PAD] * (width - len(canvas)) for canvas in canvases], np.int64)
        self.logprobs = np.zeros(self.ids.shape)
        self.n_slots = (self.ids == SLOT).sum(1)

    def row(self, index: int, template: Template) -> Row:
        start, end = len(template.prompt), len(template.prompt) + template.length
        return Row(index, self.ids[index, :end].tolist(), self.logprobs[index, start:end].tolist(), template.length)

    def __iter__(self) -> Iterator[list[int]]:
        """Yield the rows that each forward pass has changed. A long text is made block by block."""
        window = self.predictor.window
        while (open_columns := np.flatnonzero((self.ids == SLOT).any(0))).size:
            start = max(min(int(open_columns[0]) - window // 2, self.ids.shape[1] - window), 0)
            yield from self._block(self.ids[:, start : start + window], self.logprobs[:, start : start + window])

    def _block(self, ids: np.ndarray, logprobs: np.ndarray) -> Iterator[list[int]]:
        counts = (ids == SLOT).sum(1)
        steps_left = counts if self.steps is None else np.ceil(self.steps * counts / np.maximum(self.n_slots, 1))
        # Under the linear schedule, the step that reveals a slot is uniform and independent of the model. Drawing
        # those first lets each row skip the steps in which nothing happens to it.
        due = np.full(ids.shape, _NEVER)
        for row, stream in enumerate(self.streams):
            n_steps = int(steps_left[row]) if self.steps else 1 << 60
            due[row, ids[row] == SLOT] = [stream.randrange(n_steps) for _ in range(counts[row])]
        while (is_open := ids == SLOT).any():
            active = np.flatnonzero(is_open.any(1))
            wanted = is_open if self.by_confidence else is_open & (due == due.min(1, keepdims=True))
            rows, columns = np.nonzero(wanted)
            tokens, values = self._propose(ids[active], wanted[active], rows)
            if self.by_confidence:
                kept = []
                for row in active.tolist():
                    slots = np.flatnonzero(rows == row)
                    surest = slots[np.argsort(-values[slots], kind="stable")]
                    kept += list(surest[: math.ceil(len(slots) / steps_left[row])])
                rows, columns, tokens, values = rows[kept], columns[kept], tokens[kept], values[kept]
                steps_left = steps_left - 1
            ids[rows, columns], logprobs[rows, columns], due[rows, columns] = tokens, values, _NEVER
            yield active.tolist()

    def _propose(self, ids: np.ndarray, wanted: np.ndarray, rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A token for each wanted slot, and its log-probability."""
        device = self.predictor.device
        with self.predictor.inference():
            view = View(real=torch.from_numpy(ids != _PAD).to(device)) if (ids == _PAD).any() else PLAIN
            tokens = torch.from_numpy(np.where(ids < 0, self.predictor.mask_id or 0, ids)).to(device)
            states = self.predictor.read(tokens, None, view)[torch.from_numpy(wanted).to(device)]
            found = [self._choose(states[part], rows[part]) for part in self.predictor.chunks(len(rows))]
            chosen, values = (torch.cat(parts)[:, 0].cpu().numpy() for parts in zip(*found, strict=True))
            return chosen, values

    def _choose(self, states: Tensor, rows: np.ndarray) -> tuple[Tensor, Tensor]:
        log_probs = self.predictor.log_probs(states)
        scores = log_probs.clone()
        for rule in self.rules:
            scores = rule(scores, ())
        if self.is_greedy:
            chosen = scores.argmax(-1, keepdim=True)
        else:
            chosen = draw(scores, [self.streams[row].random() for row in rows])
        return chosen, log_probs.gather(1, chosen)
