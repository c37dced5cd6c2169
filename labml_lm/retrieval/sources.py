"""Which text a datastore stores, and which it is tuned on, so that nothing leaks by default."""

from contextlib import suppress
from functools import cache

import numpy as np

from ..errors import UserError
from ..text.cache import Tokens, tokenize
from ..text.corpus import Corpus, Part
from ..text.dataset import RunText
from ..text.overlap import share_in
from ..text.pairs import PairTable
from ..text.tokenizers import Tokenizer


def share_stored(tokens: Tokens, stored: Tokens, tokenizer: Tokenizer) -> float:
    """How much of a text stands word for word in another: in long stretches, or in whole pairs."""
    if not (tokens.is_pairs and stored.is_pairs):
        return share_in(tokens, stored)
    assert tokenizer.end_id is not None
    own, others = (PairTable(each, tokenizer.end_id).hashes() for each in (tokens, stored))
    return float(np.isin(own, others).mean())


def choose_texts(
    run: RunText, tokenizer: Tokenizer, corpus: Corpus | None, tuning: Corpus | None, wants_pairs: bool
) -> tuple[Corpus, Tokens | None]:
    """The text to store, and the one to tune on. Without the second, the end of the first serves."""
    tokens_of = cache(lambda text: tokenize(text, tokenizer))

    def was_trained_on(text: Corpus) -> bool:
        with suppress(UserError):  # it cannot be split, or cannot be read: then indexing it will say why
            return bool(run.checksums) and tokens_of(text).checksum == run.checksums["train"]
        return False

    def training_parts(text: Corpus) -> list[Part]:
        return [text.whole.split(is_strict)[0] for is_strict in (True, False)]

    def holds_both_splits(text: Corpus) -> bool:
        with suppress(UserError):  # there is no corpus to compare with
            splits, tokens = [run.tokens("valid"), run.tokens("train")], tokens_of(text)
            return all(share_stored(split, tokens, tokenizer) > 0.5 for split in splits)
        return False

    if any(each.is_pairs != wants_pairs for each in (corpus, tuning) if each):
        raise UserError("A model that translates indexes pairs (source and target), and any other plain text.")
    held_out = tuning
    if corpus is None or was_trained_on(corpus):
        corpus, held_out = corpus or run.corpus("train"), tuning or run.corpus("valid")
    elif trained := next((part for part in training_parts(corpus) if was_trained_on(part)), None):
        corpus, held_out = trained, tuning or Part(trained.whole, "valid", trained.is_strict)
    elif not tuning and holds_both_splits(corpus):
        raise UserError(
            f"{corpus.name} holds this run's training and validation text, though it is not quite its corpus. "
            "Leave it out to store the training split alone or, to store all of it, tune on other text with --tune."
        )
    tokens = tokens_of(held_out) if held_out else None
    if tuning and tokens and share_stored(tokens, tokens_of(corpus), tokenizer) > 0.5:
        raise UserError("Most of the tuning text is in the text to store, and would find itself. Use other text.")
    return corpus, tokens
