"""Statistics of activations, parameters and gradients under labml's names."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from .parallel import whole

_MAX_ELEMENTS = 1 << 16  # of a larger tensor, whole rows are sampled evenly


def _sampled(tensor: Tensor) -> Tensor:
    tensor = whole(tensor.detach())
    tensor = tensor.to_dense() if tensor.is_sparse else tensor
    if tensor.numel() > _MAX_ELEMENTS and tensor.ndim > 1:
        tensor = tensor.flatten(0, -2)[:: (tensor.numel() // _MAX_ELEMENTS) | 1]
    return tensor.float()


@contextmanager
def observing(model: nn.Module, optimizer: torch.optim.Optimizer, depth: int | None) -> Iterator[dict[str, float]]:
    """Gives a dict, and fills it after the step that runs inside. Modules over `depth` levels down are left alone."""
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
                if tensor is not None:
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
        yield (statistics := dict[str, float]())
    if found:
        statistics.update(zip(found, torch.stack(list(found.values())).tolist(), strict=True))
