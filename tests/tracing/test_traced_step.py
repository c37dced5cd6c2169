"""The traced step in the real ONNX Runtime, against the plain pass."""

import copy
import importlib
import pickle
import re
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import ROOT, randomised, run_process, sentences, story, write
from torch import nn

import labml_lm
from labml_lm import UserError
from labml_lm.fingerprint import is_users
from labml_lm.language_model import LanguageModel
from labml_lm.models.interface import View
from labml_lm.models.kernels import use_fast_kernels
from labml_lm.models.predictors import predictor_for
from labml_lm.models.transformer import Transformer
from labml_lm.tracing import choosing, graphs
from labml_lm.tracing.choosing import with_traced_step
from labml_lm.tracing.fixed_cache import FixedCache
from labml_lm.tracing.skeleton import Skeleton
from labml_lm.workers import pickled_with_code

pytest.importorskip("onnxruntime", reason="it has no build for Python 3.15 yet")
pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
PROMPTS = ["the old", "a", "the small cat sees a"]
SETTINGS = [
    {"temperature": 0, "max_new_tokens": 70},  # past the window
    {"seed": 1, "top_p": 0.9, "num_samples": 3, "repetition_penalty": 1.2},
    {"seed": 2, "stop": ["e", "a"]},  # rows end one by one
    {"beams": 4, "num_samples": 2, "no_repeat_ngram": 3},
    {"beams": 3, "stop": ["t"], "max_memory_length": 12},
]


@pytest.fixture
def n_steps(monkeypatch):
    """Counts the traced steps, so that the plain pass cannot stand in unnoticed."""
    calls, read = [], FixedCache.read
    monkeypatch.setattr(FixedCache, "read", lambda *arguments: calls.append(1) or read(*arguments))
    return lambda: len(calls)


def assert_same(ours, expected):
    if isinstance(ours, list):
        return [assert_same(*pair) for pair in zip(ours, expected, strict=True)]
    assert ours.tokens == expected.tokens
    assert ours.token_logprobs == pytest.approx(expected.token_logprobs, abs=2e-4)
    return None


def assert_decodes_alike(traced, plain, n_steps):
    for settings in SETTINGS:
        for prompts in (PROMPTS[0], PROMPTS):
            before, settings = n_steps(), {"max_new_tokens": 20} | settings
            assert_same(traced.generate(prompts, **settings), plain.generate(prompts, **settings))
            assert n_steps() > before
    assert_same(*(lm.fill("the [[3]] cat [[4]].", beams=2) for lm in (traced, plain)))


def pair_of(model, tokenizer, window, is_int8=False):
    plain = predictor_for(use_fast_kernels(randomised(model)), len(tokenizer), window)
    return LanguageModel(with_traced_step(plain, 0, True, is_int8), tokenizer), LanguageModel(plain, tokenizer)


def with_every_part(lm):
    """Its n-grams and its mix are wider than the examples that it is traced on, as those of the presets are."""
    parts = {"ngram_order": 8, "mix_reach": 6, "embedding_skip": True, "match_model": True, "pointer": True}
    return Transformer(len(lm.tokenizer), 16, 2, 2, None, 0.1, 64, 1, **parts)


def test_every_part_of_the_transformer_and_every_setting(lm, graph_cache, n_steps):
    traced, plain = pair_of(with_every_part(lm), lm.tokenizer, 300)
    assert_decodes_alike(traced, plain, n_steps)
    assert_same(*(each.generate(story(9)[:250], seed=0, max_new_tokens=60) for each in (traced, plain)))  # the pointer

    def in_phases(model):
        prefix = model.prefill("the old cat")
        first = model.generate([" sees", " likes"], cache=prefix, temperature=0, max_new_tokens=5, return_cache=True)
        own = {"position_ids": 2 * torch.arange(30), "temperature": 0, "max_new_tokens": 5}
        return [*first, model.generate(" a", cache=first[1].cache, **own), model.generate("a", cache=prefix, seed=0)]

    assert_same(in_phases(traced), in_phases(plain))
    twin, prefix = copy.deepcopy((traced, traced.prefill("the old")))
    assert_same(twin.generate(" cat", cache=prefix, seed=0), plain.generate("the old cat", seed=0))
    assert traced.attention("the cat").tolist() == plain.attention("the cat").tolist()


def test_any_reordering_in_place_equals_reading_those_rows_anew(lm, graph_cache):
    traced, plain = (each.predictor for each in pair_of(with_every_part(lm), lm.tokenizer, 300))

    @given(st.lists(st.lists(st.integers(0, 4), min_size=1, max_size=5), max_size=20), st.randoms())
    def check(choices, rng):
        ids, cache = torch.tensor([[1, 2], [1, 2], [1, 3], [0, 4], [0, 4]]), traced.new_cache()
        traced.read(ids, cache, View(ids > 0))
        for rows in choices:
            rows = [row % len(ids) for row in rows]
            ids = torch.cat([ids[rows], torch.tensor([[rng.randint(1, 2)] for _ in rows])], 1)
            states = traced.read(ids[:, -1:], cache := traced.reorder(cache, rows), View(ids > 0))
            expected = plain.log_probs(plain.read(ids, None, View(ids > 0))[:, -1])
            torch.testing.assert_close(traced.log_probs(states[:, -1]), expected, atol=1e-4, rtol=1e-4)

    with torch.no_grad():
        check()


@pytest.mark.parametrize("family", ["llama", "padded"])  # with shared keys; GPT-2 with packed layers
def test_causal_models_give_the_same_tokens(pretrained, graph_cache, n_steps, family):
    traced, plain = (labml_lm.load(pretrained[family].name, device="cpu", traced=each) for each in (True, False))
    assert_decodes_alike(traced, plain, n_steps)


def test_an_encoder_decoder_translates_the_same_and_nearly_so_in_int8(pretrained, graph_cache, n_steps):
    name, sources = pretrained["t5"].name, ["a", *sentences(6)]
    traced, plain = (labml_lm.load(name, device="cpu", traced=each) for each in (True, False))
    for settings in ({}, {"beams": 1, "alignment": True}):
        found = (lm.translate(sources, max_len_b=4, **settings).lines for lm in (traced, plain))
        assert_same(*([line.hypotheses[0] for line in lines] for lines in found))
    assert n_steps()
    tokens, ids = torch.arange(40).view(4, 10), [[5, 6, 7], [9], [20, 8], [30]]
    rounded, exact = (
        lm.predictor(tokens, lm.predictor.new_cache(ids))[0] for lm in (labml_lm.load(name, precision="int8"), plain)
    )
    assert 0 < (exact.exp() * (exact - rounded)).sum(-1).mean() < 0.02


def test_int8_scores_within_two_hundredths_of_a_nat(run, lm, graph_cache, cli):
    assert "traced=False" in cli("evaluate", run.path, "--precision", "int8", "--no-traced").err
    rounded = cli("evaluate", run.path, "--precision", "int8", "--json").json["loss"]
    assert 1e-6 < abs(rounded - lm.evaluate().loss) < 0.02
    with pytest.raises(UserError, match="not a torch module"):
        labml_lm.load(run, precision="int8").model  # noqa: B018


def test_a_datastore_an_ensemble_and_a_changed_module_work_beside_it(run, lm, graph_cache, n_steps):
    traced, settings = labml_lm.load(run, traced=True), {"beams": 2, "max_new_tokens": 9}
    assert_same(labml_lm.load([run, run], traced=True).generate("a", **settings), lm.generate("a", **settings))
    store = traced.index(out="store", max_entries=500)
    assert_same(*(each.generate("a", datastore=store, **settings) for each in (traced, lm)))
    assert n_steps()
    traced.model.head.weight.zero_()
    assert len(set(traced.generate("a", seed=0).token_logprobs)) == 1


def test_by_default_another_process_traces_it_once_that_pays_and_nothing_waits(config, project, monkeypatch, n_steps):
    run = labml_lm.train(config, ngram_rows=0, max_steps=3)
    monkeypatch.setattr(graphs, "user_cache", lambda: project / "cache")
    monkeypatch.setattr(choosing, "LOADING_SECONDS", 0.05)
    lm, expected = labml_lm.load(run), labml_lm.load(run, traced=False).generate("a", seed=0, max_new_tokens=20)
    lm.generate("a", max_new_tokens=2)
    assert not lm.predictor.tracing
    lm.predictor.spent = 100
    assert_same(lm.generate("a", seed=0, max_new_tokens=20), expected)
    assert not lm.predictor.tracing.done() and not n_steps()
    stream = lm.stream("a", seed=0, max_new_tokens=20)
    pieces = [next(stream) for _ in range(5)]
    lm.predictor.tracing.result(100)
    assert "".join([*pieces, *stream]) == expected.text and n_steps() > 15  # it changed over in the midst of the text
    later, before = labml_lm.load(run), n_steps()
    later.predictor.spent = 1
    assert_same(later.generate("a", seed=0, max_new_tokens=20), expected)
    assert n_steps() > before and not later.predictor.tracing


def test_the_users_code_is_traced_as_it_is_in_memory(lm, monkeypatch):
    code = "import torch\nclass Part(torch.nn.Module):\n    def forward(self, x): return x.tanh()\n"
    monkeypatch.syspath_prepend(write("edited_part.py", code).parent)
    model = Transformer(
        len(lm.tokenizer), 8, 1, 2, feed_forward=lambda _: importlib.import_module("edited_part").Part()
    )
    pickled = pickled_with_code(model, is_users)
    write("edited_part.py", code.replace("tanh", "sin"))
    monkeypatch.delitem(sys.modules, "edited_part")
    assert pickle.loads(pickled).blocks[0].feed_forward(torch.ones(1)) == torch.ones(1).tanh()


def test_the_cached_graph_goes_by_the_shape_and_the_code_but_not_by_the_weights():
    def key(width=16, code="x.tanh()", seed=0):
        exec(f"import torch\nclass Part(torch.nn.Module):\n    def forward(self, x): return {code}", scope := {})
        scope["Part"].__module__ = "__main__"
        model = Transformer(9, width, 1, 2, feed_forward=lambda layer: scope["Part"]())
        return Skeleton(predictor_for(randomised(model, seed), 9, 8)).key

    assert key() == key(seed=1) and len({key(), key(width=32), key(code="x.relu()")}) == 3


def test_another_process_finds_the_same_cached_graph(pretrained):
    key = f"Skeleton(labml_lm.load({pretrained['llama'].name!r}, device='cpu', traced=False).predictor).key"
    script = f"import labml_lm; from labml_lm.tracing.skeleton import Skeleton; print({key})"
    assert run_process([sys.executable, "-c", script]).stdout.strip() == eval(key)


class Branching(nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


class Deceiving(nn.Module):
    def forward(self, x):
        return x if torch.compiler.is_exporting() or x.size(1) < 9 else -x


class ByLength(nn.Module):
    def forward(self, x):
        return x if x.size(1) < 20 else -x


@pytest.mark.parametrize(
    "part, cause", [(Branching, "data-dependent"), (ByLength, "another way"), (Deceiving, "off those of the plain")]
)
def test_a_part_that_does_not_trace_truly_keeps_the_plain_pass(lm, graph_cache, part, cause):
    model = randomised(Transformer(len(lm.tokenizer), 8, 1, 2, feed_forward=lambda layer: part()))
    plain = predictor_for(model, len(lm.tokenizer), 16)
    with pytest.raises(UserError, match=cause):
        with_traced_step(plain, 0, True, False)
    automatic = with_traced_step(plain, 0, None, False)
    automatic.loading_at = 0
    assert_same(*(LanguageModel(each, lm.tokenizer).generate("a", seed=0) for each in (automatic, plain)))
    assert automatic.is_settled and not automatic.sessions


def test_what_cannot_have_a_traced_step_runs_plainly_or_says_why(run, diffusion_run, monkeypatch):
    with pytest.raises(UserError, match="does not trace"):
        labml_lm.load(diffusion_run, precision="int8")
    with pytest.raises(UserError, match="float32 weights"):
        labml_lm.load(run, precision="bfloat16", traced=True)
    monkeypatch.setitem(sys.modules, "onnxruntime", None)
    assert (predictor := labml_lm.load(run).predictor).plain is predictor
    with pytest.raises(UserError, match=r"\[onnx\]"):
        labml_lm.load(run, precision="int8")


@pytest.mark.parametrize("name", ["run", "lora_run"])
def test_the_export_generates_by_the_docs_example_without_torch(graph_cache, request, cli, name):
    run = request.getfixturevalue(name)
    assert cli("export", run.path, "--out", "my-onnx", "--format", "onnx").status == 0
    [example] = re.findall("```python\n(.*?)```", (ROOT / "docs/export.md").read_text(encoding="utf-8"), re.DOTALL)
    assert len(example.splitlines()) <= 15
    script = "import sys; sys.modules.update(torch=None, labml_lm=None)\n" + example.replace("It is", "the old")
    result, lm = run_process([sys.executable, "-c", script + "print(ids)"]), labml_lm.load(run)
    ids = lm.encode("the old")
    expected = lm.generate(ids, temperature=0, max_new_tokens=32 - len(ids), end_tokens=[]).tokens
    assert (result.stdout.splitlines()[-1:], result.stderr) == ([str(ids + expected)], "")
    assert b"site-packages" not in Path("my-onnx/model.onnx").read_bytes()
