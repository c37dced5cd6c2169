"""The built-in transformer as a model of transformers. `export` copies this file, and `transformer.py` beside it.

Load the folder with `AutoModelForCausalLM.from_pretrained(folder, trust_remote_code=True)`, or for a diffusion model
with `AutoModelForMaskedLM`. It needs torch and transformers, and nothing else.
"""

import inspect
from typing import Any

import torch
import transformers
from torch import Tensor
from torch.nn import functional as F
from transformers.modeling_outputs import CausalLMOutputWithPast, MaskedLMOutput

from .transformer import Attention, Transformer

# transformers 5 is renaming this.
_CACHE = "cache" if "cache" in inspect.signature(CausalLMOutputWithPast).parameters else "past_key_values"


class LabmlLMConfig(transformers.PretrainedConfig):
    model_type = "labml_lm"

    def __init__(self, transformer: dict[str, Any] | None = None, rotary: bool = True, **others: Any) -> None:
        self.transformer, self.rotary = transformer or {}, rotary  # the arguments of `Transformer`, and its attention's
        super().__init__(**others)

    @property
    def num_hidden_layers(self) -> int:
        """transformers makes a cache of so many layers. Ours has up to three tensors for each block, and five more."""
        return 3 * self.transformer.get("n_layers", 0) + 5


class _Past:
    """What `Transformer` needs of a KV cache, in one of transformers'. Each tensor is the keys of one of its layers."""

    is_trimmed = True

    def __init__(self, cache: Any) -> None:
        self.cache, self.length, self.n_used = cache, cache.get_seq_length(), 0

    def begin(self, n_new: int, device: torch.device) -> tuple[Tensor, int]:
        return torch.arange(self.length, self.length + n_new, device=device), self.length + n_new

    def extend(self, new: Tensor) -> Tensor:
        self.n_used += 1
        return self.cache.update(new, new[..., :1], self.n_used - 1)[0]

    def after_recent(self, new: Tensor, count: int) -> Tensor:
        recent = self.extend(new[:, None])[:, 0, -count - new.size(1) :]
        return F.pad(recent, (0, 0, count + new.size(1) - recent.size(1), 0))


class _LabmlLM(transformers.PreTrainedModel):
    config_class, base_model_prefix = LabmlLMConfig, "model"

    def __init__(self, config: LabmlLMConfig) -> None:
        super().__init__(config)
        sizes = config.transformer
        self.model = Transformer(
            **sizes, attention=lambda _: Attention(sizes["d_model"], sizes["n_heads"], config.rotary)
        )
        self.model.frequencies = self.model.frequencies.float()  # whatever the weights' precision
        for module in self.model.modules():  # transformers fills in only what the weights' file holds
            for name, buffer in list(module.named_buffers(recurse=False)):
                module.register_buffer(name, buffer, persistent=True)
        self.post_init()

    def _init_weights(self, module: Any) -> None:
        """Each layer has set its own."""

    def get_input_embeddings(self) -> Any:
        return self.model.embedding

    def _logits(self, ids: Tensor, is_real: Tensor | None, past: _Past | None) -> Tensor:
        mask = None
        if is_real is not None and not is_real.all():  # a token sees itself, so that no softmax is over nothing
            columns = torch.arange(is_real.size(1), device=ids.device)
            rows = columns[-ids.size(1) :, None]
            mask = is_real.bool()[:, None] & ((columns <= rows) | (not self.model.causal)) | (columns == rows)
        return self.model.logits(self.model.read(ids, past, mask))


def _loss(logits: Tensor, labels: Tensor | None, shift: int) -> Tensor | None:
    if labels is None:
        return None
    return F.cross_entropy(logits[:, : logits.size(1) - shift].flatten(0, 1).float(), labels[:, shift:].flatten())


class LabmlLMForCausalLM(_LabmlLM, transformers.GenerationMixin):
    def forward(
        self,
        input_ids: Tensor,
        attention_mask: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        cache: Any = None,
        past_key_values: Any = None,
        **others: Any,
    ) -> Any:
        cache = past_key_values if cache is None else cache
        cache = transformers.DynamicCache() if cache is None and use_cache else cache
        logits = self._logits(input_ids, attention_mask, None if cache is None else _Past(cache))
        return CausalLMOutputWithPast(loss=_loss(logits, labels, 1), logits=logits, **{_CACHE: cache})


class LabmlLMForMaskedLM(_LabmlLM):
    def forward(
        self, input_ids: Tensor, attention_mask: Tensor | None = None, labels: Tensor | None = None, **others: Any
    ) -> Any:
        logits = self._logits(input_ids, attention_mask, None)
        return MaskedLMOutput(loss=_loss(logits, labels, 0), logits=logits)
