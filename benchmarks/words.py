"""Words and subwords. `max_seconds` is the only setting beside the corpus and the tokenizer."""

from collections.abc import Iterator
from typing import Any

from harness import Bench, Row, precisions, shape_of, three_seeds, train

import labml_lm


def penn_treebank_keys(bench: Bench) -> dict[str, Any]:
    splits = {"text": "train", "valid_text": "valid", "test_text": "test"}
    return {key: bench.data / f"ptb/ptb.{split}.txt" for key, split in splits.items()} | {"tokenizer": "whitespace"}


def perplexities(run: labml_lm.Run) -> tuple[float, float]:
    """Of the final weights, on all of the test and the validation split."""
    lm = labml_lm.load(run, checkpoint="last", device=run.config["device"])
    return lm.evaluate(split="test").perplexity, lm.evaluate(split="valid", max_tokens=10**9).perplexity


def penn_treebank(bench: Bench) -> Iterator[Row]:
    for label, keys in precisions():
        runs = [train(penn_treebank_keys(bench) | keys, max_seconds=bench.B, seed=seed) for seed in range(3)]
        test, valid = map(sorted, zip(*map(perplexities, runs), strict=True))
        yield (
            f"Test perplexity in B{label}",
            f"**{test[1]:.1f}** ({', '.join(f'{each:.1f}' for each in test)}); validation {valid[1]:.1f}; "
            + shape_of(runs[0]),
            "Published: a Kneser-Ney 5-gram 141.2, and Zaremba's medium LSTM 82.7",
        )


def penn_treebank_long(bench: Bench) -> Iterator[Row]:
    test, valid = perplexities(run := train(penn_treebank_keys(bench), max_seconds=10 * bench.B))
    yield (
        "Test perplexity in 10B, one seed",
        f"**{test:.1f}**; validation {valid:.1f}; {shape_of(run)}",
        "Published: Zaremba's large LSTM 78.4, and AWD-LSTM 57.3 in about 9 GPU-hours",
    )


def subwords(bench: Bench) -> Iterator[Row]:
    for name, file in (("TinyStories", "tiny_stories.txt"), ("German", "multi30k/train.de")):
        _, result = three_seeds(text=bench.data / file, tokenizer="bpe", max_seconds=bench.B / 6)
        yield f"Loss at B/6 on {name}, with 4,096 BPE tokens", result, ""
