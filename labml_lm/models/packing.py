"""Faster linear layers for inference on a CPU."""

import copy
import platform
import weakref
from collections.abc import Callable
from functools import cache, cached_property, partial
from typing import Any

import torch
from torch import Tensor, nn

_MIN_WEIGHTS = 1 << 17  # a smaller product is over before oneDNN has set it up


class PackedLinear(nn.Module):
    """A linear layer with its weights in oneDNN's own order, which it reads at the full speed of the memory."""

    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        super().__init__()
        self.packed = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 8)
        self.bias = None if bias is None else bias.detach().clone()
        self.unpack: Callable[[], nn.Module]  # gives back the layer that this replaced

    @cached_property
    def weight(self) -> Tensor:
        """For the few models that look at it themselves."""
        return self.packed.to_dense()

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.mkldnn._linear_pointwise(x, self.packed, self.bias, "none", [], "")


@cache
def _can_pack() -> bool:
    """The two operators are private to torch, so they are tried before they are trusted."""
    if not torch.backends.mkldnn.is_available() or platform.machine().lower() not in ("x86_64", "amd64"):
        return False
    weight, x = torch.arange(64.0).view(8, 8), torch.arange(16.0).view(2, 8)
    try:
        return torch.allclose(PackedLinear(weight, weight[1])(x), x @ weight.T + weight[1])
    except AttributeError, RuntimeError:
        return False


def _is_transposed(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Conv1D"  # GPT-2's linear layer


def is_linear(layer: nn.Module) -> bool:
    return type(layer) is nn.Linear or _is_transposed(layer)


def weight_of(layer: Any) -> Tensor:
    """`[d_out, d_in]`, for a linear layer."""
    return layer.weight.T if _is_transposed(layer) else layer.weight


def pack_linear_layers(model: nn.Module) -> None:
    """Replace the large float32 linear layers of a model that will not be trained or moved again."""
    if not _can_pack():
        return
    _pack(model, leaving={module.weight for module in model.modules() if isinstance(module, nn.Embedding)})
    for parameter in model.parameters():  # while any still points into a mapped file, all that was read of it stays
        parameter.data = parameter.data.clone() if parameter.is_cpu else parameter.data
    _pack(model, leaving=set())  # an output layer that shares the embedding, now that there is room for its copy


def _pack(model: nn.Module, leaving: set[Tensor]) -> None:
    for parent in [module for module in model.modules() if list(module.children())]:
        for name in [name for name, _ in parent.named_children()]:
            layer = getattr(parent, name)
            if is_linear(layer) and layer.weight not in leaving:
                weight = weight_of(layer)
                if weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _MIN_WEIGHTS:
                    setattr(parent, name, packed := PackedLinear(weight, layer.bias))
                    packed.unpack = partial(_refilled, *_emptied(layer), packed.packed)
                    if name == "wo":  # T5 only asks whether this one's weight is a tensor of another dtype
                        vars(packed)["weight"] = None


def _emptied(layer: nn.Module) -> tuple[nn.Module, weakref.ref[Tensor]]:
    """A copy of a layer without its weight, and that weight for as long as another layer shares it."""
    shell = copy.copy(layer)
    vars(shell)["_parameters"] = {"weight": None, "bias": layer.bias}
    return shell, weakref.ref(layer.weight)  # type: ignore[arg-type]


def _refilled(shell: nn.Module, shared: weakref.ref[Tensor], packed: Tensor) -> nn.Module:
    if (weight := shared()) is None:
        dense = packed.to_dense()
        weight = nn.Parameter(dense.T.contiguous() if _is_transposed(shell) else dense, requires_grad=False)
    shell.weight = weight
    return shell


def unpack_linear_layers(model: nn.Module) -> nn.Module:
    """Put the usual layers back, so that the model has all its parameters again."""
    for parent in list(model.modules()):
        for name, layer in parent.named_children():
            if isinstance(layer, PackedLinear):
                setattr(parent, name, layer.unpack())
    return model
