import json
import random

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import left_out, story, write

from labml_lm.text import repeats
from labml_lm.text.corpus import Files, Pairs
from labml_lm.text.reading import END, ReadOptions


def prose(length, seed=0, letters="abcdefgh  \n"):
    return "".join(random.Random(seed).choices(letters, k=length))


def split(location, **options):
    return [part.text() for part in Files(location, ReadOptions(**options)).split()]


def rows(texts):
    return write("a.jsonl", "\n".join(json.dumps({"text": text}) for text in texts))


def assert_honest(train, valid, length=220):
    """By plain search, no long stretch of the validation text is in the training text."""
    held = {train[at : at + length] for at in range(len(train))}
    assert not any(valid[at : at + length] in held for at in range(len(valid) - length))


@pytest.mark.parametrize("text", [story(20_000), prose(700_000, letters="aé語🙂 \n")], ids=["ascii", "wide"])
def test_one_text_gives_its_last_tenth(text):
    assert split(write("a.txt", text)) == [text[: int(0.9 * len(text))], text[int(0.9 * len(text)) :]]


@pytest.mark.parametrize("count", [2, 30, 6000])
def test_documents_are_held_out_whole_and_copies_stay_together(count):
    documents = [f"document {i}" for i in range(count)] * 2
    train, valid = (text.split(END)[:-1] for text in split(rows(documents)))
    assert sorted(train + valid) == sorted(documents)
    assert not set(train) & set(valid)
    assert len(valid) == pytest.approx(max(len(documents) / 10, 2), rel=0.1)


@pytest.mark.parametrize("sizes", [[20_000, 30], [9000, 9000], [5000] * 3, [20_000, 2000, 100], [20_000, *[150] * 99]])
def test_a_few_large_documents_each_give_their_last_tenth(sizes):
    texts = [prose(size, seed) for seed, size in enumerate(sizes)]
    for number, text in enumerate(texts):
        write(f"texts/{number}.txt", text)
    train, valid = split("texts")
    assert len(valid) / sum(sizes) == pytest.approx(0.1, abs=0.015)
    assert texts[0][-sizes[0] // 11 :] in valid and texts[0][: sizes[0] * 8 // 9] in train


@pytest.mark.parametrize("copies", [2, 3, 20])
@pytest.mark.parametrize("letters", ["abcdefgh  \n", "ACGT", "語渡船é🙂"])
def test_a_text_that_is_there_several_times_splits_as_it_would_once(copies, letters):
    text = prose(10_000, letters=letters)
    parts = Files(write("a.txt", text * copies)).split()
    train, valid = (part.text() for part in parts)
    assert text.startswith(train + valid[:-150]) and len(train) == pytest.approx(9000, abs=150)
    assert len(valid) == pytest.approx(1000, abs=150)
    assert parts[1].share_in(parts[0]) == 0
    [n_bytes] = left_out(parts[1]).values()
    assert n_bytes == len((text * copies).encode()) - len((train + valid).encode())


@given(st.lists(st.lists(st.integers(0, 40), min_size=1, max_size=25), min_size=1, max_size=30), st.booleans())
def test_no_long_stretch_is_on_both_sides(recipes, is_wide):
    letters = "aé語🙂 bcd" if is_wide else "abcdefgh"
    texts = [
        prose(1500, -1 - i, letters) + "".join(prose(300, part, letters) for part in recipe)
        for i, recipe in enumerate(recipes[:8])
    ]
    train, valid = split(rows(texts))
    assert len(valid) > 100
    assert_honest(train, valid)


def test_repeats_are_found_where_the_anchors_are_thinned_out(monkeypatch):
    monkeypatch.setattr(repeats, "_MAX_ANCHORS", 1000)
    train, valid = split(write("a.txt", prose(100_000) * 2))
    assert len(valid) == pytest.approx(10_000, rel=0.1)
    assert_honest(train, valid)


@pytest.mark.parametrize("copies", [2, 8])
def test_near_copies_stay_on_one_side(copies):
    texts = [f"Question {copy}: {prose(500, seed)} ({copy})" for seed in range(100) for copy in range(copies)]
    train, valid = split(rows(texts))
    assert sorted((train + valid).split(END)[:-1]) == sorted(texts)
    assert len(valid) / len(train + valid) == pytest.approx(0.1, abs=0.01)
    assert_honest(train, valid)


@pytest.mark.parametrize("n_chapters", [5, 10, 20])
def test_a_book_beside_its_own_chapters(n_chapters):
    book = prose(40_000)
    train, valid = split(
        rows([book, *(book[at : at + 40_000 // n_chapters] for at in range(0, 40_000, 40_000 // n_chapters))])
    )
    assert 0.05 < len(valid) / len(train + valid) < 0.15 and book[-3000:] in valid
    assert_honest(train, valid)


def test_chunks_that_overlap_are_scored_whole():
    book = prose(60_000)
    chunks = [book[at : at + 600] for at in range(0, 59_500, 300)]
    train, valid = split(rows(chunks))
    assert set(valid.split(END)[:-1]) <= set(chunks) and len(valid) / len(train + valid) == pytest.approx(0.1, abs=0.03)
    assert_honest(train, valid)


def test_repeated_lines_in_one_text_are_reported():
    lines = [prose(60, seed, "abcdefg ") for seed in range(300)] * 3
    train, valid = Files(write("a.txt", "\n".join(random.Random(0).sample(lines, 900)))).split()
    assert valid.share_in(train) > 0.9


def test_a_shared_header_costs_no_training_text():
    train, valid = split(rows(prose(300) + prose(100, seed) for seed in range(1, 201)))
    assert (train.count(prose(300)), valid.count(prose(300)[100:150]), valid.count(END)) == (180, 0, 20)


def test_a_text_with_no_honest_split_says_that_all_of_it_is_repeated():
    train, valid = Files(write("a.txt", "hello world\n" * 500)).split()
    assert (train.size(), valid.size()) == (5400, 600)
    assert valid.share_in(train) > 0.95


def test_a_pair_whose_long_target_is_in_training_is_not_held_out():
    lines = [f"source {i}\t{prose(200, i if i % 2 else 0, 'abcdefgh')}" for i in range(200)]
    train, valid = (part.text() for part in Pairs("1", "2", write("a.tsv", "\n".join(lines))).split())
    assert prose(200, 0, "abcdefgh") not in valid
    assert (train + valid).count(END) == 400 and valid.count(END) > 8


@pytest.mark.parametrize("share", [0, 0.3, 1])
def test_the_repeated_share_of_named_validation_text(share):
    train, count = prose(20_000), int(4000 * share)
    valid = Files(write("valid.txt", train[5000 : 5000 + count] + prose(4000 - count, seed=1)))
    assert valid.share_in(Files(write("train.txt", train))) == pytest.approx(share, abs=0.02)
    by_line, names = ReadOptions(documents="line"), [f"name {i:03}" for i in range(300)]
    valid = Files(write("valid.txt", "\n".join(names[int(200 - 100 * share) :][:100])), by_line)
    assert valid.share_in(Files(write("train.txt", "\n".join(names[:200])), by_line)) == pytest.approx(share)
