"""The `chat` command."""

import sys
from collections.abc import Iterator
from typing import Annotated, Any

import typer

from .. import console
from ..decoding.settings import Chatting
from ..errors import UserError, located
from ..retrieval.settings import Mixing
from ..runs import Run
from .common import Json, input_lines, typed, with_flags
from .loading import Loading, load_model, show_result, usable_keys
from .models import Encoding, Model, Overrides


@with_flags(Chatting, Mixing, Loading)
def chat(
    settings: dict[str, Any],
    model: Model,
    arguments: Overrides = None,
    prompt: Annotated[
        list[str] | None, typer.Option(help="A message to reply to. Repeat it for more turns.", show_default=False)
    ] = None,
    system: Annotated[str | None, typer.Option(help="The system message.", show_default=False)] = None,
    encoding: Encoding = "utf-8",
    as_json: Json = False,
) -> None:
    """Talk with a model. Without --prompt, each line of standard input is your next message."""
    keys = usable_keys(arguments, settings, ["encoding"] * (not prompt), Chatting)
    encoding = keys.pop("encoding", encoding)
    lm = load_model(model, keys, settings, Chatting, Mixing, is_fit=Run.can_chat)
    from ..decoding.chat import reply_of
    from ..reporting.live_text import show_stream

    lm.require_chat()
    is_typed = not prompt and sys.stdin.isatty()
    messages, reply = [] if system is None else [{"role": "system", "content": typed(system)}], None

    def kept(stream: Iterator[Any], pieces: list[Any]) -> Iterator[Any]:
        for piece in stream:
            pieces.append(piece)
            yield piece

    for number, text in enumerate(map(typed, prompt) if prompt else input_lines(None, encoding), 1):
        if not text.strip():
            continue
        asked, pieces = [*messages, {"role": "user", "content": text}], list[Any]()
        try:
            with located(None if prompt or is_typed else f"The input, line {number}"):
                stream = lm.chat(asked, stream=True, **settings)
            pieces.extend(stream) if as_json else show_stream("", kept(stream, pieces))
        except (UserError, KeyboardInterrupt) as error:  # at a terminal, the chat goes on without this turn
            if not is_typed:
                raise
            console.say(f"Error: {error}" if isinstance(error, UserError) else "Stopped. That turn is forgotten.")
            continue
        messages = (reply := reply_of(pieces, asked)).messages
        if reply.finish_reason == "length" and not as_json:
            console.say(f"Cut short after {console.counted(len(reply.tokens), 'token')}.")
    if reply is None and not is_typed:
        raise UserError("There is no message to reply to. Give --prompt, or a line on standard input.")
    if as_json and reply is not None:
        show_result(lm, reply.to_json())
