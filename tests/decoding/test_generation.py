import itertools
import math
import tracemalloc

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import plain_log_probs, plain_scores, randomised, story

import labml_lm
from labml_lm import LanguageModel, UserError
from labml_lm.decoding import rules
from labml_lm.decoding.detokenizer import Detokenizer
from labml_lm.decoding.rules import Row
from labml_lm.decoding.search import draw
from labml_lm.models.predictors import predictor_for
from labml_lm.models.transformer import Transformer
from labml_lm.text.subwords import Subwords
from labml_lm.text.tokenizers import Bytes, Words, whitespace

MODEL = randomised(Transformer(6, 16, 2, 2, ngram_rows=64))
LETTERS = LanguageModel(predictor_for(MODEL, 6, 16), Words(list, "abcdef", keeps_text=True))
TOKENIZERS = [Bytes(), Subwords().fit([story()], 290), Words(whitespace).fit([story()])]
prompts = st.text("abcdef", min_size=1, max_size=25)


def count_passes(action):
    calls = []
    with MODEL.embedding.register_forward_hook(lambda _, inputs, output: calls.append(inputs[0].shape)):
        action()
    return calls


def test_greedy_equals_a_plain_loop():
    ids = [0, 1]
    for _ in range(15):
        ids.append(int(plain_log_probs(MODEL, ids)[-1].argmax()))
    sample = LETTERS.generate("ab", max_new_tokens=15, temperature=0)
    assert sample.tokens == ids[2:]
    assert sample.token_logprobs == pytest.approx(plain_scores(MODEL, ids)[1:].tolist(), abs=1e-4)
    assert str(sample) == "ab" + sample.text


@given(
    st.lists(prompts, min_size=1, max_size=4),
    st.integers(0, 30),
    st.sampled_from([{"temperature": 0}, {"beams": 3}, {"seed": 1}]),
)
def test_a_batch_gives_what_each_prompt_gives_alone_also_past_the_window(texts, length, settings):
    settings = settings | {"max_new_tokens": length, "end_tokens": ["f"]}
    for number, (text, sample) in enumerate(zip(texts, LETTERS.generate(texts, **settings), strict=True)):
        alone = LETTERS.generate(text, first_number=number, **settings)
        assert (sample.tokens, sample.logprob) == (alone.tokens, pytest.approx(alone.logprob, abs=1e-3))
        assert 5 not in sample.tokens[:-1]
        assert "f" not in sample.text


def test_the_window_holds_the_newest_tokens_at_a_steady_cost():
    shapes = count_passes(lambda: LETTERS.generate("a", max_new_tokens=400))
    assert max(shape[1] for shape in shapes) <= 16
    assert sum(shape[1] for shape in shapes) < 400 * 4
    sample = LETTERS.generate("abcdefabc", max_new_tokens=1, max_memory_length=4)
    assert sample.logprob == pytest.approx(plain_scores(MODEL, [5, 0, 1, 2, *sample.tokens])[-1].item(), abs=1e-4)


def test_a_stream_takes_no_more_memory_as_it_goes():
    stream = LETTERS.stream("a", max_new_tokens=10**12, seed=0)
    tracemalloc.start()
    sizes = [
        tracemalloc.get_traced_memory()[0] for i, _ in enumerate(itertools.islice(stream, 1501)) if i in (300, 1500)
    ]
    tracemalloc.stop()
    assert sizes[1] - sizes[0] < 6000


def test_samples_follow_the_models_distribution_independently():
    samples = LETTERS.generate("ab", max_new_tokens=1, num_samples=4000, seed=0, temperature=2)
    frequencies = torch.bincount(torch.tensor([sample.tokens[0] for sample in samples]), minlength=6) / 4000
    torch.testing.assert_close(frequencies, (plain_log_probs(MODEL, [0, 1])[-1] / 2).softmax(-1), atol=0.025, rtol=0)


def test_a_seed_repeats_and_leaves_the_global_state_alone():
    state = torch.get_rng_state()
    first, second, other = (LETTERS.generate("a", seed=seed, top_k=4, repetition_penalty=1.2) for seed in (1, 1, 2))
    assert first == second != other
    assert torch.equal(state, torch.get_rng_state())


def test_a_large_vocabulary_keeps_its_tail():
    scores = torch.tensor([math.log(0.99)] + [math.log(0.01 / 49_999)] * 49_999).bfloat16().float().expand(100, -1)
    drawn = draw(scores, [0.98 + i / 5000 for i in range(100)])
    assert (drawn > 0).sum() == pytest.approx(50, abs=3)
    assert drawn.max() > 45_000


@given(st.lists(st.integers(-1, 5), max_size=14), st.sampled_from([{}, {"beams": 2}]))
def test_templates_keep_what_is_given_and_score_all_after_the_prompt(template, settings):
    template = [0, *template]
    sample = LETTERS.fill(template, seed=0, **settings)
    assert all(given in (-1, made) for given, made in zip(template, sample.tokens, strict=True))
    assert min(sample.tokens) >= 0
    first = template.index(-1) if -1 in template else len(template)
    assert sample.token_logprobs == pytest.approx(plain_scores(MODEL, sample.tokens)[first - 1 :].tolist(), abs=1e-4)
    assert "".join(LETTERS.stream(template=template, seed=0, **settings)) == sample.text


def test_a_forced_stretch_takes_one_pass_and_templates_batch():
    assert len(count_passes(lambda: LETTERS.fill("abc[[1]]defab[[1]]cde"))) == 3
    templates = ["a[[2]]bc[[1]]", "abc[[1]]d[[30]]e", "[[3]]", "abc", "a[[1]]" + "bcd" * 12 + "[[1]]"]
    assert [s.text for s in LETTERS.fill(templates, temperature=0)] == [
        LETTERS.fill(t, temperature=0).text for t in templates
    ]
    assert [len(s.text) for s in LETTERS.fill(templates)] == [6, 36, 3, 3, 39]


def test_a_cache_carries_on_and_can_be_shared():
    whole = LETTERS.generate("abc", max_new_tokens=10, temperature=0)
    first = LETTERS.generate("abc", max_new_tokens=4, temperature=0, return_cache=True)
    for _ in range(2):
        assert first.text + LETTERS.generate(cache=first.cache, max_new_tokens=6, temperature=0).text == whole.text
    prefix, endings, settings = LETTERS.prefill("abcdef"), ["a", "bc", ""], {"max_new_tokens": 5, "beams": 2}
    assert [s.text for s in LETTERS.generate(endings, cache=prefix, **settings)] == [
        LETTERS.generate("abcdef" + e, **settings).text for e in endings
    ]
    assert count_passes(lambda: LETTERS.generate("a", cache=prefix, max_new_tokens=1)) == [(1, 2)]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_the_callers_mask_positions_and_bias_reach_the_model(pretrained, family):
    lm, model = labml_lm.load(pretrained[family].name, device="cpu"), pretrained[family].model
    prompt, positions, bias = (
        [9, 8, 7, 6],
        torch.tensor([3, 3, 5, 6]),
        torch.randn(8, 8, generator=torch.Generator().manual_seed(0)),
    )
    sample = lm.generate(
        prompt,
        max_new_tokens=4,
        seed=0,
        end_tokens=[],
        attention_mask=torch.ones(4, 4),
        position_ids=positions,
        attention_bias=bias,
    )
    allowed = torch.ones(8, 8).tril().bool()
    allowed[:4, :4] = True
    ids = torch.tensor([prompt + sample.tokens])
    logits = model(
        ids,
        attention_mask=bias.masked_fill(~allowed, -1e30)[None, None],
        position_ids=torch.tensor([[3, 3, 5, 6, 7, 8, 9, 10]]),
    ).logits
    assert sample.token_logprobs == pytest.approx(
        logits[0, 3:7].log_softmax(-1)[range(4), sample.tokens].tolist(), abs=1e-4
    )


def test_masks_and_biases_change_our_transformer():
    def logprob(**settings):
        return LETTERS.fill([0, 1, 2, -1, 3], temperature=0, **settings).logprob

    assert logprob() == pytest.approx(
        logprob(attention_mask=torch.ones(5, 5).tril(), position_ids=range(7, 12), attention_bias=torch.ones(5, 5)),
        abs=1e-4,
    )
    for changed in (
        {"attention_mask": torch.ones(3, 3)},
        {"position_ids": [0, 5, 6]},
        {"attention_bias": 3 * torch.eye(5)},
    ):
        assert logprob(**changed) != pytest.approx(logprob(), abs=1e-3)


@pytest.mark.parametrize("penalty", [0.0, 1.0, 2.0])
def test_a_wide_beam_finds_the_best_of_all_sequences(penalty):
    endings = [(*start, 5) for n in range(3) for start in itertools.product(range(5), repeat=n)] + list(
        itertools.product(range(5), repeat=3)
    )
    ranked = sorted(
        endings, key=lambda new: -plain_scores(MODEL, [0, 1, 2, *new])[2:].sum().item() / len(new) ** penalty
    )
    found = LETTERS.generate("abc", beams=200, num_samples=10, max_new_tokens=3, end_tokens=[5], length_penalty=penalty)
    assert [tuple(sample.tokens) for sample in found] == ranked[:10]


@pytest.mark.parametrize("family", ["gpt2", "llama"])
@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        ({"temperature": 0}, {}),
        (
            {"temperature": 0, "repetition_penalty": 1.5, "no_repeat_ngram": 2},
            {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
        ),
        ({"beams": 4}, {"num_beams": 4}),
        (
            {"beams": 3, "min_new_tokens": 5, "length_penalty": 0.5},
            {"num_beams": 3, "min_new_tokens": 5, "length_penalty": 0.5},
        ),
    ],
    ids=["greedy", "penalised", "beams", "constrained beams"],
)
def test_output_equals_transformers(pretrained, family, ours, theirs):
    lm, texts = labml_lm.load(pretrained[family].name, device="cpu"), ["the old king sees", "a", "small dog"]
    ends = lm.generate(texts[0], max_new_tokens=4, temperature=0).tokens[-1:]  # a token that does come up
    for text, sample in zip(texts, lm.generate(texts, max_new_tokens=12, end_tokens=ends, **ours), strict=True):
        ids = torch.tensor([lm.encode(text)])
        assert (
            sample.tokens
            == pretrained[family]
            .model.generate(ids, max_new_tokens=12, eos_token_id=ends, **theirs)[0, ids.shape[1] :]
            .tolist()
        )


def test_a_padded_output_layer_yields_no_id_outside_the_vocabulary(pretrained):
    lm = labml_lm.load(pretrained["padded"].name)
    assert max(lm.generate("a", max_new_tokens=150, temperature=100.0, end_tokens=[], seed=0).tokens) < len(
        lm.tokenizer
    )


@pytest.mark.parametrize("search", [{"seed": 0}, {"beams": 3}])
def test_constraints_hold_in_every_search(search):
    assert sorted(LETTERS.generate("a", no_repeat_ngram=1, **search).text) == list("bcdef")
    assert set(LETTERS.generate("a", max_new_tokens=30, banned_tokens=["a", 1, range(4, 99)], **search).text) <= set(
        "cd"
    )
    assert len(LETTERS.generate("a", min_new_tokens=7, end_tokens=range(1, 6), **search).text) >= 7
    only_e = lambda scores, rows: scores.index_fill(1, torch.tensor([0, 1, 2, 3, 5]), -math.inf)  # noqa: E731
    assert LETTERS.generate("a", max_new_tokens=4, rules=[only_e], **search).text == "eeee"
    stopped = LETTERS.generate("e", rules=[only_e], stop="eee", **search)
    assert (stopped.text, stopped.tokens) == ("", [4, 4, 4])


def test_stop_strings_cut_the_text_and_the_stream_alike(lm):
    whole = lm.generate("the", seed=3).text
    assert lm.generate("the", seed=3, stop=[".\n", "zzz"]).text == whole[: whole.index(".\n")]
    assert "".join(lm.stream("the", seed=3, stop=[".\n", "zzz"])) == whole[: whole.index(".\n")]


def test_the_filters_keep_what_their_formulas_say():
    def kept(rule):
        return rule(torch.tensor([[0.05, 0.5, 0.15, 0.3]]).log(), [])[0].isfinite().nonzero().flatten().tolist()

    assert [kept(rule) for rule in (rules.top_k(1), rules.top_p(0.6), rules.top_p(1e-9), rules.min_p(0.2))] == [
        [1],
        [1, 3],
        [1],
        [1, 2, 3],
    ]
    assert rules.top_p(0.5)(torch.zeros(1, 4001), []).isfinite().sum() == 2001
    assert rules.repetition_penalty(2)(torch.tensor([[2.0, -2.0, -1.0]]), [Row(0, [0, 1, 1])]).tolist() == [[1, -4, -1]]


@given(st.sampled_from(TOKENIZERS), st.text("a \n語🙂é", max_size=12), st.lists(st.integers(0, 300), max_size=12))
def test_pieces_join_to_the_whole_text(tokenizer, text, noise):
    ids = tokenizer.encode(text).tolist() + [token % len(tokenizer) for token in noise]
    detokenizer = Detokenizer(tokenizer, [])
    assert "".join(detokenizer.push([token], i + 1 == len(ids)) for i, token in enumerate(ids)) == tokenizer.decode(ids)


def test_words_are_joined_by_the_runs_separator(config, capsys):
    run = labml_lm.train(config, tokenizer="basic_english", prompt="the cat", prompt_separator="|", sample_length=8)
    sample = labml_lm.load(run, checkpoint="last").generate("the cat", max_new_tokens=8, temperature=0)
    assert sample.text.count("|") == 8
    assert f"the cat{sample.text}\n" in capsys.readouterr().err


def test_ensembles_need_one_vocabulary(run, word_run, lm):
    assert labml_lm.load([run, run]).generate("the", temperature=0).tokens == lm.generate("the", temperature=0).tokens
    with pytest.raises(UserError, match="different vocabularies"):
        labml_lm.load([run, word_run])


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"temprature": 1}, "Did you mean 'temperature'"),
        ({"temperature": -1, "top_p": 2}, "2 settings are wrong"),
        ({"beams": 2, "num_samples": 3}, "more beams"),
        ({"banned_tokens": ["ab"]}, "not one token"),
        ({"banned_tokens": [range(9)]}, "Every token"),
        ({"attention_mask": torch.ones(2, 3)}, "shape"),
        ({"attention_mask": torch.ones(2, 2)}, "fit in the window"),
        ({"knn_lambda": 0.5}, "needs a datastore"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(UserError, match=message):
        LETTERS.generate("a", **settings)


def test_a_long_template_does_not_crop_its_neighbour():
    templates = ["abcdefabcdefab[[2]]", "a[[12]]"]
    assert LETTERS.fill(templates, temperature=0)[0].logprob == pytest.approx(
        LETTERS.fill(templates[0], temperature=0).logprob, abs=1e-4
    )


@pytest.mark.parametrize("name", ["run", "diffusion_run"])
def test_many_samples_of_one_prompt_keep_to_the_batch_size(request, name):
    lm, sizes = labml_lm.load(request.getfixturevalue(name), device="cpu"), []
    settings = {"num_samples": 7, "max_new_tokens": 9, "seed": 3}
    together = lm.generate(["the", "a r"], **settings)
    with lm.predictor.plain.model.embedding.register_forward_hook(lambda _, inputs, output: sizes.append(len(output))):
        apart = lm.generate(["the", "a r"], batch_size=3, **settings)
    assert [[sample.text for sample in own] for own in apart] == [[sample.text for sample in own] for own in together]
    assert len({sample.text for sample in apart[0]}) > 1
    assert max(sizes) == 3


def test_a_seeded_template_gives_the_same_beside_another(lm):
    settings = {"seed": 1, "temperature": 3}
    alone = lm.fill("a[[2]]ol[[9]]", **settings)
    assert lm.fill(["a[[2]]ol[[9]]", "a[[13]]"], **settings)[0].text == alone.text
