"""Generation and scoring, beside transformers, CTranslate2 and llama.cpp.

Each has a process of its own: beside another library's threads, any of them is much slower.
"""

import json
import subprocess
import sys
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch
from harness import Bench, Row, command, python, timed, train

import labml_lm

DISTILGPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
CASES = {"greedy": (1, 1), "beam 4": (1, 4), "batch 32": (32, 1)}  # rows and beams
N_PROMPT = 16

Job = tuple[list[list[int]], int, int]  # prompts, beams, and the number of new tokens


def apart(function: Callable[..., Any], *arguments: Any) -> Any:
    with torch.multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(function, arguments)


def _median(action: Callable[[], Any], rounds: int) -> tuple[float, Any]:
    return sorted((timed(action) for _ in range(rounds)), key=lambda each: each[0])[rounds // 2]


def converted(name: str) -> str:
    import ctranslate2

    if not Path(folder := "ct2-" + Path(name).name).exists():
        ctranslate2.converters.TransformersConverter(name).convert(folder)
    return folder


def ctranslate2_model(kind: str, name: str, precision: str) -> Any:
    import ctranslate2

    return getattr(ctranslate2, kind)(converted(name), compute_type=precision, intra_threads=torch.get_num_threads())


def _ours(name: str, keys: dict[str, Any], jobs: list[Job], rounds: int) -> list[tuple[float, Any]]:
    lm = labml_lm.load(name, device="cpu", **keys)

    def run(ids: Any, beams: int, length: int) -> Any:
        samples = lm.generate(ids, temperature=0, beams=beams, max_new_tokens=length, min_new_tokens=length)
        return [sample.tokens for sample in samples]

    return [_median(partial(run, *job), rounds) for job in jobs]


def _transformers(name: str, jobs: list[Job], rounds: int) -> list[tuple[float, Any]]:
    import transformers

    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)

    def run(ids: Any, beams: int, length: int) -> Any:
        ids, lengths = torch.tensor(ids), {"max_new_tokens": length, "min_new_tokens": length}
        return model.generate(ids, attention_mask=torch.ones_like(ids), num_beams=beams, **lengths)[
            :, N_PROMPT:
        ].tolist()

    return [_median(partial(run, *job), rounds) for job in jobs]


def _ctranslate2(name: str, precision: str, jobs: list[Job], rounds: int) -> list[tuple[float, Any]]:
    model = ctranslate2_model("Generator", name, precision)
    vocabulary = json.loads(Path(converted(name), "vocabulary.json").read_bytes())

    def run(ids: Any, beams: int, length: int) -> None:
        pieces, lengths = [[vocabulary[i] for i in row] for row in ids], {"max_length": length, "min_length": length}
        model.generate_batch(pieces, beam_size=beams, include_prompt_in_result=False, **lengths)

    return [_median(partial(run, *job), rounds) for job in jobs]


def _jobs(model: str, texts: list[str], length: int, cases: Any = CASES) -> list[Job]:
    lm = labml_lm.load(model, device="cpu", traced=False)
    ids = [lm.encode(text)[:N_PROMPT] for text in texts[:32]]
    return [(ids[: CASES[case][0]], CASES[case][1], length) for case in cases]


def _race(work: str, model: str, peer: str, texts: list[str], length: int, cases: Any = CASES) -> Iterator[Row]:
    jobs, rounds = _jobs(model, texts, length, cases), 3 if model.startswith("hf:") else 9
    apart(converted, peer)
    found = zip(
        apart(_ours, model, {"traced": True}, jobs, rounds),
        apart(_ours, model, {"traced": False}, jobs, rounds),
        apart(_transformers, peer, jobs, rounds),
        apart(_ctranslate2, peer, "float32", jobs, rounds),
        strict=True,
    )
    for case, (ids, _, _), results in zip(cases, jobs, found, strict=True):
        traced, plain, transformers, ctranslate2 = (len(ids) * length / seconds for seconds, _ in results)
        is_same = results[0][1] == results[1][1] == results[2 if model.startswith("hf:") else 1][1]
        yield (
            f"{work}, {case}",
            f"**{traced:,.0f}**; plain {plain:,.0f}" + "; OTHER TOKENS" * (not is_same),
            f"transformers {transformers:,.0f}; CTranslate2 {ctranslate2:,.0f}",
        )


def _long_lines(bench: Bench) -> list[str]:
    lines = (bench.data / "wikitext-2/wiki.test.raw").read_text(encoding="utf-8").splitlines()
    return [line for line in lines if len(line) > 200]


def _llama_cpp(file: Path, length: int) -> float:
    """By its own `llama-bench`, which does not choose the tokens."""
    sizes = ["-p", "0", "-n", "0", "-pg", f"{N_PROMPT},{length}", "-t", str(torch.get_num_threads())]
    out = subprocess.run(["llama-bench", "-m", file, *sizes, "-o", "json"], capture_output=True, check=True).stdout
    return length / (json.loads(out)[0]["avg_ns"] / 1e9)


def smollm2(bench: Bench) -> Iterator[Row]:
    model, texts, length = f"hf:{SMOLLM2}", _long_lines(bench), 64
    yield from _race("SmolLM2-135M", model, SMOLLM2, texts, length, ["greedy"])
    if not (whole := Path("smollm2.gguf")).exists():  # only a run can be exported, and its weights do not matter
        keys = {"max_steps": 1, "batch_size": 1, "seq_len": 32, "valid_tokens": 32, "sample_length": 0}
        labml_lm.export(train(keys, model=model, text=bench.shakespeare), whole)
        subprocess.run(["llama-quantize", whole, "smollm2-q8.gguf", "Q8_0"], capture_output=True, check=True)
    jobs = _jobs(model, texts, length, ["greedy"])
    [(ours, _)] = apart(_ours, model, {"precision": "int8"}, jobs, 7)
    [(theirs, _)] = apart(_ctranslate2, SMOLLM2, "int8", jobs, 7)
    q8, f32 = (_llama_cpp(file, length) for file in (Path("smollm2-q8.gguf"), whole))
    text = "\n".join(texts)[:40_000]
    exact, rounded = (labml_lm.load(model, precision=each).evaluate(text=text).loss for each in ("float32", "int8"))
    yield (
        "The same in int8",
        f"**{length / ours:.0f}**, at {rounded - exact:+.3f} nats",
        f"CTranslate2 in int8 {length / theirs:.0f}; llama.cpp in Q8_0 {q8:.0f}, in float32 {f32:.0f}",
    )


def long_texts(bench: Bench) -> Iterator[Row]:
    lm = labml_lm.load(train(text=bench.shakespeare, preset="tiny", max_steps=100), device="cpu", traced=True)
    for settings in ({"no_repeat_ngram": 12}, {"repetition_penalty": 1.1}, {"beams": 4, "no_repeat_ngram": 12}):
        runs = [timed(partial(lm.generate, "A", max_new_tokens=n, seed=0, **settings)) for n in (2_000, 20_000)]
        assert [len(sample.tokens) for _, sample in runs] == [2_000, 20_000]
        named = " ".join(f"{name}={value}" for name, value in settings.items())
        yield f"20,000 tokens over 2,000, with `{named}`", f"**{runs[1][0] / runs[0][0]:.1f}** times as long", ""


def generation(bench: Bench) -> Iterator[Row]:
    import tokenizers
    import transformers

    texts = [line for line in bench.shakespeare.read_text().splitlines() if len(line) > 40]
    sizes = {"d_model": 128, "n_layers": 4, "n_heads": 4, "n_local_layers": 0}  # attention in every layer, as GPT-2 has
    run = train(sizes, text=bench.shakespeare, preset="small", max_steps=30)
    lm = labml_lm.load(run, device="cpu")
    end = len(lm.tokenizer) - 1
    config = transformers.GPT2Config(
        vocab_size=end + 1, n_positions=256, n_embd=128, n_layer=4, n_head=4, bos_token_id=end, eos_token_id=end
    )
    transformers.GPT2LMHeadModel(config).save_pretrained("gpt2-128")
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel(lm.tokenizer.stoi, "<unk>"))
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, unk_token="<unk>", bos_token="<unk>", eos_token="<unk>"
    ).save_pretrained("gpt2-128")
    yield from _race("4 layers of width 128", run.run, "gpt2-128", texts, 200)
    yield from _race("distilgpt2", f"hf:{DISTILGPT2}", DISTILGPT2, _long_lines(bench), 64)


def scoring(bench: Bench) -> Iterator[Row]:
    Path("wiki.txt").write_text(
        (bench.data / "wikitext-2/wiki.test.raw").read_text(encoding="utf-8")[:100_000], encoding="utf-8"
    )
    for context in (0, 512):
        ours = command(
            "evaluate", f"hf:{DISTILGPT2}", "wiki.txt", "--context-window", context, "--device", "cpu", "--json"
        )
        theirs = python(__file__, "wiki.txt", context)
        speed, apart = ours.json["tokens_per_second"], abs(ours.json["loss"] - theirs.json["loss"])
        yield (
            f"Context window {context}",
            f"**{speed:,.0f} tokens/s**, {ours.peak_gb:.2f} GB",
            f"{theirs.json['seconds'] / ours.json['seconds']:.1f} times as long, "
            f"{theirs.peak_gb:.2f} GB; the losses are {apart:.0e} apart",
        )


def _plain_loop(path: str, context: int) -> None:
    import transformers

    model, tokenizer = (
        transformers.AutoModelForCausalLM.from_pretrained(DISTILGPT2),
        transformers.AutoTokenizer.from_pretrained(DISTILGPT2),
    )

    @torch.no_grad()
    def loss() -> float:
        ids, total, done = tokenizer(Path(path).read_text(encoding="utf-8"), return_tensors="pt").input_ids[0], 0.0, 0
        while done < len(ids) - 1:
            start = max(done - context, 0)
            window = ids[start : start + 1025]
            logits = model(window[None, :-1], use_cache=False).logits[0, done - start :]
            total += torch.nn.functional.cross_entropy(logits, window[done - start + 1 :], reduction="sum").item()
            done += len(logits)
        return total / done

    print(json.dumps(dict(zip(("seconds", "loss"), timed(loss), strict=True))))


if __name__ == "__main__":
    _plain_loop(sys.argv[1], int(sys.argv[2]))
