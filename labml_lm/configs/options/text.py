"""The options for the corpus and its tokenizer, and for the keys that follow from those."""

from collections.abc import Callable
from functools import partial
from typing import Any

from labml.configs import option

from ...labml_fixes import project_folders
from ...pretrained import from_pretrained, is_pretrained, positions_of
from ...text import builtin, tokenizers
from ...text.cache import TokenCache
from ...text.chats import ChatPairs, Chats
from ...text.corpus import Corpus, Files, Pairs, Whole
from ...text.dataset import TextDataset
from ...text.reading import ReadOptions
from ...text.subwords import Subwords
from ...text.tokenizers import Tokenizer, Words
from ..keys import LMConfigs
from ..resolution import resolution
from ..stored import saved_tokenizer

_CHAT_WINDOW = 4096  # tokens


def _corpus(c: LMConfigs, location: Any, source: Any, target: Any, options: ReadOptions) -> Files:
    if source and target:
        return (ChatPairs if c.chat else Pairs)(source, target, location, options)
    return (Chats if c.chat else Files)(location, options)


def _dataset(c: LMConfigs, whole: Callable[[ReadOptions], Whole]) -> TextDataset:
    r = resolution(c)
    options, cache = r.read_options, project_folders()[1] / ".tokens"

    def other(location: Any, source: Any = None, target: Any = None) -> Files | None:
        return _corpus(c, location, source or c.source, target or c.target, options) if location or source else None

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

    if folder := r.source_folder:  # A saved run stores its tokenizer, unless that was the user's function.
        split = None if is_pretrained(r.values["tokenizer"]) else c.tokenizer
        tokenizer = saved_tokenizer(folder, split, r.checks_code)
    else:
        tokenizer = c.tokenizer if isinstance(c.tokenizer, Tokenizer) else Words(c.tokenizer)
    if origin := r.origin:  # whose vocabulary takes on the new text's tokens, within that run's bounds
        bounds = origin.config.get("vocab_size"), origin.config.get("min_count")
        return TextDataset(corpora, tokenizer, TokenCache(cache), *bounds, widens=tokenizer.can_widen)
    return TextDataset(corpora, tokenizer, TokenCache(cache), r.values["vocab_size"], c.min_count)


@option(LMConfigs.text)
def python_docs(c: LMConfigs) -> TextDataset:
    return _dataset(c, builtin.python_docs)


@option(LMConfigs.text)
def tiny_shakespeare(c: LMConfigs) -> TextDataset:
    folder = project_folders()[1]
    return _dataset(c, partial(builtin.tiny_shakespeare, folder))


@option(LMConfigs.text)
def _files(c: LMConfigs) -> TextDataset:
    return _dataset(c, partial(_corpus, c, resolution(c).values["text"], c.source, c.target))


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
    r = resolution(c)
    if r.source_folder:
        return c.text.tokenizer
    return Subwords.pretrained(r.values["tokenizer"], adds_bos=r.choices.objective.is_causal)


@option(LMConfigs.n_tokens)
def _vocabulary_size(c: LMConfigs) -> int:
    return resolution(c).dataset.n_tokens


@option(LMConfigs.seq_len)
def _chat_window(c: LMConfigs) -> int:
    r = resolution(c)
    if r.choices.model_kind != "pretrained":
        return _CHAT_WINDOW
    name = f"hf:{r.source_folder / 'huggingface'}" if r.source_folder else r.values["model"]
    return min(positions_of(from_pretrained("AutoConfig", name)) or _CHAT_WINDOW, _CHAT_WINDOW)


@option(LMConfigs.document_length)
def _mean_document_length(c: LMConfigs) -> int:
    r = resolution(c)
    return 0 if r.is_loading else r.data.document_length()  # a run with the user's own loaders may not have stored it


@option(LMConfigs.prompt)
def _start_of_text(c: LMConfigs) -> str:
    return "" if c.document_length else resolution(c).data.default_prompt()  # a document needs none to start


@option(LMConfigs.prompt_separator, "_natural_separator")
def natural_separator(c: LMConfigs) -> str:
    tokenizer = resolution(c).dataset.tokenizer
    return " " if isinstance(tokenizer, Words) and not tokenizer.keeps_text else ""
