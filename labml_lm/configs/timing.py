"""How fast a recipe trains on this device."""

import time

from .. import labml_fixes
from ..devices import synchronize
from ..text.loaders import Order
from ..training.cuda_graphs import step_class
from ..training.hooks import Hooks
from ..training.settings import TrainingSettings
from .forward import can_be_replayed, forward_of
from .optimizer import optimizer_for
from .placement import training_dtype
from .presets import Recipe
from .resolution import Config, Resolution, resolution

_LONGEST_TIMING = 2.0  # seconds


def with_recipe(c: Config, recipe: Recipe) -> Config:
    """A copy of the config, with a model of its own, as it would be with this recipe. The user's keys still win."""
    trial = labml_fixes.fork(c)
    trial._resolution = r = Resolution(trial)
    r.automatic, r.is_trial, r.dataset = recipe, True, resolution(c).dataset
    r.tables.forget({"model"} & r.tables.computed.keys())
    return trial


def tokens_per_second(trial: Config, enough: float = 0) -> float:
    """Times real steps, with this process's share of a batch. Zero if the user's keys do not fit the recipe.

    Noise only ever slows a step, so the fastest counts, and a speed below `enough` is given time to prove itself.
    """
    r, times = resolution(trial), list[float]()
    if trial.d_model % (2 * trial.n_heads) or r.data.row_length(trial.seq_len) >= len(r.dataset.tokens("train")):
        return 0
    batch = trial.objective.prepare(next(iter(r.data.train_loader(trial.seq_len, trial.batch_size, 0, Order()))), [0])
    settings = TrainingSettings(
        accumulation_steps=trial.accumulation_steps,
        device=trial.device,
        dtype=training_dtype(trial),
        has_cuda_graphs=can_be_replayed(trial),
    )
    forward, optimizer = forward_of(trial), optimizer_for(trial).optimizer
    step = step_class(settings)(forward, optimizer, settings, Hooks(), None, is_trial=True)
    patience = max(min(0.02 * trial.max_seconds, _LONGEST_TIMING), 0.08)

    def speed() -> float:
        return batch[0].numel() / min(times[1:])

    def needs_more() -> bool:
        """The first step warms up."""
        spent = sum(times[1:])
        return not spent or spent < (_LONGEST_TIMING if len(times) < 3 else 0.04 if speed() >= enough else patience)

    while needs_more():
        start = time.perf_counter()
        step(batch)
        synchronize(trial.device)
        times.append(time.perf_counter() - start)
    return speed()
