"""Hugging Face's causal, masked and encoder-decoder models behind the next-token interface."""

import copy
import inspect
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..errors import UserError, import_extra
from .head import Head
from .interface import PLAIN, Cache, Predictor, View, seen_slots
from .kv_cache import GrowingKVCache, KVCache
from .predictors import History

transformers = import_extra("transformers", "hf")
_FEED_FORWARD = re.compile(r"(^|\.)(mlp|ffn|fc1|feed_forward|DenseReluDense|intermediate)$")


class _GrowingLayer(transformers.cache_utils.DynamicLayer):  # type: ignore[name-defined]
    """transformers' cache copies all that it holds to add a token. This one writes in place."""

    def __init__(self, stored: GrowingKVCache | None = None) -> None:
        super().__init__()
        self.stored = stored or GrowingKVCache()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.stored.begin(keys.size(2), keys.device)
        self.keys, self.values = self.stored.extend(keys), self.stored.extend(values)
        self.is_initialized = True
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.stored.length


class _FixedLayer(transformers.cache_utils.DynamicLayer):  # type: ignore[name-defined]
    """All layers share one `KVCache`, for a step that can be traced."""

    def __init__(self, stored: KVCache) -> None:
        super().__init__()
        self.stored = stored

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return self.stored.extend(keys), self.stored.extend(values)

    def get_seq_length(self) -> Tensor:
        return self.stored.slots[0]


def _select(cache: Any, rows: Tensor) -> Any:
    chosen = copy.copy(cache)
    chosen.layers = []
    for layer in cache.layers:
        if isinstance(layer, _GrowingLayer):
            chosen.layers.append(_GrowingLayer(layer.stored.select(rows)))
        else:
            chosen.layers.append(copy.deepcopy(layer) if hasattr(layer, "conv_states") else copy.copy(layer))
            chosen.layers[-1].reorder_cache(rows)
    return chosen


@dataclass
class _Past:
    layers: Any
    length: int = 0

    def select(self, rows: Tensor) -> _Past:
        return _Past(_select(self.layers, rows), self.length)


class _Adapter(Predictor):
    allows_inference_mode = True
    head: Head

    def __init__(self, model: Any, n_tokens: int, window: int) -> None:
        self.model, self.inner = model, model.inner
        self.n_tokens = min(n_tokens, self.inner.config.get_text_config().vocab_size)  # a tokenizer may have spare ids
        ends = self._generation_setting("eos_token_id")
        self.end_ids = [end for end in (ends if isinstance(ends, list) else [ends]) if end in range(self.n_tokens)]
        self.device, self.dtype = self.inner.device, self.inner.dtype
        self.max_window, self.window = model.max_window, window
        # transformers 5 is renaming this argument.
        self.cache_argument = (
            "cache" if "cache" in inspect.signature(self.inner.forward).parameters else "past_key_values"
        )

    def _generation_setting(self, name: str) -> Any:
        return getattr(getattr(self.inner, "generation_config", None), name, None)

    def module(self) -> nn.Module:
        return self.inner

    def _probe(self) -> Tensor:
        return torch.arange(4, device=self.device)[None] % self.n_tokens

    def logits(self, states: Tensor) -> Tensor:
        return self.head.logits(states)

    def _key_layer(self, kind: str) -> nn.Module:
        if kind == "hidden":
            return self.inner.get_output_embeddings()
        layers = [module for name, module in self.inner.named_modules() if _FEED_FORWARD.search(name)]
        if not layers:
            raise UserError("This model's last feed-forward layer cannot be found. Use key=hidden.")
        return layers[-1]

    def _past(self) -> _Past:
        cache, plain = transformers.DynamicCache(config=self.inner.config), transformers.cache_utils.DynamicLayer
        cache.layers = [_GrowingLayer() if type(layer) is plain else layer for layer in cache.layers]
        return _Past(cache)

    def _has_plain_cache(self) -> bool:
        """A sliding window or a recurrent layer has a cache of its own kind."""
        return all(isinstance(layer, _GrowingLayer) for layer in self._past().layers.layers)

    def _fixed_inputs(self, stored: KVCache, real: Tensor) -> tuple[Any, Tensor]:
        """transformers' cache, and the mask."""
        cache = transformers.DynamicCache(config=self.inner.config)
        cache.layers = [_FixedLayer(stored) for _ in cache.layers]
        return cache, PLAIN.additive(seen_slots(stored.slots, real), self.dtype)

    def untraced(self) -> list[Any]:
        settings = getattr(self.inner, "generation_config", None)  # which has a hash that differs in each process
        return [self.model.tokenizer, self.model.stages, self.head.probed, settings]

    def _attentions(self, field: str, **inputs: Any) -> dict[int, Tensor]:
        usual = self.inner.config._attn_implementation
        stacks = [module for module in self.inner.modules() if hasattr(module, "set_attn_implementation")]
        try:
            for stack in stacks:
                stack.set_attn_implementation("eager")  # the fused kernels do not give their weights
            layers = getattr(self.inner(**inputs, output_attentions=True, use_cache=False), field)
        finally:
            for stack in stacks:
                stack.set_attn_implementation(usual)
        return {number: weights[0] for number, weights in enumerate(layers) if weights is not None}


class Causal(_Adapter):
    """Some families drop a cache, padding or a mask without a word, so each is tried on a few tokens first."""

    def __init__(self, model: Any, n_tokens: int, window: int) -> None:
        super().__init__(model, n_tokens, window)
        probe = self._probe()
        self.head = Head(self.inner, partial(self.inner, probe, use_cache=False))
        self.takes_masks = self.takes_any_mask = True
        with torch.no_grad():
            whole, past = self.head.probed.float(), self._past()
            tolerance = (1e-4 if self.dtype == torch.float32 else 0.05) * whole.norm()

            def agrees(read: Callable[[], Tensor]) -> bool:
                try:
                    return bool((read()[:, -4:] - whole).norm() <= tolerance)
                except Exception:  # each family fails in its own way
                    return False

            padded, is_real = torch.cat([probe[:, 2:], probe], 1), torch.arange(6, device=self.device)[None] >= 2
            self.has_cache = agrees(lambda: torch.cat([self.read(half, past) for half in probe.chunk(2, 1)], 1))
            self.takes_masks = self.has_cache and agrees(lambda: self.read(padded, None, View(real=is_real)))
            mask = PLAIN.allowed(4, 4, self.device)
            self.takes_any_mask = self.takes_masks and agrees(lambda: self.read(probe, None, View(mask=mask)))
        rope = str(getattr(self.inner.config.get_text_config(), "rope_parameters", None))
        is_rope_fixed = not re.search("dynamic|longrope", rope)  # these change with the length
        self.traces = self.takes_any_mask and self._has_plain_cache() and is_rope_fixed

    def fixed_step(self, tokens: Tensor, cache: KVCache, real: Tensor, source: Sequence[Tensor]) -> Tensor:
        past, mask = self._fixed_inputs(cache, real)
        positions = (real.long().cumsum(1) - 1).clamp(min=0).index_select(1, cache.slots)
        inputs = {"attention_mask": mask, "position_ids": positions, self.cache_argument: past}
        return self.head.states(tokens, **inputs, use_cache=True)

    def new_cache(self, sources: list[list[int]] | None = None) -> Cache:
        return self._past() if self.has_cache else History()

    def read(self, tokens: Tensor, cache: Any = None, view: View = PLAIN) -> Tensor:
        self.check_view(view)
        n_new = tokens.shape[1]
        if isinstance(cache, History):
            return self.head.states(cache.extend(tokens), use_cache=False)[:, -n_new:]
        n_all = n_new + (cache.length if cache else 0)
        inputs = {} if view.is_plain() else self._view_inputs(view, len(tokens), n_new, n_all)
        if cache:
            cache.length, inputs[self.cache_argument] = n_all, cache.layers
        return self.head.states(tokens, **inputs, use_cache=bool(cache))

    def _view_inputs(self, view: View, n_rows: int, n_new: int, n_all: int) -> dict[str, Any]:
        """Always both a mask and positions, since transformers would guess either from the other."""
        mask = torch.ones(n_rows, n_all, dtype=torch.bool, device=self.device) if view.real is None else view.real
        positions = (mask.cumsum(1) - 1).clamp(min=0) if view.positions is None else view.positions
        if view.mask is not None or view.bias is not None:
            if not self.takes_any_mask:
                raise UserError("This family of models cannot take an attention mask or a bias of your own.")
            if n_all > (limit := getattr(self.inner.config.get_text_config(), "sliding_window", None) or n_all):
                raise UserError(f"With your own mask or bias, all must fit in the sliding window of {limit} tokens.")
            mask = view.additive(view.allowed(n_new, n_all, self.device), self.dtype).expand(n_rows, -1, -1, -1)
        return {"attention_mask": mask, "position_ids": positions[:, -n_new:]}

    def attention(self, tokens: Tensor, sources: list[list[int]] | None = None) -> dict[int, Tensor]:
        return self._attentions("attentions", input_ids=tokens)


class Masked(_Adapter):
    takes_masks = True

    def __init__(self, model: Any, n_tokens: int, window: int) -> None:
        super().__init__(model, n_tokens, window)
        self.mask_id = model.mask_id
        self.head = Head(self.inner, partial(self.inner, self._probe()))

    def new_cache(self, sources: list[list[int]] | None = None) -> Cache:
        raise UserError("A masked model reads both ways, so it has no cache.")

    def read(self, tokens: Tensor, cache: Any = None, view: View = PLAIN) -> Tensor:
        tokens = tokens if view.real is None else tokens.masked_fill(~view.real, -1)
        return self.model.framed(tokens, self.head.states)

    def logits(self, states: Tensor) -> Tensor:
        return self.model.without_mask(self.head.logits(states))

    def attention(self, tokens: Tensor, sources: list[list[int]] | None = None) -> dict[int, Tensor]:
        """Without the share that goes to the tokens around the text, such as BERT's [CLS] and [SEP]."""
        before, after = self.model.frame
        ids, text = tokens.new_tensor([before + tokens[0].tolist() + after]), slice(len(before), -len(after) or None)
        return {number: x[:, text, text] for number, x in self._attentions("attentions", input_ids=ids).items()}


@dataclass
class _Translation:
    """The decoder's past, with what depends on the source alone: the encoder's states and their keys and values."""

    past: _Past
    origins: Tensor  # which source each row belongs to
    encoded: Tensor
    real: Tensor
    cross: Any

    def select(self, rows: Tensor) -> _Translation:
        origins = self.origins[rows]
        if torch.equal(origins, self.origins):  # beams only changed places, and they share their source
            return _Translation(self.past.select(rows), origins, self.encoded, self.real, self.cross)
        cross = _select(self.cross, rows)
        return _Translation(self.past.select(rows), origins, self.encoded[rows], self.real[rows], cross)


class EncoderDecoder(_Adapter):
    def __init__(self, model: Any, n_tokens: int, window: int) -> None:
        super().__init__(model, n_tokens, window)
        starts = [
            self._generation_setting("decoder_start_token_id"),
            getattr(self.inner.config, "decoder_start_token_id", None),
        ]
        if (
            start := next(
                (token for token in [*starts, self._generation_setting("bos_token_id")] if token is not None), None
            )
        ) is None:
            raise UserError("This encoder-decoder model names no token to start with (decoder_start_token_id).")
        self.decoder_start_id = start
        self.forced = self._generation_setting("forced_bos_token_id")  # BART's decoder reads this after its start
        self.head = Head(self.inner, partial(self.inner, self._probe(), decoder_input_ids=self._probe()))
        self.traces = self.forced is None and self._has_plain_cache()

    def source_tokens(self, sources: list[list[int]] | None) -> tuple[Tensor, Tensor]:
        if sources is None:
            raise UserError("This is an encoder-decoder model, so it needs a source. Use `translate`.")
        before, after = self.model.frame
        ids = pad_sequence([torch.tensor(before + source + after) for source in sources], True, -1).to(self.device)
        return ids.clamp(min=0), ids >= 0

    def new_cache(self, sources: list[list[int]] | None = None) -> Cache:
        return self._started(*self.source_tokens(sources))

    def _started(self, tokens: Tensor, real: Tensor) -> _Translation:
        encoded = self.inner.get_encoder()(input_ids=tokens, attention_mask=real)[0]
        cross = transformers.DynamicCache(config=self.inner.config)
        return _Translation(self._past(), torch.arange(real.size(0), device=self.device), encoded, real, cross)

    def encoded(self, tokens: Tensor, real: Tensor) -> list[Tensor]:
        """The mask, and each layer's keys and values, which the decoder works out in its first step."""
        self.read(tokens[:, :1], cache := self._started(tokens, real))
        return [real[:, None], *(each for layer in cache.cross.layers for each in (layer.keys, layer.values))]

    def fixed_step(self, tokens: Tensor, cache: KVCache, real: Tensor, source: Sequence[Tensor]) -> Tensor:
        (past, mask), cross = self._fixed_inputs(cache, real), transformers.DynamicCache(config=self.inner.config)
        for layer, keys, values in zip(cross.layers, source[1::2], source[2::2], strict=True):
            layer.keys, layer.values, layer.is_initialized = keys, values, True
        source_mask = PLAIN.additive(source[0].expand(-1, tokens.size(1), -1), self.dtype)
        inputs: dict[str, Any] = {"decoder_input_ids": tokens, "decoder_attention_mask": mask}
        unread = source[1].transpose(1, 2).flatten(2)  # in place of the encoder's states
        inputs |= {"encoder_outputs": (unread,), "attention_mask": source_mask}
        inputs[self.cache_argument] = transformers.EncoderDecoderCache(past, cross)
        return self.head.states(**inputs, use_cache=True)

    def read(self, tokens: Tensor, cache: Any = None, view: View = PLAIN) -> Tensor:
        self.check_view(view)
        cache = cache or self.new_cache()
        past = transformers.EncoderDecoderCache(cache.past.layers, cache.cross)
        ids = tokens if cache.past.length else self._opened(tokens)
        cache.past.length += ids.shape[1]
        inputs = {"encoder_outputs": (cache.encoded,), "attention_mask": cache.real, "decoder_input_ids": ids}
        return self.head.states(**inputs, **{self.cache_argument: past}, use_cache=True)[:, -tokens.shape[1] :]

    def _keys(self, inputs: Tensor, tokens: Tensor) -> Tensor:
        return inputs.reshape(len(tokens), -1, inputs.shape[-1])[:, -tokens.shape[1] :]

    def _opened(self, tokens: Tensor) -> Tensor:
        if self.forced is None:
            return tokens
        return torch.cat([tokens[:, :1], torch.full_like(tokens[:, :1], self.forced), tokens[:, 1:]], 1)

    def attention(self, tokens: Tensor, sources: list[list[int]] | None = None) -> dict[int, Tensor]:
        ids, real = self.source_tokens(sources)
        inputs = {"input_ids": ids, "attention_mask": real, "decoder_input_ids": self._opened(tokens)}
        layers = self._attentions("cross_attentions", **inputs)
        return {number: x[:, -tokens.shape[1] :, len(self.model.frame[0]) :] for number, x in layers.items()}
