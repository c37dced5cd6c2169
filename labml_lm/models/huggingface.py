"""A Hugging Face model as a module in labml's layout: loading it, training it and saving it."""

import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import UserError, import_extra
from ..pretrained import from_pretrained, positions_of, quietly
from . import lora
from .adapters import Causal, EncoderDecoder, Masked
from .interface import Predictor
from .stages import Stages

transformers = import_extra("transformers", "hf")


class HuggingFace(nn.Module):
    """A transformers model that takes and gives labml's layout. `frame` is what its tokenizer puts around a text."""

    def __init__(self, inner: Any, tokenizer: Any) -> None:
        super().__init__()
        self.inner, self.tokenizer = inner, tokenizer
        self.is_masked = _is_masked(inner.config)
        self.is_causal = not self.is_masked and not inner.config.is_encoder_decoder
        self.mask_id = tokenizer.mask_token_id if self.is_masked else None
        self.frame = ([], []) if self.is_causal else _frame_of(tokenizer)
        self.stages: Stages | None = None  # see `find_stages`
        self.base: dict[str, str] | None = None  # with LoRA: the model that it adapts, and its revision
        self.max_window = positions_of(inner.config)
        if self.is_masked and self.max_window:
            self.max_window = min(self.max_window, tokenizer.model_max_length) - sum(map(len, self.frame))

    @classmethod
    def load(
        cls,
        name: str,
        dtype: torch.dtype = torch.float32,
        with_weights: bool = True,
        needs_head: bool = True,
        revision: str | None = None,
    ) -> HuggingFace:
        config = from_pretrained("AutoConfig", name, revision=revision)
        config._attn_implementation = config._experts_implementation = None  # its file may name code on the hub here
        kind = "Seq2SeqLM" if config.is_encoder_decoder else "MaskedLM" if _is_masked(config) else "CausalLM"
        if with_weights:
            settings = {"config": config, "dtype": dtype, "use_safetensors": True, "output_loading_info": True}
            inner, report = from_pretrained(f"AutoModelFor{kind}", name, revision=revision, **settings)
            needed = "" if needs_head else inner.base_model_prefix
            if missing := sorted(weight for weight in report["missing_keys"] if weight.startswith(needed)):
                raise UserError(
                    f"{name} has no weights for {', '.join(missing[:3])}{', ...' * (len(missing) > 3)}, which would be "
                    "random. It may be a classifier or a bare encoder. Name a language model."
                )
        else:
            inner = getattr(transformers, f"AutoModelFor{kind}").from_config(
                config, dtype=dtype, trust_remote_code=False
            )
            if Path(name.removeprefix("hf:"), "generation_config.json").exists():
                inner.generation_config = from_pretrained("GenerationConfig", name)
        for parent in list(inner.modules()):
            for child_name, child in parent.named_children():
                if type(child).__name__ == "NewGELUActivation":  # the same function in one kernel, not eight
                    setattr(parent, child_name, nn.GELU("tanh"))
                elif type(child).__name__ == "T5LayerNorm":  # and this one not in five
                    setattr(parent, child_name, nn.RMSNorm(len(child.weight), child.variance_epsilon))
                    getattr(parent, child_name).weight = child.weight
        return cls(inner, from_pretrained("AutoTokenizer", name, revision=revision))

    @classmethod
    def with_adapters(cls, name: str, rank: int, revision: str | None = None) -> HuggingFace:
        """For LoRA. Adapters that are trained already need the `revision` that they were trained for."""
        base = lora.base_of(name, revision)
        if revision not in (None, base["revision"]):
            raise UserError(
                f"{name} now has other weights than those that this run's adapters were trained for. "
                "Restore them, or point to a copy of them with model=hf:FOLDER."
            )
        model = cls.load(name, revision=None if os.path.isdir(name.removeprefix("hf:")) else base["revision"])
        lora.add_adapters(model.inner, rank)
        model.base = base
        return model

    def merge_adapters(self) -> None:
        if self.base:
            lora.merge_adapters(self.inner)
            self.base = None

    def checkpoint_state(self) -> dict[str, Tensor]:
        """With LoRA, the adapters alone."""
        return {name: tensor for name, tensor in self.state_dict().items() if not self.base or ".lora_" in name}

    def checkpoint_activations(self) -> None:
        """transformers 5 is renaming this."""
        getattr(self.inner, "activation_checkpointing_enable", self.inner.gradient_checkpointing_enable)()

    def find_stages(self) -> None:
        """Let `forward` take `only` and `output`, if this family's body and output layer come apart."""
        was_training = self.inner.training
        self.stages = Stages.of(self.inner.eval()) if self.is_causal else None
        self.inner.train(was_training)

    def save(self, folder: Path, with_weights: bool) -> None:
        try:
            with quietly(transformers):
                (self.inner if with_weights else self.inner.config).save_pretrained(folder)
                if not with_weights and self.inner.can_generate():
                    self.inner.generation_config.to_json_file(folder / "generation_config.json")
                if self.tokenizer is not None:
                    self.tokenizer.save_pretrained(folder)
        except Exception as error:  # safetensors and tokenizers have their own kinds for a full disk
            raise error if isinstance(error, OSError) else OSError(str(error)) from error
        _rewrite(folder / "config.json", _config_for_any_version)
        if self.tokenizer is not None:
            _rewrite(folder / "tokenizer_config.json", _tokenizer_for_any_version)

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

    def forward(
        self,
        data: Tensor,
        padded: bool = False,
        only: Tensor | None = None,
        output: Callable[[Tensor], Any] | None = None,
    ) -> tuple[Tensor, None]:
        """As the built-in transformer's."""
        if self.stages and (output or only is not None):
            return (output or self.stages.logits)(self.stages.states(data, only)), None
        if self.mask_id is None:
            logits = self.inner(input_ids=data.T, use_cache=False).logits
        else:
            logits = self.without_mask(self.framed(data.T, lambda **inputs: self.inner(**inputs).logits))
        return logits.transpose(0, 1).contiguous(), None

    def predictor(self, n_tokens: int, window: int) -> Predictor:
        kind = EncoderDecoder if self.inner.config.is_encoder_decoder else Masked if self.is_masked else Causal
        was_training = self.training
        try:
            return kind(self.eval(), n_tokens, window)  # it tries the model out, which dropout would disturb
        finally:
            self.train(was_training)


def _frame_of(tokenizer: Any) -> tuple[list[int], list[int]]:
    bare, framed = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    at = framed.index(bare[0]) if bare else 0
    return framed[:at], framed[at + len(bare) :]


def _rewrite(path: Path, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
    content = change(json.loads(path.read_bytes()))
    path.write_text(json.dumps(content, indent=2) + "\n")


def _config_for_any_version(config: dict[str, Any]) -> dict[str, Any]:
    """transformers 4 knows no `rope_parameters`, and without its own names would silently take its defaults."""
    config = {
        name: _config_for_any_version(value) if name.endswith("_config") and isinstance(value, dict) else value
        for name, value in config.items()
    }
    config.pop("_name_or_path", None)
    rope = dict(config.get("rope_parameters") or {})
    if "sliding_attention" in rope:  # as Gemma 3 has them, for each kind of layer
        config["rope_local_base_freq"] = (rope["sliding_attention"] or {}).get("rope_theta")
        rope = dict(rope.get("full_attention") or {})
    if "rope_theta" in rope:
        is_neox = config.get("model_type") == "gpt_neox"
        config["rotary_emb_base" if is_neox else "rope_theta"] = rope.pop("rope_theta")
        if "partial_rotary_factor" in rope:
            config["rotary_pct" if is_neox else "partial_rotary_factor"] = rope.pop("partial_rotary_factor")
        if rope.get("rope_type", "default") != "default":
            config["rope_scaling"] = config["rope_parameters"]
    return config


def _tokenizer_for_any_version(config: dict[str, Any]) -> dict[str, Any]:
    """Without the two names that only transformers 5 knows, and without the place that it was loaded from."""
    config = {name: value for name, value in config.items() if not name.endswith(("_file", "name_or_path"))}
    if config.get("tokenizer_class") == "TokenizersBackend":
        config["tokenizer_class"] = "PreTrainedTokenizerFast"
    if isinstance(config.get("extra_special_tokens"), list):
        config["additional_special_tokens"] = config.pop("extra_special_tokens")
    return config


def _is_masked(config: Any) -> bool:
    is_decoder = getattr(config, "is_decoder", False) or config.is_encoder_decoder
    return type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING and not is_decoder
