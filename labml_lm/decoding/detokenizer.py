"""Tokens to text, piece by piece."""

from collections.abc import Sequence

from ..text.tokenizers import Tokenizer

_CONTEXT = 6  # tokens: enough for the longest character, and for the space that depends on the token before


class Detokenizer:
    """Holds back half a character, and what may become a stop string, so that the pieces join to the whole text."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        before: Sequence[int],
        separator: str | None = None,
        stop: Sequence[str] = (),
        is_spaced: bool = False,  # whether the prompt has shown the space with which the first token begins
    ) -> None:
        self.tokenizer, self.separator, self.stop, self.is_spaced = tokenizer, separator, stop, is_spaced
        self.shown = self._tail(before)
        self.waiting: list[int] = []
        self.held = ""

    def _tail(self, ids: Sequence[int]) -> list[int]:
        """The last tokens, from the start of a character: after half of one, some decoders spoil all that follows."""
        tail = list(ids[-_CONTEXT:])
        while self.tokenizer.decode(tail).startswith("\ufffd"):
            del tail[0]
        return tail

    def push(self, ids: Sequence[int], is_last: bool = False) -> str:
        self.waiting += ids
        text = self.tokenizer.decode(self.shown + self.waiting, self.separator)
        if text.endswith("\ufffd") and not is_last:
            return ""
        text = self.held + text[len(self.tokenizer.decode(self.shown, self.separator)) :]
        text, self.is_spaced = text.removeprefix(" " * self.is_spaced), False
        self.shown, self.waiting = self._tail(self.shown + self.waiting), []
        cuts = [text.index(stop) for stop in self.stop if stop in text]
        if not is_last:
            cuts += [len(text) - n for stop in self.stop for n in range(1, len(stop)) if text.endswith(stop[:n])]
        cut = min(cuts, default=len(text))
        self.held = text[cut:]
        return text[:cut]
