"""From messages to ids, through a chat template, and which of those ids are the assistant's.

A template does not say where it puts a reply. So each message gets a mark at its end, which the template copies along
with it. The marks are halves of characters, which no text holds.
"""

import operator
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import takewhile

import numpy as np

from ..errors import UserError
from .chat_template import SIMPLE, ChatTemplate
from .layouts import FIRST, GIVEN, REPLY
from .messages import Message, chats_in
from .reading import END
from .tokenizers import LITERAL, Tokenizer

_OTHER_END, _REPLY_END = "\ud801", "\ud802"
_MARK = re.compile(f"([{_OTHER_END}{_REPLY_END}])")


class RefusedChat(UserError):
    number: int  # among those of its corpus


def our_template(tokenizer: Tokenizer, source: str = SIMPLE) -> ChatTemplate:
    if tokenizer.end_id is None:
        raise UserError(f"This {tokenizer.name} vocabulary has no end token, and chats need one.")
    start = "{{ bos_token }}" if tokenizer.bos else ""
    bos = {"bos_token": "".join(tokenizer.itos[token] for token in tokenizer.bos)} if tokenizer.bos else {}
    return ChatTemplate(start + source, bos | {"eos_token": tokenizer.itos[tokenizer.end_id]})


def as_read(blocks: Iterable[str]) -> Iterator[str]:
    """Blocks of chats as the simple template writes them, to learn a vocabulary from."""
    template = ChatTemplate(SIMPLE, {"eos_token": END})
    return ("".join(map(template.render, chats_in(block))) for block in blocks)


class ChatFormat:
    """By default with the tokenizer's own template or, if it has none, the simple one."""

    def __init__(self, tokenizer: Tokenizer, template: ChatTemplate | None = None) -> None:
        self.tokenizer, self.template = tokenizer, template or tokenizer.chat_template or our_template(tokenizer)
        self._special_start = re.compile(f"(?={tokenizer.special_tokens.pattern}).", re.DOTALL)

    def _rendered(self, messages: Sequence[Message], opens_reply: bool = False) -> str:
        """A special token's spelling in a message stays text, so that no message can pass for another's."""
        literal = [
            each | {"content": self._special_start.sub(rf"\g<0>{LITERAL}", each["content"])} for each in messages
        ]
        return self.template.render(literal, opens_reply)

    @cached_property
    def _around_a_reply(self) -> tuple[str, str]:
        """The text that opens a reply, and the token that closes it."""
        question = [{"role": "user", "content": "a" + _OTHER_END}]
        answered = [*question, {"role": "assistant", "content": "b" + _REPLY_END}]
        alone, opened, whole = (
            self.template.render(*arguments).partition(_OTHER_END)[2]
            for arguments in ([question], [question, True], [answered])
        )
        if not (closing := self.tokenizer.special_tokens.search(whole.partition(_REPLY_END)[2])):
            raise UserError("The model's chat template ends a reply with no special token, so none would ever end.")
        opening = opened[: _n_shared(opened, whole)]
        return opening[_n_shared(opening, alone) :] or opening, closing[0]

    @property
    def end_id(self) -> int:
        """The token with which a reply ends."""
        return self.tokenizer.stoi[self._around_a_reply[1]]

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """The ids of a chat, up to where the next reply begins."""
        [[ids]] = self.tokenizer.encode_pieces([[self._rendered(messages, opens_reply=True)]])
        return ids.tolist()

    def question(self, text: str) -> list[list[int]]:
        """The prompt for one message of the user's: the ids before it, its own, and those after it."""
        pieces = self._rendered([{"role": "user", "content": _OTHER_END + text + _OTHER_END}], True).split(_OTHER_END)
        return [ids.tolist() for ids in self.tokenizer.encode_pieces([pieces])[0]]

    def _turns(self, messages: Sequence[Message]) -> list[str]:
        """The text of a chat, in pieces that are by turns given and replies. A reply includes what closes it."""

        def marked(message: Message) -> Message:  # before any white space, which the template may trim
            text, mark = message["content"].rstrip(), _REPLY_END if message["role"] == "assistant" else _OTHER_END
            return message | {"content": text + mark + message["content"][len(text) :]} if text else message

        opening, closing = self._around_a_reply
        first, *rest = _MARK.split(self._rendered([marked(each) for each in messages]))
        pieces, given, text = [], "", first  # `text` runs from one mark to the next
        for mark, following in zip(rest[::2], rest[1::2], strict=True):
            if mark == _OTHER_END:
                given, text = given + text, following
                continue
            start, end = text.find(opening), following.find(closing)
            if start < 0 or end < 0:
                raise UserError("The model's chat template has no place for a reply at this point of the chat.")
            start, after = start + len(opening), following[end + len(closing) :].lstrip()
            pieces += [given + text[:start], text[start:] + following[: len(following) - len(after)]]
            given, text = "", after
        return [*pieces, given + text]

    def encode_blocks(self, blocks: Iterable[str]) -> Iterator[np.ndarray]:
        """`[n, 2]` for each block of a corpus: each id, and its part in its chat."""
        number, _ = 0, self._around_a_reply  # a fault of the template's is no chat's
        for block in blocks:
            chats = []
            for messages in chats_in(block):
                try:
                    chats.append(self._turns(messages))
                except UserError as error:
                    (refusal := RefusedChat(error)).number = number
                    raise refusal from None
                number += 1
            yield np.concatenate([_with_parts(turns) for turns in self.tokenizer.encode_pieces(chats)])


def _n_shared(first: str, second: str) -> int:
    """How many characters at their starts."""
    return sum(1 for _ in takewhile(bool, map(operator.eq, first, second, strict=False)))


def _with_parts(turns: list[np.ndarray]) -> np.ndarray:
    parts = np.repeat(np.resize([GIVEN, REPLY], len(turns)), [len(ids) for ids in turns])
    parts[0] = FIRST
    return np.stack([np.concatenate(turns), parts], 1)
