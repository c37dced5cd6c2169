"""The forward process, which hides tokens, for running text and for pairs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ...errors import UserError
from ...text.loaders import IGNORED, Batch
from ...text.pairs import PairTable

EPSILON = 1e-3  # the lowest probability of a mask, which bounds the weight 1/p
PAD = -1  # in the data: a model that reads both ways must not see the padding
_SOFT_SCALE = 1.5  # with it, p times the softened weight has a mean of 1, as it has in the ELBO
_BANDS = 8  # a batch has as many sequences in each, so its estimate of the ELBO is as steady as without a skew
_GOLDEN = (5**0.5 - 1) / 2  # its multiples spread evenly over [0, 1), however many of them are taken


def needs_left_to_right(feature: str, remedy: str = "") -> UserError:
    return UserError(
        f"{feature} needs left-to-right probabilities, and a diffusion model has none: it reveals its tokens in any "
        f"order, and its loss is only a bound. {remedy}".strip()
    )


def _band_start(band: Any, skew: float) -> Any:
    """The quantiles of the density 1 + skew · (1 − 2t)."""
    share = band / _BANDS
    return 2 * share / (1 + skew + ((1 - skew) ** 2 + 4 * skew * (1 - share)) ** 0.5)


def mask_batch(
    batch: Batch, mask_id: int, seed: Sequence[int], first_row: int | None = None, skew: float = 0.0
) -> Batch:
    """The masked data, the targets at the masked positions, and each position's weight.

    For training, the sequences are spread evenly over bands of time, which `skew` makes narrower near 0. For measuring,
    pass `first_row`: each sequence's noise is then fixed by its number, whatever the batches are, and the times and
    the weights are those of the ELBO.
    """
    clean, is_scored = batch[0], batch[1] >= 0
    length, n_rows = clean.shape
    rng = np.random.default_rng(seed)
    if first_row is None:
        places, noise = (rng.random() + np.arange(n_rows) / n_rows) % 1, rng.random((length, n_rows))
        bands = np.arange(_BANDS + 1)
        times = np.interp(places * _BANDS, bands, _band_start(bands, skew))
    else:
        rows = np.arange(first_row, first_row + n_rows)
        times = (rng.random() + rows * _GOLDEN) % 1
        noise = np.stack([np.random.default_rng([*seed, 1, row]).random(length) for row in rows.tolist()], 1)
    probability = (1 - EPSILON) * times + EPSILON
    is_masked = is_scored & torch.from_numpy(noise < probability)
    # Training softens the weights: sequences with few masks would otherwise make the gradient noisy.
    weights = torch.from_numpy(_SOFT_SCALE * probability**-0.5 if first_row is None else 1 / probability).float()
    return clean.masked_fill(is_masked, mask_id), clean.masked_fill(~is_masked, IGNORED), weights * is_scored


def unsoftened(weights: torch.Tensor, skew: float) -> torch.Tensor:
    """The ELBO's weights, from those of training: 1/p, times the width of that time's band over the mean width."""
    inverse = (weights / _SOFT_SCALE).square()
    times = (1 / inverse.clamp(min=1) - EPSILON) / (1 - EPSILON)
    band = (_BANDS * times * (1 + skew * (1 - times))).floor().clamp(0, _BANDS - 1)
    return inverse * _BANDS * (_band_start(band + 1, skew) - _band_start(band, skew))


def canvas_length(source_length: int | np.ndarray) -> np.ndarray:
    """The slots in which a diffusion model writes a target. It fills those that it does not need with end tokens."""
    return np.asarray(source_length) * 3 // 2 + 8


class CanvasTable(PairTable):
    """Pairs whose target is a whole canvas, and stands where its data does and not one step ahead."""

    target_shift = 0

    def _target_slots(self) -> np.ndarray:
        return np.maximum(self.target_lengths, canvas_length(self.source_lengths))

    def _data_and_target(self, ids: np.ndarray, target: np.ndarray, is_real: np.ndarray) -> tuple[np.ndarray, ...]:
        return np.where(is_real, ids, PAD), target
