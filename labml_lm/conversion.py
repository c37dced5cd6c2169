"""Turning what a user wrote into a value of a setting's type.

pydantic would do some of this, but importing it takes as long as all of `labml-lm --help`.
"""

import inspect
import math
import numbers
import os
import reprlib
import types
import typing
from annotationlib import Format
from typing import Any

_PLAIN = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


def brief(value: Any) -> str:
    """A value as a message quotes it."""
    return repr(value[:60]) if isinstance(value, str) else reprlib.repr(value)


def takes(function: Any, count: int) -> bool:
    """Whether something can be called with so many arguments."""
    try:
        inspect.signature(function, annotation_format=Format.STRING).bind(*range(count))
    except (TypeError, ValueError) as error:
        return isinstance(error, ValueError)  # some built-in functions have no signature
    return True


def _members(annotation: Any) -> tuple[Any, ...]:
    if isinstance(annotation, str):  # from `from __future__ import annotations`
        names = {kind.__name__: kind for kind in _PLAIN} | {"None": types.NoneType}
        return tuple(names.get(part.strip(), object) for part in annotation.split("|"))
    return (
        typing.get_args(annotation)
        if typing.get_origin(annotation) in (types.UnionType, typing.Union)
        else (annotation,)
    )


def is_plain(annotation: Any) -> bool:
    """Whether values of this type can be written in a file or on a command line."""
    kinds = [typing.get_origin(member) or member for member in _members(annotation) if member is not types.NoneType]
    return bool(kinds) and all(kind in (*_PLAIN, list, tuple) for kind in kinds)


def describe(annotation: Any) -> str:
    members = _members(annotation)
    words = [
        _PLAIN.get(member) or ("none" if member is types.NoneType else f"a {getattr(member, '__name__', member)}")
        for member in members
    ]
    return " or ".join(words).replace("a tuple", "a pair of numbers")


def convert(value: Any, annotation: Any) -> Any:
    """The value as the type has it. Text is parsed, since commands and YAML give nothing else. Raises ValueError."""
    members = _members(annotation)
    is_null = value is None or (
        isinstance(value, str) and str not in members and value.strip().lower() in ("none", "null")
    )
    if is_null and types.NoneType in members:
        return None
    for member in sorted(
        members, key=lambda member: (member is str) != (isinstance(value, str) and list[str] in members)
    ):
        try:
            return _convert_to(value, typing.get_origin(member) or member, typing.get_args(member))
        except ValueError, TypeError, KeyError, OverflowError:
            continue
    raise ValueError(value)


def _convert_to(value: Any, kind: Any, inner: tuple[Any, ...]) -> Any:
    if kind is bool:
        return _BOOLEANS[str(value).strip().lower()]
    if isinstance(value, bool) and kind in _PLAIN:
        raise TypeError
    if kind is str:
        return os.fspath(value) if not isinstance(value, numbers.Real) else str(value)
    if kind in (int, float):
        if not math.isfinite(number := float(value)):
            raise TypeError
        if kind is int and not number.is_integer():
            raise ValueError
        return (
            number
            if kind is float
            else int(value if hasattr(value, "__index__") or str(value).strip(" -").isdecimal() else number)
        )
    if kind in (list, tuple):
        if isinstance(value, str):
            value = _parsed_list(value, keeps_text=bool(inner))
        if not isinstance(value, list | tuple):
            raise TypeError
        kinds = inner if kind is tuple and inner and ... not in inner else [inner[0] if inner else object] * len(value)
        return kind(
            convert(item, item_kind) if is_plain(item_kind) else item
            for item, item_kind in zip(value, kinds, strict=True)
        )
    raise TypeError


def _parsed_list(text: str, keeps_text: bool) -> list[Any]:
    """`a, b`, with or without brackets."""
    import yaml

    try:
        return yaml.load(f"[{text.strip().strip('[]()')}]", yaml.BaseLoader if keeps_text else yaml.SafeLoader)
    except yaml.YAMLError, RecursionError:
        raise ValueError(text) from None
