"""Templates: token ids in which −1 marks a slot to generate, or text in which `[[N]]` marks N slots."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from ..errors import UserError
from ..text.tokenizers import Tokenizer

SLOT = -1
MAX_TEMPLATE_SLOTS = 10_000_000
_SLOTS = re.compile(r"\[\[(\d{1,12})\]\]")


@dataclass(frozen=True)
class Template:
    """A prompt, and then `length` positions. Those past the end of `body` are all slots."""

    prompt: list[int]
    length: int
    body: Sequence[int] = ()
    source: list[int] | None = None  # for a model with an encoder
    is_text: bool = False  # a text gets the tokens that the model expects before one, and ids are taken as they are
    spaced: frozenset[int] = frozenset()  # the steps whose token must begin with a space

    @classmethod
    def of(cls, ids: list[int]) -> Template:
        first = ids.index(SLOT) if SLOT in ids else len(ids)
        return cls(ids[:first], len(ids) - first, ids[first:])

    def healed(self, space_id: int | None) -> Template:
        """Token healing: a space before a slot joins the token in that slot.

        Subwords carry the space before them, so after a lone space a model expects anything but a word.
        """
        prompt, body, spaced = list(self.prompt), list[int](), set()
        for token in self.body or [SLOT] * min(self.length, 1):
            if token == SLOT and (before := body or prompt)[-1:] == [space_id]:
                before.pop()
                spaced.add(len(body))
            body.append(token)
        if self.body:
            return replace(self, prompt=prompt, length=len(body), body=body, spaced=frozenset(spaced))
        return replace(self, prompt=prompt, spaced=frozenset(spaced))

    def at(self, step: int) -> int:
        return self.body[step] if step < len(self.body) else SLOT

    def ids(self) -> list[int]:
        return self.prompt + [self.at(step) for step in range(self.length)]


def to_ids(text: Any, tokenizer: Tokenizer, has_slots: bool = False, is_rest: bool = False) -> list[int]:
    """The ids of a prompt or a template, which is a text or a sequence of ids."""
    if not isinstance(text, str):
        ids = text.tolist() if hasattr(text, "tolist") else list(text)
        for token in ids:
            if not isinstance(token, int) or not (SLOT if has_slots else 0) <= token < len(tokenizer):
                slots = ", or −1 for a slot" if has_slots else ""
                raise UserError(f"{token!r} is no token id. They run from 0 to {len(tokenizer) - 1}{slots}.")
        return ids
    ids = []
    for i, part in enumerate(_SLOTS.split(text) if has_slots else [text]):
        if i % 2 and len(ids) + int(part) > MAX_TEMPLATE_SLOTS:
            raise UserError(f"A template is limited to {MAX_TEMPLATE_SLOTS:,} tokens.")
        ids += [SLOT] * int(part) if i % 2 else tokenizer.encode_prompt(part, is_rest or bool(ids))
    return ids


def is_many(texts: Any) -> bool:
    """Whether this is a list of texts or of id sequences, and not one of them."""
    return not isinstance(texts, str) and (
        not len(texts) or (hasattr(texts[0], "__len__") and getattr(texts[0], "ndim", 1) > 0)
    )


def token_set(tokens: Iterable[int | str | range] | str | int, tokenizer: Tokenizer, device: torch.device) -> Tensor:
    """The ids of tokens that are given as ids, as ranges of ids or as text."""
    ids: set[int] = set()
    for token in [tokens] if isinstance(tokens, str | int | range) else tokens:
        if isinstance(token, range):
            ids.update(range(max(token.start, 0), min(token.stop, len(tokenizer)), token.step))
        elif not isinstance(token, str):
            ids.update(to_ids([token], tokenizer))
        elif token in tokenizer.stoi and (token.isascii() or tokenizer.decode([tokenizer.stoi[token]]) == token):
            ids.add(tokenizer.stoi[token])
        elif len(found := tokenizer.encode_prompt(token)) == 1 and found[0] != tokenizer.unknown_id:
            ids.update(found)
        else:
            raise UserError(f"{token!r} is not one token of this vocabulary. It is read as {tokenizer(token)}.")
    return torch.tensor(sorted(ids), dtype=torch.long, device=device)
