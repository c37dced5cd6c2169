"""The match model finds the token that stood among the same neighbours, and a model learns to copy it."""

import random
import string

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, randomised, write

import labml_lm
from labml_lm.models.transformer import MatchModel, Transformer


def by_the_formula(ids, causal, mask_id):
    """For each position, the best score and its token. None where no score is above 0."""

    def known(i, t):
        return 0 <= i < len(ids) and ids[i] != mask_id and (i <= t or not causal)

    weights = {side * (i + 1): w for i, w in enumerate(MatchModel.WEIGHTS[::-1]) for side in (-1, 1)[: 2 - causal]}
    for t in range(len(ids)):
        wanted, found = t + causal, [(0, 0)]
        for j in range(t - MatchModel.REACH, t + MatchModel.REACH + 1):
            pairs = [(w, wanted + d, j + d) for d, w in weights.items() if known(wanted + d, t) and known(j + d, t)]
            found += [(sum(w if ids[a] == ids[b] else -w for w, a, b in pairs), j)] * known(j, t)
        score, j = max(found)
        yield (score, ids[j]) if score else None


def assert_follows_the_formula(ids, n_tokens, causal):
    model, seen = randomised(Transformer(n_tokens, 4, 1, 1, causal=causal, match_model=True)), []
    for table in (model.match.embedding, model.match.trust):
        table.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].flatten().tolist()))
    model.read(torch.tensor([ids]))
    found = [(score, token) if score else None for token, score in zip(*seen, strict=True)]
    assert found == list(by_the_formula(ids, causal, n_tokens))


@given(st.lists(st.integers(0, 3), min_size=1, max_size=30), st.booleans())
def test_it_finds_the_token_of_the_formula(ids, causal):
    assert_follows_the_formula(ids, 3 + causal, causal)  # for a model that reads both ways, 3 is the mask


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("n_tokens", [2**15 - 1, 2**16 + 2])
def test_also_past_its_reach_and_for_ids_that_agree_in_their_low_bits(causal, n_tokens):
    ids = random.Random(0).choices([0, 1, 2, 3, 4, 5, n_tokens - 2, n_tokens - 1], k=300)
    assert_follows_the_formula(ids, n_tokens, causal)


@pytest.mark.parametrize("objective", ["autoregressive", "diffusion"])
def test_a_model_learns_to_repeat_names_that_it_has_never_seen(objective):
    rng = random.Random(0)
    text = write(
        "names.txt", "".join(4 * ("".join(rng.choices(string.ascii_lowercase, k=7)) + " ") for _ in range(900))
    )
    keys = TINY | {"text": text, "objective": objective, "max_steps": 40, "valid_every": 99}
    plain, matching = (labml_lm.train(keys, match_model=is_on).valid.loss for is_on in (False, True))
    assert matching < plain - 0.3


def test_the_presets_have_it_for_running_characters_alone(corpus, pairs):
    def has_it(**keys):
        c = labml_lm.LMConfigs()
        for name, value in keys.items():
            setattr(c, name, value)
        return c.match_model

    assert has_it(text=corpus, preset="small") and has_it(text=corpus, preset="small", objective="diffusion")
    assert not has_it(text=corpus, preset="small", tokenizer="bpe")
    assert not has_it(**pairs, preset="small")
