"""How to decode."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from ..errors import one_of
from ..settings import Settings, setting

MAX_ROWS = 100_000
_UNMASK = "Diffusion: reveal tokens at random (ancestral) or surest first (confidence)."
_UNMASK_ORDERS = ("ancestral", "confidence")


def piece_mark_problem(mark: str) -> str | None:
    return next(iter(one_of(["@@", "▁", "sentencepiece"], remove_bpe=mark.strip() if mark else None)), None)


@dataclass(frozen=True, kw_only=True)
class Sharding(Settings):
    num_shards: int = setting(1, "Split the work into this many parts.", minimum=1)
    shard_id: int = setting(0, "The part to work on, from 0.")

    def conflicts(self) -> Iterable[str | None]:
        yield from super().conflicts()
        if not 0 <= self.shard_id < self.num_shards:
            yield f"shard_id must be from 0 to num_shards − 1 = {self.num_shards - 1}, not {self.shard_id}."


@dataclass(frozen=True, kw_only=True)
class Strategy(Settings):
    """What generation and translation have in common."""

    temperature: float = setting(1.0, "Below 1 is more predictable, and 0 is greedy.", minimum=0)
    top_k: int | None = setting(None, "Keep only this many likeliest tokens.", minimum=1)
    top_p: float | None = setting(
        None, "Keep the fewest likeliest tokens that have this much probability.", above=0, maximum=1
    )
    min_p: float | None = setting(
        None, "Drop tokens under this share of the likeliest one's probability.", minimum=0, maximum=1
    )
    repetition_penalty: float = setting(1.0, "Above 1, tokens that were seen become less likely.", above=0)
    no_repeat_ngram: int = setting(0, "Never repeat an n-gram of this many tokens.", minimum=0)
    min_new_tokens: int = setting(0, "Forbid end tokens until there are this many.", minimum=0)
    banned_tokens: Sequence[int | str | range] = setting((), "A token to forbid: its text, #ID or #FIRST-LAST.")
    beams: int = setting(
        1, "Above 1, search with this many beams and draw nothing at random.", minimum=1, maximum=MAX_ROWS
    )
    length_penalty: float = setting(1.0, "A beam's score is its log-probability over (new tokens) to this power.")
    num_samples: int = setting(
        1, "Samples for each input or, with beams, how many of the best to give.", minimum=1, maximum=MAX_ROWS
    )
    seed: int | None = setting(None, "Makes the draws repeatable.")
    steps: int | None = setting(None, "Diffusion: the number of steps. By default, one for each token.", minimum=1)
    unmask: str = setting("ancestral", _UNMASK, choices=_UNMASK_ORDERS)
    rules: Sequence[Any] = ()

    def conflicts(self) -> Iterable[str | None]:
        yield from super().conflicts()
        if 1 < self.beams < self.num_samples:
            yield f"{self.beams} beams cannot give the {self.num_samples} best results. Use more beams."

    @property
    def n_draws(self) -> int:
        """How many independent samples each input gets. One beam search gives all of its best results."""
        return self.num_samples if self.beams == 1 else 1


@dataclass(frozen=True, kw_only=True)
class Generation(Strategy):
    max_new_tokens: int = setting(
        200, "The most tokens to generate. A model of documents gets room for a long one.", minimum=0
    )
    end_tokens: Sequence[int | str | range] | None = setting(
        None, "A token that ends a sample, in place of the model's."
    )
    stop: Sequence[str] = setting((), "A text that ends a sample, and is left out of it.")
    max_memory_length: int | None = setting(None, "See at most this many of the newest tokens.", minimum=1)
    batch_size: int = setting(32, "How many samples, or beam searches, to work on at once.", minimum=1)
    cache: Any = None
    return_cache: bool = False
    attention_mask: Any = None
    position_ids: Any = None
    attention_bias: Any = None

    def conflicts(self) -> Iterable[str | None]:
        yield from super().conflicts()
        if not all(self.stop_strings):
            yield "A stop string cannot be empty."

    @property
    def stop_strings(self) -> Sequence[str]:
        return [self.stop] if isinstance(self.stop, str) else self.stop

    @property
    def stop_tokens(self) -> int:
        """The most tokens that a stop string can touch."""
        return max((len(text.encode()) + 2 for text in self.stop_strings), default=0)


@dataclass(frozen=True, kw_only=True)
class Chatting(Generation):
    temperature: float = setting(0.7, "Below 1 is more predictable, and 0 is greedy.", minimum=0)
    max_new_tokens: int = setting(1024, "The most tokens in a reply, as far as the window has room.", minimum=1)

    def conflicts(self) -> Iterable[str | None]:
        yield from super().conflicts()
        if self.num_samples > 1:
            yield "A chat has one reply. For another, call it again."
        for name in ("cache", "return_cache", "attention_mask", "position_ids", "attention_bias"):
            if getattr(self, name) is not getattr(Generation, name):
                yield f"`{name}` is a setting of `generate`, not of `chat`."


@dataclass(frozen=True, kw_only=True)
class Translating(Sharding, Strategy):
    beams: int = setting(
        4, "The beam size. When sampling, and with a diffusion model, the default is 1.", minimum=1, maximum=MAX_ROWS
    )
    temperature: float = setting(0.0, "Above 0, draw translations at random.", minimum=0)
    unmask: str = setting("confidence", _UNMASK, choices=_UNMASK_ORDERS)
    steps: int | None = setting(16, "Diffusion: the number of steps.", minimum=1)
    source_prefix: str = setting("", "A text to put before each line, such as T5's task.")
    max_len_a: float = setting(2.0, "A translation has at most a · source tokens + b tokens.", minimum=0)
    max_len_b: int = setting(16, "See max_len_a.", minimum=0)
    prefix_size: int = setting(0, "Force the first so many tokens of the reference.", minimum=0)
    skip_long: bool = setting(False, "Give an empty line for a source that is too long, and count it.")
    remove_bpe: str | None = setting(
        None, "Join the pieces of text that was split with '@@ ' or with '▁'.", check=piece_mark_problem
    )
    alignment: bool = False
    replace_unk: Any = False
    history: bool = False
    tokenized_bleu: bool = setting(False, "The text is already tokenized: BLEU splits it at spaces only.")
    bleu_tokenizer: str | None = setting(None, "sacrebleu's, such as 13a, zh or char. By default, by the script.")
    max_tokens: int = setting(2048, "Source tokens in a batch.", minimum=1)
    buffer_size: int = setting(2000, "Lines to read and sort by length at a time.", minimum=1)

    def conflicts(self) -> Iterable[str | None]:
        yield from super().conflicts()
        if self.tokenized_bleu and self.bleu_tokenizer not in (None, "none"):
            yield "tokenized_bleu means bleu_tokenizer=none. Give one of them."


def join_pieces(text: str, mark: str | None) -> str:
    """Undo the splitting of words by subword-nmt (`@@ `) or by SentencePiece (`▁`)."""
    if not mark:
        return text
    if mark.strip() == "@@":
        return (text + " ").replace("@@ ", "").rstrip(" ")
    return text.replace(" ", "").replace("▁", " ").strip()
