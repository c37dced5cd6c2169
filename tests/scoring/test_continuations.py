import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, plain_log_probs, plain_scores, story

import labml_lm
from labml_lm import UserError

TEXT = story(4)
PIECES = st.builds(lambda start, size: TEXT[start : start + size], st.integers(0, 3), st.integers(1, 15))


@pytest.mark.parametrize("kind", ["transformer", "lstm"])
def test_a_text_scores_as_in_one_plain_pass_whatever_stands_beside_it(kind, lm, corpus):
    if kind == "lstm":
        lm = labml_lm.load(labml_lm.train(TINY, text=corpus, model="lstm", max_steps=20, valid_every=99))

    @given(st.lists(st.tuples(PIECES, PIECES), min_size=1, max_size=6), st.integers(1, 60))
    def check(pairs, max_tokens):
        contexts, texts = zip(*pairs, strict=True)
        for score, (context, text) in zip(lm.score(texts, context=contexts, max_tokens=max_tokens), pairs, strict=True):
            ids = lm.encode(context + text)
            assert score.token_logprobs == pytest.approx(plain_scores(lm.model, ids)[-len(text) :].tolist(), abs=1e-4)
            likeliest = plain_log_probs(lm.model, ids[:-1]).argmax(-1)[-len(text) :].tolist()
            assert score.is_greedy == (likeliest == ids[-len(text) :])

    check()


def test_a_shared_context_is_read_once(run):
    lm, n_read = labml_lm.load(run), []
    greedy = lm.generate("the old cat ", temperature=0, max_new_tokens=4).text
    lm.model.embedding.register_forward_hook(lambda _, given, out: n_read.append(given[0].numel()))
    scores = lm.score([greedy, "dog.", "bird"], context="the old cat ")
    assert [score.is_greedy for score in scores] == [True, False, False] and sum(n_read) == 11 + 3 * 4


def test_what_is_too_long_for_the_window_keeps_its_newest_tokens(lm):
    score = lm.score(TEXT[90:95], context=TEXT[:90])
    assert score.logprob == pytest.approx(plain_scores(lm.model, lm.encode(TEXT[62:95]))[-5:].sum().item(), abs=1e-4)
    score = lm.score(TEXT[2:82], context=TEXT[:2])
    assert score.tokens == 80
    assert score.token_logprobs[-16:] == pytest.approx(
        plain_scores(lm.model, lm.encode(TEXT[49:82]))[-16:].tolist(), abs=1e-4
    )
    assert lm.score("the", context="").logprob == pytest.approx(lm.score("the", start_token=True).logprob, abs=1e-5)
    assert math.isnan(lm.score("", context="the").logprob)


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_subwords_score_as_transformers_does_wherever_the_space_is(pretrained, family):
    lm = labml_lm.load(pretrained[family].name)
    scores = lm.score([" cat sees", "cat sees", " king"], context=["the old", "the old ", "a dog sees the red"])
    for score, whole in zip(scores, ["the old cat sees"] * 2 + ["a dog sees the red king"], strict=True):
        ids = torch.tensor([lm.encode(whole)])
        expected = pretrained[family].model(ids).logits[0, :-1].log_softmax(-1).gather(1, ids.T[1:])[-score.tokens :]
        assert score.logprob == pytest.approx(expected.sum().item(), abs=1e-4)
    assert [score.tokens for score in scores] == [2, 2, 1]
    first, second = lm.score(iter(["cat", " cat"]), context=["a\n  ", "a\n "])
    assert first.token_logprobs == second.token_logprobs


def test_a_context_that_does_not_fit_the_texts_is_refused(lm):
    for texts, context in ((["a", "b"], ["a"]), ("a", [3]), ([[1, 2]], "a")):
        with pytest.raises(UserError, match="`context`"):
            lm.score(texts, context=context)
