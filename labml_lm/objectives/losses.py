"""Cross-entropy, in nats, and the likeliest tokens for the accuracy."""

from torch import Tensor, nn
from torch.nn import functional as F

from ..text.loaders import IGNORED


def _losses(logits: Tensor, target: Tensor, reduction: str) -> Tensor:
    target = target.masked_fill(target < 0, IGNORED).flatten()
    return F.cross_entropy(logits.flatten(0, -2).float(), target, reduction=reduction)


def cross_entropy(logits: Tensor, target: Tensor) -> Tensor:
    """The summed loss. Negative targets are ignored."""
    return _losses(logits, target, "sum")


def token_losses(logits: Tensor, target: Tensor) -> Tensor:
    """The same for each position, in one row."""
    return _losses(logits, target, "none")


def likeliest(logits: Tensor) -> Tensor:
    """A CPU finds them fastest in float32. On a GPU, that copy would be the largest tensor of a step."""
    return (logits.detach().float() if logits.is_cpu else logits.detach()).max(-1).indices


class CrossEntropyLoss(nn.Module):
    """The mean loss over the targets that are not negative."""

    def forward(self, output: Tensor, target: Tensor) -> Tensor:
        return cross_entropy(output, target) / (target >= 0).sum().clamp(min=1)
