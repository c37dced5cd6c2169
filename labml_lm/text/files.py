"""Finding users' files, and reading them as text or as tables."""

import codecs
import csv
import glob
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

import webencodings

from ..errors import UserError, did_you_mean, import_extra

BLOCK_SIZE = 1 << 20
MAX_LINE_LENGTH = 1 << 28
TABLE_SUFFIXES = {".jsonl", ".ndjson", ".parquet", ".csv", ".tsv"}
_CLUTTER = re.compile(r"\..*|__pycache__|__MACOSX|thumbs\.db|desktop\.ini", re.IGNORECASE)
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")

Location = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]


def find_files(location: Location) -> list[Path]:
    """The files of a path, a folder, a glob or a list of those, in an order that is the same on every system."""
    if not isinstance(location, str | os.PathLike):
        return list(dict.fromkeys(file for one in location for file in find_files(one)))
    if not os.fspath(location):
        raise UserError("The file name is empty.")
    path = Path(location).expanduser()
    matches = [path] if os.path.exists(path) else map(Path, glob.glob(str(path), recursive=True))
    files = {file for match in matches for file in (_files_under(match) if match.is_dir() else [match])}
    if not files and os.path.isdir(path):
        raise UserError(f"The folder {path} is empty: it has no files to read.")
    if not files:
        siblings = [str(path.parent / name) for name in os.listdir(path.parent)] if os.path.isdir(path.parent) else []
        raise UserError(f"No file, folder or glob matches {str(path)[:200]!r}.{did_you_mean(str(path), siblings)}")
    if pipe := next((file for file in files if not file.is_file()), None):
        raise UserError(f"{pipe} is not a regular file. A text is read more than once, so save it to a file first.")
    return sorted(files, key=Path.as_posix)


def _files_under(folder: Path) -> Iterator[Path]:
    for parent, folders, names in os.walk(folder):
        folders[:] = [name for name in folders if not _CLUTTER.fullmatch(name)]
        yield from (Path(parent, name) for name in names if not _CLUTTER.fullmatch(name))


def kind(path: Path) -> str:
    """The suffix that says what a file holds, whether or not it is compressed."""
    return Path(path.name.lower().removesuffix(".gz")).suffix


def encoding_problem(encoding: str) -> str | None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except LookupError:
        return f"encoding {encoding!r} is not one of Python's text codecs, such as utf-8, cp1252 or utf-16."
    return None


def decode(chunks: Iterable[bytes], name: object, encoding: str = "utf-8") -> Iterator[str]:
    """Bytes as blocks of text, without a byte-order mark and with "\\n" for every kind of line end."""
    if problem := encoding_problem(encoding):
        raise UserError(problem)
    position = 0

    def counted() -> Iterator[bytes]:
        nonlocal position
        for chunk in chunks:
            position += len(chunk)
            yield chunk

    newlines = io.IncrementalNewlineDecoder(None, translate=True)
    try:
        codec = webencodings.Encoding(encoding, codecs.lookup(encoding))
        for block in webencodings.iter_decode(counted(), codec, errors="strict")[0]:
            if "\0" in block:
                raise UserError(
                    f"{name} holds NUL bytes, so it is a binary file and not text. "
                    "If it is UTF-16 without a byte-order mark, set encoding=utf-16-le."
                )
            yield newlines.decode(block)
    except UnicodeError as error:
        where = ""
        if isinstance(error, UnicodeDecodeError):
            where = f": byte 0x{error.object[error.start]:02x} at position {position - len(error.object) + error.start}"
        raise UserError(
            f"{name} is not valid {getattr(error, 'encoding', encoding)}{where}. Either it is a binary file, or it "
            "is text in another encoding: then set the `encoding` key, for example encoding=cp1252."
        ) from None
    yield newlines.decode("", final=True)


def read_blocks(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    try:
        with gzip.open(path) if path.suffix.lower() == ".gz" else path.open("rb") as file:
            yield from filter(None, decode(iter(lambda: file.read(BLOCK_SIZE), b""), path, encoding))
    except (OSError, EOFError, zlib.error) as error:
        raise UserError(f"Cannot read {path}: {getattr(error, 'strerror', None) or error}.") from None


def read_text(path: Path, encoding: str = "utf-8") -> str:
    return "".join(read_blocks(path, encoding))


def split_lines(blocks: Iterable[str], name: object) -> Iterator[str]:
    """Lines without their ends. Only "\\n" ends one: `str.splitlines` would misalign files at a U+2028."""
    unfinished: list[str] = []
    for block in blocks:
        *lines, rest = block.split("\n")
        if lines:
            lines[0], unfinished = "".join(unfinished) + lines[0], []
            yield from lines
        unfinished.append(rest)
        if sum(map(len, unfinished)) > MAX_LINE_LENGTH:
            raise UserError(f"{name} has a line of more than {MAX_LINE_LENGTH:,} characters, which is the limit.")
    if last := "".join(unfinished):
        yield last


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    return split_lines(read_blocks(path, encoding), path)


def aligned_lines(first: Any, second: Any, encoding: str = "utf-8") -> Iterator[tuple[str, Any]]:
    """Each line of the first beside the second's, or beside None. Either is a path, a list of lines or one line."""

    def lines(given: Any) -> Iterable[str]:
        if isinstance(given, os.PathLike):
            return read_lines(Path(given), encoding)
        return [given] if isinstance(given, str) else given

    if second is None:
        yield from ((line, None) for line in lines(first))
        return
    names = [
        str(side) if isinstance(side, os.PathLike) else name
        for side, name in ((first, "the source"), (second, "the reference"))
    ]
    for number, (left, right) in enumerate(zip_longest(lines(first), lines(second)), 1):
        if None in (left, right) and (left or right or "").strip():  # empty lines at the end of one file are harmless
            shorter, longer = names if left is None else reversed(names)
            raise UserError(f"The lines do not pair up: {shorter} ends before line {number}, but {longer} goes on.")
        if left is not None:
            yield left, right or ""


def read_table(path: Path, columns: dict[str, str], encoding: str = "utf-8") -> Iterator[tuple[int, list[str]]]:
    """The line number and the wanted cells of each row. `columns` maps a config key to the column that it names."""
    if kind(path) == ".parquet":
        rows = _parquet_rows(path, columns)
    elif kind(path) in (".csv", ".tsv"):
        rows = _delimited_rows(path, columns, encoding)
    else:
        rows = _json_rows(path, columns, encoding)
    for line, cells in rows:
        for name, cell in zip(columns.values(), cells, strict=True):
            if not isinstance(cell, str | None):
                raise UserError(f"{path}, line {line}: {name!r} is a {type(cell).__name__}, not text.")
        yield line, [_clean(cell or "") for cell in cells]


def _clean(cell: str) -> str:
    """A cell as a text file would give it. JSON can spell NUL and half a character, which no text holds."""
    if "\r" in cell:
        cell = io.StringIO(cell, newline=None).read()
    return cell if cell.isascii() and "\0" not in cell else _NOT_TEXT.sub("\ufffd", cell)


def _match_columns(names: Sequence[str], columns: dict[str, str], where: str) -> list[int]:
    folded = [name.strip().lower() for name in names]
    found = []
    for key, column in columns.items():
        matches = [i for i, name in enumerate(names) if name == column]
        matches = matches or [i for i, name in enumerate(folded) if name == column.lower()]
        if len(matches) != 1:
            raise UserError(
                f"{where} has {'more than one' if matches else 'no'} column {column!r}."
                f"{'' if matches else did_you_mean(column, names)} "
                f"Set `{key}` to one of its columns: {', '.join(repr(name[:40]) for name in names[:20])}."
            )
        found += matches
    return found


def _json_rows(path: Path, columns: dict[str, str], encoding: str) -> Iterator[tuple[int, list[Any]]]:
    for line, text in enumerate(read_lines(path, encoding), 1):
        if not text.strip():
            continue
        try:
            row = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path}, line {line} is not JSON: {error}.") from None
        if not isinstance(row, dict):
            raise UserError(f"{path}, line {line} is not a JSON object.")
        values = list(row.values())
        yield line, [values[i] for i in _match_columns(list(row), columns, f"{path}, line {line}")]


def _parquet_rows(path: Path, columns: dict[str, str]) -> Iterator[tuple[int, list[Any]]]:
    parquet = import_extra("pyarrow.parquet", "parquet")
    try:
        with parquet.ParquetFile(path) as file:
            names = file.schema_arrow.names
            wanted = [names[i] for i in _match_columns(names, columns, str(path))]
            rows = (row for batch in file.iter_batches(1024, columns=wanted) for row in batch.to_pylist())
            yield from ((number, [row[name] for name in wanted]) for number, row in enumerate(rows, 1))
    except (OSError, import_extra("pyarrow", "parquet").ArrowException) as error:
        raise UserError(f"Cannot read {path} as Parquet: {error}") from None


def _delimited_rows(path: Path, columns: dict[str, str], encoding: str) -> Iterator[tuple[int, list[Any]]]:
    """Rows under a header. Columns that are named by number, from 1, mean that the file has no header."""
    lines = enumerate(read_lines(path, encoding), 1)
    first_line, first = next(((number, text) for number, text in lines if text.strip(",;\t ")), (0, ""))
    if not first:
        return
    delimiter = (
        "\t"
        if kind(path) == ".tsv" and "\t" in first
        else max("\t,;|" if kind(path) == ".tsv" else ",;\t|", key=first.count)
    )
    texts = chain([first], (text for _, text in lines))
    csv.field_size_limit(MAX_LINE_LENGTH)
    reader = csv.reader((text + "\n" for text in texts), delimiter=delimiter, skipinitialspace=True, strict=True)
    rows: Iterator[tuple[int, list[str]]] = ((first_line - 1 + reader.line_num, cells) for cells in reader)
    # Unless the header shows that a TSV file quotes, a quotation mark is only that, and must not swallow a line.
    if delimiter == "\t" and not re.fullmatch(r'"[^"]*"(\t"[^"]*")*', first):
        rows = enumerate((text.split("\t") for text in texts), first_line)
    line = first_line
    try:
        _, header = next(rows)
        if all(column.isdecimal() for column in columns.values()):
            rows, header = chain([(line, header)], rows), [str(i + 1) for i in range(len(header))]
        wanted = _match_columns(header, columns, f"{path}, line {line} (the header)")
        for line, cells in rows:
            if not "".join(cells).strip():
                continue
            if len(cells) <= max(wanted) or "".join(cells[len(header) :]).strip():
                raise UserError(f"{path}, line {line} has {len(cells)} cells, but the first row has {len(header)}.")
            yield line, [cells[i] for i in wanted]
    except csv.Error as error:
        raise UserError(f"{path}, after line {line}: {error}. Check its quotation marks.") from None
