"""What `c.text` is: the splits of a corpus, with their vocabulary and their ids."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError, one_of, refuse
from .cache import TokenCache, Tokens
from .corpus import Corpus, Text
from .pairs import PairTable, table_of
from .reading import ReadOptions, Report
from .tokenizers import Tokenizer, Words

SPLITS = ("train", "valid", "test")


class TextDataset:
    """Has the attributes of labml's class of this name. Each is worked out when it is first read."""

    def __init__(
        self,
        corpora: Callable[[], dict[str, Corpus]],
        tokenizer: Tokenizer,
        cache: TokenCache,
        vocab_size: int | None = None,
        min_count: int | None = None,
        widens: bool = False,  # whether a tokenizer that has a vocabulary already takes on this text's tokens too
    ) -> None:
        self._corpora, self._tokenizer, self._cache = corpora, tokenizer, cache
        self._bounds, self._widens = (vocab_size, min_count), widens
        self._tokens: dict[str, Tokens] = {}
        self._tables: dict[tuple[str, type[PairTable]], PairTable] = {}
        self._shares: dict[str, float] = {}

    @classmethod
    def adopt(cls, text: Any) -> TextDataset:
        """A dataset of ours for a user's own, which has labml's attributes."""
        if isinstance(text, cls):
            return text
        if missing := [name for name in ("train", "valid", "itos", "tokenizer") if not hasattr(text, name)]:
            raise UserError(f"The `text` option gave a {type(text).__name__}, which lacks {', '.join(missing)}.")
        splits: dict[str, Corpus] = {s: Text(getattr(text, s), f"text.{s}") for s in SPLITS if getattr(text, s, None)}
        keeps_text = "".join(text.tokenizer(text.train[:10_000])) == text.train[:10_000]
        itos = [text.itos[i] for i in range(len(text.itos))]
        return cls(lambda: splits, Words(text.tokenizer, itos, keeps_text), TokenCache(None))

    @cached_property
    def corpora(self) -> dict[str, Corpus]:
        return self._corpora()

    @cached_property
    def tokenizer(self) -> Tokenizer:
        if self._tokenizer.itos and not self._widens:  # a saved run's, which must open without its corpus
            return self._tokenizer
        return self._cache.fit(self.corpus("train"), self._tokenizer, *self._bounds)

    def corpus(self, split: str) -> Corpus:
        refuse(one_of(SPLITS, split=split))
        if split not in self.corpora:
            raise UserError(f"This run has no {split} split. Set `{split}_text`, or name a file instead.")
        return self.corpora[split]

    def tokens(self, split: str) -> Tokens:
        if split not in self._tokens:
            self._tokens[split] = self._cache.tokens(self.corpus(split), self.tokenizer)
        return self._tokens[split]

    def table(self, split: str, of_pairs: type[PairTable]) -> PairTable:
        """Where a split's pairs or chats lie among its tokens."""
        if (split, of_pairs) not in self._tables:
            self._tables[split, of_pairs] = table_of(self.tokens(split), self.tokenizer.end_id, of_pairs)
        return self._tables[split, of_pairs]

    @cached_property
    def report(self) -> Report:
        """What was read for training and validation."""
        corpora = {split: self.corpus(split) for split in ("train", "valid") if split in self.corpora}

        def find() -> dict[str, Any]:
            return asdict(Report.of({split: corpus.report() for split, corpus in corpora.items()}))

        return Report(**self._cache.facts(["report", [corpus.identity() for corpus in corpora.values()]], find))

    def refuse_unused(self, given: Mapping[str, Any]) -> None:
        """Each of these `ReadOptions` must apply to one of the files."""
        if given and any((whole := self.corpus("train").whole).unused_keys(ReadOptions(**given), self.report)):
            with_test = Report.of({split: corpus.report() for split, corpus in self.corpora.items()})
            refuse(whole.unused_keys(ReadOptions(**given), with_test))

    def repeated_share(self, split: str) -> float:
        """How much of a split stands in the training text, word for word."""
        if split not in self._shares:
            held_out, train = self.corpus(split), self.corpus("train")
            key = ["repeated", held_out.identity(), train.identity()]
            self._shares[split] = self._cache.facts(key, lambda: {"share": held_out.share_in(train)})["share"]
        return self._shares[split]

    def digest(self, split: str) -> str:
        """A hash of a split's text, however it was saved."""
        corpus = self.corpus(split)
        return self._cache.facts(["digest", corpus.identity()], lambda: {"digest": corpus.digest()})["digest"]

    def release(self) -> None:
        """Let go of the text, once its tokens are on the disk."""
        for corpus in self.corpora.values():
            corpus.whole.release()

    def tokenized(self) -> dict[str, Tokens]:
        """The splits that have been read so far."""
        return dict(self._tokens)

    def text_to_i(self, text: str) -> Tensor:
        return torch.from_numpy(self.tokenizer.encode(text)).long()

    @property
    def itos(self) -> list[str]:
        return self.tokenizer.itos

    @property
    def stoi(self) -> dict[str, int]:
        return self.tokenizer.stoi

    @property
    def n_tokens(self) -> int:
        return len(self.tokenizer)

    @cached_property
    def train(self) -> str:
        return self.corpus("train").text()

    @cached_property
    def valid(self) -> str:
        return self.corpus("valid").text()

    @cached_property
    def test(self) -> str:
        return self.corpus("test").text() if "test" in self.corpora else ""

    def __repr__(self) -> str:
        sizes = ", ".join(f"{len(tokens):,} {split} tokens" for split, tokens in self._tokens.items())
        return f"TextDataset({sizes})"


@dataclass
class RunText:
    """The corpus that a model was trained on, if it has one. A split that has changed since is refused."""

    dataset: TextDataset | None = None
    checksums: dict[str, int] = field(default_factory=dict)  # of the splits' tokens, as they were in training
    repeated_shares: dict[str, float] = field(default_factory=dict)  # those that training worked out
    read_keys: Mapping[str, Any] = field(default_factory=dict)  # the `ReadOptions` that were changed on loading

    def tokens(self, split: str) -> Tokens:
        if self.dataset is None:
            raise UserError("This model has no corpus of its own. Name a file.")
        self.dataset.refuse_unused(self.read_keys)
        tokens = self.dataset.tokens(split)
        if self.checksums.get(split, tokens.checksum) != tokens.checksum:
            name = self.dataset.corpus(split).name
            raise UserError(
                f"The run's corpus has changed since it was trained ({name}), or other keys or an older version "
                "read it in another way. Name a file instead."
            )
        return tokens

    def repeated_share(self, split: str) -> float:
        assert self.dataset is not None
        return self.repeated_shares[split] if split in self.repeated_shares else self.dataset.repeated_share(split)

    def corpus(self, split: str) -> Corpus:
        self.tokens(split)
        assert self.dataset is not None
        return self.dataset.corpus(split)
