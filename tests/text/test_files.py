import codecs
import gzip
import hashlib
import http.server
import json
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import story, write

from labml_lm import UserError
from labml_lm.text import builtin, files
from labml_lm.text.corpus import END, Files, Pairs, Text, cut_between_words

TEXT = "naïve café\n\n語 🙂 end\n"


@pytest.mark.parametrize("line_end", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    ("mark", "codec"),
    [
        (b"", "utf-8"),
        (codecs.BOM_UTF8, "utf-8"),
        (codecs.BOM_UTF16_LE, "utf-16-le"),
        (codecs.BOM_UTF16_BE, "utf-16-be"),
    ],
)
def test_every_way_of_saving_gives_the_same_text(mark, codec, line_end):
    content = mark + TEXT.replace("\n", line_end).encode(codec)
    assert Files(write("a.txt", content)).text() == TEXT
    assert Files(write("a.txt.GZ", gzip.compress(content))).text() == TEXT
    assert "".join(files.decode((content[i : i + 1] for i in range(len(content))), "bytes")) == TEXT


def test_undecodable_bytes_are_located():
    path = write("old.txt", b"x" * (files.BLOCK_SIZE + 5) + "café au lait".encode("cp1252"))
    with pytest.raises(UserError, match=rf"old.txt.*0xe9 at position {files.BLOCK_SIZE + 8}\b.*`encoding`"):
        Files(path).text()
    assert Files(path, "cp1252").text().endswith("café au lait")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.txt", b"ab\0cd", "binary"),
        ("a.txt", b"\x89PNG\r\n\x1a\n", "binary"),
        ("a.txt.gz", gzip.compress(b"text" * 99)[:-9], "Cannot read"),
        ("a.jsonl", b'{"text": "a"}\n{"text": 5}', "line 2.*not text"),
        ("a.jsonl", b'{"text": "a"}\n{"txt": "b"}', "line 2 has no column 'text'.*'txt'.*text_column"),
        ("a.jsonl", b'{"text": "a"}\n{"text', "line 2 is not JSON"),
        ("a.jsonl", b"[" * 100_000, "line 1 is not JSON"),
        ("a.csv", b'text\n"open\nb\n', "quotation"),
        ("a.parquet", b"not parquet", "Parquet"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_name_the_cause(name, content, message):
    with pytest.raises(UserError, match=message):
        Files(write(name, content)).text()


def test_folders_and_globs_give_documents_in_order_without_clutter():
    for name, text in {
        "b.txt": "two",
        "a.txt": "one",
        "sub/c.txt": "three",
        "empty.txt": "",
        ".git/x": "no",
        "Thumbs.db": "\0",
    }.items():
        write(f"books/{name}", text)
    assert Files("books").text() == Files("books/**/*.txt").text() == f"one{END}two{END}three{END}"
    assert Files(write("odd [1].txt", "text")).text() == "text"
    with pytest.raises(UserError, match="Did you mean 'books'"):
        Files("boks")


def test_tables_give_a_document_for_each_row():
    import pyarrow as pa
    import pyarrow.parquet as pq

    texts = ["first\r\nrow", "", 'second, "row"']
    pq.write_table(pa.table({"id": [1, 2, 3], "body": texts}), "a.parquet")
    write("a.jsonl", "\n\n".join(json.dumps({"Body": text}) for text in texts))
    write("a.csv", 'id;BODY\r\n1;"first\r\nrow"\r\n;\r\n3;"second, ""row"""\r\n')
    for name in ("a.parquet", "a.jsonl", "a.csv"):
        assert Files(name, column="body").text() == f'first\nrow{END}second, "row"{END}'


def test_one_text_gives_its_last_tenth():
    text = story(40_000)  # several blocks
    train, valid = Files(write("a.txt", text)).split()
    assert (train.text(), valid.text()) == (text[: int(0.9 * len(text))], text[int(0.9 * len(text)) :])


@pytest.mark.parametrize("count", [2, 30, 12_000])
def test_documents_are_held_out_whole_and_copies_stay_together(count):
    documents = [f"document {i}" for i in range(count)] * 2
    path = write("a.jsonl", "\n".join(json.dumps({"text": text}) for text in documents))
    train, valid = (part.text().split(END)[:-1] for part in Files(path).split())
    assert sorted(train + valid) == sorted(documents)
    assert not set(train) & set(valid)
    assert len(valid) == pytest.approx(max(len(documents) / 10, 2), rel=0.1)


@given(st.text("ab \n.", max_size=200), st.integers(1, 20))
def test_cutting_loses_nothing_and_splits_no_word(text, size):
    parts = list(cut_between_words([text[:7], text[7:]], size))
    assert "".join(parts) == text
    assert [word for part in parts for word in part.split()] == text.split()


def test_pairs_read_alike_from_files_and_tables():
    expected = f'"a b{END}x, y{END}c\u2028d{END}z{END}'
    assert Pairs(write("s", '"a b\n\nc\u2028d\n\n'), write("t", "x, y \n\nz")).text() == expected
    assert Pairs("en", "de", write("p.tsv", 'EN\tde\n"a b\tx, y\n\nc\u2028d\tz\n')).text() == expected
    assert Pairs("1", "2", write("p.tsv", '"a b\tx, y\nc\u2028d\tz\n')).text() == expected
    assert Pairs("en", "de", write("p.csv", 'de,en\n"x, y","""a b"\nz,c\u2028d\n')).text() == expected


@pytest.mark.parametrize(
    ("source", "target", "table", "message"),
    [
        ("a\nb\nc\n", "x\ny\n", None, "t ends before line 3"),
        ("a\n\nc\n", "x\ny\nz\n", None, "s, line 2: the source is missing"),
        ("en", "de", "en\tde\na\tx\nb\n", "line 3 has 1 cells"),
        ("en", "de", "en\tde\na\tx\tmore\n", "line 2 has 3 cells"),
        ("en", "de", "en\tde\na\t \n", "line 2: the target is missing"),
    ],
)
def test_pairs_are_never_misaligned(source, target, table, message):
    pairs = Pairs(source, target, write("p.tsv", table)) if table else Pairs(write("s", source), write("t", target))
    with pytest.raises(UserError, match=message):
        pairs.text()


def test_python_docs_repeats_no_paragraph():
    paragraphs = [" ".join(paragraph.split()) for paragraph in builtin.python_docs().text().split("\n\n")]
    assert len(set(paragraphs)) == len(paragraphs) > 1000


def test_a_download_is_kept_only_if_it_is_whole():
    write("served/a.txt", "content")
    handler = lambda *arguments: http.server.SimpleHTTPRequestHandler(*arguments, directory="served")  # noqa: E731
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url, path, digest = (
            f"http://127.0.0.1:{server.server_port}/",
            Path("data/a.txt"),
            hashlib.sha256(b"content").hexdigest(),
        )
        for name, expected in (("missing.txt", digest), ("a.txt", "0" * 64)):
            with pytest.raises(UserError, match=r"by hand and save it as data.a\.txt"):
                builtin.download(url + name, expected, path)
            assert not path.exists()
        builtin.download(url + "a.txt", digest, path)
        server.shutdown()
    assert path.read_text() == "content"


def test_the_digest_ignores_how_a_text_was_saved():
    assert Files(write("a.txt", "\ufeffa\r\nb")).digest() == Text("a\nb").digest() != Text("a\nc").digest()


@pytest.mark.parametrize("note", ["a", "b", "c", "d"])
def test_the_largest_of_a_few_documents_is_never_the_one_held_out(note):
    write("texts/book.txt", story())
    write("texts/note.txt", note)
    assert Files("texts").split()[1].text() == note + END


def test_a_tsv_file_with_a_quoted_header_quotes():
    assert Pairs("en", "de", write("a.tsv", '"en"\t"de"\n"a ""b"""\t"c"\n')).text() == f'a "b"{END}c{END}'


def test_a_tsv_file_of_one_column_keeps_its_commas():
    assert Files(write("a.tsv", "text\nHello, world\n")).text() == "Hello, world"
