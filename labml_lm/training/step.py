"""One training step, from a batch to the optimizer."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .. import processes
from ..devices import autocast
from ..models.kernels import sparse_gradients
from ..models.predictors import logits_of
from ..objectives import Objective
from ..objectives.base import LossFunction
from ..objectives.losses import CrossEntropyLoss
from ..text.loaders import Batch, worth_predicting
from .batches import MicroBatch, micro_batches, to_device
from .carried_state import CarriedState
from .chunked_loss import chunked_loss
from .hooks import Hooks, Prediction
from .optimizers import coalesced, row_wise_tables
from .parallel import Replicas, whole
from .sampled_softmax import SampledSoftmax
from .settings import TrainingSettings


@dataclass
class Forward:
    """The forward pass and the loss, for training and for validation."""

    model: Any
    objective: Objective
    loss_func: LossFunction = field(default_factory=CrossEntropyLoss)
    is_padded: bool = False  # whether the model must be told to hide negative ids
    skips_unscored: bool = False  # whether it can leave out the logits of positions that have no target
    sampled: SampledSoftmax | None = None  # which stands in for all of this in training

    def __call__(self, batch: Batch) -> Prediction:
        data, target = batch[:2]
        where = worth_predicting(target) if self.skips_unscored else slice(None)
        arguments: dict[str, Any] = {"padded": True} if self.is_padded else {}
        arguments |= {"only": where} if self.skips_unscored else {}
        logits = logits_of(self.model(data, **arguments))
        return Prediction(self.objective.loss(logits, batch, where, self.loss_func), logits, target[where])


class ChunkedForward(Forward):
    """For a causal Hugging Face model, whose vocabulary may be very large."""

    def __call__(self, batch: Batch) -> Prediction:
        (data, target), stages = batch[:2], self.model.stages
        where = worth_predicting(target, 8) if self.skips_unscored else None
        head, n_tokens = stages.inner.get_output_embeddings(), stages.inner.config.get_text_config().vocab_size
        loss = partial(chunked_loss, stages.logits, head, n_tokens, target if where is None else target[where])
        return self.model(data, only=where, output=loss)[0]


class TrainingStep:
    """The gradient is that of one big batch, whatever the number of processes and micro-batches."""

    def __init__(
        self,
        forward: Forward,
        optimizer: torch.optim.Optimizer,
        settings: TrainingSettings,
        hooks: Hooks,
        carried: CarriedState | None,
        is_trial: bool = False,
    ) -> None:
        """A trial is run by one process, so it shares no gradients."""
        self.optimizer, self.settings, self.hooks, self.carried = optimizer, settings, hooks, carried
        self.objective, self.parameters = forward.objective, list(forward.model.parameters())
        self.model, self.sampled = forward.model, forward.sampled
        self.forward = hooks.custom_forward(forward.model) or forward
        self.replicas = Replicas(forward.model, settings.runs_own_code, is_trial)
        # On a CPU, a gradient for the whole n-gram table would take longer than the rest of a small model's step.
        is_alone = settings.device.type == "cpu" and processes.count() == 1
        self.sparse_tables = row_wise_tables(forward.model, optimizer) if is_alone else []
        self.number, self.is_logged = 0, False  # of the step in hand, and whether its figures are tracked
        self.losses: list[Tensor] = []  # of the micro-batches since the last `figures`
        self.n_steps, self.grad_norm = 0, Tensor()

    def __call__(self, batch: Batch) -> None:
        s = self.settings
        batch = self.sampled.with_draws(batch, [s.seed, self.number]) if self.sampled else batch
        for part in micro_batches(batch, self.objective, s.accumulation_steps):
            self.losses.append(self.backward(part))
        if s.grad_norm_clip or self.is_logged:
            gradients = [p.grad for p in self.parameters if p.grad is not None]
            self.grad_norm = nn.utils.get_total_norm([coalesced(g).values() if g.is_sparse else g for g in gradients])
        if s.grad_norm_clip:
            nn.utils.clip_grads_with_norm_(self.parameters, s.grad_norm_clip, self.grad_norm)
        self.optimizer.step()  # update
        self.optimizer.zero_grad()
        self.n_steps += 1

    def backward(self, part: MicroBatch) -> Tensor:
        """Add a micro-batch's share of the gradient, and return its share of the loss."""
        s = self.settings
        if self.carried:
            self.carried.columns = part.columns
        predict = partial(self.sampled, wants_logits=self.is_logged) if self.sampled else self.forward
        with self.replicas.accumulating(part.is_last):
            with autocast(s.device, s.dtype), sparse_gradients(self.sparse_tables):
                loss, logits, target = self.replicas(predict, to_device(part.batch, s.device))  # forward
            if part.weight and logits is not None and self.is_measured:
                self.hooks.measure(logits, target)
            del logits  # often the largest tensor of a step
            (loss := loss * part.weight).backward()  # backward
        return loss.detach()

    @property
    def is_measured(self) -> bool:
        return self.is_logged or self.hooks.measures_every_step

    def figures(self) -> dict[str, float]:
        """The mean loss since the last call, and the newest gradient norm. Here the host waits for the device."""
        if not self.n_steps:
            return {}
        [loss] = processes.reduce([torch.stack(self.losses).float().sum().item() / self.n_steps / processes.count()])
        found = {"loss.train": loss} | ({"grad_norm": whole(self.grad_norm).item()} if self.grad_norm.numel() else {})
        self.losses, self.n_steps, self.grad_norm = [], 0, Tensor()
        return found
