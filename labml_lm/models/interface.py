"""The next-token interface. Decoding, scoring and retrieval are written against it, and so work with every model."""

import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Protocol, Self

import torch
from torch import Tensor, nn

from ..errors import UserError
from .kv_cache import KVCache
from .transformer import masked_bias

_LOGITS_AT_ONCE = 1 << 22
_TRAITS = ("n_tokens", "window", "max_window", "scoring_window", "end_ids", "device", "decoder_start_id", "mask_id")


class Cache(Protocol):
    """What a model remembers of the tokens that it has read: a KV cache, or an LSTM's state. It grows in place."""

    def select(self, rows: Tensor) -> Self:
        """A new cache that holds these rows of the batch, in this order."""


@dataclass(frozen=True)
class View:
    """Masks and positions: how `T` new tokens see all `S`, the cached ones included. By default, causally."""

    real: Tensor | None = None  # [B, S]: False for padding
    mask: Tensor | None = None  # [B or 1, T, S]: True where the row's token sees the column's
    positions: Tensor | None = None  # [B or 1, S]
    bias: Tensor | None = None  # [B or 1, T, S]: added to the attention logits

    def is_plain(self) -> bool:
        return self.real is None and self.mask is None and self.positions is None and self.bias is None

    def allowed(self, n_new: int, n_all: int, device: torch.device, causal: bool = True) -> Tensor:
        """`[B or 1, T, S]`: who sees whom. A token always sees itself, so that no softmax is over nothing."""
        rows, columns = torch.arange(n_all - n_new, n_all, device=device)[:, None], torch.arange(n_all, device=device)
        allowed = (columns <= (rows if causal else n_all)).expand(1, n_new, -1) if self.mask is None else self.mask
        if self.real is not None:
            allowed = allowed & self.real[:, None]
        return (allowed | (rows == columns)).contiguous()  # or fused attention would decline the mask

    def additive(self, allowed: Tensor, dtype: torch.dtype) -> Tensor:
        """`[B or 1, 1, T, S]`: the mask and the bias, as one term to add to the attention logits."""
        return masked_bias(allowed, self.bias, dtype)[:, None]


PLAIN = View()


def seen_slots(slots: Tensor, real: Tensor) -> Tensor:
    """`View.allowed`, for new tokens at `slots` of a cache that has room to spare."""
    rows, columns = slots[:, None], torch.arange(real.size(1), device=slots.device)
    return (columns < rows) & real[:, None] | (columns == rows)


def on_input(layer: nn.Module, action: Callable[[Tensor], None]) -> AbstractContextManager[Any]:
    """While this is open, call `action` with each input that this thread gives the layer."""
    thread = threading.get_ident()
    return layer.register_forward_pre_hook(
        lambda _, given: action(given[0]) if threading.get_ident() == thread else None
    )


class Predictor(ABC):
    """Tokens and a cache in; log-probabilities and a cache out.

    It works in two stages, `read` and `logits`, so that the costly second runs only where it is needed.
    """

    n_tokens: int
    window: int  # how many tokens it was trained to see
    max_window: int | None = None  # how many it can see at all
    scoring_window: int | None = None  # how many to score with by default, if fewer
    end_ids: Sequence[int] = ()  # the tokens with which it ends a text, besides its tokenizer's
    device: torch.device
    allows_inference_mode = False  # it is faster, but spoils any tensor that a module keeps for training
    takes_masks = False  # whether `read` follows a `View`, and so can be given padding
    traces = False  # whether it has a `fixed_step`
    has_own_code = False  # whether a model of ours has a part of the user's
    decoder_start_id: int | None = None  # set for an encoder-decoder model
    mask_id: int | None = None  # set for a diffusion model, which predicts the token at a position and not the next

    @property
    def has_encoder(self) -> bool:
        return self.decoder_start_id is not None

    def _resemble(self, other: Predictor) -> None:
        """Take on the traits of a model that this one wraps."""
        vars(self).update({name: getattr(other, name) for name in _TRAITS})

    @abstractmethod
    def new_cache(self, sources: list[list[int]] | None = None) -> Cache:
        """An empty cache. A model with an encoder takes the sources here."""

    @abstractmethod
    def read(self, tokens: Tensor, cache: Any = None, view: View = PLAIN) -> Tensor:
        """States `[B, T, D]` for tokens `[B, T]` that follow those in the KV cache."""

    def logits(self, states: Tensor) -> Tensor:
        """`[N, V]` for states `[N, D]`. A padded output layer makes `V` larger than `n_tokens`."""
        return states

    def log_probs(self, states: Tensor) -> Tensor:
        """`[N, n_tokens]` in float32."""
        return self.logits(states).log_softmax(-1, dtype=torch.float32)[:, : self.n_tokens]

    def inference(self) -> AbstractContextManager[Any]:
        """The context in which to run the model."""
        return torch.inference_mode() if self.allows_inference_mode else torch.no_grad()

    def __call__(self, tokens: Tensor, cache: Cache | None = None, view: View = PLAIN) -> tuple[Tensor, Cache]:
        cache = cache or self.new_cache()
        with self.inference():
            states = self.read(tokens.to(self.device), cache, view)
            return self.log_probs(states.flatten(0, 1)).unflatten(0, tokens.shape), cache

    def chunks(self, n_states: int) -> list[slice]:
        """Parts of so many states, each with few enough logits to hold at once."""
        size = max(_LOGITS_AT_ONCE // self.n_tokens, 32)  # with fewer, reading the weights takes all the time
        return [slice(start, start + size) for start in range(0, n_states, size)]

    def log_probs_in_chunks(self, states: Tensor, banned: Tensor | None = None) -> Iterator[tuple[slice, Tensor]]:
        """So that the whole `[N, n_tokens]` table is never held."""
        for part in self.chunks(len(states)):
            log_probs = self.log_probs(states[part])
            yield part, log_probs if banned is None else log_probs.masked_fill(banned, -torch.inf).log_softmax(-1)

    def score(self, states: Tensor, targets: Tensor, banned: Tensor | None = None) -> Tensor:
        """The log-probability of each target."""
        chunks = self.log_probs_in_chunks(states, banned)
        scores = [log_probs.gather(1, targets[part, None])[:, 0] for part, log_probs in chunks]
        return torch.cat([states.new_zeros(0, dtype=torch.float32), *scores])

    def read_with_keys(self, kind: str, tokens: Tensor, cache: Any = None, view: View = PLAIN) -> tuple[Tensor, Tensor]:
        """The states, and the vectors `[B, T, K]` by which retrieval finds similar contexts."""
        seen: list[Tensor] = []
        with on_input(self._key_layer(kind), seen.append):
            states = self.read(tokens, cache, view)
        return states, self._keys(seen[-1], tokens) if seen else states

    def _key_layer(self, kind: str) -> nn.Module:
        """The module whose input is the key. If `read` does not run it, the key is the state."""
        raise UserError("This kind of model has no keys for a datastore.")

    def _keys(self, inputs: Tensor, tokens: Tensor) -> Tensor:
        return inputs.reshape(*tokens.shape, -1)

    def attention(self, tokens: Tensor, sources: list[list[int]] | None = None) -> dict[int, Tensor]:
        """By layer, `[heads, T, S]`: where the tokens of one row look. With sources, `S` runs over the source."""
        raise UserError("This kind of model has no attention weights to give.")

    def alignment(self, tokens: Tensor, sources: list[list[int]] | None = None) -> Tensor:
        """`[T, S]`: the mean over the heads of the upper layers. The lower ones mostly look at their neighbours."""
        layers = list(self.attention(tokens, sources).values())
        return torch.cat(layers[len(layers) // 2 :]).mean(0)

    def module(self) -> nn.Module:
        """The torch module behind it."""
        raise NotImplementedError

    def choosing(self) -> AbstractContextManager[Any]:
        """The context in which to choose tokens between two steps."""
        return nullcontext()

    def reorder(self, cache: Any, rows: list[int]) -> Cache:
        """As the cache's `select`, for a caller that has no more use for it."""
        return cache.select(torch.tensor(rows, device=self.device))

    # What `tracing/` needs of a model.

    @property
    def plain(self) -> Predictor:
        """The same model without a traced step."""
        return self

    def fixed_step(self, tokens: Tensor, cache: KVCache, real: Tensor, source: Sequence[Tensor]) -> Tensor:
        """`read` on tensors alone. `real` covers every slot of the cache, and `source` is what `encoded` gave."""
        raise NotImplementedError

    def source_tokens(self, sources: list[list[int]] | None) -> tuple[Tensor, Tensor]:
        """What an encoder reads: ids `[B, L]`, and which of them are not padding."""
        raise NotImplementedError

    def encoded(self, tokens: Tensor, real: Tensor) -> list[Tensor]:
        """All that the decoder needs of those, each with the rows on its first axis and `L` on its third."""
        raise NotImplementedError

    def untraced(self) -> list[Any]:
        """What it holds that a step does not use, and that a cached graph must not go by."""
        return []

    def check_view(self, view: View) -> None:
        if not (self.takes_masks or view.is_plain()):
            raise UserError(
                "This model cannot take an attention mask, position ids or a bias. "
                "The built-in transformer and most of Hugging Face's decoder-only models can."
            )
