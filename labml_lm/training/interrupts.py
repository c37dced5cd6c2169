"""Ctrl-C, SIGTERM and a closed terminal or pipe ask the loop to save and stop. A second Ctrl-C does not wait."""

import errno
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from types import FrameType
from typing import Any

from .. import console, processes
from ..caller import ENDING_SIGNALS, handling
from ..runs import Run

_SIGPIPE = 13  # Python turns it into an error, and Windows has no name for it


class _Forgiving:
    """A stream whose failure does not break into a step, whoever prints to it."""

    def __init__(self, stream: Any, on_closed: Callable[[], None]) -> None:
        self._stream, self._on_closed = stream, on_closed

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)

    def _try(self, method: str, *arguments: str) -> None:
        try:
            getattr(self._stream, method)(*arguments)
        except OSError as error:
            console.discard(self._stream)
            if error.errno in (errno.EPIPE, errno.EIO, errno.EINVAL):  # a full log is no reason to stop
                self._on_closed()

    def write(self, text: str) -> int:
        self._try("write", text)
        return len(text)

    def flush(self) -> None:
        self._try("flush")


class Interrupts:
    def __init__(self) -> None:
        self.received = 0  # the signal's number

    @contextmanager
    def listening(self) -> Iterator[None]:
        out, err = (stream and _Forgiving(stream, self._note_closed) for stream in (sys.stdout, sys.stderr))
        with handling([signal.SIGINT, *ENDING_SIGNALS], self._note), redirect_stdout(out), redirect_stderr(err):
            yield

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT and processes.count() == 1:  # torchrun passes each on again
            raise KeyboardInterrupt
        self.received = number

    def _note_closed(self) -> None:
        self.received = self.received or _SIGPIPE

    def pass_on(self, run: Run, message: str) -> None:
        """Once the run is saved, a signal takes its usual course, so that the cell or the script stops too."""
        if self.received not in (0, signal.SIGINT):
            raise SystemExit(128 + self.received)
        if self.received or run.status == "interrupted":  # another process may have got the signal
            interruption = KeyboardInterrupt(message)  # after a subclass, a shell would go on with its loop
            vars(interruption).update(run=run, _render_traceback_=lambda: [message])  # which a notebook shows
            raise interruption
