import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import plain_log_probs, plain_scores, randomised, story, write

import labml_lm
from labml_lm import LanguageModel, UserError
from labml_lm.models.lstm import LSTM
from labml_lm.models.predictors import predictor_for
from labml_lm.models.transformer import Transformer
from labml_lm.text.subwords import Subwords
from labml_lm.text.tokenizers import Words, whitespace

TEXT = story(4, seed=9)


def random_lm(tokenizer, model=None):
    model = randomised(model or Transformer(len(tokenizer), 16, 1, 2, ngram_rows=32))
    return LanguageModel(predictor_for(model, len(tokenizer), 64), tokenizer)


@given(st.integers(1, 40), st.integers(0, 39), st.integers(1, 200), st.integers(1, 4))
def test_every_window_and_sharding_equals_a_plain_loop(lm, seq_len, context, max_tokens, shards):
    context %= seq_len
    ids, scores = lm.encode(TEXT[:70]), []
    while len(scores) < len(ids) - 1:
        start = max(len(scores) - context, 0)
        scores += plain_scores(lm.predictor.plain.model, ids[start : start + seq_len + 1])[
            len(scores) - start :
        ].tolist()
    settings = {"text": TEXT[:70], "seq_len": seq_len, "context_window": context, "max_tokens": max_tokens}
    whole = lm.evaluate(**settings)
    assert (whole.tokens, whole.total_loss) == (69, pytest.approx(-sum(scores), abs=1e-3))
    assert (whole.perplexity, whole.loss_base2) == pytest.approx((math.exp(whole.total_loss / 69), whole.bits_per_byte))
    parts = [lm.evaluate(**settings, num_shards=shards, shard_id=i) for i in range(shards)]
    for name in ("total_loss", "tokens", "bytes", "words"):
        assert sum(getattr(part, name) for part in parts) == pytest.approx(getattr(whole, name), abs=1e-3)


@pytest.mark.parametrize("family", ["gpt2", "llama", "padded"])
def test_the_loss_equals_transformers(pretrained, family):
    lm = labml_lm.load(pretrained[family].name, device="cpu")
    for start in ([], [1]):
        ids = torch.tensor([start + lm.encode(TEXT[:80])])
        assert lm.evaluate(text=TEXT[:80], start_token=bool(start)).loss == pytest.approx(
            pretrained[family].model(ids, labels=ids).loss.item(), rel=1e-5
        )
    with pytest.raises(UserError, match="positions for 64"):
        lm.evaluate(text=TEXT, seq_len=65)


def test_impossible_requests_are_refused_and_unknown_tokens_counted(lm):
    with pytest.raises(UserError, match="must be less than seq_len"):
        lm.evaluate("no such file", seq_len=8, context_window=8)
    with pytest.raises(UserError, match="too short"):
        lm.evaluate(write("a.txt", "a"))
    with pytest.raises(UserError, match="no test split"):
        lm.evaluate(split="test")
    result = lm.evaluate(write("a.txt", "a ж ж"))
    assert (result.tokens, result.unknown_tokens, result.bits_per_byte) == (4, 2, None)


@given(st.lists(st.text("the ca", max_size=50), min_size=1, max_size=5), st.integers(1, 200))
def test_a_lines_score_depends_on_that_line_alone(lm, lines, max_tokens):
    lines = [*lines, "the cat"]
    found = lm.evaluate(text="\n".join(lines), per_line=True, max_tokens=max_tokens).lines
    alone = [lm.score(line).logprob for line in lines]
    assert [line["logprob"] for line in found] == pytest.approx(alone, abs=1e-3, nan_ok=True)
    assert found[-1]["logprob"] == pytest.approx(
        plain_scores(lm.predictor.plain.model, lm.encode("the cat")).sum().item(), abs=1e-4
    )


def test_words_sum_their_pieces():
    lm = random_lm(Subwords().fit([story()], 270))
    result = lm.evaluate(
        text=TEXT.strip(), start_token=True, output_word_probs=True, output_word_stats=True, max_tokens=10, seq_len=10
    )
    assert [word for word, _ in result.word_probs] == TEXT.split()
    assert sum(logprob for _, logprob in result.word_probs) == pytest.approx(-result.total_loss)
    assert result.word_perplexity == pytest.approx(math.exp(result.total_loss / len(TEXT.split())))
    top, counts = result.word_stats[0], [stat.count for stat in result.word_stats]
    following = [
        after[1] for own, after in zip(result.word_probs, result.word_probs[1:], strict=False) if own[0] == top.word
    ]
    assert (top.count, top.next_logprob, top.next_count) == (
        TEXT.split().count(top.word),
        pytest.approx(sum(following)),
        len(following),
    )
    assert counts == sorted(counts, reverse=True)


@pytest.mark.parametrize(("mark", "text"), [("@@ ", "x un@@ believ@@ able is it"), ("▁", "▁x ▁un believ able ▁is ▁it")])
def test_text_that_is_already_in_pieces(mark, text):
    lm = random_lm(Words(whitespace).fit([text], min_count=1))
    result, scores = (
        lm.evaluate(text=text, remove_bpe=mark, output_word_probs=True, output_word_stats=True),
        lm.score(text).token_logprobs,
    )
    assert dict(result.word_probs) == pytest.approx({"unbelievable": sum(scores[:3]), "is": scores[3], "it": scores[4]})
    assert [stat.is_split for stat in result.word_stats] == [True, False, False]
    assert (result.words, lm.evaluate(text=text).words) == (3, 5)


@pytest.mark.parametrize("model", [None, LSTM(6, 8, 1)], ids=["transformer", "lstm"])
def test_batches_of_ids_with_padding_masks_and_bans(model):
    lm = random_lm(Words(list, "abcdef", True), model)
    ids, mask = torch.tensor([[-1, -1, 0, 1, 2], [0, 1, 2, -1, -1], [0, 5, 1, 2, 3], [-1] * 5]), torch.ones(4, 5)
    mask[2, 1] = 0
    before, plain = (ids.clone(), mask.clone()), plain_scores(lm.predictor.plain.model, [0, 1, 2]).tolist()
    each = lm.score(ids, loss_mask=mask, per_token=True)
    assert each[0].tolist() + each[1].tolist() == pytest.approx([0, 0, 0, *plain, 0, *plain, 0, 0], abs=1e-4)
    assert lm.score(ids, loss_mask=mask).tolist() == pytest.approx(
        [sum(plain) / 2, sum(plain) / 2, each[2].sum().item() / 3, 0], abs=1e-4
    )
    banned = lm.score(ids, loss_mask=mask, banned_tokens=[range(4, 6)], per_token=True)
    assert banned.isfinite().all()
    assert banned[1, 1].item() == pytest.approx(
        plain_log_probs(lm.predictor.plain.model, [0])[0, :4].log_softmax(-1)[1].item(), abs=1e-4
    )
    assert torch.equal(ids, before[0])
    assert torch.equal(mask, before[1])


def test_the_callers_mask_packs_two_texts_in_a_row(pretrained):
    lm, second = labml_lm.load(pretrained["gpt2"].name, device="cpu"), torch.arange(6) >= 3
    packed = lm.score(
        [[5, 6, 7, 8, 9, 10]],
        attention_mask=(second[:, None] == second).tril(),
        position_ids=[0, 1, 2] * 2,
        per_token=True,
    )
    torch.testing.assert_close(packed[0, 4:], lm.score([[8, 9, 10]], per_token=True)[0, 1:], atol=1e-4, rtol=0)


def test_the_softmax_is_taken_in_chunks():
    lm, sizes = random_lm(Words(whitespace, [str(i) for i in range(250_000)])), []
    lm.predictor.plain.model.head.register_forward_hook(lambda _, inputs, output: sizes.append(output.numel()))
    assert lm.evaluate(text=" ".join(map(str, range(200)))).tokens == 199
    assert max(sizes) <= 2**23


def test_a_score_shows_as_shaded_text():
    html = random_lm(Subwords().fit([story()], 270)).score("<b>語")._repr_html_()
    assert "background" in html
    assert "語" in html
    assert "<b" not in html


def test_a_padding_mask_is_not_taken_for_who_sees_whom(lm):
    with pytest.raises(UserError, match="negative ids"):
        lm.score([[1, 2, 3]], attention_mask=[[1, 1, 1]])
    assert lm.score([[1, 2, 3], [1, 2]]).tolist() == pytest.approx(lm.score([[1, 2, 3], [-1, 1, 2]]).tolist())


def test_a_batch_of_ids_is_scored_a_few_rows_at_a_time(lm):
    ids, sizes = torch.randint(20, (7, 10), generator=torch.Generator().manual_seed(0)), []
    masks = {"position_ids": torch.arange(70).view(7, 10) ** 2 % 11, "loss_mask": ids > 4}
    with lm.predictor.plain.model.embedding.register_forward_hook(lambda _, inputs, output: sizes.append(len(output))):
        torch.testing.assert_close(lm.score(ids, max_tokens=30, **masks), lm.score(ids, **masks))
    assert sizes == [3, 3, 1, 7]
    with pytest.raises(UserError, match="start_token"):
        lm.score(ids, start_token=True)
