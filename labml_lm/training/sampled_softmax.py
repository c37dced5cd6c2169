"""A sampled softmax: training compares each target with a few hundred tokens, and not with the whole vocabulary.

    loss = −log(exp(lᵧ) / (exp(lᵧ) + Σⱼ exp(lⱼ) / πⱼ))

for the logits l, the target y, and the other tokens j that were drawn, each with a probability πⱼ (Bengio and Senécal,
2008). The sum is an unbiased estimate of the whole softmax's. Only training uses it: the model is the same, and
validation, scoring and generation take the whole softmax.
"""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional as F

from ..text.loaders import Batch, worth_predicting
from .hooks import Prediction

_POWER = 0.75  # of the counts, as in word2vec: rare tokens are drawn more often than they occur
_MEASURED_POSITIONS = 128  # of a batch, which get all their logits when the accuracy is tracked


def inclusion_probabilities(weights: np.ndarray, n_drawn: int) -> np.ndarray:
    """min(1, c · weights), with the c that makes them add up to `n_drawn`."""
    descending = np.sort(weights)[::-1]
    scales = (n_drawn - np.arange(n_drawn)) / descending[::-1].cumsum()[::-1][:n_drawn]  # if the first i are certain
    return np.minimum(weights * scales[np.argmax(scales * descending[:n_drawn] <= 1)], 1)


def draw(probabilities: np.ndarray, n_rows: int, rng: np.random.Generator) -> np.ndarray:
    """`[n_drawn, n_rows]`, by systematic sampling: a row has each token with its probability, and none twice."""
    order = rng.permutation(len(probabilities))
    ends = probabilities[order].cumsum()
    points = rng.random((n_rows, 1)) + np.arange(round(ends[-1]))
    return order[np.searchsorted(ends[:-1], points, side="right")].T


class _TargetLogProbs(torch.autograd.Function):
    """The gradient is written out, since autograd would go over the `[B, T, K]` logits five more times."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weights: Tensor, offsets: Tensor, own: Tensor, repeats: Tensor) -> Tensor:
        """Column 0 stands for the target, whose logit is `own`. `repeats` is its other column if it has one, or 0."""
        logits = torch.baddbmm(offsets[:, None], x, weights.mT).scatter_(2, repeats[..., None], -torch.inf)
        logits[..., 0] = own
        others = logits.softmax(-1)
        probs = others[..., 0].float().clamp(min=torch.finfo(torch.float32).tiny)
        others[..., 0] = 0
        ctx.save_for_backward(x, weights, others)
        return probs.log_()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        x, weights, others = ctx.saved_tensors
        factor = -gradient[..., None].to(x.dtype)
        return (others @ weights).mul_(factor), others.mT @ (x * factor), None, gradient * others.sum(-1), None


class SampledSoftmax:
    """The forward pass and the loss of our transformer or Llama, for a batch of running text and its drawn tokens."""

    def __init__(self, model: Any, n_tokens: int, n_drawn: int, some_targets: Callable[[], np.ndarray]) -> None:
        self.model, self.n_tokens, self.n_drawn, self.some_targets = model, n_tokens, n_drawn, some_targets

    @cached_property
    def probabilities(self) -> np.ndarray:
        """The first step asks for these, so counting is on the training clock."""
        counts = np.bincount(self.some_targets(), minlength=self.n_tokens)
        return inclusion_probabilities((counts + 1) ** _POWER, self.n_drawn)

    def with_draws(self, batch: Batch, seed: Sequence[int]) -> Batch:
        """Each sequence has its own tokens, so the gradient is the same however the batch is split."""
        drawn = draw(self.probabilities, batch[0].shape[1], np.random.default_rng([*seed, 2]))
        return *batch[:2], torch.from_numpy(drawn), torch.from_numpy(-np.log(self.probabilities[drawn])).float()

    def __call__(self, batch: Batch, wants_logits: bool) -> Prediction:
        return self.model(batch[0], output=partial(self._predict, batch[1:], wants_logits))[0]

    def _predict(self, task: Batch, wants_logits: bool, states: Tensor) -> Prediction:
        target, drawn, offsets = (part.T for part in task)
        pointer, states, is_scored = self.model.pointer, states.transpose(0, 1), target >= 0
        x, *pointed = [states] if pointer is None else pointer.parts(states)
        log_probs = self._log_probs(x, target.clamp(min=0), F.pad(drawn, (1, 0)), F.pad(offsets, (1, 0)))
        if pointed:
            head_share, shares, ids = pointed
            copied = (shares * (ids == target[..., None])).sum(-1)
            log_probs = (head_share[..., 0] * log_probs.exp() + copied + torch.finfo(copied.dtype).tiny).log()
        loss = -(log_probs * is_scored).sum() / is_scored.sum().clamp(min=1)
        with torch.no_grad():
            step = -(-target.numel() // _MEASURED_POSITIONS)
            return Prediction(loss, self.model.logits(states[:, ::step]) if wants_logits else None, target[:, ::step])

    def _log_probs(self, x: Tensor, target: Tensor, drawn: Tensor, offsets: Tensor) -> Tensor:
        """`[B, T]`, by the head alone."""
        dtype = torch.bfloat16 if torch.is_autocast_enabled(x.device.type) else x.dtype
        rows = F.embedding(torch.cat([drawn, target], 1), self.model.head.weight)
        of_drawn, of_target = rows.split_with_sizes([drawn.shape[1], target.shape[1]], 1)
        columns = torch.arange(1, drawn.shape[1], device=x.device).expand(len(x), -1)
        repeats = drawn.new_zeros(len(x), self.n_tokens).scatter_(1, drawn[:, 1:], columns).gather(1, target)
        parts = (x.to(dtype), of_drawn.to(dtype), offsets.to(dtype), (x * of_target).sum(-1))
        with torch.autocast(x.device.type, enabled=False):
            return _TargetLogProbs.apply(*parts, repeats)


class RaggedSampledSoftmax(SampledSoftmax):
    """For pairs and chats, whose rows have few targets. All those of a batch are joined, and share one draw."""

    def with_draws(self, batch: Batch, seed: Sequence[int]) -> Batch:
        *_, drawn, offsets = super().with_draws(tuple(part[:, :1] for part in batch), seed)
        return *batch[:2], *(part.repeat(1, batch[0].shape[1]) for part in (drawn, offsets))

    def __call__(self, batch: Batch, wants_logits: bool) -> Prediction:
        data, target, drawn, offsets = batch
        where = worth_predicting(target) if target.is_cpu else None  # a GPU would stall to find them
        task = (target if where is None else target[where]).reshape(-1, 1), drawn[:, :1], offsets[:, :1]

        def predict(states: Tensor) -> Prediction:
            return self._predict(task, wants_logits, states.reshape(len(task[0]), 1, -1))

        return self.model(data, only=where, output=predict)[0]
