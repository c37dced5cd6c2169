"""Replying to a chat, through the one decoder: what of the history fits the window, and what is read already."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from ..console import to_html
from ..errors import UserError, located
from ..escaping import printable
from ..text.chat_format import ChatFormat
from ..text.messages import Message, checked_messages
from .decoder import Memory
from .generator import Generator
from .results import Piece
from .settings import Chatting


class Reply(Piece):
    """The assistant's message, as a string. `messages` is the chat with this at its end, to go on from."""

    finish_reason: str  # as a `Sample`'s
    messages: list[Message]

    def _repr_html_(self) -> str:
        return to_html([(printable(self.text), "value")])

    def to_json(self) -> dict[str, Any]:
        return {"reply": self.text} | {name: getattr(self, name) for name in ("tokens", "finish_reason", "messages")}


def _as_message(given: Any) -> Any:
    role = "assistant" if isinstance(given, Reply) else "user"
    return {"role": role, "content": given} if isinstance(given, str) else given


def as_messages(given: Any, system: str | None) -> list[Message]:
    """A bare text, alone or in the list, is a message of the user's. A `Reply` is the assistant's."""
    items = [given] if isinstance(given, str | dict) else given
    if isinstance(items, list | tuple):
        items = [_as_message(each) for each in items]
    messages = checked_messages(items)
    if messages[-1]["role"] != "user":
        raise UserError(f"A chat to reply to must end with a message of the user's, not the {messages[-1]['role']}'s.")
    if system is not None and messages[0]["role"] == "system":
        raise UserError("The chat has a system message already. Give that, or `system`.")
    return checked_messages([{"role": "system", "content": system}]) + messages if system is not None else messages


@dataclass
class Chat:
    """Keeps the KV cache of its newest prompt and of its newest reply, so that a chat's next turn reads only itself."""

    format: ChatFormat
    keeps_caches: bool  # not while the weights still change
    _memories: list[Memory] = field(default_factory=list)

    def prompt(self, messages: Sequence[Message], window: int, max_new_tokens: int) -> list[int]:
        """The ids of the system message and of the newest turns, with room left for a reply.

        The oldest turns go half a window at a time, at places that later turns do not move, so the KV cache lasts.
        """
        sizes = []
        for number, message in enumerate(messages, 1):
            with located(f"Message {number}" if len(messages) > 1 else None):
                sizes.append(len(self.format.tokenizer.encode_prompt(message["content"])) + 1)
        system, room = messages[: messages[0]["role"] == "system"], window - min(max_new_tokens, window // 4)
        before, starts = [0, *accumulate(sizes)], dict[int, int]()  # the first question in each half window
        for i in (i for i, each in enumerate(messages) if each["role"] == "user"):
            starts.setdefault(before[i] // max(window // 2, 1), i)
        for start in sorted({len(system), *list(starts.values())[1:], len(messages) - 1}):
            if before[-1] - before[start] <= 2 * window or start == len(messages) - 1:  # or it is not worth a try
                ids = self.format.prompt([*system, *messages[start:]])
                if len(ids) <= room:
                    break
        if len(ids) >= window:
            raise UserError(
                f"The last message{', with the system message,' * len(system)} takes {len(ids):,} tokens, and the "
                f"window of {window:,} must hold the reply too. Shorten it, or load the model with a larger seq_len."
            )
        return ids

    def stream(
        self, messages: list[Message], settings: Chatting, generator_for: Callable[..., Generator]
    ) -> Iterator[Piece]:
        """`generator_for` takes the settings that differ."""
        plain = generator_for()
        ids = self.prompt(messages, plain.window, settings.max_new_tokens)
        changed = {
            "max_new_tokens": min(settings.max_new_tokens, plain.window - len(ids)),
            "end_tokens": [self.format.end_id, *plain.end_ids] if settings.end_tokens is None else settings.end_tokens,
        }
        return self._pieces(ids, changed, generator_for, plain.predictor)

    def _pieces(
        self, ids: list[int], changed: dict[str, Any], generator_for: Callable[..., Generator], predictor: Any
    ) -> Iterator[Piece]:
        fitting = [m for m in self._memories if m.predictor is predictor and ids[: len(m.tokens)] == m.tokens]
        memory = max(fitting, key=lambda each: len(each.tokens), default=None)
        reader = generator_for(max_new_tokens=0, cache=memory, return_cache=True)
        [[row]] = reader.rows([reader.template(ids[len(memory.tokens) if memory else 0 :], has_slots=False)], [0])
        # The template may write a reply in other tokens than the model chose. Then the prompt's cache still fits.
        self._memories = memories = [row.memory] * self.keeps_caches
        writer = generator_for(**changed, cache=row.memory, return_cache=self.keeps_caches)
        has_begun = False
        for piece in writer.stream(writer.template([], has_slots=False)):
            memories += [piece.cache] if piece.cache else []
            text = piece if has_begun else piece.lstrip()  # a first word may carry a space
            spoken = Piece.of(text, piece.tokens, piece.logprobs)
            spoken.finish_reason, has_begun = piece.finish_reason, has_begun or bool(spoken)
            yield spoken


def reply_of(pieces: list[Piece], messages: list[Message]) -> Reply:
    tokens, logprobs = ([each for piece in pieces for each in getattr(piece, name)] for name in ("tokens", "logprobs"))
    reply = Reply.of("".join(pieces), tokens, logprobs)
    reply.finish_reason = pieces[-1].finish_reason or "length"
    reply.messages = [*messages, {"role": "assistant", "content": reply.text}]
    return reply
