"""How files are read as documents, and the record of what was read."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

from ..escaping import one_line

END = "\0"  # ends a document, and each side of a pair. No text holds it, and every tokenizer has a token for it.
DOCUMENT_UNITS = ("file", "line", "paragraph")
FILE_FORMATS = ("auto", "text", "json", "csv", "tsv", "quoted_tsv", "raw_tsv", "parquet")


@dataclass(frozen=True)
class ReadOptions:
    """The config keys of the same names."""

    encoding: str = "utf-8"
    file_format: str = "auto"
    text_column: str = "text"
    documents: str = "file"
    document_separator: str = "<|endoftext|>"
    shuffle_documents: bool = True


READ_KEYS = tuple(each.name for each in fields(ReadOptions))


class Passage(NamedTuple):
    """A document or a part of one, and where it comes from. The last passage of a document ends with `END`."""

    file: str
    line: int  # on which the text starts
    text: str
    is_row: bool = False  # of a table, so that its line ends are not the file's


@dataclass
class Tally:
    """What reading a corpus came across."""

    text_files: int = 0
    tables: int = 0
    has_separator: bool = False
    left_out: dict[str, dict[str, Any]] = field(default_factory=dict)  # by what it was

    def leave_out(self, what: str, first: str, count: int = 1) -> None:
        """Count what is not part of the corpus, and remember where the first of its kind was."""
        entry = self.left_out.setdefault(what, {"what": what, "count": 0, "first": first, "has_others": False})
        entry["count"] += count
        entry["has_others"] |= first != entry["first"]


@dataclass
class Report:
    """What was read of one or more splits."""

    text_files: int
    tables: int
    has_separator: bool
    documents: dict[str, int]  # or pairs, by split
    left_out: list[dict[str, Any]]

    @classmethod
    def of(cls, splits: dict[str, dict[str, Any]]) -> Report:
        text_files, tables = (sum(report[name] for report in splits.values()) for name in ("text_files", "tables"))
        documents = {split: report["documents"] for split, report in splits.items()}
        has_separator = any(report["has_separator"] for report in splits.values())
        return cls(
            text_files,
            tables,
            has_separator,
            documents,
            [each for report in splits.values() for each in report["left_out"]],
        )

    def unused_keys(self, options: ReadOptions) -> Iterator[str]:
        """A problem for each option that was set, and that applied to none of the files."""
        usual = ReadOptions()
        if options.text_column != usual.text_column and not self.tables:
            yield (
                f"text_column is {options.text_column!r}, but no file is a table with that column. "
                "Leave `text_column` out or, if a file is a table, set file_format to json, csv or tsv."
            )
        if options.document_separator not in (usual.document_separator, "") and not self.has_separator:
            yield f"document_separator is {options.document_separator!r}, which the text does not hold."
        if options.documents != usual.documents and not self.text_files:
            yield f"documents={options.documents} is for plain text. In a table each row is a document: leave it out."


def left_out_lines(left_out: list[dict[str, Any]]) -> Iterator[str]:
    for each in left_out:
        first = "" if each["first"] is None else f" ({one_line(each['first'])}{', ...' * each['has_others']})"
        yield f"Left out {each['what']}: {each['count']:,}{first}"


def unescape(text: str) -> str:
    r"""A text in which `\n`, `\t` and `\\` stand for a line end, a tab and a backslash, as a shell user types them."""
    return re.sub(r"\\([nt\\])", lambda match: {"n": "\n", "t": "\t", "\\": "\\"}[match[1]], text)
