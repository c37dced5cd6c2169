"""Predict each token from those before it."""

from collections.abc import Sequence

from torch import Tensor, nn
from torch.nn import functional as F

from ..text.loaders import IGNORED, Batch


def cross_entropy(logits: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """The summed loss in nats. Negative targets are ignored."""
    target = target.masked_fill(target < 0, IGNORED).flatten()
    losses = F.cross_entropy(logits.flatten(0, -2).float(), target, reduction="sum" if weights is None else "none")
    return losses if weights is None else (losses * weights.flatten()).sum()


class CrossEntropyLoss(nn.Module):
    """The mean loss over the targets that are not negative."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(output, target) / (target >= 0).sum().clamp(min=1)


class Autoregressive:
    name = "autoregressive"

    def prepare(self, batch: Batch, seed: Sequence[int], first_row: int | None = None) -> Batch:
        return batch

    def counted(self, batch: Batch) -> Tensor:
        """Which positions a loss is averaged over."""
        return batch[1] >= 0

    def __repr__(self) -> str:
        return self.name
