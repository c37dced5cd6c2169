import json
import random
import re
from itertools import pairwise

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FERRY, INPUTS, documents, left_out, story, write

from labml_lm.text import files
from labml_lm.text.corpus import Files
from labml_lm.text.reading import END, ReadOptions

MARKER = "<|endoftext|>"
HEADER = "A note.\n\n*** START OF THE PROJECT GUTENBERG EBOOK THE FERRY,\nA TALE ***\n\n"
LICENCE = "*** END OF THE PROJECT GUTENBERG EBOOK THE FERRY ***\n" + "You may copy this.\n" * 1000


def test_the_separator_ends_a_document_in_texts_and_in_cells():
    stories = [f"{line}\nThe end." for line in FERRY]
    assert documents(INPUTS / "stories.txt") == stories
    assert documents(write("a.txt", MARKER + MARKER.join(stories))) == stories
    assert documents(write("a.txt", "\n%\n".join(stories)), document_separator="\n%\n") == stories
    assert documents(write("a.json", json.dumps([text + MARKER for text in stories]))) == stories
    assert documents(INPUTS / "stories.txt", document_separator="") == [(INPUTS / "stories.txt").read_text()]
    assert Files(write("a.txt", f"one{MARKER}")).text() == f"one{END}"


@given(
    st.lists(st.sampled_from(["a", " b", "\n", "\n \n", MARKER, "long words " * 150]), max_size=20).map("".join),
    st.sampled_from(["file", "line", "paragraph"]),
    st.sampled_from([7, 1000, 1 << 20]),
)
def test_documents_and_their_lines_equal_a_plain_split(text, unit, block_size):
    text = f"first{MARKER}{text}"
    boundary = re.escape(MARKER) + {"file": "", "line": r"|\n", "paragraph": r"|\n *\n"}[unit]
    expected = [re.sub(r"\A(\s*\n)", "", part).rstrip() for part in re.split(boundary, text) if part.strip()]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "BLOCK_SIZE", block_size)
        assert documents(write("a.txt", text), documents=unit) == expected
        for passage in Files("a.txt", ReadOptions(documents=unit)).passages():
            assert passage.text.removesuffix(END).split("\n")[0] in text.split("\n")[passage.line - 1]


@pytest.mark.parametrize("block_size", [100, 1 << 20])
def test_what_lies_outside_gutenbergs_markers_is_left_out(block_size, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_SIZE", block_size)
    [book] = documents(INPUTS / "book.txt")
    assert re.fullmatch(r"(On day \d+ the ferry left late, and nobody minded\.\n)+", book)
    first, second, notes = story(100), story(100, seed=1), story(2000, seed=2)
    corpus = Files(write("a.txt", HEADER + first + LICENCE + HEADER + second + LICENCE))
    assert documents("a.txt") == [first, second]
    assert left_out(corpus) == {"characters outside Project Gutenberg's markers": 2 * len(HEADER + LICENCE)}
    assert [passage.line for passage in corpus.passages()] == [6, (HEADER + first + LICENCE).count("\n") + 6]
    assert documents(write("a.txt", first + LICENCE)) == [first]
    assert documents(write("a.txt", notes + HEADER + first + LICENCE))[0].startswith(notes)  # too long for a header


def test_the_order_in_the_file_changes_nothing():
    names = sorted(f"name {number % 150}" for number in range(300))
    mixed = random.Random(0).sample(names, len(names))
    first, second = (
        [part.text() for part in Files(write("a.txt", "\n".join(lines)), ReadOptions(documents="line")).split()]
        for lines in (names, mixed)
    )
    assert first == second
    train = first[0].split(END)
    assert sum(a == b for a, b in pairwise(train)) < 6  # copies are not neighbours
    assert 0.4 < sum(a < b for a, b in pairwise(train)) / len(train) < 0.6
