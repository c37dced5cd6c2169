"""The built-in transformer. docs/model.md has a diagram, and the reasons for its choices.

    x = x₀ = norm(embedding(tokens) + ngrams(tokens) + match(tokens))
    for each block:
        x = x + skip · x₀
        x = x + attention(norm(x))
        x = x + feed_forward(mix(norm(x)))
    logits = head(norm(x))

This is the pre-norm transformer of GPT-2 (Radford et al., 2019), with no biases. `ngrams` and `mix` hand it the local
context that attention would take many steps to learn, and `match` and `pointer` let it repeat what a text has said.
Shapes: B rows, T new tokens, S tokens with those in the KV cache, and D = d_model.

The file imports only torch, so that a copy of it works alone. `kernels.py` has faster forms of a few of its functions.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

HASH_FACTORS = (  # one for each place in an n-gram. They are part of the stored format.
    0x9E3779B97F, 0xC2B2AE3D27, 0x165667B19F, 0x27D4EB2F17, 0x85EBCA77C3, 0x61C8864681, 0x3C6EF372FF, 0x7F4A7C159F,
)  # fmt: skip

Part = Callable[[int], Any]  # from a layer's number to a module
PositionBias = Callable[[Tensor, Tensor], Tensor]  # from the queries' and the keys' positions to [heads, T, S]


class Cache(Protocol):
    """What the model needs of a KV cache. See `kv_cache.py`."""

    is_trimmed: bool  # whether `extend` leaves out the slots that are still empty

    def begin(self, n_new: int, device: torch.device) -> tuple[Tensor, int]: ...
    def extend(self, new: Tensor) -> Tensor: ...
    def after_recent(self, new: Tensor, count: int) -> Tensor: ...


@dataclass
class Context:
    """What the layers share in one forward pass."""

    slots: Tensor  # [T]: where the new tokens stand among all S
    cos: Tensor  # of the RoPE angles: [T, d_head], or [B, 1, T, d_head] where the rows' positions differ
    sin: Tensor
    bias: Tensor | None  # [B or 1, heads or 1, T, S]: added to the attention logits. It includes every mask.
    is_causal: bool  # with no `bias`, whether attention must still mask the future
    mask: Tensor | None  # [B or 1, T, S]: who sees whom, if the caller or padding hides some tokens
    cache: Cache | None
    _visible: dict[tuple[int, int], Tensor] = field(default_factory=dict)

    def with_past(self, x: Tensor) -> Tensor:
        """`[B, heads, S, d]` for `[B, heads, T, d]`: these keys or values after those in the KV cache."""
        return x if self.cache is None else self.cache.extend(x)

    def with_neighbours(self, x: Tensor, before: int, after: int) -> Tensor:
        """`[B, before + T + after, D]` for `[B, T, D]`. The neighbours come from the cache, or are zeros."""
        return F.pad(x, (0, 0, before, after)) if self.cache is None else self.cache.after_recent(x, before)

    def visible_neighbours(self, before: int, after: int) -> Tensor | None:
        """`[B or 1, T, before + 1 + after]`: what a mask hides from attention, it hides among neighbours too."""
        if self.mask is None:
            return None
        if (before, after) not in self._visible:
            columns = self.slots[:, None] + torch.arange(before + 1 + after, device=self.slots.device)
            padded = F.pad(self.mask, (before, after))
            self._visible[before, after] = padded.gather(2, columns.expand(padded.size(0), -1, -1))
        return self._visible[before, after]


def layer_norm(x: Tensor) -> Tensor:
    """(x − mean) / std: LayerNorm (Ba et al., 2016) with no weights. Unlike RMSNorm, its CPU gradient is fused."""
    return torch.layer_norm(x, x.shape[-1:])


def rotate(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Rotary position embedding (RoPE; Su et al., 2021): turns channels i and i + d/2 by the angle position · θᵢ.

    The product of a query and a key then depends on their distance alone.
    """
    return torch.addcmul(x * cos, x.roll(x.size(-1) // 2, -1), sin)


def attention_weights(q: Tensor, k: Tensor, bias: Tensor | None) -> Tensor:
    """softmax(q kᵀ / √d + bias), `[B, heads, T, S]`."""
    scale, heads = q.shape[-1] ** -0.5, q.shape[:2]
    if bias is None:
        return ((q * scale) @ k.mT).softmax(-1)
    bias = bias.expand(*heads, -1, -1).flatten(0, 1)
    return torch.baddbmm(bias, q.flatten(0, 1), k.flatten(0, 1).mT, alpha=scale).softmax(-1).unflatten(0, heads)


def masked_bias(mask: Tensor, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    """The term for the attention logits: the bias, or 0, where the mask is true, and else the lowest number."""
    bias = torch.zeros((), device=mask.device) if bias is None else bias
    return torch.where(mask, bias.to(dtype), -torch.inf).clamp(min=torch.finfo(dtype).min)


def windows(x: Tensor, width: int, visible: Tensor | None) -> Tensor:
    """`[B, T, width, D]`: each run of `width` positions in `[B, T + width − 1, D]`, with the hidden ones as zeros."""
    runs = x.unfold(1, width, 1).mT
    # Without the copy, the product's layout would depend on whether T or the width is larger, and could not be traced.
    return runs if visible is None else runs.contiguous() * visible[..., None]


def convolve(x: Tensor, weight: Tensor, visible: Tensor | None) -> Tensor:
    """y[t] = Σᵢ weight[i] · x[t + i], for each channel by itself."""
    return (windows(x, len(weight), visible) * weight).sum(2)


def linear(d_in: int, d_out: int, zero: bool = False) -> nn.Linear:
    """With `zero`, a block starts as the identity, and the model as the uniform distribution."""
    layer = nn.Linear(d_in, d_out, bias=False)
    nn.init.normal_(layer.weight, std=0 if zero else d_in**-0.5)
    return layer


def sum_rows(table: Tensor, rows: Tensor) -> Tensor:
    """`[..., D]`: the sum of the table's rows `[..., N]`."""
    return F.embedding(rows, table).sum(-2)


class NGrams(nn.Module):
    """Σₙ table[hash(the last n tokens)], for n from 2 to `order`.

    Hashed n-gram embeddings, as in the Byte Latent Transformer (Pagnoni et al., 2024). With `lookahead`, the sum is
    over all the n-grams that hold this token, and not only those that end with it.
    """

    factors: Tensor

    def __init__(self, n_rows: int, d_model: int, order: int, lookahead: bool = False) -> None:
        super().__init__()
        self.weight, self.sum_rows = nn.Parameter(torch.zeros(n_rows, d_model)), sum_rows
        self.before, self.after = order - 1, order - 1 if lookahead else 0
        grams = [range(-ahead, n - ahead) for n in range(2, order + 1) for ahead in range(n if lookahead else 1)]
        lags = range(self.before, -self.after - 1, -1)  # how far each place in the window lies behind this token
        factors = [[HASH_FACTORS[lag] * (lag in gram) for gram in grams] for lag in lags]
        self.register_buffer("factors", torch.tensor(factors), persistent=False)

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        ids = context.with_neighbours(tokens[..., None] + 1, self.before, self.after)  # 0 stands for no token
        visible = context.visible_neighbours(self.before, self.after)
        hashes = (windows(ids, len(self.factors), visible) * self.factors).sum(2) >> 16
        return self.sum_rows(self.weight, hashes % len(self.weight))


class MatchModel(nn.Module):
    """embedding[token j] · trust[score j], for the token j nearby that has the best score, or the last that has.

        score j = Σ WEIGHTS[i] · (+1 if its neighbour i is that of the token to predict, −1 if not, 0 if one is masked)

    "When the text last said this, what came next?" Compressors call that a match model (Mahoney, 2005). Attention can
    learn it too, as an induction head (Olsson et al., 2022), but a small model takes very long to.
    """

    REACH = 256  # tokens, on each side that the model reads
    WEIGHTS = (1, 2, 3, 4)  # the nearest neighbour's is last. Both constants are part of the stored format.

    def __init__(self, n_tokens: int, d_model: int, causal: bool) -> None:
        super().__init__()
        self.n_tokens, self.causal = n_tokens, causal
        self.weights = self.WEIGHTS if causal else (*self.WEIGHTS, 0, *self.WEIGHTS[::-1])
        trust = torch.linspace(0, 1.5, sum(self.weights) + 1)[:, None].repeat(1, d_model)
        self.embedding = nn.Embedding.from_pretrained(torch.zeros(n_tokens, d_model), freeze=False)
        self.trust = nn.Embedding.from_pretrained(trust, freeze=False)

    def forward(self, tokens: Tensor, context: Context) -> Tensor:
        side, n_places = len(self.WEIGHTS), 1 + self.REACH * (1 if self.causal else 2)
        near = self._near(tokens, context, self.REACH + side, 0 if self.causal else self.REACH + side)
        wanted = near.narrow(2, self.REACH + self.causal, len(self.weights))  # the neighbours of the token to predict
        known, is_given, wanted = near.clamp(max=1), wanted.clamp(max=1), wanted.masked_fill(wanted == 0, -1)
        # A rank is score · n_places + place, so that the largest gives both.
        ranks = torch.arange(n_places, dtype=near.dtype, device=near.device).repeat(*tokens.shape, 1)
        for i, weight in enumerate(self.weights):
            if weight:
                ranks.add_((near.narrow(2, i, n_places) - wanted.narrow(2, i, 1)).eq_(0), alpha=2 * weight * n_places)
                ranks.addcmul_(known.narrow(2, i, n_places), is_given.narrow(2, i, 1), value=-weight * n_places)
        best = ranks.mul_(known.narrow(2, side, n_places)).amax(2, keepdim=True).clamp(min=0).long()
        found = (near.gather(2, best % n_places + side).long() - 1).clamp(min=0)
        return (self.embedding(found) * self.trust(best // n_places))[:, :, 0]

    def _near(self, tokens: Tensor, context: Context, before: int, after: int) -> Tensor:
        """`[B, T, before + 1 + after]`: the ids around each position, from 1. A mask, or no token, is 0."""
        ids = context.with_neighbours(((tokens + 1) * (tokens < self.n_tokens))[..., None], before, after)[..., 0]
        is_narrow = ids.is_cpu and self.n_tokens < 2**15 and not torch.compiler.is_exporting()  # and so twice as fast
        near = (ids.short() if is_narrow else ids.float()).unfold(1, before + 1 + after, 1).contiguous()
        visible = context.visible_neighbours(before, after)
        return near if visible is None else near * visible


class Mix(nn.Module):
    """y[t] = w₀ · x[t − 2] + w₁ · x[t − 1] + w₂ · x[t] for a `reach` of 2, and on to t + 2 if it reads both ways.

    A short depthwise convolution, as in Primer (So et al., 2021). It starts as the identity. A wider one starts at
    random, so that its channels share out the places.
    """

    def __init__(self, d_model: int, causal: bool, reach: int = 2) -> None:
        super().__init__()
        self.before, self.after = reach, 0 if causal else reach
        self.weight = nn.Parameter(torch.zeros(self.before + 1 + self.after, d_model))
        if reach <= 2:
            nn.init.ones_(self.weight[self.before])
        else:
            nn.init.normal_(self.weight, std=len(self.weight) ** -0.5)
        self.convolve = convolve

    def forward(self, x: Tensor, context: Context) -> Tensor:
        x = context.with_neighbours(x, self.before, self.after)
        return self.convolve(x, self.weight, context.visible_neighbours(self.before, self.after))


class Skips(nn.Module):
    """x + w · x₀ before each block, with a weight for each channel, so that the layers cannot drown out the tokens."""

    def __init__(self, n_layers: int, d_model: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(n_layers, d_model))

    def forward(self, x: Tensor, first: Tensor, layer: int) -> Tensor:
        return torch.addcmul(x, first, self.weight[layer].to(x.dtype))


class Attention(nn.Module):
    """softmax(q kᵀ / √d) v in each head (Vaswani et al., 2017).

    Queries and keys are normalised (QK-norm; Henry et al., 2020), which bounds the logits, and then turned by RoPE.
    """

    def __init__(self, d_model: int, n_heads: int, rotary: bool = True) -> None:
        super().__init__()
        self.n_heads, self.rotary = n_heads, rotary
        self.qkv = linear(d_model, 3 * d_model)
        self.out = linear(d_model, d_model, zero=True)
        self.attend = F.scaled_dot_product_attention

    def project(self, x: Tensor, context: Context) -> tuple[Tensor, Tensor, Tensor]:
        """Queries, keys and values, each `[B, heads, T, d_head]`."""
        n_rows, n_new, _ = x.shape
        qk, v = self.qkv(x).view(n_rows, n_new, 3, self.n_heads, -1).permute(2, 0, 3, 1, 4).split_with_sizes([2, 1])
        q, k = (rotate(layer_norm(qk), context.cos, context.sin) if self.rotary else layer_norm(qk)).unbind()
        return q, k, v.squeeze(0)

    def forward(self, x: Tensor, context: Context) -> Tensor:
        q, k, v = self.project(x, context)
        y = self.attend(q, context.with_past(k), context.with_past(v), context.bias, is_causal=context.is_causal)
        return self.out(y.transpose(1, 2).flatten(2))


class FeedForward(nn.Module):
    """down(GELU(up(x))), at each position by itself."""

    def __init__(self, d_model: int, d_ff: int) -> None:
        super().__init__()
        self.up = linear(d_model, d_ff)
        self.down = linear(d_ff, d_model, zero=True)
        self.gelu = F.gelu

    def forward(self, x: Tensor) -> Tensor:
        return self.down(self.gelu(self.up(x)))


class Block(nn.Module):
    """A local layer has no attention."""

    def __init__(
        self, attention: nn.Module | None, mix: Mix, feed_forward: nn.Module, norm: Callable[[], Any], dropout: float
    ) -> None:
        super().__init__()
        self.attention_norm, self.attention = None if attention is None else norm(), attention
        self.feed_forward_norm, self.mix, self.feed_forward = norm(), mix, feed_forward
        self.dropout, self.drop = dropout, F.dropout

    def forward(self, x: Tensor, context: Context) -> Tensor:
        rate = self.dropout * self.training
        if self.attention_norm is not None:
            x = x + self.drop(self.attention(self.attention_norm(x), context), rate)  # type: ignore[misc]
        return x + self.drop(self.feed_forward(self.mix(self.feed_forward_norm(x), context)), rate)


class Pointer(nn.Module):
    """p(token) = a₀ · softmax(logits)[token] + Σⱼ aⱼ · [token j is this one], where a = softmax(sentinel, scores).

        the score of token j, at position t = q[t] · k[j] / √d + LIKENESS · x[t] · x[j − 1] / D

    The pointer sentinel mixture (Merity et al., 2016). A word that a text has used is far likelier than it is in
    general, and a small head cannot say so of each rare word. One attention head can point at it. The second term
    is a neural cache (Grave et al., 2017): a token is likely if it followed a state like this one.

    Queries and keys are normalised, as in attention. Unbounded scores can leave the head no share and no gradient.
    """

    WIDTH = 256  # the most tokens that one position points at: the likeliest, if it sees more
    LIKENESS = 4.5  # times the cosine of two normalised states
    HEAD_START = 5.0  # of the sentinel, so that a new model mostly leaves the choice to its head

    def __init__(self, d_model: int, d_head: int) -> None:
        super().__init__()
        self.query, self.key = linear(d_model, d_head), linear(d_model, d_head)
        self.sentinel = nn.Parameter(torch.zeros(d_model))

    def forward(self, x: Tensor, tokens: Tensor, context: Context) -> Tensor:
        """`[B, T, D + 1 + 2 · WIDTH]`: x, the shares a and their tokens, so that a state needs nothing else."""
        q, k = (rotate(layer_norm(layer(x))[:, None], context.cos, context.sin) for layer in (self.query, self.key))
        before, visible = context.with_neighbours(x, 1, 0)[:, :-1], context.visible_neighbours(1, 0)
        before = before if visible is None else before * visible[..., :1]  # `windows` has a slower gradient
        q = torch.cat([q * q.size(-1) ** -0.5, x[:, None] * (self.LIKENESS / x.size(-1))], -1)
        scores = (q @ context.with_past(torch.cat([k, before[:, None]], -1)).mT)[:, 0].float()
        if context.bias is not None:
            scores = scores + context.bias.amax(1)
        elif context.is_causal:
            scores = scores + scores.new_full(scores.shape[1:], -torch.inf).triu_(1)
        ids = context.with_past(tokens[:, None, :, None])[:, :, :, 0].float().expand_as(scores)
        n_all = scores.size(-1)
        if torch.compiler.is_exporting() or n_all > self.WIDTH:  # a traced step must serve every length
            scores, places = scores.topk(torch.sym_min(n_all, self.WIDTH), sorted=False)
            ids = ids.gather(2, places)
        shares = torch.cat([(x @ self.sentinel)[..., None].float() + self.HEAD_START, scores], -1).softmax(-1)
        empty = ids.new_zeros(*tokens.shape, torch.sym_max(self.WIDTH - n_all, 0))
        return torch.cat([x.float(), shares, empty, ids, empty], -1)

    def parts(self, states: Tensor) -> tuple[Tensor, ...]:
        """x, the head's share a₀, the other shares, and their tokens."""
        return states.split_with_sizes([len(self.sentinel), 1, self.WIDTH, self.WIDTH], -1)

    def log_probs(self, states: Tensor, head: nn.Module) -> Tensor:
        x, head_share, shares, ids = self.parts(states)
        probs = head(x.to(self.sentinel.dtype).contiguous()).softmax(-1, dtype=torch.float32) * head_share
        return probs.scatter_add_(-1, ids.long(), shares).add_(torch.finfo(probs.dtype).tiny).log()


class Transformer(nn.Module):
    """With `causal=False` it reads both ways, as masked diffusion needs, and takes the id `n_tokens` as a mask."""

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
        *,
        ngram_order: int = 4,
        ngram_lookahead: bool = False,
        mix_reach: int = 2,
        embedding_skip: bool = False,
        match_model: bool = False,
        pointer: bool = False,
        attention: Part | None = None,
        feed_forward: Part | None = None,
        norm: Part = lambda layer: layer_norm,
        position_bias: PositionBias | None = None,
    ) -> None:
        super().__init__()
        self.causal, self.checkpointing, self.dropout, self.drop = causal, checkpointing, dropout, F.dropout
        attention = attention or (lambda layer: Attention(d_model, n_heads))
        feed_forward = feed_forward or (lambda layer: FeedForward(d_model, d_ff or 4 * d_model))
        self.n_heads, self.position_bias = n_heads, position_bias
        self.embedding = nn.Embedding(n_tokens + (not causal), d_model)
        self.ngrams = NGrams(ngram_rows, d_model, ngram_order, ngram_lookahead and not causal) if ngram_rows else None
        self.match = MatchModel(n_tokens, d_model, causal) if match_model else None
        self.skips = Skips(n_layers, d_model) if embedding_skip else None
        self.first_norm, self.blocks = norm(0), nn.ModuleList()
        for i in range(n_layers):
            attends = i >= min(n_local_layers, n_layers - 1)
            parts = attention(i) if attends else None, Mix(d_model, causal, mix_reach), feed_forward(i)
            self.blocks.append(Block(*parts, partial(norm, i), dropout))
        self.last_norm = norm(n_layers - 1)
        self.head = linear(d_model, n_tokens, zero=True)
        self.pointer = Pointer(d_model, d_model // n_heads) if pointer else None
        half = d_model // n_heads // 2
        frequencies = 10_000 ** (-torch.arange(half) / half)  # RoPE's θ. The minus below is that of a rotation's sine.
        self.register_buffer("frequencies", torch.cat([-frequencies, frequencies]), persistent=False)

    def forward(
        self,
        data: Tensor,
        padded: bool = False,
        only: Tensor | None = None,
        output: Callable[[Tensor], Any] | None = None,
    ) -> tuple[Tensor, None]:
        """Logits `[T, B, n_tokens]` for ids `[T, B]`, or `[N, n_tokens]` for the positions where `only` is true.

        With `padded`, which is for a model that reads both ways, no token sees a negative id. `output` stands in for
        `logits`, as a sampled softmax does.
        """
        tokens, mask = data.T, None
        if padded:
            tokens, mask = tokens.clamp(min=0), (tokens >= 0)[:, None].repeat(1, len(data), 1)
        states = self.read(tokens, mask=mask).transpose(0, 1)
        return (output or self.logits)(states if only is None else states[only]), None

    def logits(self, states: Tensor) -> Tensor:
        return self.head(states.contiguous()) if self.pointer is None else self.pointer.log_probs(states, self.head)

    def read(
        self,
        tokens: Tensor,
        cache: Cache | None = None,
        mask: Tensor | None = None,
        positions: Tensor | None = None,
        bias: Tensor | None = None,
    ) -> Tensor:
        """The final states `[B, T, D]` for ids `[B, T]` that follow those in the KV cache. A pointer widens them.

        `mask` replaces the causal mask, and `bias` is added to the attention logits: each is `[B or 1, T, S]`.
        `positions`, `[B or 1, S]`, are those of all the tokens, if they are not 0, 1, 2 and so on.
        """
        x = self.embedding(tokens)
        dtype = torch.bfloat16 if torch.is_autocast_enabled(x.device.type) else x.dtype
        context = self._context(tokens, dtype, cache, mask, positions, bias)
        if self.ngrams is not None:
            x = x + self.ngrams(tokens, context)
        if self.match is not None:
            x = x + self.match(tokens, context)
        x = first = self.drop(self.first_norm(x.to(dtype)), self.dropout * self.training)
        for layer, block in enumerate(self.blocks):
            x = x if self.skips is None else self.skips(x, first, layer)
            recompute = self.checkpointing and self.training
            x = checkpoint(block, x, context, use_reentrant=False) if recompute else block(x, context)
        x = self.last_norm(x)
        return x if self.pointer is None else self.pointer(x, tokens, context)

    def _context(
        self,
        tokens: Tensor,
        dtype: torch.dtype,
        cache: Cache | None,
        mask: Tensor | None,
        positions: Tensor | None,
        bias: Tensor | None,
    ) -> Context:
        n_new, device = tokens.shape[1], tokens.device
        slots, n_all = (torch.arange(n_new, device=device), n_new) if cache is None else cache.begin(n_new, device)
        angles = (
            torch.outer(slots, self.frequencies)
            if positions is None
            else positions[:, None, slots, None] * self.frequencies
        )
        cos, sin = (x if x.dtype == dtype else x.to(dtype) for x in (angles.cos(), angles.sin()))
        bias = None if bias is None else bias[:, None]
        if self.position_bias is not None:
            rows = torch.arange(n_all, device=device)[None] if positions is None else positions
            terms = torch.stack(
                [self.position_bias(row[slots], row).expand(self.n_heads, n_new, n_all) for row in rows]
            )
            bias = terms if bias is None else bias + terms
        # Attention's kernels mask the future themselves when nothing is cached, and one new token has no future.
        is_simple = cache is None or (cache.is_trimmed and n_new in (1, n_all))
        if is_simple and mask is None and bias is None:
            return Context(slots, cos, sin, None, self.causal and n_new > 1, None, cache)
        last_seen = slots if self.causal else torch.full_like(slots, n_all)
        sees = torch.arange(n_all, device=device) <= last_seen[None, :, None] if mask is None else mask
        return Context(slots, cos, sin, masked_bias(sees[:, None], bias, dtype), False, mask, cache)
