"""All that works around labml 0.5.3's faults, and all that touches its internals. Importing this applies the fixes."""

import html
import os
import re
import socket
import sys
import threading
import urllib.request
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from copy import copy
from itertools import count
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import parse_qs, urlsplit

import labml.internal.app as app
import labml.internal.configs.base as configs
import labml.internal.experiment as experiments
import labml.internal.lab as lab
import labml.internal.logger as logger
from labml import tracker as tracker_api
from labml.internal.app.configs import AppTrackConfigs
from labml.internal.app.logs import APP_CONSOLE_LOGS
from labml.internal.configs.config_item import ConfigItem
from labml.internal.tracker import tracker_singleton
from labml.internal.tracker.indicators.numeric import Scalar
from labml.internal.tracker.writers import Writer
from labml.internal.tracker.writers import app as app_writer
from labml.logger import Text

from . import console, processes
from .errors import UserError
from .storage import is_locked, locked, read_json, writing

EXIT_WAIT_SECONDS = 6  # for a dashboard to take the last values
Sink = Callable[[int, dict[str, float]], None]

# The project's root. labml looks for it beside the calling file, which for a command is in site-packages.

_set_path = lab.Lab.set_path


def _set_root(self: lab.Lab, script: str) -> None:
    def is_marked(path: Path) -> bool:
        return any((folder / ".labml.yaml").is_file() for folder in [path, *path.parents])

    here, there = Path.cwd(), Path(script).resolve()
    self._Lab__current_path = None
    try:
        _set_path(self, str(there if is_marked(there) and not is_marked(here) else here))
    except Exception as error:  # labml passes on whatever YAML or its own checks raise
        raise UserError(f"Cannot use the project's .labml.yaml: {error}") from None


def project_folders() -> tuple[Path, Path]:
    """The folders for runs and for data: those of the experiment that is being set up, or else of this directory."""
    if lab._internal is None:
        lab._internal = lab.Lab(Path(Path.cwd().anchor))
    if not experiments.has_experiment() or getattr(experiments.experiment_singleton(), "cwd", None) != Path.cwd():
        lab._internal.set_path(os.getcwd())
    return lab._internal.experiments, lab._internal.data_path


def dashboard_folder() -> Path:
    return project_folders()[0] / ".dashboard"


# The logger. labml's own fails under IPython 9, and writes colour codes and carriage returns into pipes.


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


# The dashboard's client. labml's retries for ever, which keeps the process alive, and collects all output unasked.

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


# Experiments.

_create, _start, _finish = (getattr(experiments.Experiment, name) for name in ("__init__", "start", "finish"))
_git_status = experiments.get_git_status
_experiment_numbers = count()


def _safe_git_status() -> tuple[dict[str, Any], None]:
    try:
        info, _ = _git_status()
    except Exception:  # a record of the commit is not worth failing for, whatever git objects to
        return {"remotes": [], "commit": "unknown", "commit_message": "", "is_dirty": False, "diff": ""}, None
    info["commit_message"] = info["commit_message"].encode(errors="replace").decode()
    return info, None


def _create_experiment(self: Any, **arguments: Any) -> None:
    project_folders()
    if experiments.has_experiment():
        release_folder()
    _create(self, **arguments)
    self.cwd = Path.cwd()


def move_run(folder: Path) -> None:
    """Make the experiment that is about to start go on in the folder of an earlier run."""
    run = experiments.experiment_singleton().run
    for name, path in list(vars(run).items()):
        if isinstance(path, Path) and path.parent == run.run_path:
            setattr(run, name, folder / path.name)
    run.run_path, run.uuid = folder, folder.name


def _job_name() -> str:
    """Names this experiment of this torchrun job, in a way that a restart repeats."""
    launch = "{TORCHELASTIC_RUN_ID} {MASTER_ADDR} {MASTER_PORT}".format_map(os.environ)
    is_named = os.environ["TORCHELASTIC_RUN_ID"] != "none"
    return f"{launch.split()[0] if is_named else launch + socket.gethostname()} {next(_experiment_numbers)}"


def _start_experiment(self: Any, *, global_step: int = 0) -> Any:
    run, self.held, job = self.run, ExitStack(), None
    if "TORCHELASTIC_RUN_ID" in os.environ:
        job, restarts = _job_name(), max(processes.gather(int(os.environ["TORCHELASTIC_RESTART_COUNT"])))
        earlier = [mark for mark in run.experiment_path.glob("*/.job") if restarts and mark.read_text() == job]
        if folder := processes.on_main(lambda: earlier and max(earlier, key=os.path.getmtime).parent):
            move_run(folder)
    move_run(processes.on_main(lambda: run.run_path))
    self.is_evaluate |= not processes.is_main()  # which makes labml write nothing
    tracker_singleton().clear()
    tracker_singleton().set_global_step(None)
    run.repo_remotes = [re.sub("//.*@", "//", url).partition("?")[0] for url in run.repo_remotes]
    diff, run.diff = run.diff, None
    if lab.lab_singleton().app_configs is None and _has_dashboard():
        url = read_json(dashboard_folder() / "address.json")["url"] + "/api/v1/default/track?"
        lab.lab_singleton().app_configs = AppTrackConfigs(url=url, frequency=0, open_browser=False, is_default=False)
    busy = f"Another process is training in {run.run_path}. Wait for it to end, or stop it."
    processes.on_main(lambda: None if self.is_evaluate else self.held.enter_context(locked(run.run_path, busy)))
    with writing(run.run_path), logging_to(lambda line: None):
        if not self.is_evaluate:
            run.pid_path.unlink(missing_ok=True)
            if diff and not run.diff_path.exists():
                run.diff_path.write_text(diff, encoding="utf-8", errors="surrogateescape")
            if job:
                (run.run_path / ".job").write_text(job)
        with _without_computer(self):
            return _start(self, global_step=global_step)


@contextmanager
def _without_computer(experiment: Any) -> Iterator[None]:
    """labml lists every project in the home folder, which may be read-only. Only its system monitor reads that."""
    import labml.internal.computer.configs as computer

    before = computer._internal
    computer._internal = before or SimpleNamespace(uuid=socket.gethostname(), add_project=lambda path: None)
    try:
        yield
    finally:
        computer._internal = before


def _has_dashboard() -> bool:
    return (dashboard_folder() / "address.json").exists() and is_locked(dashboard_folder())


def release_folder() -> None:
    getattr(experiments.experiment_singleton(), "held", ExitStack()).close()


def _finish_experiment(self: Any, status: str, details: Any = None) -> None:
    with suppress(OSError):  # a full disk has been reported already
        _finish(self, getattr(self, "ended_as", status), details)
    release_folder()


def run_folder() -> Path:
    if not experiments.has_experiment() or not experiments.experiment_singleton().is_started:
        raise UserError("Call `conf.run()` inside `with experiment.start():`, or use `labml_lm.train`.")
    return experiments.experiment_singleton().run.run_path


def mark_interrupted() -> None:
    experiments.experiment_singleton().ended_as = "interrupted"


# The tracker.


class _SinkWriter(Writer):
    def __init__(self, sink: Sink) -> None:
        self.sink = sink

    def write(self, *, global_step: int, indicators: dict[str, Any]) -> None:
        if values := {name: _mean(indicator) for name, indicator in indicators.items() if not indicator.is_empty()}:
            self.sink(global_step, values)


def _mean(indicator: Any) -> float:
    values = indicator._values
    if len(values) == 1 and isinstance(values[0], int | float):
        return values[0]
    indicator._values = [value.detach().float() if hasattr(value, "detach") else value for value in values]
    return indicator.get_mean()


@contextmanager
def tracking(sink: Sink, alone: bool = False) -> Iterator[None]:
    """Pass all that the tracker saves to `sink`. Of labml's own writers, the screen's is off, or else all are."""
    tracker = tracker_singleton()
    before = tracker._Tracker__writers
    others = [] if alone else [writer for writer in before if type(writer).__name__ != "ScreenWriter"]
    tracker._Tracker__writers = [_SinkWriter(sink), *others]
    tracker._Tracker__indicators_file = None  # or labml rewrites it for each new name, at 30 ms a time
    try:
        yield
    finally:
        tracker._Tracker__writers = before
        tracker.clear()


def track_quietly(values: Mapping[str, float]) -> None:
    """`tracker.add` for values that no display shows. It skips labml's slow search for each new name's pattern."""
    indicators = tracker_singleton().indicators
    for name, value in values.items():
        if name not in indicators:
            indicators[name] = Scalar(name, is_print=False)
        indicators[name].collect_value(value)


def is_printed(name: str) -> bool:
    return getattr(tracker_singleton().indicators.get(name), "is_print", False)


# Configs.


def internal(conf: Any, name: str) -> Any:
    """One of labml's private tables of a config object: types, options, values, values_override, cached and so on."""
    return object.__getattribute__(conf, f"_Configs__{name}")


class IsolatedConfigs(configs.Configs):
    """A config class whose subclasses leave it as it is, and that decides by itself which value a key has."""

    def __init_subclass__(cls) -> None:
        cls.__annotations__ = dict(cls.__annotations__)
        super().__init_subclass__()
        # Give the class its own item for each inherited key, or `@option(Sub.key)` would register on the parent.
        for parent in cls.__mro__[1:]:
            for key, item in vars(parent).items():
                if isinstance(item, ConfigItem) and key not in vars(cls):
                    own = ConfigItem(
                        key=key,
                        configs_class=cls,
                        has_annotation=False,
                        annotation=item.annotation,
                        has_value=False,
                        value=None,
                    )
                    setattr(cls, key, own)

    def _Configs__collect_config_items(self, classes: list[type]) -> None:
        # labml's version writes a subclass's defaults into its parent's items, and ignores a new annotation.
        for cls in classes:
            for key, item in vars(cls).items():
                if isinstance(item, ConfigItem):
                    internal(self, "config_items")[key] = copy(item)
                    if item.has_annotation or key not in internal(self, "types"):
                        internal(self, "types")[key] = item.annotation
                    if item.has_value:
                        internal(self, "defaults")[key] = item.value

    def _Configs__get_value(self, key: str) -> tuple[Any, bool]:
        return self._value_to_compute(key)

    def _value_to_compute(self, key: str) -> tuple[Any, bool]:
        raise NotImplementedError

    def _given(self, key: str) -> tuple[Any, bool]:
        """The value from the dict, the instance or an aggregate, if there is one."""
        value, has = self._Configs__get_value_direct(key)
        return (
            (value, has)
            if has and not (isinstance(value, str) and value == "__aggregate__")
            else self._Configs__get_value_aggregate(key)
        )

    def _Configs__set_calculated_value(self, key: str, value: Any) -> None:
        if isinstance(value, configs.Configs):
            self._check_nested(key, value)
        super()._Configs__set_calculated_value(key, value)

    def _check_nested(self, key: str, nested: Any) -> None:
        raise NotImplementedError

    def _set_update_callback(self, callback: Callable[[], None]) -> None:
        self._publish = callback  # labml would write all keys to YAML each time that one is read

    def _publish(self) -> None:
        """Hand the computed values to labml's files and to the dashboard."""


lab.labml_notice = lambda *_, **__: None  # a project needs no .labml.yaml
tracker_api.debug = lambda *_, **__: None  # labml_nn's attention layers call it, and labml 0.5 has lost it
lab.Lab.set_path = _set_root
logger.create_destination, logger._internal = lambda: [_destination], None
configs.monit = SimpleNamespace(section=lambda *_, **__: nullcontext())  # no "Prepare …" line for each key
APP_CONSOLE_LOGS.outputs = lambda **_: None
app._AppTrackThread = _Sender
app_writer.Writer._write_indicator = _write_if_finite
experiments.get_git_status = _safe_git_status
experiments.Experiment.__init__ = _create_experiment  # type: ignore[method-assign]
experiments.Experiment.start = _start_experiment
experiments.Experiment.finish = _finish_experiment
