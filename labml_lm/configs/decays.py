"""Weight decay, by how often a run will see its text.

In a step, a weight forgets the share learning rate × weight decay of itself. A model that forgets a passage before it
comes again cannot learn it by heart. So the pace is set by the epoch, and it grows with the root of their number.
"""

import math
from typing import NamedTuple

from .. import processes
from ..caller import own_random_state
from . import timing
from .budget import planned_steps
from .presets import FURTHER_RATE, Recipe
from .resolution import Config, resolution


class _Forgetting(NamedTuple):
    rate_key: str | None  # of its group's rate
    e_folds: float  # that it forgets by in an epoch, at a width of 128 and in a run of 1.7 epochs
    width_power: float  # a narrow model has less room to memorise
    late_power: float = 0.5  # of the epochs, in place of their root, over the late ones


_FORGETTING = {
    "weight_decay": _Forgetting(None, 0.7, 1, late_power=0.9),
    "ngram_decay": _Forgetting("ngram_rate", 7.5, 0.75),
}
# A rare word comes once in an epoch, however many there are. If its rows forgot ever faster, it would never be learnt.
_FORGETTING_WORDS = {
    "weight_decay": _Forgetting(None, 0.7, 1, late_power=0.1),
    "ngram_decay": _Forgetting("ngram_rate", 7.5, 0.75, late_power=0.7),
    "embedding_decay": _Forgetting("embedding_rate", 6.0, 2, late_power=0.2),
    "head_decay": _Forgetting("head_rate", 0.25, 1, late_power=0.35),
}
RAISED_KEYS = {*_FORGETTING_WORDS}
_FRESH_EPOCHS = 0.7  # a shorter run needs no more decay than the preset has
_LATE_FROM, _LATE_UNTIL = 2, 10  # repeats. Past these, only forgetting keeps a model from learning the text by heart.
_MOST_EPOCHS = 64  # weights that forgot faster than these two allow would learn nothing
_FEWEST_STEPS = 40
_USUAL_EPOCHS = 8


def raised_decays(optimizer: Recipe, has_words: bool, width: int, epochs: float, steps_per_epoch: float) -> Recipe:
    """The weight decays for a recipe's `optimizer.*` values, whose own are the least."""
    repeats = min(max(epochs - _FRESH_EPOCHS, 0), _MOST_EPOCHS)
    pace = math.sqrt(repeats) / max(steps_per_epoch, _FEWEST_STEPS)
    late = min(max(repeats, _LATE_FROM), _LATE_UNTIL) / _LATE_FROM
    size, decays = min(max(width / 128, 0.5), 1.2), {}
    for name, (multiple, e_folds, power, late_power) in (_FORGETTING_WORDS if has_words else _FORGETTING).items():
        if rate := optimizer["learning_rate"] * ((optimizer.get(multiple) or 0) if multiple else 1):
            share = e_folds * size**power * pace * late ** (late_power - 0.5)
            decays[name] = max(optimizer.get(name, 0.0), float(f"{share / rate:.2g}"))
    return decays


def with_decays(c: Config, optimizer: Recipe) -> Recipe:
    """For a new run of a model of ours. After `init_from` it forgets more slowly, by as much as it learns."""
    r = resolution(c)
    is_ours = optimizer.get("optimizer") == "Muon" and r.choices.has_our_muon and r.choices.follows_our_recipe
    if r.saved or not is_ours:
        return optimizer
    steps_per_epoch, choices = max(len(c.train_loader), 1), r.choices
    epochs, scale = planned_steps(c) / steps_per_epoch, choices.objective.epochs_for_one
    epochs = min(epochs, _epochs_in_time(c)) if epochs > _FRESH_EPOCHS * scale else epochs  # or no timing could matter
    is_lowered = r.origin and not choices.chosen.get("preset")
    usual = optimizer | {"learning_rate": optimizer["learning_rate"] / (FURTHER_RATE if is_lowered else 1)}
    return optimizer | raised_decays(usual, choices.has_words, c.d_model, epochs / scale, steps_per_epoch * scale)


def _epochs_in_time(c: Config) -> float:
    """Timing needs a second model: it cannot be made from an object, and under FSDP it may not fit."""
    r = resolution(c)
    if not c.max_seconds:
        return math.inf
    if not r.speed and not (r.dataset_in_use and r.tables.option("model", r.values["model"]) and c.parallel != "fsdp"):
        return _USUAL_EPOCHS
    with own_random_state():
        speed = r.speed or processes.on_main(lambda: timing.tokens_per_second(timing.with_recipe(c, c._suggested())))
    return c.max_seconds * speed / len(r.dataset.tokens("train"))
