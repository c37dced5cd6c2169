"""How a corpus is divided. Reading, splitting and tokenizing go by these traits, and not by the kind of data."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Layout:
    n_texts: int  # in one document, each with an end token after it
    is_divisible: bool  # whether a document may be cut: into blocks, into windows, or between two splits
    has_turns: bool = False  # whether its texts are messages, which a chat template turns into tokens


RUNNING_TEXT = Layout(n_texts=1, is_divisible=True)
PAIRS = Layout(n_texts=2, is_divisible=False)  # a source and its target
CHATS = Layout(n_texts=2, is_divisible=False, has_turns=True)  # what is given, and the replies

GIVEN, REPLY, FIRST = range(3)  # a token's part in its chat. The first is given too.
