"""The built-in transformer.

It has rotary positions, norms without weights, normalised queries and keys, and output projections that start at
zero. Two cheap additions hand it the local context that attention would take many steps to learn: embeddings of hashed
n-grams, and a learned mix of neighbouring positions before each feed-forward layer.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from .interface import PLAIN, KeyValues, View

NGRAM_ORDERS = (2, 3, 4)
_HASH_FACTORS = (0x9E3779B97F, 0xC2B2AE3D27, 0x165667B19F, 0x27D4EB2F17)  # part of the stored format


@dataclass
class TransformerCache:
    length: int = 0
    attention: dict[nn.Module, KeyValues] = field(default_factory=lambda: defaultdict(KeyValues))
    recent: dict[nn.Module, Tensor] = field(default_factory=dict)  # the last inputs of the layers that look back
    rotations: Tensor | None = None  # worked out ahead for many positions

    def select(self, rows: Tensor) -> "TransformerCache":
        attention = defaultdict(KeyValues, {layer: stored.select(rows) for layer, stored in self.attention.items()})
        recent = {layer: x.index_select(0, rows) for layer, x in self.recent.items()}
        return TransformerCache(self.length, attention, recent, self.rotations)


@dataclass
class Context:
    """What the layers share in one forward pass."""

    cos: Tensor
    sin: Tensor
    is_unfused: bool  # whether attention runs as plain products
    is_causal: bool  # with no `bias`, whether attention has to mask the future itself
    bias: Tensor | None  # [B or 1, 1, T, S]
    allowed: Tensor | None  # [B or 1, T, S], if the caller or padding hides some tokens
    cache: TransformerCache | None

    def surround(self, layer: nn.Module, x: Tensor, before: int, after: int) -> Tensor:
        """`x`, `[B, T, D]`, with its neighbours on both sides: those in the cache, or zeros."""
        if self.cache is None:
            return F.pad(x, (0, 0, before, after))
        recent = self.cache.recent.get(layer)
        x = F.pad(x, (0, 0, before, 0)) if recent is None else torch.cat([recent, x], 1)
        self.cache.recent[layer] = x.narrow(1, -before, before)
        return x

    def neighbours(self, surrounded: Tensor, before: int, after: int) -> Tensor:
        """`[B, T, before + 1 + after, D]`. What a mask hides from attention, it hides here too."""
        width = before + 1 + after
        windows = surrounded.unfold(1, width, 1).mT
        if self.allowed is None:
            return windows
        n_new, n_all = self.allowed.shape[1:]
        sees = F.pad(self.allowed, (before, after)).unfold(2, width, 1).diagonal(n_all - n_new, 1, 2)
        return windows * sees.mT[..., None]


def norm(x: Tensor) -> Tensor:
    return torch.layer_norm(x, x.shape[-1:])  # unlike RMS norm, it has a fused backward pass on a CPU


def gelu(x: Tensor) -> Tensor:
    if x.numel() <= 4096 and x.is_cpu:  # torch hands a contiguous tensor to oneDNN, whose set-up takes longer than this
        return F.gelu(x.expand(2, *x.shape))[0]
    return F.gelu(x)


def dropout(x: Tensor, rate: float) -> Tensor:
    if not rate or not x.is_cpu:
        return F.dropout(x, rate) if rate else x
    # torch draws one random number for each element. Four from each is five times as fast.
    bits = torch.empty(math.ceil(x.numel() / 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
    return x * (bits[: x.numel()].view(x.shape) >= int(rate * 65536) - 32768).to(x.dtype).div_(1 - rate)


def linear(d_in: int, d_out: int, zero: bool = False) -> nn.Linear:
    layer = nn.Linear(d_in, d_out, bias=False)
    nn.init.normal_(layer.weight, std=0 if zero else d_in**-0.5)
    return layer


class NGrams(nn.Module):
    """The summed embeddings of the last two, three and four tokens, each hashed into one table."""

    factors: Tensor

    def __init__(self, n_rows: int, d_model: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(n_rows, d_model))
        lags = range(max(NGRAM_ORDERS) - 1, -1, -1)
        factors = [[_HASH_FACTORS[lag] * (lag < order) for order in NGRAM_ORDERS] for lag in lags]
        self.register_buffer("factors", torch.tensor(factors), persistent=False)

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        before = max(NGRAM_ORDERS) - 1
        ids = context.neighbours(context.surround(self, tokens[..., None] + 1, before, 0), before, 0)
        rows = ((ids * self.factors).sum(2) >> 16) % len(self.weight)
        return F.embedding(rows, self.weight).sum(2)


class Mix(nn.Module):
    """Each channel becomes a weighted sum of itself at this position and at the two before it, or on both sides."""

    def __init__(self, d_model: int, causal: bool) -> None:
        super().__init__()
        self.before, self.after = 2, 0 if causal else 2
        self.weight = nn.Parameter(torch.zeros(self.before + 1 + self.after, d_model))
        nn.init.ones_(self.weight[self.before])

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = context.surround(self, x, self.before, self.after)
        if context.allowed is not None or context.cache is not None:
            return (context.neighbours(x, self.before, self.after) * self.weight).sum(2)
        # The same sum, in the form whose gradient is fastest on each kind of device.
        if x.is_cpu:
            kernel = self.weight.T[:, None, None]
            return F.conv2d(x[:, None].permute(0, 3, 1, 2), kernel, groups=len(kernel)).permute(0, 2, 3, 1).squeeze(1)
        first, *rest = (x.narrow(1, i, x.shape[1] + 1 - len(self.weight)) * own for i, own in enumerate(self.weight))
        return sum(rest, first)


class Attention(nn.Module):
    def __init__(self, d_model: int, n_heads: int) -> None:
        super().__init__()
        self.n_heads = n_heads
        self.qkv = linear(d_model, 3 * d_model)
        self.out = linear(d_model, d_model, zero=True)

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, ...]:
        """Queries, keys and values, each `[B, heads, T, d_head]`."""
        n_rows, n_new, _ = x.shape
        qk, v = self.qkv(x).view(n_rows, n_new, 3, self.n_heads, -1).permute(2, 0, 3, 1, 4).split_with_sizes([2, 1])
        qk = norm(qk)
        q, k = torch.addcmul(qk * context.cos, qk.roll(qk.size(-1) // 2, -1), context.sin).unbind()
        v = v.squeeze(0)
        return (q, k, v) if context.cache is None else (q, *context.cache.attention[self].append(k, v))

    @staticmethod
    def weights(q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
        """softmax(q kᵀ / √d + bias), `[B, heads, T, S]`."""
        scale, heads = q.shape[-1] ** -0.5, q.shape[:2]
        if bias is None:
            return ((q * scale) @ k.mT).softmax(-1)
        bias = bias.expand(*heads, -1, -1).flatten(0, 1)
        return torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=scale).softmax(-1).unflatten(0, heads)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.project(x, context)
        if context.is_unfused:
            y = self.weights(q, k, context.bias) @ v
        else:
            y = F.scaled_dot_product_attention(q, k, v, context.bias, is_causal=context.is_causal)
        return self.out(y.transpose(1, 2).flatten(2))


class Block(nn.Module):
    def __init__(self, d_model: int, n_heads: int, d_ff: int, dropout: float, causal: bool, attends: bool) -> None:
        super().__init__()
        self.dropout = dropout
        self.attention = Attention(d_model, n_heads) if attends else None
        self.mix = Mix(d_model, causal)
        self.up = linear(d_model, d_ff)
        self.down = linear(d_ff, d_model, zero=True)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        rate = self.dropout * self.training
        if (attention := self.attention) is not None:
            x = x + dropout(attention(norm(x), context), rate)
        return x + dropout(self.down(gelu(self.up(self.mix(norm(x), context)))), rate)


class Transformer(nn.Module):
    """With `causal=False` it reads both ways, takes the id `n_tokens` as a mask, and does not see negative ids."""

    frequencies: Tensor

    def __init__(
        self,
        n_tokens: int,
        d_model: int,
        n_layers: int,
        n_heads: int,
        d_ff: int | None = None,
        dropout: float = 0.0,
        ngram_rows: int = 0,
        n_local_layers: int = 0,
        causal: bool = True,
        checkpointing: bool = False,
    ) -> None:
        super().__init__()
        self.causal, self.checkpointing, self.dropout = causal, checkpointing, dropout
        self.embedding = nn.Embedding(n_tokens + (not causal), d_model)
        self.ngrams = NGrams(ngram_rows, d_model) if ngram_rows else None
        self.blocks = nn.ModuleList(
            Block(
                d_model, n_heads, d_ff or 4 * d_model, dropout, causal, attends=i >= min(n_local_layers, n_layers - 1)
            )
            for i in range(n_layers)
        )
        self.head = linear(d_model, n_tokens, zero=True)
        half = d_model // n_heads // 2
        frequencies = 10_000 ** (-torch.arange(half) / half)
        self.register_buffer("frequencies", torch.cat([-frequencies, frequencies]), persistent=False)

    def forward(self, data: Tensor, padded: bool = False, only: Tensor | None = None) -> tuple[Tensor, None]:
        """Logits `[seq_len, batch, n_tokens]` for ids `[seq_len, batch]`, or `[N, n_tokens]` where `only` is true."""
        tokens, view = (data.T.clamp(min=0), View(real=data.T >= 0)) if padded else (data.T, PLAIN)
        hidden = self.read(tokens, None, view).transpose(0, 1)
        return self.head(hidden.contiguous() if only is None else hidden[only]), None

    def read(self, tokens: Tensor, cache: TransformerCache | None = None, view: View = PLAIN) -> Tensor:
        """The final hidden states `[B, T, d_model]` for ids `[B, T]`."""
        x = self.embedding(tokens)
        dtype = torch.bfloat16 if torch.is_autocast_enabled(x.device.type) else x.dtype
        context = self._context(x.to(dtype), cache, view)
        if self.ngrams is not None:
            x = x + self.ngrams(tokens, context)
        x = dropout(norm(x.to(dtype)), self.dropout * self.training)
        for block in self.blocks:
            recompute = self.checkpointing and self.training
            x = checkpoint(block, x, context, use_reentrant=False) if recompute else block(x, context)
        return norm(x)

    def _rotations(self, positions: Tensor, dtype: torch.dtype) -> Tensor:
        """The cosines and the sines, `[2, B or 1, 1, T, d_head]`, for positions `[B or 1, T]`."""
        angles = positions[:, None, :, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()]).to(dtype)

    def _context(self, x: Tensor, cache: TransformerCache | None, view: View) -> Context:
        n_rows, n_new, _ = x.shape
        n_past = cache.length if cache else 0
        # Rotary attention depends on distances alone, so padding on the left needs no shift of the positions.
        if view.positions is not None:
            rotations = self._rotations(view.positions, x.dtype)
        elif cache is None:
            rotations = self._rotations(torch.arange(n_new, device=x.device)[None], x.dtype)
        else:
            if cache.rotations is None or cache.rotations.size(3) < n_past + n_new:
                cache.rotations = self._rotations(torch.arange(2 * (n_past + n_new), device=x.device)[None], x.dtype)
            rotations = cache.rotations.narrow(3, n_past, n_new)
        if cache:
            cache.length += n_new
        # On a CPU, plain products beat the fused kernel in bfloat16, threefold, and for one new token in many rows.
        is_unfused = x.is_cpu and (n_rows > 8 if n_new == 1 else x.dtype == torch.bfloat16 and n_past + n_new <= 1024)
        is_causal, is_hiding = self.causal and n_new > 1, view.real is not None or view.mask is not None
        allowed = bias = None
        if is_hiding or view.bias is not None or (is_causal and (n_past or is_unfused)):
            allowed = view.allowed(n_new, n_past + n_new, x.device, self.causal)
            bias, is_causal = view.additive(allowed, x.dtype), False
        cos, sin = rotations.unbind()
        return Context(cos, sin, is_unfused, is_causal, bias, allowed if is_hiding else None, cache)
