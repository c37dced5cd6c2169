"""What a key means and allows, and turning what a user wrote into a value of the key's type."""

import math
import numbers
import os
import types
import typing
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import yaml

from ..errors import one_of

MAX_NESTING = 8
_PLAIN = {int: "a whole number", float: "a number", bool: "true or false", str: "text"}
_BOOLEANS = {"true": True, "yes": True, "on": True, "1": True, "false": False, "no": False, "off": False, "0": False}


@dataclass(frozen=True)
class Key:
    default: Any
    about: str
    minimum: float | None = None
    maximum: float | None = None
    above: float | None = None
    below: float | None = None
    choices: Iterable[str] = ()
    check: Callable[[Any], str | None] | None = None  # gives the problem with a value, if it has one
    reader: str | None = None  # the option that takes values which name no option, such as a file or hf:NAME
    is_fixed: bool = False  # whether the value must stay as it is when a run is resumed or loaded

    def problem(self, name: str, value: Any) -> str | None:
        if isinstance(value, int | float) and not isinstance(value, bool):
            limits = [
                (self.minimum is not None and value < self.minimum, "at least", self.minimum),
                (self.maximum is not None and value > self.maximum, "at most", self.maximum),
                (self.above is not None and value <= self.above, "above", self.above),
                (self.below is not None and value >= self.below, "below", self.below),
            ]
            for is_broken, words, limit in limits:
                if is_broken:
                    return f"{name} must be {words} {limit:,}, not {value}."
        for each in (value if isinstance(value, list) else [value]) if self.choices else []:
            if problems := one_of(self.choices, **{name: each}):
                return problems[0]
        return self.check(value) if self.check and value is not None else None


def key(default: Any, about: str, **rules: Any) -> Any:
    """Declares a key in a config class: its default, its meaning and the rules of `Key`."""
    return Key(default, about, **rules)


def flatten(values: Mapping[Any, Any], is_nested: Callable[[str], bool], prefix: str = "") -> dict[str, Any]:
    """`{"optimizer": {"eps": 1}}` as `{"optimizer.eps": 1}`."""
    flat: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping) and (prefix or is_nested(str(name))) and prefix.count(".") < MAX_NESTING:
            flat |= flatten(value, is_nested, f"{prefix}{name}.")
        else:
            flat[f"{prefix}{name}"] = value
    return flat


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
        except (ValueError, TypeError, KeyError, OverflowError, yaml.YAMLError, RecursionError):
            continue
    raise ValueError(value)


def _convert_to(value: Any, kind: Any, inner: tuple[Any, ...]) -> Any:
    if kind is bool:
        return value if isinstance(value, bool) else _BOOLEANS[value.strip().lower() if isinstance(value, str) else ""]
    if isinstance(value, bool) and kind in _PLAIN:
        raise TypeError
    if kind is str:
        return os.fspath(value) if not isinstance(value, numbers.Real) else str(value)
    if kind in (int, float):
        if not isinstance(value, str | numbers.Real) or not math.isfinite(number := float(value)):
            raise TypeError
        if kind is int and not number.is_integer():
            raise ValueError
        return number if kind is float else int(value if str(value).strip().isdecimal() else number)  # type: ignore[arg-type]
    if kind in (list, tuple):
        if isinstance(value, str):
            value = yaml.load(f"[{value.strip().strip('[]()')}]", yaml.BaseLoader if inner else yaml.SafeLoader)
        if not isinstance(value, list | tuple):
            raise TypeError
        kinds = inner if kind is tuple and inner and ... not in inner else [inner[0] if inner else object] * len(value)
        return kind(convert(item, own) if is_plain(own) else item for item, own in zip(value, kinds, strict=True))
    raise TypeError
