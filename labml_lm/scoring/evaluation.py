"""The loss of a model on a corpus, exactly: losses, tokens and bytes are summed apart and divided once."""

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np
import torch

from .. import processes
from ..console import ProgressBar, repeated_note, table
from ..errors import UserError
from ..models.interface import Predictor
from ..text.cache import Tokens, encode
from ..text.loaders import Windows
from ..text.pairs import PairTable
from ..text.reading import left_out_lines
from ..text.tokenizers import Tokenizer
from .continuations import ContinuationScorer, pair_ids
from .rows import Plan, Rows, plan_for, window_for
from .sequences import Score, perplexity, score_sequences, total_of
from .settings import Scoring
from .words import WordScorer, WordStat

VALID_NOISE = 0  # seeds the masks under which a diffusion model is measured


@dataclass
class Evaluation:
    """Losses are in nats per token. For a diffusion model they are upper bounds, and have a standard error."""

    loss: float
    loss_base2: float
    perplexity: float
    bits_per_byte: float | None  # None if the tokens do not tell the text
    tokens: int  # scored
    total_loss: float
    bytes: int
    unknown_tokens: int
    words: int | None
    word_perplexity: float | None
    standard_error: float | None = None
    is_capped: bool = False  # whether `valid_tokens` limited it to a subset
    repeated_share: float | None = None  # of a run's split: what the training text holds word for word
    left_out: list[dict[str, Any]] = field(default_factory=list)  # of the files
    in_datastore: float | None = None  # the share of the text that the datastore holds word for word
    seconds: float = 0.0
    tokens_per_second: float = 0.0
    lines: list[dict[str, Any]] | None = field(default=None, repr=False)
    word_probs: list[tuple[str, float]] | None = field(default=None, repr=False)
    word_stats: list[WordStat] | None = field(default=None, repr=False)

    def __str__(self) -> str:
        bound = "" if self.standard_error is None else " (upper bound)"
        error = "" if self.standard_error is None else f" ± {self.standard_error:.4f}"
        repeated = repeated_note(self.repeated_share)
        rows = [
            (f"loss{bound}", f"{self.loss:.4f}{error} nats, {self.loss_base2:.4f} bits per token{repeated}"),
            (f"perplexity{bound}", f"{self.perplexity:,.2f}"),
            self.word_perplexity and ("word perplexity", f"{self.word_perplexity:,.2f} over {self.words:,} words"),
            self.bits_per_byte and (f"bits per byte{bound}", f"{self.bits_per_byte:.4f}"),
            ("tokens", f"{self.tokens:,}" + " (the subset that valid_tokens allows)" * self.is_capped),
            self.unknown_tokens
            and ("unknown tokens", f"{self.unknown_tokens:,} ({self.unknown_tokens / self.tokens:.2%})"),
            self.in_datastore is not None
            and ("in the datastore", f"{self.in_datastore:.1%} of this text, word for word"),
            ("speed", f"{self.tokens_per_second:,.0f} tokens/s"),
        ]
        return "\n".join([table(row for row in rows if isinstance(row, tuple)), *left_out_lines(self.left_out)])


@dataclass
class Totals:
    """Sums over scored tokens. Shards and processes add up."""

    loss: float = 0.0
    tokens: int = 0
    bytes: int = 0
    unknown: int = 0
    words: int = 0

    def count(self, targets: np.ndarray, tokenizer: Tokenizer) -> None:
        self.tokens += len(targets)
        self.bytes += int(tokenizer.byte_lengths[targets].sum())
        self.unknown += tokenizer.count_unknown(targets)

    def over_processes(self) -> Totals:
        loss, *counts = processes.reduce([self.loss, self.tokens, self.bytes, self.unknown, self.words])
        return Totals(loss, *map(round, counts))

    def bits_per_byte(self, tokenizer: Tokenizer) -> float | None:
        is_exact = tokenizer.keeps_text and not self.unknown and self.bytes
        return self.loss / math.log(2) / self.bytes if is_exact else None

    def result(self, tokenizer: Tokenizer, words: WordScorer | None = None) -> Evaluation:
        loss = self.loss / max(self.tokens, 1)
        stats = words and words.stats is not None and sorted(words.stats.values(), key=lambda stat: -stat.count)
        return Evaluation(
            loss,
            loss / math.log(2),
            perplexity(loss),
            self.bits_per_byte(tokenizer),
            self.tokens,
            self.loss,
            self.bytes,
            self.unknown,
            self.words if words else None,
            perplexity(self.loss / self.words) if self.words else None,
            word_probs=words.probs if words else None,
            word_stats=stats if isinstance(stats, list) else None,
        )


class Evaluator:
    """Scores from left to right. An objective whose model cannot has a subclass."""

    pair_table = PairTable

    def __init__(self, predictor: Predictor, tokenizer: Tokenizer, settings: Scoring, line_end: str = "\n") -> None:
        self.predictor, self.tokenizer, self.settings = predictor, tokenizer, settings
        self.ending = line_end * settings.end_token
        if self.ending and len(encode("a" + line_end, tokenizer)) == len(encode("a", tokenizer)):
            raise UserError(f"`end_token` needs a token for the end of a line, and {tokenizer.name} has none.")
        self.seq_len = window_for(predictor, settings.seq_len)
        Windows(Tokens(np.zeros(0)), self.seq_len, settings.context_window)  # refuses an impossible window now
        self.words = WordScorer(tokenizer, settings.remove_bpe, settings.output_word_probs, settings.output_word_stats)
        self._check_settings()

    def _check_settings(self) -> None:
        """Refuse those that this way of measuring cannot follow."""

    def corpus(
        self, tokens: Tokens, cap: int | None = None, on_batch: Callable[[Rows], None] | None = None
    ) -> Evaluation:
        plan = plan_for(tokens, self.predictor, self.tokenizer.end_id, self.settings, self.pair_table)
        if not len(plan.units):
            raise UserError(f"The text is empty or too short to score: it has {len(tokens)} tokens.")
        subset = plan.units.subset(cap)
        with self.predictor.inference():
            result = self._measure(plan, subset, on_batch)
        result.is_capped = len(subset) < len(plan.units)
        return result

    def _share(self, count: int) -> np.ndarray:
        """Which of so many units this process measures, of this shard."""
        shard = np.array_split(np.arange(count), self.settings.num_shards)[self.settings.shard_id]
        return np.array_split(shard, processes.count())[processes.rank()]

    def _measure(self, plan: Plan, numbers: np.ndarray, on_batch: Callable[[Rows], None] | None) -> Evaluation:
        s, tokens, totals = self.settings, plan.units.tokens, Totals()
        numbers, keeps_order = (
            numbers[self._share(len(numbers))],
            on_batch or s.output_word_probs or s.output_word_stats,
        )
        with ProgressBar("Scoring", len(numbers)) as bar:
            for rows in plan.batches(numbers if keeps_order else plan.by_length(numbers)):
                if not totals.tokens:
                    self.words.restart(tokens.take(rows.positions[:1] - 1).tolist())
                logprobs = self.predictor.score(*rows.read(self.predictor)).cpu().numpy()
                after = rows.positions + 1
                following = np.where(after < len(tokens), tokens.take(np.minimum(after, len(tokens) - 1)), -1)
                self._add(totals, rows.target[rows.target >= 0], following, logprobs)
                if on_batch:
                    on_batch(rows)
                bar.advance(len(rows.data))
        return totals.over_processes().result(self.tokenizer, self.words)

    def _add(self, totals: Totals, targets: np.ndarray, following: np.ndarray, logprobs: np.ndarray) -> None:
        totals.count(targets, self.tokenizer)
        totals.loss -= float(logprobs.sum(dtype=np.float64))
        totals.words += self.words.add(targets, following, logprobs)

    def sequences(self, texts: list[str], banned: torch.Tensor | None = None) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each text's ids, and the log-probabilities of those after the first."""
        s = self.settings
        ids = [encode(text + self.ending, self.tokenizer, s.start_token) for text in texts]
        return list(
            zip(
                ids,
                score_sequences(self.predictor, ids, self.seq_len, s.context_window, s.max_tokens, banned),
                strict=True,
            )
        )

    def continuations(self, texts: list[str], given: Any, banned: torch.Tensor | None = None) -> list[Score]:
        """Each text's score after its context. `given` is one for all, or a list with one for each."""
        contexts = [given] * len(texts) if isinstance(given, str) else given
        if not isinstance(contexts, list | tuple) or [isinstance(each, str) for each in contexts] != [True] * len(
            texts
        ):
            raise UserError(f"`context` must be a text, or a list with one for each of the {len(texts):,} to score.")
        if self.settings.context_window:
            raise UserError("With `context`, as much of it is read as fits. Leave context_window out.")
        s, tokenizer = self.settings, self.tokenizer
        pairs = list(pair_ids([text + self.ending for text in texts], contexts, tokenizer, s.start_token))
        scorer = ContinuationScorer(self.predictor, self.seq_len, s.max_tokens, banned)
        return [
            Score.of(text, np.array(ids, np.int64), logprobs, tokenizer, context, is_greedy)
            for text, (context, ids), (logprobs, is_greedy) in zip(texts, pairs, scorer(pairs), strict=True)
        ]

    def lines(self, lines: Iterable[tuple[int, str]]) -> Evaluation:
        s, totals, found = self.settings, Totals(), []
        shard = islice(lines, s.shard_id, None, s.num_shards)
        share = islice(shard, processes.rank(), None, processes.count())
        while buffer := list(islice(share, 4096)):
            for (number, _), (ids, logprobs) in zip(buffer, self.sequences([text for _, text in buffer]), strict=True):
                self.words.restart(ids[:1].tolist())
                self._add(totals, ids[1:], np.concatenate([ids, [-1]])[2:], logprobs)
                total, count = total_of(logprobs), len(logprobs)
                found.append({"line": number, "logprob": total, "tokens": count, "loss": -total / max(count, 1)})
        result = totals.over_processes().result(self.tokenizer, self.words)
        if not result.tokens and s.num_shards == 1:
            raise UserError("The text is empty or too short to score: no line has two tokens.")
        result.lines = sorted(
            (line for part in processes.gather(found) for line in part), key=lambda line: line["line"]
        )
        return result
