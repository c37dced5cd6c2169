"""Words from tokens: a word's log-probability is the sum of its pieces'."""

from dataclasses import dataclass

import numpy as np

from ..decoding.settings import join_pieces
from ..errors import UserError
from ..escaping import one_line
from ..text.tokenizers import Tokenizer, Words


@dataclass
class WordStat:
    word: str
    count: int = 0
    logprob: float = 0.0
    is_split: bool = False
    next_logprob: float = 0.0  # summed over the words that follow this one
    next_count: int = 0

    def __str__(self) -> str:
        cells = [self.count, f"{self.logprob:.4f}", self.is_split, f"{self.next_logprob:.4f}", self.next_count]
        return "\t".join([one_line(self.word), *map(str, cells)])


class WordScorer:
    """Takes scored tokens in order. White space between words counts towards the word after it."""

    def __init__(self, tokenizer: Tokenizer, remove_bpe: str | None, keeps_probs: bool, keeps_stats: bool) -> None:
        self.is_word_level = isinstance(tokenizer, Words) and not tokenizer.keeps_text
        if remove_bpe and not self.is_word_level:
            raise UserError("remove_bpe is for text that is already in pieces, under tokenizer=whitespace.")
        self.tokenizer, self.mark = tokenizer, remove_bpe
        self.probs: list[tuple[str, float]] | None = [] if keeps_probs else None
        self.stats: dict[str, WordStat] | None = {} if keeps_stats else None
        # For each id: has it been looked at, is it blank, does it begin with a break, and does it end with one.
        self._kinds = np.zeros((len(tokenizer) + 1, 4), bool)
        self._kinds[-1] = True  # −1 is what follows the last token
        self.restart([])

    def restart(self, unscored: list[int]) -> None:
        """Begin a sequence, of which the first tokens have no score."""
        self._pieces: list[int] = []
        self._first, self._logprob = unscored, 0.0
        self._previous: WordStat | None = None

    def _kind(self, token: int) -> tuple[bool, bool, bool]:
        if token == self.tokenizer.end_id:
            return True, True, True
        if not self.is_word_level:
            text = self.tokenizer.spelling(token)
            return text.isspace(), text[:1].isspace(), text[-1:].isspace()
        text = self.tokenizer.itos[token]
        if not self.mark or text == "\n":
            return False, True, True
        return (False, False, not text.endswith("@@")) if "@" in self.mark else (text == "▁", text[0] == "▁", False)

    def _ends(self, ids: np.ndarray, following: np.ndarray) -> np.ndarray:
        """Which tokens are the last piece of a word."""
        seen = np.unique(np.concatenate([ids, following]))
        for token in seen[~self._kinds[seen, 0]].tolist():
            self._kinds[token] = True, *self._kind(token)
        return ~self._kinds[ids, 1] & (self._kinds[ids, 3] | self._kinds[following, 2])

    def add(self, ids: np.ndarray, following: np.ndarray, logprobs: np.ndarray) -> int:
        """Take tokens, each with the one after it. Returns how many words they end."""
        ends = self._ends(ids, following)
        if self._first and len(ids):
            self._pieces = [] if self._ends(np.array(self._first[-1:]), ids[:1])[0] else list(self._first)
            self._first = []
        if self.probs is not None or self.stats is not None:
            for token, logprob, is_end in zip(ids.tolist(), logprobs.tolist(), ends.tolist(), strict=True):
                self._pieces.append(token)
                self._logprob += logprob
                if is_end:
                    self._close_word()
        return int(ends.sum())

    def _close_word(self) -> None:
        text = join_pieces(self.tokenizer.decode(self._pieces), self.mark)
        word = text.strip() or "\n"
        if self.probs is not None:
            self.probs.append((word, self._logprob))
        if self.stats is not None:
            stat = self.stats.setdefault(word, WordStat(word))
            stat.count, stat.logprob = stat.count + 1, stat.logprob + self._logprob
            stat.is_split |= int((~self._kinds[self._pieces, 1]).sum()) > 1
            if self._previous:
                self._previous.next_logprob += self._logprob
                self._previous.next_count += 1
            self._previous = stat
        self._pieces, self._logprob = [], 0.0
