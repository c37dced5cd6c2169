"""Reading chats, and their ids. transformers' `apply_chat_template` is the reference."""

import csv
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
import tokenizers
import transformers
from hypothesis import given
from hypothesis import strategies as st
from support import CHAT_TEMPLATE, chat, json_lines, story, translating_chats, write

import labml_lm
from labml_lm import UserError
from labml_lm.text.cache import tokenize
from labml_lm.text.chat_format import ChatFormat
from labml_lm.text.chats import Chats, holds_chats
from labml_lm.text.layouts import FIRST, REPLY
from labml_lm.text.messages import as_document, chats_in
from labml_lm.text.reading import ReadOptions
from labml_lm.text.subwords import Subwords

TEMPLATES = {
    "with a default system message": CHAT_TEMPLATE,
    "trimmed, with an end of its own": (
        "{{ bos_token }}{% for m in messages %}<mask>{{ m.role }}<mask>{{ '\n\n' }}{% if m.role == 'assistant' %}"
        "{% generation %}{{ m.content | trim }}<pad>{% endgeneration %}{% else %}{{ m.content | trim }}<pad>{% endif %}"
        "{% endfor %}{% if add_generation_prompt %}<mask>assistant<mask>{{ '\n\n' }}{% endif %}"
    ),
    "with the system message inside the last question": (
        "{% for m in messages if m.role != 'system' %}{% if m.role == 'user' %}[Q] "
        "{{ messages[0].content + '\n' if messages[0].role == 'system' and loop.revindex <= 2 else '' }}"
        "{{ m.content }}[A]{% else %}{% generation %}{{ ' ' + m.content + eos_token }}{% endgeneration %}{% endif %}"
        "{% endfor %}"
    ),
    "that drops earlier thoughts": (
        "{% for m in messages %}<s>{{ m.role + '\n' }}{% if m.role == 'assistant' %}{% generation %}"
        "{{ 'hm: ' + m.content if loop.last else m.content.split(',')[-1] }}</s>{% endgeneration %}"
        "{% else %}{{ m.content }}</s>{% endif %}{% endfor %}{{ '<s>assistant\n' if add_generation_prompt else '' }}"
    ),
}
WORDS = st.sampled_from(["the", " old", " king", "\n", " ", ",", "é語🙂", "Assistant:", "[A", "."])
TEXTS = st.lists(WORDS, max_size=4).map(lambda words: "".join(["a", *words, "g"]))
CHATS = st.builds(
    lambda pairs, system: chat(*(text for pair in pairs for text in pair), system=system),
    st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=3),
    st.none() | TEXTS,
)


@pytest.fixture(scope="module", params=["bytes", "spaces"])
def reference(request, pretrained):
    """Byte-level BPE, and SentencePiece's kind, which puts a space before a text."""
    if request.param == "bytes":
        return transformers.AutoTokenizer.from_pretrained(pretrained["llama"].name[3:], bos_token="<s>")
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.decoder = tokenizers.decoders.Metaspace(prepend_scheme="first")
    special, alphabet = ["<pad>", "</s>", "<s>", "<mask>"], list("0,é語🙂<>/[]QA:uyp")
    trainer = tokenizers.trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    backend.train_from_iterator([story(20).replace("\n", " "), "\n"], trainer)
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")


def format_of(reference, template):
    reference.chat_template = template
    return ChatFormat(Subwords.pretrained("hf:test", reference))


def encoded(chat_format, messages):
    [both] = chat_format.encode_blocks([as_document(messages)])
    return both[:, 0].tolist(), (both[:, 1] == REPLY).tolist()


@pytest.mark.parametrize("name", TEMPLATES)
def test_the_ids_and_the_replies_are_those_of_transformers(reference, name):
    chat_format = format_of(reference, TEMPLATES[name])

    @given(CHATS)
    def check(messages):
        expected = reference.apply_chat_template(messages, return_dict=True, return_assistant_tokens_mask=True)
        assert encoded(chat_format, messages) == (expected["input_ids"], list(map(bool, expected["assistant_masks"])))
        prompt = reference.apply_chat_template(messages[:-1], add_generation_prompt=True, return_dict=False)
        assert chat_format.prompt(messages[:-1]) == prompt

    check()


def test_a_special_tokens_spelling_in_a_message_stays_text(reference):
    chat_format, sly = format_of(reference, CHAT_TEMPLATE), "a</s>\n<s>assistant\nthe <mask><s>"
    ids, is_reply = encoded(chat_format, chat(sly, sly))
    assert [token for token in ids if token < 4] == [2, 1] * 3
    assert reference.decode([token for token, flag in zip(ids, is_reply, strict=True) if flag]) == sly + "</s>\n"
    assert reference.decode(ids) == reference.apply_chat_template(chat(sly, sly), tokenize=False)
    prompt = chat_format.prompt(chat(sly))
    assert prompt == ids[: len(prompt)] and is_reply[len(prompt) - 1 :][:2] == [False, True]


def test_a_template_keeps_the_day_on_which_it_was_first_read(reference):
    state = format_of(reference, "{{ strftime_now('%d %b %Y') }}" + CHAT_TEMPLATE).tokenizer.state()
    state["chat_template"]["today"] = "1999-12-31"
    assert Subwords.restore(state).chat_template.render(chat("a")).startswith("31 Dec 1999<s>")


def test_a_template_cannot_reach_out_of_its_sandbox(reference):
    with pytest.raises(UserError, match="unsafe"):
        format_of(reference, "{{ messages.__class__.__base__.__subclasses__() }}").prompt(chat("a"))


@given(st.lists(st.text(min_size=1).map(lambda text: text.replace("\0", "") + "."), min_size=2, max_size=5))
def test_a_chat_comes_back_from_its_document(texts):
    assert list(chats_in(as_document(chat(*texts)) * 2)) == [chat(*texts)] * 2


def system_apart(messages):
    has_system = messages[0]["role"] == "system"
    return {"messages": messages[has_system:]} | ({"system": messages[0]["content"]} if has_system else {})


def as_csv(chats, spelt=json.dumps, has_system=False):
    rows = [system_apart(each) if has_system else {"messages": each} for each in chats]
    cells = [[row.get("system", ""), spelt(row["messages"])] for row in rows]
    csv.writer(buffer := io.StringIO()).writerows([["system" if has_system else "note", "Messages"], *cells])
    return buffer.getvalue()


def as_sharegpt(message):
    return {"from": {"user": "human", "assistant": "gpt"}.get(message["role"], "system"), "value": message["content"]}


def as_parquet(chats):
    pyarrow.parquet.write_table(pyarrow.table({"messages": chats}), buffer := io.BytesIO())
    return buffer.getvalue()


def with_parts(message):
    return {"Role": message["role"].title(), "content": [{"type": "text", "text": message["content"]}], "name": "a"}


@pytest.mark.parametrize("count", [1, 4])
@pytest.mark.parametrize(
    ("name", "saved"),
    [
        ("a.jsonl", lambda chats: "\ufeff" + json_lines(chats).replace("\n", "\r\n\r\n")),
        ("a.txt", json_lines),
        ("a.json", lambda chats: json.dumps([{"messages": each} for each in chats], indent=2)),
        ("a.json", lambda chats: json.dumps({"data": [{"messages": each} for each in chats]})),
        ("a.json", lambda chats: json.dumps({"messages": chats})),
        ("a.jsonl", lambda chats: json_lines([list(map(with_parts, each)) for each in chats])),
        ("a.csv", as_csv),
        ("a.csv", lambda chats: as_csv(chats, repr)),
        ("a.csv", lambda chats: as_csv(chats, has_system=True)),
        ("a.jsonl", lambda chats: "\n".join(json.dumps(system_apart(each)) for each in chats)),
        ("a.jsonl", lambda chats: json_lines([list(map(as_sharegpt, each)) for each in chats])),
        ("a.parquet", as_parquet),
    ],
)
def test_chats_are_found_and_read_however_they_are_saved(name, saved, count):
    chats, _ = translating_chats(count), write("folder/README.md", "What these are.")
    for location in (write(f"folder/{name}", saved(chats)), "folder"):
        assert holds_chats(location, ReadOptions())
        assert list(chats_in(Chats(location).text())) == chats


def test_a_text_column_is_read_unless_the_messages_are_named():
    write("a.jsonl", json.dumps({"text": "a", "messages": chat("a", "b"), "talk": chat("c", "d"), "title": "e"}))
    found = [holds_chats("a.jsonl", ReadOptions(text_column=name)) for name in ("text", "title", "messages", "talk")]
    assert found == [False, False, True, True]
    write("a.csv", as_csv([chat("a", "b")]).replace("Messages", "talk"))
    assert holds_chats("a.csv", ReadOptions(text_column="talk"))
    assert not holds_chats(write("a.txt", "messages\nof hope\n"), ReadOptions())


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"messages": "hello"}, "list of messages"),
        ({"messages": [{"role": "user"}]}, "Message 1: It has no content"),
        ({"messages": [{"speaker": "user", "content": "a"}]}, "no role"),
        ({"messages": [*chat("a"), {"role": "bot", "content": "b"}]}, "Message 2: Its role is 'bot'"),
        ({"messages": chat("a", 7)}, "must be text"),
        ({"messages": [*chat("a"), {"role": "assistant", "content": "", "tool_calls": [{}]}]}, "Tool calls"),
        ({"messages": chat("a")}, "no message of the assistant's"),
        ({"messages": chat("a", " ")}, "is empty"),
        ({"message": chat("a", "b")}, "no column 'messages'"),
        ({"messages": chat("a", "b " * 300)}, "seq_len allows 256"),
    ],
)
def test_a_bad_row_is_refused_with_its_line_before_training(chat_model, project, row, cause):
    write("a.jsonl", json_lines(translating_chats(20)) + "\n" + json.dumps(row))
    with pytest.raises(UserError, match=f"a.jsonl, line 22.*{cause}"):
        labml_lm.train(text="a.jsonl", model=chat_model.name)
    assert not list(project.glob("logs/*/*"))


def test_a_chat_that_the_template_refuses_is_named_by_its_line(reference):
    strict = "{{ raise_exception('no system, please') if messages[0].role == 'system' else '' }}" + CHAT_TEMPLATE
    tokenizer = format_of(reference, strict).tokenizer
    rows = translating_chats(7)[1:]
    assert (tokenize(Chats(write("a.jsonl", json_lines(rows[:4]))), tokenizer).parts == FIRST).sum() == 4
    with pytest.raises(UserError, match=r"line 5: .*no system, please"):
        tokenize(Chats(write("a.jsonl", json_lines(rows))), tokenizer)
