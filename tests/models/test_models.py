import copy
import runpy
import shutil

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import plain_log_probs, randomised

import labml_lm
from labml_lm.models import transformer
from labml_lm.models.interface import View
from labml_lm.models.kernels import convolve, drop, use_fast_kernels
from labml_lm.models.kv_cache import GrowingKVCache, KVCache
from labml_lm.models.lstm import LSTM
from labml_lm.models.packing import pack_linear_layers
from labml_lm.models.predictors import Ensemble, ModulePredictor, predictor_for
from labml_lm.models.transformer import Transformer

PARTS = {"ngram_rows": 64, "n_local_layers": 1, "ngram_order": 6, "embedding_skip": True, "pointer": True}
PARTS |= {"match_model": True, "mix_reach": 3, "ngram_lookahead": True}  # a causal model must leave out the last
PLAIN_TRANSFORMER = randomised(Transformer(20, 16, 3, 2, **PARTS))
TRANSFORMER = use_fast_kernels(copy.deepcopy(PLAIN_TRANSFORMER))
RECURRENT = randomised(LSTM(20, 16, 2))
IDS = torch.randint(20, (3, 24), generator=torch.Generator().manual_seed(0))


def close(first, second):
    torch.testing.assert_close(first, second, atol=1e-4, rtol=0)


def check_cache(predictor, reference, cuts):
    rows, cache, order = torch.arange(3), None, torch.tensor([2, 0, 0])
    for start, end in zip([0, *cuts], [*cuts, 24], strict=True):
        log_probs, cache = predictor(IDS[rows, start:end], cache)
        for row, own in zip(rows, log_probs, strict=True):
            close(own, reference(IDS[row, :end].tolist())[start:])
        cache, rows = cache.select(order), rows[order]  # as a beam search does


@given(st.sets(st.integers(1, 23), max_size=6))
def test_cached_and_uncached_agree_also_after_reordering(cuts):
    for model in (TRANSFORMER, RECURRENT):
        for predictor in (predictor_for(model, 20, 32), ModulePredictor(model, 20, 32)):
            check_cache(predictor, lambda ids, model=model: plain_log_probs(model, ids), sorted(cuts))


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_hugging_face_models_agree_with_transformers(pretrained, family):
    model = pretrained[family].model
    predictor = labml_lm.load(pretrained[family].name, device="cpu").predictor
    check_cache(predictor, lambda ids: model(torch.tensor([ids])).logits[0].log_softmax(-1).detach(), [5, 6, 7, 15])


def test_an_ensemble_averages_probabilities():
    ensemble = Ensemble([predictor_for(model, 20, 32) for model in (TRANSFORMER, RECURRENT)])
    check_cache(
        ensemble,
        lambda ids: ((plain_log_probs(TRANSFORMER, ids).exp() + plain_log_probs(RECURRENT, ids).exp()) / 2).log(),
        [9],
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_no_position_sees_a_later_one(dtype):
    changed = IDS.clone()
    changed[:, 10:] = 0
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        before, after = (TRANSFORMER(ids.T)[0] for ids in (IDS, changed))
    assert torch.equal(before[:10], after[:10])
    assert not torch.equal(before[10], after[10])
    assert (before.float() - TRANSFORMER(IDS.T)[0]).abs().mean() < 0.1


def test_a_mask_hides_tokens_from_the_n_grams_and_the_mix_too():
    """Two texts in one row, with a mask between them, give what each gives alone."""
    document = torch.arange(24) >= 10
    mask = (document[:, None] == document).tril()[None]
    log_probs, _ = predictor_for(TRANSFORMER, 20, 32)(IDS[:1], view=View(mask=mask))
    close(log_probs[0, 10:], plain_log_probs(TRANSFORMER, IDS[0, 10:].tolist()))


def test_padding_changes_nothing_for_a_model_that_reads_both_ways():
    model = randomised(Transformer(20, 16, 2, 2, causal=False, **PARTS | {"pointer": False, "mix_reach": 4}))
    padded = torch.cat([IDS, torch.full((3, 5), -1)], 1)
    close(model(padded.T, padded=True)[0][:24], model(IDS.T)[0])
    assert not torch.allclose(model(IDS.T)[0][0], model(IDS.T[:-1])[0][0])


@pytest.mark.parametrize("order", [2, 3, 4])
def test_with_lookahead_a_token_reads_one_row_for_each_n_gram_that_holds_it(order):
    model = Transformer(20, 16, 1, 2, ngram_rows=1 << 16, causal=False, ngram_order=order, ngram_lookahead=True)
    seen = []
    model.ngrams.sum_rows = lambda table, rows: seen.append(set(rows[0, 12].tolist())) or 0
    for changed in range(-1, 24):
        model.read(torch.where(torch.arange(24) == changed, 20, IDS[:1]))
    grams = [range(start, start + n) for n in range(2, order + 1) for start in range(13 - n, 13)]
    assert len(seen[0]) == len(grams)
    assert [len(seen[0] - rows) for rows in seen[1:]] == [sum(i in gram for gram in grams) for i in range(24)]


def test_dropout_drops_its_share_and_keeps_the_mean():
    torch.manual_seed(0)
    kept = drop(torch.ones(333, 301), 0.3)
    assert (kept == 0).float().mean() == pytest.approx(0.3, abs=0.01)
    assert kept.mean() == pytest.approx(1, abs=0.02)


def test_packed_layers_compute_the_same():
    model, x = (
        torch.nn.Sequential(torch.nn.Linear(300, 500), torch.nn.Linear(500, 301, bias=False)),
        torch.randn(2, 7, 300),
    )
    expected = model(x).detach()
    pack_linear_layers(model)
    close(model(x), expected)
    close(model(x.transpose(0, 1)), expected.transpose(0, 1))


def test_many_rows_step_as_each_would_alone():
    ids = torch.randint(20, (12, 9), generator=torch.Generator().manual_seed(1))
    predictor = predictor_for(TRANSFORMER, 20, 32)
    _, cache = predictor(ids[:, :1])
    for end in range(2, 10):
        log_probs, cache = predictor(ids[:, end - 1 : end], cache)
        close(log_probs[:, 0], torch.stack([plain_log_probs(TRANSFORMER, row[:end].tolist())[-1] for row in ids]))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_fast_kernels_give_the_plain_models_logits_and_gradients(dtype):
    found = []
    for model in map(copy.deepcopy, (PLAIN_TRANSFORMER, TRANSFORMER)):
        with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
            logits = model(IDS.T)[0].float()
        logits.square().mean().backward()
        found.append([logits, *(parameter.grad for parameter in model.parameters())])
    assert TRANSFORMER.blocks[1].attention.attend is not PLAIN_TRANSFORMER.blocks[1].attention.attend
    for plain, fast in zip(*found, strict=True):
        assert (plain - fast).norm() <= (1e-5 if dtype == torch.float32 else 0.08) * plain.norm()


@pytest.mark.parametrize("width", [1, 3, 4, 9])
def test_the_fast_convolution_is_torchs_at_every_width(width):
    x, weight = torch.randn(2, 20, 8, requires_grad=True), torch.randn(width, 8, requires_grad=True)
    ours, theirs = convolve(x, weight, None), torch.conv1d(x.mT, weight.T[:, None], groups=8).mT
    close(*([y, *torch.autograd.grad(y.square().sum(), (x, weight))] for y in (ours, theirs)))


def test_a_copy_of_the_models_file_works_alone():
    model = runpy.run_path(shutil.copy(transformer.__file__, "alone.py"))["Transformer"](20, 16, 3, 2, **PARTS)
    model.load_state_dict(TRANSFORMER.state_dict())
    close(model(IDS.T)[0], TRANSFORMER(IDS.T)[0])


def test_one_traced_step_decodes_at_every_position():
    class Step(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = PLAIN_TRANSFORMER

        def forward(self, tokens, slots, buffers, recent):
            cache = KVCache(buffers, recent, slots)
            return self.model.logits(self.model.read(tokens, cache)), cache.recent

    with torch.no_grad():
        PLAIN_TRANSFORMER.read(IDS[:, :1], shapes := GrowingKVCache())
        buffers, recent = ([torch.zeros(x.shape, dtype=x.dtype) for x in xs] for xs in (shapes.buffers, shapes.recent))
        step = torch.export.export(Step(), (IDS[:, :1], torch.tensor([0]), buffers, recent)).module()
        for position, expected in enumerate(PLAIN_TRANSFORMER(IDS.T)[0]):
            logits, recent = step(IDS[:, position, None], torch.tensor([position]), buffers, recent)
            close(logits[:, 0], expected)
