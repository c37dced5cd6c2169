"""Makes a labml-app server show run folders: live runs and earlier ones, on this machine or elsewhere."""

import json
import threading
import time
import urllib.request
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any
from urllib.error import HTTPError
from urllib.parse import urlsplit

import labml

from .. import console
from ..errors import UserError
from ..reporting import metrics
from ..reporting.reporter import OUTPUT_FILE
from ..runs import Run
from ..storage import is_locked, read_json, to_json
from . import packets
from .packets import Bookmark, server_id

LOOPBACK_NAMES = ["127.0.0.1", "localhost"]
EXIT_WAIT_SECONDS = 6  # for a server elsewhere to take the last values. It answers after 3 s.
_HEARTBEAT_SECONDS = 300  # after 15 minutes of silence, a server calls a run dead
_FOLLOWED = ("config.json", "status.json", metrics.FILE, OUTPUT_FILE)


class Mirror:
    def __init__(self, track_url: str, is_local: bool = False) -> None:
        self.track_url, self.is_local = track_url, is_local
        self.site = track_url.rpartition("/api/v1/")[0]
        self.stamps: dict[Path, str] = {}  # of each folder, as it was last sent

    def _ask(self, method: str, path: str, body: Any = None) -> Any:
        url = path if "://" in path else f"{self.site}/api/v1/{path}"
        data = None if body is None else to_json(body, ascii_only=True).encode()
        request = urllib.request.Request(url, data, {"Content-Type": "application/json"}, method=method)
        opener = urllib.request.build_opener(*[urllib.request.ProxyHandler({})] * self.is_local)
        with opener.open(request, timeout=30) as response:
            return json.load(response)

    def _track(self, name: str, packet: dict[str, Any]) -> None:
        self._ask("POST", f"{self.track_url}run_uuid={name}&labml_version={labml.__version__}", [packet])

    def _known(self, name: str) -> tuple[dict[str, Any], Bookmark | None]:
        """What the server says of a run, and how much of it the server has."""
        try:
            known = self._ask("GET", f"run/{name}")
        except HTTPError as error:
            if error.code != 404:
                raise
            return {}, None
        marks = (Bookmark(**each["value"]) for each in known["configs"] if each["key"] == Bookmark.KEY)
        return known, next(marks, None)

    def _start_afresh(self, name: str, run: Run, known: dict[str, Any]) -> Bookmark:
        """The server can only add to a curve, so a run that has gone back to a checkpoint is made anew."""
        if known:
            self._ask("PUT", f"run/{name}/claim")
            self._ask("PUT", "runs", {"run_uuids": [name]})
        try:
            self._track(name, packets.header(run))
        except HTTPError:  # it stumbles over a deleted run until it has listed the runs of both its projects
            for project in ("floating_project", "null"):
                self._ask("GET", f"runs/{project}")
            self._track(name, packets.header(run))
        self._ask("PUT", f"run/{name}/claim")  # or its list leaves the run out
        if known:  # what the user has written there
            self._ask("POST", f"run/{name}", {key: known[key] for key in ("note", "favourite_configs")})
        pages = self._ask("POST", f"logs/stdout/{name}", {"page": -2})["pages"]  # they outlast a deletion
        return Bookmark(output_length=packets.shown_length(run, "".join(pages.values())), is_local=self.is_local)

    def _show_accuracy(self, name: str, metric_names: list[str]) -> None:
        """A run's page has a chart of its losses alone. Another chart picks its metrics by their places."""
        if any(chosen := [each.startswith("accuracy.") for each in metric_names]):
            charts = [
                each for each in self._ask("GET", f"custom_metrics/{name}")["metrics"] if each["name"] == "Accuracy"
            ]
            chart = charts[0] if charts else self._ask("POST", f"custom_metrics/{name}/create", {"name": "Accuracy"})
            preferences = {"series_preferences": [1 if is_chosen else -1 for is_chosen in chosen]}
            self._ask("POST", f"custom_metrics/{name}", {"id": chart["id"], "preferences": preferences})

    def update(self, folder: Path) -> None:
        """Send what the server lacks of one run."""
        files = [(folder / name).stat() for name in _FOLLOWED if (folder / name).exists()]
        beat = is_locked(folder) and time.time() // _HEARTBEAT_SECONDS
        stamp = str([beat, *((file.st_size, file.st_mtime_ns) for file in files)])
        if self.stamps.get(folder) == stamp or not (folder / "status.json").exists():
            return
        run, name = Run.open(folder), server_id(folder)
        known, bookmark = self._known(name)
        if not bookmark or bookmark.stamp != stamp:
            if not bookmark or not bookmark.fits(run):
                bookmark, known = self._start_afresh(name, run, known), {}
            if known.get("comment") != (comment := packets.comment(run)):
                self._ask("POST", f"run/{name}", {"comment": comment})
            names, bookmark.stamp = bookmark.metric_names, stamp
            packet = packets.news(run, bookmark, max(file.st_mtime for file in files))
            if names != bookmark.metric_names:
                self._show_accuracy(name, bookmark.metric_names)
            self._track(name, packet)
        self.stamps[folder] = stamp

    def remove_all_but(self, folders: list[Path]) -> None:
        """Take out the runs whose folders have gone. Those that were sent from elsewhere stay."""
        listed = {each["run_uuid"] for each in self._ask("GET", "runs/null?folder_name=all")["runs"]}
        for name in listed - set(map(server_id, folders)):
            if (bookmark := self._known(name)[1]) and bookmark.is_local:
                self._ask("PUT", "runs", {"run_uuids": [name]})
        self.stamps = {folder: self.stamps[folder] for folder in folders if folder in self.stamps}


def _is_own_dashboard(url: str, dashboard: Path) -> bool:
    with suppress(UserError):
        parts, port = urlsplit(url), read_json(dashboard / "address.json")["port"]
        return parts.hostname in LOOPBACK_NAMES and parts.port == port and is_locked(dashboard)
    return False


@contextmanager
def mirrored(folder: Path, track_url: str, opens_browser: bool, dashboard: Path) -> Iterator[None]:
    """Mirror one run to a server elsewhere while it trains. A server that is slow or gone never stops the training."""
    mirror, stopping = Mirror(track_url), threading.Event()
    host, link = urlsplit(track_url).netloc.rpartition("@")[2], f"{mirror.site}/run/{server_id(folder)}"

    def follow() -> None:
        has_warned = is_last = False
        while not is_last:
            is_last, was_shown = stopping.wait(2 if mirror.stamps or has_warned else 0.1), bool(mirror.stamps)
            try:
                if not _is_own_dashboard(track_url, dashboard):  # which follows the folder itself
                    mirror.update(folder)
            except Exception as error:
                if not has_warned:
                    console.say(f"The dashboard at {host} does not answer ({error}). Training goes on without it.")
                has_warned = True
            if mirror.stamps and not was_shown:
                console.say(f"This run is at {link}")
                if opens_browser:
                    webbrowser.open(link)

    (thread := threading.Thread(target=follow, daemon=True)).start()
    try:
        yield
    finally:
        stopping.set()
        thread.join(EXIT_WAIT_SECONDS)
