"""The messages of a chat: checking them, and the form in which a corpus holds them."""

import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ..conversion import brief
from ..errors import UserError, located
from .columns import clean
from .reading import END

Message = dict[str, str]  # its `role` and its `content`
ROLES = ("system", "user", "assistant")
_SHAREGPT = {"from": "role", "value": "content", "human": "user", "gpt": "assistant"}
MAX_MESSAGES = 100_000


def checked_messages(given: Any) -> list[Message]:
    if not isinstance(given, list | tuple) or not given:
        raise UserError(f"A chat is a list of messages, each with a role and a content, and this is {brief(given)}.")
    if len(given) > MAX_MESSAGES:
        raise UserError(f"A chat is limited to {MAX_MESSAGES:,} messages.")
    messages = []
    for number, message in enumerate(given, 1):
        with located(f"Message {number}"):
            messages.append(_checked(message))
    return messages


def _usual_name(name: Any) -> str:
    return _SHAREGPT.get(spelt := str(name).strip().lower(), spelt)


def begins_with_a_role(given: Any) -> bool:
    """Whether this is meant as a chat."""
    first = given[0] if isinstance(given, list) and given else None
    return isinstance(first, Mapping) and "role" in map(_usual_name, first)


def _checked(message: Any) -> Message:
    if not isinstance(message, Mapping):
        raise UserError(f"It must be an object with a role and a content, not {brief(message)}.")
    fields = {_usual_name(name): value for name, value in message.items()}
    if fields.get("tool_calls") or fields.get("function_call") or fields.get("weight") == 0:
        raise UserError("Tool calls and weights are not supported. A message has a role and a content.")
    if missing := [name for name in ("role", "content") if fields.get(name) is None]:
        raise UserError(f"It has no {missing[0]}. Its fields are {brief(list(message))}.")
    role, content = _usual_name(fields["role"]), fields["content"]
    if role not in ROLES:
        raise UserError(f"Its role is {brief(fields['role'])}, and must be one of: {', '.join(ROLES)}.")
    if isinstance(content, list) and all(isinstance(part, Mapping) and _is_text_part(part) for part in content):
        content = "".join(part["text"] for part in content)
    if not isinstance(content, str):
        raise UserError(f"Its content must be text, not {brief(content)}.")
    return {"role": role, "content": clean(str(content))}


def _is_text_part(part: Mapping[str, Any]) -> bool:
    return part.get("type") == "text" and isinstance(part.get("text"), str)


def as_document(messages: Sequence[Message]) -> str:
    """A chat to train on, as a pair: all that the model is given, and its replies. So it is split as pairs are."""
    replies = [each["content"] for each in messages if each["role"] == "assistant"]
    if not replies:
        raise UserError("The chat has no message of the assistant's, so there is nothing to learn from it.")
    if not all(reply.strip() for reply in replies):
        raise UserError("A message of the assistant's is empty. Fill it in, or remove it.")
    given = [None if each["role"] == "assistant" else each for each in messages]
    return "".join(json.dumps(side, ensure_ascii=False) + END for side in (given, replies))


def chats_in(block: str) -> Iterator[list[Message]]:
    """The chats of some whole documents."""
    sides = map(json.loads, block.split(END)[:-1])
    for given, replies in zip(sides, map(iter, sides), strict=True):
        yield [each or {"role": "assistant", "content": next(replies)} for each in given]
