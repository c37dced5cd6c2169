"""From a path, a folder or a glob to the files in it."""

import glob
import os
import re
from collections.abc import Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any, NoReturn

from ..errors import UserError, did_you_mean

Location = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

CLUTTER = re.compile(r"\..*|__pycache__|__MACOSX|thumbs\.db|desktop\.ini", re.IGNORECASE)
# A folder that has all the files of one of these sets is a run or a datastore.
_OUR_FOLDERS = (
    {"config.json", "status.json", "metrics.jsonl"},
    {"run.yaml", "configs.yaml"},
    {"plan.json", "tokens.bin"},
)


def as_list(location: Any) -> Sequence[Any]:
    """The entries of a key that holds one path or a list of them."""
    return location if isinstance(location, list | tuple) else [location]


def find_files(location: Location) -> dict[Path, bool]:
    """The files of a path, a folder, a glob or a list of those, in an order that is the same on every system.

    Each comes with whether the user named it. One that a folder or a glob merely holds may be passed over.
    """
    found: dict[Path, tuple[Path, bool]] = {}  # by the real path: a file that has two names is read once
    for one in [location] if isinstance(location, str | os.PathLike) else location:
        for path in _files_of(one):
            found.setdefault(path.resolve(), (path, path == Path(one).expanduser()))
    return dict(found.values())


def _files_of(location: str | os.PathLike[str]) -> list[Path]:
    if not os.fspath(location):
        raise UserError("The file name is empty.")
    path = Path(location).expanduser()
    if os.path.isfile(path):
        return [path]
    if os.path.exists(path) and not path.is_dir():
        raise UserError(f"{path} is not a regular file. A text is read more than once, so save it to a file first.")
    matches = [path] if os.path.exists(path) else _matches(path)
    files = {file for match in matches for file in (_files_under(match) if match.is_dir() else [match])}
    if broken := next((file for file in files if not os.path.exists(file)), None):
        raise UserError(f"Cannot read {broken}: it is a link to nothing, or its folder cannot be entered.")
    if files := {file for file in files if file.is_file()}:
        return sorted(files, key=Path.as_posix)
    if os.path.isdir(path):
        raise UserError(f"The folder {path} is empty: it has no files to read.")
    siblings = glob.glob(os.path.join(glob.escape(str(path.parent)), "*"))
    hint = did_you_mean(str(path), [str(Path(name)) for name in siblings])
    raise UserError(f"No file, folder or glob matches {str(path)[:200]!r}.{hint}")


def _matches(pattern: Path) -> list[Path]:
    """What a glob matches. `**` is walked here: `glob` goes round in linked folders, and hides unreadable ones."""
    if "**" not in pattern.parts:
        is_ours = cache(lambda folder: _is_ours(glob.glob("*", root_dir=folder)))
        n_given = next((i for i, part in enumerate(pattern.parts) if glob.has_magic(part)), 0)
        return [
            match
            for match in map(Path, glob.glob(str(pattern)))
            if not any(is_ours(folder) for folder in [match, *match.parents] if len(folder.parts) > n_given)
        ]
    at = pattern.parts.index("**")
    tops = [top for top in map(Path, glob.glob(str(Path(*pattern.parts[:at])))) if top.is_dir()]
    if not (rest := pattern.parts[at + 1 :]):
        return tops
    return [match for top in tops for folder, _ in _walk(top) for match in _matches(Path(glob.escape(folder), *rest))]


def _is_ours(names: Sequence[str]) -> bool:
    return any(marks <= set(names) for marks in _OUR_FOLDERS)


def _walk(top: Path) -> Iterator[tuple[str, list[str]]]:
    """Each folder once, with the names of its files, through links, and without our own runs and datastores."""

    def refuse(error: OSError) -> NoReturn:
        raise UserError(f"Cannot read the folder {error.filename}: {error.strerror}.")

    seen = set()
    for folder, folders, names in os.walk(top, onerror=refuse, followlinks=True):
        real = os.path.realpath(folder)
        if real in seen or _is_ours(names):
            folders.clear()
            continue
        seen.add(real)
        folders[:] = sorted(name for name in folders if not CLUTTER.fullmatch(name))
        yield folder, [name for name in names if not CLUTTER.fullmatch(name)]


def _files_under(top: Path) -> Iterator[Path]:
    return (Path(folder, name) for folder, names in _walk(top) for name in names)
