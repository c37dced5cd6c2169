"""How to decode. One declaration gives the keyword argument, the command's flag and its help."""

import dataclasses
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ..errors import at_least, did_you_mean, one_of, refuse

MAX_ROWS = 100_000


def setting(default: Any, about: str) -> Any:
    return field(default=default, metadata={"about": about})


@dataclass(frozen=True, kw_only=True)
class Settings:
    """The base of each feature's settings, which are checked when they are made."""

    def problems(self) -> Iterable[str | None]:
        return []

    def __post_init__(self) -> None:
        refuse(self.problems())

    @classmethod
    def of(cls, values: dict[str, Any]) -> Self:
        names = [each.name for each in dataclasses.fields(cls)]
        refuse(f"There is no setting {name!r}.{did_you_mean(name, names)}" for name in values if name not in names)
        return cls(**values)

    @classmethod
    def taken_from(cls, values: dict[str, Any]) -> Self:
        """These settings, which are removed from among others."""
        return cls(**{each.name: values.pop(each.name) for each in dataclasses.fields(cls) if each.name in values})


@dataclass(frozen=True, kw_only=True)
class Strategy(Settings):
    """What generation and translation have in common."""

    temperature: float = setting(1.0, "Below 1 is more predictable, and 0 is greedy.")
    top_k: int | None = setting(None, "Keep only this many likeliest tokens.")
    top_p: float | None = setting(None, "Keep the fewest likeliest tokens that have this much probability.")
    min_p: float | None = setting(None, "Drop tokens under this share of the likeliest one's probability.")
    repetition_penalty: float = setting(1.0, "Above 1, tokens that were seen become less likely.")
    no_repeat_ngram: int = setting(0, "Never repeat an n-gram of this many tokens.")
    min_new_tokens: int = setting(0, "Forbid end tokens until there are this many.")
    banned_tokens: Sequence[int | str | range] = setting((), "A token to forbid: its text, #ID or #FIRST-LAST.")
    beams: int = setting(1, "Above 1, search with this many beams and draw nothing at random.")
    length_penalty: float = setting(1.0, "A beam's score is its log-probability over (new tokens) to this power.")
    num_samples: int = setting(1, "Samples for each input or, with beams, how many of the best to give.")
    seed: int | None = setting(None, "Makes the draws repeatable.")
    steps: int | None = setting(None, "Diffusion: the number of steps. By default, one for each token.")
    unmask: str = setting("ancestral", "Diffusion: reveal tokens at random (ancestral) or surest first (confidence).")
    rules: Sequence[Any] = ()

    def problems(self) -> Iterable[str | None]:
        yield from at_least(0, temperature=self.temperature, min_new_tokens=self.min_new_tokens, min_p=self.min_p)
        yield from at_least(0, no_repeat_ngram=self.no_repeat_ngram)
        yield from at_least(1, top_k=self.top_k, beams=self.beams, num_samples=self.num_samples, steps=self.steps)
        yield from one_of(["ancestral", "confidence"], unmask=self.unmask)
        if self.top_p is not None and not 0 < self.top_p <= 1:
            yield f"top_p must be above 0 and at most 1, not {self.top_p}."
        if self.min_p is not None and self.min_p > 1:
            yield f"min_p must be at most 1, not {self.min_p}."
        if not self.repetition_penalty > 0:
            yield f"repetition_penalty must be above 0, not {self.repetition_penalty}."
        if 1 < self.beams < self.num_samples:
            yield f"{self.beams} beams cannot give the {self.num_samples} best results. Use more beams."
        if max(self.beams, self.num_samples) > MAX_ROWS:
            yield f"beams and num_samples are limited to {MAX_ROWS:,}."

    @property
    def n_draws(self) -> int:
        """How many independent samples each input gets. One beam search gives all of its best results."""
        return self.num_samples if self.beams == 1 else 1


@dataclass(frozen=True, kw_only=True)
class Generation(Strategy):
    max_new_tokens: int = setting(200, "The most tokens to generate. A model of documents gets room for a long one.")
    end_tokens: Sequence[int | str | range] | None = setting(
        None, "A token that ends a sample, in place of the model's."
    )
    stop: Sequence[str] = setting((), "A text that ends a sample, and is left out of it.")
    max_memory_length: int | None = setting(None, "See at most this many of the newest tokens.")
    batch_size: int = setting(32, "How many samples, or beam searches, to work on at once.")
    cache: Any = None
    return_cache: bool = False
    attention_mask: Any = None
    position_ids: Any = None
    attention_bias: Any = None

    def problems(self) -> Iterable[str | None]:
        yield from super().problems()
        yield from at_least(0, max_new_tokens=self.max_new_tokens)
        yield from at_least(1, max_memory_length=self.max_memory_length, batch_size=self.batch_size)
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
class Translating(Strategy):
    beams: int = setting(4, "The beam size. When sampling, and with a diffusion model, the default is 1.")
    temperature: float = setting(0.0, "Above 0, draw translations at random.")
    unmask: str = setting("confidence", "Diffusion: reveal tokens at random (ancestral) or surest first (confidence).")
    steps: int | None = setting(16, "Diffusion: the number of steps.")
    source_prefix: str = setting("", "A text to put before each line, such as T5's task.")
    max_len_a: float = setting(2.0, "A translation has at most a · source tokens + b tokens.")
    max_len_b: int = setting(16, "See max_len_a.")
    prefix_size: int = setting(0, "Force the first so many tokens of the reference.")
    skip_long: bool = setting(False, "Give an empty line for a source that is too long, and count it.")
    remove_bpe: str | None = setting(None, "Join the pieces of text that was split with '@@ ' or with '▁'.")
    alignment: bool = False
    replace_unk: Any = False
    history: bool = False
    tokenized_bleu: bool = setting(False, "The text is already tokenized: BLEU splits it at spaces only.")
    bleu_tokenizer: str | None = setting(None, "sacrebleu's, such as 13a, zh or char. By default, by the script.")
    max_tokens: int = setting(2048, "Source tokens in a batch.")
    buffer_size: int = setting(2000, "Lines to read and sort by length at a time.")
    num_shards: int = setting(1, "Split the lines into this many parts.")
    shard_id: int = setting(0, "The part to work on, from 0.")

    def problems(self) -> Iterable[str | None]:
        yield from super().problems()
        yield from at_least(0, max_len_a=self.max_len_a, max_len_b=self.max_len_b, prefix_size=self.prefix_size)
        yield from at_least(1, max_tokens=self.max_tokens, buffer_size=self.buffer_size)
        yield from shard_problems(self.num_shards, self.shard_id)
        yield from piece_mark_problems(self.remove_bpe)
        if self.tokenized_bleu and self.bleu_tokenizer not in (None, "none"):
            yield "tokenized_bleu means bleu_tokenizer=none. Give one of them."


def shard_problems(num_shards: int, shard_id: int) -> Iterable[str]:
    yield from at_least(1, num_shards=num_shards)
    if not 0 <= shard_id < max(num_shards, 1):
        yield f"shard_id must be from 0 to num_shards − 1 = {num_shards - 1}, not {shard_id}."


def piece_mark_problems(mark: str | None) -> Iterable[str]:
    return one_of(["@@", "▁", "sentencepiece"], remove_bpe=mark and mark.strip())


def join_pieces(text: str, mark: str | None) -> str:
    """Undo the splitting of words by subword-nmt (`@@ `) or by SentencePiece (`▁`)."""
    if not mark:
        return text
    if mark.strip() == "@@":
        return (text + " ").replace("@@ ", "").rstrip(" ")
    return text.replace(" ", "").replace("▁", " ").strip()
