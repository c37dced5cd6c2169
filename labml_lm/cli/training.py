"""The commands that train, and that look at runs."""

import json
import tomllib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

import typer

from .. import console
from .. import runs as stored_runs
from ..caller import import_torch_for_good
from ..errors import UserError
from .common import (
    Json,
    Name,
    UserModule,
    is_setting,
    overrides_from,
    reported_run,
    show,
    show_json,
    user_class,
)

RunArgument = Annotated[str, typer.Argument(help="A run's folder, the start of its id, or latest.", show_default=False)]
ConfigAndKeys = Annotated[list[str] | None, typer.Argument(metavar="CONFIG, KEY=VALUE", show_default=False)]
MAX_CONFIG_BYTES = 1 << 20


def read_config(path: Path) -> dict[str, Any]:
    import yaml

    from ..text.files import read_text
    from ..text.finding import find_files

    class TextLoader(yaml.SafeLoader):
        """Leaves scalars as text, for each key's type to parse. YAML would make 1e-3 text and `no` a boolean."""

        yaml_implicit_resolvers = {  # noqa: RUF012
            first: [(tag, pattern) for tag, pattern in resolvers if tag.endswith(":null")]
            for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
        }

        def compose_node(self, parent: Any, index: Any) -> Any:
            if self.check_event(yaml.AliasEvent) and isinstance(
                self.anchors.get(self.peek_event().anchor), yaml.CollectionNode
            ):
                raise ValueError("only single values can be repeated with an alias")  # nested ones multiply
            return super().compose_node(parent, index)

    parsers: dict[str, Callable[[str], Any]] = {
        ".yaml": lambda text: yaml.load(text, TextLoader),
        ".toml": tomllib.loads,
        ".json": json.loads,
    }
    if not (parse := parsers.get(path.suffix.lower().replace(".yml", ".yaml"))):
        raise UserError(
            f"{path} is neither KEY=VALUE nor a .yaml, .toml or .json config. To train on it, write text={path}"
        )
    if next(iter(find_files(path))).stat().st_size > MAX_CONFIG_BYTES:
        raise UserError(f"{path} is too large for a config: the limit is {MAX_CONFIG_BYTES:,} bytes.")
    if not (text := read_text(path)).strip():  # as a failed `labml-lm config RUN > FILE` leaves it
        raise UserError(f"{path} is empty. To train with the defaults, leave it out.")
    try:
        config = parse(text)
    except (ValueError, yaml.YAMLError, RecursionError) as error:
        raise UserError(f"Cannot parse {path}: {error}") from None
    if not isinstance(config, dict | None):
        raise UserError(f"{path} must hold keys and their values, such as `text: book.txt`.")
    if config and {"format", "config", "code"} <= config.keys():
        return _config_of_run(path)
    return config or {}


def _config_of_run(path: Path) -> dict[str, Any]:
    """From a run's own config.json, or a copy of it."""
    from ..migrations import read_config as read_stored
    from ..repeating import repeatable_config

    run = stored_runs.Run.open(path.parent) if path.name == "config.json" else stored_runs.Run(path.parent)
    run.stored = read_stored(path.parent, path.name)
    if objects := run.stored["code"]["objects"]:
        raise UserError(f"That run was given a Python object as {objects[0]}, so only Python can repeat it.")
    return repeatable_config(run)


def config_and_overrides(arguments: list[str] | None) -> tuple[dict[str, Any], dict[str, Any]]:
    if arguments and not is_setting(arguments[0]):
        return read_config(Path(arguments[0])), overrides_from(arguments[1:])
    return {}, overrides_from(arguments or [])


def on_top_of(config: Mapping[str, Any], overrides: dict[str, Any], cls: Any) -> dict[str, Any]:
    """The command line on top of a config. Its length replaces all of the config's, and its pairs a named corpus."""
    from ..configs.base import flattened
    from ..configs.presets import layered
    from ..text.builtin import NAMES

    config = flattened(cls, config)
    if "source" in overrides and config.get("text") in NAMES:
        del config["text"]
    return layered(config, flattened(cls, overrides))


def train(
    arguments: ConfigAndKeys = None,
    name: Name = None,
    user_module: UserModule = None,
    as_json: Json = False,
) -> None:
    """Train a model. CONFIG is a .yaml, .toml or .json file, or a run's config.json. KEY=VALUE overrides it."""
    config, overrides = config_and_overrides(arguments)
    import_torch_for_good()
    from .. import launch

    with reported_run(as_json) as report:
        cls = user_class(user_module) or launch.LMConfigs
        report(launch.train(on_top_of(config, overrides, cls), configs=cls, name=name))


def resume(
    run: RunArgument,
    settings: Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", show_default=False)] = None,
    user_module: UserModule = None,
    as_json: Json = False,
) -> None:
    """Go on with a run from its last checkpoint. A finished run needs a longer length."""
    found, overrides = stored_runs.find_run(run, stored_runs.Run.can_resume), overrides_from(settings or [])
    import_torch_for_good()
    from .. import launch

    with reported_run(as_json) as report:
        report(launch.resume(found, overrides, configs=user_class(user_module, found.stored["code"]["class"])))


def config_of(run: RunArgument, as_json: Json = False) -> None:
    """Print a config from which `train` repeats a run."""
    from ..repeating import as_yaml, repeatable_config

    found = stored_runs.find_run(run)
    show_json(repeatable_config(found)) if as_json else show(as_yaml(found))


def options(
    arguments: Annotated[list[str] | None, typer.Argument(metavar="KEY, KEY=VALUE", show_default=False)] = None,
    user_module: UserModule = None,
    as_json: Json = False,
) -> None:
    """List the config keys, or one, or a group such as optimizer. With KEY=VALUE, show the values that follow."""
    names = [each for each in arguments or [] if not is_setting(each)]
    given = overrides_from(each for each in arguments or [] if is_setting(each))
    import_torch_for_good()
    from ..configs import LMConfigs
    from ..configs.listing import describe_keys

    cls = user_class(user_module) or LMConfigs
    keys = [each for name in names or [None] for each in describe_keys(cls, name, given)]  # type: ignore[list-item]
    if as_json:
        return show_json({each.name: vars(each) for each in keys})
    return show("\n".join(map(str, keys)))


def runs(
    filters: Annotated[list[str] | None, typer.Argument(metavar="KEY=VALUE", show_default=False)] = None,
    name: Annotated[str | None, typer.Option(help="Only the runs in logs/NAME. It may have * in it.")] = None,
    status: Annotated[str | None, typer.Option(help=f"Only those that are {', '.join(stored_runs.STATUSES)}.")] = None,
    sort: Annotated[str, typer.Option(help="time, loss, steps, seconds, parameters, name or a key.")] = "time",
    reverse: Annotated[bool, typer.Option("--reverse", help="Sort from the largest down.")] = False,
    limit: Annotated[int | None, typer.Option(help="Only the first so many or, by time, the newest.", min=1)] = None,
    as_json: Json = False,
) -> None:
    """List this project's runs, with their status, their best loss and the keys in which they differ.

    With KEY=VALUE, only those that have that value.
    """
    from ..run_lists import runs_table, select_runs

    every = stored_runs.list_runs()
    found = select_runs(every, overrides_from(filters or []), name, status, sort, reverse, limit)
    if as_json:
        differences = stored_runs.differences(found)
        return show_json(
            {"runs": [run.to_json() | {"differs": keys} for run, keys in zip(found, differences, strict=True)]}
        )
    if not found:
        return show("No run matches." if every else "No runs yet. Start one with: labml-lm train")
    return show(runs_table(found, console.terminal_width()))


def plot(
    runs: Annotated[list[str], typer.Argument(metavar="RUN", show_default=False)],
    out: Annotated[Path, typer.Option(help="A .png, .svg or .pdf file.", show_default=False)],
    by: Annotated[str, typer.Option(help="The x axis: tokens or time.")] = "tokens",
    as_json: Json = False,
) -> None:
    """Draw runs' loss and accuracy."""
    found = [stored_runs.find_run(run) for run in runs]
    stored_runs.plot(found, by, out)
    show_json({"path": out, "runs": [run.run for run in found]}) if as_json else show(out)


def dashboard(port: Annotated[int, typer.Option(help="On 127.0.0.1.")] = 5005) -> None:
    """Start the labml dashboard, which shows all of this project's runs."""
    from ..dashboard.servers import serve_until_stopped
    from ..labml_fixes import dashboard_folder

    serve_until_stopped(dashboard_folder(), port)


COMMANDS: list[Callable[..., None]] = [train, resume, options, runs, plot, dashboard]
