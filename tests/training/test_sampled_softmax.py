from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_same_weights, randomised
from torch.nn import functional as F

import labml_lm
from labml_lm.configs.forward import forward_of
from labml_lm.models.transformer import Transformer
from labml_lm.text.cache import Tokens
from labml_lm.training.sampled_softmax import RaggedSampledSoftmax, SampledSoftmax, draw, inclusion_probabilities

TEXT = Tokens(np.random.default_rng(0).zipf(1.5, 500) % 30)
BATCH = tuple(torch.from_numpy(TEXT.ids[start : start + 36].reshape(3, 12).T.copy()) for start in (0, 1))


@given(st.lists(st.integers(1, 10**6), min_size=5, max_size=40), st.integers(1, 5))
def test_each_token_is_drawn_with_its_probability_and_never_twice(counts, n_drawn):
    probabilities = inclusion_probabilities(weights := np.array(counts, float), n_drawn)
    assert probabilities.sum() == pytest.approx(n_drawn)
    assert probabilities == pytest.approx(np.minimum(weights * (probabilities / weights).max(), 1))
    drawn = draw(probabilities, 2000, np.random.default_rng(0))
    assert (np.diff(np.sort(drawn, 0), axis=0) > 0).all()
    assert np.bincount(drawn.ravel(), minlength=len(counts)) / 2000 == pytest.approx(probabilities, abs=0.06)


def with_gradients(loss, model):
    return [loss, *torch.autograd.grad(loss, list(model.parameters()))]


@pytest.mark.parametrize("kind", [SampledSoftmax, RaggedSampledSoftmax])
@pytest.mark.parametrize("pointer", [False, True])
def test_with_every_token_drawn_it_is_the_cross_entropy(pointer, kind):
    model = randomised(Transformer(30, 16, 1, 2, pointer=pointer))
    sampled, target = kind(model, 30, 30, lambda: TEXT.ids), BATCH[1].masked_fill(BATCH[0] == 2, -100)
    found = sampled(sampled.with_draws((BATCH[0], target), [0]), wants_logits=True)
    logits = model(BATCH[0])[0]
    expected = F.cross_entropy(logits.flatten(0, 1), target.flatten())
    torch.testing.assert_close(with_gradients(found.loss, model), with_gradients(expected, model), atol=1e-5, rtol=0)
    assert (found.logits.argmax(-1) == found.target).sum() == (logits.argmax(-1) == target).sum()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_loss_and_its_gradient_are_the_formulas(dtype):
    model = randomised(Transformer(30, 16, 1, 2))
    sampled = SampledSoftmax(model, 30, 8, lambda: TEXT.ids)
    data, target, drawn, _ = batch = sampled.with_draws(BATCH, [0])
    weights = (F.one_hot(drawn, 30).sum(0) / torch.from_numpy(sampled.probabilities)).float()
    logits = model(data)[0] + torch.where(F.one_hot(target, 30).bool(), 0, weights.log())
    expected = with_gradients(F.cross_entropy(logits.flatten(0, 1), target.flatten()), model)
    with torch.autocast("cpu", enabled=dtype == torch.bfloat16):
        loss = sampled(batch, wants_logits=False).loss
    for ours, theirs in zip(with_gradients(loss, model), expected, strict=True):
        assert (ours - theirs).norm() <= (1e-5 if dtype == torch.float32 else 0.08) * theirs.norm()


@pytest.mark.parametrize(("has_pairs", "model"), [(False, "transformer"), (True, "transformer"), (True, "llama")])
def test_it_changes_training_alone_and_repeats_however_the_batch_is_split(config, pairs, has_pairs, model):
    config |= {"tokenizer": "whitespace", "max_steps": 6, "optimizer": "SGD", "model": model}
    config |= pairs | {"text": None, "seq_len": 64, "batch_size": 32} if has_pairs else {}
    config |= {"sampled_softmax": 10 if has_pairs else 6}
    whole, sampled = labml_lm.train(config, sampled_softmax=0), labml_lm.train(config)
    assert whole.valid.loss != sampled.valid.loss == pytest.approx(whole.valid.loss, abs=0.05)
    assert labml_lm.load(sampled, checkpoint="last").evaluate().loss == pytest.approx(sampled.valid.loss, abs=1e-4)
    assert 0 < sampled.metrics["accuracy.train"].values[-1] < 1
    assert_same_weights(sampled, labml_lm.train(config, accumulation_steps=3), 1e-5)
    assert_same_weights(sampled, labml_lm.resume(labml_lm.train(config, stop_after_steps=2)))


def test_for_pairs_the_draws_follow_the_targets_and_not_the_sources(config, pairs):
    c = labml_lm.LMConfigs()
    c._set_values(config | pairs | {"text": None, "tokenizer": "whitespace", "seq_len": 64, "sampled_softmax": 6})
    sources, targets = (set(Path(pairs[side]).read_text().split()) for side in ("source", "target"))
    chances = dict(zip(c.text.itos, forward_of(c).sampled.probabilities, strict=True))
    assert max(chances[word] for word in sources - targets) < min(chances[word] for word in targets) / 5


def test_a_hook_that_reads_the_logits_gets_them_all(config, capsys):
    class Configs(labml_lm.LMConfigs):
        def other_metrics(self, output, target):
            assert output.shape[:2] == target.shape and output.shape[2] == self.n_tokens

    config |= {"tokenizer": "whitespace", "max_steps": 3}
    assert_same_weights(labml_lm.train(config, configs=Configs, sampled_softmax=6), labml_lm.train(config))
    assert "the run needs every logit, or the vocabulary is small: sampled_softmax" in capsys.readouterr().err
