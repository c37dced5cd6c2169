"""Connects the trainer to labml's tracker, and to the methods and metrics of a config."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from labml import tracker
from labml_helpers.metrics import accuracy
from labml_helpers.train_valid import BatchIndex
from torch import Tensor

from .. import labml_fixes
from ..objectives.losses import likeliest
from ..reporting.reporter import Reporter
from ..text.loaders import Batch
from ..training.hooks import Hooks
from .base import overrides
from .resolution import Config


class Accuracy(accuracy.Accuracy):
    """labml's, but it ignores every negative target, as the loss does, and makes the host wait only in `track`."""

    def __init__(self) -> None:
        super().__init__()
        self.data = self.create_state()

    def __call__(self, output: Tensor, target: Tensor) -> None:
        ids = likeliest(output) if output.is_floating_point() else output
        self.data.correct += (ids.view_as(target) == target).sum()
        self.data.samples += (target >= 0).sum()

    def track(self) -> None:
        if samples := int(self.data.samples):
            tracker.add("accuracy.", int(self.data.correct) / samples)


class ConfigHooks(Hooks):
    def __init__(self, c: Config) -> None:
        self.c, self.accuracy, self.mode = c, c.accuracy, c.mode
        self.loss = c.loss if overrides(c, "loss") else None
        self.step = self._step if overrides(c, "step") else None
        self.measures_every_step = overrides(c, "other_metrics") or not isinstance(c.accuracy, Accuracy)
        # Each of labml's state modules has one state for training, and a new one for each validation.
        self.modules = list(
            dict.fromkeys(each for each in [c.accuracy, *c.state_modules] if hasattr(each, "set_state"))
        )
        self.training_states = [module.create_state() for module in self.modules]
        self.tracked: dict[str, float] = {}  # in validation, since `collect`

    def _step(self, batch: Batch, number: int, count: int) -> None:
        index = BatchIndex(count, (self.c.inner_iterations or 1) if self.mode.is_train else 1)
        index.idx = number
        self.c.step(batch, index)
        if index.is_last and self.mode.is_train:
            self._end_epoch()

    def _enter_training(self) -> None:
        for module, state in zip(self.modules, self.training_states, strict=True):
            module.set_state(state)

    def _end_epoch(self) -> None:
        for module in self.modules:
            module.on_epoch_end()

    def begin_epoch(self) -> None:
        for module in self.modules:
            module.on_epoch_start()

    @contextmanager
    def attached(self, reporter: Reporter) -> Iterator[None]:
        reporter.is_shown = labml_fixes.is_printed
        with labml_fixes.tracking(reporter.write), labml_fixes.logging_to(reporter.line):
            tracker.set_global_step(reporter.progress.tokens)
            self._enter_training()
            yield

    @contextmanager
    def training(self, is_observed: bool) -> Iterator[None]:
        with self.mode.update(is_train=True, is_log_activations=is_observed), tracker.namespace("train"):
            yield

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        for module in self.modules:
            module.set_state(module.create_state())
        self.begin_epoch()
        yield
        self._enter_training()

    @contextmanager
    def validating(self) -> Iterator[None]:
        with (
            labml_fixes.tracking(lambda _, values: self.tracked.update(values), alone=True),
            tracker.namespace("valid"),
        ):
            yield

    @contextmanager
    def sampling(self) -> Iterator[None]:
        with tracker.namespace("sample"):
            yield
        tracker.save()

    def measure(self, logits: Tensor, target: Tensor) -> None:
        if self.accuracy is not None:
            self.accuracy(logits, target)
        self.c.other_metrics(logits, target)

    def sample(self) -> None:
        self.c.sample()

    def count_tokens(self, before: int, in_batch: int) -> int:
        if tracker.get_global_step() == before:  # a user's `step` may have counted them
            tracker.add_global_step(in_batch)
        return tracker.get_global_step()

    def collect(self, is_last: bool = False) -> dict[str, float]:
        if is_last:
            self._end_epoch()
        tracker.save()
        tracked, self.tracked = self.tracked, {}
        return tracked

    def record(self, values: Mapping[str, float]) -> None:
        if "loss.train" in values and self.accuracy is not None:
            with tracker.namespace("train"):
                self.accuracy.track()
            self.accuracy.on_epoch_start()
        labml_fixes.track_quietly(values)
        tracker.save()
