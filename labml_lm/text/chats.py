"""Corpora of chats: a table with a column of messages, or pairs that are each a question and its answer."""

import ast
import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

from ..conversion import brief
from ..errors import UserError, located
from . import splits
from .columns import Columns, NoSuchColumn
from .corpus import Files, Pairs
from .files import File, unzipped
from .finding import Location, find_files
from .layouts import CHATS
from .messages import as_document, begins_with_a_role, checked_messages
from .reading import Passage, ReadOptions, Report, Tally
from .tables import format_of, read_table, table_rows

_FILES_TO_LOOK_AT = 8  # a folder of chats may begin with notes


class MessageColumn(Columns):
    """`messages`, or the column that `text_column` names. The system message may have a column of its own."""

    holds_lists = True

    def __init__(self, options: ReadOptions) -> None:
        is_named = options.text_column != ReadOptions.text_column
        super().__init__(text_column=options.text_column if is_named else "messages")

    def not_a_table(self, file: object) -> NoSuchColumn:
        return NoSuchColumn(f"Chats are a table with a column {self.fields[0]!r}, such as JSON Lines. {file} is none.")

    def texts(self, values: Sequence[Any], file: object, line: int) -> list[str]:
        if values[0] in (None, ""):
            return [""]
        with located(f"{file}, line {line}"):
            if isinstance(given := _parsed(values[0]), str):
                raise UserError(
                    f"A chat is a list of messages, and {brief(given)} is not the JSON of one. "
                    "If this column is plain text, set chat=false and name it as `text_column`."
                )
            system = [{"role": "system", "content": text} for text in values[1:] if text]
            return [as_document(checked_messages(system + given if isinstance(given, list) else given))]


def _parsed(cell: Any) -> Any:
    """CSV holds a list as its JSON or, from pandas, as Python writes it."""
    for parse in (json.loads, ast.literal_eval) if isinstance(cell, str) and cell.lstrip().startswith("[") else ():
        with suppress(ValueError, TypeError, SyntaxError, RecursionError, MemoryError):
            return parse(cell)
    return cell


class Chats(Files):
    layout, split_class = CHATS, splits.PairSplit

    def identity(self) -> object:
        return "chats", super().identity()

    def unused_keys(self, options: ReadOptions, report: Report) -> Iterator[str]:
        for name in ("documents", "document_separator"):
            if getattr(options, name) not in (getattr(ReadOptions, name), ""):
                yield f"`{name}` does not apply to chats, of which each row is one."

    def _columns(self, file: File, file_format: str) -> MessageColumn:
        columns = MessageColumn(self.options)
        # Each row of JSON has its own fields. Any other table says in its header whether it has that column.
        if file_format == "json":
            columns.spare_fields = ["system"]
        elif _first_cell(file, file_format, Columns(text_column="system"), self.options) is not None:
            columns.fields.append("system")
        return columns

    def _passages(self, tally: Tally) -> Iterator[Passage]:
        with ExitStack() as stack:
            for file, file_format in self._readable(MessageColumn(self.options), tally, stack, is_text_wanted=False):
                columns = self._columns(file, file_format)
                for line, (text,) in read_table(file, file_format, columns, self.options.encoding, tally):
                    if text:
                        yield Passage(str(file), line, text, is_row=True)
                    else:
                        tally.leave_out("rows without messages", f"{file.name}, line {line}")


class ChatPairs(Pairs):
    """Each source is a user's message, and its target is the assistant's reply."""

    layout = CHATS

    def identity(self) -> object:
        return "chats", super().identity()

    def _document(self, source: str, target: str) -> str:
        return as_document([{"role": "user", "content": source}, {"role": "assistant", "content": target}])


def holds_chats(location: Location, options: ReadOptions) -> bool:
    """Whether the first table there has messages where text would be. A fault shows later, when it is read."""
    with suppress(UserError):
        for path in islice(find_files(location), _FILES_TO_LOOK_AT):
            with suppress(UserError), unzipped(path) as files:
                for file in files[:_FILES_TO_LOOK_AT]:
                    if (found := _has_messages(file, options)) is not None:
                        return found
    return False


def _has_messages(file: File, options: ReadOptions) -> bool | None:
    """None for a file that has neither column. A table with both is one of text."""
    as_text, as_chats = Columns(text_column=options.text_column), MessageColumn(options)
    if (file_format := format_of(file, as_text, options)) == "text":
        return None
    if as_chats.fields == as_text.fields:
        cell = _first_cell(file, file_format, as_chats, options)
        return None if cell is None else begins_with_a_role(_parsed(cell))
    if _first_cell(file, file_format, as_text, options) is not None:
        return False
    return _first_cell(file, file_format, as_chats, options) is not None or None


def _first_cell(file: File, file_format: str, columns: Columns, options: ReadOptions) -> Any:
    """None if the table lacks the column."""
    with suppress(NoSuchColumn, StopIteration):
        return next(table_rows(file, file_format, columns, options.encoding, Tally()))[1][0] or ""
    return None
