"""Which text a datastore stores, and which it is tuned on, so that nothing leaks by default."""

import math
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from itertools import islice, tee
from pathlib import Path
from typing import IO

import numpy as np

from ..errors import UserError
from ..storage import atomic, write_json
from ..text.cache import Tokens, encode_blocks, temporary_tokens, tokenize, write_tokens
from ..text.corpus import Corpus, Part
from ..text.dataset import RunText
from ..text.layouts import Layout
from ..text.overlap import share_in
from ..text.pairs import table_of
from ..text.tokenizers import Tokenizer


def share_stored(tokens: Tokens, stored: Tokens, tokenizer: Tokenizer) -> float:
    """How much of a text stands word for word in another: in long stretches, or in whole pairs."""
    if tokens.layout.is_divisible or stored.layout.is_divisible:
        return share_in(tokens, stored)
    hashes, others = (table_of(each, tokenizer.end_id).hashes() for each in (tokens, stored))
    return float(np.isin(hashes, others).mean())


class Source:
    """A text to store. It is tokenized once, in the order of its files, with the place where each line starts."""

    def __init__(self, corpus: Corpus, tokenizer: Tokenizer) -> None:
        self.corpus, self.tokenizer = corpus, tokenizer
        self._tokens: Tokens | None = None
        self._files: dict[str, int] = {}

    def tokens(self, enough: int | None = None) -> Tokens:
        """All of them or, if the first call says how many are enough, at least that many."""
        if self._tokens is None:
            with tempfile.TemporaryFile() as lines:
                self._tokens = temporary_tokens(self._encoded(lines, enough), self.tokenizer, self.corpus.layout)
                lines.flush()
                self._lines = np.memmap(lines, "<i8", "r").reshape(-1, 3) if lines.tell() else np.zeros((0, 3), "<i8")
        return self._tokens

    def _encoded(self, lines: IO[bytes], enough: int | None) -> Iterator[np.ndarray]:
        offset, (passages, again) = 0, tee(self.corpus.passages())
        blocks = encode_blocks((passage.text for passage in again), self.tokenizer, self.corpus.layout)
        for (file, line, text, is_row), ids in zip(passages, blocks, strict=True):
            starts = np.append(0, [] if is_row else self.tokenizer.line_starts(text, ids))
            files = np.full(len(starts), self._files.setdefault(file, len(self._files)))
            lines.write(np.stack([starts + offset, files, line + np.arange(len(starts))], 1).astype("<i8").data)
            yield ids
            if (offset := offset + len(ids)) >= (enough or math.inf):
                return

    def write(self, folder: Path, max_entries: int | None) -> None:
        """Store the tokens that so many entries need, and their lines. A pair is never cut."""
        limit = max_entries + 1 if max_entries and self.corpus.layout.is_divisible else None
        tokens = self.tokens(limit)
        kept = replace(tokens, ids=tokens.ids[:limit])
        blocks = (kept.as_stored(start, start + len(ids)) for start, ids in kept.blocks())
        write_tokens(folder, blocks, self.tokenizer, tokens.layout)
        with atomic(folder / "lines.bin") as partial, partial.open("wb") as file:
            file.write(self._lines[: np.searchsorted(self._lines[:, 0], len(kept), "right")].data)
        write_json(folder / "files.json", {"files": list(self._files)})


def choose_texts(
    run: RunText, tokenizer: Tokenizer, corpus: Corpus | None, tuning: Corpus | None, layout: Layout
) -> tuple[Source, Tokens | None]:
    """The text to store, and the one to tune on. Without the second, the end of the first serves."""

    def may_be_training_text(text: Corpus) -> bool:
        """By its first block, which spares tokenizing all of any other text."""
        with suppress(UserError):  # without the run's corpus, only the checksum can tell
            trained = run.tokens("train")
            starts = encode_blocks(islice(text.blocks(), 1), tokenizer, text.layout)
            return all(np.array_equal(ids, trained.as_stored(0, len(ids))) for ids in starts)
        return True

    def was_trained_on(text: Corpus) -> bool:
        with suppress(UserError):  # it cannot be split, or cannot be read: then indexing it will say why
            is_likely = bool(run.checksums) and may_be_training_text(text)
            return is_likely and tokenize(text, tokenizer).checksum == run.checksums["train"]
        return False

    def training_parts(text: Corpus) -> list[Part]:
        return [text.whole.split(is_strict)[0] for is_strict in (True, False)]

    def holds_both_splits(text: Source) -> bool:
        with suppress(UserError):  # there is no corpus to compare with
            splits = [run.tokens("valid"), run.tokens("train")]
            return all(share_stored(split, text.tokens(), tokenizer) > 0.5 for split in splits)
        return False

    if any(each.layout != layout for each in (corpus, tuning) if each):
        raise UserError("A model indexes the kind of data that it was trained on: plain text, pairs or chats.")
    source, held_out = Source(corpus or run.corpus("train"), tokenizer), tuning
    if corpus and (trained := next(filter(was_trained_on, training_parts(corpus)), None)):
        source, held_out = Source(trained, tokenizer), tuning or Part(trained.whole, "valid", trained.is_strict)
    elif corpus is None or was_trained_on(corpus):
        held_out = tuning or run.corpus("valid")
    elif not tuning and holds_both_splits(source):
        raise UserError(
            f"{corpus.name} holds this run's training and validation text, though it is not quite its corpus. "
            "Leave it out to store the training split alone or, to store all of it, tune on other text with --tune."
        )
    tokens = tokenize(held_out, tokenizer) if held_out else None
    if tuning and tokens and share_stored(tokens, source.tokens(), tokenizer) > 0.5:
        raise UserError("Most of the tuning text is in the text to store, and would find itself. Use other text.")
    return source, tokens
