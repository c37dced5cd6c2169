"""One NVIDIA GPU, beside nanoGPT's recipes on the same card."""

import statistics
from collections.abc import Iterator

import baseline
import torch
from harness import Bench, Row, shape_of, source_code, three_seeds, train, train_baseline
from race import training_flops
from words import penn_treebank_keys, perplexities

import labml_lm

BFLOAT16_PEAKS = {"H100": 989e12, "H200": 989e12, "A100": 312e12}  # dense, from NVIDIA's data sheets for SXM boards


def gpu(bench: Bench) -> Iterator[Row]:
    yield "The device", f"{torch.cuda.get_device_name()}, torch {torch.__version__}", ""
    yield from _small_models(bench)
    yield from _base()


def _small_models(bench: Bench) -> Iterator[Row]:
    peer = train_baseline(20, baseline.ON_GPU, "cuda", text=bench.shakespeare)
    seconds, loss = min(peer.curve, key=lambda point: point[1])
    best = f"nanoGPT's best is {loss:.3f}, after {seconds:.1f} s of its {peer.seconds:.1f} s"
    for limit in (2, 10):
        run, result = three_seeds(text=bench.shakespeare, max_seconds=limit, device="cuda")
        yield f"Loss of `auto` on Tiny Shakespeare in {limit} s", f"{result}; {shape_of(run)}", best
    test, valid = perplexities(run := train(penn_treebank_keys(bench), device="cuda"))
    yield "Penn Treebank's test perplexity by default", f"**{test:.1f}**; validation {valid:.1f}; {shape_of(run)}", ""
    keys = {"text": bench.shakespeare, "preset": "small", "max_steps": 400, "device": "cuda"}
    graphed, plain = (_tokens_per_second(train(keys, compile=choice)) for choice in (None, False))
    yield "Tokens per second of `small`", f"**{graphed:,.0f}**; without CUDA graphs {plain:,.0f}", ""


def _tokens_per_second(run: labml_lm.Run) -> float:
    return statistics.median(run.metrics["tokens_per_second"].values[-8:])


def _base() -> Iterator[Row]:
    text = {"text": source_code(20), "tokenizer": "bpe", "preset": "base"}
    keys = text | {"valid_tokens": 50_000, "sample_length": 0, "is_save_models": False}
    run = train(keys, device="cuda", epochs=1000, stop_after_steps=100)  # the start of a long run, which compiles
    c, speed, memory = run.config, _tokens_per_second(run), torch.cuda.max_memory_allocated()
    torch.cuda.empty_cache()
    recipe = baseline.Recipe(c["n_layers"], c["n_heads"], c["d_model"], c["seq_len"], c["batch_size"], steps=80)
    (half, _), (whole, _) = train_baseline(2, recipe, "cuda", **text).curve
    peer = recipe.steps / 2 * recipe.batch * recipe.context / (whole - half)
    flops, name = training_flops(run) * speed, torch.cuda.get_device_name()
    peak = next((peak for card, peak in BFLOAT16_PEAKS.items() if card in name), float("nan"))
    yield (
        f"Tokens per second of `base`, with {run.parameters / 1e6:.0f}M parameters",
        f"**{speed:,.0f}**: {flops / 1e12:.0f} TFLOP/s, or {flops / peak:.0%} of the peak, in {memory / 1e9:.0f} GB",
        f"nanoGPT's model of the same shape, with AdamW: {peer:,.0f}",
    )
