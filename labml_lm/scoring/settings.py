"""How to evaluate."""

from collections.abc import Iterable
from dataclasses import dataclass

from .. import processes
from ..decoding.settings import Settings, piece_mark_problems, setting, shard_problems
from ..errors import at_least


@dataclass(frozen=True, kw_only=True)
class Reading(Settings):
    """How a corpus is read and cut into windows, to score it or to index it."""

    seq_len: int | None = setting(None, "The window. By default, the model's own.")
    context_window: int = setting(0, "Tokens of each later window that are history, and not scored.")
    max_tokens: int = setting(2048, "Tokens in a batch.")
    encoding: str = setting("utf-8", "The file's encoding, if it has no byte-order mark.")
    text_column: str = setting("text", "The column to read, if the file is a table.")
    source_prefix: str = setting("", "Pairs: a text to put before each source.")

    def problems(self) -> Iterable[str | None]:
        yield from super().problems()
        yield from at_least(1, seq_len=self.seq_len, max_tokens=self.max_tokens)
        yield from at_least(0, context_window=self.context_window)


@dataclass(frozen=True, kw_only=True)
class Scoring(Reading):
    start_token: bool = setting(False, "Put an unscored token in front, so that the first one is scored too.")
    per_line: bool = setting(False, "Score each line alone.")
    remove_bpe: str | None = setting(None, "Count the words of text that was split with '@@ ' or with '▁'.")
    output_word_probs: bool = setting(False, "Give each word with its log-probability.")
    output_word_stats: bool = setting(False, "Give statistics for each word, most frequent first.")
    num_shards: int = setting(1, "Split the work into this many parts.")
    shard_id: int = setting(0, "The part to work on, from 0.")
    draws: int = setting(1, "Diffusion: how many maskings of the text to average.")

    def problems(self) -> Iterable[str | None]:
        yield from super().problems()
        yield from at_least(1, draws=self.draws)
        yield from shard_problems(self.num_shards, self.shard_id)
        yield from piece_mark_problems(self.remove_bpe)
        if processes.count() > 1 and (self.output_word_probs or self.output_word_stats):
            yield "Words are listed by one process. Run this without torchrun."
