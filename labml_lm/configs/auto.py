"""`preset=auto`: the recipe for a time budget, a corpus and this device's measured speed."""

import math
import time
from functools import partial
from typing import Any

import torch

from .. import processes
from ..caller import own_random_state
from ..devices import autocast, synchronize
from ..objectives.autoregressive import cross_entropy
from .options.loaders import pair_table
from .options.models import build_transformer
from .options.training import optimizer_for
from .presets import BASE, SMALL, TINY, Recipe

_SHALLOW = SMALL | {"n_layers": 3, "n_local_layers": 1, "ff_ratio": 3}
_WIDE = SMALL | {"batch_size": 16, "optimizer.learning_rate": 0.02}

# Each recipe, with what it needs to beat the one before it: the tokens to train on in the same time, and the tokens of
# text below which it overfits. The first five were compared on two CPU cores. The others carry the trend on.
LADDER: list[tuple[float, float, Recipe]] = [
    (0, 0, TINY),
    (3.5e5, 5e4, _SHALLOW | {"d_model": 96, "n_layers": 2, "seq_len": 128, "batch_size": 16}),
    (1.7e6, 2.5e5, _SHALLOW),
    (3.5e6, 9e5, SMALL),
    (1e7, 3e6, _WIDE | {"d_model": 192}),
    (4e7, 1.2e7, _WIDE | {"d_model": 256, "n_layers": 6, "n_heads": 4, "batch_size": 32, "ngram_rows": 65536}),
    (2e8, 6e7, BASE | {"d_model": 512, "n_layers": 8, "n_heads": 4, "seq_len": 512, "ngram_rows": 65536}),
    (1e9, 3e8, BASE),
]


def regularised(recipe: Recipe, n_train: int) -> Recipe:
    """Weights should forget at a pace that is set by the epoch: the fewer steps it has, the stronger the decay."""
    steps = max(n_train / (recipe["seq_len"] * recipe["batch_size"]), 1)
    return recipe | {
        "optimizer.weight_decay": round(min(max(30 / steps, 0.02), 0.7), 3),
        "optimizer.ngram_decay": round(min(max(130 / steps, 0.05), 3), 3),
        "epochs": 7 if n_train < 300_000 else 8,  # more make the model worse, whatever the decay
    }


def choose(c: Any) -> Recipe:
    """The largest recipe that has both the time and the text that it needs."""
    n_train, seconds = len(c._own_dataset().tokens("train")), c._setting("max_seconds")
    learns_slowly = c._setting("objective") == "diffusion" or (c._has_words() and not c._is_pairs())
    chosen, affordable = regularised(TINY, n_train), float("inf")
    for needed, least_text, recipe in LADDER[1:]:
        recipe, needed = regularised(recipe, n_train), needed * (2.5 if learns_slowly else 1)
        adapted = c._recipe(recipe)
        if n_train * adapted["epochs"] / recipe["epochs"] < least_text:  # pairs and diffusion get more out of a text
            break
        # A larger model gets through fewer tokens, except on a GPU, which small ones leave mostly idle.
        if needed > min(_most_tokens(c, adapted, n_train), affordable * (1 if c.device.type == "cpu" else 30)):
            break
        try:
            affordable = seconds * _tokens_per_second(c, adapted, n_train)
        except torch.OutOfMemoryError:
            break
        chosen = recipe if affordable >= needed else chosen
    return chosen


def _setting(c: Any, recipe: Recipe, name: str) -> Any:
    return c._own(name, recipe.get(name, c._default(name)))


def _row_length(c: Any, recipe: Recipe) -> int:
    return int(pair_table(c, "train").lengths.mean()) + 1 if c._is_pairs() else _setting(c, recipe, "seq_len")


def _most_tokens(c: Any, recipe: Recipe, n_train: int) -> float:
    """How many tokens the run's other lengths allow."""
    by_steps = (c._own("max_steps") or math.inf) * _setting(c, recipe, "batch_size") * _row_length(c, recipe)
    return min(by_steps, (c._own("epochs") or recipe["epochs"]) * n_train)


def _tokens_per_second(c: Any, recipe: Recipe, n_train: int) -> float:
    """Times a few steps on random ids, with the keys that the user has set. Zero if those do not fit the recipe."""
    get, length = partial(_setting, c, recipe), _row_length(c, recipe)
    if get("d_model") % (2 * get("n_heads")) or length >= n_train:
        return 0
    model, n_rows = (
        build_transformer(c, get).to(c.device),
        get("batch_size") // c.accumulation_steps // processes.count(),
    )
    data, dtype = torch.randint(c.n_tokens, (length, max(n_rows, 1)), device=c.device), c._dtype_for(model)
    optimizer, times = optimizer_for(c, model, recipe).optimizer, list[float]()
    while len(times) < 3 or (len(times) < 8 and sum(times[1:]) < 0.08):
        start = time.perf_counter()
        with autocast(c.device, dtype):
            loss = cross_entropy(model(data)[0], data)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        synchronize(c.device)
        times.append(time.perf_counter() - start)
    return data.numel() * processes.count() / min(times[1:])


def automatic_recipe(c: Any) -> Recipe:
    c._own_dataset().tokens("train")  # in every process, so that none waits through another's tokenizing
    with own_random_state():
        return processes.on_main(lambda: choose(c))
