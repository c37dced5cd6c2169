"""Training a Hugging Face model on rows of many lengths, without their padding, and with each shared start read once.

Chats mostly begin alike, with the system prompt. A causal model gives the same states for the same start, so a batch is
a prefix tree, and the model reads its N nodes as one row. Only attention, which is cheap, sees the rows [B, T] again.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from ..errors import import_extra
from . import kernels

transformers = import_extra("transformers", "hf")
ATTENTION = "labml_lm_unpadded"
_MULTIPLE = 8  # of N: oneDNN compiles and keeps a kernel for each shape that it meets
_usual_attention = transformers.AttentionInterface()["sdpa"]


@dataclass(frozen=True)
class PrefixTree:
    tokens: Tensor  # [N]
    nodes: Tensor  # [B, T]: the node of each place in the rows. Past a row's end, any.
    places: Tensor  # [N]: one place of each node, in the flattened rows

    @classmethod
    def of(cls, tokens: Tensor, wanted: Tensor) -> PrefixTree:
        """Of rows `[B, T]`, each as far as its last wanted place."""
        is_needed = wanted.flip(1).cummax(1).values.flip(1)
        is_needed[0, 0] = True  # so that there is a node
        rows = tokens.masked_fill(~is_needed, -1)[:, : int(is_needed.any(0).sum())]
        order = rows.unique(dim=0, return_inverse=True)[1].argsort(stable=True)  # alike rows become neighbours
        ordered = rows[order]
        has_parted = F.pad(ordered[1:] != ordered[:-1], (0, 0, 1, 0), value=True).cummax(1).values
        is_new = has_parted & (ordered >= 0)
        nodes = ((is_new.flatten().cumsum(0).view_as(rows) - 1) * is_new).cummax(0).values  # or that of the row above
        at, columns = is_new.nonzero(as_tuple=True)
        places = F.pad(order[at] * rows.shape[1] + columns, (0, -len(at) % _MULTIPLE))
        return cls(rows.flatten()[places], nodes[order.argsort()], places)

    def inputs(self, dtype: torch.dtype) -> dict[str, Any]:
        """For a model whose attention is `ATTENTION`. A mask of four dimensions keeps it from making its own."""
        positions, mask = self.places % self.nodes.shape[1], self.tokens.new_zeros(1, 1, 1, 1, dtype=dtype)
        return {"input_ids": self.tokens[None], "position_ids": positions[None], "attention_mask": mask, "tree": self}


def _attention(
    layer: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, *, tree: PrefixTree | None = None, **settings: Any
) -> tuple[Tensor, Any]:
    """`[1, N, heads, d]` for `[1, heads, N, d]`. Without a tree, it is transformers' own."""
    if tree is None:
        return _usual_attention(layer, q, k, v, mask, **settings)
    nodes, dtype = tree.nodes, v.dtype
    q, k, v = (
        x[0].transpose(0, 1).to(dtype).index_select(0, nodes.flatten()).unflatten(0, nodes.shape).transpose(1, 2)
        for x in (q, k, v)
    )
    if q.is_cpu and dtype == torch.bfloat16 and not settings.get("dropout"):
        k, v = (x.repeat_interleave(q.size(1) // x.size(1), 1) for x in (k, v))
        scale = (settings.get("scaling") or q.size(-1) ** -0.5) * q.size(-1) ** 0.5
        y = kernels.attend(q * scale, k, v, None, is_causal=True).transpose(1, 2)
    else:
        y, _ = _usual_attention(layer, q, k, v, None, **settings | {"is_causal": True})
    return y.flatten(0, 1).index_select(0, tree.places)[None], None


transformers.AttentionInterface.register(ATTENTION, _attention)
transformers.AttentionMaskInterface.register(ATTENTION, transformers.AttentionMaskInterface()["sdpa"])
