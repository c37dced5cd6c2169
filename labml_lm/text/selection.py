"""Which of a folder's files belong to its corpus. A file that the user named is never passed over."""

import codecs
import re
from collections.abc import Sequence

from ..errors import UserError
from .columns import Columns, NoSuchColumn
from .files import File, NotText, read_blocks, suffix_of
from .reading import ReadOptions, Tally
from .tables import format_of, read_table

_NOTE = re.compile(r"(readme|licen[cs]e|copying|notice|citation)\b.*", re.IGNORECASE)
_TEXT_SUFFIXES = (".txt", ".md", ".jsonl", ".ndjson")  # such a file is meant as text, whatever its bytes
_SAVED_SAMPLES = re.compile(r'\{\s*"format": \d+,\s*("run": "[^"]*",\s*)?"step": \d+,\s*"prompt"')


def _is_note(file: File) -> bool:
    """Whether a file is about the corpus beside it."""
    return bool(_NOTE.fullmatch(file.name))


def _format_to_read(
    file: File, is_named: bool, columns: Columns, options: ReadOptions, is_text_wanted: bool
) -> str | None:
    file_format = format_of(file, columns, options)
    if file_format == "text" and not is_text_wanted:
        raise columns.not_a_table(file)
    if is_named:
        return file_format
    if file_format == "text":
        next(read_blocks(file, options.encoding), None)
        return file_format
    # Whether a table has the column does not depend on its encoding, so a wrong one is no error until it does.
    may_misread = codecs.lookup(options.encoding).name == "utf-8" and "".join(columns.fields).isascii()
    encoding = "latin-1" if may_misread else options.encoding
    start = "" if file_format == "parquet" else next(read_blocks(file, encoding), "")
    if _SAVED_SAMPLES.match(start):
        return None
    try:
        next(read_table(file, file_format, columns, encoding, Tally()), None)
    except UserError as error:
        is_other_json = file_format == "json" and not any(f'"{field}"' in start for field in columns.fields)
        if isinstance(error, NoSuchColumn) or is_other_json:  # any other fault shows again when it is read
            raise NoSuchColumn(str(error)) from None
    return file_format


def readable(
    files: Sequence[tuple[File, bool]], columns: Columns, options: ReadOptions, tally: Tally, is_text_wanted: bool
) -> list[tuple[File, str]]:
    """The files to read, each with its format. They come in with whether the user named them."""
    kept: list[tuple[File, str]] = []
    binaries: list[tuple[File, UserError]] = []
    strays: list[tuple[File, UserError]] = []  # not the kind of table that was asked for
    for file, is_named in files:
        try:
            if file_format := _format_to_read(file, is_named, columns, options, is_text_wanted):
                kept.append((file, file_format))
        except (NotText, NoSuchColumn) as error:
            if is_named or (isinstance(error, NotText) and suffix_of(file) in _TEXT_SUFFIXES):
                raise
            (binaries if isinstance(error, NotText) else strays).append((file, error))

    # Among texts, such as code, a table is a stray. Among tables of its own kind, or alone, it is what was meant.
    has_texts = any(kind == "text" and not _is_note(file) for file, kind in kept)
    table_suffixes = {suffix_of(file) for file, kind in kept if kind != "text"}
    for file, problem in sorted(strays, key=lambda stray: _is_note(stray[0])):
        is_meant = not table_suffixes or (suffix_of(file) in table_suffixes and not _is_note(file))
        if is_meant and not has_texts:
            raise problem
        tally.leave_out(f"files with no column {columns.fields[0]!r}", file.name)
    for file, problem in binaries:
        if not has_texts and not table_suffixes:  # such as a folder of PDFs
            raise problem
        tally.leave_out("files that are not text", file.name)
    tally.text_files += sum(kind == "text" for _, kind in kept)
    tally.tables += sum(kind != "text" for _, kind in kept)
    return kept
