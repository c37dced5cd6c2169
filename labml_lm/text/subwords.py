"""Tokenizers of the `tokenizers` library: byte-level BPE that is trained here, and those of Hugging Face models."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict
from functools import cached_property, partial
from itertools import chain, pairwise
from typing import Any

import numpy as np
import tokenizers

from ..errors import UserError
from ..pretrained import from_pretrained
from ..workers import in_turns, interruptibly
from .chat_template import ChatTemplate
from .documents import cut_between_words
from .layouts import PAIRS, RUNNING_TEXT, Layout
from .reading import END
from .tokenizers import LITERAL, Tokenizer

DEFAULT_VOCAB_SIZE = 4096
MIN_VOCAB_SIZE = 257  # every byte, and the end of a document
MAX_FITTING_CHARACTERS = 100_000_000  # merges are learnt from this much, which bounds the trainer's memory
_LONGEST_WORD = 32  # in fitting, where a word costs the square of its length. A genome is one word.
_PART_SIZE = 4096  # the library works on the parts of a batch in parallel
_ANCHOR = "0"  # stands for the text before a part. Few vocabularies join a digit to what follows it.
_PROBE = "Two  spaces,\ta Tab;\n\ncafé 語 🙂 !"


def _parts(text: str) -> Iterator[str]:
    """The text in short parts, with each `END` as a part of its own."""
    for document in re.split(f"({END})", text):
        yield from cut_between_words([document], _PART_SIZE) if len(document) > _PART_SIZE else [document]


class Subwords(Tokenizer):
    def __init__(
        self,
        name: str = "bpe",
        backend: Any = None,
        end_id: int | None = None,
        unknown_id: int | None = None,
        adds_bos: bool = False,
        chat_template: ChatTemplate | None = None,
    ) -> None:
        self.name, self.backend, self.end_id, self.unknown_id = name, backend, end_id, unknown_id
        self.itos, self.chat_template = [], chat_template
        if backend is not None:
            backend.no_truncation()
            backend.no_padding()
            backend.encode_special_tokens = False  # as in transformers, "<|im_start|>" in a text is that token
            self.itos = [backend.id_to_token(i) or "" for i in range(max(backend.get_vocab().values()) + 1)]
            special = [each.content for each in backend.get_added_tokens_decoder().values() if each.special]
            self.special_tokens = re.compile(f"({'|'.join(map(re.escape, sorted({END, *special}, reverse=True)))})")
            anchor, comma, both = self._encoded([_ANCHOR, ",", _ANCHOR + ","])
            self._anchor = None if both == anchor + comma else anchor  # most tokenizers need none
            framed = backend.encode(_ANCHOR)
            self.bos = framed.ids[: framed.sequence_ids.index(0)] if adds_bos and anchor else []
            self.keeps_text = self.decode(self.encode(_PROBE).tolist()) == _PROBE

    @classmethod
    def pretrained(cls, name: str, loaded: Any = None, adds_bos: bool = False) -> Subwords:
        """The tokenizer of `hf:NAME`, which transformers may have loaded already.

        `adds_bos` is for a model that reads from left to right. Any other frames each of its inputs by itself.
        """
        loaded = from_pretrained("AutoTokenizer", name) if loaded is None else loaded
        if not hasattr(loaded, "backend_tokenizer") or len(loaded) <= len(loaded.all_special_ids):
            raise UserError(f"{name} has no tokenizer that the `tokenizers` library can run (a tokenizer.json).")
        end_id = loaded.sep_token_id if loaded.eos_token_id is None else loaded.eos_token_id
        unknown_id = None if loaded.unk_token_id == end_id else loaded.unk_token_id
        template = ChatTemplate.of(loaded.chat_template, loaded.special_tokens_map)
        return cls(name, loaded.backend_tokenizer, end_id, unknown_id, adds_bos, template)

    @classmethod
    def restore(cls, state: dict[str, Any]) -> Subwords:
        backend = tokenizers.Tokenizer.from_str(json.dumps(state["backend"]))
        template = ChatTemplate(**state["chat_template"]) if "chat_template" in state else None
        return cls(state["name"], backend, state["end_id"], state["unknown_id"], state["adds_bos"], template)

    def state(self) -> dict[str, Any]:
        backend = self.backend and json.loads(self.backend.to_str())
        ids = {"end_id": self.end_id, "unknown_id": self.unknown_id}
        template = {"chat_template": asdict(self.chat_template)} if self.chat_template else {}
        return {"name": self.name, "backend": backend, **ids, "adds_bos": bool(self.bos), **template}

    def fit(self, blocks: Iterable[str], vocab_size: int | None = None, min_count: int | None = None) -> Tokenizer:
        if self.backend is not None:
            return self
        failures: list[UserError] = []

        def parts() -> Iterator[str]:
            room = MAX_FITTING_CHARACTERS
            try:
                for block in blocks:
                    yield from (part for part in _parts(block) if part != END)
                    # Without spaces, nearly every word is a new one to keep, so less text is enough.
                    if (room := room - len(block) * (1 if block.count(" ") * 30 > len(block) else 10)) <= 0:
                        return
            except UserError as error:  # the library would wrap it beyond recognition
                failures.append(error)

        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        words = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        shortened = tokenizers.pre_tokenizers.FixedLength(_LONGEST_WORD)
        backend.pre_tokenizer = tokenizers.pre_tokenizers.Sequence([words, shortened])
        backend.decoder = tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size or DEFAULT_VOCAB_SIZE,
            min_frequency=min_count or 2,
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            special_tokens=[END],
            show_progress=False,
        )
        interruptibly(partial(backend.train_from_iterator, parts(), trainer))
        backend.pre_tokenizer = words
        if failures:
            raise failures[0]
        return Subwords(self.name, backend, backend.token_to_id(END))

    def _encoded(self, parts: list[str]) -> list[list[int]]:
        return [found.ids for found in self.backend.encode_batch_fast(parts, add_special_tokens=False)]

    def _encoded_in_turn(self, parts: list[str], is_rest: bool) -> list[list[int]]:
        """SentencePiece's kind puts a space before each text, which a part that follows another must not get."""
        if (anchor := self._anchor) is None:
            return self._encoded(parts)
        follows = [is_rest, *(before != END and part != END for before, part in pairwise(parts))]
        found = self._encoded(
            [_ANCHOR * is_following + part for is_following, part in zip(follows, parts, strict=False)]
        )
        return [
            ids
            if not is_following
            else ids[len(anchor) :]
            if ids[: len(anchor)] == anchor
            else self._encoded([part])[0]
            for is_following, part, ids in zip(follows, parts, found, strict=False)
        ]

    def encode_blocks(self, blocks: Iterable[str], layout: Layout = RUNNING_TEXT) -> Iterator[np.ndarray]:
        neighbours = pairwise(chain([END], blocks))
        return in_turns(
            partial(self._ids, block, not before.endswith(END), layout, self.bos) for before, block in neighbours
        )

    def encode(self, text: str, is_rest: bool = False, is_side: bool = False) -> np.ndarray:
        return self._ids(text, is_rest, PAIRS if is_side else RUNNING_TEXT)

    def _ids(self, text: str, is_rest: bool, layout: Layout, bos: Sequence[int] = ()) -> np.ndarray:
        parts = list(_parts(text))
        if self.end_id is None and END in parts:
            raise UserError(f"The tokenizer {self.name} has no end token to stand for a NUL character.")
        if (
            not layout.is_divisible
            and self.end_id is not None
            and (spelt := self.itos[self.end_id]) != END
            and spelt in text
        ):
            # The end token would cut a pair in two, so a "</s>" in it is tokenized in halves, as text.
            inside = re.compile(f"(?<={re.escape(spelt[0])})(?={re.escape(spelt[1:])})")
            parts = [half for part in parts for half in inside.split(part)]
        ids: list[Any] = []
        n_ends, is_first = 0, not is_rest
        for part, part_ids in zip(parts, self._encoded_in_turn(parts, is_rest), strict=True):
            if is_first and part:
                ids += bos
                is_first = False
            if part == END:
                n_ends += 1
                part_ids, is_first = [self.end_id], n_ends % layout.n_texts == 0  # type: ignore[list-item]
            ids += part_ids
        return np.fromiter(ids, np.int32, len(ids))

    def encode_pieces(self, texts: Sequence[Sequence[str]]) -> list[list[np.ndarray]]:
        """A token that lies in two pieces goes to the later one."""
        wholes = ["".join(pieces) for pieces in texts]
        plain = iter(
            self.backend.encode_batch([text for text in wholes if LITERAL not in text], add_special_tokens=False)
        )

        def cut(pieces: Sequence[str], found: Any) -> list[np.ndarray]:
            ends, bounds = [end for _, end in found.offsets], np.cumsum([len(piece) for piece in pieces])
            return np.split(np.array(found.ids, np.int32), np.searchsorted(ends, bounds[:-1], "right"))

        return [
            [self._with_literals(piece, i > 0) for i, piece in enumerate(pieces)]
            if LITERAL in whole
            else cut(pieces, next(plain))
            for pieces, whole in zip(texts, wholes, strict=True)
        ]

    def _with_literals(self, text: str, is_rest: bool) -> np.ndarray:
        parts = enumerate(self.special_tokens.split(text))  # every other one is a special token
        ids = (
            [self.stoi[part]] if i % 2 else self._literal.encode(part.replace(LITERAL, ""), is_rest or i > 0)
            for i, part in parts
        )
        return np.fromiter(chain.from_iterable(ids), np.int32)

    @cached_property
    def _literal(self) -> Subwords:
        """A twin that reads the spelling of a special token as it would any other text."""
        twin = Subwords.restore(self.state())
        twin.backend.encode_special_tokens = True
        return twin

    def decode(self, ids: Sequence[int], separator: str | None = None) -> str:
        ids = [i for i in ids if i != self.end_id and i not in self.bos]
        if separator:
            return separator.join(self.backend.decode([i], skip_special_tokens=False) for i in ids)
        return self.backend.decode(ids, skip_special_tokens=False)

    @cached_property
    def space_id(self) -> int | None:
        return next(
            (self.stoi[mark] for mark in "Ġ▁" if mark in self.stoi and self.spelling(self.stoi[mark]) == " "), None
        )

    def words_of(self, text: str) -> list[str]:
        words = list(re.finditer(r"\S+", text))
        ends = [end for _, end in self.backend.encode(text, add_special_tokens=False).offsets]
        return [next((word[0] for word in words if word.end() >= end), "") for end in ends]

    @cached_property
    def byte_lengths(self) -> np.ndarray:
        if isinstance(self.backend.decoder, tokenizers.decoders.ByteLevel):  # it spells each byte with one character
            lengths = np.array([len(token) for token in self.itos])
        else:
            lengths = np.array([len(re.sub(r"▁|^<0x\w\w>$", " ", token).encode()) for token in self.itos])
        if self.end_id is not None:
            lengths[self.end_id] = len(END)
        lengths[[token for token in self.bos if token != self.end_id]] = 0
        return lengths
