"""Linear layers with 8-bit weights. Their inputs are rounded to 8 bits as they come, and all else stays float32."""

from collections.abc import Callable
from functools import partial

import onnx
import torch
from onnx import helper
from torch import Tensor
from torch.nn import functional as F

Rewritten = tuple[list[onnx.NodeProto], dict[str, Tensor]]  # the nodes that replace a MatMul, and their constants
Rewrite = Callable[[onnx.NodeProto, Tensor], Rewritten]
_BLOCK = 64


def _rounded(weights: Tensor, largest: int) -> tuple[Tensor, Tensor]:
    """Integers, and the scale of each run along the last axis."""
    scales = weights.abs().amax(-1, keepdim=True).clamp_(min=1e-20) / largest
    return (weights / scales).round_(), scales[..., 0]


def by_blocks(node: onnx.NodeProto, matrix: Tensor) -> Rewritten:
    """A scale for every 64 weights and inputs, as in llama.cpp's Q8_0, so an outlier spoils only its own block."""
    (x, name), (d_in, d_out) = node.input, matrix.shape
    values, scales = _rounded(F.pad(matrix.T, (0, -d_in % _BLOCK)).unflatten(1, (-1, _BLOCK)), 127)
    constants = {f"{name}.values": values.add_(128).to(torch.uint8), f"{name}.scales": scales}
    sizes = {"K": d_in, "N": d_out, "bits": 8, "block_size": _BLOCK, "accuracy_level": 4}
    return [helper.make_node("MatMulNBits", [x, *constants], node.output, domain="com.microsoft", **sizes)], constants


def by_rows(node: onnx.NodeProto, matrix: Tensor) -> Rewritten:
    """A scale for each token's inputs and for each output's weights. For many rows it is three times as fast.

    The weights stop at 64, since AVX2 adds two products in 16 bits.
    """
    (x, name), y = node.input, node.output[0]
    values, scales = _rounded(matrix.T, 64)
    constants = {f"{name}.values": values.to(torch.int8).T, f"{name}.scales": scales}
    constants |= {
        "int8.axis": torch.tensor([-1]),
        "int8.step": torch.tensor(1 / 127),
        "int8.least": torch.tensor(1e-20),
    }
    constants |= {"int8.zero": torch.tensor(128, dtype=torch.uint8)}
    product = [f"{y}.rounded", f"{name}.values", "int8.step", f"{name}.scales", "int8.zero"]
    return [
        helper.make_node("Abs", [x], [f"{y}.sizes"]),
        helper.make_node("ReduceMax", [f"{y}.sizes", "int8.axis"], [f"{y}.largest"]),
        helper.make_node("Add", [f"{y}.largest", "int8.least"], [f"{y}.scale"]),
        helper.make_node("Div", [x, f"{y}.scale"], [f"{y}.unit"]),
        helper.make_node("QuantizeLinear", [f"{y}.unit", "int8.step", "int8.zero"], [f"{y}.rounded"]),
        helper.make_node("MatMulIntegerToFloat", product, [f"{y}.product"], domain="com.microsoft"),
        helper.make_node("Mul", [f"{y}.product", f"{y}.scale"], [y]),
    ], constants


def equalised(rewrite: Rewrite, node: onnx.NodeProto, matrix: Tensor) -> Rewritten:
    """x W = (x · s) (W / s), where s is the size of each input's weights. Large inputs tend to have small weights."""
    (x, name), y, size = node.input, node.output[0], matrix.square().mean(1).sqrt().clamp(min=1e-20)
    nodes, constants = rewrite(helper.make_node("MatMul", [f"{y}.scaled", name], [y]), matrix / size[:, None])
    return [helper.make_node("Mul", [x, f"{y}.size"], [f"{y}.scaled"]), *nodes], constants | {f"{y}.size": size}


def centred(rewrite: Rewrite, node: onnx.NodeProto, matrix: Tensor) -> Rewritten:
    """x W = x (W − m) + x m, where m is the mean of each input's weights.

    Some of an output layer's largest inputs add the same to every logit. Rounded with the rest, they would swamp it.
    """
    (x, name), y, mean = node.input, node.output[0], matrix.mean(1, keepdim=True)
    nodes, constants = rewrite(helper.make_node("MatMul", [x, name], [f"{y}.rest"]), matrix - mean)
    nodes.append(helper.make_node("MatMul", [x, f"{y}.mean"], [f"{y}.shared"]))
    return [*nodes, helper.make_node("Add", [f"{y}.rest", f"{y}.shared"], [y])], constants | {f"{y}.mean": mean}


def rewrite_for(graph: str, has_encoder: bool) -> Rewrite:
    """Translation decodes many rows at once. A causal model mostly decodes few, and has larger outliers."""
    if graph == "head":
        return partial(centred, partial(equalised, by_rows if has_encoder else by_blocks))
    return partial(equalised, by_rows) if has_encoder else by_blocks
