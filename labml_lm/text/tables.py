"""Which files are tables, and their rows."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from itertools import islice
from typing import Any

from ..errors import UserError, import_extra
from .columns import Columns, position_of
from .delimited import HEAD_LINES, delimited_rows, find_header, is_regular
from .files import File, opened, read_blocks, suffix_of
from .json_rows import json_rows, json_values
from .reading import ReadOptions, Tally

_BY_SUFFIX = {".json": "json", ".jsonl": "json", ".ndjson": "json", ".parquet": "parquet", ".csv": "csv", ".tsv": "tsv"}
_LIKE_JSON = re.compile(r'\s*[\[{][\s\[{]*"')
_HEAD_CHARACTERS = 1 << 18


def format_of(file: File, columns: Columns, options: ReadOptions) -> str:
    """The `file_format` of a file: by its suffix, or else by its first lines."""
    file_format = _BY_SUFFIX.get(suffix_of(file)) if options.file_format == "auto" else options.file_format
    if file_format:
        return file_format
    with closing(read_blocks(file, options.encoding)) as blocks:  # type: ignore[type-var]
        start = ""
        while len(start) < _HEAD_CHARACTERS and (block := next(blocks, "")):
            start += block[:_HEAD_CHARACTERS]
    if _LIKE_JSON.match(start):
        with suppress(UserError):  # a story may begin with a bracket too
            list(islice(json_values(read_blocks(file, options.encoding), file, rows_may_be_arrays=False), 100))
            return "json"
    if columns.are_numbers:
        return "tsv" if "\t" in start else "text" if columns.fields == ["1"] else "csv"
    head = start.split("\n", HEAD_LINES)[:HEAD_LINES]
    # If nobody asked for a column, a line with the word "text" is not enough, and nor is a table in Markdown.
    is_asked_for = columns.fields != ["text"]
    header = find_header(head, "\t,;|" if is_asked_for else "\t,;", columns)
    if header is None or not (is_asked_for or is_regular(head, header)):
        return "text"
    return "csv" if header.delimiter in ",;|" else "tsv"


def table_rows(
    file: File, file_format: str, columns: Columns, encoding: str, tally: Tally
) -> Iterator[tuple[int, Sequence[Any]]]:
    """The line number of each row, and the values of its fields."""
    if file_format == "parquet":
        return _parquet_rows(file, columns)
    if file_format == "json":
        return json_rows(read_blocks(file, encoding), file, columns)
    return delimited_rows(file, file_format, encoding, columns, tally)


def read_table(
    file: File, file_format: str, columns: Columns, encoding: str, tally: Tally
) -> Iterator[tuple[int, list[str]]]:
    """The line number of each row, and the text that each key makes of it."""
    rows = table_rows(file, file_format, columns, encoding, tally)
    return ((line, columns.texts(values, file, line)) for line, values in rows)


def _parquet_rows(file: File, columns: Columns) -> Iterator[tuple[int, list[Any]]]:
    parquet = import_extra("pyarrow.parquet", "parquet")
    try:
        with opened(file) as stream, parquet.ParquetFile(stream) as table:
            names = table.schema_arrow.names
            tops = [field if position_of(field, names) else field.partition(".")[0] for field in columns.fields]
            for field, top in zip(columns.fields, tops, strict=True):
                if not position_of(top, names):
                    raise columns.missing(field, names, str(file))
            wanted = list({names[i] for top in tops for i in position_of(top, names)})
            rows = (row for batch in table.iter_batches(1024, columns=wanted) for row in batch.to_pylist())
            for number, row in enumerate(rows, 1):
                yield number, [row[f] if f in row else columns.value(f, row, str(file)) for f in columns.fields]
    except import_extra("pyarrow", "parquet").ArrowException as error:
        raise UserError(f"Cannot read {file} as Parquet: {error}") from None
