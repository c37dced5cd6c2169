"""Chat templates: the Jinja text that turns messages into what a model reads, as Hugging Face's models have it."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from functools import cached_property
from typing import Any

from ..errors import UserError, first_line
from .messages import Message

# For a tokenizer without a template. Both are part of the stored format: runs were trained with them.
SIMPLE = (
    "{% for message in messages %}{{ (message.role | capitalize) + ':\\n' + message.content }}"
    "{{ eos_token if message.role == 'assistant' else '\\n\\n' }}"
    "{% endfor %}{{ 'Assistant:\\n' if add_generation_prompt else '' }}"
)
OF_PAIRS = (  # a model of pairs reads one source
    "{% for message in (messages[-2:] if messages[-1].role == 'assistant' else messages[-1:]) %}"
    "{{ (message.content | trim) + eos_token }}{% endfor %}"
)


def _refuse(message: str) -> None:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **arguments: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **arguments)


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    tokens: Mapping[str, str]  # the spellings that it may use, such as `eos_token`
    today: str | None = None  # a run keeps the day on which it began, so that its tokens stay the same

    @classmethod
    def of(cls, source: Any, tokens: Mapping[str, Any]) -> ChatTemplate | None:
        """From a Hugging Face tokenizer's settings, which may have several templates by name."""
        if not isinstance(source := source.get("default") if isinstance(source, Mapping) else source, str):
            return None
        spellings = {name: text for name, text in tokens.items() if name.endswith("_token") and isinstance(text, str)}
        return cls(source, spellings, date.today().isoformat() if "strftime_now" in source else None)

    @cached_property
    def _compiled(self) -> Any:
        """With the settings that transformers has. A template from the hub is code, so it runs in a sandbox."""
        from jinja2.sandbox import ImmutableSandboxedEnvironment

        jinja = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        jinja.filters["tojson"] = _to_json
        day = date.fromisoformat(self.today) if self.today else date.today()
        jinja.globals |= {"raise_exception": _refuse, "strftime_now": lambda layout: day.strftime(layout)}
        # transformers' `generation` tag only marks the replies.
        return jinja.from_string(re.sub(r"(\{%[-+]?\s*(?:end)?)generation(?=\s*[-+]?%\})", r"\1with", self.source))

    def render(self, messages: Sequence[Message], opens_reply: bool = False) -> str:
        try:
            return self._compiled.render(
                messages=messages, add_generation_prompt=opens_reply, tools=None, documents=None, **self.tokens
            )
        except Exception as error:  # it is a program, which can fail in any way
            raise UserError(f"The model's chat template refuses this chat: {first_line(error)}") from None

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_compiled"}
