"""How long a run is, how far it has come, and what is due at each step."""

import math
import time
from dataclasses import dataclass, field
from typing import Any

from .. import processes
from .settings import TrainingSettings

SAVE_SECONDS = 600  # without `save_every`, a kill loses at most this much training


@dataclass
class Progress:
    """All that a checkpoint needs to know of the loop. The data's position and the random state follow from `steps`."""

    steps: int = 0
    tokens: int = 0
    seconds: float = 0.0  # of training alone
    metrics_length: int = 0
    best_loss: float | None = None
    best_step: int | None = None
    valid: dict[str, Any] | None = None  # the figures of the current weights, if they were validated
    rates_taken_over: dict[str, list[float]] = field(default_factory=dict)  # see `LearningRates`


@dataclass(frozen=True)
class Length:
    max_steps: float = math.inf
    max_seconds: float = math.inf

    @classmethod
    def of(cls, settings: TrainingSettings, steps_per_epoch: int) -> Length:
        by_epochs = math.ceil(settings.epochs * steps_per_epoch) if settings.epochs else math.inf
        return cls(min(by_epochs, settings.max_steps or math.inf), settings.max_seconds or math.inf)

    def limits(self) -> list[float | None]:
        return [None if math.isinf(limit) else limit for limit in (self.max_steps, self.max_seconds)]

    def fraction(self, steps: int, seconds: float) -> float:
        """How much of the run is done. The limit that is nearer decides."""
        return min(max(steps / self.max_steps, seconds / self.max_seconds), 1.0)


@dataclass
class Due:
    """What follows a step. It is settled beforehand, because the step before a validation is observed."""

    is_last: bool
    validates: bool
    saves: bool
    logs: bool


@dataclass
class Pace:
    """The training clock, and what is due after each step. All processes go by the slowest clock, and so agree."""

    progress: Progress
    length: Length
    settings: TrainingSettings
    steps_per_epoch: int

    def __post_init__(self) -> None:
        self.fraction = self.length.fraction(self.progress.steps, self.progress.seconds)
        self._n_validations = 3 if self.length.max_seconds < 3 else 5  # by default. They must not outlast the training.
        self._marks = _whole(self.fraction * self._n_validations)
        self._saved_at = self.progress.seconds
        is_early = not self._is_under_way(self.progress.steps, self.progress.seconds)
        self._wants_early = is_early and self._n_validations == 5 and not self.settings.is_trained_already
        self._n_ticks, self._usual, self._observed = 0, 0.0, 0.0  # the seconds that each kind of step takes

    def _is_under_way(self, step: int, seconds: float) -> bool:
        """From here on, a validation shows more than the random weights."""
        return step >= 200 or (step >= 10 and self.length.fraction(step, seconds) >= 0.02)

    def start(self) -> None:
        self._clock = time.perf_counter()

    def stop(self) -> None:
        [self.progress.seconds] = processes.reduce([self.progress.seconds + time.perf_counter() - self._clock], "MAX")

    def plan(self) -> Due:
        s, step, seconds = self.settings, self.progress.steps + 1, self.progress.seconds
        margin = 3 * self._usual + 1.5 * self._observed  # so that the last step ends within the time
        is_last = step >= self.length.max_steps or seconds + margin >= self.length.max_seconds
        if s.valid_every or s.inner_iterations:
            per_step = (s.inner_iterations or 0) / self.steps_per_epoch
            validates = (
                _whole(step * per_step) > _whole((step - 1) * per_step) or step % (s.valid_every or math.inf) == 0
            )
        else:
            marks = min(_whole(self.length.fraction(step, seconds) * self._n_validations), self._n_validations - 1)
            validates, self._marks = marks > self._marks, marks
            if self._wants_early and self._is_under_way(step, seconds):  # so that the curve begins near the start
                validates, self._wants_early = validates or self.length.fraction(step, seconds) < 0.1, False
        validates = validates or is_last or step == s.stop_after_steps
        saves = validates or (step % s.save_every == 0 if s.save_every else seconds > self._saved_at + SAVE_SECONDS)
        self._saved_at = seconds if saves else self._saved_at
        interval = 1 if step <= 10 else s.log_every if step <= 1000 * s.log_every else 10 * s.log_every
        return Due(is_last, validates, saves, logs=validates or step % interval == 0)

    def tick(self, due: Due, is_interrupted: int, has_compiled: bool = False) -> bool:
        """Count the step that was just taken, and amend what is due. Returns whether any process was interrupted."""
        before, self._clock = self._clock, time.perf_counter()
        took, stops, is_free = processes.reduce([self._clock - before, is_interrupted, has_compiled], "MAX")
        took = self._usual if is_free else took  # compiling would use up a short run's time and its warm-up
        self.progress.seconds += took
        self._n_ticks += 1
        took = min(took, 4 * self._usual) if self._usual else took  # one stall says nothing of the steps to come
        if self._n_ticks > 1 and due.validates:  # and nor does the first step, which warms up
            self._observed = took
        elif self._n_ticks > 1:
            self._usual = max(took, 0.9 * self._usual)
        due.is_last = due.is_last or self.progress.seconds >= self.length.max_seconds
        due.validates, due.saves = due.validates or due.is_last, due.saves or due.is_last or bool(stops)
        self.fraction = 1.0 if due.is_last else self.length.fraction(self.progress.steps, self.progress.seconds)
        return bool(stops)


def _whole(value: float) -> int:
    return math.floor(value + 1e-9)
