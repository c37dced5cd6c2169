"""Corpora as batches to score, and the one forward pass over them that evaluation and indexing share."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from ..errors import UserError
from ..models.interface import Predictor
from ..text.cache import Tokens
from ..text.loaders import IGNORED, Windows
from ..text.pairs import PairTable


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


class Plan:
    """How a corpus is scored: a stream in windows, or pairs one by one. Either is a numbered unit."""

    def __init__(
        self,
        tokens: Tokens,
        predictor: Predictor,
        end_id: int | None,
        seq_len: int | None,
        context: int,
        max_tokens: int,
    ) -> None:
        self.tokens, self.start_id, self.max_tokens = tokens, predictor.start_id, max_tokens
        self.units: Windows | PairTable = Windows(tokens, window_for(predictor, seq_len), context)
        if tokens.is_pairs:
            assert end_id is not None
            self.units = PairTable(tokens, end_id, predictor.mask_id is not None)
            limit = predictor.max_window or max(predictor.window, seq_len or 0)
            has_encoder = predictor.start_id is not None  # then each side has the window, less a token that opens it
            self.units.check_lengths(limit - has_encoder, by_side=has_encoder)
        elif predictor.start_id is not None:
            raise UserError("An encoder-decoder model scores pairs. Give a source and a target, not one text.")

    def by_length(self, numbers: np.ndarray) -> np.ndarray:
        """The units in the order that needs the least padding."""
        if isinstance(self.units, Windows):
            return numbers
        return numbers[self.units.lengths[numbers].argsort(kind="stable")]

    def groups(self, numbers: np.ndarray) -> list[np.ndarray]:
        """The units in batches of about `max_tokens`, in order."""
        if isinstance(self.units, Windows):
            return self.units.groups(numbers, max(self.max_tokens // self.units.seq_len, 1))
        groups, start, longest = [], 0, 0
        for end, length in enumerate(self.units.lengths[numbers].tolist()):
            if end > start and max(longest, length) * (end + 1 - start) > self.max_tokens:
                groups.append(numbers[start:end])
                start, longest = end, 0
            longest = max(longest, length)
        return [*groups, numbers[start:]] if len(numbers) else []

    def batches(self, numbers: np.ndarray) -> Iterator[Rows]:
        return map(self.rows, self.groups(numbers))

    def rows(self, numbers: np.ndarray) -> Rows:
        data, target = self.units.rows(numbers)
        rows, columns = np.nonzero(target >= 0)
        is_aligned = isinstance(self.units, PairTable) and self.units.is_diffusion
        positions = self.units.start_of(numbers)[rows] + columns + (not is_aligned)
        if self.start_id is None:
            return Rows(data, target, positions)
        assert isinstance(self.units, PairTable)
        n_source, n_target = self.units.source_lengths[numbers], self.units.target_lengths[numbers]
        sources = [row[: length - 1].tolist() for row, length in zip(data, n_source, strict=True)]
        wanted = np.full((len(numbers), n_target.max()), IGNORED)
        wanted[np.arange(n_target.max()) < n_target[:, None]] = target[target >= 0]
        inputs = np.concatenate([np.full((len(numbers), 1), self.start_id), wanted[:, :-1].clip(min=0)], 1)
        return Rows(inputs, wanted, positions, sources)


def window_for(predictor: Predictor, seq_len: int | None) -> int:
    if seq_len is not None and predictor.max_window and seq_len > predictor.max_window:
        raise UserError(f"seq_len is {seq_len}, but this model has positions for {predictor.max_window} tokens only.")
    return seq_len or predictor.scoring_window or predictor.window
