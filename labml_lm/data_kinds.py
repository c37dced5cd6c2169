"""The kinds of training data. Each has its batches, its samples and its changes to a recipe."""

import shlex
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import islice
from typing import Any, ClassVar

import numpy as np

from .decoding.results import Sample
from .errors import UserError
from .language_model import LanguageModel
from .objectives import Objective
from .text.builtin import NAMES
from .text.cache import Tokens
from .text.chat_format import ChatFormat
from .text.dataset import TextDataset
from .text.loaders import Loader, Order, SequentialLoader, ShuffledLoader, ValidLoader
from .text.messages import chats_in
from .text.pairs import PairLoader, PairTable

WINDOW_KEYS = ("dataloader_shuffle_with_replacement", "reshuffle_after")  # which only random windows use
_PAIR_DRAWS = 2000  # for a sampled softmax. A whole batch shares them, and a translation's rivals are rare words.
_FEWEST_DOCUMENTS = 10  # a model that has seen fewer has not learnt how one begins and ends


class DataKind(ABC):
    """The class's own attributes and methods are those that a config needs before there is a text."""

    unit: ClassVar[str]  # what a run counts when it says what it has read
    is_running_text: ClassVar[bool]  # cut into windows of one length, in which every token is a target
    batches: ClassVar[dict[str, Any]]
    defaults: ClassVar[dict[str, Any]] = {}  # whatever the recipe
    without_preset: ClassVar[dict[str, Any]] = {}
    for_other_model: ClassVar[dict[str, Any]] = {}  # which lacks our recipe's weight decay
    unused_keys: ClassVar[Mapping[str, Sequence[str]]] = {}  # by the cause

    def __init__(self, text: TextDataset, objective: type[Objective], is_padded: bool = True) -> None:
        """`is_padded` says whether the model works on the padding of a batch too."""
        self.text, self.objective, self.is_padded = text, objective, is_padded

    @classmethod
    def adapt(cls, recipe: dict[str, Any]) -> dict[str, Any]:
        """A preset, as it suits this kind of data."""
        return recipe

    @classmethod
    def with_batches(cls, recipe: dict[str, Any]) -> dict[str, Any]:
        """A recipe for another kind of data, with batches that suit this one."""
        return recipe | cls.batches

    @staticmethod
    @abstractmethod
    def conflicts(values: Mapping[str, Any]) -> Iterator[str]:
        """The problems with a config's values."""

    @abstractmethod
    def train_loader(self, seq_len: int, batch_size: int, seed: int, order: Order) -> Loader: ...

    @abstractmethod
    def valid_loader(self, seq_len: int, batch_size: int, max_tokens: int, sequential: bool) -> Loader: ...

    @abstractmethod
    def row_length(self, seq_len: int) -> int:
        """The usual number of tokens in a row of a batch."""

    @abstractmethod
    def some_targets(self) -> np.ndarray:
        """Tokens that training will score, from all over the text: enough to tell how common each one is."""

    def document_length(self) -> int:
        """The mean tokens in a document, if samples should be whole documents, and else 0."""
        return 0

    @abstractmethod
    def default_prompt(self) -> str: ...

    @abstractmethod
    def samples(self, lm: LanguageModel, prompt: str, count: int, length: int, **settings: Any) -> list[Sample]: ...

    @staticmethod
    @abstractmethod
    def next_command(run_id: str, prompt: str, document_length: int) -> str:
        """What to try with a finished run."""

    def _tokens(self, split: str, needed: int = 2) -> Tokens:
        if len(tokens := self.text.tokens(split)) < needed:
            remedy = "Use more text, or a smaller seq_len." if split == "train" else "Use more text, or set valid_text."
            raise UserError(
                f"The text is empty or too short: {self.text.corpus(split).name} has {len(tokens)} tokens, "
                f"and needs {needed}. {remedy}"
            )
        return tokens

    def _start_of(self, split: str, n_tokens: int) -> str:
        """The text of a split's first tokens, as far as the first end token."""
        tokenizer = self.text.tokenizer
        ids = self.text.tokens(split).take(slice(len(tokenizer.bos), n_tokens)).tolist()
        ids = ids[: ids.index(tokenizer.end_id)] if tokenizer.end_id in ids else ids
        return tokenizer.decode([token for token in ids if token != tokenizer.unknown_id]).replace("\ufffd", "").strip()


class PlainText(DataKind):
    unit, is_running_text = "document", True
    batches = {"seq_len": 256, "batch_size": 8}  # noqa: RUF012

    @staticmethod
    def conflicts(values: Mapping[str, Any]) -> Iterator[str]:
        if values["valid_source"]:
            yield "valid_source needs source and target."
        if values["text"] is None:
            yield "text cannot be None, unless source and target are files."

    def train_loader(self, seq_len: int, batch_size: int, seed: int, order: Order) -> Loader:
        return ShuffledLoader(self._tokens("train", seq_len + 1), seq_len, batch_size, seed, order)

    def sequential_loader(self, seq_len: int, batch_size: int) -> Loader:
        return SequentialLoader(self._tokens("train", seq_len + 1), seq_len, batch_size)

    def valid_loader(self, seq_len: int, batch_size: int, max_tokens: int, sequential: bool) -> Loader:
        sequential = sequential and self.objective.is_causal  # it pads, and any other model would see that
        return ValidLoader(self._tokens("valid"), seq_len, batch_size, max_tokens, sequential)

    def row_length(self, seq_len: int) -> int:
        return seq_len

    def some_targets(self) -> np.ndarray:
        tokens, n_stretches, length = self.text.tokens("train"), 1024, 4096
        starts = range(0, len(tokens), max(len(tokens) // n_stretches, length))
        return np.concatenate([tokens.take(slice(start, start + length)) for start in starts])

    def document_length(self) -> int:
        count = self.text.report.documents["train"]
        if count < _FEWEST_DOCUMENTS or self.text.tokenizer.end_id is None:
            return 0
        return round(len(self.text.tokens("train")) / count)

    def default_prompt(self) -> str:
        """The start of the training text, up to the end of a word."""
        start = self._start_of("train", 24)
        return start and start[:40].rsplit(maxsplit=1)[0]

    def samples(self, lm: LanguageModel, prompt: str, count: int, length: int, **settings: Any) -> list[Sample]:
        samples = lm.generate(prompt, num_samples=count, max_new_tokens=length, **settings)
        return samples if count > 1 else [samples]

    @staticmethod
    def next_command(run_id: str, prompt: str, document_length: int) -> str:
        if document_length and not prompt:
            return f"labml-lm generate {run_id} --num-samples 5"
        typed = prompt.strip().partition("\n")[0].replace("\\", "\\\\")
        return f"labml-lm generate {run_id} --prompt {shlex.quote(typed)}"


class PairedText(DataKind):
    """Sources and their targets."""

    unit, is_running_text = "pair", False
    batches = {"seq_len": 1024, "batch_size": 64, "mask_skew": 0.0}  # noqa: RUF012
    defaults = {"text": None, "train_loader": "shuffled_train_loader"}  # noqa: RUF012
    without_preset = {"seq_len": 1024}  # noqa: RUF012
    for_other_model = {"dropout": 0.1}  # noqa: RUF012
    unused_keys = {  # noqa: RUF012
        "the batches are not random windows": WINDOW_KEYS,
        "pairs are shuffled in each epoch": ["shuffle_documents"],
    }

    @classmethod
    def adapt(cls, recipe: dict[str, Any]) -> dict[str, Any]:
        """Pairs are short and few, and every layer needs to look at the source."""
        attention = {"n_local_layers": 0, "n_heads": max(recipe["n_heads"], 4), "match_model": False}
        return cls.with_batches(recipe) | attention | {"epochs": 2 * recipe["epochs"]}

    @classmethod
    def with_batches(cls, recipe: dict[str, Any]) -> dict[str, Any]:
        return super().with_batches(recipe) | {"sampled_softmax": _PAIR_DRAWS if recipe.get("sampled_softmax") else 0}

    @staticmethod
    def conflicts(values: Mapping[str, Any]) -> Iterator[str]:
        if values["text"] in NAMES:
            yield f"text={values['text']} has no pairs. With source and target, leave `text` out, or name a table."
        if values["train_loader"] == "sequential_train_loader":
            yield "Pairs do not follow one another, so train_loader cannot be sequential."

    def _table(self, split: str, seq_len: int) -> PairTable:
        self._tokens(split)  # which refuses an empty one
        table = self.text.table(split, self.objective.pair_table)
        table.check_lengths(seq_len, self.text.corpus(split))
        return table

    def train_loader(self, seq_len: int, batch_size: int, seed: int, order: Order) -> Loader:
        return PairLoader(self._table("train", seq_len), batch_size, seed)

    def valid_loader(self, seq_len: int, batch_size: int, max_tokens: int, sequential: bool) -> Loader:
        return PairLoader(self._table("valid", seq_len), batch_size, None, max_tokens)

    def row_length(self, seq_len: int) -> int:
        return int(self._table("train", seq_len).lengths.mean()) + 1

    def some_targets(self) -> np.ndarray:
        batches = islice(PairLoader(self.text.table("train", self.objective.pair_table), 64, seed=0), 128)
        return np.concatenate([target[target >= 0] for _, target in batches])

    def default_prompt(self) -> str:
        """The first source of the validation set."""
        return self._start_of("valid", 1024)

    def samples(self, lm: LanguageModel, prompt: str, count: int, length: int, **settings: Any) -> list[Sample]:
        found = lm.translate(prompt, num_samples=count, beams=1, skip_long=True, **settings).hypotheses
        return [
            Sample(one.text, one.tokens, sum(one.token_logprobs), one.token_logprobs, prompt + " → ") for one in found
        ]

    @staticmethod
    def next_command(run_id: str, prompt: str, document_length: int) -> str:
        return f"labml-lm translate {run_id} SOURCE_FILE"


class ChatData(PairedText):
    """Messages, or pairs as questions and answers. They go through a chat template, and the replies are learnt."""

    unit = "chat"
    batches = without_preset = {"seq_len": "_chat_window", "batch_size": 16}  # noqa: RUF012
    unused_keys = {  # noqa: RUF012
        "the batches are not random windows": WINDOW_KEYS,
        "chats are shuffled in each epoch": ["shuffle_documents"],
    }

    @staticmethod
    def conflicts(values: Mapping[str, Any]) -> Iterator[str]:
        if values["source"] is None and (values["text"] is None or values["text"] in NAMES):
            yield "chat=true needs chats: a table with a `messages` column as `text`, or a source and a target."
        elif values["source"] is not None:
            yield from PairedText.conflicts(values)
        elif values["valid_source"]:
            yield "valid_source needs source and target."
        if values["train_loader"] == "sequential_train_loader" and values["source"] is None:
            yield "Chats do not follow one another, so train_loader cannot be sequential."
        if values["objective"] == "diffusion":
            yield "A reply is written from left to right, so chats cannot train objective=diffusion."

    def train_loader(self, seq_len: int, batch_size: int, seed: int, order: Order) -> Loader:
        return PairLoader(self._table("train", seq_len), batch_size, seed, by_length=self.is_padded)

    def default_prompt(self) -> str:
        """The first question of the validation set."""
        [messages] = chats_in(next(self.text.corpus("valid").passages()).text)
        question = next((each["content"] for each in messages if each["role"] == "user"), "")
        tokenizer = self.text.tokenizer
        return tokenizer.decode([i for i in tokenizer.encode(question)[:200].tolist() if i != tokenizer.unknown_id])

    def samples(self, lm: LanguageModel, prompt: str, count: int, length: int, **settings: Any) -> list[Sample]:
        chat = ChatFormat(self.text.tokenizer)
        ids, ends = chat.prompt([{"role": "user", "content": prompt}]), [chat.end_id]
        found = lm.generate(ids, num_samples=count, max_new_tokens=length, end_tokens=ends, **settings)
        return [replace(sample, prompt=prompt + " → ") for sample in (found if count > 1 else [found])]

    @staticmethod
    def next_command(run_id: str, prompt: str, document_length: int) -> str:
        return f"labml-lm chat {run_id}"
