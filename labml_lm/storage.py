"""Files that are whole or absent, that say which format they are in, and that one process writes at a time."""

import json
import math
import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout

from .errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 2
Upgrades = Mapping[int, Callable[[dict[str, Any]], dict[str, Any]]]  # each turns a file of its format into the next
NO_UPGRADES: Upgrades = {}


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failure to write to `path`."""
    try:
        yield
    except OSError as error:
        raise UserError(
            f"Cannot write {path}: {error.strerror or error}. Check that the disk has room and the folder is writable. "
            "What was saved before is intact."
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is complete and on the disk."""
    if os.path.isdir(path):
        raise UserError(f"Cannot write {path}: it is a folder. Name a file.")
    partial = path.with_name(f".{path.name}.partial")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            yield partial
            with partial.open("rb+") as file:
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)


def to_json(value: Any, indent: int | None = None, ascii_only: bool = False) -> str:
    """Strict JSON, which has no NaN and no infinity: those become null."""

    def finite(item: Any) -> Any:
        if isinstance(item, Mapping):
            return {key: finite(inner) for key, inner in item.items()}
        if isinstance(item, list | tuple):
            return [finite(inner) for inner in item]
        return None if isinstance(item, float) and not math.isfinite(item) else item

    return json.dumps(finite(value), indent=indent, ensure_ascii=ascii_only, default=str)


def write_json(path: Path, content: Mapping[str, Any], indent: int | None = 2) -> None:
    with atomic(path) as partial:
        # A file name that is not UTF-8 holds lone surrogates, and their backslash form is valid JSON.
        text = to_json({"format": FORMAT, **content}, indent) + "\n"
        partial.write_text(text, encoding="utf-8", errors="backslashreplace")


def damaged(path: Path, why: object, remedy: str = "") -> UserError:
    return UserError(f"{path} is damaged or incomplete ({why}). {remedy}".strip())


def _versioned(path: Path, text: str | bytes, remedy: str, upgrades: Upgrades = NO_UPGRADES) -> dict[str, Any]:
    try:
        content = json.loads(text)
        is_newer = content["format"] > FORMAT
    except (ValueError, KeyError, TypeError) as error:
        raise damaged(path, error, remedy) from None
    if is_newer:
        raise UserError(
            f"{path} has format {content['format']}, which is newer than this program's ({FORMAT}). Upgrade labml_lm."
        )
    for version in range(content.pop("format"), FORMAT):
        content = upgrades[version](content) if version in upgrades else content
    return content


def read_json(path: Path, remedy: str = "", upgrades: Upgrades = NO_UPGRADES) -> dict[str, Any]:
    try:
        return _versioned(path, path.read_bytes(), remedy, upgrades)
    except OSError as error:
        raise damaged(path, error.strerror, remedy) from None


def _checksum(tensors: Mapping[str, "Tensor"]) -> int:
    import torch

    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def write_tensors(path: Path, tensors: Mapping[str, "Tensor"], header: Mapping[str, Any]) -> None:
    """Write one safetensors file with JSON in its header, so that a single rename commits both."""
    import torch
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    # Copies, because safetensors refuses tied weights.
    copies = {
        name: t.detach().to("cpu", copy=True, memory_format=torch.contiguous_format) for name, t in tensors.items()
    }
    metadata = {"labml_lm": json.dumps({"format": FORMAT, "checksum": _checksum(copies), **header})}
    with atomic(path) as partial:
        try:
            save_file(copies, partial, metadata)
        except SafetensorError as error:
            raise OSError(str(error)) from error


def read_tensors(path: Path, remedy: str = "") -> tuple[dict[str, "Tensor"], dict[str, Any]]:
    from safetensors import SafetensorError, safe_open

    try:
        with safe_open(path, "pt") as file:
            header = _versioned(path, (file.metadata() or {}).get("labml_lm", ""), remedy)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not iterable)
    except (SafetensorError, OSError) as error:
        raise damaged(path, error, remedy) from None
    if header.pop("checksum", None) != _checksum(tensors):
        raise damaged(path, "its checksum does not match", remedy)
    return tensors, header


@contextmanager
def locked(folder: Path, busy: str | None = None, name: str = ".lock") -> Iterator[None]:
    """Hold a folder against other writers: wait for them or, with a `busy` message, refuse.

    The system releases the lock when its process dies, so a killed process leaves none behind.
    """
    lock = FileLock(folder / name)
    with writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        try:
            lock.acquire(timeout=1 if busy else -1)
        except Timeout:
            raise UserError(busy) from None
    try:
        yield
    finally:
        lock.release()


def is_locked(folder: Path) -> bool:
    try:
        with FileLock(folder / ".lock", timeout=0):
            return False
    except Timeout:
        return True
    except OSError:  # a read-only folder, in which nothing can be running
        return False
