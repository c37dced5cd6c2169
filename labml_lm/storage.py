"""Files that are whole or absent, that say which format they are in, and that one process writes at a time."""

import json
import math
import os
import re
import shutil
import stat
import time
import uuid
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from filelock import FileLock, Timeout
from platformdirs import user_cache_path

from .caller import exiting_on_signals
from .errors import UserError

if TYPE_CHECKING:
    from torch import Tensor

FORMAT = 2
Upgrades = Mapping[int, Callable[[dict[str, Any]], dict[str, Any]]]  # each turns a file of its format into the next
NO_UPGRADES: Upgrades = {}
_READER_SECONDS = 2.0  # how long to wait for another program to close a file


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
def reading(path: Path, remedy: str = "") -> Iterator[None]:
    """Explain a failure to read one of our own files."""
    try:
        yield
    except PermissionError:
        raise UserError(f"Cannot read {path}: permission denied. Its owner can allow that with chmod.") from None
    except OSError as error:
        raise damaged(path, error.strerror or error, remedy) from None


def user_cache() -> Path:
    """For what all of a user's projects share, and what can be made again."""
    return user_cache_path("labml_lm", appauthor=False)


def whole_lines(path: Path, start: int = 0) -> bytes:
    """A growing file from a place on. What follows its last line end is still being written, or never was finished."""
    if not path.exists():
        return b""
    with reading(path), path.open("rb") as file:
        file.seek(start)
        content = file.read()
    return content[: content.rfind(b"\n") + 1]


def _successor(path: Path) -> Path:
    return path.with_name(path.name + ".new")


def newest(path: Path) -> Path:
    """A file or, if a reader kept it from being replaced, what should have replaced it."""
    return newest(_successor(path)) if os.path.exists(_successor(path)) else path


def _replace(source: Path, target: Path) -> None:
    """Windows can neither replace nor move a file that another program has open."""
    deadline = time.monotonic() + _READER_SECONDS
    while True:
        try:
            source.replace(target)
            return
        except PermissionError:
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.05)


def _replace_or_stand_beside(partial: Path, path: Path) -> None:
    """At each moment, `newest` gives the latest content that was complete."""
    target = newest(path)
    try:
        _replace(partial, target)
    except PermissionError:
        if not target.exists():
            raise
        partial.replace(target := _successor(target))
    with suppress(PermissionError):
        while target != path:
            target = target.replace(target.with_suffix(""))


def _finish(file: Path, mode: int) -> None:
    with suppress(OSError):  # some file systems have no modes
        file.chmod(mode)  # safetensors makes its files private, whatever the umask
    with file.open("rb+") as opened:
        os.fsync(opened.fileno())


@contextmanager
def atomic(path: Path, may_stand_beside: bool = False) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` once it is complete and on the disk.

    `may_stand_beside` is for a file that is read through `newest`.
    """
    if os.path.isdir(path):
        raise UserError(f"Cannot write {path}: it is a folder. Name a file.")
    path = path.resolve() if os.path.islink(path) else path
    partial = path.with_name(f".{path.name}.partial")
    with writing(path), exiting_on_signals():
        path.parent.mkdir(parents=True, exist_ok=True)
        try:
            partial.unlink(missing_ok=True)
            partial.touch()
            mode = stat.S_IMODE(partial.stat().st_mode)
            yield partial
            _finish(partial, mode)
            _replace_or_stand_beside(partial, path) if may_stand_beside else _replace(partial, path)
        finally:
            partial.unlink(missing_ok=True)


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield a temporary folder whose files become those of `path`, a new or empty folder, once all are complete."""
    real = path.resolve()
    is_kept = real.is_dir()  # it may be someone's working directory, or a mount point
    partial = (real if is_kept else real.parent) / f".{real.name}.{uuid.uuid4().hex[:8]}.partial"
    moved: list[Path] = []
    with writing(path), exiting_on_signals():
        try:
            partial.mkdir(parents=True)
            yield partial
            for file in filter(Path.is_file, partial.rglob("*")):
                _finish(file, stat.S_IMODE(partial.stat().st_mode) & 0o666)
            for entry in list(partial.iterdir()) if is_kept else ():
                moved.append(entry.rename(real / entry.name))
            if not is_kept:
                partial.rename(real)
            moved.clear()
        finally:
            for entry in moved:
                entry.rename(partial / entry.name)
            shutil.rmtree(partial, ignore_errors=True)


def is_free_folder(path: Path) -> bool:
    """Whether a folder is new, or holds nothing but what a killed writer of ours left."""
    return not os.path.lexists(path) or (
        path.is_dir()
        and all(name == ".lock" or (name[0] == "." and name.endswith(".partial")) for name in os.listdir(path))
    )


def check_writable(path: Path) -> None:
    """Refuse now a file that could not be written after long work."""
    folder = next(parent for parent in path.resolve().parents if parent.exists())
    if path.is_dir() or not folder.is_dir() or not os.access(folder, os.W_OK):
        raise UserError(
            f"Cannot write {path}: " + ("it is a folder." if path.is_dir() else f"{folder} is no writable folder.")
        )


def refuse_to_overwrite(path: Path, mark: bytes, what: str) -> None:
    """A path that the user names may hold an earlier output of the same kind, which has a mark, and nothing else.

    The mark is a regular expression, for the start or the end of the file.
    """
    if not os.path.exists(path) or path.is_dir():
        return
    if path.is_file():
        with writing(path), path.open("rb") as file:
            head = file.read(4096)
            file.seek(max(path.stat().st_size - 4096, 0))
            if not head or re.search(mark, head) or re.search(mark, file.read()):
                return
    raise UserError(f"{path} exists, and is not {what} that labml_lm wrote. Name another file, or remove it first.")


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
    with atomic(path, may_stand_beside=True) as partial:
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
    with reading(path, remedy):
        return _versioned(path, newest(path).read_bytes(), remedy, upgrades)


def _checksum(tensors: Mapping[str, Tensor]) -> int:
    import torch

    checksum = 0
    for name in sorted(tensors):
        checksum = zlib.crc32(tensors[name].reshape(-1).view(torch.uint8).numpy().data, checksum)
    return checksum


def _apart(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """safetensors refuses tensors that share their memory, as tied weights do. Copying all would double the memory."""
    apart, seen = {}, set()
    for name, tensor in tensors.items():
        tensor = tensor.detach().cpu().contiguous()
        apart[name] = tensor.clone() if tensor.untyped_storage().data_ptr() in seen else tensor
        seen.add(tensor.untyped_storage().data_ptr())
    return apart


def save_tensors(path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str]) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        save_file(_apart(tensors), path, metadata)
    except SafetensorError as error:
        raise OSError(str(error)) from error


def write_tensors(path: Path, tensors: Mapping[str, Tensor], header: Mapping[str, Any]) -> None:
    """Write one safetensors file with JSON in its header, so that a single rename commits both."""
    tensors = _apart(tensors)
    metadata = {"labml_lm": json.dumps({"format": FORMAT, "checksum": _checksum(tensors), **header})}
    with atomic(path, may_stand_beside=True) as partial:
        save_tensors(partial, tensors, metadata)


def read_tensors(path: Path, remedy: str = "") -> tuple[dict[str, Tensor], dict[str, Any]]:
    from safetensors import SafetensorError, safe_open

    try:
        # safetensors calls a file that it may not read a missing one, so Python opens it first.
        with reading(path, remedy), newest(path).open("rb"), safe_open(newest(path), "pt") as file:
            header = _versioned(path, (file.metadata() or {}).get("labml_lm", ""), remedy)
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118 (not iterable)
    except SafetensorError as error:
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
