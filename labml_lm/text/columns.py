"""What `text_column`, `source` and `target` ask of a table: a column, a path into nested values, or a template."""

import math
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from ..errors import UserError, did_you_mean
from .reading import unescape

_FIELD = re.compile(r"\{([^{}]+)\}")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


class NoSuchColumn(UserError):
    pass


def position_of(column: str, names: Sequence[str]) -> list[int]:
    """Where a column stands among the names: as it is spelt or, failing that, in any letter case."""
    exact = [i for i, name in enumerate(names) if name == column]
    return exact or [i for i, name in enumerate(names) if name.strip().lower() == column.strip().lower()]


def _paths(row: Mapping[str, Any], depth: int = 3) -> Iterable[str]:
    for name, value in row.items():
        if isinstance(value, Mapping) and value and depth:
            yield from (f"{name}.{inner}" for inner in _paths(value, depth - 1))
        else:
            yield name


class Columns:
    """The fields that some config keys need from each row, and the texts that the keys make of them."""

    holds_lists = False  # whether a cell is a list, and not a text
    spare_fields: Sequence[str] = ()  # which a row of JSON may have too. Their values follow those of `fields`.

    def __init__(self, **wanted: str) -> None:
        # A template alternates between literal texts and fields. A column is a template of one field.
        self.templates = [_FIELD.split(each) if _FIELD.search(each) else ["", each, ""] for each in wanted.values()]
        self.keys = {field: key for key, parts in zip(wanted, self.templates, strict=True) for field in parts[1::2]}
        self.fields = list(self.keys)
        self.are_numbers = all(re.fullmatch(r"[1-9]\d{0,2}", field) for field in self.fields)  # 0 and 2020 are names
        self.is_plain = self.fields == list(wanted.values())
        self.optional = {field for parts in self.templates if len(parts) > 3 for field in parts[1::2]}
        self.optional -= {parts[1] for parts in self.templates if len(parts) == 3}
        for parts in self.templates:
            parts[::2] = map(unescape, parts[::2])

    def missing(self, field: str, names: Sequence[str], where: str, advice: str = "") -> NoSuchColumn:
        listed = ", ".join(repr(name[:40]) for name in names[:20])
        return NoSuchColumn(
            f"{where} has no column {field!r}.{did_you_mean(field, names[:1000])} "
            f"Set `{self.keys[field]}` to one of its columns: {listed}.{advice}"
        )

    def not_a_table(self, file: object) -> NoSuchColumn:
        return NoSuchColumn(
            f"With `text` set, `source` and `target` name its columns, but {file} is no table that has them. "
            "Set `file_format` to say what it is or, for two aligned files, leave `text` out."
        )

    def position(self, field: str, names: Sequence[str], where: str, advice: str = "") -> int:
        found = position_of(field, names)
        if not found:
            raise self.missing(field, names, where, advice)
        if len(found) > 1:
            raise UserError(f"{where} has more than one column {field!r}. Rename all but one.")
        return found[0]

    def value(self, field: str, row: Any, where: str) -> Any:
        """A field of a nested row. Dots lead into objects, and numbers into lists, from 1 as for columns."""
        value, rest = row, field
        while rest and value is not None:
            is_list = isinstance(value, list)
            names = [str(i + 1) for i in range(len(value))] if is_list else [*value] if isinstance(value, dict) else []
            name, rest = (rest, "") if position_of(rest, names) else rest.partition(".")[::2]
            if not position_of(name, names):
                known = [*_paths(row)] if isinstance(row, dict) else names
                raise self.missing(field, known, where, " To read the file as plain text, set file_format=text.")
            at = self.position(name, names, where) if not is_list else int(name) - 1
            value = value[at if is_list else names[at]]
        return value

    def texts(self, values: Sequence[Any], file: object, line: int) -> list[str]:
        """Each key's text, from the values of `fields`. A template whose fields are all empty gives nothing."""
        cells = [
            clean(value) if isinstance(value, str) else self._as_text(value, field, f"{file}, line {line}")
            for field, value in zip(self.fields, values, strict=True)
        ]
        if self.is_plain:
            return cells
        by_field = dict(zip(self.fields, cells, strict=True))
        return [
            "".join(by_field[part] if i % 2 else part for i, part in enumerate(parts))
            if any(by_field[field] for field in parts[1::2])
            else ""
            for parts in self.templates
        ]

    def _as_text(self, value: Any, field: str, where: str) -> str:
        if value is None or (isinstance(value, float) and math.isnan(value)):
            return ""
        if not self.is_plain and not isinstance(value, dict | list | bytes):
            return str(value)
        key = self.keys[field]
        inner = next(iter(_paths(value)), "") if isinstance(value, dict) else "1" if isinstance(value, list) else ""
        advice = f"Name a part of it, as in {key}={field}.{inner}" if inner else f"To use it, write {key}={{{field}}}"
        raise UserError(f"{where}: {field!r} is a {type(value).__name__}, not text. {advice}")


def clean(cell: str) -> str:
    """A cell as a text file would give it. JSON can spell NUL and half a character, which no text holds."""
    if "\r" in cell:
        cell = cell.replace("\r\n", "\n").replace("\r", "\n")
    return cell if cell.isascii() and "\0" not in cell else _NOT_TEXT.sub("\ufffd", cell)
