"""The built-in options. Each is one function, as a user's own would be."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from labml.configs import meta_config, option
from torch import nn

from ..errors import UserError
from ..labml_fixes import project_folders
from ..language_model import LanguageModel
from ..models.lstm import LSTM
from ..models.predictors import predictor_for
from ..models.transformer import Transformer
from ..objectives import Autoregressive, Diffusion
from ..objectives.autoregressive import CrossEntropyLoss
from ..text import builtin, tokenizers
from ..text.cache import TokenCache, Tokens
from ..text.corpus import Corpus, Files, Pairs, Whole
from ..text.dataset import RunText, TextDataset
from ..text.loaders import Loader, SequentialLoader, ShuffledLoader, ValidLoader
from ..text.pairs import PairLoader, PairTable
from ..text.reading import ReadOptions
from ..text.subwords import Subwords, is_pretrained
from ..text.tokenizers import Tokenizer, Words
from ..training.sampling import default_prompt
from ..training.schedule import Progress
from ..training.statistics import Accuracy
from .budget import affordable_valid_tokens, valid_batch_size
from .nested import DeviceConfigs, SampleConfigs
from .optimizer import OptimizerConfigs
from .presets import Recipe
from .stored import saved_tokenizer
from .trainer import LMConfigs

_FEWEST_DOCUMENTS = 10  # a model that has seen fewer has not learnt how one begins and ends

# Text


def _dataset(c: LMConfigs, whole: Callable[[ReadOptions], Whole]) -> TextDataset:
    options, cache = c._read_options(), project_folders()[1] / ".tokens"

    def other(location: Any, source: Any = None, target: Any = None) -> Files | None:
        if c.source and c.target and (location or source):
            return Pairs(source or c.source, target or c.target, location, options)
        return None if location is None else Files(location, options)

    def corpora() -> dict[str, Corpus]:
        train = whole(options)
        named = {"valid": other(c.valid_text, c.valid_source, c.valid_target), "test": other(c.test_text)}
        others = {split: corpus for split, corpus in named.items() if corpus}
        for corpus in (train, *others.values()):
            corpus.scratch = cache  # the system's temporary folder may be in memory
        if isinstance(train, Files):
            train.hold_back(others.values())
        parts = (train, others["valid"]) if "valid" in others else train.split(c.strict_split)
        return {"train": parts[0], "valid": parts[1], **others}

    if folder := c._source_folder():  # a run stores its tokenizer, unless that was the user's function
        split = None if is_pretrained(c._setting("tokenizer")) else c.tokenizer
        tokenizer = saved_tokenizer(folder, split, c._checks_code())
    else:
        tokenizer = c.tokenizer if isinstance(c.tokenizer, Tokenizer) else Words(c.tokenizer)
    return TextDataset(corpora, tokenizer, TokenCache(cache), c._setting("vocab_size"), c.min_count)


@option(LMConfigs.text)
def python_docs(c: LMConfigs) -> TextDataset:
    return _dataset(c, builtin.python_docs)


@option(LMConfigs.text)
def tiny_shakespeare(c: LMConfigs) -> TextDataset:
    folder = project_folders()[1]
    return _dataset(c, partial(builtin.tiny_shakespeare, folder))


@option(LMConfigs.text)
def _files(c: LMConfigs) -> TextDataset:
    location = c._setting("text")
    if c.source and c.target:
        return _dataset(c, partial(Pairs, c.source, c.target, location))
    return _dataset(c, partial(Files, location))


@option(LMConfigs.tokenizer)
def character() -> Tokenizer:
    return tokenizers.Characters()


@option(LMConfigs.tokenizer)
def basic_english() -> Tokenizer:
    return Words(tokenizers.basic_english)


@option(LMConfigs.tokenizer)
def whitespace() -> Tokenizer:
    return Words(tokenizers.whitespace)


@option(LMConfigs.tokenizer)
def byte() -> Tokenizer:
    return tokenizers.Bytes()


@option(LMConfigs.tokenizer)
def bpe() -> Tokenizer:
    return Subwords()


@option(LMConfigs.tokenizer, "_pretrained")
def _pretrained_tokenizer(c: LMConfigs) -> Tokenizer:
    if c._source_folder():
        return c.text.tokenizer
    return Subwords.pretrained(c._setting("tokenizer"), adds_bos=c._setting("objective") != "diffusion")


@option(LMConfigs.n_tokens)
def _vocabulary_size(c: LMConfigs) -> int:
    return c._own_dataset().n_tokens


@option(LMConfigs.document_length)
def _mean_document_length(c: LMConfigs) -> int:
    if c._is_loading:  # a run whose loaders were the user's own may not have stored it
        return 0
    text = c._own_dataset()
    count = text.report.documents["train"]
    if count < _FEWEST_DOCUMENTS or c._is_pairs() or text.tokenizer.end_id is None:
        return 0
    return round(len(text.tokens("train")) / count)


@option(LMConfigs.prompt)
def _start_of_text(c: LMConfigs) -> str:
    return default_prompt(c)


@option(LMConfigs.prompt_separator)
def _natural_separator(c: LMConfigs) -> str:
    tokenizer = c._own_dataset().tokenizer
    return " " if isinstance(tokenizer, Words) and not tokenizer.keeps_text else ""


# Loaders


def _tokens(c: LMConfigs, split: str) -> Tokens:
    text = c._own_dataset()
    tokens, needed = text.tokens(split), c.seq_len + 1 if split == "train" and not c._is_pairs() else 2
    if len(tokens) < needed:
        remedy = "Use more text, or a smaller seq_len." if split == "train" else "Use more text, or set valid_text."
        raise UserError(
            f"The text is empty or too short: {text.corpus(split).name} has {len(tokens)} tokens, "
            f"and needs {needed}. {remedy}"
        )
    return tokens


def pair_table(c: LMConfigs, split: str) -> PairTable:
    tokens, end_id = _tokens(c, split), c._own_dataset().tokenizer.end_id
    assert end_id is not None
    table = PairTable(tokens, end_id, c._setting("objective") == "diffusion")
    table.check_lengths(c._setting("seq_len"), c._own_dataset().corpus(split))
    return table


@option(LMConfigs.train_loader)
def shuffled_train_loader(c: LMConfigs) -> Loader:
    if c._is_pairs():
        return PairLoader(pair_table(c, "train"), c.batch_size, c.seed)
    return ShuffledLoader(_tokens(c, "train"), c.seq_len, c.batch_size, c.seed, c.dataloader_shuffle_with_replacement)


@option(LMConfigs.train_loader)
def sequential_train_loader(c: LMConfigs) -> Loader:
    return SequentialLoader(_tokens(c, "train"), c.seq_len, c.batch_size)


@option(LMConfigs.valid_tokens)
def _affordable_tokens(c: LMConfigs) -> int:
    return affordable_valid_tokens(c)


def _valid_loader(c: LMConfigs, sequential: bool) -> Loader:
    if c._is_pairs():
        return PairLoader(pair_table(c, "valid"), valid_batch_size(c), None, c.valid_tokens)
    return ValidLoader(_tokens(c, "valid"), c.seq_len, valid_batch_size(c), c.valid_tokens, sequential)


@option(LMConfigs.valid_loader)
def shuffled_valid_loader(c: LMConfigs) -> Loader:
    return _valid_loader(c, sequential=False)


@option(LMConfigs.valid_loader)
def sequential_valid_loader(c: LMConfigs) -> Loader:
    return _valid_loader(c, sequential=c._setting("objective") != "diffusion")  # which must not see padding


# Models


def _check_size(c: LMConfigs, n_weights: float) -> None:
    if hasattr(os, "sysconf") and 4 * n_weights > os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES"):
        raise UserError(
            f"A model of {n_weights:,.0f} parameters does not fit in this machine's memory. Lower d_model or n_layers."
        )


def build_transformer(c: LMConfigs, get: Callable[[str], Any]) -> Transformer:
    d_model, d_ff = get("d_model"), round(get("ff_ratio") * get("d_model"))
    _check_size(c, d_model * (2 * c.n_tokens + get("ngram_rows") + get("n_layers") * (4 * d_model + 2 * d_ff)))
    return Transformer(
        c.n_tokens,
        d_model,
        get("n_layers"),
        get("n_heads"),
        d_ff,
        get("dropout"),
        get("ngram_rows"),
        get("n_local_layers"),
        causal=c._setting("objective") != "diffusion",
        checkpointing=c.activation_checkpointing,
    )


@option(LMConfigs.model)
def transformer(c: LMConfigs) -> nn.Module:
    return build_transformer(c, lambda name: getattr(c, name))


@option(LMConfigs.model)
def lstm(c: LMConfigs) -> nn.Module:
    _check_size(c, 8 * c.n_layers * c.d_model**2)
    return LSTM(c.n_tokens, c.d_model, c.n_layers, c.dropout)


@option(LMConfigs.model, "_pretrained")
def _pretrained_model(c: LMConfigs) -> nn.Module:
    from ..models.huggingface import HuggingFace

    name = c._setting("model")
    folder = c._source_folder()
    has_weights = folder and any(folder.glob("checkpoints/*.safetensors" if c._is_loading else "checkpoints/last.*"))
    model = (
        HuggingFace.load(f"hf:{folder / 'huggingface'}", with_weights=False)
        if folder and has_weights
        else HuggingFace.load(name)
    )
    if model.inner.config.is_encoder_decoder:
        raise UserError(
            f"{name} is an encoder-decoder model. It can translate as it is, but this trainer cannot fine-tune it."
        )
    if model.is_masked != (c._setting("objective") == "diffusion"):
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
    text = c._own_dataset()
    predictor = predictor_for(c.model, text.n_tokens, c.seq_len, isinstance(c.objective, Diffusion))
    separator = None if c.prompt_separator == _natural_separator(c) else c.prompt_separator
    return LanguageModel(
        predictor,
        text.tokenizer,
        separator=separator,
        is_pairs=c._is_pairs(),
        run_text=RunText(text),
        valid_tokens=c.valid_tokens,
        document_length=c.document_length,
        is_pretrained=c._model_kind() == "pretrained",
    )


# Training


@option(LMConfigs.objective)
def autoregressive() -> Autoregressive:
    return Autoregressive()


@option(LMConfigs.objective)
def diffusion(c: LMConfigs) -> Diffusion:
    own = getattr(c.model, "mask_id", None)
    return Diffusion(c._own_dataset().n_tokens if own is None else own)


def optimizer_for(c: LMConfigs, model: nn.Module, recipe: Recipe) -> OptimizerConfigs:
    optimizer = OptimizerConfigs()
    optimizer.model, optimizer._n_tokens = model, c.n_tokens
    optimizer._suggested = {
        name.removeprefix("optimizer."): value for name, value in recipe.items() if name.startswith("optimizer.")
    }
    optimizer._is_bfloat16 = c._dtype_for(model) == torch.bfloat16
    return optimizer


@option(LMConfigs.optimizer)
def _optimizer(c: LMConfigs) -> OptimizerConfigs:
    optimizer = optimizer_for(c, c.model, c._recipe())
    optimizer.d_model = c.d_model
    return optimizer


@option(LMConfigs.loss_func)
def cross_entropy() -> nn.Module:
    return CrossEntropyLoss()


@option(LMConfigs.accuracy)
def _accuracy() -> Accuracy:
    return Accuracy()


@option(LMConfigs.device)
def _device(c: LMConfigs) -> DeviceConfigs:
    return DeviceConfigs(c._setting("device"))


@option(LMConfigs.samples)
def _samples(c: LMConfigs) -> SampleConfigs:
    samples = SampleConfigs()
    samples.num_samples = min(c.batch_size, 100_000)
    return samples


@option(LMConfigs.state_modules)
def _state_modules(c: LMConfigs) -> list[Any]:
    return [c.accuracy]


@option(LMConfigs.progress)
def _progress() -> Progress:
    return Progress()


meta_config(LMConfigs.lm, LMConfigs.progress, LMConfigs.state_modules, LMConfigs.mode)
