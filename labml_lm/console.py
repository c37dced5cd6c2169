"""Messages and progress on stderr, styled text and tables."""

import html
import os
import shutil
import sys
import textwrap
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, Literal, TextIO

from . import processes
from .errors import UserError
from .escaping import one_line, printable

Style = Literal["plain", "subtle", "value", "filled", "right", "wrong"]
Styled = list[tuple[str, Style]]

_ANSI = {"subtle": "2", "value": "1;36", "filled": "1;4;36", "right": "34", "wrong": "1;4;33"}
_CSS = {
    "subtle": "opacity:.6",
    "value": "font-weight:bold",
    "filled": "font-weight:bold;background:#009e7340",
    "right": "background:#0072b233",
    "wrong": "background:#e69f0066;text-decoration:underline",
}
_NARROWEST_COLUMN = 28
PLAIN_SECONDS = 10  # between progress lines when stderr is no terminal


def to_plain(parts: Styled) -> str:
    return printable("".join(text for text, _ in parts))


def to_terminal(parts: Styled, stream: TextIO) -> str:
    if not stream.isatty():
        return to_plain(parts)
    return "".join(f"\x1b[{_ANSI[s]}m{printable(text)}\x1b[0m" if s in _ANSI else printable(text) for text, s in parts)


def to_html(parts: Styled) -> str:
    return html_block((text, _CSS.get(style, "")) for text, style in parts)


def html_block(spans: Iterable[tuple[str, str]]) -> str:
    """Preformatted HTML from pairs of text and CSS. MathJax leaves the inside of <pre> alone."""
    inner = "".join(f'<span style="{css}">{html.escape(printable(text))}</span>' for text, css in spans)
    return f'<pre style="white-space:pre-wrap;font-family:monospace">{inner}</pre>'


def write(text: str, stream: TextIO) -> None:
    """Write to a stream whose encoding may lack some of the characters."""
    encoding = stream.encoding or "utf-8"
    try:
        stream.write(text.encode(encoding, "backslashreplace").decode(encoding))
        stream.flush()
    except OSError as error:
        discard(stream)
        if stream is not sys.stderr:  # a message that cannot be shown is no reason to fail, but a lost result is
            raise UserError(f"Cannot write to standard output: {error.strerror}.") from None


def discard(stream: TextIO) -> None:
    """Send all that a broken stream still holds or gets to nowhere. Python would fail on it again as it exits."""
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), stream.fileno())


class StatusLine:
    """The last line of stderr: redrawn in place on a terminal, printed now and then anywhere else."""

    def __init__(self) -> None:
        self._shown_at = time.monotonic()
        self._width = 0

    def is_due(self) -> bool:
        return time.monotonic() - self._shown_at > (0.2 if sys.stderr.isatty() else PLAIN_SECONDS)

    def show(self, fraction: float, text: str) -> None:
        self._shown_at = time.monotonic()
        if not processes.is_main():
            return None
        if not sys.stderr.isatty():
            return write(f"{fraction:4.0%} {one_line(text)}\n", sys.stderr)
        line = f"{fraction:4.0%} [{'#' * int(fraction * 16):.<16}] {one_line(text)}"
        line = line[: shutil.get_terminal_size().columns - 1]
        self._width, line = len(line), line.ljust(self._width)
        return write(f"\r{line}", sys.stderr)

    def clear(self) -> None:
        self._shown_at = time.monotonic()
        if self._width:
            write(f"\r{' ' * self._width}\r", sys.stderr)
            self._width = 0


status_line = StatusLine()


def say(message: str | Styled) -> None:
    """Print a line on stderr, from the main process alone."""
    if processes.is_main():
        status_line.clear()
        parts: Styled = [(message, "plain")] if isinstance(message, str) else message
        write(to_terminal(parts, sys.stderr) + "\n", sys.stderr)


class ProgressBar:
    """Shows how far a job has come. A job that ends quickly shows nothing."""

    def __init__(self, label: str, total: float) -> None:
        self.label, self.total, self.done = label, max(total, 1), 0.0
        self._start = time.monotonic()

    def advance(self, amount: float) -> None:
        self.done += amount
        if time.monotonic() - self._start > 1 and status_line.is_due():
            status_line.show(min(self.done / self.total, 1), self.label)

    def __enter__(self) -> ProgressBar:
        return self

    def __exit__(self, *_: object) -> None:
        status_line.clear()


def duration(seconds: float) -> str:
    if seconds < 100:
        return f"{seconds:.0f} s"
    return f"{seconds / 60:.0f} min" if seconds < 6000 else f"{seconds / 3600:.1f} h"


def repeated_note(share: float | None) -> str:
    """What stands beside a loss whose text the model was trained on in part."""
    return f" ({share:.1%} of this text is repeated from the training text)" if share and share >= 0.01 else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def terminal_width() -> int | None:
    """None where the output goes to a program, which is better served by whole lines."""
    return shutil.get_terminal_size().columns if sys.stdout.isatty() or "COLUMNS" in os.environ else None


def table(rows: Iterable[Iterable[object]], width: int | None = None) -> str:
    """Rows of cells in aligned columns. To fit a `width`, the last column is wrapped or, if too narrow, set below."""
    cells = [[one_line(str(cell)) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    indent, lines = sum(widths[:-1]) + 2 * (len(widths) - 1), []
    for *first, last in cells:
        start = "".join(cell.ljust(size + 2) for cell, size in zip(first, widths, strict=False))
        if not width or indent + widths[-1] <= width:
            lines.append(start + last)
        elif width - indent >= _NARROWEST_COLUMN:
            lines += textwrap.wrap(
                last, width, initial_indent=start, subsequent_indent=" " * indent, break_on_hyphens=False
            ) or [start]
        else:
            lines += [
                start[:width],
                *textwrap.wrap(last, width, initial_indent="    ", subsequent_indent="    ", break_on_hyphens=False),
            ]
    return "\n".join(line.rstrip() for line in lines)


def notebook_shell() -> Any:
    """The IPython shell, if this is a notebook's kernel."""
    shell = sys.modules["IPython"].get_ipython() if "IPython" in sys.modules else None
    return shell if hasattr(shell, "kernel") else None
