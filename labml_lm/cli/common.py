"""What the commands share: flags, KEY=VALUE arguments, the user's module, standard input and output."""

import dataclasses
import functools
import importlib
import inspect
import os
import re
import sys
import typing
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, redirect_stdout
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec, module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any

import typer

from .. import console, processes
from ..errors import UserError
from ..escaping import printable
from ..runs import PATH_KEYS, Run
from ..settings import rules_of
from ..storage import to_json
from ..text.reading import unescape

Json = Annotated[bool, typer.Option("--json", help="Print the result as one JSON object.")]
Name = Annotated[str | None, typer.Option("--name", help="The run goes to logs/NAME/ID.", show_default=False)]
UserModule = Annotated[
    str | None, typer.Option(metavar="FILE.py[:CLASS]", help="Where your own config class or options are.")
]
_KEY_VALUE = re.compile(r"([A-Za-z_][\w.-]*)=(.*)", re.DOTALL)
_TYPED = ("prompt", "prompt_separator", "document_separator", "source_prefix")


def typed(text: str) -> str:
    r"""An argument that was typed as UTF-8, whatever the locale made of it, and with `\n` for a line end."""
    return unescape(text.encode(errors="surrogateescape").decode(errors="surrogateescape"))


def is_setting(argument: str) -> bool:
    return bool(_KEY_VALUE.fullmatch(argument)) and not os.path.isfile(argument)


def overrides_from(arguments: Iterable[str]) -> dict[str, Any]:
    """A key of files may come several times, as from a shell's `text={a,b}.txt`. Of any other, the last value wins."""
    overrides: dict[str, Any] = {}
    for argument in arguments:
        if not (match := _KEY_VALUE.fullmatch(argument)):
            raise UserError(f"{argument!r} is not of the form KEY=VALUE. `labml-lm options` lists the keys.")
        key, value = match[1], typed(match[2]) if match[1] in _TYPED else match[2]
        if key in PATH_KEYS and overrides.get(key, value) != value:
            value = [*(overrides[key] if isinstance(overrides[key], list) else [overrides[key]]), value]
        overrides[key] = value
    return overrides


def _imported(location: str) -> ModuleType:
    """A user's file or module. A file with a library's name, such as tokenizers.py, is loaded under another."""
    is_file, path = location.endswith(".py") or Path(location).is_file(), Path(location).resolve()
    if is_file and not path.is_file():
        raise UserError(f"--user-module: there is no file {location}.")
    try:
        if not is_file:
            sys.path.append(os.getcwd())
            return importlib.import_module(location)
        sys.path.append(str(path.parent))  # for the files beside it
        name = path.stem
        if not name.isidentifier() or _file_of(name) != path:
            name = f"user_{zlib.crc32(bytes(path))}"
        if name not in sys.modules:
            spec = spec_from_file_location(name, path, loader=SourceFileLoader(name, str(path)))
            assert spec and spec.loader
            sys.modules[name] = module = module_from_spec(spec)
            vars(module)["_is_user_module"] = True  # another process may not find it by its name
            try:
                spec.loader.exec_module(module)
            except BaseException:
                del sys.modules[name]
                raise
        return sys.modules[name]
    except ModuleNotFoundError as error:
        raise UserError(f"--user-module: cannot import {location} ({error}).") from None


def _file_of(module: str) -> Path | None:
    """The file that importing a name gives."""
    file = (
        getattr(sys.modules[module], "__file__", None)
        if module in sys.modules
        else getattr(find_spec(module), "origin", None)
    )
    return Path(file).resolve() if file else None


def user_class(location: str | None, wanted: str | None = None) -> type | None:
    """Import a user's file or module, and find its config class. A file with options but no class gives None."""
    if location is None:
        return None
    from ..configs import LMConfigs

    location, named = match.groups() if (match := re.fullmatch(r"(..+):(\w+)", location)) else (location, None)
    module = _imported(location)
    classes = {
        name: cls
        for name, cls in vars(module).items()
        if isinstance(cls, type) and issubclass(cls, LMConfigs) and not cls.__module__.startswith("labml_lm.")
    }
    leaves = [
        cls
        for cls in classes.values()
        if not any(other is not cls and issubclass(other, cls) for other in classes.values())
    ]
    if (named or wanted) in classes:
        return classes[named or wanted or ""]
    if named or len(leaves) > 1:
        raise UserError(
            f"Name the class, as in --user-module {location}:CLASS. It has: {', '.join(classes) or 'none'}."
        )
    return leaves[0] if leaves else None


def results_only() -> AbstractContextManager[Any]:
    """Send what a user's code prints to stderr, so that stdout holds the result alone."""
    return redirect_stdout(sys.stderr)


def show(text: object) -> None:
    if processes.is_main():
        console.write(printable(str(text)) + "\n", sys.stdout)


def show_json(content: Any) -> None:
    show(to_json(content, ascii_only=True))


@contextmanager
def reported_run(as_json: bool) -> Iterator[Callable[[Run], None]]:
    """Yields a function that takes the run, which is printed at the end, after Ctrl-C too."""
    runs: list[Run] = []
    try:
        with results_only():
            yield runs.append
    except KeyboardInterrupt as interruption:
        if not hasattr(interruption, "run"):
            raise
        runs.append(interruption.run)
    [run] = runs
    if as_json:
        show_json(run.to_json())
    elif not sys.stdout.isatty():  # a terminal has just shown it
        show(run.path)
    if run.status == "interrupted":
        raise typer.Exit(130)


def input_lines(file: Path | None, encoding: str) -> Iterator[str]:
    """The lines of a file or of standard input. At a terminal, each is asked for."""
    from ..text.files import decode, read_lines, split_lines

    if file is not None and str(file) != "-":
        yield from read_lines(file, encoding)
    elif not sys.stdin.isatty():
        chunks = iter(functools.partial(sys.stdin.buffer.read1, 1 << 16), b"")  # type: ignore[union-attr]
        yield from split_lines(decode(chunks, "The input", encoding), "The input")
    else:
        console.say("Type a line and press Enter. Ctrl-D ends (Ctrl-Z and Enter on Windows).")
        console.write("> ", sys.stderr)
        for line in sys.stdin:
            yield line.rstrip("\n")
            console.write("> ", sys.stderr)


def _token(text: str) -> int | str | range:
    if not (match := re.fullmatch(r"#(\d+)(?:-(\d+))?", text)):
        return typed(text)
    return range(int(match[1]), int(match[2]) + 1) if match[2] else int(match[1])


_ALIASES = {
    "traced": ["--traced/--no-traced"],
    "num_samples": ["--num-samples", "--nbest"],
    "beams": ["--beams", "--beam"],
    "banned_tokens": ["--ban"],
    "end_tokens": ["--end-token"],
    "knn_lambda": ["--knn-lambda", "--lambda"],
    "rescore": ["--rescore/--no-rescore"],
    "shuffle_documents": ["--shuffle-documents/--no-shuffle-documents"],
    "k": ["--k", "-k"],
}


def with_flags(*classes: type) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Give a command a flag for each described field of some settings. Those that are used arrive in `settings`."""
    fields = {each.name: each for cls in classes for each in dataclasses.fields(cls) if rules_of(each).about}

    def parameter(each: dataclasses.Field[Any]) -> inspect.Parameter:
        kind: Any = next(
            member for member in (bool, int, float, each.type) if member in (each.type, *typing.get_args(each.type))
        )
        kind = list[str] if "Sequence" in str(each.type) else kind if kind in (bool, int, float) else str
        names = _ALIASES.get(each.name) or [f"--{each.name.replace('_', '-')}"]
        about = rules_of(each).about + (
            " Can be repeated." if kind == list[str] else f" [default: {each.default}]" if each.default else ""
        )
        option = typer.Option(*names, help=about, show_default=False)
        return inspect.Parameter(
            each.name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[kind | None, option]
        )

    def decorate(command: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(command)
        def flagged(**arguments: Any) -> None:
            settings = {name: value for name in fields if (value := arguments.pop(name)) not in (None, [])}
            for name in settings.keys() & {"banned_tokens", "end_tokens", "stop"}:
                settings[name] = [(typed if name == "stop" else _token)(text) for text in settings[name]]
            settings |= {name: typed(settings[name]) for name in _TYPED if name in settings}
            command(settings, **arguments)

        parameters = [*list(inspect.signature(command).parameters.values())[1:], *map(parameter, fields.values())]
        flagged.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        flagged.__annotations__ = {each.name: each.annotation for each in parameters}
        return flagged

    return decorate
