"""The training loop: one for every objective, model and number of processes. `step.py` has the step itself."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import torch

from .. import processes
from ..devices import synchronize
from ..errors import DivergedError, UserError, cause_of
from ..reporting.reporter import Reporter
from ..runs import Run, Validation
from ..text.loaders import Batch
from ..text.tokenizers import Tokenizer
from .batches import batches_from, reseed
from .carried_state import carried_state
from .checkpoints import Keeper
from .compiling import Compiled
from .cuda_graphs import step_class
from .hooks import Hooks
from .interrupts import Interrupts
from .optimizer_state import OptimizerState
from .parallel import gathered
from .rates import LearningRates
from .schedule import Due, Length, Pace, Progress
from .settings import TrainingSettings
from .statistics import observing
from .step import Forward
from .validation import Validator


@dataclass(frozen=True)
class Every:
    """Calls `action(c)` after every `steps` optimizer steps: in one process, without dropout, and off the clock."""

    steps: int
    action: Callable[[Any], object]

    def __post_init__(self) -> None:
        if not isinstance(self.steps, int) or self.steps < 1 or not callable(self.action):
            raise UserError(
                f"Every takes a positive number of steps and a function, not {self.steps!r} and {self.action!r}."
            )


class Trainer:
    """Trains in a run's folder, from the last checkpoint there if there is one."""

    def __init__(
        self,
        folder: Path,
        settings: TrainingSettings,
        forward: Forward,
        optimizer: torch.optim.Optimizer,
        train_loader: Any,
        valid_loader: Any,
        tokenizer: Tokenizer | None = None,
        hooks: Hooks | None = None,
        progress: Progress | None = None,
    ) -> None:
        self.folder, self.settings, self.optimizer, self.loader = folder, settings, optimizer, train_loader
        self.model, self.objective = forward.model, forward.objective
        self.hooks, self.progress = hooks or Hooks(), progress or Progress()
        self.carried = carried_state(self.model, train_loader)
        self.step = step_class(settings)(forward, optimizer, settings, self.hooks, self.carried)
        self.validate = Validator(forward, valid_loader, settings, self.hooks, tokenizer)
        self.compiled = Compiled(forward.model, forward.loss_func, settings.compiling)
        length = Length.of(settings, len(train_loader))
        self.keeper = Keeper(
            folder, self.model, OptimizerState(optimizer), self.carried, self.progress, length, settings
        )
        self.keeper.restore()
        self.pace = Pace(self.progress, length, settings, len(train_loader))
        self.rates = LearningRates(optimizer, settings.schedule, settings.peak_rates, self.progress.rates_taken_over)
        self.interrupts = Interrupts()
        self.logged_at = self.progress.tokens, self.progress.seconds

    def run(self, config: Mapping[str, Any], summary: str = "", callbacks: Sequence[Every] = ()) -> Run:
        """`config` is for the writers, and `summary` is shown first. The callbacks' actions get the reporter."""
        with ExitStack() as stack:
            stack.enter_context(self.compiled.attached())
            stack.enter_context(self.carried.attached() if self.carried else nullcontext())
            stack.enter_context(self.interrupts.listening())
            self.reporter = Reporter(self.folder, config, self.settings.writers, self.progress)
            stack.enter_context(closing(self.reporter))
            stack.enter_context(self.hooks.attached(self.reporter))
            self.keeper.write_status("running")
            self.reporter.line(summary)
            try:
                status = self.train(callbacks)
            except BaseException as error:
                ending = ("interrupted",) if isinstance(error, KeyboardInterrupt) else ("failed", cause_of(error))
                with suppress(UserError):  # the disk may be what failed
                    self.keeper.write_status(*ending)
                raise
            self.keeper.write_status(status)
        return processes.on_main(lambda: Run.open(self.folder))

    def train(self, callbacks: Sequence[Every]) -> str:
        """Returns the run's status."""
        progress, pace = self.progress, self.pace
        if self.keeper.has_stale_best:  # or worse weights could replace it, on an easier measure
            with self.keeper.best_weights(), self.evaluating():
                progress.best_loss = self.validate()[0].loss
        if self.settings.is_trained_already and not progress.steps:
            self.show_start()
        self.model.train()
        pace.start()
        for batch in () if self.keeper.is_finished else batches_from(progress.steps, self.loader, self.settings.seed):
            due = pace.plan()
            statistics = self.take_step(batch, due)
            stops = pace.tick(due, self.interrupts.received, self.compiled.has_just_compiled())
            actions = [callback.action for callback in callbacks if progress.steps % callback.steps == 0]
            if due.logs or due.saves or actions:
                self.log(statistics)
            if due.saves or actions:
                self.between_steps(due, actions)
            if due.is_last:
                break
            if stops or progress.steps == self.settings.stop_after_steps:
                return "interrupted" if stops else "paused"
            self.reporter.status(pace.fraction)
        return "finished"

    def show_start(self) -> None:
        """Where weights that were trained before start from. They are not this run's, so they cannot be its best."""
        with self.evaluating():
            self.hooks.record(self.validate()[1])
            self.reporter.validated(0.0)
            if processes.is_main():
                self.sample(True, [])

    def take_step(self, batch: Batch, due: Due) -> dict[str, float]:
        """Returns statistics of the activations, weights and gradients, if a validation follows."""
        s, progress, hooks = self.settings, self.progress, self.hooks
        if (number := progress.steps % len(self.loader)) == 0:
            hooks.begin_epoch()
            if self.carried:
                self.carried.state.zero_()
        self.notice_rates()
        self.rates.set(progress.steps, self.pace.fraction)
        reseed(s.device, s.seed, progress.steps, processes.rank(), everywhere=s.runs_own_code)
        batch = self.objective.prepare(batch, [s.seed, progress.steps])
        self.step.number, self.step.is_logged = progress.steps, due.logs
        progress.steps, progress.valid = progress.steps + 1, None
        depth = 2 if self.compiled.is_on else None
        watching = observing(self.model, self.optimizer, depth) if due.validates else nullcontext(dict[str, float]())
        with hooks.training(due.validates), watching as statistics:
            if hooks.step:
                hooks.step(batch, number, len(self.loader))
            else:
                self.step(batch)
        progress.tokens = hooks.count_tokens(progress.tokens, int(self.objective.counted(batch).sum()))
        if due.logs:
            synchronize(s.device)  # so that the clock has the time that the device took
        return statistics

    def notice_rates(self) -> None:
        if self.rates.notice_changes():
            self.reporter.line(
                f"Your code set a learning rate at step {self.progress.steps:,}. The schedule leaves it alone."
            )

    def log(self, statistics: dict[str, float]) -> None:
        progress, figures, (tokens, seconds) = self.progress, self.step.figures(), self.logged_at
        self.require_finite(figures.get("loss.train", self.reporter.latest.get("loss.train", 0.0)), "training loss")
        group = self.optimizer.param_groups[0]
        figures["learning_rate"] = float(group.get("last_lr", group["lr"]))
        figures["tokens_per_second"] = (progress.tokens - tokens) / max(progress.seconds - seconds, 1e-9)
        self.hooks.record(statistics | figures)
        self.logged_at = progress.tokens, progress.seconds

    def require_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            raise DivergedError(
                f"The {what} is not finite ({value}) at step {self.progress.steps}: the run diverged, and has stopped. "
                "No checkpoint was overwritten. Try a lower optimizer.learning_rate, or grad_norm_clip=1."
            )

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.model.eval()
        with self.hooks.evaluating(), gathered(self.model), torch.no_grad(), self.compiled.paused():
            yield
        self.model.train()

    def between_steps(self, due: Due, actions: list[Callable[[Reporter], object]]) -> None:
        """Validate, sample and save, off the clock."""
        synchronize(self.settings.device)
        self.pace.stop()
        failure = None
        with self.evaluating():
            try:
                validated = self.validate() if due.validates else None
            except Exception as error:  # a slip in a hook must not cost the training that led up to it
                if processes.count() > 1:  # the others are waiting for this one's figures
                    raise
                validated, failure = None, error
            is_best = validated is not None and self.record(*validated)
            if processes.is_main() and not failure:
                try:
                    self.sample(due.validates, actions)
                except Exception as error:
                    failure = error
            probe = self.keeper.probe()
            weights = torch.stack([p.sum().float() for p in self.model.parameters()]).sum().item()
        weights, has_failed = processes.reduce([weights, failure is not None])
        self.require_finite(weights, "sum of the weights")
        self.notice_rates()
        if (due.saves or has_failed) and self.settings.is_save_models:
            self.keeper.save(is_best, due.is_last, self.reporter.sync(), probe)
        if failure:
            raise failure
        self.keeper.write_status("running")
        self.pace.start()

    def record(self, figures: Validation, values: dict[str, float]) -> bool:
        """Track a validation's results. Returns whether they are the best so far."""
        progress = self.progress
        self.require_finite(figures.loss, "validation loss")
        progress.valid = asdict(figures)
        if is_best := progress.best_loss is None or figures.loss < progress.best_loss:
            progress.best_loss, progress.best_step = figures.loss, progress.steps
        self.hooks.record(values)
        self.reporter.validated(self.pace.fraction)
        return is_best

    def sample(self, has_validated: bool, actions: list[Callable[[Reporter], object]]) -> None:
        reseed(self.settings.device, self.settings.seed, self.progress.steps, -2)
        with self.hooks.sampling():
            if has_validated:
                self.hooks.sample()
            for action in actions:
                action(self.reporter)
