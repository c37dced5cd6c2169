"""Time to a good model, beside nanoGPT's CPU recipe."""

import itertools
import statistics
import time
from collections.abc import Iterator
from pathlib import Path

import nbclient
import nbformat
import torch
from harness import (
    WHOLE_SPLIT,
    Bench,
    Row,
    command,
    fresh,
    in_turns,
    precisions,
    shape_of,
    source_code,
    three_seeds,
    timed,
    train,
    train_baseline,
)
from torch.nn import functional as F

import labml_lm
from labml_lm.configs.placement import training_dtype
from labml_lm.models.kernels import sparse_gradients
from labml_lm.reporting.plots import COLOURS, Plot


def training_flops(run: labml_lm.Run) -> float:
    """Of the model's matrix products, forward and backward, for one token. Attention counts its causal half only."""
    c, n_attending = run.config, run.config["n_layers"] - run.config["n_local_layers"]
    weights = c["d_model"] * (c["n_tokens"] + c["d_model"] * (2 * c["ff_ratio"] * c["n_layers"] + 4 * n_attending))
    return 6 * weights + 6 * n_attending * c["d_model"] * c["seq_len"]


def _matrix_peaks() -> tuple[float, float]:
    """FLOP/s in float32: of torch's own product, and of the faster of that and oneDNN's."""
    a = torch.randn(2048, 2048)
    actions = [
        lambda: a @ a,
        *(
            [lambda: torch.ops.mkldnn._linear_pointwise(a, a, None, "none", [], "")]
            * torch.backends.mkldnn.is_available()
        ),
    ]
    peaks = [2 * 2048**3 / min(timed(action)[0] for _ in range(8)) for action in actions]
    return peaks[0], max(peaks)


def _draw_race(bench: Bench, runs: dict[str, labml_lm.Run]) -> None:
    figure = Plot(figsize=(7.5, 4), layout="constrained")
    axes = figure.subplots()
    axes.plot(
        *zip(*bench.yardstick.curve, strict=True), "s-", color="black", markersize=4, label="nanoGPT's CPU recipe"
    )
    for (label, run), colour in zip(runs.items(), COLOURS, strict=False):
        series = run.metrics["loss.valid"]
        axes.plot(series.seconds, series.values, "o-", color=colour, markersize=4, label=label)
    axes.axhline(1.4697, color="grey", linestyle="--", linewidth=1, label="nanoGPT on an A100, as published")
    axes.set(
        xscale="log",
        xlabel="seconds of training on two CPU cores",
        ylabel="validation loss (nats per character)",
        title="Tiny Shakespeare",
    )
    axes.xaxis.set_major_formatter("{x:g}")
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.25)
    axes.legend(frameon=False, fontsize=9, loc="upper left")
    (bench.pictures / "race.png").unlink(missing_ok=True)
    figure.save(bench.pictures / "race.png")


def race(bench: Bench) -> Iterator[Row]:
    B, runs = bench.B, {}
    yield "nanoGPT's CPU recipe", "", f"{bench.yardstick.loss:.3f} in B = {B:.1f} s"
    for preset, label, share in (("tiny", "B/60", 1 / 60), ("auto", "B/7", 1 / 7), ("small", "B", 1)):
        for precision, keys in reversed(precisions()):  # the default's run is the one that is drawn
            runs[preset], result = three_seeds(text=bench.shakespeare, preset=preset, max_seconds=B * share, **keys)
            yield f"Loss of `{preset}` at {label}{precision}", result, ""
    _draw_race(bench, {f"labml_lm, {preset}": run for preset, run in runs.items()})
    small, (usual, best) = runs["small"], _matrix_peaks()
    speed = training_flops(small) * small.tokens / small.train_seconds
    peaks = f"Large float32 products: {best / 1e9:.0f} in oneDNN, and {usual / 1e9:.0f} in torch's own"
    yield "GFLOP/s of `small`'s steps", f"{speed / 1e9:.0f}", peaks


def race_long(bench: Bench) -> Iterator[Row]:
    run = train(WHOLE_SPLIT, text=bench.shakespeare, max_seconds=10 * bench.B)
    yield "Loss of `auto` at 10B, one seed", f"**{run.valid.loss:.3f}** ({shape_of(run)})", ""


def _bare_loop(bench: Bench, preset: str, steps: int) -> float:
    """The same model, optimizer, batches and precision, with no schedule, tracking or hooks."""
    c = labml_lm.LMConfigs()
    c.text, c.preset, c.device = bench.shakespeare, preset, "cpu"
    model, optimizer, is_bfloat16 = c.model, c.optimizer, training_dtype(c) == torch.bfloat16
    batches = itertools.chain.from_iterable(map(c.train_loader.epoch, itertools.count()))
    start = time.perf_counter()
    for data, target in itertools.islice(batches, steps):
        with torch.autocast("cpu", enabled=is_bfloat16), sparse_gradients([model.ngrams]):
            loss = F.cross_entropy(model(data)[0].flatten(0, 1), target.flatten())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return time.perf_counter() - start


def _notebook_share(bench: Bench) -> float:
    """The share of a run's training time in a real kernel that goes to its figure and its text."""
    source = f"""
import time, labml_lm
from labml_lm.reporting.displays import Notebook
spent = []
def timed(method):
    def call(*arguments):
        start = time.perf_counter()
        method(*arguments)
        spent.append(time.perf_counter() - start)
    return call
Notebook.status, Notebook.section = timed(Notebook.status), timed(Notebook.section)
run = labml_lm.train(text={str(bench.shakespeare)!r}, preset="small", max_seconds=20)
print(sum(spent) / run.train_seconds)
"""
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(source)])
    nbclient.execute(notebook)
    return float(notebook.cells[0].outputs[-1]["text"])


def overheads(bench: Bench) -> Iterator[Row]:
    for preset, steps in (("tiny", 600), ("small", 150)):
        keys = {"text": bench.shakespeare, "preset": preset, "max_steps": steps, "valid_tokens": 2000}
        ratios = sorted(train(keys).train_seconds / _bare_loop(bench, preset, steps) - 1 for _ in range(7))
        yield (
            f"The loop over a bare torch loop, `{preset}` (7 pairs)",
            f"**{ratios[3]:+.1%}** ({ratios[0]:+.1%} to {ratios[-1]:+.1%})",
            "",
        )
    yield "Live output in a notebook", f"**{_notebook_share(bench):.1%}** of the training time", ""
    arguments = ["train", f"text={bench.shakespeare}", "preset=tiny", f"max_seconds={bench.B / 60}"]
    seconds = statistics.median(fresh("data") and command(*arguments).seconds for _ in range(3))
    yield ("The whole command for `tiny` at B/60, with an empty token cache", f"**{seconds:.1f} s**", "")
    default = command("train")
    yield "The default run", f"**{default.seconds:.0f} s, {default.peak_gb:.2f} GB**", ""
    yield "`labml-lm --help`", f"{command('--help').seconds:.2f} s", ""


def other_texts(bench: Bench) -> Iterator[Row]:
    texts = {
        "Penn Treebank's characters": bench.data / "ptb/ptb.train.txt",
        "German": bench.data / "multi30k/train.de",
        "Python source": source_code(2),
    }
    for name, text in texts.items():
        _, result = three_seeds(text=text, preset="tiny", max_seconds=bench.B / 30)
        yield f"Loss of `tiny` at B/30 on {name}", result, f"{train_baseline(text=text).loss:.3f} in B"


def automatic(bench: Bench) -> Iterator[Row]:
    """More time must not give a worse model, on a text of any size."""
    Path("short.txt").write_text(
        (bench.data / "wikitext-2/wiki.test.raw").read_text(encoding="utf-8")[:100_000], encoding="utf-8"
    )
    for name, text in (
        ("100 MB of Python", source_code(100)),
        ("10 MB of Python", source_code(10)),
        ("2 MB of German", bench.data / "multi30k/train.de"),
        ("100 KB of WikiText", "short.txt"),
    ):
        keys = {"text": text, "valid_tokens": 200_000, "valid_every": 10**9}
        runs = {seconds: train(keys, max_seconds=seconds) for seconds in (4, 16, 64, 256)}
        yield name, "; ".join(f"{t} s: **{run.valid.loss:.3f}** ({shape_of(run)})" for t, run in runs.items()), ""


def diffusion(bench: Bench) -> Iterator[Row]:
    run = train(WHOLE_SPLIT, text=bench.shakespeare, objective="diffusion", max_seconds=2 * bench.B)
    lm = labml_lm.load(run, checkpoint="last", device="cpu")
    bound = lm.evaluate(draws=8)
    yield (
        "Negative ELBO of `auto` at 2B, one seed",
        f"**{run.valid.loss:.3f}**; over 8 maskings, {bound.loss:.3f} ± {bound.standard_error:.3f}; {shape_of(run)}",
        "",
    )

    @torch.inference_mode()
    def every_step() -> None:
        ids = torch.full((128, 1), lm.predictor.mask_id)
        for steps_left in range(1000, 0, -1):
            logits = lm.predictor.model(ids)[0]
            reveals = (ids == lm.predictor.mask_id) & (torch.rand(ids.shape) < 1 / steps_left)
            ids[reveals] = torch.multinomial(logits[reveals].softmax(-1), 1)[:, 0]

    times = in_turns({"ours": lambda: lm.generate(max_new_tokens=128, steps=1000), "plain": every_step})
    yield (
        "1,000 steps on 128 tokens",
        f"**{times['ours']:.2f} s**",
        f"{times['plain']:.2f} s with a forward pass for each",
    )
