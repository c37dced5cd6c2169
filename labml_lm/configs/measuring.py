"""Times candidate recipes on this device, for `preset=auto`."""

import time
from typing import Any

import torch

from .. import processes
from ..devices import autocast, synchronize
from ..objectives.autoregressive import cross_entropy
from ..training.optimizers import Muon, muon_groups
from . import auto
from .options import build_transformer, pair_table
from .presets import Recipe


def automatic_recipe(c: Any) -> Recipe:
    n_train = len(c._own_dataset().tokens("train"))
    pair_length = int(pair_table(c, "train").lengths.mean()) + 1 if c._is_pairs() else None

    def step_cost(candidate: Recipe) -> tuple[float, int]:
        """The seconds and the tokens of a step on random ids, with the keys that the user has set."""
        recipe = c._recipe(candidate)

        def get(name: str) -> Any:
            return c._own(name, recipe.get(name, c._default(name)))

        if get("d_model") % (2 * get("n_heads")):
            return float("inf"), 1
        model, n_parts = build_transformer(c, get).to(c.device), c.accumulation_steps * processes.count()
        data = torch.randint(
            c.n_tokens, (pair_length or get("seq_len"), max(get("batch_size") // n_parts, 1)), device=c.device
        )
        dtype = c._dtype_for(model)
        muon = {"is_matrix": True, "steps": 3, "bfloat16": dtype == torch.bfloat16}
        groups = [
            {"params": own, "lr": 1e-3, **(muon if role == "matrix" else {})}
            for role, own in muon_groups(model, c.n_tokens).items()
        ]
        optimizer, times = Muon(groups, 0.9, (0.9, 0.99), 1e-8), list[float]()
        while len(times) < 2 or (len(times) < 6 and sum(times[1:]) < 0.05):
            start = time.perf_counter()
            with autocast(c.device, dtype):
                loss = cross_entropy(model(data)[0], data)
            loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            synchronize(c.device)
            times.append(time.perf_counter() - start)
        return min(times[1:]) * c.accumulation_steps, data.numel() * n_parts

    with torch.random.fork_rng([]):
        return processes.on_main(lambda: auto.choose(c._setting("max_seconds"), n_train, step_cost))
