"""The options for the model, and for the `LanguageModel` around it."""

import inspect
from typing import Any

from labml.configs import option
from torch import nn

from ...conversion import brief, takes
from ...devices import machine_memory
from ...errors import UserError
from ...language_model import LanguageModel
from ...models.lstm import LSTM
from ...models.predictors import predictor_for
from ...models.transformer import Part, Transformer
from ...text.dataset import RunText
from ..keys import LMConfigs
from ..resolution import resolution
from .text import natural_separator


def _check_size(n_weights: float) -> None:
    if 4 * n_weights > machine_memory():
        raise UserError(
            f"A model of {n_weights:,.0f} parameters does not fit in this machine's memory. Lower d_model or n_layers."
        )


def _part(c: LMConfigs, name: str) -> Part:
    """A part's function, with the mistakes that are easy to make in one put into words."""
    make = getattr(c, name)
    if isinstance(make, nn.Module | type) or not takes(make, 1):
        raise UserError(
            f"{name} must be a function from the layer's number to a module, not {brief(make)}. "
            "Have its option return `lambda layer: ...`."
        )

    def checked(layer: int) -> Any:
        part = make(layer)
        if not (isinstance(part, nn.Module) or (name == "norm" and inspect.isroutine(part))):
            raise UserError(f"The function for {name} must return a torch.nn.Module, not {brief(part)}.")
        if name == "attention" and not takes(getattr(part, "forward", None), 2):
            raise UserError("An attention module's forward takes (x, context): see docs/extending.md.")
        return part

    return checked


def build_transformer(c: LMConfigs, cls: type[Transformer] = Transformer, **arguments: Any) -> Transformer:
    """The built-in transformer, or your subclass of it, at the config's sizes and with its parts."""
    d_model, d_ff = c.d_model, round(c.ff_ratio * c.d_model)
    _check_size(d_model * (2 * c.n_tokens + c.ngram_rows + c.n_layers * (4 * d_model + 2 * d_ff)))
    parts: dict[str, Any] = {name: _part(c, name) for name in ("attention", "feed_forward", "norm")} | {
        "position_bias": c.position_bias
    }
    return cls(
        c.n_tokens,
        d_model,
        c.n_layers,
        c.n_heads,
        d_ff,
        c.dropout,
        c.ngram_rows,
        c.n_local_layers,
        causal=resolution(c).choices.objective.is_causal,
        checkpointing=c.activation_checkpointing,
        **{name: getattr(c, name) for name in ("ngram_order", "embedding_skip", "pointer")} | parts | arguments,
    )


@option(LMConfigs.model)
def transformer(c: LMConfigs) -> nn.Module:
    return build_transformer(c)


@option(LMConfigs.model)
def lstm(c: LMConfigs) -> nn.Module:
    _check_size(8 * c.n_layers * c.d_model**2)
    return LSTM(c.n_tokens, c.d_model, c.n_layers, c.dropout)


@option(LMConfigs.model, "_pretrained")
def _pretrained_model(c: LMConfigs) -> nn.Module:
    from ...models.huggingface import HuggingFace

    r = resolution(c)
    name, folder = r.values["model"], r.source_folder
    has_weights = folder and any(folder.glob("checkpoints/*.safetensors" if r.is_loading else "checkpoints/last.*"))
    model = (
        HuggingFace.load(f"hf:{folder / 'huggingface'}", with_weights=False)
        if folder and has_weights
        else HuggingFace.load(name)
    )
    if model.inner.config.is_encoder_decoder:
        raise UserError(
            f"{name} is an encoder-decoder model. It can translate as it is, but this trainer cannot fine-tune it."
        )
    if model.is_causal != r.choices.objective.is_causal:
        raise UserError(
            f"{name} is a {'masked' if model.is_masked else 'causal'} model, "
            f"so it needs objective={'diffusion' if model.is_masked else 'autoregressive'}."
        )
    if model.max_window and c.seq_len > model.max_window:
        raise UserError(f"seq_len is {c.seq_len}, but {name} has positions for {model.max_window} tokens only.")
    if c.n_tokens > max(model.inner.get_input_embeddings().num_embeddings, len(model.tokenizer)):
        raise UserError(f"The tokenizer has more tokens than {name} has embeddings. Leave `tokenizer` out.")
    if c.activation_checkpointing:
        model.inner.gradient_checkpointing_enable()
    return model


@option(LMConfigs.lm)
def _language_model(c: LMConfigs) -> LanguageModel:
    r = resolution(c)
    text = r.dataset
    predictor = predictor_for(c.model, text.n_tokens, c.seq_len, c.objective.mask_id)
    separator = None if c.prompt_separator == natural_separator(c) else c.prompt_separator
    return LanguageModel(
        predictor,
        text.tokenizer,
        separator=separator,
        translates=c.source is not None,
        run_text=RunText(text),
        valid_tokens=c.valid_tokens,
        document_length=c.document_length,
        is_pretrained=r.choices.model_kind == "pretrained",
    )
