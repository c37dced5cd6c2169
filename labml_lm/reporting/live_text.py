"""Shows text as it is generated: appended or, for a diffusion model, filling in."""

import shutil
import sys
import time
from collections.abc import Iterable

from .. import console
from ..decoding.results import Piece, State
from ..escaping import printable


def show_stream(prompt: str, pieces: Iterable[Piece]) -> None:
    if console.notebook_shell():
        return _in_notebook(prompt, pieces)
    out, state = sys.stdout, None
    console.write(console.to_terminal([(prompt, "subtle")], out), out)
    try:
        for piece in pieces:
            if not isinstance(piece, State):
                console.write(printable(piece), out)
            elif out.isatty():  # on the terminal's second screen, which can be redrawn whatever the text's length
                lines = printable(prompt + piece).split("\n")[-shutil.get_terminal_size().lines :]
                console.write("\x1b[?1049h" * (state is None) + "\x1b[H\x1b[J" + "\n".join(lines), out)
            state = piece if isinstance(piece, State) else None
    finally:
        ending = "" if state is None else "\x1b[?1049l" * out.isatty() + printable(state)
        console.write(ending + "\n", out)
    return None


def _in_notebook(prompt: str, pieces: Iterable[Piece]) -> None:
    from IPython.display import display

    def bundle(text: str) -> dict[str, str]:
        return {
            "text/html": console.to_html([(prompt, "subtle"), (text, "value")]),
            "text/plain": printable(prompt + text),
        }

    handle, text, due = display(bundle(""), raw=True, display_id=True), "", 0.0
    for piece in pieces:
        text = piece if isinstance(piece, State) else text + piece
        if time.monotonic() > due:
            handle.update(bundle(text), raw=True)
            due = time.monotonic() + 0.05
    handle.update(bundle(text), raw=True)
