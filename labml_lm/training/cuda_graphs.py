"""CUDA graphs: a GPU runs a small model's kernels far faster than Python can launch them, so they are recorded once."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..devices import autocast
from ..objectives.losses import likeliest
from .batches import MicroBatch, to_device
from .settings import TrainingSettings
from .step import TrainingStep

_MOST_GRAPHS = 64  # one for each shape of batch


class Replayed:
    """A function of tensors on a GPU. The second call with some shapes is recorded, and replayed from then on.

    A replay runs no Python, and overwrites what the calls before it returned.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function, self.pool = function, torch.cuda.graph_pool_handle()
        self.seen: set[tuple[torch.Size, ...]] = set()
        self.graphs: dict[tuple[torch.Size, ...], tuple[torch.cuda.CUDAGraph, list[Tensor], Any]] = {}

    def __call__(self, *tensors: Tensor) -> Any:
        key = tuple(tensor.shape for tensor in tensors)
        if key not in self.graphs:
            if key not in self.seen or not self._has_room():
                self.seen.add(key)
                return self.function(*tensors)
            graph, inputs = torch.cuda.CUDAGraph(), [tensor.clone() for tensor in tensors]
            with torch.cuda.graph(graph, self.pool, capture_error_mode="thread_local"):
                self.graphs[key] = graph, inputs, self.function(*inputs)
        graph, inputs, outputs = self.graphs[key]
        for recorded, given in zip(inputs, tensors, strict=True):
            recorded.copy_(given)
        graph.replay()
        return outputs

    def _has_room(self) -> bool:
        """A graph keeps its memory, and the steps that are not replayed need as much again."""
        return len(self.graphs) < _MOST_GRAPHS and 2 * torch.cuda.memory_reserved() < torch.cuda.mem_get_info()[0]


class GraphedStep(TrainingStep):
    """For one process, where the forward pass, the loss and the accuracy are all our code."""

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        predict = partial(self.sampled, wants_logits=True) if self.sampled else self.forward
        settings = self.settings
        trained = [parameter for parameter in self.parameters if parameter.requires_grad]
        gradients = [torch.empty_like(parameter) for parameter in trained]  # which all the graphs share

        def find_gradients(*batch: Tensor) -> tuple[Tensor, ...]:
            """Not a method, or the graphs' memory would wait for the garbage collector."""
            with autocast(settings.device, settings.dtype):
                loss, logits, target = predict(batch)
            assert logits is not None
            torch._foreach_copy_(gradients, torch.autograd.grad(loss, trained))
            return loss.detach(), likeliest(logits), target

        self.trained, self.gradients, self.find_gradients = trained, gradients, Replayed(find_gradients)
        self.modules, self.addresses = list(self.model.modules()), self._addresses()

    def backward(self, part: MicroBatch) -> Tensor:
        if not self._is_as_recorded():
            return super().backward(part)
        loss, ids, target = self.find_gradients(*to_device(part.batch, self.settings.device))
        if part.weight and self.is_measured:
            self.hooks.measure(ids, target)
        for parameter, gradient in zip(self.trained, torch._foreach_mul(self.gradients, part.weight), strict=True):
            parameter.grad = gradient if parameter.grad is None else parameter.grad.add_(gradient)
        return loss * part.weight

    def _addresses(self) -> list[int]:
        return [parameter.data_ptr() for parameter in self.parameters]

    def _is_as_recorded(self) -> bool:
        """A replay would miss hooks, such as those for statistics, and weights that an optimizer has replaced."""
        hooks = (each._forward_hooks or each._forward_pre_hooks or each._backward_hooks for each in self.modules)
        return not any(hooks) and self._addresses() == self.addresses


def step_class(settings: TrainingSettings) -> type[TrainingStep]:
    return GraphedStep if settings.has_cuda_graphs else TrainingStep
