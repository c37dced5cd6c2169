"""The logger. labml's own fails under IPython 9, and writes colour codes and carriage returns into pipes."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import labml.internal.logger as logger
from labml.logger import Text

from .. import console, processes


class _Destination:
    def __init__(self) -> None:
        self.line: console.Styled = []
        self.show: Callable[[console.Styled], None] | None = None

    def log(self, parts: list[Any], *, is_new_line: bool, is_reset: bool) -> None:
        self.line = [] if is_reset else self.line
        for text, style in ((part, None) if isinstance(part, str) else part for part in parts):
            self.line.append((text, "subtle" if style is Text.subtle else "plain" if style is None else "value"))
        if is_new_line:
            line, self.line = self.line, []
            if line and self.show:
                self.show(line)
            elif line and processes.is_main():
                console.write(console.to_terminal(line, sys.stdout) + "\n", sys.stdout)


_destination = _Destination()


@contextmanager
def logging_to(show: Callable[[console.Styled], None]) -> Iterator[None]:
    before, _destination.show = _destination.show, show
    try:
        yield
    finally:
        _destination.show = before


logger.create_destination, logger._internal = lambda: [_destination], None
