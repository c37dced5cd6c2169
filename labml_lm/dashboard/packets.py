"""A run's folder in labml-app's terms."""

import html
import math
import os
import re
import zlib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import xxhash
import yaml

from ..escaping import one_line
from ..reporting import metrics
from ..reporting.reporter import OUTPUT_FILE
from ..runs import Run, as_settings
from ..storage import whole_lines

_STATUSES = {"running": "in progress", "finished": "completed", "paused": "interrupted", "interrupted": "interrupted"}
_OF_LABML = ("tags", "python_file", "repo_remotes", "commit", "commit_message")
_TAIL_BYTES = 200


@dataclass
class Bookmark:
    """How much of a run a server has. The server keeps it with that data, so the two never disagree."""

    metrics_length: int = 0
    tail: int = 0  # the checksum of the last rows of metrics, which a resume may have cut off and made again
    output_length: int = 0
    metric_names: list[str] = field(default_factory=list)
    stamp: str = ""
    is_local: bool = False  # whether the project's own dashboard made it

    KEY = "labml_lm_bookmark"

    def fits(self, run: Run) -> bool:
        return self.tail == _tail(run.path, self.metrics_length)


def _tail(folder: Path, length: int) -> int:
    if not length or not (folder / metrics.FILE).exists():
        return 0
    with (folder / metrics.FILE).open("rb") as file:
        return zlib.crc32(file.read(length - file.seek(max(length - _TAIL_BYTES, 0))))


def server_id(folder: Path) -> str:
    """labml-app refuses a short id, and takes one with an underscore for that of a process."""
    return (
        folder.name
        if re.fullmatch("[0-9a-zA-Z-]{10,}", folder.name)
        else xxhash.xxh128_hexdigest(os.fsencode(folder.name))
    )


def _labml_record(run: Run) -> dict[str, Any]:
    """What was given to `experiment.create`, and the commit."""
    with suppress(OSError, TypeError, ValueError, yaml.YAMLError):
        return dict(yaml.safe_load((run.path / "run.yaml").read_bytes()))
    return {}


def header(run: Run) -> dict[str, Any]:
    """What a server takes once, as it first hears of a run."""
    record = _labml_record(run)
    return {name: record[name] for name in _OF_LABML if name in record} | {
        "name": one_line(f"{run.path.parent.name} {run.id[:8]}"),
        "start_time": run.stored["started_at"],
        "start_step": 0,
        "selected_configs": run.stored["given"],
    }


def comment(run: Run) -> str:
    """The line under a run's name. The list can be searched by it, and has no other place for a status of ours."""
    state = "" if run.status in ("running", "finished") else f"{run.status} at step {run.steps:,}"
    state += f": {run.reason}" if run.reason else ""
    parts = [state, as_settings(run, run.stored["given"]), _labml_record(run).get("comment"), run.id]
    return one_line(" · ".join(str(part) for part in parts if part))


def _config(key: str, value: Any, is_given: bool = False) -> dict[str, Any]:
    facts = {"name": key.rpartition(".")[2], "value": value, "computed": value, "options": [], "order": 0, "type": ""}
    return facts | {"is_hyperparam": is_given, "is_explicitly_specified": is_given, "is_meta": key == Bookmark.KEY}


def shown_length(run: Run, shown: str) -> int:
    """How much of a run's output stands in a server's text."""
    known = html.unescape(shown).encode()
    return len(known) if whole_lines(run.path / OUTPUT_FILE).startswith(known) else 0


def news(run: Run, bookmark: Bookmark, changed_at: float) -> dict[str, Any]:
    """All that has come since a bookmark, which is moved on."""
    rows = whole_lines(run.path / metrics.FILE, bookmark.metrics_length)
    output = whole_lines(run.path / OUTPUT_FILE, bookmark.output_length)
    track = {}
    for name, series in metrics.Metrics.parse(rows, run.path).items():
        points = [point for point in zip(*series, strict=True) if math.isfinite(point[1])]  # or it repeats the last
        if points and not name.startswith(metrics.STATISTICS):  # which the server drops
            track[name] = dict(zip(("step", "value"), zip(*points, strict=True), strict=True))
    bookmark.metrics_length += len(rows)
    bookmark.output_length += len(output)
    bookmark.tail = _tail(run.path, bookmark.metrics_length)
    bookmark.metric_names = sorted({*bookmark.metric_names, *track})
    configs = {key: _config(key, value, key in run.stored["given"]) for key, value in run.config.items()}
    return {
        "track": track,
        "stdout": html.escape(output.decode(errors="replace"), quote=False),  # the page shows it as HTML
        "configs": configs | {Bookmark.KEY: _config(Bookmark.KEY, vars(bookmark))},
        "status": {"status": _STATUSES.get(run.status, "crashed"), "details": run.reason, "time": changed_at},
    } | ({} if run.status == "running" else {"end_time": changed_at})
