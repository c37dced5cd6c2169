"""kNN retrieval, beside the faiss set-up of the kNN-LM paper."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import torch
from harness import Bench, Row, command, fresh, source_code, timed, train

import labml_lm
from labml_lm.retrieval.datastore import Datastore, fit_index
from labml_lm.retrieval.faiss_index import FaissIndex
from labml_lm.retrieval.mixing import Keyed, tune
from labml_lm.scoring.rows import plan_for
from labml_lm.scoring.settings import Reading

N_QUERIES = 20_480


def new_text(bench: Bench) -> Iterator[Row]:
    """Retrieval pays on text that the model was not trained on. Each part is whole lines of Multi30k's English."""
    lm, folder = labml_lm.load("hf:distilbert/distilgpt2", device="cpu", seq_len=256), bench.data / "multi30k"
    for name, file, n_lines in (("kept", "train", 4000), ("tune", "val", 300), ("test", "test_2016_flickr", 1000)):
        lines = (folder / f"{file}.en").read_text(encoding="utf-8").splitlines(keepends=True)
        Path(f"{name}.txt").write_text("".join(lines[:n_lines]), encoding="utf-8")
    report = lm.index("kept.txt", out=fresh("store"), tune="tune.txt")
    before, after = lm.evaluate("test.txt"), lm.evaluate("test.txt", datastore=report)
    details = f"perplexity {before.perplexity:.1f} to {after.perplexity:.1f}; {report.entries:,} keys"
    yield "distilgpt2's gain from 4,000 captions, on other ones", f"**{before.loss - after.loss:.2f}** ({details})", ""


def knn(bench: Bench) -> Iterator[Row]:
    import faiss

    run = train(text=bench.shakespeare, preset="small", max_seconds=bench.B / 2)
    lm = labml_lm.load(run, checkpoint="last", device="cpu")
    report = lm.index(out=fresh("store"))
    store, model = Datastore(report), Keyed(lm.predictor, "feed_forward")
    plan = plan_for(lm.run_text.tokens("valid"), model, None, Reading(max_tokens=N_QUERIES))
    with model.inference():
        states, targets = plan.rows(plan.units.subset(N_QUERIES)).read(model)
        own, queries = model.parts(states)
        logprobs = lm.predictor.score(own, targets)

    def loss_of(distances: np.ndarray, entries: np.ndarray) -> float:
        hits = torch.from_numpy(store.values(entries)) == targets[:, None]
        return tune(logprobs, torch.from_numpy(np.where(entries < 0, np.inf, distances)), hits)[2]

    def filled(index: faiss.Index) -> faiss.Index:
        for _, block in store.keys.blocks(0, store.entries):
            index.add(block)
        return index

    def ours() -> FaissIndex:
        fit_index(index := FaissIndex(), store.keys, "l2")
        return filled(index)

    def published() -> faiss.Index:
        index = faiss.index_factory(store.keys.width, "IVF4096,PQ64")
        index.train(store.keys.take(slice(1_000_000)))
        index.nprobe = 32
        return filled(index)

    (our_build, store.index), (their_build, theirs) = (
        timed(ours),
        timed(published),
    )
    our_search, found = timed(
        lambda: store.search(queries, store.facts["k"], store.facts["probes"], store.facts["rescore"])
    )
    their_search, their_found = timed(lambda: theirs.search(queries, 1024))
    exact = loss_of(*filled(faiss.IndexFlatL2(store.keys.width)).search(queries, 1024))
    yield f"Building the index of {store.entries:,} keys", f"**{our_build:.1f} s**", f"{their_build:.0f} s"
    yield "Queries per second", f"**{len(queries) / our_search:,.0f}**", f"{len(queries) / their_search:,.0f}"
    yield (
        "Loss over exact search with k = 1,024, each tuned",
        f"**{loss_of(*found) - exact:+.4f}**",
        f"{loss_of(*their_found) - exact:+.4f}",
    )


def ten_million_keys(bench: Bench) -> Iterator[Row]:
    run = train(text=source_code(11.2), preset="tiny", d_model=128, max_steps=300, valid_tokens=20_000)
    built = command("index", run.path, "--out", fresh("store"), "--json")
    searched = command("evaluate", run.path, "--datastore", "store", "--json")
    peaks = f"**{built.peak_gb:.1f} GB** to build in {built.seconds:.0f} s, **{searched.peak_gb:.1f} GB** to search"
    yield (
        f"{built.json['entries']:,} keys of width 128",
        f"{peaks} at {searched.json['tokens_per_second']:,.0f} tokens/s",
        "",
    )
    fresh("store")
