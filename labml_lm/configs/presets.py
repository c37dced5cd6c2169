"""Recipes. Each lists only what differs from the one that it builds on."""

from collections.abc import Mapping
from typing import Any

from ..pretrained import is_pretrained

Recipe = dict[str, Any]

LENGTHS = ("epochs", "max_steps", "max_seconds")
DEFAULT_SECONDS = 25  # for a run with neither a preset nor a length
AUTO_NEEDS = (
    "preset=auto sizes the built-in transformer or llama to max_seconds. With another model or length, name a preset."
)

TINY: Recipe = {
    "d_model": 64, "n_layers": 1, "n_local_layers": 0, "n_heads": 2, "ff_ratio": 2,
    "ngram_rows": 32768, "ngram_order": 5, "embedding_skip": True, "match_model": False, "pointer": False,
    "sampled_softmax": 256, "ngram_lookahead": False, "mix_reach": 2, "mask_skew": 0.0, "reshuffle_after": 4,
    "seq_len": 64, "batch_size": 16, "max_steps": 1000, "epochs": 8, "grad_norm_clip": None, "decay_share": 0.8,
    "optimizer.optimizer": "Muon", "optimizer.learning_rate": 0.03, "optimizer.betas": (0.6, 0.99),
    "optimizer.embedding_rate": 3.3, "optimizer.ngram_rate": 12.0, "optimizer.head_rate": 0.5,
    "optimizer.weight_decay": 0.02, "optimizer.embedding_decay": 0.0, "optimizer.ngram_decay": 0.005,
    "optimizer.head_decay": 0.0,
}  # fmt: skip
SMALL = TINY | {
    "d_model": 128, "n_layers": 4, "n_local_layers": 2, "ff_ratio": 4, "ngram_rows": 65536, "ngram_order": 6,
    "seq_len": 256, "batch_size": 8, "max_steps": 4000, "sampled_softmax": 512, "optimizer.head_rate": 0.2,
    "match_model": True,
}  # fmt: skip
BASE = SMALL | {
    "d_model": 768, "n_layers": 12, "n_local_layers": 0, "n_heads": 6, "ngram_rows": 0, "vocab_size": 24576,
    "sampled_softmax": 0, "seq_len": 1024, "batch_size": 64, "max_steps": 20_000, "epochs": 4, "grad_norm_clip": 1.0,
    "decay_share": 0.6, "optimizer.learning_rate": 0.01, "optimizer.betas": (0.8, 0.95), "optimizer.momentum": 0.95,
    "optimizer.weight_decay": 0.07, "optimizer.newton_schulz_steps": 4, "optimizer.warmup": None, "match_model": False,
}  # fmt: skip
PRESETS = {"tiny": TINY, "small": SMALL, "base": BASE}

_LABML_NN_RATES = {"learning_rate": 0.01, "weight_decay": 0.0, "betas": (0.9, 0.999), "momentum": 0.5}
LABML_NN: Recipe = {"epochs": 10, "optimizer.optimizer": "Adam"} | {
    f"optimizer.{name}": _LABML_NN_RATES | {"warmup": warmup}
    for name, warmup in {"Adam": 0, "SGD": 0, "AdamW": 2000, "Noam": 2000}.items()
}
FINE_TUNING_BATCH: Recipe = {"batch_size": 8}
FURTHER_RATE = 0.3  # of the first run's: a full rate would undo much of what that run learnt


def layered(below: Mapping[str, Any], above: Mapping[str, Any]) -> dict[str, Any]:
    """One config on top of another. A length in the upper one replaces all three of the lower one."""
    replaced = LENGTHS if any(above.get(name) for name in LENGTHS) else ()
    return {name: value for name, value in below.items() if name not in replaced} | dict(above)


def for_words(recipe: Recipe) -> Recipe:
    """Each word is rare, so it needs a high rate for its embedding, and a pointer to be repeated.

    A large model learns to repeat words by attention.
    """
    words = recipe | {"ngram_order": 3, "match_model": False, "optimizer.embedding_rate": 10.0}
    if recipe["d_model"] > 256:
        return words
    words |= {"pointer": True, "decay_share": 1.0, "optimizer.head_rate": 0.4, "optimizer.ngram_rate": 12.0}
    seq_len = min(recipe["seq_len"], 128) if recipe["d_model"] <= 64 else recipe["seq_len"]
    words |= {"seq_len": seq_len, "batch_size": 2048 // seq_len} if recipe["d_model"] <= 128 else {}
    gentle = {"optimizer.learning_rate": 0.015, "optimizer.embedding_rate": 15.0}
    return words | (gentle if recipe["d_model"] >= 128 else {"optimizer.learning_rate": 0.03})


def muon_settings(recipe: Recipe) -> Recipe:
    """A preset's optimizer settings, to apply only if the user asks for Muon."""
    names = [name for name in recipe if name.startswith("optimizer.")]
    return {"optimizer.Muon": {name.removeprefix("optimizer."): recipe[name] for name in names}}


def for_other_model(recipe: Recipe, kind: str, optimizer: str | None, has_lora: bool) -> Recipe:
    """AdamW suits any model. Muon, if it is asked for, comes with the settings that were tuned for the transformer."""
    sizes = {name: value for name, value in recipe.items() if not name.startswith("optimizer.")}
    gentle = {"optimizer.learning_rate": 3e-4, "optimizer.weight_decay": 0.01} if kind == "pretrained" else {}
    muon = muon_settings(recipe | gentle) | (
        {"grad_norm_clip": recipe["grad_norm_clip"]} if optimizer == "Muon" else {}
    )
    adamw = {"optimizer.optimizer": "AdamW", "optimizer.learning_rate": 1e-3, "grad_norm_clip": 1.0}
    by_kind: dict[str, Recipe] = {
        "lstm": {"n_layers": 1, "train_loader": "sequential_train_loader", "optimizer.learning_rate": 1e-2},
        "pretrained": FINE_TUNING_BATCH
        | {"optimizer.learning_rate": 5e-4 if has_lora else 5e-5, "optimizer.weight_decay": 0.01, "epochs": 3}
        | {"mask_skew": 0.0},  # light masking is what a masked model knows already
    }
    return sizes | {"reshuffle_after": 1} | adamw | by_kind.get(kind, {}) | muon


def for_further_training(config: Mapping[str, Any]) -> Recipe:
    """The recipe that a run followed, to train its weights further."""
    names = [*BASE, *LENGTHS, "dropout", "train_loader"]
    recipe = {name: config[name] for name in names if name in config and name != "vocab_size"}
    recipe["epochs"] = recipe.get("epochs") or TINY["epochs"]  # the new text may be far shorter
    if "optimizer.learning_rate" in recipe and not config["init_from"]:  # or it is lowered already
        recipe["optimizer.learning_rate"] *= FURTHER_RATE
    if config.get("optimizer.ngram_rate") is not None and not is_pretrained(config.get("model")):
        least = PRESETS.get(config["preset"], SMALL)  # that run's own were raised for its text
        recipe |= {name: value for name, value in least.items() if name.endswith("_decay")}
    if config.get("schedule") in ("cosine", "constant"):
        recipe["schedule"] = config["schedule"]
    return recipe | {"optimizer.warmup": config.get("optimizer.warmup") or None}
