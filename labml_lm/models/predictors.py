"""The next-token interface for the built-in models, for a user's module, and for an ensemble."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError
from .attention_capture import AttentionCapture
from .interface import PLAIN, Cache, Predictor, View, seen_slots
from .kv_cache import GrowingKVCache, KVCache
from .lstm import LSTM, LSTMCache
from .transformer import Attention, Block, FeedForward, MatchModel, Mix, NGrams, Pointer, Skips, Transformer, layer_norm

_OUR_MODULES = (
    Transformer, Block, Attention, FeedForward, MatchModel, Mix, NGrams, Pointer, Skips,
    nn.Embedding, nn.Linear, nn.ModuleList,
)  # fmt: skip


def predictor_for(model: nn.Module, n_tokens: int, window: int, mask_id: int | None = None) -> Predictor:
    """The interface of any model that the trainer takes."""
    if hasattr(type(model), "predictor"):
        return model.predictor(n_tokens, window)  # type: ignore[operator]
    # A subclass may have changed `forward`, so only the classes themselves are known to have a cache.
    cached = {Transformer.forward: TransformerPredictor, LSTM.forward: LSTMPredictor}
    return cached.get(type(model).forward, ModulePredictor)(model, n_tokens, window, mask_id)


def transformers_in(model: Any) -> list[Transformer]:
    """The built-in transformer, if this is it, extends it or holds it."""
    return [each for each in model.modules() if isinstance(each, Transformer)] if isinstance(model, nn.Module) else []


def multiplied_weights(model: nn.Module) -> int:
    """How many weights each token is multiplied by. A table is only looked up, however large it is."""
    layers = (module for module in model.modules() if not isinstance(module, nn.Embedding | nn.EmbeddingBag | NGrams))
    return sum(p.numel() for layer in layers for p in layer.parameters(recurse=False))


def has_own_code(model: nn.Module) -> bool:
    """Whether a model of ours has been extended, or given a part, by the user."""
    if not isinstance(model, Transformer):
        return type(model) is not LSTM
    norms = [model.first_norm, model.last_norm, *(block.feed_forward_norm for block in model.blocks)]
    has_own_module = any(type(module) not in _OUR_MODULES for module in model.modules())
    return has_own_module or model.position_bias is not None or any(norm is not layer_norm for norm in norms)


def logits_of(output: Any) -> Tensor:
    """A model returns its logits, alone or first in a tuple."""
    return output if isinstance(output, Tensor) else output[0]


@dataclass
class History:
    tokens: Tensor | None = None

    def extend(self, tokens: Tensor) -> Tensor:
        self.tokens = tokens if self.tokens is None else torch.cat([self.tokens, tokens], 1)
        return self.tokens

    def select(self, rows: Tensor) -> History:
        return History(None if self.tokens is None else self.tokens[rows])


class ModulePredictor(Predictor):
    """A module in labml's convention. It has no cache, so it reads all its tokens again at every step."""

    def __init__(self, model: Any, n_tokens: int, window: int, mask_id: int | None = None) -> None:
        self.model, self.n_tokens, self.window, self.mask_id = model, n_tokens, window, mask_id
        self.device = next(model.parameters()).device

    def module(self) -> nn.Module:
        return self.model

    def new_cache(self, sources: list[list[int]] | None = None) -> Cache:
        return History()

    def read(self, tokens: Tensor, cache: Any = None, view: View = PLAIN) -> Tensor:
        self.check_view(view)
        data = (cache or History()).extend(tokens).T.contiguous()
        return logits_of(self.model(data))[-tokens.shape[1] :].transpose(0, 1)

    def _key_layer(self, kind: str) -> nn.Module:
        heads = [m for m in self.model.modules() if isinstance(m, nn.Linear) and m.out_features >= self.n_tokens]
        if not heads:
            raise UserError("A datastore's keys are the input of the model's output nn.Linear, and this has none.")
        return min(reversed(heads), key=lambda head: head.out_features)

    def _keys(self, inputs: Tensor, tokens: Tensor) -> Tensor:
        return inputs.reshape(-1, len(tokens), inputs.shape[-1])[-tokens.shape[1] :].transpose(0, 1)

    def attention(self, tokens: Tensor, sources: list[list[int]] | None = None) -> dict[int, Tensor]:
        capture, found = AttentionCapture(tokens.shape[1]), dict[int, Tensor]()

        def keep(number: int, *_: Any) -> None:
            if capture.weights:
                found[number] = torch.cat(capture.weights)
            capture.weights.clear()

        with ExitStack() as stack:
            for number, block in enumerate(block for each in transformers_in(self.model) for block in each.blocks):
                stack.enter_context(block.register_forward_hook(partial(keep, number)))
            with capture:
                self.read(tokens)
        return found or super().attention(tokens)


class _BuiltIn(ModulePredictor):
    """Our models have a `read` that takes a cache, and a `head`."""

    def __init__(self, model: Any, n_tokens: int, window: int, mask_id: int | None = None) -> None:
        super().__init__(model, n_tokens, window, mask_id)
        self.has_own_code = has_own_code(model)
        self.allows_inference_mode = not self.has_own_code

    def logits(self, states: Tensor) -> Tensor:
        return self.model.head(states)

    def _key_layer(self, kind: str) -> nn.Module:
        return self.model.head

    def _keys(self, inputs: Tensor, tokens: Tensor) -> Tensor:
        return inputs


class LSTMPredictor(_BuiltIn):
    def new_cache(self, sources: list[list[int]] | None = None) -> Cache:
        return LSTMCache()

    def read(self, tokens: Tensor, cache: Any = None, view: View = PLAIN) -> Tensor:
        self.check_view(view)
        return self.model.read(tokens, cache)


class TransformerPredictor(_BuiltIn):
    takes_masks = True

    def __init__(self, model: Any, n_tokens: int, window: int, mask_id: int | None = None) -> None:
        super().__init__(model, n_tokens, window, mask_id)
        self.traces = model.causal

    def new_cache(self, sources: list[list[int]] | None = None) -> Cache:
        return GrowingKVCache()

    def read(self, tokens: Tensor, cache: Any = None, view: View = PLAIN) -> Tensor:
        n_new, mask, positions = tokens.shape[1], None, view.positions
        if view.real is not None or view.mask is not None:
            mask = view.allowed(n_new, n_new + (cache.length if cache else 0), self.device, self.model.causal)
        # RoPE sees distances alone, but a user's part may need positions that leave out the padding.
        if view.real is not None and positions is None and self.has_own_code:
            positions = (view.real.cumsum(1) - 1).clamp(min=0)
        return self.model.read(tokens, cache, mask, positions, view.bias)

    def fixed_step(self, tokens: Tensor, cache: KVCache, real: Tensor, source: Sequence[Tensor]) -> Tensor:
        return self.model.read(tokens, cache, seen_slots(cache.slots, real))

    def logits(self, states: Tensor) -> Tensor:
        return self.model.logits(states)

    def _key_layer(self, kind: str) -> nn.Module:
        return self.model.blocks[-1].feed_forward if kind == "feed_forward" else self.model.pointer or self.model.head


@dataclass
class Caches:
    members: list[Cache]

    def select(self, rows: Tensor) -> Caches:
        return Caches([cache.select(rows) for cache in self.members])


class Ensemble(Predictor):
    """The mean of its members' probabilities."""

    def __init__(self, members: list[Predictor]) -> None:
        first = members[0]
        if len({(member.decoder_start_id, member.mask_id) for member in members}) > 1:
            raise UserError("An ensemble's models must be of one kind: causal, encoder-decoder or diffusion.")
        self._resemble(first)
        self.members = members
        self.window = min(member.window for member in members)
        self.max_window = min((member.max_window for member in members if member.max_window), default=None)
        self.scoring_window = min(member.scoring_window or member.window for member in members)
        self.takes_masks = all(member.takes_masks for member in members)

    def choosing(self) -> AbstractContextManager[Any]:
        return self.members[0].choosing()

    def reorder(self, cache: Any, rows: list[int]) -> Cache:
        return Caches([member.reorder(each, rows) for member, each in zip(self.members, cache.members, strict=True)])

    def new_cache(self, sources: list[list[int]] | None = None) -> Cache:
        return Caches([member.new_cache(sources) for member in self.members])

    def read(self, tokens: Tensor, cache: Any = None, view: View = PLAIN) -> Tensor:
        return self._beside(self.members[0].read(tokens, cache and cache.members[0], view), tokens, cache, view)

    def read_with_keys(self, kind: str, tokens: Tensor, cache: Any = None, view: View = PLAIN) -> tuple[Tensor, Tensor]:
        """The keys are the first member's."""
        first, keys = self.members[0].read_with_keys(kind, tokens, cache and cache.members[0], view)
        return self._beside(first, tokens, cache, view), keys

    def _beside(self, first: Tensor, tokens: Tensor, cache: Any, view: View) -> Tensor:
        """The first member's states, and then those of the others."""
        others = (member.read(tokens, cache and cache.members[i], view) for i, member in enumerate(self.members) if i)
        states = [first, *others]
        self._widths, self._dtypes = [state.shape[-1] for state in states], [state.dtype for state in states]
        return torch.cat(states, -1)

    def logits(self, states: Tensor) -> Tensor:
        parts = zip(self.members, states.split(self._widths, -1), self._dtypes, strict=True)
        log_probs = torch.stack([member.log_probs(part.to(dtype)) for member, part, dtype in parts])
        return log_probs.logsumexp(0) - math.log(len(self.members))

    def alignment(self, tokens: Tensor, sources: list[list[int]] | None = None) -> Tensor:
        return torch.stack([member.alignment(tokens, sources) for member in self.members]).mean(0)

    def module(self) -> nn.Module:
        return nn.ModuleList(member.module() for member in self.members)
