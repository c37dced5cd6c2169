import json
import math
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from support import german, randomised, sentences, story, write

import labml_lm
from labml_lm import LanguageModel, UserError
from labml_lm.models.predictors import predictor_for
from labml_lm.models.transformer import Transformer
from labml_lm.retrieval import building
from labml_lm.retrieval.datastore import Datastore
from labml_lm.retrieval.mixing import neighbor_weights
from labml_lm.text.tokenizers import Words, whitespace


@pytest.fixture(scope="module")
def store(lm, shared):
    return lm.index(out=shared / "store", dtype="float32")


def key_of(lm, ids):
    seen = []
    with lm.predictor.plain.model.blocks[-1].feed_forward.up.register_forward_hook(
        lambda _, inputs, output: seen.append(inputs[0])
    ):
        return lm.predictor.plain.model(torch.tensor(ids)[:, None])[0][-1, 0].softmax(-1), seen[0][0, -1]


def test_the_runs_own_corpus_never_leaks_its_validation_text(lm, store, corpus):
    text = corpus.read_text()
    copy = lm.index(write("copy.txt", text.replace("\n", "\r\n")), out="copy", dtype="float32")
    assert store.entries == copy.entries == int(0.9 * len(text)) - 1 == lm.evaluate(split="train").tokens
    assert (copy.knn_lambda, copy.temperature) == (store.knn_lambda, store.temperature)
    assert lm.evaluate(datastore=store).loss == pytest.approx(store.loss_after, abs=1e-4)
    assert store.loss_before == pytest.approx(lm.evaluate().loss, abs=1e-4)
    assert lm.evaluate(datastore=store).in_datastore < 0.05
    assert lm.evaluate(corpus, datastore=store).in_datastore == pytest.approx(0.9, abs=0.02)


def test_a_datastore_helps_with_words_that_the_model_never_saw(lm):
    def text(seed):
        return story(150, seed).replace("king", "knight").replace("likes", "dislikes")

    report = lm.index(write("a.txt", text(1)), out="store")
    assert report.knn_lambda > 0
    assert lm.evaluate(text=text(2), datastore=report).loss < lm.evaluate(text=text(2)).loss - 0.2


def test_a_text_to_store_is_tokenized_once(lm, monkeypatch):
    monkeypatch.setattr("labml_lm.text.snapshot._TEXT_BLOCK", 500)
    text, encode, counts = story(600, seed=3), lm.tokenizer.encode, []
    monkeypatch.setattr(lm.tokenizer, "encode", lambda block: counts.append(len(block)) or encode(block))
    lm.index(write("a.txt", text), out="store", max_entries=200)
    assert len(text) <= sum(counts) < 1.2 * len(text)


def test_another_file_is_stored_whole_but_not_tuned_on_itself(lm):
    noise = "".join(np.random.default_rng(0).choice(list("abcde"), 30_000))
    report = lm.index(write("noise.txt", noise), out="store")
    assert report.entries == Datastore("store").index.index.ntotal == 29_999
    assert hasattr(Datastore("store").index.index, "nprobe")
    assert report.loss_after > math.log(5) - 0.02  # finding itself, it would be near zero
    assert 0.7 < report.recall <= 1


@pytest.mark.parametrize("metric", ["l2", "dot"])
@pytest.mark.parametrize("rescore", [False, True])
def test_the_prediction_follows_the_formula(lm, metric, rescore):
    ids, prompt = lm.encode(story(9, seed=4)[:101]), lm.encode("the old c")
    lm.index(write("small.txt", story(9, seed=4)[:101]), out="store", metric=metric, dtype="float32")
    keys = torch.stack([key_of(lm, ids[(end - 1) // 32 * 32 : end])[1] for end in range(1, 101)])
    model, query = key_of(lm, prompt)
    distances = (keys - query).square().sum(1) if metric == "l2" else -(keys @ query)
    expected = 0.7 * model + 0.3 * torch.zeros_like(model).index_add(
        0, torch.tensor(ids[1:]), (-distances / 9).softmax(0)
    )
    settings = {"datastore": "store", "k": 1024, "knn_lambda": 0.3, "knn_temperature": 9, "rescore": rescore}
    for sample in lm.generate(prompt, max_new_tokens=1, beams=4, num_samples=4, **settings):
        assert sample.logprob == pytest.approx(expected[sample.tokens[0]].log().item(), abs=1e-3)
    assert lm.score("the old ca", **settings).token_logprobs[-1] == pytest.approx(
        expected[lm.encode("a")[0]].log().item(), abs=1e-3
    )


def test_missing_neighbours_get_no_weight_and_lambda_zero_is_the_base_model(lm, store):
    weights = neighbor_weights(torch.tensor([[1.0, 1.0, math.inf], [math.inf] * 3]), 1.0)
    assert weights.tolist() == [[0.5, 0.5, 0], [0, 0, 0]]
    assert lm.evaluate(datastore=store, knn_lambda=0).loss == lm.evaluate().loss
    assert lm.generate("a", datastore=store, knn_lambda=0, seed=0) == lm.generate("a", seed=0)


def test_batches_and_caches_work_with_a_datastore(lm, store):
    settings = {"datastore": store, "knn_lambda": 0.5, "temperature": 0, "max_new_tokens": 40}
    assert [s.text for s in lm.generate(["a", "the red"], **settings)] == [
        lm.generate(p, **settings).text for p in ("a", "the red")
    ]


def test_a_large_id_survives_half_precision_keys():
    tokenizer = Words(whitespace, [str(i) for i in range(70_001)])
    lm = LanguageModel(predictor_for(randomised(Transformer(70_001, 8, 1, 2)), 70_001, 8), tokenizer)
    lm.index(write("a.txt", "1 70000 2 3 4"), out="store")
    assert lm.generate("1", datastore="store", knn_lambda=1, k=1, max_new_tokens=2).tokens == [70_000, 2]


def test_an_interrupted_build_goes_on_where_it_was(lm, store, monkeypatch):
    monkeypatch.setattr(building, "SHARD_ENTRIES", 2000)
    calls = []

    def interrupt(*_):
        calls.append(1)
        if len(calls) == 30:
            raise KeyboardInterrupt

    with lm.predictor.plain.model.embedding.register_forward_hook(interrupt):
        with pytest.raises(KeyboardInterrupt):
            lm.index(out="store", dtype="float32", max_tokens=256)
        with pytest.raises(UserError, match="unfinished"):
            lm.evaluate(datastore="store")
        lm.index(out="store", dtype="float32", max_tokens=256)
    assert len(calls) < 30 + store.entries / 256 - 10
    np.testing.assert_allclose(
        Datastore("store").keys.take(slice(None)), Datastore(store).keys.take(slice(None)), atol=1e-4
    )


def test_a_cap_and_a_context_window(lm):
    assert lm.index(out="capped", max_entries=1000, context_window=8, key="hidden").entries == 1000
    assert Datastore("capped").positions.tolist() == list(range(1, 1001))


def test_a_datastore_moves_and_guards_itself(lm, store, word_run):
    shutil.copytree(store, "moved")
    assert lm.evaluate(datastore="moved").loss == lm.evaluate(datastore=store).loss
    with pytest.raises(UserError, match="another model"):
        labml_lm.load(word_run).generate("a", datastore="moved")
    with pytest.raises(UserError, match="another corpus"):
        lm.index(write("a.txt", story(9)), out="moved", dtype="float32")
    with pytest.raises(UserError, match="already holds something"):
        lm.index(out=".")
    for name in ("keys.bin", "index.faiss", "positions.bin", "tokens.bin", "datastore.json"):
        shutil.copytree(store, name)
        write(Path(name, name), Path(name, name).read_bytes()[:-16])
        with pytest.raises(UserError, match=f"{name} is damaged"):
            lm.evaluate(datastore=name)


def test_neighbours_come_with_their_context_file_and_line(run, cli):
    write("texts/a.txt", story(5, seed=1))
    write("texts/b.txt", "a cat\n\nsmall birds like old dogs and kings.\n" + story(5, seed=2))
    assert {"entries", "lambda", "temperature", "seconds"} <= set(
        cli("index", run.path, "texts", "--out", "store", "--json").json
    )
    lines = cli(
        "neighbors", run.path, "--datastore", "store", "--prompt", "small birds like old dogs and k"
    ).out.splitlines()
    assert any(line.endswith(f" like old dogs and k[[i]]  {Path('texts/b.txt')}:3") for line in lines)
    distances = [float(line.split()[0]) for line in lines[1:]]
    assert distances == sorted(distances)
    assert (
        len(
            cli("neighbors", run.path, "--datastore", "store", "--prompt", "a", "--max-new-tokens", 3, "--json").json[
                "positions"
            ]
        )
        == 3
    )


def test_the_dump_explains_the_loss(lm, store):
    result = lm.evaluate(text=story(2, seed=7), datastore=store, knn_lambda=0.25, k=4, dump_neighbors="dump.jsonl")
    rows = [json.loads(line) for line in Path("dump.jsonl").read_text().splitlines()]
    assert [row["position"] for row in rows] == list(range(1, result.tokens + 1))
    assert -sum(
        math.log(0.75 * row["model_probability"] + 0.25 * row["knn_probability"]) for row in rows
    ) == pytest.approx(result.total_loss, rel=1e-4)
    assert {len(row[name]) for row in rows for name in ("neighbors", "distances", "values")} == {4}


@pytest.mark.parametrize("family", ["gpt2", "bert"])
def test_an_encoders_keys_never_see_the_next_word(word_run, pretrained, family):
    lm, start = labml_lm.load(word_run, device="cpu"), "the old king sees a "
    for name, ending in (("first", "red cat.\n" + story(8)), ("second", "small dog.\n" + story(8, seed=1))):
        lm.index(write(f"{name}.txt", start + ending), out=name, encoder=pretrained[family].name, dtype="float32")
    first, second = (Datastore(name).keys.take(slice(6)) for name in ("first", "second"))
    np.testing.assert_allclose(first[:5], second[:5], atol=1e-5)
    assert not np.allclose(first[5], second[5], atol=1e-3)
    assert lm.generate(start, datastore="second", k=1, knn_lambda=1, max_new_tokens=2).text == " small dog."


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_hugging_face_models_retrieve(pretrained, family):
    lm = labml_lm.load(pretrained[family].name, device="cpu")
    for key in ("feed_forward", "hidden"):
        lm.index(write("a.txt", story(3)), out=key, key=key)
        assert story(3).startswith(
            str(lm.generate(story(3).split()[0], datastore=key, k=1, knn_lambda=1, max_new_tokens=9))
        )


def test_leaks_that_are_not_exact_copies_are_refused(lm, corpus):
    with pytest.raises(UserError, match="training and validation text"):
        lm.index(write("more.txt", corpus.read_text() + "one more line\n"), out="store")
    with pytest.raises(UserError, match="would find itself"):
        lm.index(tune=corpus, out="store")
    assert not Path("store").exists()


def test_a_file_shorter_than_the_window_is_tuned_too(lm):
    assert lm.index(write("short.txt", "gdk" * 10), out="store").knn_lambda > 0.5


def test_pairs_are_stored_in_their_own_order_whatever_the_batches(pair_run):
    lm, lines = (
        labml_lm.load(pair_run, device="cpu"),
        [line.split()[: 1 + i * 3 % 7] for i, line in enumerate(sentences(9))],
    )
    source, target = (
        write("a.en", "\n".join(map(" ".join, lines))),
        write("a.de", german("the cat") + "\n" + "ein\n" * 8),
    )
    lm.index(source=source, target=target, out="store", dtype="float32", max_tokens=24, max_entries=18)
    store = Datastore("store")
    ids, expected = store.tokens.ids.tolist(), []
    ends = [i + 1 for i, token in enumerate(ids) if token == lm.tokenizer.end_id]
    for start, middle, end in zip([0, *ends[1::2]], ends[::2], ends[1::2], strict=False):
        expected += [(position, key_of(lm, ids[start:position])[1]) for position in range(middle, end)]
    assert store.positions.tolist() == [position for position, _ in expected[:18]]
    np.testing.assert_allclose(store.keys.take(slice(None)), [key.numpy() for _, key in expected[:18]], atol=1e-4)


def test_an_ensemble_retrieves_by_its_first_members_keys(run, lm, store):
    twice = labml_lm.load([run, run], device="cpu")
    own = twice.index(out="store", dtype="float32")
    settings = {"knn_lambda": 0.5, "knn_temperature": 3}
    assert twice.evaluate(datastore=own, **settings).loss == pytest.approx(
        lm.evaluate(datastore=store, **settings).loss
    )
    settings |= {"max_new_tokens": 9, "beams": 2}
    assert twice.generate("a", datastore=own, **settings).text == lm.generate("a", datastore=store, **settings).text
