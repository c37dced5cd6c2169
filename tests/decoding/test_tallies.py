"""The running counts behind the rules against repetition, against looking through all tokens."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from labml_lm.decoding import rules, tallies
from labml_lm.decoding.rules import Row
from labml_lm.decoding.search import largest

TOKENS = st.integers(0, 2)


@given(st.lists(TOKENS, min_size=1), st.lists(st.tuples(TOKENS, TOKENS, TOKENS)), st.integers(1, 4), st.booleans())
def test_beams_that_take_each_others_places_keep_true_counts(prompt, steps, n, counts_prompt):
    rows, texts = [Row(0, list(prompt)) for _ in range(3)], [list(prompt) for _ in range(3)]
    for parent, dropped, token in steps:
        if parent != dropped:
            rows[dropped].become(rows[parent])
            texts[dropped] = list(texts[parent])
        for i, (row, text) in enumerate(zip(rows, texts, strict=True)):
            row.add((token + i) % 3, torch.zeros(()).item())
            text.append((token + i) % 3)
        assert [row.tokens for row in rows] == texts
        counted = [text if counts_prompt else text[len(prompt) :] for text in texts]
        grams = [{tuple(text[i : i + n]) for i in range(len(text) - n + 1)} for text in counted]
        repeats = [
            [tuple([*text, t][-n:]) in seen for t in range(3)] for text, seen in zip(counted, grams, strict=True)
        ]
        assert rules.block_ngrams(n, counts_prompt)(torch.zeros(3, 3), rows).isinf().tolist() == repeats
        lowered = rules.repetition_penalty(2, counts_prompt)(torch.ones(3, 3), rows)
        assert lowered.tolist() == [[0.5 if t in text else 1 for t in range(3)] for text in counted]


@pytest.mark.parametrize("beams", [1, 4])
def test_the_work_for_a_token_does_not_grow_with_the_text(lm, monkeypatch, beams):
    work, count, branch = [], tallies.NGramCounts._count, Row.branch
    monkeypatch.setattr(tallies.NGramCounts, "_count", lambda *arguments: work.append(1) or count(*arguments))
    monkeypatch.setattr(Row, "branch", lambda row: work.append(len(row.tokens)) or branch(row))
    assert len(lm.generate("a", max_new_tokens=600, no_repeat_ngram=30, beams=beams, seed=0).tokens) == 600
    assert 600 <= sum(work) < 600 * 6 * beams  # looking through or copying all tokens would be 300 for each


@given(st.integers(1, 6000), st.integers(1, 9), st.integers(0, 99))
def test_the_largest_scores_are_those_of_topk(n_tokens, k, seed):
    scores = torch.randn(3, n_tokens, generator=torch.Generator().manual_seed(seed))
    scores[0, 2:], scores[1, -1] = -torch.inf, 9
    values, places = largest(scores, k)
    assert values.equal(scores.topk(min(k, n_tokens)).values) and values.equal(scores.gather(1, places))
