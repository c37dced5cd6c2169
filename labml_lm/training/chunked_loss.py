"""The cross-entropy of a large vocabulary, in bounded memory: the logits of a few positions at a time."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..objectives.losses import cross_entropy, likeliest
from .hooks import Prediction

_LOGITS_AT_ONCE = {"cpu": 1 << 23, "cuda": 1 << 27}
_FEWEST_POSITIONS = 128  # with fewer, reading the weights and adding up their gradients takes the time


class _KnownGradients(torch.autograd.Function):
    """Joins a loss to the inputs for which its gradients have been worked out already."""

    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor], *inputs: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, factor: Tensor) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        return None, None, *(gradient.mul_(factor) for gradient in gradients)


def chunked_loss(
    logits_of: Callable[[Tensor], Tensor], head: torch.nn.Module, n_tokens: int, target: Tensor, states: Tensor
) -> Prediction:
    """The mean loss, and the likeliest tokens. Each chunk's backward pass follows its forward pass at once."""
    states, flat = states.flatten(0, -2), target.flatten()
    size = max(_LOGITS_AT_ONCE.get(states.device.type, 1 << 25) // n_tokens, _FEWEST_POSITIONS)
    count, n_chunks = (flat >= 0).sum().clamp(min=1), max(-(-len(flat) // size), 1)
    weights = [p for p in head.parameters() if p.requires_grad]
    losses, ids, of_states, of_weights = [], [], [], list[Tensor]()
    for chunk, wanted in zip(states.detach().chunk(n_chunks), flat.chunk(n_chunks), strict=True):
        logits = logits_of(chunk.requires_grad_(states.requires_grad))
        loss = cross_entropy(logits, wanted) / count
        ids.append(likeliest(logits))
        losses.append(loss.detach())
        del logits
        if states.requires_grad:
            of_chunk, *found = torch.autograd.grad(loss, [chunk, *weights])
            of_states.append(of_chunk)
            of_weights = _added(of_weights, found)
    loss = torch.stack(losses).sum()
    if states.requires_grad:
        loss = _KnownGradients.apply(loss, [torch.cat(of_states), *of_weights], states, *weights)
    return Prediction(loss, torch.cat(ids).view_as(target), target)


def _added(sums: Sequence[Tensor], more: list[Tensor]) -> list[Tensor]:
    return [total.add_(each) for total, each in zip(sums, more, strict=True)] if sums else more
