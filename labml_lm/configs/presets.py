"""Recipes. Each lists only what differs from the one that it builds on."""

from typing import Any

Recipe = dict[str, Any]

LENGTHS = ("epochs", "max_steps", "max_seconds")
DEFAULT_SECONDS = 25  # for a run with neither a preset nor a length

_SMALL: Recipe = {
    "d_model": 128, "n_layers": 4, "n_local_layers": 2, "n_heads": 2, "ff_ratio": 4, "ngram_rows": 8192,
    "seq_len": 256, "batch_size": 8, "max_steps": 4000, "epochs": 8, "grad_norm_clip": None, "decay_share": 1.0,
    "optimizer.optimizer": "Muon", "optimizer.ngram_decay": 0.2,
}  # fmt: skip
PRESETS: dict[str, Recipe] = {
    "tiny": _SMALL | {
        "d_model": 64, "n_layers": 1, "n_local_layers": 0, "ff_ratio": 2, "ngram_rows": 16384,
        "seq_len": 64, "batch_size": 16, "max_steps": 1000, "decay_share": 0.6,
        "optimizer.learning_rate": 0.03, "optimizer.weight_decay": 0.0, "optimizer.ngram_decay": 0.05,
        "optimizer.embedding_rate": 3.3, "optimizer.head_rate": 0.5, "optimizer.betas": (0.6, 0.99),
    },
    "small": _SMALL,
    "base": _SMALL | {
        "d_model": 768, "n_layers": 12, "n_local_layers": 0, "n_heads": 6, "ngram_rows": 0, "vocab_size": 24576,
        "seq_len": 1024, "batch_size": 64, "max_steps": 20_000, "epochs": 4, "grad_norm_clip": 1.0, "decay_share": 0.6,
        "optimizer.learning_rate": 0.01, "optimizer.momentum": 0.95, "optimizer.newton_schulz_steps": 4,
        "optimizer.warmup": None,
    },
}  # fmt: skip

# A masked token would spoil every n-gram around it, and the masks themselves keep the model from learning by rote.
DIFFUSION: Recipe = {"ngram_rows": 0, "n_local_layers": 0, "optimizer.weight_decay": 0.02}
SMALL_DIFFUSION: Recipe = {"seq_len": 128, "batch_size": 16, "n_local_layers": 2, "epochs": 30}
PAIRS: Recipe = {"seq_len": 1024, "batch_size": 64, "n_local_layers": 0, "n_heads": 4, "ngram_rows": 0}

# A preset's optimizer settings suit the built-in transformer only. Other models take these.
OTHER_MODELS: Recipe = {
    "optimizer.optimizer": "AdamW",
    "optimizer.learning_rate": 1e-3,
    "grad_norm_clip": 1.0,
    "decay_share": 0.6,
}
LSTM: Recipe = {"n_layers": 1, "train_loader": "sequential_train_loader", "optimizer.learning_rate": 1e-2}
FINE_TUNING: Recipe = {"optimizer.learning_rate": 5e-5, "optimizer.weight_decay": 0.01, "epochs": 3}
