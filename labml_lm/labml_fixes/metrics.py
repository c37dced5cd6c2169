"""The tracker, whose values labml would not keep."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from labml import tracker as tracker_api
from labml.internal.tracker import tracker_singleton
from labml.internal.tracker.indicators.numeric import Scalar
from labml.internal.tracker.writers import Writer

Sink = Callable[[int, dict[str, float]], None]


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


def is_training() -> bool:
    """Whether a run's loop is tracking."""
    return any(isinstance(writer, _SinkWriter) for writer in tracker_singleton()._Tracker__writers)


def track_quietly(values: Mapping[str, float]) -> None:
    """`tracker.add` for values that no display shows. It skips labml's slow search for each new name's pattern."""
    indicators = tracker_singleton().indicators
    for name, value in values.items():
        if name not in indicators:
            indicators[name] = Scalar(name, is_print=False)
        indicators[name].collect_value(value)


def is_printed(name: str) -> bool:
    return getattr(tracker_singleton().indicators.get(name), "is_print", False)


tracker_api.debug = lambda *_, **__: None  # labml_nn's attention layers call it, and labml 0.5 has lost it
