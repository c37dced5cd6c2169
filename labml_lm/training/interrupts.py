"""Ctrl-C and SIGTERM ask the loop to save and stop. A second Ctrl-C does not wait."""

import signal
import threading
from types import FrameType
from typing import Any

from .. import processes


class Interrupts:
    def __init__(self) -> None:
        self.received = 0  # the signal's number
        self._before: dict[int, Any] = {}

    def __enter__(self) -> "Interrupts":
        if threading.current_thread() is threading.main_thread():
            self._before = {number: signal.signal(number, self._note) for number in (signal.SIGINT, signal.SIGTERM)}
        return self

    def _note(self, number: int, frame: FrameType | None) -> None:
        if self.received == number == signal.SIGINT and processes.count() == 1:  # torchrun passes each on again
            raise KeyboardInterrupt
        self.received = number

    def __exit__(self, *_: object) -> None:
        for number, handler in self._before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
