"""Small trials of a model: whether a device computes what the CPU does, and whether its code has changed."""

import copy
import functools
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..caller import own_random_state
from ..devices import CPU, checked_device, pick_device
from ..errors import first_line
from .kernels import use_fast_kernels
from .predictors import logits_of
from .transformer import Transformer

_MAX_TRIED_WEIGHTS = 30_000_000  # a larger model is too slow on the CPU
_TOLERANCE = 0.03  # of each gradient's norm. Rounding, even in TensorFloat-32, stays far below it.
_STAND_IN_TOKENS = 50


def _ids(n_tokens: int, length: int, n_rows: int) -> Tensor:
    return torch.arange(length * n_rows).view(length, n_rows) ** 2 * 7 % n_tokens


def _step(model: nn.Module, data: Tensor) -> dict[str, Tensor]:
    """The loss and the gradients."""
    model.zero_grad()
    loss = F.cross_entropy(logits_of(model(data)).flatten(0, -2).float(), data.roll(1, 0).flatten())
    loss.backward()
    gradients = {f"gradient of {name}": p.grad for name, p in model.named_parameters() if p.grad is not None}
    return {name: value.detach().to_dense().to(CPU, copy=True) for name, value in {"loss": loss, **gradients}.items()}


def _difference(found: dict[str, Tensor], expected: dict[str, Tensor], tolerance: float) -> str | None:
    floor = 0.01 * max(value.norm() for name, value in expected.items() if name != "loss" or len(expected) == 1)
    for name, value in expected.items():
        error = (found.get(name, torch.zeros(())) - value).norm() / (value.norm() + floor + 1e-12)
        if not error <= tolerance:
            return f"its {name} is {error:.0%} away from the CPU's"
    return None


def trial_copy[Model: nn.Module](model: Model) -> Model:
    """A copy without dropout, and without layers of zeros, which would stop the gradient to all before them."""
    model = copy.deepcopy(model).to(CPU).train()
    for module in model.modules():
        for name in ("p", "dropout", "attention_dropout"):
            if isinstance(getattr(module, name, None), float):
                setattr(module, name, 0.0)
    for parameter in model.parameters():
        if parameter.is_floating_point() and not parameter.any():
            parameter.data.normal_(std=0.05)
    return model


def _trial(model: nn.Module, data: Tensor, device: torch.device) -> str | None:
    """How a step on the device differs from one on the CPU. Raises ValueError if the CPU's own do not agree."""
    on_cpu = trial_copy(model)
    on_device = copy.deepcopy(on_cpu).to(device)  # before any step, in which a model may keep a mask for its device
    expected = _step(on_cpu, data)
    if _difference(_step(on_cpu, data), expected, _TOLERANCE / 10):
        raise ValueError("its steps do not repeat")
    return _difference(_step(on_device, data.to(device)), expected, _TOLERANCE)


@functools.cache
def stand_in_fault(device: torch.device) -> str | None:
    """What is wrong with one step of a small transformer on a device."""
    with own_random_state(0), torch.inference_mode(False), torch.enable_grad():
        try:
            stand_in = use_fast_kernels(Transformer(_STAND_IN_TOKENS, 64, 2, 2, ngram_rows=64))
            return _trial(stand_in, _ids(_STAND_IN_TOKENS, 32, 2), device)
        except Exception as error:  # a card that this torch has no kernels for, or an operation that it lacks
            return f"a small step fails there ({first_line(error)})"


def model_fault(model: nn.Module, device: torch.device, n_tokens: int, length: int) -> str | None:
    """The same for a model itself. One that is too large, or that cannot be called so, proves nothing either way."""
    if sum(p.numel() for p in model.parameters()) <= _MAX_TRIED_WEIGHTS:
        with own_random_state(0), torch.enable_grad(), suppress(Exception):
            return _trial(model, _ids(n_tokens, length, 2), device)
    return None


def working_device(name: str | torch.device = "auto", use_cuda: bool = True, cuda_device: int = 0) -> torch.device:
    """The device of that name, once a stand-in has passed its trial there."""
    device = pick_device(name, use_cuda, cuda_device)
    return device if device == CPU else checked_device(device, stand_in_fault(device), name)


def _outputs(model: nn.Module, n_tokens: int, length: int) -> list[float]:
    data = _ids(n_tokens, length, 1).to(next(model.parameters()).device)
    with torch.no_grad():
        log_probs = logits_of(model(data)).float().log_softmax(-1)
    return log_probs[:: length // 8 + 1, 0, :: log_probs.shape[-1] // 8 + 1].flatten().clamp(min=-30).tolist()


def output_probe(model: nn.Module, n_tokens: int, length: int) -> dict[str, Any] | None:
    """A few of a model's outputs for a fixed input, to store with its weights. None if it has none that repeat."""
    try:
        probe = {"n_tokens": n_tokens, "length": length, "log_probs": _outputs(model, n_tokens, length)}
        return probe if gives_probe(model, probe) else None
    except Exception:  # a model that only the user's own `step` can call
        return None


def gives_probe(model: nn.Module, probe: dict[str, Any]) -> bool:
    was_training = model.training
    try:
        found = _outputs(model.eval(), probe["n_tokens"], probe["length"])
    finally:
        model.train(was_training)
    expected = probe["log_probs"]
    return len(found) == len(expected) and all(abs(a - b) < 0.02 for a, b in zip(found, expected, strict=True))
