"""What generation gives back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, Self

from ..console import Styled, to_html
from ..escaping import printable


@dataclass
class Sample:
    """`text` and `tokens` leave out the prompt or, for a template, are all of it. Printing shows the prompt too."""

    text: str
    tokens: list[int]
    logprob: float
    token_logprobs: list[float] = field(repr=False)
    prompt: str = ""
    cache: Any = field(default=None, repr=False, compare=False)
    finish_reason: str = "length"  # or end, at an end token; or stop, at a stop string
    parts: Styled = field(default_factory=list, repr=False, compare=False)  # of a template: the given and the filled

    def styled(self) -> Styled:
        return self.parts or [(self.prompt, "subtle"), (self.text, "value")]

    def __str__(self) -> str:
        return printable(self.prompt + self.text)

    def _repr_html_(self) -> str:
        return to_html(self.styled())

    def to_json(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("cache", "parts")}


class Samples(list):
    """Several samples, or several lists of them. A notebook shows their texts."""

    def _repr_html_(self) -> str:
        return "<hr>".join(each._repr_html_() for each in self)


class Piece(str):
    """The text that one step of a stream adds. It is empty while a character is incomplete."""

    tokens: list[int]
    logprobs: list[float]
    finish_reason: str | None = None  # on the last piece, as a `Sample`'s
    cache: Any = None  # and that, with `return_cache`

    @classmethod
    def of(cls, text: str, tokens: Sequence[int], logprobs: Sequence[float]) -> Self:
        piece = cls(text)
        piece.tokens, piece.logprobs = list(tokens), list(logprobs)
        return piece

    @property
    def text(self) -> str:
        return str.__str__(self)


class State(Piece):
    """A diffusion model's whole text after a step. A slot that is still open is a ░, and −1 among the tokens."""
