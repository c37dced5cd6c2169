import itertools
import math
from collections import Counter

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import randomised, read_json

import labml_lm
from labml_lm import LanguageModel, UserError
from labml_lm.models.predictors import predictor_for
from labml_lm.models.transformer import Transformer
from labml_lm.objectives import Diffusion
from labml_lm.text.tokenizers import Words

SEQUENCES = torch.tensor(list(itertools.product(range(2), repeat=3)))
TRUTH = torch.tensor([0.3, 0.02, 0.08, 0.1, 0.05, 0.15, 0.05, 0.25])


class Oracle(torch.nn.Module):
    """The exact posterior of each of three bits, given those that are not masked."""

    def __init__(self):
        super().__init__()
        self.truth = torch.nn.Parameter(TRUTH.clone())

    def forward(self, data):
        fits = ((data.T[:, None] == SEQUENCES) | (data.T[:, None] == 2)).all(-1) * self.truth
        return torch.einsum("bs,stv->tbv", fits, torch.nn.functional.one_hot(SEQUENCES).float()).log()


def diffusion_lm(model, letters, window):
    return LanguageModel(
        predictor_for(model, len(letters), window, mask_id=len(letters)), Words(list, letters, keeps_text=True)
    )


ORACLE = diffusion_lm(Oracle(), "ab", 3)
RANDOM = diffusion_lm(randomised(Transformer(4, 16, 1, 2, causal=False)), "abcd", 16)


def frequencies(lm, **settings):
    counts = Counter(tuple(s.tokens) for s in lm.generate(max_new_tokens=3, num_samples=5000, seed=0, **settings))
    return torch.tensor([counts[tuple(row)] / 5000 for row in SEQUENCES.tolist()])


def test_a_uniform_predictor_has_a_bound_of_ln_v():
    uniform = diffusion_lm(Transformer(4, 8, 1, 2, causal=False), "abcd", 64)  # its output layer starts at zero
    result = uniform.evaluate(text="abcd" * 8000, draws=2)
    assert result.loss == pytest.approx(math.log(4), abs=3 * result.standard_error)
    assert 0 < result.standard_error < 0.02
    assert "upper bound" in str(result)


def test_the_bound_is_tight_for_the_true_posterior_and_higher_for_another_model():
    rows = SEQUENCES[np.random.default_rng(0).choice(8, 6000, p=TRUTH.double() / TRUTH.double().sum())]
    text, entropy = "".join("ab"[bit] for bit in rows.flatten()) + "a", -(TRUTH * TRUTH.log()).sum().item() / 3
    exact, wrong = (
        ORACLE.evaluate(text=text),
        diffusion_lm(randomised(Transformer(2, 16, 1, 2, causal=False)), "ab", 3).evaluate(text=text),
    )
    assert exact.loss == pytest.approx(entropy, abs=3 * exact.standard_error)
    assert wrong.loss > entropy


def test_samples_have_the_true_frequencies_and_one_step_has_the_marginals():
    for steps in (None, 1000):
        torch.testing.assert_close(frequencies(ORACLE, steps=steps), TRUTH, atol=0.02, rtol=0)
    marginals = TRUTH @ SEQUENCES.float()
    torch.testing.assert_close(
        frequencies(ORACLE, steps=1), torch.where(SEQUENCES == 1, marginals, 1 - marginals).prod(1), atol=0.02, rtol=0
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_the_loss_is_finite_with_none_and_with_all_masked(dtype):
    logits, weights = 50 * torch.randn(300, 2, 9).to(dtype), torch.full((300, 2), 1000.0)

    def loss(target):
        return Diffusion(9).loss(logits, (None, torch.full((300, 2), target), weights), slice(None), None)

    assert loss(-100) == 0 and loss(1).isfinite()


@pytest.mark.parametrize("skew", [0.0, 1.0])
def test_the_training_curve_is_the_bound_too_and_its_gradient_has_the_softened_weights(skew):
    data = torch.zeros(2000, 256, dtype=torch.long)
    task = _, target, weights = Diffusion(2, skew).prepare((data, data), [0])
    shares = (target >= 0).float().mean(0)  # the model is the worse the more is masked, as real ones are
    logits = torch.stack([torch.zeros(256), 4 * shares - 2], -1).repeat(2000, 1, 1).requires_grad_()
    loss = Diffusion(2, skew).loss(logits, task, slice(None), None)
    bound = torch.nn.functional.softplus(torch.linspace(-2, 2, 1000)).mean()
    assert loss.item() == pytest.approx(bound.item(), rel=0.02)
    softened = (-logits.log_softmax(-1)[..., 0] * weights * (target >= 0)).mean()
    assert softened.item() != pytest.approx(bound.item(), rel=0.15, abs=0)
    torch.testing.assert_close(*(torch.autograd.grad(each, logits)[0] * 1e5 for each in (loss, softened)))


def test_the_sample_in_training_is_a_drawn_one(diffusion_run):
    sample = (diffusion_run.path / "output.txt").read_text().rpartition("valid loss")[2].partition("\n")[2]
    assert sample.startswith("drawn: ") and sample.count("drawn: ") == 1


def test_the_skew_shapes_the_masks_of_training_alone():
    data = torch.zeros(1000, 400, dtype=torch.long)
    even, skewed = Diffusion(7), Diffusion(7, 1.0)
    shares = (skewed.prepare((data, data), [0])[0] == 7).float().mean(0)
    quartiles = [1 - (1 - share) ** 0.5 for share in (0.25, 0.5, 0.75)]  # of the density 2 − 2t
    assert shares.quantile(torch.tensor([0.25, 0.5, 0.75])).tolist() == pytest.approx(quartiles, abs=0.01)
    assert shares.max() > 0.98
    assert all(map(torch.equal, even.prepare((data, data), [0], 0), skewed.prepare((data, data), [0], 0), strict=True))


def test_times_spread_evenly_and_only_targets_are_masked():
    data = torch.zeros(4000, 8, dtype=torch.long)
    target = data.clone()
    target[:2000] = -100
    noisy, wanted, _ = Diffusion(7).prepare((data, target), [0])
    assert torch.equal(noisy == 7, wanted >= 0)
    assert not noisy[:2000].any()
    torch.testing.assert_close(
        (noisy[2000:] == 7).float().mean(0).sort().values.diff(), torch.full((7,), 1 / 8), atol=0.05, rtol=0
    )


@given(
    st.lists(st.integers(-1, 3), min_size=1, max_size=50),
    st.none() | st.integers(1, 60),
    st.sampled_from(["ancestral", "confidence"]),
)
def test_given_tokens_stay_and_no_mask_is_left_at_any_length(template, steps, unmask):
    settings = {"steps": steps, "unmask": unmask, "seed": 0}
    sample = RANDOM.fill(template, **settings)
    assert all(given in (-1, made) and 0 <= made < 4 for given, made in zip(template, sample.tokens, strict=True))
    states = list(RANDOM.stream(template=template, **settings))
    masks = [state.count("░") for state in states]
    assert states[-1] == sample.text
    assert masks == sorted(set(masks), reverse=True)  # no forward pass is spent on a step that changes nothing
    assert masks[0] == template.count(-1)
    assert RANDOM.fill([template, [0, -1]], **settings)[0].tokens == sample.tokens


@pytest.mark.parametrize(
    "action",
    [
        lambda: RANDOM.generate(beams=2),
        lambda: RANDOM.generate(no_repeat_ngram=2),
        lambda: RANDOM.generate(datastore="store"),
        lambda: RANDOM.index(out="store"),
        lambda: RANDOM.score("ab"),
        lambda: RANDOM.evaluate(text="abab", per_line=True),
    ],
)
def test_left_to_right_features_say_why_not(action):
    with pytest.raises(UserError, match="left-to-right"):
        action()


def test_training_lowers_a_bound_that_evaluate_repeats(diffusion_run):
    assert diffusion_run.valid.loss < 2
    assert "upper bound" in str(diffusion_run)
    lm = labml_lm.load(diffusion_run, checkpoint="last")
    assert lm.evaluate(max_tokens=100).loss == pytest.approx(diffusion_run.valid.loss, abs=1e-4)
    assert sum(lm.evaluate(num_shards=3, shard_id=i).total_loss for i in range(3)) == pytest.approx(
        lm.evaluate().total_loss
    )


def test_restorations_are_shown_and_saved(config, corpus, capsys):
    samples = {"enabled": True, "every_n_steps": 12, "num_restored": 5, "restore_length": 20, "max_new_tokens": 9}
    saved = read_json(labml_lm.train(config, objective="diffusion", samples=samples).path / "samples/step_12.json")
    assert saved["entropy"] > 0
    assert len(saved["generated_samples"]) == 5
    shown = capsys.readouterr().err
    for row in saved["generated_samples"]:
        assert row["original"] in corpus.read_text()
        assert 0.1 <= row["mask_ratio"] == row["masked"].count("░") / row["total_tokens"] <= 0.7
        assert all(given in ("░", made) for given, made in zip(row["masked"], row["generated"], strict=True))
        assert f"{row['masked_tokens']} of 20 ({row['mask_ratio']:.0%}): {row['masked']}" in shown
