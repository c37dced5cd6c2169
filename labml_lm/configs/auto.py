"""`preset=auto`: the recipe for a time budget, a corpus and this device's measured speed."""

import math
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple

import torch

from .. import labml_fixes, processes
from ..caller import own_random_state
from ..errors import UserError
from ..models.predictors import transformers_in
from ..runs import Run
from . import timing
from .base import overrides
from .choices import Choices, adapted
from .presets import BASE, SMALL, TINY, Recipe
from .resolution import Config, resolution

_SIZED_KEYS = {*SMALL, "optimizer"}
_DENSE_ROWS = 16384
_NEARLY_ALL = 0.6  # of its epochs: with these, a larger model beats a smaller one that has had them all
_FEWEST_STEPS = 100  # in an epoch
_SHALLOW = SMALL | {"n_layers": 2, "n_local_layers": 1, "ff_ratio": 2, "ngram_rows": 131072}
_NARROW = _SHALLOW | {"d_model": 64, "sampled_softmax": 256, "optimizer.head_rate": 0.4}
_ONE_LAYER = _NARROW | {
    "d_model": 48, "n_layers": 1, "n_local_layers": 0, "n_heads": 1, "ff_ratio": 3, "batch_size": 16,
    "optimizer.learning_rate": 0.04, "optimizer.embedding_rate": 2.5, "optimizer.ngram_rate": 9.0,
}  # fmt: skip
_DEEP = _SHALLOW | {"n_layers": 4, "n_local_layers": 2, "ff_ratio": 3, "pointer": True}
_WIDE = _DEEP | {"batch_size": 16, "optimizer.learning_rate": 0.02}
_WIDER = _WIDE | {
    "d_model": 256, "n_layers": 6, "n_heads": 4, "ff_ratio": 2, "optimizer.momentum": 0.95,
    "optimizer.betas": (0.9, 0.99),
}  # fmt: skip


class Rung(NamedTuple):
    """A recipe, with what it needs to beat the one before it."""

    characters: float  # to train on in the same time
    words: float  # the same, for words and subwords
    least_text: float  # in tokens. On less, it gains nothing.
    recipe: Recipe


# These come from runs on two CPU cores up to a width of 256, and then go by trend.
LADDER = [
    Rung(0, 0, 0, TINY),
    Rung(1.5e5, 2.8e5, 2e5, _ONE_LAYER),
    Rung(1.5e6, 4e5, 2e4, _NARROW | {"batch_size": 16}),
    Rung(3e6, 5e5, 2e4, _SHALLOW | {"d_model": 96, "optimizer.head_rate": 0.3}),
    Rung(4e6, 1.6e6, 2e4, _SHALLOW | {"pointer": True}),
    Rung(5e6, 2e6, 1.5e5, _DEEP),
    Rung(7e6, 2.8e6, 4e5, _WIDE | {"d_model": 192, "n_heads": 3}),
    Rung(1.2e7, 4.8e6, 8e5, _WIDER),
    Rung(2e7, 8e6, 1.5e6, _WIDER | {"ff_ratio": 4, "batch_size": 32}),
    Rung(2e8, 8e7, 2e7, BASE | {"d_model": 512, "n_layers": 8, "n_heads": 4, "seq_len": 512, "ngram_rows": 65536}),
    Rung(1e9, 4e8, 1e8, BASE),
]
# The keys in which its choices differ.
AUTOMATIC_KEYS = {key for *_, recipe in LADDER for key in recipe if recipe[key] != TINY.get(key)} - {
    "max_steps",
    "vocab_size",
}


def _tokens_needed(rung: Rung, choices: Choices) -> float:
    return choices.objective.tokens_needed * (rung.words if choices.has_words else rung.characters)


def _most_epochs(choices: Choices, n_train: int) -> int:
    """More do not lower the loss, whatever the weight decay. On a short text they raise it, soonest for characters."""
    is_next_character = choices.data.is_running_text and choices.objective.is_causal and not choices.has_words
    return min(max(n_train // (100_000 if is_next_character else 25_000), 4), 10)


def _most_ngram_rows(c: Config, n_train: int) -> int:
    """A small text has few n-grams. And on a CPU, a large table is cheap only with Muon's sparse gradient."""
    is_sparse = resolution(c).choices.has_our_muon and not overrides(c, "step") and processes.count() == 1
    rows = 2 ** (n_train // 4).bit_length()
    return rows if is_sparse or c.device.type != "cpu" else min(rows, _DENSE_ROWS)


def _in_enough_steps(c: Config, recipe: Recipe, n_rows: int) -> Recipe:
    """A short text is learnt better in many small steps."""
    size = n_rows // _FEWEST_STEPS
    return recipe | {"batch_size": min(recipe["batch_size"], max(size, 2, c.accumulation_steps * processes.count()))}


def choose_before(c: Config, name: str) -> None:
    """The stage in which `auto` chooses. It waits for the first key that needs it, since it must tokenize the text."""
    r = resolution(c)
    if name not in _SIZED_KEYS or r.automatic or r.saved or name in r.tables.chosen or r.choices.preset != "auto":
        return
    if r.is_choosing:
        raise UserError(f"preset=auto chooses {name} from the text, so the text cannot need it. Set it, or a preset.")
    if restarted := labml_fixes.restarted_folder():  # by torchrun, so it goes on as it began
        r.automatic = Run(restarted).config
        return
    r.is_choosing = True
    try:
        r.dataset.tokens("train")  # in every process, so that none waits through another's tokenizing
        c.n_tokens, c.device  # noqa: B018 (once for all the trials)
        with own_random_state():
            r.automatic, r.speed = processes.on_main(lambda: choose(c))
    finally:
        r.is_choosing = False


def try_own_model(c: Config) -> None:
    """`auto` also sizes a user's model that extends ours and reads `d_model`. Only running its option can tell.

    Any other model is kept as it came out, so its option runs once.
    """
    r, computed = resolution(c), resolution(c).tables.computed
    choices, is_open = r.choices, not (r.saved or computed.keys() & {*_SIZED_KEYS, "model", "preset"})
    if choices.model_kind == "own" and r.tables.option("model", r.values["model"]) and is_open:
        kept = {*computed, "text", "tokenizer", "n_tokens", "device"}
        would_be_auto = choices.preset != replace(choices, is_sizable=True).preset
        if would_be_auto and transformers_in(c.model) and computed.keys() >= {"d_model", "text"}:
            r.is_sizable = True
            r.tables.forget(computed.keys() - kept)


def choose(c: Config) -> tuple[Recipe, float]:
    """The largest recipe that has both the time and the text that it needs, and its tokens in a second if known."""
    r = resolution(c)
    choices, n_train, seconds = r.choices, len(r.dataset.tokens("train")), r.values["max_seconds"]
    rows, epochs = _most_ngram_rows(c, n_train), _most_epochs(choices, n_train)
    recipes = [
        adapted(rung | {"ngram_rows": min(rung["ngram_rows"], rows), "epochs": epochs}, choices) for *_, rung in LADDER
    ]
    recipes = [
        _in_enough_steps(c, each, n_train // r.data.row_length(timing.with_recipe(c, each).seq_len)) for each in recipes
    ]
    steps = [
        (min(_tokens_needed(rung, choices), _NEARLY_ALL * recipe["epochs"] * n_train), recipe)
        for rung, recipe in zip(LADDER[1:], recipes[1:], strict=True)
        if n_train * recipe["epochs"] / epochs >= rung.least_text  # some tasks get more out of a text
    ]
    # A larger model gets through fewer tokens, except on a GPU, which small ones leave mostly idle.
    chosen, speed, headroom = (recipes[0], 0.0), math.inf, 1 if c.device.type == "cpu" else 30
    for (needed, recipe), (next_needed, _) in pairwise([*steps, (0, TINY)]):
        trial = timing.with_recipe(c, recipe)
        if needed > min(_most_tokens(trial, recipe, n_train), speed * seconds * headroom):
            break
        try:
            found = timing.tokens_per_second(trial, enough=max(needed, next_needed / headroom) / seconds)
        except torch.OutOfMemoryError:
            break
        chosen, speed = (recipe, found) if found * seconds >= needed else chosen, found or speed
    return chosen


def _most_tokens(trial: Config, recipe: Recipe, n_train: int) -> float:
    """How many tokens the run's other lengths allow."""
    by_steps = (trial.max_steps or math.inf) * trial.batch_size * resolution(trial).data.row_length(trial.seq_len)
    return min(by_steps, (trial.epochs or recipe["epochs"]) * n_train)
