"""Corpora of chats: a table with a column of messages, or pairs that are each a question and its answer."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from itertools import islice
from typing import Any

from ..errors import UserError, located
from . import splits
from .columns import Columns, NoSuchColumn
from .corpus import Files, Pairs
from .files import File, unzipped
from .finding import Location, find_files
from .layouts import CHATS
from .messages import as_document, checked_messages
from .reading import Passage, ReadOptions, Report, Tally
from .tables import format_of, read_table, table_rows

_FILES_TO_LOOK_AT = 8  # a folder of chats may begin with notes


class MessageColumn(Columns):
    """`messages`, or the column that `text_column` names."""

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
            return [as_document(checked_messages(_parsed(values[0])))]


def _parsed(cell: Any) -> Any:
    """CSV holds a list as its JSON."""
    with suppress(ValueError, RecursionError):
        return json.loads(cell) if isinstance(cell, str) else cell
    return cell


class Chats(Files):
    layout, split_class = CHATS, splits.PairSplit

    def identity(self) -> object:
        return "chats", super().identity()

    def unused_keys(self, options: ReadOptions, report: Report) -> Iterator[str]:
        for name in ("documents", "document_separator"):
            if getattr(options, name) not in (getattr(ReadOptions, name), ""):
                yield f"`{name}` does not apply to chats, of which each row is one."

    def _passages(self, tally: Tally) -> Iterator[Passage]:
        columns = MessageColumn(self.options)
        with ExitStack() as stack:
            for file, file_format in self._readable(columns, tally, stack, is_text_wanted=False):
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

    def first_cell(columns: Columns) -> Any:
        with suppress(NoSuchColumn, StopIteration):
            return next(table_rows(file, file_format, columns, options.encoding, Tally()))[1][0] or ""
        return None

    if as_chats.fields == as_text.fields:
        cell = first_cell(as_chats)
        first = cell[0] if isinstance(cell, list) else None
        return None if cell is None else isinstance(first, dict) and "role" in map(str.lower, first)
    return False if first_cell(as_text) is not None else first_cell(as_chats) is not None or None
