"""Token ids on the disk, mapped into memory, and the cache that keeps them from one run to the next."""

import hashlib
import json
import mmap
import tempfile
import zlib
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np

from ..console import ProgressBar
from ..errors import UserError
from ..storage import FORMAT, atomic, damaged, locked, read_json, reading, write_json, writing
from .chat_format import ChatFormat, RefusedChat, as_read
from .corpus import Corpus
from .layouts import CHATS, PAIRS, RUNNING_TEXT, Layout
from .reading import END
from .saved_tokenizers import restore_tokenizer
from .tokenizers import Tokenizer

_READING_VERSION = 1  # raise it when the same files and keys come to give other tokens or facts
_RESIDENT_BYTES = 1 << 27  # a larger file is not left in the process's memory


@dataclass
class Tokens:
    """The ids of a text."""

    ids: np.ndarray
    n_unknown: int = 0
    checksum: int = 0
    layout: Layout = RUNNING_TEXT
    mapping: mmap.mmap | None = field(default=None, repr=False)
    parts: np.ndarray | None = None  # for chats: each token's part in its own

    def __len__(self) -> int:
        return len(self.ids)

    def take(self, positions: np.ndarray | slice) -> np.ndarray:
        taken = self.ids[positions].astype(np.int64)
        self.release()
        return taken

    def blocks(self, size: int = 1 << 22, overlap: int = 0) -> Iterator[tuple[int, np.ndarray]]:
        """The start and the ids of each block, which runs `overlap` ids into the next."""
        for start in range(0, len(self), size):
            yield start, self.ids[start : start + size + overlap]
            self.release()

    def as_stored(self, start: int, end: int) -> np.ndarray:
        """A stretch in the form that `encode_blocks` gives."""
        ids = self.ids[start:end]
        return ids if self.parts is None else np.stack([ids, self.parts[start:end]], 1)

    def release(self) -> None:
        """Leave the pages that were read to the system's file cache."""
        if self.mapping and len(self.mapping) > _RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            self.mapping.madvise(mmap.MADV_DONTNEED)


def _write_ids(file: IO[bytes], encoded: Iterator[np.ndarray], tokenizer: Tokenizer, layout: Layout) -> dict[str, Any]:
    dtype = np.min_scalar_type(len(tokenizer) - 1).newbyteorder("<")
    length = n_unknown = checksum = 0
    for ids in encoded:
        content = np.ascontiguousarray(ids, dtype).data
        file.write(content)
        length, checksum = length + len(ids), zlib.crc32(content, checksum)
        n_unknown += tokenizer.count_unknown(ids[:, 0] if layout.has_turns else ids)
    file.flush()
    kind = {"pairs": layout == PAIRS} | ({"chats": True} if layout.has_turns else {})
    return {"dtype": dtype.str, "length": length, "unknown": n_unknown, "checksum": checksum, **kind}


def _mapped(file: IO[bytes], facts: dict[str, Any]) -> Tokens:
    mapping = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if facts["length"] else None
    ids, known = np.frombuffer(mapping or b"", facts["dtype"]), (facts["unknown"], facts["checksum"])
    if facts.get("chats"):
        return Tokens(ids[::2], *known, CHATS, mapping, ids[1::2])
    return Tokens(ids, *known, PAIRS if facts["pairs"] else RUNNING_TEXT, mapping)


def write_tokens(folder: Path, encoded: Iterator[np.ndarray], tokenizer: Tokenizer, layout: Layout) -> None:
    with atomic(folder / "tokens.bin") as partial, partial.open("wb") as file:
        facts = _write_ids(file, encoded, tokenizer, layout)
    write_json(folder / "tokens.json", facts)


def read_tokens(folder: Path, remedy: str) -> Tokens:
    facts, path = read_json(folder / "tokens.json", remedy), folder / "tokens.bin"
    with reading(path, remedy), path.open("rb") as file:
        if path.stat().st_size != facts["length"] * (1 + facts.get("chats", False)) * np.dtype(facts["dtype"]).itemsize:
            raise damaged(path, "it has the wrong size", remedy)
        tokens, checksum = _mapped(file, facts), 0
    for start, block in tokens.blocks():
        checksum = zlib.crc32(tokens.as_stored(start, start + len(block)).data, checksum)
    if checksum != tokens.checksum:
        raise damaged(path, "its checksum does not match", remedy)
    return tokens


def _shown(label: str, corpus: Corpus) -> Iterator[str]:
    with ProgressBar(f"{label} {corpus.name}", corpus.size()) as progress:
        for block in corpus.blocks():
            yield block
            progress.advance(len(block))


def spellable(text: str, tokenizer: Tokenizer) -> str:
    """A vocabulary that was learnt from one text has no token for the end of a document. A line end stands in."""
    return text if tokenizer.end_id is not None else text.replace(END, "\n")


def encode(text: str, tokenizer: Tokenizer, start_token: bool = False) -> np.ndarray:
    """The ids of a text by itself. With `start_token`, something stands before it even if there is no BOS token."""
    start = tokenizer.bos or [tokenizer.start_id] * start_token
    return np.concatenate([np.array(start, np.int32), tokenizer.encode(spellable(text, tokenizer))])


def encode_blocks(blocks: Iterable[str], tokenizer: Tokenizer, layout: Layout) -> Iterator[np.ndarray]:
    if layout.has_turns:
        return ChatFormat(tokenizer).encode_blocks(blocks)
    return tokenizer.encode_blocks((spellable(block, tokenizer) for block in blocks), layout)


def _encoded(corpus: Corpus, tokenizer: Tokenizer, start_token: bool = False) -> Generator[np.ndarray]:
    """Close it when done: it may hold worker processes."""
    if corpus.layout == PAIRS and tokenizer.end_id is None:
        raise UserError(f"The tokenizer {tokenizer.name} has no end token, and pairs need one.")
    if start_token and not tokenizer.bos:
        yield np.array([tokenizer.start_id])
    try:
        yield from encode_blocks(_shown("Tokenizing", corpus), tokenizer, corpus.layout)
    except RefusedChat as error:
        raise UserError(f"{corpus.location_of(error.number)}: {error}") from None


def temporary_tokens(encoded: Iterator[np.ndarray], tokenizer: Tokenizer, layout: Layout) -> Tokens:
    """Ids in a file with no name, which the system removes when they go, however the process ends."""
    with writing(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as file:
        return _mapped(file, _write_ids(file, encoded, tokenizer, layout))


def tokenize(corpus: Corpus, tokenizer: Tokenizer, start_token: bool = False) -> Tokens:
    with closing(_encoded(corpus, tokenizer, start_token)) as encoded:
        return temporary_tokens(encoded, tokenizer, corpus.layout)


class TokenCache:
    """Vocabularies, ids and facts about a corpus, keyed by the content of the text and by the tokenizer.

    Nothing is kept for a user's own function: there is no telling when it has changed.
    """

    def __init__(self, folder: Path | None) -> None:
        self.folder = folder

    def _entry(self, key: Any, last_file: str, build: Callable[[Path], None]) -> tuple[Path, str]:
        assert self.folder is not None
        entry = self.folder / hashlib.sha256(json.dumps([FORMAT, _READING_VERSION, key]).encode()).hexdigest()[:32]
        if not (entry / last_file).exists():
            with locked(entry):
                if not (entry / last_file).exists():  # or another process built it while this one waited
                    build(entry)
        return entry, f"It is only a cache: delete {entry} and run again."

    def facts(self, key: Any, find: Callable[[], dict[str, Any]]) -> dict[str, Any]:
        if self.folder is None:
            return find()
        entry, remedy = self._entry(key, "facts.json", lambda to: write_json(to / "facts.json", find()))
        return read_json(entry / "facts.json", remedy)

    def fit(self, corpus: Corpus, tokenizer: Tokenizer, vocab_size: int | None, min_count: int | None) -> Tokenizer:
        def fitted() -> Tokenizer:
            if not corpus.size():
                raise UserError(f"There is no text to train on: {corpus.name} is empty or too short.")
            blocks = _shown("Learning the vocabulary of", corpus)
            return tokenizer.fit(as_read(blocks) if corpus.layout.has_turns else blocks, vocab_size, min_count)

        if self.folder is None or tokenizer.name == "callable":
            return fitted()
        key = [corpus.identity(), tokenizer.state(), vocab_size, min_count]
        entry, remedy = self._entry(
            key, "tokenizer.json", lambda to: write_json(to / "tokenizer.json", fitted().state())
        )
        return restore_tokenizer(read_json(entry / "tokenizer.json", remedy))

    def tokens(self, corpus: Corpus, tokenizer: Tokenizer) -> Tokens:
        if self.folder is None or tokenizer.name == "callable":
            return tokenize(corpus, tokenizer)
        key = [corpus.identity(), tokenizer.state()]
        with closing(_encoded(corpus, tokenizer)) as encoded:
            entry = self._entry(key, "tokens.json", lambda to: write_tokens(to, encoded, tokenizer, corpus.layout))
        return read_tokens(*entry)
