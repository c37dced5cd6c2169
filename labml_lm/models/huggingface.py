"""Hugging Face's causal, masked and encoder-decoder models: in labml's layout, and behind the next-token interface."""

import copy
import inspect
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence

from ..errors import UserError, import_extra
from ..text.subwords import from_pretrained
from .head import Head
from .interface import PLAIN, Cache, KeyValues, Predictor, View

transformers = import_extra("transformers", "hf")
_FEED_FORWARD = re.compile(r"(^|\.)(mlp|ffn|fc1|feed_forward|DenseReluDense|intermediate)$")


class HuggingFace(nn.Module):
    """A transformers model that takes and gives labml's layout. `frame` is what its tokenizer puts around a text."""

    def __init__(self, inner: Any, tokenizer: Any) -> None:
        super().__init__()
        self.inner, self.tokenizer = inner, tokenizer
        self.is_masked = _is_masked(inner.config)
        self.mask_id = tokenizer.mask_token_id if self.is_masked else None
        bare, framed = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
        at = framed.index(bare[0]) if bare else 0
        self.frame = framed[:at], framed[at + len(bare) :]
        config = inner.config.get_text_config()
        limits = [getattr(config, name, None) for name in ("max_position_embeddings", "n_positions")]
        self.max_window = next(filter(None, limits), None)
        if self.is_masked and self.max_window:
            self.max_window = min(self.max_window, tokenizer.model_max_length) - len(framed) + len(bare)

    @classmethod
    def load(cls, name: str, dtype: torch.dtype = torch.float32, with_weights: bool = True) -> "HuggingFace":
        config = from_pretrained("AutoConfig", name)
        config._attn_implementation = config._experts_implementation = None  # its file may name code on the hub here
        kind = "Seq2SeqLM" if config.is_encoder_decoder else "MaskedLM" if _is_masked(config) else "CausalLM"
        if with_weights:
            inner = from_pretrained(f"AutoModelFor{kind}", name, config=config, dtype=dtype, use_safetensors=True)
        else:
            inner = getattr(transformers, f"AutoModelFor{kind}").from_config(
                config, dtype=dtype, trust_remote_code=False
            )
        for parent in list(inner.modules()):
            for child_name, child in parent.named_children():
                if type(child).__name__ == "NewGELUActivation":  # the same function in one kernel, not eight
                    setattr(parent, child_name, nn.GELU("tanh"))
                elif type(child).__name__ == "T5LayerNorm":  # and this one not in five
                    setattr(parent, child_name, nn.RMSNorm(len(child.weight), child.variance_epsilon))
                    getattr(parent, child_name).weight = child.weight
        return cls(inner, from_pretrained("AutoTokenizer", name))

    def save(self, folder: Path, with_weights: bool) -> None:
        (self.inner if with_weights else self.inner.config).save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def framed(self, tokens: Tensor, run: Callable[..., Tensor]) -> Tensor:
        """Run a masked model on rows as it saw them in its own training: between its start and end tokens."""
        before, after = (tokens.new_tensor(ids).expand(len(tokens), -1) for ids in self.frame)
        ids = torch.cat([before, tokens, torch.full_like(after, -1)], 1)
        ends = (ids >= 0).sum(1, keepdim=True) + torch.arange(after.shape[1], device=ids.device)
        ids = ids.scatter(1, ends, after)  # before any padding
        output = run(input_ids=ids.clamp(min=0), attention_mask=ids >= 0)
        return output[:, before.shape[1] :][:, : tokens.shape[1]]

    def without_mask(self, logits: Tensor) -> Tensor:
        """A masked model must never predict the mask itself."""
        return logits.index_fill(-1, torch.tensor([self.mask_id], device=logits.device), torch.finfo(logits.dtype).min)

    def forward(self, data: Tensor, padded: bool = False) -> tuple[Tensor, None]:
        if self.mask_id is None:
            logits = self.inner(input_ids=data.T, use_cache=False).logits
        else:
            logits = self.without_mask(self.framed(data.T, lambda **inputs: self.inner(**inputs).logits))
        return logits.transpose(0, 1).contiguous(), None

    def predictor(self, n_tokens: int, window: int) -> Predictor:
        kind = _EncoderDecoder if self.inner.config.is_encoder_decoder else _Masked if self.is_masked else _Causal
        return kind(self, n_tokens, window)


def _is_masked(config: Any) -> bool:
    is_decoder = getattr(config, "is_decoder", False) or config.is_encoder_decoder
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder


class _GrowingLayer(transformers.cache_utils.DynamicLayer):  # type: ignore[name-defined]
    """transformers' cache copies all that it holds to add a token. This one writes in place."""

    def __init__(self, stored: KeyValues | None = None) -> None:
        super().__init__()
        self.stored = stored or KeyValues()

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        self.keys, self.values = self.stored.append(keys, values)
        self.is_initialized = True
        return self.keys, self.values

    def get_seq_length(self) -> int:
        return self.stored.length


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

    def select(self, rows: Tensor) -> "_Past":
        return _Past(_select(self.layers, rows), self.length)


class _Adapter(Predictor):
    allows_inference_mode = True
    head: Head

    def __init__(self, model: HuggingFace, n_tokens: int, window: int) -> None:
        self.model, self.inner, self.n_tokens = model, model.inner, n_tokens
        self.device, self.dtype = self.inner.device, self.inner.dtype
        self.max_window, self.window = model.max_window, window
        # transformers 5 is renaming this argument.
        self.cache_argument = (
            "cache" if "cache" in inspect.signature(self.inner.forward).parameters else "past_key_values"
        )

    def _probe(self) -> Tensor:
        return torch.arange(2, device=self.device)[None]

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

    def _attentions(self, field: str, **inputs: Any) -> Tensor:
        usual = self.inner.config._attn_implementation
        stacks = [module for module in self.inner.modules() if hasattr(module, "set_attn_implementation")]
        try:
            for stack in stacks:
                stack.set_attn_implementation("eager")  # the fused kernels do not give their weights
            layers = getattr(self.inner(**inputs, output_attentions=True, use_cache=False), field)
        finally:
            for stack in stacks:
                stack.set_attn_implementation(usual)
        return torch.cat(layers[len(layers) // 2 :]).mean((0, 1))


class _Causal(_Adapter):
    takes_views = True

    def __init__(self, model: HuggingFace, n_tokens: int, window: int) -> None:
        super().__init__(model, n_tokens, window)
        self.head = Head(self.inner, partial(self.inner, self._probe(), use_cache=False))

    def new_cache(self, sources: list[list[int]] | None = None) -> Cache:
        return self._past()

    def read(self, tokens: Tensor, cache: Any = None, view: View = PLAIN) -> Tensor:
        n_new = tokens.shape[1]
        n_all = n_new + (cache.length if cache else 0)
        mask, positions = view.real, view.positions
        if positions is None and view.real is not None:
            positions = (view.real.cumsum(1) - 1).clamp(min=0)[:, -n_new:]
        if any(part is not None for part in (view.mask, view.bias, view.positions)):  # or it would guess from positions
            mask = view.additive(view.allowed(n_new, n_all, self.device), self.dtype).expand(len(tokens), -1, -1, -1)
        if cache:
            cache.length = n_all
        past = {self.cache_argument: cache and cache.layers, "use_cache": bool(cache)}
        return self.head.states(tokens, attention_mask=mask, position_ids=positions, **past)

    def attention(self, tokens: Tensor, sources: list[list[int]] | None = None) -> Tensor:
        return self._attentions("attentions", input_ids=tokens)


class _Masked(_Adapter):
    takes_views = True

    def __init__(self, model: HuggingFace, n_tokens: int, window: int) -> None:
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


@dataclass
class _Translation:
    """The decoder's past, with what depends on the source alone: the encoder's states and their keys and values."""

    past: _Past
    origins: Tensor  # which source each row belongs to
    encoded: Tensor
    real: Tensor
    cross: Any

    def select(self, rows: Tensor) -> "_Translation":
        origins = self.origins[rows]
        if torch.equal(origins, self.origins):  # beams only changed places, and they share their source
            return _Translation(self.past.select(rows), origins, self.encoded, self.real, self.cross)
        cross = _select(self.cross, rows)
        return _Translation(self.past.select(rows), origins, self.encoded[rows], self.real[rows], cross)


class _EncoderDecoder(_Adapter):
    def __init__(self, model: HuggingFace, n_tokens: int, window: int) -> None:
        super().__init__(model, n_tokens, window)
        self.start_id = self.inner.config.decoder_start_token_id
        self.head = Head(self.inner, partial(self.inner, self._probe(), decoder_input_ids=self._probe()))

    def _sources(self, sources: list[list[int]] | None) -> dict[str, Tensor]:
        if sources is None:
            raise UserError("This is an encoder-decoder model, so it needs a source. Use `translate`.")
        before, after = self.model.frame
        ids = pad_sequence([torch.tensor(before + source + after) for source in sources], True, -1).to(self.device)
        return {"input_ids": ids.clamp(min=0), "attention_mask": ids >= 0}

    def new_cache(self, sources: list[list[int]] | None = None) -> Cache:
        inputs = self._sources(sources)
        encoded, real = self.inner.get_encoder()(**inputs)[0], inputs["attention_mask"]
        cross = transformers.DynamicCache(config=self.inner.config)
        return _Translation(self._past(), torch.arange(len(real), device=self.device), encoded, real, cross)

    def read(self, tokens: Tensor, cache: Any = None, view: View = PLAIN) -> Tensor:
        self.check_view(view)
        cache = cache or self.new_cache()
        past = transformers.EncoderDecoderCache(cache.past.layers, cache.cross)
        inputs = {"encoder_outputs": (cache.encoded,), "attention_mask": cache.real, "decoder_input_ids": tokens}
        return self.head.states(**inputs, **{self.cache_argument: past}, use_cache=True)

    def attention(self, tokens: Tensor, sources: list[list[int]] | None = None) -> Tensor:
        weights = self._attentions("cross_attentions", **self._sources(sources), decoder_input_ids=tokens)
        return weights[:, len(self.model.frame[0]) :]
