"""A hash of values and of the user's code in them, which is the same in the next process if they are.

A pickle's bytes would not do: they hold file names, line numbers and the order of sets.
"""

import dis
import hashlib
import importlib.util
import os
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from pathlib import PurePath
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

OUR_PACKAGES = ("labml_lm", "labml", "labml_helpers", "builtins")
_INSTALLED = [path for path in (*site.getsitepackages(), site.getusersitepackages()) if path.endswith("-packages")]
_LIBRARIES = (sysconfig.get_path("stdlib"), *_INSTALLED)
_UNSTABLE = (
    "__module__", "__doc__", "__dict__", "__weakref__", "__firstlineno__", "__slotnames__", "_abc_impl",
    "__annotate_func__", "__annotations_cache__",  # which hold the class's line number, and whether it has been read
)  # fmt: skip


def fingerprint(value: Any) -> str:
    digest = hashlib.sha256()
    for piece in _pieces(value, {}):
        digest.update(piece.encode(errors="backslashreplace") + b"\0")
    return digest.hexdigest()[:32]


def is_users(thing: Any) -> bool:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    if name == "__main__" or (module := sys.modules.get(name or "")) is None:
        return True
    if (name or "").partition(".")[0] in OUR_PACKAGES:  # in every config, wherever they were installed
        return False
    return not (getattr(module, "__dict__", {}).get("__file__") or _LIBRARIES[0]).startswith(_LIBRARIES)


def _codes(code: CodeType) -> list[CodeType]:
    return [code, *(each for inner in code.co_consts if isinstance(inner, CodeType) for each in _codes(inner))]


def _imported_by(function: FunctionType) -> list[ModuleType]:
    """The user's modules that a function imports in its body."""
    operations = (each for code in _codes(function.__code__) for each in dis.get_instructions(code))
    names, found = {each.argval for each in operations if each.opname == "IMPORT_NAME"}, []
    package = function.__globals__.get("__package__")
    for name in sorted(names | {f"{package}.{name}".rstrip(".") for name in names if package}):
        with suppress(Exception):  # if it fails, so will the run, which says why
            spec = importlib.util.find_spec(name.partition(".")[0])
            places = [spec.origin or "", *(spec.submodule_search_locations or [])] if spec else []
            if any(os.path.exists(place) and not place.startswith(_LIBRARIES) for place in places):
                found.append(importlib.import_module(name))
    return found


def _names(code: CodeType) -> set[str]:
    return {name for each in _codes(code) for name in each.co_names}


def _pieces(value: Any, seen: dict[int, Any]) -> Iterator[str]:
    if isinstance(
        value, str | bytes | int | float | complex | np.generic | PurePath | range | torch.dtype | torch.device | None
    ):
        yield repr(value)
    elif isinstance(value, list | tuple) and not (isinstance(value, list) and id(value) in seen):
        seen[id(value)] = value
        yield f"{len(value)} items"
        for item in value:
            yield from _pieces(item, seen)
    elif id(value) in seen:
        yield "again"
    else:
        seen[id(value)] = value  # kept, so that no later object gets its id
        yield from _pieces(_content(value), seen)


def _content(value: Any) -> Any:
    """What an object consists of. A library's function or class is only its name."""
    if isinstance(value, Mapping):
        return list(value.items())
    if isinstance(value, set | frozenset):
        return sorted(map(fingerprint, value))
    if isinstance(value, torch.Tensor) and value.is_meta:
        return value.shape
    if isinstance(value, torch.Tensor | np.ndarray):
        array = value.detach().cpu().double().numpy() if isinstance(value, torch.Tensor) else value
        return value.shape, hashlib.sha256(array.tobytes()).hexdigest()
    if isinstance(value, CodeType):
        return value.co_code, value.co_consts, value.co_names
    if isinstance(value, partial):
        return value.func, value.args, value.keywords
    if isinstance(value, MethodType):
        return value.__func__, value.__self__
    if isinstance(value, staticmethod | classmethod | property):
        return getattr(value, "__func__", None) or getattr(value, "fget", None)
    if isinstance(value, FunctionType | type | ModuleType) and not is_users(value):
        return getattr(value, "__module__", None), getattr(value, "__qualname__", value.__name__)
    if isinstance(value, FunctionType):
        used = {name: value.__globals__[name] for name in sorted(_names(value.__code__) & value.__globals__.keys())}
        closure = [cell.cell_contents for cell in value.__closure__ or ()]
        return value.__code__, value.__defaults__, value.__kwdefaults__, closure, used, _imported_by(value), vars(value)
    if isinstance(value, type | ModuleType):
        is_module = isinstance(value, ModuleType)
        members = {
            name: each
            for name, each in vars(value).items()
            if not (name in _UNSTABLE or (is_module and name.startswith("__")))
        }
        return getattr(value, "__bases__", ()), sorted(members.items())
    try:  # as for a pickle, which knows the content of most kinds of object
        parts = value.__reduce_ex__(4)
    except Exception:
        return type(value)
    return parts if isinstance(parts, str) else [list(part) if isinstance(part, Iterator) else part for part in parts]
