"""Recipes. Each lists only what differs from the one that it builds on."""

from typing import Any

Recipe = dict[str, Any]

LENGTHS = ("epochs", "max_steps", "max_seconds")
DEFAULT_SECONDS = 25  # for a run with neither a preset nor a length

TINY: Recipe = {
    "d_model": 64, "n_layers": 1, "n_local_layers": 0, "n_heads": 2, "ff_ratio": 2, "ngram_rows": 16384,
    "seq_len": 64, "batch_size": 16, "max_steps": 1000, "epochs": 8, "grad_norm_clip": None, "decay_share": 0.6,
    "optimizer.optimizer": "Muon", "optimizer.learning_rate": 0.03, "optimizer.betas": (0.6, 0.99),
    "optimizer.embedding_rate": 3.3, "optimizer.head_rate": 0.5,
    "optimizer.weight_decay": 0.0, "optimizer.ngram_decay": 0.05,
}  # fmt: skip
SMALL = TINY | {
    "d_model": 128, "n_layers": 4, "n_local_layers": 2, "ff_ratio": 4,
    "seq_len": 256, "batch_size": 8, "max_steps": 4000, "decay_share": 0.8,
    "optimizer.head_rate": 0.2, "optimizer.weight_decay": 0.07, "optimizer.ngram_decay": 0.25,
}  # fmt: skip
BASE = SMALL | {
    "d_model": 768, "n_layers": 12, "n_local_layers": 0, "n_heads": 6, "ngram_rows": 0, "vocab_size": 24576,
    "seq_len": 1024, "batch_size": 64, "max_steps": 20_000, "epochs": 4, "grad_norm_clip": 1.0, "decay_share": 0.6,
    "optimizer.learning_rate": 0.01, "optimizer.betas": (0.8, 0.95), "optimizer.momentum": 0.95,
    "optimizer.newton_schulz_steps": 4, "optimizer.warmup": None,
}  # fmt: skip
PRESETS = {"tiny": TINY, "small": SMALL, "base": BASE}


def for_words(recipe: Recipe) -> Recipe:
    """Each word is rare, so its embedding needs a high rate and a large batch, and most of its n-grams occur once."""
    batch_size = max(recipe["batch_size"], 2048 // recipe["seq_len"])
    return recipe | {"ngram_rows": 0, "optimizer.embedding_rate": 10.0, "batch_size": batch_size}


def for_diffusion(recipe: Recipe) -> Recipe:
    """A mask would spoil every n-gram around it, and the masks themselves keep the model from learning by rote."""
    shape = {"seq_len": 128, "batch_size": 2 * recipe["batch_size"]} if recipe["seq_len"] == 256 else {}
    return recipe | shape | {"ngram_rows": 0, "optimizer.weight_decay": 0.02, "epochs": 4 * recipe["epochs"]}


def for_pairs(recipe: Recipe) -> Recipe:
    """Pairs are short and few, and every layer needs to look at the source."""
    attention = {"n_local_layers": 0, "n_heads": max(recipe["n_heads"], 4), "ngram_rows": 0}
    dropout = 0.1 if recipe["n_layers"] >= 4 else 0.0
    return recipe | attention | {"seq_len": 1024, "batch_size": 64, "dropout": dropout, "epochs": 2 * recipe["epochs"]}


def for_other_model(recipe: Recipe, kind: str) -> Recipe:
    """A preset's optimizer settings suit the built-in transformer only."""
    sizes = {name: value for name, value in recipe.items() if not name.startswith("optimizer.")}
    adamw = {"optimizer.optimizer": "AdamW", "optimizer.learning_rate": 1e-3, "grad_norm_clip": 1.0}
    own: dict[str, Recipe] = {
        "lstm": {"n_layers": 1, "train_loader": "sequential_train_loader", "optimizer.learning_rate": 1e-2},
        "pretrained": {"optimizer.learning_rate": 5e-5, "optimizer.weight_decay": 0.01, "epochs": 3, "batch_size": 8},
    }
    return sizes | adamw | own.get(kind, {})
