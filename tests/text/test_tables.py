"""Tables as programs write them. Python's own writers are the reference."""

import csv
import io
import json
import tracemalloc

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FERRY, INPUTS, documents, left_out, write

from labml_lm import UserError
from labml_lm.text import files
from labml_lm.text.corpus import Files, Pairs
from labml_lm.text.reading import END, ReadOptions

ROWS = [{"id": i, "text": text} for i, text in enumerate(FERRY)]
LINES = "".join(json.dumps(row) + "\n" for row in ROWS)
CELLS = st.lists(st.text('ab ,;"\t\né', min_size=1, max_size=8).filter(lambda cell: set(cell) & set("abé")), min_size=2)


def table(rows, **dialect):
    csv.writer(out := io.StringIO(), **dialect).writerows(rows)
    return out.getvalue()


def pairs(*arguments, **options):
    sides = Pairs(*arguments, ReadOptions(**options)).text().split(END)
    return list(zip(sides[:-1:2], sides[1::2], strict=True))


@pytest.mark.parametrize("name", ["array.json", "one_column.csv", "sep_line.csv", "title_rows.csv", "rows.jsonl.xz"])
def test_the_saved_forms_of_one_table_agree(name):
    assert documents(INPUTS / name) == FERRY


SAVED = {
    "lines.json": LINES,
    "lines.txt": LINES,
    "lines": LINES,
    "joined.jsonl": "\ufeff" + "\n\ufeff".join(LINES.splitlines()),
    "indented.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array.jsonl": json.dumps(ROWS),
    "array.txt": json.dumps(ROWS, indent=1),
    "strings.json": json.dumps(FERRY, indent=1),
    "strings.jsonl": "\n".join(map(json.dumps, FERRY)),
    "wrapped.json": json.dumps({"version": 2, "tags": ["a"], "data": ROWS}),
    "lists.json": json.dumps({"id": list(range(40)), "text": FERRY}),
    "pandas_columns.json": json.dumps({"id": dict(enumerate(range(40))), "text": dict(enumerate(FERRY))}),
    "pandas_index.json": json.dumps(dict(enumerate(ROWS))),
    "pandas_split.json": json.dumps({"columns": ["id", "text"], "data": list(enumerate(FERRY))}),
    "pandas_index.csv": table([["", "text"], *enumerate(FERRY)]),
    "typed.csv": "id, text\n" + "".join(f'{i}, "{text}"\n' for i, text in enumerate(FERRY)),
    "titled.csv": "Ferry log, May\n# exported today\n" + table([["id", "Text"], *enumerate(FERRY)]),
    "padded_title.csv": "Ferry log;\n;\n" + table([["id", "text"], *enumerate(FERRY)], delimiter=";"),
    "joined.csv": table([["id", "text"], *enumerate(FERRY[:9]), ["id", "text"], *enumerate(FERRY[9:])]),
    "excel.txt": ("id\ttext\r\n" + "".join(f'{i}\t"{text}"\r\n' for i, text in enumerate(FERRY))).encode("utf-16"),
    "raw.txt": "id\ttext\n" + "".join(f"{i}\t{text}\n" for i, text in enumerate(FERRY)),
    "one_quoted_column.csv": table([["text"], *([text] for text in FERRY)]),
    "comma.txt": table([["id", "text"], *enumerate(FERRY)]),
    "titled.txt": "sep=\t\nFerry log\nid\ttext\t\n" + table(enumerate(FERRY), delimiter="\t"),
    "strings.txt": json.dumps(FERRY, indent=1),
    "deep.data": json.dumps({"data": {"children": ROWS}}, indent=1),
    "spaced.csv": "id,text\n" + "".join(f'{i}, "{text}"\n' for i, text in enumerate(FERRY)),
    "r.tsv": '"id"\t"text"\n' + "".join(f'"{i}"\t{i}\t"{text}"\n' for i, text in enumerate(FERRY)),
    "trimmed.csv": table([["id", "text", "note"], *enumerate(FERRY)]),
    "mac.csv": table(
        [["note", "text"], *(["a\nb", text] for text in FERRY)], lineterminator="\r", quoting=csv.QUOTE_ALL
    ),
}


@pytest.mark.parametrize("block_size", [64, 1 << 20])
@pytest.mark.parametrize("name", SAVED)
def test_other_ways_of_saving_it_agree(name, block_size, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_SIZE", block_size)
    assert documents(write(name, SAVED[name])) == FERRY


@given(CELLS, st.sampled_from(",;\t"), st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]), st.booleans())
def test_what_csv_writes_is_read_back(cells, delimiter, quoting, has_ids):
    rows = [[f"n{i}"] * has_ids + [cell] for i, cell in enumerate(["text", *cells])]
    content = table(rows, delimiter=delimiter, quoting=quoting)
    path = write("a.tsv" if delimiter == "\t" else "a.csv", content)
    assert documents(path) == cells


@given(st.lists(st.text(min_size=1, max_size=20), min_size=2), st.sampled_from([None, 2]), st.integers(1, 40))
def test_what_json_writes_is_read_back_in_blocks_of_any_size(cells, indent, block_size):
    cells = [cell.replace("\0", "0").replace("\r", "r") for cell in cells]
    rows = [{"n": [-1.5e10, None, True], "text": cell} for cell in cells]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "BLOCK_SIZE", block_size)
        assert documents(write("a.json", json.dumps(rows, indent=indent))) == cells


def test_a_quoted_tsv_file_gives_its_cells_and_leading_spaces_stay():
    assert documents(INPUTS / "quoted.tsv") == [f'She said "day {day}"\nand left.' for day in range(1, 41)]
    assert documents(INPUTS / "indented.csv") == [f"    return x + {day}" for day in range(1, 41)]


@pytest.mark.parametrize(
    "cells",
    [
        ['"Wait, she said', "and left", "for good"],
        ['"Wait," she said', "and left"],
        ['"Wait', '"Go', '"Stay'],
        ['"Wait."', "she said"],
        ['"Wait, now."', "she said, and left"],
    ],
)
def test_a_raw_tsv_file_keeps_its_lines_and_its_quotation_marks(cells):
    assert documents(write("a.tsv", "\n".join(["text", *cells]))) == cells
    assert documents(write("a.tsv", "text\tid\n" + "".join(f"{cell}\t1\n" for cell in cells))) == cells


def test_quotation_marks_that_happen_to_pair_up_swallow_no_row():
    content = 'en\tde\n"Wait\tWarte\nnow"\tjetzt\n'
    assert pairs("en", "de", write("a.tsv", content)) == [('"Wait', "Warte"), ('now"', "jetzt")]


def test_a_quoted_cell_may_look_like_two_rows():
    cells = ['a "b"', "if a:\n\treturn b"]
    assert documents(write("a.tsv", table([["id", "text"], *enumerate(cells)], delimiter="\t"))) == cells


def test_ambiguous_quoting_names_the_key_that_settles_it():
    path = write("a.tsv", 'text\n"a ""b"""\nc 5" d\n')
    with pytest.raises(UserError, match=r"line 2.*line 3.*file_format=quoted_tsv.*file_format=raw_tsv"):
        documents(path)
    assert documents(path, file_format="quoted_tsv") == ['a "b"', 'c 5" d']
    assert documents(path, file_format="raw_tsv") == ['"a ""b"""', 'c 5" d']


def test_an_unquoted_comma_cuts_no_text_short():
    with pytest.raises(UserError, match="line 2 has 3 cells"):
        documents(write("a.csv", "text,\nlate, and nobody minded,\n"))


def test_a_cell_that_spells_the_column_is_no_header():
    with pytest.raises(UserError, match=r"no column 'text'.*'body', 'kind'"):
        documents(write("a.csv", "body,kind\nhello,text\nagain,image\n"))


def test_what_is_not_a_row_is_counted():
    assert left_out(Files(INPUTS / "title_rows.csv")) == {"lines above a table": 1}
    assert left_out(Files(write("a.csv", SAVED["joined.csv"]))) == {"repeated headers": 1}
    assert left_out(Files(write("a.jsonl", LINES + '{"text": null}\n{"text": NaN}'))) == {"rows without text": 2}


def test_pairs_come_from_nested_fields_and_numbered_columns():
    import pyarrow as pa
    import pyarrow.parquet as pq

    expected = [(f"number {i}", f"Zahl {i}") for i in range(1, 41)]
    rows = [json.loads(line) for line in (INPUTS / "nested.jsonl").read_text().splitlines()]
    pq.write_table(pa.Table.from_pylist(rows), "nested.parquet")
    for name in (INPUTS / "nested.jsonl", "nested.parquet"):
        assert pairs("translation.en", "Translation.DE", name) == expected
    for name, content in {
        "a.txt": (INPUTS / "pairs.txt").read_text(),
        "titled.txt": "Numbers\t\n\n" + table(expected, delimiter="\t"),
        "a.csv": table(expected, delimiter=";"),
        "a.json": json.dumps(expected),
        "a.jsonl": "\n".join(map(json.dumps, expected)),
    }.items():
        assert pairs("1", "2", write(name, content)) == expected
    assert pairs("en", "de", write("a.txt", table([("de", "en"), ("b", "a")], delimiter="\t"))) == [("a", "b")]


@pytest.mark.parametrize("delimiter", ";\t|")
def test_without_a_header_a_texts_own_commas_are_no_delimiter(delimiter):
    rows = [(text, f"{i},5") for i, text in enumerate(FERRY)]
    assert pairs("1", "2", write("a.csv", table(rows, delimiter=delimiter))) == rows
    rows = [(f"a{delimiter}b", f"c, {i}") for i in range(9)]
    assert delimiter == "\t" or pairs("1", "2", write("a.csv", table(rows))) == rows


def test_other_writers_ways_with_quotation_marks():
    assert documents(write("a.csv", 'id,text\n1,"a \\"b\\", c"\n2,d\n')) == ['a "b", c', "d"]
    assert documents(write("a.csv", table([["id", "text"], [1, 'a \\"b'], [2, "c,\\"]]))) == ['a \\"b', "c,\\"]
    content = table([[1, "a", "b"], [2.5, "c", "d"]], delimiter="\t", quoting=csv.QUOTE_NONNUMERIC)
    assert pairs("2", "3", write("a.tsv", content)) == [("a", "b"), ("c", "d")]
    with pytest.raises(UserError, match=r"line 3.*line break"):
        documents(write("a.csv", "id,text,label\n1,the ferry\nleft,0\n"))
    assert documents(write("a.csv", ",0\n0,a\n1,b\n"), text_column="0") == ["a", "b"]


def test_a_path_says_which_rows_of_an_object_are_meant():
    path = write("a.json", json.dumps({"text": "About ferries", "data": ROWS}))
    with pytest.raises(UserError, match=r"one of: data\.text, \{text\}"):
        documents(path)
    assert (documents(path, text_column="data.text"), documents(path, text_column="{text}")) == (
        FERRY,
        ["About ferries"],
    )
    chats = write("a.jsonl", "\n".join(json.dumps([{"content": "a"}, {"content": text}]) for text in "bc"))
    assert pairs("1.content", "2.content", chats) == [("a", "b"), ("a", "c")]


def test_a_field_of_a_template_may_be_in_some_rows_only():
    path = write("a.jsonl", '{"ask": "a"}\n{"ask": "b", "input": "c"}\n')
    assert documents(path, text_column="{ask}:{input}") == ["a:", "b:c"]
    with pytest.raises(UserError, match="no column 'inptu'"):
        documents(path, text_column="{ask}:{inptu}")


@pytest.mark.parametrize(
    "text",
    [
        '["Go," she said.]\nAnd left.\n',
        "In the, text, there is\nnothing\nto see\n",
        "text\na\nb\n",
        "| id | Text |\n|---|---|\n| 1 | a |\n",
    ],
)
def test_prose_is_not_taken_for_a_table(text):
    assert documents(write("a.txt", text)) == [text]


def test_a_template_joins_columns():
    rows = [
        {"ask": "Add", "data": {"a": 1}, "say": "2"},
        {"ask": None, "data": None, "say": ""},
        {"ask": "Go", "data": {"a": ""}, "say": "No"},
    ]
    path = write("a.json", json.dumps(rows))
    assert documents(path, text_column=r"{ask}\n\n{data.a}: {say}") == ["Add\n\n1: 2", "Go\n\n: No"]
    assert pairs("Q: {ask}\n{data.a}", "say", path) == [("Q: Add\n1", "2"), ("Q: Go", "No")]
    assert documents(write("a.csv", "a,b\n1,2\n3,4\n"), text_column="{b} {a}") == ["2 1", "4 3"]


@pytest.mark.parametrize(
    ("content", "column", "message"),
    [
        (json.dumps(ROWS)[:-1], "text", "cut short"),
        (json.dumps(ROWS, indent=1)[:-9], "text", "line 158 is not JSON"),
        (json.dumps(ROWS), "body", "no column 'body'.*`text_column`.*'id', 'text'"),
        (json.dumps({"train": ROWS, "test": ROWS}), "text", "one of: train.text, test.text"),
        ('{"t": {"en": "a"}}\n{"t": {"en": "b"}}', "t", "text_column=t.en"),
        ('{"t": {"en": "a"}}\n{"t": {"en": "b"}}', "t.fr", "no column 't.fr'.*'t.en'"),
        ('{"name": "settings"}', "text", "file_format=text"),
    ],
    ids=range(7),
)
def test_bad_json_names_the_cause(content, column, message):
    with pytest.raises(UserError, match=message):
        documents(write("a.json", content), text_column=column)
    assert documents("a.json", file_format="text") == [content]


def peak_memory(path):
    tracemalloc.start()
    try:
        assert Files(path).size()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_memory_is_a_few_times_a_huge_row_and_less_than_a_long_array():
    text = "the ferry left\n" * 2_000_000
    assert peak_memory(write("row.jsonl", json.dumps({"text": text}))) < 3.5 * len(text)
    assert peak_memory(write("array.json", json.dumps([{"text": text[:30_000]}] * 1000))) < 0.5 * len(text)
