"""Accuracy, and statistics of activations, parameters and gradients under labml's names."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from labml import tracker
from labml_helpers.metrics import accuracy
from torch import Tensor, nn

from ..labml_fixes import track_quietly
from .optimizers import whole

_MAX_ELEMENTS = 1 << 16  # of a larger tensor, whole rows are sampled evenly


class Accuracy(accuracy.Accuracy):
    """labml's, but it ignores every negative target, as the loss does, and makes the host wait only in `track`."""

    def __init__(self) -> None:
        super().__init__()
        self.data = self.create_state()

    def __call__(self, output: Tensor, target: Tensor) -> None:
        self.data.correct += (output.detach().float().max(-1).indices.view_as(target) == target).sum()
        self.data.samples += (target >= 0).sum()

    def track(self) -> None:
        if samples := int(self.data.samples):
            tracker.add("accuracy.", int(self.data.correct) / samples)


def _sampled(tensor: Tensor) -> Tensor:
    tensor = whole(tensor.detach())
    if tensor.numel() > _MAX_ELEMENTS and tensor.ndim > 1:
        tensor = tensor.flatten(0, -2)[:: (tensor.numel() // _MAX_ELEMENTS) | 1]
    return tensor.float()


@contextmanager
def observing(model: nn.Module, optimizer: torch.optim.Optimizer, depth: int | None) -> Iterator[None]:
    """Track statistics of the step that runs inside. Modules more than `depth` levels down are left alone."""
    found: dict[str, Tensor] = {}

    def note_output(name: str, module: nn.Module, inputs: Any, output: Any) -> None:
        output = output[0] if isinstance(output, tuple) and output else output
        if isinstance(output, Tensor) and output.is_floating_point():
            sample = _sampled(output)
            mean = found[f"{name}.mean"] = sample.mean()
            found[f"{name}.var"] = (sample - mean).square_().mean()

    def note_parameters(*_: Any) -> None:
        for name, parameter in model.named_parameters():
            for kind, tensor in (("param", parameter), ("grad", parameter.grad)):
                if tensor is not None and not tensor.is_sparse:
                    sample, prefix = _sampled(tensor), f"{kind}.model.{name}"
                    found[f"{prefix}.mean"], found[f"{prefix}.l1"] = sample.mean(), sample.abs().mean()
                    found[f"{prefix}.l2"] = sample.square().mean().sqrt()

    with ExitStack() as hooks:
        hooks.enter_context(optimizer.register_step_pre_hook(note_parameters))
        for name, module in model.named_modules():
            if depth is None or name.count(".") < depth:
                hooks.enter_context(
                    module.register_forward_hook(partial(note_output, f"module.model.{name or 'full'}"))
                )
        yield
    if found:
        track_quietly(dict(zip(found, torch.stack(list(found.values())).tolist(), strict=True)))
