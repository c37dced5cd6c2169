"""One optimizer step: the gradient of one big batch, whatever the number of processes and micro-batches."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from .. import processes
from ..devices import autocast
from ..models.lstm import LSTM
from ..models.predictors import logits_of
from ..text.loaders import Batch, worth_predicting
from .optimizers import whole
from .parallel import Replicas
from .statistics import Accuracy

if TYPE_CHECKING:
    from ..configs import LMConfigs


def to_device(batch: Batch, device: torch.device) -> Batch:
    """From pinned memory the copy does not wait for the GPU, so the host runs ahead and prepares the next batch."""
    if device.type == "cuda":
        return tuple((part.pin_memory() if part.is_cpu else part).to(device, non_blocking=True) for part in batch)
    return tuple(part.to(device) for part in batch)


class CarriedState:
    """Starts each column of a sequential batch from the LSTM state in which that column ended the batch before."""

    def __init__(self, model: LSTM, batch_size: int) -> None:
        shape = 2, model.lstm.num_layers, batch_size, model.lstm.hidden_size
        self.state = torch.zeros(shape, device=model.head.weight.device)
        self.columns = slice(0, 0)
        self.own: set[tuple[int, int]] = set()

    def _is_on(self, model: nn.Module) -> bool:
        return model.training and self.columns.start != self.columns.stop

    def give(self, model: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        return (inputs[0], tuple(self.state[:, :, self.columns].clone().contiguous())) if self._is_on(model) else inputs

    def take(self, model: nn.Module, inputs: Any, output: Any) -> None:
        if self._is_on(model):
            self.state[:, :, self.columns] = torch.stack(output[1]).detach()
            self.own.add((self.columns.start, self.columns.stop))

    def merged(self) -> Tensor:
        """The state of all columns, from the processes that work on them."""
        state = self.state.to("cpu", copy=True)
        for share in processes.gather([(span, state[:, :, slice(*span)].clone()) for span in self.own]):
            for span, part in share:
                state[:, :, slice(*span)] = part
        return state


class Update:
    def __init__(self, c: "LMConfigs") -> None:
        self.c, self.model, self.optimizer, self.objective = c, c.model, c.optimizer, c.objective
        self.device, self.dtype, self.clip = c.device, c._dtype(), c.grad_norm_clip
        self.parameters = list(c.model.parameters())
        self.replicas = Replicas(c.model, c.loss, may_skip_parameters=not c._is_built_in())
        self.n_parts = c.accumulation_steps * processes.count()
        self.own_parts = range(processes.rank() * c.accumulation_steps, (processes.rank() + 1) * c.accumulation_steps)
        self.always_measures = c._overrides("other_metrics") or not isinstance(c.accuracy, Accuracy)
        self.logits: Tensor | None = None  # of the model's newest call, whoever made it
        self.hooks = [c.model.register_forward_hook(self._for_this_model(self._keep_logits))]
        self.carried = None
        if isinstance(c.model, LSTM) and getattr(c.train_loader, "is_sequential", False):
            self.carried = CarriedState(c.model, c.batch_size)
            self.hooks += [
                c.model.register_forward_pre_hook(self._for_this_model(self.carried.give)),
                c.model.register_forward_hook(self._for_this_model(self.carried.take)),
            ]
        self.losses: list[Tensor] = []  # since they were last tracked
        self.grad_norm: Tensor | None = None

    def _for_this_model(self, hook: Callable[..., Any]) -> Callable[..., Any]:
        """A copy of the model, such as a moving average, gets its hooks too. It must not copy the trainer with them."""
        return lambda model, *arguments: hook(model, *arguments) if model is self.model else None

    def _keep_logits(self, model: nn.Module, inputs: Any, output: Any) -> None:
        self.logits = logits_of(output) if isinstance(output, Tensor | tuple | list) else None

    def measure(self, target: Tensor) -> Tensor | None:
        """Pass the model's newest output to the metrics, if it is the logits for this target, and return it."""
        logits, self.logits = self.logits, None
        target = target[worth_predicting(target)] if self.c._skips_unscored() else target
        if not isinstance(logits, Tensor) or logits.shape[:-1] != target.shape:
            return None
        if self.c.accuracy is not None:
            self.c.accuracy(logits, target)
        self.c.other_metrics(logits, target)
        return logits

    def __call__(self, batch: Batch, is_logged: bool) -> None:
        n_columns = batch[1].shape[1]
        counts = self.objective.counted(batch).sum(0).tolist() if self.n_parts > 1 else [1]
        losses = []
        for part in self.own_parts:
            columns = slice(part * n_columns // self.n_parts, (part + 1) * n_columns // self.n_parts)
            share = sum(counts[columns]) / max(sum(counts), 1)
            if self.carried:
                self.carried.columns = columns
            if columns.start == columns.stop:  # nothing to do, but the other processes expect a gradient
                columns = slice(0, 1)
            own = to_device(
                tuple(tensor[:, columns].contiguous() for tensor in batch) if self.n_parts > 1 else batch, self.device
            )
            with self.replicas.accumulating(is_last=part == self.own_parts[-1]):
                with autocast(self.device, self.dtype):
                    loss = self.replicas(own)
                if share and (is_logged or self.always_measures):
                    self.measure(own[1])
                self.logits = None
                loss = loss if self.n_parts == 1 else loss * (share * processes.count())
                loss.backward()
            losses.append(loss.detach())
        self.losses.append(losses[0] if len(losses) == 1 else torch.stack(losses).sum())
        if self.clip:
            self.grad_norm = nn.utils.clip_grad_norm_(self.parameters, self.clip)
        elif is_logged:
            self.grad_norm = nn.utils.get_total_norm([p.grad for p in self.parameters if p.grad is not None])
        self.optimizer.step()
        self.optimizer.zero_grad()

    def figures(self) -> dict[str, float]:
        """The mean loss since the last call, and the newest gradient norm. Here the host waits for the device."""
        if not self.losses:
            return {}
        [loss] = processes.reduce([torch.stack(self.losses).float().mean().item() / processes.count()])
        found = {"loss.train": loss} | ({} if self.grad_norm is None else {"grad_norm": whole(self.grad_norm).item()})
        self.losses, self.grad_norm = [], None
        return found

    def close(self) -> None:
        for hook in self.hooks:
            hook.remove()
