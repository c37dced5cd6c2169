"""Tokenizers that work on characters, bytes and words. Those that work on pieces of words are in `subwords`."""

import re
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property, partial
from itertools import count, tee
from typing import Any

import numpy as np

from ..errors import UserError
from ..pretrained import is_pretrained
from ..workers import in_parallel
from .chat_template import ChatTemplate
from .layouts import RUNNING_TEXT, Layout
from .reading import END

UNKNOWN = "<unk>"
LITERAL = "\ud800"  # inside the spelling of a special token, makes it plain text. No text holds half a character.
Split = Callable[[str], Iterable[str]]


class Tokenizer(ABC):
    """Text to ids and back. Called on a text, it gives the tokens as strings, as labml's tokenizers do."""

    name: str
    itos: list[str]  # empty until it is fitted
    keeps_text = True  # whether the ids of known tokens tell the text exactly
    can_widen = False  # whether `fit` adds to a vocabulary. Bytes and subwords can spell any text as they are.
    bos: Sequence[int] = ()  # the beginning-of-sequence token, if one goes before each text and each document
    chat_template: ChatTemplate | None = None  # a pretrained tokenizer's own
    special_tokens = re.compile(f"({END})")  # their spellings

    @abstractmethod
    def encode(self, text: str, is_rest: bool = False, is_side: bool = False) -> np.ndarray:
        """`is_rest` is for a text that goes on from another, and `is_side` for a pair's source or target."""

    def encode_blocks(self, blocks: Iterable[str], layout: Layout = RUNNING_TEXT) -> Iterator[np.ndarray]:
        """The ids of each block of a corpus, with the BOS token before each document."""
        return map(self.encode, blocks)

    def encode_pieces(self, texts: Sequence[Sequence[str]]) -> list[list[np.ndarray]]:
        """The ids of each piece of each text. Together they are those of the whole text."""
        return [[self.encode(piece) for piece in pieces] for pieces in texts]

    def fit(self, blocks: Iterable[str], vocab_size: int | None = None, min_count: int | None = None) -> Tokenizer:
        """A tokenizer of this kind with the vocabulary of a text. The tokens that this one has keep their ids."""
        return self

    def state(self) -> dict[str, Any]:
        """All that defines this tokenizer, as JSON."""
        return {"name": self.name, "tokens": self.itos}

    def __call__(self, text: str) -> list[str]:
        return [self.itos[i] for i in self.encode(text)]

    def __len__(self) -> int:
        return len(self.itos)

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return self.name

    @cached_property
    def stoi(self) -> dict[str, int]:
        return {token: i for i, token in enumerate(self.itos)}

    @cached_property
    def unknown_id(self) -> int | None:
        return self.stoi.get(UNKNOWN)

    @cached_property
    def end_id(self) -> int | None:
        return self.stoi.get(END)

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        """How many bytes of UTF-8 each token stands for."""
        return np.array([len(token.encode()) for token in self.itos])

    @cached_property
    def start_id(self) -> int:
        """What stands before a text that has nothing before it: the BOS token, a document's end, or a line's."""
        candidates = [*self.bos, self.end_id, self.stoi.get("\n"), self.unknown_id]
        return next((i for i in candidates if i is not None), 0)

    def count_unknown(self, ids: np.ndarray) -> int:
        return 0 if self.unknown_id is None else int(np.count_nonzero(ids == self.unknown_id))

    def spelling(self, token: int) -> str:
        """A token's text as it stands after another token, with any space that comes between them."""
        return self.decode([self.start_id, token, token])[len(self.decode([self.start_id, token])) :]

    def decode(self, ids: Sequence[int], separator: str | None = None) -> str:
        """The text of the ids, with `separator` between tokens if one is given. `END` has no text."""
        return (separator or "").join(self.itos[i] for i in ids if i != self.end_id)

    def encode_prompt(self, text: str, is_rest: bool = False) -> list[int]:
        """Like `encode`, but text that the vocabulary cannot spell is refused."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UserError(f"The prompt {text[:60]!r} holds bytes that are not valid text.") from None
        if not is_pretrained(self.name):  # then it has never seen a CR LF
            text = text.replace("\r\n", "\n")
        return self.encode(text, is_rest).tolist()

    @cached_property
    def space_id(self) -> int | None:
        """The token of a lone space, in a vocabulary whose words carry the space before them."""
        return None

    def words_of(self, text: str) -> list[str]:
        """For each token of a text, the word that it comes from, also where the vocabulary lacks it."""
        return self(text)

    def line_starts(self, text: str, ids: np.ndarray) -> np.ndarray:
        """For each line of a text after the first, the index of its first token in `ids`."""
        ends = np.flatnonzero(self._newlines[ids])
        return np.repeat(ends + 1, self._newlines[ids[ends]])

    @cached_property
    def _newlines(self) -> np.ndarray:
        return np.array([self.decode([i]).count("\n") for i in range(len(self))])


def _vocabulary(counts: dict[str, int], known: list[str], vocab_size: int | None, min_count: int) -> list[str]:
    """The commonest tokens in sorted order, and then the unknown token. Or the known tokens, and then the new ones."""
    taken = {END, UNKNOWN, *known}
    ends = [END] if END in counts and END not in known else []
    common = [token for token, n_seen in counts.items() if n_seen >= min_count and token not in taken]
    common.sort(key=lambda token: (-counts[token], token))
    if not common and not known:
        raise UserError(f"The training text is too short or empty: no token in it occurs min_count={min_count} times.")
    new = [*ends, *sorted(common[: vocab_size and max(vocab_size - len(ends) - (len(known) or 1), 0)])]
    return [*known, *new] if known else [*new, UNKNOWN]


def _code_points(text: str) -> np.ndarray:
    if text.isascii():
        return np.frombuffer(text.encode(), np.uint8)
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def _counts(codes: np.ndarray) -> np.ndarray:
    """`np.bincount`, which takes half the time for bytes if it counts them two at a time."""
    if codes.itemsize > 1:
        return np.bincount(codes)
    even = len(codes) // 2 * 2
    pairs = np.bincount(codes[:even].view(np.uint16), minlength=1 << 16).reshape(256, 256)
    return pairs.sum(0) + pairs.sum(1) + np.bincount(codes[even:], minlength=256)


class Characters(Tokenizer):
    name, can_widen = "character", True

    def __init__(self, tokens: Sequence[str] = ()) -> None:
        self.itos = list(tokens)

    def __call__(self, text: str) -> list[str]:
        return list(text)

    def fit(self, blocks: Iterable[str], vocab_size: int | None = None, min_count: int | None = None) -> Tokenizer:
        counts = np.zeros(0x110000, np.int64)
        for block in blocks:
            found = _counts(_code_points(block))
            counts[: len(found)] += found
        seen = {chr(code): int(counts[code]) for code in np.flatnonzero(counts)}
        return Characters(_vocabulary(seen, self.itos, vocab_size, min_count or 1))

    @cached_property
    def _ids(self) -> np.ndarray:
        """The id of each code point. The last entry stands for all higher ones."""
        codes = {ord(token): i for i, token in enumerate(self.itos) if token != UNKNOWN}
        ids = np.full(max(codes) + 2, self.unknown_id, np.int32)
        ids[list(codes)] = list(codes.values())
        return ids

    @cached_property
    def _byte_ids(self) -> bytes:
        return bytes(self._ids.take(range(256), mode="clip").tolist())

    def encode(self, text: str, is_rest: bool = False, is_side: bool = False) -> np.ndarray:
        if text.isascii() and len(self) <= 256:  # quicker than numpy's lookup
            return np.frombuffer(text.encode().translate(self._byte_ids), np.uint8).astype(np.int32)
        return self._ids.take(_code_points(text), mode="clip")

    def encode_prompt(self, text: str, is_rest: bool = False) -> list[int]:
        if missing := sorted(set(text.replace("\r\n", "\n")) - self.stoi.keys()):
            names = ", ".join(f"{character!r} (U+{ord(character):04X})" for character in missing[:10])
            raise UserError(
                f"The prompt has {names}, which the vocabulary lacks because the training text does. "
                "Leave that out, or train with tokenizer=byte or tokenizer=bpe, which can spell anything."
            )
        return super().encode_prompt(text)


class Bytes(Tokenizer):
    name = "byte"

    def __init__(self) -> None:
        self.itos = [bytes([byte]).decode("ascii", "backslashreplace") for byte in range(256)]
        self.byte_lengths = np.ones(256, np.int64)

    def encode(self, text: str, is_rest: bool = False, is_side: bool = False) -> np.ndarray:
        return np.frombuffer(text.encode(), np.uint8).astype(np.int32)

    def decode(self, ids: Sequence[int], separator: str | None = None) -> str:
        return (separator or "").join(bytes(i for i in ids if i).decode(errors="replace"))


def basic_english(text: str) -> list[str]:
    """The tokens of torchtext's tokenizer of this name. The order of the replacements matters."""
    text = text.lower().replace("'", " ' ").replace('"', "").replace(".", " . ").replace("<br />", " ")
    for mark in ",()!?":
        text = text.replace(mark, f" {mark} ")
    return text.replace(";", " ").replace(":", " ").split()


def whitespace(text: str) -> list[str]:
    """Words, and a token for each line end, as in the papers on the Penn Treebank."""
    return re.findall(r"\S+|\n", text)


def _cut(split: Split, text: str) -> list[str]:
    tokens: list[str] = []
    for document in text.split(END):
        tokens += split(document)
        tokens.append(END)
    return tokens[:-1]


def _numbered(split: Split, text: str) -> tuple[list[str], np.ndarray]:
    """A text's distinct tokens, and the text as indices into them. It needs no vocabulary, so any process can do it."""
    tokens, numbers = _cut(split, text), defaultdict[str, int](count().__next__)
    if tokens and not isinstance(tokens[0], str):
        raise UserError(f"A tokenizer must return strings, but this one gave {tokens[0]!r}.")
    indices = np.fromiter(map(numbers.__getitem__, tokens), np.int32, len(tokens))
    return list(numbers), indices


class Words(Tokenizer):
    """The tokens that a function cuts a text into."""

    can_widen = True

    def __init__(self, split: Split, tokens: Sequence[str] = (), keeps_text: bool = False) -> None:
        self.split, self.itos, self.keeps_text = split, list(tokens), keeps_text
        self.name = split.__name__ if split in (basic_english, whitespace) else "callable"

    def __call__(self, text: str) -> list[str]:
        return _cut(self.split, text)

    def fit(self, blocks: Iterable[str], vocab_size: int | None = None, min_count: int | None = None) -> Tokenizer:
        counts: Counter[str] = Counter()
        keeps_text = self.keeps_text if self.itos else self.name == "callable"
        blocks, texts = tee(blocks)
        for (words, indices), text in zip(self._numbered_blocks(blocks), texts, strict=True):
            counts.update(dict(zip(words, np.bincount(indices).tolist(), strict=True)))
            keeps_text = keeps_text and "".join(map(words.__getitem__, indices.tolist())) == text
        # Words that occur once train the unknown token, unless the text has marked its own rare words.
        default_min_count = 1 if keeps_text or UNKNOWN in counts else 2
        tokens = _vocabulary(counts, self.itos, vocab_size, min_count or default_min_count)
        return Words(self.split, tokens, keeps_text)

    def state(self) -> dict[str, Any]:
        probe = {"probe": self.probe()} if self.name == "callable" else {}
        return {**super().state(), "keeps_text": self.keeps_text, **probe}

    def probe(self) -> list[int] | None:
        """The ids of a text made from the vocabulary, by which a change in a user's function shows."""
        words = [word for word in self.itos[:: len(self.itos) // 40 + 1] if word not in (END, UNKNOWN)]
        text = " ".join(words) + "\n" + "".join(words).title() + ". It's 10,5!"
        try:
            first, second = ([self.stoi.get(word, -1) for word in self.split(text)] for _ in range(2))
        except Exception:  # it may take only its own kind of text
            return None
        return first if first == second else None

    def encode(self, text: str, is_rest: bool = False, is_side: bool = False) -> np.ndarray:
        return self._ids(*_numbered(self.split, text))

    def encode_blocks(self, blocks: Iterable[str], layout: Layout = RUNNING_TEXT) -> Iterator[np.ndarray]:
        return (self._ids(*found) for found in self._numbered_blocks(blocks))

    def _numbered_blocks(self, blocks: Iterable[str]) -> Iterator[tuple[list[str], np.ndarray]]:
        work = partial(_numbered, self.split)
        return map(work, blocks) if self.name == "callable" else in_parallel(work, blocks)  # a user's may keep state

    def _ids(self, words: list[str], indices: np.ndarray) -> np.ndarray:
        find, unknown = self.stoi.get, self.unknown_id
        ids = [find(word, unknown) for word in words]
        if unknown is None and None in ids:  # a vocabulary that a user's own dataset made
            raise UserError(f"The vocabulary lacks {words[ids.index(None)]!r}, and it has no {UNKNOWN} token.")
        return np.array(ids, np.int32)[indices]

    def decode(self, ids: Sequence[int], separator: str | None = None) -> str:
        if separator is not None or self.keeps_text:
            return super().decode(ids, separator)
        return re.sub(" ?\n ?", "\n", super().decode(ids, " "))

    def line_starts(self, text: str, ids: np.ndarray) -> np.ndarray:
        if self.keeps_text or "\n" in self.stoi:
            return super().line_starts(text, ids)
        return np.cumsum([len(self(line)) for line in text.split("\n")[:-1]], dtype=np.int64)
