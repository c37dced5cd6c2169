"""Every command and its Python call, on a small input and on one ten times as large."""

import json
import uuid
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from harness import Bench, Row, command, fresh, timed, train

import labml_lm


def _chats_grids_and_exports(bench: Bench, row: Callable[..., Row], run: labml_lm.Run) -> Iterator[Row]:
    rows, lm = json.loads((bench.data / "instructions.json").read_bytes()), labml_lm.load(run, device="cpu")
    chats = {"source": "instruction", "target": "output", "chat": True, "preset": "tiny"}
    tuned, wide = (
        {},
        {n: train(text="de10.txt", model="llama", preset="tiny", max_steps=1, n_layers=n) for n in (1, 10)},
    )

    def as_arguments(keys: dict[str, Any]) -> list[str]:
        return [f"{key}={value}" for key, value in keys.items()]

    def chat_keys(n: int) -> dict[str, Any]:
        Path(f"chats{n}.json").write_text(json.dumps(rows[: 100 * n]))
        return chats | {"text": f"chats{n}.json", "max_steps": 5 * n}

    def further(n: int) -> dict[str, Any]:
        return {"init_from": run.path, "text": f"en{n}.txt", "max_steps": 20 * n}

    def grid(n: int) -> dict[str, Any]:
        return fresh("logs/de1-compare") and {"text": "de1.txt", "preset": "tiny", "max_steps": 20}

    yield row(
        "`train` on 100 chats, for 5 steps",
        lambda n: tuned.update({n: train(chat_keys(n))}),
        lambda n: ["train", *as_arguments(chat_keys(n))],
    )
    yield row("`train init_from`: 60 KB", lambda n: train(further(n)), lambda n: ["train", *as_arguments(further(n))])
    chatting = labml_lm.load(tuned[10], device="cpu", seq_len=1024)
    yield row(
        "`chat`: 50 tokens",
        lambda n: chatting.chat("Name a fruit.", max_new_tokens=50 * n, min_new_tokens=50 * n),
        lambda n: [
            *("chat", tuned[10].path, "seq_len=1024", "--prompt", "Name a fruit."),
            *("--max-new-tokens", 50 * n, "--min-new-tokens", 50 * n),
        ],
    )
    yield row(
        "`compare`: 2 runs",
        lambda n: labml_lm.compare(grid(n), vary={"d_model": [32, 64]}, seeds=n),
        lambda n: ["compare", *as_arguments(grid(n)), "--vary", "d_model=32,64", "--seeds", n],
    )
    for kind in ("hf", "gguf", "onnx"):
        yield row(
            f"`export --format {kind}`: 1 layer",
            lambda n, kind=kind: labml_lm.export(wide[n], uuid.uuid4().hex, format=kind),
            lambda n, kind=kind: ["export", wide[n].path, "--out", uuid.uuid4().hex, "--format", kind],
        )
    lines = Path("de10.txt").read_text(encoding="utf-8").splitlines()
    calls = {
        "`lm.score` with a context: 200 texts": lambda n: lm.score(lines[: 200 * n], context=lines[-1]),
        "`lm.attention`: 6 tokens": lambda n: lm.attention(lines[0].ljust(60)[: 6 * n])._repr_png_(),
    }
    for name, call in calls.items():
        yield name, "Python " + ", ".join(f"{timed(lambda n=n, call=call: call(n))[0]:.2f} s" for n in (1, 10)), ""


def commands(bench: Bench) -> Iterator[Row]:
    german, english = (
        (bench.data / f"multi30k/train.{side}").read_text(encoding="utf-8").splitlines(True) for side in ("de", "en")
    )
    for n in (1, 10):
        for name, lines in (("de", german[: 1000 * n]), ("en", english[: 1000 * n]), ("few", english[: 50 * n])):
            Path(f"{name}{n}.txt").write_text("".join(lines), encoding="utf-8")

    def row(name: str, call: Callable[[int], Any], arguments: Callable[[int], list[Any]]) -> Row:
        python = [timed(lambda n=n: call(n))[0] for n in (1, 10)]
        return (
            name,
            f"Python {python[0]:.2f} s, {python[1]:.2f} s; command {command(*arguments(1)).seconds:.1f} s, "
            f"{command(*arguments(10)).seconds:.1f} s",
            "",
        )

    def config(n: int) -> dict[str, Any]:
        return {"text": f"de{n}.txt", "preset": "tiny", "max_steps": 20 * n}

    for key, value in [
        *(("tokenizer", name) for name in ("character", "byte", "bpe", "whitespace", "basic_english")),
        ("model", "lstm"),
        ("objective", "diffusion"),
    ]:
        yield row(
            f"`train {key}={value}`: 70 KB and 20 steps",
            lambda n, keys={key: value}: fresh("data") and train(config(n) | keys),
            lambda n, keys={key: value}: (
                fresh("data") and ["train", *(f"{k}={v}" for k, v in (config(n) | keys).items())]
            ),
        )
    run, pair_run = (
        train(config(10)),
        train(source="en10.txt", target="de10.txt", tokenizer="bpe", preset="tiny", max_steps=200),
    )
    lm, translator = labml_lm.load(run, device="cpu"), labml_lm.load(pair_run, device="cpu")
    paused = [train(config(n), stop_after_steps=1) for n in (10, 1, 10, 1)]
    yield row("`resume`: 20 steps", lambda n: labml_lm.resume(paused.pop()), lambda n: ["resume", paused.pop().path])
    yield row(
        "`generate`: 200 tokens",
        lambda n: lm.generate("Ein", max_new_tokens=200 * n),
        lambda n: ["generate", run.path, "--prompt", "Ein", "--max-new-tokens", 200 * n],
    )
    yield row("`evaluate`: 70 KB", lambda n: lm.evaluate(f"de{n}.txt"), lambda n: ["evaluate", run.path, f"de{n}.txt"])
    yield row(
        "`evaluate --per-line`: 1,000 lines",
        lambda n: lm.evaluate(f"de{n}.txt", per_line=True),
        lambda n: ["evaluate", run.path, f"de{n}.txt", "--per-line"],
    )
    yield row(
        "`index`: 60 KB",
        lambda n: lm.index(f"en{n}.txt", out=fresh(f"store{n}")),
        lambda n: ["index", run.path, f"en{n}.txt", "--out", fresh(f"store{n}")],
    )
    yield row(
        "`neighbors` in that",
        lambda n: lm.neighbors("A man", datastore=f"store{n}"),
        lambda n: ["neighbors", run.path, "--datastore", f"store{n}", "--prompt", "A man"],
    )
    yield row(
        "`translate`: 50 lines",
        lambda n: translator.translate(Path(f"few{n}.txt")),
        lambda n: ["translate", pair_run.path, f"few{n}.txt"],
    )
    yield from _chats_grids_and_exports(bench, row, run)
    runs = labml_lm.list_runs()
    yield row(
        "`plot`: 1 run",
        lambda n: labml_lm.plot(runs[-n:], out="plot.png"),
        lambda n: ["plot", *(each.path for each in runs[-n:]), "--out", "plot.png"],
    )
    yield (
        f"`runs`: {len(runs)} runs",
        f"Python {timed(labml_lm.list_runs)[0]:.2f} s; command {command('runs').seconds:.1f} s",
        "",
    )
