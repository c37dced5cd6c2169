"""A run that starts from another's weights, on a text that has more tokens."""

import pytest
import torch
from support import TINY, chat, json_lines, plain_log_probs, story, write

import labml_lm
from labml_lm import UserError

STILL = {"optimizer.learning_rate": 0, "max_steps": 1, "sample_length": 2, "device": "cpu"}


@pytest.mark.parametrize("kind", ["run", "word_run", "diffusion_run", "lstm", "llama"])
def test_new_tokens_widen_the_vocabulary_and_change_nothing_that_was_learnt(request, kind, corpus):
    is_model = kind in ("lstm", "llama")
    keys = {"ngram_rows": 0} if kind == "diffusion_run" else {}  # whose hashes would have the mask's new id
    if is_model or keys:
        keys |= {"model": kind} if is_model else {"objective": "diffusion"}
        first = labml_lm.train(TINY | keys, text=corpus, max_steps=10, valid_every=99)
    else:
        first = request.getfixturevalue(kind)
    second = labml_lm.train(STILL, init_from=first, text=write("a.txt", story(60).replace("king", "König")))
    before, after = labml_lm.load(first), labml_lm.load(second)
    n_known = len(before.tokenizer)
    assert after.tokenizer.itos[:n_known] == before.tokenizer.itos and second.valid.unknown_share == 0
    assert after.decode(after.encode("the old König")) == "the old König"
    ids = before.encode("the old cat sees a red")
    masks = [[lm.predictor.mask_id] * (kind == "diffusion_run") for lm in (before, after)]
    old, new = (plain_log_probs(lm.model, ids + mask) for lm, mask in zip((before, after), masks, strict=True))
    torch.testing.assert_close(
        new[:, :n_known].log_softmax(-1),
        old,
        atol=0.02 if kind == "word_run" else 1e-4,
        rtol=0.05 * (kind == "word_run"),
    )
    assert new[:, n_known:].exp().sum(-1).max() <= (new.shape[1] - n_known) / n_known


def test_the_first_validation_is_of_the_weights_as_they_came(run, cli):
    write("a.txt", story(80, seed=4))
    write("b.txt", story(9, seed=5))
    second = labml_lm.train(
        init_from=run, text="a.txt", valid_text="b.txt", max_steps=4, valid_every=99, stop_after_steps=2
    )
    losses = labml_lm.resume(second).metrics["loss.valid"]
    assert losses.steps[0] == 0 and losses.steps.count(0) == 1
    assert losses.values[0] == pytest.approx(labml_lm.load(run).evaluate("b.txt").loss, abs=1e-5)
    third = labml_lm.train(init_from=second, text="a.txt", max_steps=1)
    rates = [each.config["optimizer.learning_rate"] for each in (run, second, third)]
    assert rates == pytest.approx([0.03, 0.009, 0.009])
    with pytest.raises(UserError, match=r"labml-lm train init_from=.* text=b.txt"):
        labml_lm.resume(third, text="b.txt", max_steps=9)


def test_a_diffusion_model_of_plain_text_masks_pairs_as_a_new_one_would(diffusion_run, pairs):
    further = labml_lm.train(STILL, init_from=diffusion_run, **pairs)
    assert (diffusion_run.config["mask_skew"], further.config["mask_skew"]) == (1, 0)


def test_a_model_of_plain_text_is_taught_to_answer(run, corpus):
    write("a.tsv", "q\ta\n" + "".join(f"Number {n}?\tA cat!\n" for n in range(40)))
    with pytest.raises(UserError, match="teach it"):
        labml_lm.load(run).chat("the cat")
    taught = labml_lm.train(init_from=run, text="a.tsv", source="q", target="a", max_steps=40, valid_every=99)
    assert labml_lm.load(taught).chat("Number 77?", temperature=0) == "A cat!"
    again = labml_lm.train(
        STILL, init_from=taught, text=write("a.jsonl", json_lines(chat(f"{n}", "A") for n in range(9)))
    )
    back = labml_lm.train(STILL, init_from=again, text=corpus)
    assert [(each.config["chat"], each.config["seq_len"]) for each in (again, back)] == [(True, 4096), (False, 256)]
