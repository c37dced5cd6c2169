"""Sampling from a masked diffusion model: every slot starts as a mask, and each step reveals some."""

import math
import random
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from ..models.interface import PLAIN, Predictor, View
from .rules import Rule
from .search import draw
from .templates import SLOT

_PAD = -2
_NEVER = np.iinfo(np.int64).max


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

    def __iter__(self) -> Iterator[list[int]]:
        """Yield the rows that each forward pass has changed. A long text is made block by block."""
        window = self.predictor.window
        while (open_columns := np.flatnonzero((self.ids == SLOT).any(0))).size:
            start = max(min(open_columns[0] - window // 2, self.ids.shape[1] - window), 0)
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
                    own = np.flatnonzero(rows == row)
                    kept += list(own[np.argsort(-values[own], kind="stable")][: math.ceil(len(own) / steps_left[row])])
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
