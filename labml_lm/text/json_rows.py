"""The rows of a JSON file: one on each line, in an array of any size, or inside one object."""

import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain, islice
from typing import Any

from ..errors import UserError
from .columns import Columns, NoSuchColumn
from .files import MAX_LINE_LENGTH

_BETWEEN_VALUES = re.compile(r"[\s,\ufeff]*")
_ARRAY_ON_EACH_LINE = re.compile(r"\s*\[.*\]\s*\n\s*\[")
_LONGEST_LITERAL = 16  # an error this near to the end of what has been read may be the half of a number or an escape


def json_values(blocks: Iterator[str], file: object, rows_may_be_arrays: bool) -> Iterator[tuple[int, Any, bool]]:
    """Each value with its line, and whether it is an element of an outermost array. Those are never held whole."""
    text, at, line = next(blocks, ""), 0, 1
    opens_arrays, in_array = not (rows_may_be_arrays and _ARRAY_ON_EACH_LINE.match(text)), False
    parse = json.JSONDecoder().raw_decode

    def read_more() -> bool:
        """At least double what is left, so that a long row is not parsed over and over."""
        nonlocal text, at
        parts, wanted = [text[at:]], len(text) - at
        if wanted > MAX_LINE_LENGTH:
            raise UserError(
                f"{file}, line {line} begins a value of more than {MAX_LINE_LENGTH:,} characters, which is the limit. "
                "Save the rows as JSON Lines, or as an array."
            )
        for block in blocks:
            parts.append(block)
            if (wanted := wanted - len(block)) <= 0:
                break
        text, at = "", 0
        text = "".join(parts)
        return len(parts) > 1

    while at < len(text) or read_more():
        start = _BETWEEN_VALUES.match(text, at).end()  # type: ignore[union-attr]
        line, at = line + text.count("\n", at, start), start
        if at == len(text):
            continue
        if opens_arrays and text[at] == ("]" if in_array else "["):
            at, in_array = at + 1, not in_array
            continue
        try:
            value, at = parse(text, start)
        except json.JSONDecodeError as error:
            is_cut_short = error.msg.startswith("Unterminated") or error.pos > len(text) - _LONGEST_LITERAL
            problem = f"{file}, line {line} is not JSON: {error.msg}"
            if is_cut_short and read_more():
                continue
            raise UserError(f"{problem}. To read the file as plain text, set file_format=text.") from None
        except (RecursionError, ValueError) as error:
            raise UserError(f"{file}, line {line} is not JSON that can be read: {error}.") from None
        first_line, line = line, line + text.count("\n", start, at)
        if at - start > len(text) // 2:  # a huge row is not kept twice
            text, at = text[at:], 0
        yield first_line, value, in_array
    if in_array:
        raise UserError(f"{file} is cut short: its array is still open at line {line}.")


def _tables_in(whole: dict[str, Any], depth: int = 3) -> Iterator[tuple[str, list[Any]]]:
    """Each list of objects inside an object, with its path."""
    for name, value in whole.items():
        if isinstance(value, list) and value and isinstance(value[0], dict):
            yield name, value
        elif isinstance(value, dict) and depth:
            yield from ((f"{name}.{path}", rows) for path, rows in _tables_in(value, depth - 1))


def _has_fields(row: Any, columns: Columns) -> bool:
    with suppress(NoSuchColumn):
        return bool([columns.value(field, row, "") for field in columns.fields])
    return False


def _rows_inside(whole: Any, columns: Columns, where: str) -> Iterable[Any]:
    """The rows of a file that is one object: under a key, or as pandas writes them by column, by index or split."""
    if not isinstance(whole, dict):
        return [whole]
    tables, field = dict(_tables_in(whole)), columns.fields[0]
    for path, rows in tables.items():
        if all(each.startswith(f"{path}.") and not each[len(path) + 1].isdecimal() for each in columns.fields):
            return ({each: columns.value(each[len(path) + 1 :], row, where) for each in columns.fields} for row in rows)
    fitting = [path for path, rows in tables.items() if _has_fields(rows[0], columns)]
    is_one_row = _has_fields(whole, columns)
    if len(fitting) + is_one_row > 1 and (columns.is_plain or not is_one_row):
        choices = [f"{path}.{field}" for path in fitting] + [f"{{{field}}}"] * is_one_row
        raise UserError(
            f"{where} has {field!r} in several places. Set `{columns.keys[field]}` to one of: {', '.join(choices)}"
        )
    if not is_one_row and (fitting or len(tables) == 1):
        return tables[(fitting or [*tables])[0]]
    with suppress(NoSuchColumn):
        found = [columns.value(field, whole, where) for field in columns.fields]
        if not all(isinstance(column, list | dict) for column in found) or len(set(map(len, found))) > 1:
            return [whole]
        if columns.holds_lists and isinstance(found[0], list) and not any(isinstance(cell, list) for cell in found[0]):
            return [whole]
        if all(isinstance(column, list) for column in found):
            return (dict(zip(columns.fields, cells, strict=True)) for cells in zip(*found, strict=True))
        # By column, every member has the same keys. Otherwise this is one row, with an object where text should be.
        if all(isinstance(column, dict) and column.keys() == found[0].keys() for column in whole.values()):
            return ({field: cells[key] for field, cells in zip(columns.fields, found, strict=True)} for key in found[0])
        return [whole]
    if isinstance(whole.get("columns"), list) and isinstance(whole.get("data"), list):
        names = list(map(str, whole["columns"]))
        return (dict(zip(names, row, strict=False)) if isinstance(row, list) else row for row in whole["data"])
    return whole.values() if len(whole) > 1 and all(isinstance(row, dict) for row in whole.values()) else [whole]


def json_rows(blocks: Iterator[str], file: object, columns: Columns) -> Iterator[tuple[int, list[Any]]]:
    values = json_values(blocks, file, rows_may_be_arrays=columns.fields[0][0].isdecimal())
    first = list(islice(values, 2))
    if len(first) == 1 and not first[0][2]:
        line, whole, _ = first.pop()
        values = ((line, row, True) for row in _rows_inside(whole, columns, str(file)))
    fields, seen, unseen = columns.fields, set[str](), dict[str, NoSuchColumn]()

    def value_of(field: str, row: Any, line: int) -> Any:
        """Some rows may lack a field of a template, as long as one has it."""
        try:
            value = columns.value(field, row, f"{file}, line {line}")
        except NoSuchColumn as error:
            if field not in columns.optional:
                raise
            unseen.setdefault(field, error)
            return None
        seen.add(field)
        return value

    def spare_values(row: Any) -> list[Any]:
        return [row.get(field) for field in columns.spare_fields if isinstance(row, dict)]

    for line, row, _ in chain(first, values):
        if isinstance(row, dict) and all(map(row.__contains__, fields)):
            seen.update(columns.optional)
            yield line, [row[field] for field in fields] + spare_values(row)
        elif isinstance(row, str | None) and fields == ["text"]:
            yield line, [row]
        elif isinstance(row, dict | list):
            yield line, [value_of(field, row, line) for field in fields] + spare_values(row)
        else:
            raise NoSuchColumn(f"{file}, line {line} is not a JSON object, so it has no column {fields[0]!r}.")
    for field in unseen.keys() - seen:
        raise unseen[field]
