"""From a config to a trainer: computes the parts in order, turns the rest into plain values, and runs."""

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import fields
from functools import partial
from pathlib import Path
from typing import Any

import torch

from .. import console, labml_fixes, processes
from ..caller import exiting_on_signals, own_device_random_state, own_random_state, training_alone
from ..conversion import brief, takes
from ..devices import advising_on_memory
from ..errors import UserError, refuse
from ..runs import Run
from ..storage import writing
from ..text.loaders import Loader
from ..training.compiling import compiling_pays
from ..training.loop import Every, Trainer
from ..training.sampling import SampleSaver, SampleSettings, samples_folder
from ..training.settings import TrainingSettings
from . import auto, messages, stored
from .base import overrides
from .budget import planned_steps
from .forward import can_be_replayed, forward_of, has_plain_loss
from .hooks import ConfigHooks
from .placement import LONGEST_CHECK, training_dtype
from .resolution import Config, resolution


@contextmanager
def own_process(c: Config) -> Iterator[None]:
    """Seed all that an option or a hook may draw from, and leave the caller's process as it was."""
    seed = c.seed + 1  # not the model's, or a second model that a hook makes would be its twin
    with training_alone(), exiting_on_signals(), own_random_state(seed), own_device_random_state(c.device, seed):
        yield


def prepare(c: Config) -> None:
    """All that can fail before the first step, and before a run's folder is made."""
    if (r := resolution(c)).is_prepared:
        return
    refuse(c._problems())
    if r.new_read_keys.keys() - {"encoding"} and c.text is r.dataset:  # a user's own text may read them itself
        r.dataset.refuse_unused(r.new_read_keys)
    with advising_on_memory():
        auto.try_own_model(c)
        for name in ("train_loader", "valid_loader"):
            if not len(getattr(c, name)):
                raise UserError(f"The {name} is empty: its text is too short.")
        if not isinstance(c.model, torch.nn.Module):
            raise UserError(f"The model option must return a torch.nn.Module, not {type(c.model).__name__}.")
        _compute(c, "optimizer", "objective", "samples")
    _check_schedule(c.schedule)
    _prepare_text(c)
    _compute(c, *r.tables.waiting)
    refuse(
        f"There is no key '{name}.{next(iter(inner))}': {name} has no keys inside."
        for name, inner in r.tables.waiting.items()
    )
    if earlier := r.saved.path if r.saved else labml_fixes.restarted_folder():
        stored.check_corpus(c, earlier)
    r.is_prepared = True


def _compute(c: Config, *names: str) -> None:
    for name in names:
        getattr(c, name)


def _check_schedule(schedule: Any) -> None:
    if not takes(schedule, 1):
        raise UserError(
            f"schedule must be linear, cosine, constant or a function of one number, not {brief(schedule)}."
        )
    for done in (0.0, 0.25, 0.5, 0.75, 0.999):
        if (factor := schedule(done)) is None or not 0 <= factor < math.inf:
            raise UserError(f"The schedule gives {factor} at {done}. A factor for the learning rate is at least 0.")


def _prepare_text(c: Config) -> None:
    if not (text := resolution(c).dataset_in_use):
        if c.samples.enabled:
            raise UserError("Saved samples need `text`, for its tokenizer, and your loaders and model do not use it.")
        return
    if c.n_tokens < text.n_tokens:
        raise UserError(
            f"n_tokens is {c.n_tokens}, but the vocabulary has {text.n_tokens}. To bound it, set vocab_size."
        )
    if not overrides(c, "sample") or c.samples.enabled:
        text.tokenizer.encode_prompt(c.prompt)
    _compute(c, "document_length", "valid_tokens")  # a run stores them, so that it opens without its corpus
    stored.what_was_read(c)  # while the text is at hand
    text.release()


def _keys_for(cls: type, conf: Config) -> dict[str, Any]:
    """The values of the keys that a dataclass has fields for."""
    return {field.name: getattr(conf, field.name) for field in fields(cls) if field.name in conf._rules}


def _settings(c: Config, config: dict[str, Any], peak_rates: list[Any]) -> TrainingSettings:
    r = resolution(c)
    is_measure_known = r.is_built_in and not r.own_parts and has_plain_loss(c) and isinstance(c.valid_loader, Loader)
    compiling: Any = "required" if c.compile else "if it works" if c.compile is None and _compiling_pays(c) else "no"
    return TrainingSettings(
        **_keys_for(TrainingSettings, c),
        peak_rates=peak_rates,
        dtype=training_dtype(c),
        compiling=compiling,
        has_cuda_graphs=compiling == "no" and can_be_replayed(c),
        runs_own_code=not r.is_built_in or bool(r.own_parts),
        validation_keys={key: config.get(key) for key in ("valid_tokens", "valid_loader")}
        if is_measure_known
        else None,
        probe_shape=(r.n_tokens_in_use, min(c.seq_len, LONGEST_CHECK)) if r.own_parts else None,
        base=c.model.base if r.choices.has_lora else None,
        is_trained_already=bool(r.origin) or r.choices.model_kind == "pretrained",
        checks_code=r.checks_code,
        repeated_share=stored.repeated_shares(c).get("valid", 0.0),
    )


def _compiling_pays(c: Config) -> bool:
    has_one_shape = resolution(c).choices.data.is_running_text
    return has_one_shape and compiling_pays(
        c.model, c.device, planned_steps(c) * c.batch_size * c.seq_len, c.max_seconds or math.inf
    )


def _trainer(c: Config, folder: Path, settings: TrainingSettings) -> Trainer:
    r, hooks = resolution(c), ConfigHooks(c)
    tokenizer = text.tokenizer if (text := r.dataset_in_use) else None
    parts = forward_of(c), c.optimizer, c.train_loader, c.valid_loader, tokenizer, hooks, c.progress
    trainer = Trainer(folder, settings, *parts)
    if r.saved and trainer.keeper.is_finished:
        raise UserError(
            f"This run has finished, after {c.progress.steps:,} steps and {c.progress.seconds:.1f} s. "
            "To train it further, give a longer length: max_steps, epochs or max_seconds."
        )
    if r.saved and (c.stop_after_steps or math.inf) <= c.progress.steps:
        raise UserError(f"stop_after_steps is {c.stop_after_steps}, but the run is at step {c.progress.steps} already.")
    return trainer


def _sample_saver(c: Config, folder: Path, config: dict[str, Any]) -> SampleSaver:
    r, settings = resolution(c), SampleSettings(**_keys_for(SampleSettings, c.samples))
    with writing(destination := samples_folder(settings, folder)):
        destination.mkdir(parents=True, exist_ok=True)
    lm = partial(getattr, c, "lm")
    return SampleSaver(settings, folder, config, lm, r.data, r.dataset, c.prompt, c.seed, labml_fixes.track_quietly)


def _mirrored_elsewhere(folder: Path) -> AbstractContextManager[None]:
    if not (server := labml_fixes.server_elsewhere()):
        return nullcontext()
    from ..dashboard.mirror import mirrored

    return mirrored(folder, server.url, server.open_browser, labml_fixes.dashboard_folder())


def train(c: Config) -> Run:
    with own_process(c):
        folder, on_instance = labml_fixes.run_folder(), resolution(c).tables.on_instance
        prepare(c)
        before_init, peak_rates = set(on_instance), [group["lr"] for group in c.optimizer.param_groups]
        c.init()
        config = stored.resolved(c)
        with advising_on_memory():
            resolution(c).trainer = trainer = _trainer(c, folder, _settings(c, config, peak_rates))
            processes.on_main(lambda: stored.write(c, folder, config, set_by_init=on_instance.keys() - before_init))
            labml_fixes.publish(c)
            summary = messages.summary(c, config)
            callbacks = [Every(each.steps, lambda _, each=each: each.action(c)) for each in c.callbacks]  # type: ignore[misc]
            if c.samples.enabled:
                saver = _sample_saver(c, folder, config)
                callbacks.append(Every(c.samples.every_n_steps, saver))
                summary += f"\nSamples go to {samples_folder(saver.settings, folder)}" if c.samples.save_dir else ""
            with _mirrored_elsewhere(folder):
                run = trainer.run(config, summary, callbacks)
        if run.status == "interrupted":
            labml_fixes.mark_interrupted()
        if not console.notebook_shell():
            console.say(messages.farewell(c, run))
        trainer.interrupts.pass_on(run, messages.interruption(c, run))
        return run
