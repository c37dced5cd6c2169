"""Mistakes that a user can put right, and the words that help them to."""

import difflib
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .escaping import printable


class UserError(ValueError):
    """A mistake in a setting or a file. The commands print it without a traceback and exit with status 2."""

    def _render_traceback_(self) -> list[str]:
        """What a notebook shows in place of the traceback."""
        return [f"{type(self).__name__}: {printable(str(self))}"]


class DivergedError(UserError):
    """Training has led to numbers that are not finite."""


def did_you_mean(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests the closest known word, or nothing."""
    by_lower_case = {name.lower(): name for name in known}
    close = difflib.get_close_matches(word.lower(), by_lower_case, n=1)
    close = close or [name for name in by_lower_case if name.endswith("." + word.lower())]
    return f" Did you mean {by_lower_case[close[0]]!r}?" if close else ""


def first_line(error: BaseException) -> str:
    """The gist of a library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0]


def cause_of(error: BaseException) -> str:
    return str(error) if isinstance(error, UserError) else f"{type(error).__name__}: {first_line(error)}"


def refuse(problems: Iterable[str | None]) -> None:
    """Raise one error for all the problems, if there are any."""
    found = list(dict.fromkeys(filter(None, problems)))
    if len(found) == 1:
        raise UserError(found[0])
    if found:
        raise UserError(f"{len(found)} settings are wrong:" + "".join(f"\n  - {problem}" for problem in found))


@contextmanager
def located(where: str | None) -> Iterator[None]:
    """Say where, among many inputs, a mistake is."""
    try:
        yield
    except UserError as error:
        raise (UserError(f"{where}: {error}") if where else error) from None


def at_least(minimum: float, **values: float | None) -> list[str]:
    """A problem for each value below the minimum. None stands for a value that was not given."""
    return [
        f"{name} must be at least {minimum}, not {value}."
        for name, value in values.items()
        if value is not None and not value >= minimum
    ]


def one_of(options: Iterable[str], **values: str | None) -> list[str]:
    """A problem for each value that is none of the options."""
    options = list(options)
    return [
        f"{name} has no option {value!r}.{did_you_mean(str(value), options)} Its options: {', '.join(options)}."
        for name, value in values.items()
        if value is not None and value not in options
    ]


def working_directory() -> Path:
    try:
        return Path.cwd()
    except FileNotFoundError:
        raise UserError("The working directory has been deleted. Change to one that exists.") from None


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency."""
    try:
        return importlib.import_module(module)
    except ModuleNotFoundError as error:
        raise UserError(
            f'This needs the {extra!r} extra ({error.name} is missing). In your clone, run: pip install ".[{extra}]"'
        ) from None
