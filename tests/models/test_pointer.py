"""The pointer keeps the model one normalised next-token model, wherever that is used."""

import copy
import math
import random

import pytest
import torch
from support import TINY, plain_log_probs, randomised, write

import labml_lm
from labml_lm.models.interface import View
from labml_lm.models.predictors import Ensemble, predictor_for
from labml_lm.models.transformer import Pointer, Transformer

MODEL = randomised(Transformer(20, 16, 1, 2, pointer=True))
MODEL.pointer.sentinel.data *= 8  # so that the tokens often beat it
IDS = torch.randint(20, (2, 12), generator=torch.Generator().manual_seed(0))


def by_the_formula(ids, width):
    """One position at a time, with RoPE as a product of complex numbers."""
    pointer, theta = MODEL.pointer, 10_000 ** (-torch.arange(4) / 4)
    x = MODEL.read(ids[None])[0, :, :16]
    turns = torch.polar(torch.ones(1), torch.arange(len(ids))[:, None] * theta)
    q, k = (torch.complex(*torch.layer_norm(y, (8,)).chunk(2, -1)) * turns for y in (pointer.query(x), pointer.key(x)))
    for t in range(len(ids)):
        likeness = [0, *(4.5 * torch.cosine_similarity(x[t], before, dim=0) for before in x[:t])]
        scores = sorted(((q[t] * k[j].conj()).real.sum() / 8**0.5 + likeness[j], ids[j]) for j in range(t + 1))[-width:]
        shares = torch.stack([x[t] @ pointer.sentinel + 5, *(score for score, _ in scores)]).softmax(0)
        probs = shares[0] * MODEL.head(x[t]).softmax(0)
        for share, (_, token) in zip(shares[1:], scores, strict=True):
            probs[token] += share
        yield probs


@pytest.mark.parametrize("width", [256, 5])
@torch.no_grad()
def test_the_probabilities_are_the_formulas(width, monkeypatch):
    monkeypatch.setattr(Pointer, "WIDTH", width)
    probs = MODEL(IDS.T)[0].exp()
    torch.testing.assert_close(probs[:, 0], torch.stack(list(by_the_formula(IDS[0], width))), atol=1e-5, rtol=0)
    torch.testing.assert_close(probs.sum(-1), torch.ones(12, 2))


def test_weights_that_have_grown_cannot_starve_the_head():
    """Muon moves a matrix at full speed however small its gradient, so those of an idle pointer grow."""
    model = Transformer(20, 16, 1, 2, pointer=True)
    for layer in (model.pointer.query, model.pointer.key):
        layer.weight.data *= 100
    assert model(IDS.T)[0].min() > math.log(1 / 20) - 5


def test_it_does_not_point_at_padding():
    is_real = torch.arange(12).expand(2, -1) >= 7
    log_probs, _ = predictor_for(MODEL, 20, 32)(IDS, view=View(real=is_real))
    torch.testing.assert_close(log_probs[0, 7:], plain_log_probs(MODEL, IDS[0, 7:].tolist()), atol=1e-4, rtol=0)


@torch.no_grad()
def test_it_joins_an_ensemble_in_bfloat16():
    models = [copy.deepcopy(MODEL), randomised(Transformer(20, 16, 1, 2))]
    expected = sum(model(IDS.T)[0].softmax(-1) for model in models).transpose(0, 1) / 2
    log_probs, _ = Ensemble([predictor_for(model.bfloat16(), 20, 32) for model in models])(IDS)
    assert (log_probs.exp() - expected).abs().sum(-1).mean() < 0.1


def words(choose):
    rng = random.Random(0)
    return " ".join(f"w{number}" for _ in range(400) for number in choose(rng))


def test_no_part_beats_ln_v_on_noise():
    text = write("noise.txt", words(lambda rng: rng.choices(range(50), k=32)))
    keys = {"tokenizer": "whitespace", "match_model": True, "sampled_softmax": 16}
    run = labml_lm.train(TINY | keys, text=text, max_steps=60, valid_every=20)
    assert run.config["pointer"] and run.config["ngram_rows"] and run.config["embedding_skip"]
    assert math.log(50) - 0.01 < min(run.metrics["loss.valid"].values) < math.log(50) + 0.1
    assert labml_lm.load(run, checkpoint="last").evaluate().loss == pytest.approx(run.valid.loss, abs=1e-4)


def test_it_repeats_rare_words_and_retrieval_keys_leave_it_out():
    """Each stretch has three words of five hundred."""
    keys = TINY | {"text": write("topics.txt", words(lambda rng: rng.choices(rng.sample(range(500), 3), k=32)))}
    plain, pointing = (labml_lm.train(keys, tokenizer="whitespace", max_steps=20, pointer=on) for on in (False, True))
    assert pointing.valid.loss < plain.valid.loss - 1
    lm = labml_lm.load(pointing, device="cpu")
    store = lm.index(out="store", key="hidden", max_entries=500)
    assert (store.path / "keys.bin").stat().st_size == store.entries * TINY["d_model"] * 2
    assert lm.evaluate(datastore=store, knn_lambda=0).loss == pytest.approx(lm.evaluate().loss, abs=1e-5)


def test_diffusion_refuses_it(config):
    with pytest.raises(labml_lm.UserError, match="Leave `pointer` out"):
        labml_lm.train(config, objective="diffusion", pointer=True)
