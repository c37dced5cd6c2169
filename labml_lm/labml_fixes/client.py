"""The dashboard's client. labml's retries for ever, which keeps the process alive, and collects all output unasked."""

import html
import threading
import urllib.request
from contextlib import suppress
from typing import Any
from urllib.parse import parse_qs, urlsplit

import labml.internal.app as app
from labml.internal.app.logs import APP_CONSOLE_LOGS
from labml.internal.tracker.writers import app as app_writer

from .. import console

EXIT_WAIT_SECONDS = 6  # for a dashboard to take the last values

_collect_output = APP_CONSOLE_LOGS.outputs


def send_to_dashboard(text: str) -> None:
    if APP_CONSOLE_LOGS.app_tracker and not APP_CONSOLE_LOGS.app_tracker.stopped:
        _collect_output(stdout_=html.escape(text, quote=False) + "\n")  # the page shows output as HTML


class _Sender(app._AppTrackThread):
    errored = property(lambda self: False, lambda self, value: None)  # a server's complaint must not end the training

    def __init__(self, url: str, **_: Any) -> None:
        super().__init__(url, timeout_seconds=30, daemon=True)
        self.waiting: dict[Any, None] = {}
        self.stopping = threading.Event()
        self.is_claimed = self.has_warned = False

    def push_data_source(self, source: Any) -> None:
        self.waiting[source] = None

    def stop(self) -> None:
        self.stopping.set()
        self.join(EXIT_WAIT_SECONDS)

    def run(self) -> None:
        packets: list[dict[str, Any]] = []
        while True:
            is_last = self.stopping.is_set()
            if is_last or not packets:  # while the server is away, labml's sources thin out what they hold
                for source in list(self.waiting):
                    del self.waiting[source]
                    packets.append(source.get_data_packet().data)
            if packets and self._deliver(packets):
                packets = []
            if is_last:
                return
            self.stopping.wait(2)

    def _deliver(self, packets: list[dict[str, Any]]) -> bool:
        try:
            response = self._send(packets)
        except Exception as error:
            if not self.has_warned:
                host = urlsplit(self.url).netloc.rpartition("@")[2]
                console.say(f"The dashboard at {host} does not answer ({error}). Training goes on without it.")
            self.has_warned = True
            return False
        with suppress(Exception):
            any(handler.handle(response) for handler in self.handlers)
            if not self.is_claimed:  # the list of runs leaves out those that nobody has claimed
                api, run = self.url.partition("/api/v1/")[0], parse_qs(urlsplit(self.url).query)["run_uuid"][0]
                claim = urllib.request.Request(f"{api}/api/v1/run/{run}/claim", method="PUT")
                urllib.request.urlopen(claim, timeout=self.timeout_seconds).close()
                self.is_claimed = True
        return True


_write_indicator = app_writer.Writer._write_indicator


def _write_if_finite(self: Any, global_step: int, indicator: Any) -> None:
    if not indicator.is_empty() and abs(indicator.get_mean()) < float("inf"):  # the server would repeat the last value
        _write_indicator(self, global_step, indicator)


APP_CONSOLE_LOGS.outputs = lambda **_: None
app._AppTrackThread = _Sender
app_writer.Writer._write_indicator = _write_if_finite
