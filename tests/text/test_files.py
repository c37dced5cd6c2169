import bz2
import codecs
import gzip
import hashlib
import http.server
import io
import lzma
import re
import tarfile
import threading
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FERRY, INPUTS, PICTURE, documents, left_out, write, zipped

from labml_lm import UserError
from labml_lm.text import builtin, files
from labml_lm.text.corpus import Files, Pairs, Text
from labml_lm.text.documents import cut_between_words
from labml_lm.text.reading import END, ReadOptions

TEXT = "naïve café\n\n語 🙂 end\n"
COMPRESSORS = {
    ".gz": gzip.compress,
    ".BZ2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": files.zstd.compress,
    ".zip": lambda content: zipped({"rows.json": content}),
}


def tarred():
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w") as archive:
        archive.addfile(tarfile.TarInfo("a.txt"))
    return buffer.getvalue()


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
    assert Files(path, ReadOptions("cp1252")).text().endswith("café au lait")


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


@pytest.mark.parametrize(
    ("content", "encoding", "advice"),
    [
        ("un café noir à la crème".encode("cp1252"), "utf-8", "encoding=cp1252"),
        ("渡船今天又晚点了，没有人在意。".encode("gbk"), "utf-8", "gbk"),
        ("渡船今天又晚点了，亗".encode("gbk"), "cp1252", "leave `encoding` out. Otherwise"),
        ("the ferry".encode("utf-16-le"), "utf-8", "encoding=utf-16-le"),
        ("the ferry".encode("utf-16-be"), "utf-8", "encoding=utf-16-be"),
        ("the ferry".encode("utf-32"), "utf-8", "UTF-32"),
        ("déjà éé ".encode() + b"\xe9 vu", "utf-8", "The rest is UTF-8"),
        (gzip.compress(b"text"), "utf-8", "Add .gz"),
        (lzma.compress(b"text"), "cp1252", "Add .xz"),
        (tarred(), "cp1252", "an archive. Unpack"),
        (zipped({"a": b"b"}), "utf-8", "zip archive"),
        (b"%PDF-1.7 and so on", "utf-8", "PDF"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_advice_fits_the_bytes(content, encoding, advice):
    with pytest.raises(UserError, match=advice) as error:
        Files(write("a.txt", content), ReadOptions(encoding)).text()
    assert ("encoding=cp1252" in str(error.value)) == (advice == "encoding=cp1252")


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_compressed_files_read_like_plain_ones_and_cut_ones_are_refused(suffix):
    content = COMPRESSORS[suffix]((INPUTS / "array.json").read_bytes())
    assert documents(write(f"rows.json{suffix}", content)) == FERRY
    with pytest.raises(UserError, match="Cannot read"):
        documents(write(f"rows.json{suffix}", content[:-12]))


def test_a_zip_archive_is_read_like_a_folder():
    members = {"b/two.txt": b"two", "one.txt.gz": gzip.compress(b"one"), "__MACOSX/._one": b"\0", "logo.png": PICTURE}
    assert documents(write("a.zip", zipped(members))) == ["two", "one"]
    assert left_out(Files("a.zip")) == {"files that are not text": 1}


@given(st.text("ab\r\n", max_size=30), st.integers(1, 5))
def test_a_lone_cr_ends_a_line_only_in_a_file_with_no_lf(text, size):
    expected = re.sub(r"\r+(\n|\Z)", "\n", text) if "\n" in text else text.replace("\r", "\n")
    chunks = (text[at : at + size].encode() for at in range(0, len(text), size))
    assert "".join(files.decode(chunks, "text")) == expected


def test_a_stray_cr_misaligns_no_pair():
    sides = Pairs(INPUTS / "stray.en", INPUTS / "stray.de").text().split(END)[:-1]
    assert [re.sub(r"\D", "", side) for side in sides] == [str(1 + i // 2) for i in range(80)]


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
    paragraphs = [" ".join(paragraph.split()) for paragraph in builtin.python_docs(ReadOptions()).text().split("\n\n")]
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


def test_a_tsv_file_with_a_quoted_header_quotes():
    assert Pairs("en", "de", write("a.tsv", '"en"\t"de"\n"a ""b"""\t"c"\n')).text() == f'a "b"{END}c{END}'


def test_a_tsv_file_of_one_column_keeps_its_commas():
    assert Files(write("a.tsv", "text\nHello, world\n")).text() == "Hello, world"
