"""Masked diffusion: restore tokens that were each hidden with a probability p.

The expected sum of the hidden tokens' losses, weighted by 1/p, is an upper bound on the negative log-likelihood.
"""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ..text.loaders import IGNORED, Batch

EPSILON = 1e-3
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over [0, 1), however many of them are taken


class Diffusion:
    name = "diffusion"

    def __init__(self, mask_id: int) -> None:
        self.mask_id = mask_id

    def prepare(self, batch: Batch, seed: Sequence[int], first_row: int | None = None) -> Batch:
        """The masked data, the targets at the masked positions, and each position's weight.

        For training, the times are spread evenly over the batch. For measuring, pass `first_row`: each sequence's noise
        is then fixed by its number, whatever the batches are, and the weights are those of the bound.
        """
        clean, is_scored = batch[0], batch[1] >= 0
        length, n_rows = clean.shape
        rng = np.random.default_rng(seed)
        if first_row is None:
            times, noise = (rng.random() + np.arange(n_rows) / n_rows) % 1, rng.random((length, n_rows))
        else:
            rows = np.arange(first_row, first_row + n_rows)
            times = (rng.random() + rows * _GOLDEN) % 1
            noise = np.stack([np.random.default_rng([*seed, 1, row]).random(length) for row in rows.tolist()], 1)
        probability = (1 - EPSILON) * times + EPSILON
        is_masked = is_scored & torch.from_numpy(noise < probability)
        # Training softens the weights: sequences with few masks would otherwise make the gradient noisy.
        weights = torch.from_numpy(1.5 * probability**-0.5 if first_row is None else 1 / probability).float()
        return clean.masked_fill(is_masked, self.mask_id), clean.masked_fill(~is_masked, IGNORED), weights * is_scored

    def counted(self, batch: Batch) -> Tensor:
        """Which positions a loss is averaged over: all that could have been masked."""
        return batch[2] > 0

    def __repr__(self) -> str:
        return self.name
