import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import chat, sentences

import labml_lm
from labml_lm import UserError
from labml_lm.escaping import printable

GREEDY = {"temperature": 0, "max_new_tokens": 6}


@pytest.fixture(scope="module")
def lm(chat_model):
    return labml_lm.load(chat_model.name, device="cpu")


def test_each_reply_is_the_one_that_transformers_gives(lm, chat_model):
    messages = chat(system="a king")
    for line in sentences(3):
        reply = lm.chat([*messages, line], **GREEDY)
        ids = chat_model.tokenizer.apply_chat_template(
            reply.messages[:-1], add_generation_prompt=True, return_dict=False
        )
        expected = chat_model.model.generate(torch.tensor([ids]), do_sample=False, max_new_tokens=6)[0, len(ids) :]
        assert reply.tokens == expected.tolist() and reply == chat_model.tokenizer.decode(expected).lstrip()
        messages = reply.messages
    first = lm.chat(sentences(1)[0], system="a king", **GREEDY)
    assert lm.chat([sentences(1)[0], first, sentences(2)[1]], system="a king", **GREEDY).messages == messages[:5]


def test_a_turn_reads_only_itself_and_a_stream_reads_as_it_goes(chat_run):
    lm, n_read = labml_lm.load(chat_run), []
    lm.model.embedding.register_forward_hook(lambda _, given, out: n_read.append(given[0].numel()))
    first = lm.chat("the old cat sees a red dog", temperature=0)
    assert first.finish_reason == "end"
    n_read.clear()
    stream = lm.chat([*first.messages, "a cat"], stream=True, temperature=0)
    pieces = [next(stream)]
    assert sum(n_read) == len("\0User:\na cat\n\nAssistant:\n")
    pieces += stream
    assert "".join(pieces) == labml_lm.load(chat_run).chat([*first.messages, "a cat"], temperature=0)


def test_the_cache_does_not_outlast_the_weights(chat_run, chats):
    lm = labml_lm.load(chat_run)
    lm.chat("a cat", **GREEDY)
    lm.model.embedding.weight.mul_(-1)
    fresh = labml_lm.load(chat_run)
    fresh.model.embedding.weight.mul_(-1)
    assert lm.chat("a cat", **GREEDY).logprobs == pytest.approx(fresh.chat("a cat", **GREEDY).logprobs, abs=1e-5)
    gaps = []

    def compare(c):
        ids = c.lm.chat_format.prompt(chat("a cat"))
        gaps.append(sum(c.lm.chat("a cat", **GREEDY).logprobs) - c.lm.generate(ids, **GREEDY).logprob)

    labml_lm.train(init_from=chat_run, text=chats, max_steps=3, callbacks=[labml_lm.Every(1, compare)])
    assert gaps == pytest.approx([0] * 3, abs=1e-5)


@given(st.lists(st.integers(1, 12), min_size=21, max_size=21))
def test_the_oldest_turns_go_when_the_window_is_full(lm, chat_model, sizes):
    messages, starts = chat(*(f"{i}" + " cat" * size for i, size in enumerate(sizes)), system="a king"), []
    for end in range(2, len(messages) + 1, 2):
        ids = lm._chat.prompt(messages[:end], 256, 20)
        kept = [[messages[0], *messages[start:end]] for start in range(1, end, 2)]
        choices = chat_model.tokenizer.apply_chat_template(kept, add_generation_prompt=True, return_dict=False)
        starts.append(choices.index(ids))
        assert len(ids) <= 236 and (len(choices[0]) > 236 or ids == choices[0])
    assert starts == sorted(starts) and 1 < len(set(starts)) <= 5  # so that most turns find their history in the cache


def test_a_reply_stays_inside_the_window_and_says_why_it_ended(lm):
    long = lm.chat("a cat " * 100, temperature=0, min_new_tokens=999)
    assert long.finish_reason == "length" and len(lm.chat_format.prompt(long.messages[:1]) + long.tokens) == 256
    stop = lm.decode(long.tokens[3:5])
    assert lm.chat("a cat " * 100, temperature=0, min_new_tokens=999, stop=[stop]).finish_reason == "stop"
    with pytest.raises(UserError, match="window of 256"):
        lm.chat("a cat " * 200)


def test_mistakes_are_named(lm, diffusion_run, chat_run):
    for messages, settings, cause in [
        (chat("a", "b"), {}, "must end with a message of the user's"),
        ([], {}, "list of messages"),
        (chat("a", system="b"), {"system": "c"}, "system message already"),
        ("a", {"num_samples": 2}, "one reply"),
        ("a", {"temprature": 0}, "Did you mean 'temperature'"),
    ]:
        with pytest.raises(UserError, match=cause):
            lm.chat(messages, **settings)
    with pytest.raises(UserError, match="left-to-right"):
        labml_lm.load(diffusion_run).chat("a")
    with pytest.raises(UserError, match="U\\+20AC"):
        labml_lm.load(chat_run).chat("€")


def test_a_model_of_pairs_replies_with_its_translation(pair_run):
    lm, line = labml_lm.load(pair_run), "the old cat sees a red dog"
    assert lm.chat(chat("a king", "ein könig", line), temperature=0) == lm.translate(line, beams=1).text
    with pytest.raises(UserError, match="no system message"):
        lm.chat(line, system="a king")


def test_the_command_takes_prompts_or_lines(cli, lm, chat_model, run):
    first = lm.chat("a cat", system="a king", **GREEDY)
    second = lm.chat([*first.messages, "the dog"], **GREEDY)
    flags = [chat_model.name, "--system", "a king", "--temperature", 0, "--max-new-tokens", 6]
    found = cli("chat", *flags, "--prompt", "a cat", "--prompt", "the dog", "--json").json
    assert (found["reply"], found["messages"]) == (second, second.messages)
    assert cli("chat", *flags, "--json", stdin="\ufeffa cat\r\n\r\nthe dog\r\n").json == found
    shown = cli("chat", *flags, stdin="a cat\nthe dog\n").out
    assert shown == printable(f"{first}\n{second}\n")
    assert "no message" in cli("chat", *flags).err and "teach it" in cli("chat", run.path, "--prompt", "a").err
