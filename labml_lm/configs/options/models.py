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
from ...training.checkpoints import read_checkpoint
from ..keys import LMConfigs
from ..resolution import resolution
from .text import natural_separator

_BY_KEYWORD = ("ngram_order", "ngram_lookahead", "mix_reach", "embedding_skip", "match_model", "pointer")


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


def transformer_arguments(c: LMConfigs) -> dict[str, Any]:
    """Those that JSON can hold, in the order of `Transformer`'s."""
    sizes = {name: getattr(c, name) for name in ("n_tokens", "d_model", "n_layers", "n_heads")}
    sizes |= {"d_ff": round(c.ff_ratio * c.d_model)}
    sizes |= {name: getattr(c, name) for name in ("dropout", "ngram_rows", "n_local_layers")}
    sizes |= {"causal": resolution(c).choices.objective.is_causal}
    return sizes | {name: getattr(c, name) for name in _BY_KEYWORD}


def build_transformer(c: LMConfigs, cls: type[Transformer] = Transformer, **arguments: Any) -> Transformer:
    """The built-in transformer, or your subclass of it, at the config's sizes and with its parts."""
    sizes, d_model = transformer_arguments(c), c.d_model
    _check_size(d_model * (2 * c.n_tokens + c.ngram_rows + c.n_layers * (4 * d_model + 2 * sizes["d_ff"])))
    named = {name: sizes.pop(name) for name in ("causal", *_BY_KEYWORD)}
    named |= {name: _part(c, name) for name in ("attention", "feed_forward", "norm")}
    named |= {"checkpointing": c.activation_checkpointing, "position_bias": c.position_bias}
    return cls(*sizes.values(), **named | arguments)


@option(LMConfigs.model)
def transformer(c: LMConfigs) -> nn.Module:
    return build_transformer(c)


@option(LMConfigs.model)
def lstm(c: LMConfigs) -> nn.Module:
    _check_size(8 * c.n_layers * c.d_model**2)
    return LSTM(c.n_tokens, c.d_model, c.n_layers, c.dropout)


@option(LMConfigs.model)
def llama(c: LMConfigs) -> nn.Module:
    from ...models.llama import Llama

    d_ff = round(c.ff_ratio * c.d_model)
    _check_size(c.d_model * (2 * c.n_tokens + c.n_layers * (4 * c.d_model + 3 * d_ff)))
    model = Llama(c.n_tokens, c.d_model, c.n_layers, c.n_heads, d_ff, c.dropout, c.seq_len)
    if c.activation_checkpointing:
        model.checkpoint_activations()
    return model


def _opened(c: LMConfigs) -> Any:
    """The pretrained model. Where a checkpoint has its weights, they are left to that."""
    from ...models.huggingface import HuggingFace

    r = resolution(c)
    name, run = r.values["model"], r.origin or r.saved
    has_weights = run and run.has_checkpoint("*" if r.is_loading or r.origin else "last")
    if not (run and has_weights):
        return HuggingFace.with_adapters(name, c.lora_rank) if c.lora_rank else HuggingFace.load(name)
    if not c.lora_rank:
        return HuggingFace.load(f"hf:{run.path / 'huggingface'}", with_weights=False)
    base = read_checkpoint(run.path, "best" if r.is_loading or r.origin else "last")[1]["base"]
    is_moved = name != run.config["model"]
    return HuggingFace.with_adapters(name if is_moved else base["model"], c.lora_rank, base["revision"])


@option(LMConfigs.model, "_pretrained")
def _pretrained_model(c: LMConfigs) -> nn.Module:
    r = resolution(c)
    name, model = r.values["model"], _opened(c)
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
    if not r.is_loading:
        model.find_stages()
    if c.activation_checkpointing:
        model.checkpoint_activations()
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
        learnt_chats=c.chat,
    )
