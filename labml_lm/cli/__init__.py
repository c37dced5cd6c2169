"""The `labml-lm` command: thin commands over the Python interface. Nothing here imports torch before it is needed."""

import errno
import functools
import io
import os
import sys
from collections.abc import Callable, Mapping
from itertools import zip_longest
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import console, processes
from ..caller import exiting_on_signals, import_torch_for_good
from ..errors import UserError, working_directory
from ..escaping import printable
from ..version import __version__
from . import chatting, comparing, models, training
from .common import Json, Name, overrides_from, reported_run, show


def _typer(**arguments: Any) -> typer.Typer:
    settings = {"help_option_names": ["-h", "--help"], "max_content_width": 110}
    return typer.Typer(
        add_completion=False,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings=settings,
        **arguments,
    )


def _run(app: Callable[..., Any], name: str | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper) and not sys.stdout.isatty():
        sys.stdout.reconfigure(encoding="utf-8")  # whatever the locale, a result that is piped on loses nothing
    is_closed = sys.stdout is None
    for stream, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):  # as after `>&-`
        setattr(sys, stream, getattr(sys, stream) or open(os.devnull, mode))  # noqa: SIM115
    try:
        if is_closed:
            raise UserError("Standard output is closed, so the result would be lost. Send it to a file instead.")
        working_directory()
        with exiting_on_signals():
            app(_with_optional_values(sys.argv[1:]), prog_name=name)
    except (UserError, OSError) as error:
        if isinstance(error, OSError):  # from what typer itself prints, such as the help
            if error.errno != errno.ENOSPC:
                raise
            console.discard(sys.stdout)
        console.status_line.clear()
        console.write(f"Error: {printable(str(error))}\n", sys.stderr)
        processes.abandon()
        sys.exit(2)


def _with_optional_values(arguments: list[str]) -> list[str]:
    """Typer has no flag whose value may be left out, and fairseq's users expect two."""
    defaults, filled = {"--remove-bpe": "@@ ", "--replace-unk": ""}, []
    for argument, following in zip_longest(arguments, arguments[1:], fillvalue="--"):
        is_bare = argument in defaults and following.startswith("-")
        filled.append(f"{argument}={defaults[argument]}" if is_bare else argument)
    return filled


def _show_version(is_asked: bool) -> None:
    if is_asked:
        show(f"labml-lm {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None: ...


@functools.cache
def _commands() -> Callable[..., Any]:
    app = _typer(no_args_is_help=True, help="Train, sample and measure language models. Start with: labml-lm train")
    app.callback()(_options)
    for command in [*training.COMMANDS, comparing.compare, chatting.chat, *models.COMMANDS]:
        app.command()(command)
    app.command("config")(training.config_of)
    return typer.main.get_command(app)


def main() -> None:
    _run(_commands(), "labml-lm")


def experiment_main(config: Mapping[str, Any], configs: Any = None, name: str | None = None) -> None:
    """The command line of an experiment's file: `labml-lm train` on top of its dict and class."""
    app = _typer()

    @app.command()
    def experiment(
        settings: Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", show_default=False)] = None,
        resume: Annotated[
            str | None, typer.Option(metavar="RUN", help="Go on with a run: a folder, an id or latest.")
        ] = None,
        run_name: Name = name or Path(sys.argv[0]).stem,
        as_json: Json = False,
    ) -> None:
        """Train on this file's config. KEY=VALUE overrides it, and `labml-lm options` lists the keys."""
        import_torch_for_good()
        from .. import launch

        with reported_run(as_json) as report:
            overrides, cls = overrides_from(settings or []), configs or launch.LMConfigs
            if resume:
                found = launch.find_run(resume, launch.Run.can_resume)
                objects = {key: config[key] for key in found.stored["code"]["objects"] if key in config}
                report(launch.resume(found, objects | overrides, configs=cls))
            else:
                report(launch.train(training.on_top_of(config, overrides, cls), configs=cls, name=run_name))

    _run(app)
