"""Corpora as batches to score, and the one forward pass over them that evaluation and indexing share."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from ..models.interface import Predictor
from ..text.batching import batches_by_length, by_length
from ..text.cache import Tokens
from ..text.loaders import IGNORED, Windows
from ..text.pairs import PairTable, table_of
from .settings import Reading


@dataclass
class Rows:
    """A batch, padded on the right. `positions` says where each scored target stands in its stream, in order."""

    data: np.ndarray  # [B, T]
    target: np.ndarray  # [B, T], negative where nothing is scored
    positions: np.ndarray  # [N]
    sources: list[list[int]] | None = None  # for a model with an encoder

    def read(self, predictor: Predictor, key: str | None = None) -> tuple[Tensor, Tensor]:
        """The state at each scored position, or its key of the given kind, and its target."""
        data, target = (torch.from_numpy(array).to(predictor.device) for array in (self.data, self.target))
        cache = predictor.new_cache(self.sources) if self.sources else None
        states = predictor.read(data, cache) if key is None else predictor.read_with_keys(key, data, cache)[1]
        return (
            (states.flatten(0, 1), target.flatten())
            if self.target.min() >= 0
            else (states[target >= 0], target[target >= 0])
        )


class Plan(ABC):
    """How a corpus is scored: in numbered units, which go into batches of about `max_tokens`."""

    units: Windows | PairTable
    max_tokens: int

    def by_length(self, numbers: np.ndarray) -> np.ndarray:
        """The units in the order that needs the least padding."""
        return numbers

    @abstractmethod
    def groups(self, numbers: np.ndarray) -> list[np.ndarray]:
        """The units of each batch, in order."""

    def batches(self, numbers: np.ndarray) -> Iterator[Rows]:
        return map(self.rows, self.groups(numbers))

    def rows(self, numbers: np.ndarray) -> Rows:
        data, target = self.units.rows(numbers)
        rows, columns = np.nonzero(target >= 0)
        return Rows(data, target, self.units.start_of(numbers)[rows] + columns + self.units.target_shift)


@dataclass
class WindowPlan(Plan):
    units: Windows
    max_tokens: int

    def groups(self, numbers: np.ndarray) -> list[np.ndarray]:
        return self.units.groups(numbers, max(self.max_tokens // self.units.seq_len, 1))


@dataclass
class PairPlan(Plan):
    units: PairTable
    max_tokens: int

    def by_length(self, numbers: np.ndarray) -> np.ndarray:
        return numbers[by_length(self.units.lengths[numbers])]

    def groups(self, numbers: np.ndarray) -> list[np.ndarray]:
        batches = batches_by_length(self.units.lengths[numbers], max_tokens=self.max_tokens, keeps_order=True)
        return [numbers[batch] for batch in batches]


@dataclass
class EncoderPlan(PairPlan):
    """The sources go to the model's encoder, and the rows hold the targets alone."""

    start_id: int

    def rows(self, numbers: np.ndarray) -> Rows:
        joined = super().rows(numbers)
        n_source, n_target = self.units.source_lengths[numbers], self.units.target_lengths[numbers]
        sources = [row[: length - 1].tolist() for row, length in zip(joined.data, n_source, strict=True)]
        target = np.full((len(numbers), n_target.max()), IGNORED)
        target[np.arange(n_target.max()) < n_target[:, None]] = joined.target[joined.target >= 0]
        data = np.concatenate([np.full((len(numbers), 1), self.start_id), target[:, :-1].clip(min=0)], 1)
        return Rows(data, target, joined.positions, sources)


def plan_for(
    tokens: Tokens, predictor: Predictor, end_id: int | None, settings: Reading, table: type[PairTable] = PairTable
) -> Plan:
    window = window_for(predictor, settings.seq_len)
    if tokens.layout.is_divisible:
        if predictor.has_encoder:
            raise UserError("An encoder-decoder model scores pairs. Give a source and a target, not one text.")
        return WindowPlan(Windows(tokens, window, settings.context_window), settings.max_tokens)
    if tokens.layout.has_turns and (predictor.has_encoder or predictor.mask_id is not None):
        raise UserError("Only a model that reads from left to right, and has no encoder, can score chats.")
    pairs, limit = table_of(tokens, end_id, table), predictor.max_window or max(predictor.window, window)
    if predictor.decoder_start_id is None:
        pairs.check_lengths(limit)
        return PairPlan(pairs, settings.max_tokens)
    pairs.check_lengths(limit - 1, by_side=True)  # each side has the window, less the token that starts it
    return EncoderPlan(pairs, settings.max_tokens, predictor.decoder_start_id)


def window_for(predictor: Predictor, seq_len: int | None) -> int:
    if seq_len is not None and predictor.max_window and seq_len > predictor.max_window:
        raise UserError(f"seq_len is {seq_len}, but this model has positions for {predictor.max_window} tokens only.")
    return seq_len or predictor.scoring_window or predictor.window
