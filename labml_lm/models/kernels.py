"""Faster forms of the transformer's functions. Each computes what its plain form does, for the cases that it names."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from . import transformer


def gelu(x: Tensor) -> Tensor:
    if x.numel() <= 4096 and x.is_cpu:  # torch hands a contiguous tensor to oneDNN, whose set-up takes longer than this
        return F.gelu(x.expand(2, *x.shape))[0]
    return F.gelu(x)


def drop(x: Tensor, rate: float) -> Tensor:
    """Dropout. On a CPU, torch draws a random number for each element. Cutting each into four is five times as fast."""
    if not rate or not x.is_cpu:
        return F.dropout(x, rate) if rate else x
    bits = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    return x * (bits[: x.numel()].view(x.shape) >= int(rate * 65536) - 32768).to(x.dtype).div_(1 - rate)


def convolve(x: Tensor, weight: Tensor, visible: Tensor | None) -> Tensor:
    """The same sum, in the form whose gradient is fastest on each kind of device."""
    if visible is None and x.size(1) == weight.size(0):  # one new token, for which the calls cost more than the sum
        return (x * weight).sum(1, keepdim=True)
    if visible is not None or (x.numel() <= 1 << 16 and not x.requires_grad):
        return transformer.convolve(x, weight, visible)
    if x.is_cpu:  # as an image of one row or one column: oneDNN's fast gradient takes a kernel up to three wide
        flat = 1 if len(weight) <= 3 else 2
        image, kernel = x.unsqueeze(flat).permute(0, 3, 1, 2), weight.T[:, None].unsqueeze(flat + 1)
        return F.conv2d(image, kernel, groups=len(kernel)).permute(0, 2, 3, 1).squeeze(flat)
    first, *rest = (x.narrow(1, i, x.shape[1] + 1 - len(weight)) * factor for i, factor in enumerate(weight))
    return sum(rest, first)


def attend(q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, is_causal: bool) -> Tensor:
    """On a CPU, plain products beat torch's fused attention in bfloat16, threefold, and for one token in many rows."""
    n_rows, _, n_new, _ = q.shape
    if not (q.is_cpu and (n_rows > 8 if n_new == 1 else q.dtype == torch.bfloat16 and k.size(2) <= 1024)):
        return F.scaled_dot_product_attention(q, k, v, bias, is_causal=is_causal)
    if is_causal:
        bias = q.new_full((n_new, n_new), torch.finfo(q.dtype).min).triu_(1)
    return transformer.attention_weights(q, k, bias) @ v


class _SparseSum(torch.autograd.Function):
    """`sum_rows`, with a gradient that holds only the rows that were read, each once."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, rows: Tensor) -> Tensor:
        ctx.rows, ctx.shape = rows, table.shape
        return F.embedding_bag(rows.flatten(0, -2), table.detach(), mode="sum").view(*rows.shape[:-1], -1)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        rows = ctx.rows.flatten(0, -2).numpy()  # numpy sorts far faster. The low 32 bits carry each row's reader.
        pairs = torch.from_numpy(np.sort(rows << 32 | np.arange(len(rows))[:, None], axis=None))
        rows, counts = (pairs >> 32).unique_consecutive(return_counts=True)
        readers, starts = pairs & 0xFFFFFFFF, counts.cumsum(0) - counts
        sums = F.embedding_bag(readers, gradient.flatten(0, -2).contiguous(), starts, mode="sum")
        return torch.sparse_coo_tensor(rows[None], sums, ctx.shape, check_invariants=False, is_coalesced=True), None


@contextmanager
def sparse_gradients(tables: Sequence[transformer.NGrams]) -> Iterator[None]:
    """Around a forward pass whose gradient goes to an optimizer that can take a sparse one."""
    for table in tables:
        table.sum_rows = _SparseSum.apply
    try:
        yield
    finally:
        for table in tables:
            table.sum_rows = transformer.sum_rows


_FASTER = {
    "gelu": (F.gelu, gelu),
    "drop": (F.dropout, drop),
    "convolve": (transformer.convolve, convolve),
    "attend": (F.scaled_dot_product_attention, attend),
}


def _swap(model: nn.Module, old: int, new: int) -> nn.Module:
    for layer in model.modules():
        is_ours = any(cls.__module__ == transformer.__name__ for cls in type(layer).__mro__)
        for name, forms in _FASTER.items() if is_ours else ():
            if vars(layer).get(name) is forms[old]:
                setattr(layer, name, forms[new])
    return model


def use_fast_kernels(model: nn.Module) -> nn.Module:
    """Swap these in wherever a layer of the built-in transformer holds the plain form."""
    return _swap(model, 0, 1)


def use_plain_kernels(model: nn.Module) -> nn.Module:
    """For tracing, which cannot follow a choice by the sizes."""
    return _swap(model, 1, 0)
