"""A model without its weights. That is all that tracing needs, so one graph serves every model of its shape."""

import copy
from collections.abc import Callable
from functools import cached_property, partial
from importlib.metadata import version
from pathlib import Path
from typing import Any

import torch
import xxhash
from torch import Tensor, nn

from .. import models
from ..fingerprint import fingerprint
from ..models.interface import Predictor
from ..models.packing import PackedLinear, is_linear, weight_of

_LIBRARIES = ("torch", "onnxscript", "onnxruntime")


class Product(nn.Module):
    """Any kind of linear layer, in the form that becomes one MatMul with a weight of `[d_in, d_out]`."""

    def __init__(self, matrix: nn.Parameter, bias: nn.Parameter | None) -> None:
        super().__init__()
        self.matrix, self.bias = matrix, bias

    @property
    def weight(self) -> Tensor:
        return self.matrix.T

    def forward(self, x: Tensor) -> Tensor:
        return x @ self.matrix if self.bias is None else x @ self.matrix + self.bias


class Skeleton:
    """A copy of a predictor whose parameters are on the meta device, and the way to get each one's value."""

    def __init__(self, predictor: Predictor) -> None:
        sources: dict[Tensor, Callable[[], Tensor]] = {}

        def hollow(shape: Any, source: Callable[[], Tensor]) -> nn.Parameter:
            sources[parameter := nn.Parameter(torch.empty(shape, device="meta"), requires_grad=False)] = source
            return parameter

        module = predictor.module()
        swaps: dict[int, Any] = {id(each): None for each in predictor.untraced()}
        swaps |= {id(parameter): hollow(parameter.shape, parameter.detach) for parameter in module.parameters()}
        layer: Any
        for layer in module.modules():
            if is_linear(layer) or isinstance(layer, PackedLinear):
                matrix, bias = partial(_matrix, layer), layer.bias
                shape = (layer.packed if isinstance(layer, PackedLinear) else weight_of(layer)).shape[::-1]
                swaps[id(layer)] = Product(
                    hollow(shape, matrix), None if bias is None else hollow(bias.shape, bias.detach)
                )
        self.predictor = copy.deepcopy(predictor, swaps)
        named = self.predictor.module().named_parameters(remove_duplicate=False)
        self.weights = {f"model.{name}": sources[parameter] for name, parameter in named}

    @cached_property
    def key(self) -> str:
        """It changes with all that the graph depends on: the shapes, the settings, and the user's code and ours."""
        sources = (file for folder in (models.__file__, __file__) for file in sorted(Path(folder).parent.glob("*.py")))
        ours = xxhash.xxh64_hexdigest(b"".join(map(Path.read_bytes, sources)))
        is_pretrained = hasattr(self.predictor.module(), "config")
        versions = [version(name) for name in (*_LIBRARIES, *["transformers"] * is_pretrained)]
        return fingerprint([self.predictor, ours, versions])


def _matrix(layer: Any) -> Tensor:
    return (layer.packed.to_dense() if isinstance(layer, PackedLinear) else weight_of(layer).detach()).T
