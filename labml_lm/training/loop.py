"""The training loop: one for every objective, model and number of processes."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from labml import tracker
from labml_helpers.train_valid import BatchIndex

from .. import labml_fixes, processes
from ..devices import synchronize
from ..errors import UserError
from ..reporting.reporter import Reporter
from ..runs import Run, Validation
from ..storage import writing
from ..text.loaders import Batch
from .batches import batches_from, reseed
from .checkpoints import Keeper, refuse_changed_code
from .interrupts import Interrupts
from .parallel import gathered
from .sampling import Every, samples_folder, save_samples
from .schedule import Length, Pace, Plan, rate_factor
from .statistics import observing
from .update import Update
from .validation import validate

if TYPE_CHECKING:
    from ..configs import LMConfigs


class Loop:
    """Trains in a run's folder, from the last checkpoint there if there is one."""

    def __init__(self, c: "LMConfigs", folder: Path) -> None:
        self.c, self.folder, self.progress = c, folder, c.progress
        self.index = BatchIndex(len(c.train_loader), c.inner_iterations or 1)
        length = Length.of(c.epochs, c.max_steps, c.max_seconds, len(c.train_loader))
        self.update = Update(c)
        self.keeper = Keeper(folder, c.model, c.optimizer, self.update.carried, self.progress, length, c._measure())
        header = self.keeper.restore()
        if c._checks_code():
            with gathered(c.model):
                refuse_changed_code(c.model, header)
        per_step = (c.inner_iterations or 0) / len(c.train_loader)
        self.pace = Pace(self.progress, length, c.valid_every, per_step, c.save_every, c.log_every, c.stop_after_steps)
        self.rates = [group["lr"] for group in c.optimizer.param_groups]
        self.callbacks = list(c.callbacks)
        if c.samples.enabled:
            self.callbacks.append(Every(c.samples.every_n_steps, lambda c: save_samples(c, folder, self.reporter)))
        self.interrupts = Interrupts()
        self.is_logged = False  # whether the step in hand is one whose figures are tracked
        self.logged_at = self.progress.tokens, self.progress.seconds

    def run(self) -> Run:
        c = self.c
        with ExitStack() as stack:
            stack.callback(self.update.close)
            stack.enter_context(self.interrupts.listening())
            self.reporter = stack.enter_context(closing(Reporter(self.folder, c._resolved(), c.writers, self.progress)))
            for context in (
                labml_fixes.tracking(self.reporter.write),
                labml_fixes.logging_to(self.reporter.line),
            ):
                stack.enter_context(context)
            tracker.set_global_step(self.progress.tokens)
            if c.samples.enabled:
                with writing(folder := samples_folder(c, self.folder)):
                    folder.mkdir(parents=True, exist_ok=True)
            self.keeper.write_status("running")
            self.reporter.line(c._summary())
            if c.samples.enabled and c.samples.save_dir:
                self.reporter.line(f"Samples go to {folder}")
            try:
                status = self.train()
            except BaseException as error:
                with suppress(UserError):  # the disk may be what failed
                    self.keeper.write_status("interrupted" if isinstance(error, KeyboardInterrupt) else "failed")
                raise
            self.keeper.write_status(status)
        if status == "interrupted":
            labml_fixes.mark_interrupted()
        return processes.on_main(lambda: Run.open(self.folder))

    def train(self) -> str:
        c, progress, pace = self.c, self.progress, self.pace
        self.states = [module.create_state() for module in c._state_modules()]
        if self.keeper.has_stale_best:  # or worse weights could replace it, on an easier measure
            with self.keeper.best_weights(), self.evaluating():
                progress.best_loss = validate(c)[0].loss
        self.enter_training()
        pace.start()
        for batch in () if self.keeper.is_finished else batches_from(progress.steps, c.train_loader, c.seed):
            step, plan = progress.steps + 1, pace.plan()
            self.is_logged = plan.logs
            self.take_step(batch, observes=plan.validates)
            if plan.logs:
                synchronize(c.device)
            stops = pace.tick(plan, self.interrupts.received, bool(c._compiled and c._compiled.has_just_compiled()))
            due = [callback for callback in self.callbacks if step % callback.steps == 0]
            if plan.logs or plan.saves or due:
                self.log()
            if plan.saves or due:
                self.between_steps(plan, due)
            if plan.is_last:
                break
            if stops or step == c.stop_after_steps:
                return "interrupted" if stops else "paused"
            self.reporter.status(pace.fraction)
        return "finished"

    def take_step(self, batch: Batch, observes: bool) -> None:
        c, progress = self.c, self.progress
        self.index.idx = progress.steps % self.index.total
        if self.index.idx == 0:
            self.begin_epoch()
        for group, rate in zip(c.optimizer.param_groups, self.rates, strict=True):
            if c.decay_share or "warmup_steps" in group:
                group["lr"] = rate * rate_factor(
                    progress.steps, self.pace.fraction, group.get("warmup_steps", 0), c.decay_share
                )
        reseed(c.device, c.seed, progress.steps, processes.rank(), everywhere=not c._is_built_in())
        batch = c.objective.prepare(batch, [c.seed, progress.steps])
        progress.steps, progress.valid = progress.steps + 1, None
        watching = observing(c.model, c.optimizer, 2 if c._compiled else None) if observes else nullcontext()
        with c.mode.update(is_train=True, is_log_activations=observes), tracker.namespace("train"), watching:
            c.step(batch, self.index)
            if self.index.is_last and c._overrides("step"):
                for module in c._state_modules():
                    module.on_epoch_end()
        if tracker.get_global_step() == progress.tokens:  # a user's `step` may have counted them
            tracker.add_global_step(int(c.objective.counted(batch).sum()))
        progress.tokens = tracker.get_global_step()

    def begin_epoch(self) -> None:
        for module in self.c._state_modules():
            module.on_epoch_start()
        if self.update.carried:
            self.update.carried.state.zero_()

    def log(self) -> None:
        c, progress = self.c, self.progress
        figures, (tokens, seconds) = self.update.figures(), self.logged_at
        loss = figures.get("loss.train", self.reporter.latest.get("loss.train", 0.0))
        self.require_finite(loss, "training loss")
        if figures:
            tracker.add("loss.train", figures.pop("loss.train"))
            if c.accuracy is not None:
                with tracker.namespace("train"):
                    c.accuracy.track()
                c.accuracy.on_epoch_start()
        group = c.optimizer.param_groups[0]
        speed = (progress.tokens - tokens) / max(progress.seconds - seconds, 1e-9)
        labml_fixes.track_quietly(
            figures | {"learning_rate": float(group.get("last_lr", group["lr"])), "tokens_per_second": speed}
        )
        tracker.save()
        self.logged_at = progress.tokens, progress.seconds

    def require_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            raise UserError(
                f"The {what} is not finite ({value}) at step {self.progress.steps}: the run diverged, and has stopped. "
                "No checkpoint was overwritten. Try a lower optimizer.learning_rate, or grad_norm_clip=1."
            )

    def enter_training(self) -> None:
        self.c.model.train()
        for module, state in zip(self.c._state_modules(), self.states, strict=True):
            module.set_state(state)

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        c = self.c
        c.model.eval()
        for module in c._state_modules():
            module.set_state(module.create_state())
            module.on_epoch_start()
        with (
            gathered(c.model),
            torch.no_grad(),
            torch.compiler.set_stance("force_eager") if c._compiled else nullcontext(),
        ):
            yield
        self.enter_training()

    def between_steps(self, plan: Plan, due: list[Every]) -> None:
        """Validate, sample and save, off the clock."""
        c = self.c
        synchronize(c.device)
        self.pace.stop()
        failure = None
        with self.evaluating():
            try:
                validated = validate(c) if plan.validates else None
            except Exception as error:  # a slip in a hook must not cost the training that led up to it
                if processes.count() > 1:  # the others are waiting for this one's figures
                    raise
                validated, failure = None, error
            is_best = validated is not None and self.record(*validated)
            if processes.is_main() and not failure:
                try:
                    self.sample(plan.validates, due)
                except Exception as error:
                    failure = error
            probe = c._output_probe() if c.is_save_models else None
            weights = torch.stack([p.sum().float() for p in c.model.parameters()]).sum().item()
        weights, has_failed = processes.reduce([weights, failure is not None])
        self.require_finite(weights, "sum of the weights")
        if (plan.saves or has_failed) and c.is_save_models:
            self.keeper.save(is_best, plan.is_last, self.reporter.sync(), probe)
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
        labml_fixes.track_quietly(values)
        tracker.save()
        self.reporter.validated(self.pace.fraction)
        return is_best

    def sample(self, validated: bool, due: list[Every]) -> None:
        reseed(self.c.device, self.c.seed, self.progress.steps, -2)
        with tracker.namespace("sample"):
            if validated:
                self.c.sample()
            for callback in due:
                callback.action(self.c)
        tracker.save()
