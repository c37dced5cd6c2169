"""Every key with its type, default, options and meaning."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from ..conversion import describe, is_plain
from ..errors import UserError, did_you_mean, refuse
from ..labml_fixes import IsolatedConfigs, Tables
from ..settings import Rules
from .auto import AUTOMATIC_KEYS
from .base import converted, flattened, option_names, values_of
from .decays import RAISED_KEYS
from .optimizer import DEFAULTS, optimizer_recipe
from .presets import PRESETS
from .resolution import resolution

_BY_AUTO = "chosen by auto"


@dataclass
class KeyDescription:
    name: str
    type: str
    default: str
    options: list[str]
    about: str

    def __str__(self) -> str:
        options = f" Options: {', '.join(self.options)}." if self.options else ""
        text = textwrap.fill(f"{self.about}{options}".strip(), 100, initial_indent="    ", subsequent_indent="    ")
        return f"{self.name} ({self.type}; default: {self.default})\n{text}".rstrip()


def _shown(value: Any) -> str:
    return "derived" if str(value).startswith("_") else f"{value:g}" if isinstance(value, float) else str(value)


def _values(cls: type, given: Mapping[str, Any]) -> dict[str, str]:
    """Each key's value for a config, the dotted ones too, as far as that is known without reading the text."""
    c = cls()
    good, problems = converted(c, flattened(cls, given))
    refuse(problems)
    IsolatedConfigs._set_values(c, good)  # without the checks of a whole config, whose files need not exist here
    r, values = resolution(c), dict(resolution(c).values)
    for parent, nested_class in c._nested.items():
        nested = nested_class()
        nested._recipe = optimizer_recipe(c)
        nested._set_values(r.tables.waiting.get(parent, {}))
        values |= {f"{parent}.{name}": value for name, value in values_of(nested).items()}
    automatic = AUTOMATIC_KEYS if r.choices.preset == "auto" else ()
    later = dict.fromkeys(automatic, _BY_AUTO) | dict.fromkeys(("optimizer.d_model", "samples.num_samples"), "derived")
    if values["optimizer.optimizer"] == "Muon":
        later |= {key: f"at least {_shown(values[key])}" for key in values if key.partition(".")[2] in RAISED_KEYS}
    later = {name: words for name, words in later.items() if name not in good and name not in r.tables.chosen}
    return {name: _shown(value) for name, value in values.items()} | later


def _defaults(cls: type) -> dict[str, str]:
    """Where the presets differ, the value that each really uses. Another optimizer's follows if it has its own."""
    by_preset, defaults = {name: _values(cls, {"preset": name}) for name in PRESETS}, {}
    for key, usual in _values(cls, {}).items():
        values = {name: each[key] for name, each in by_preset.items()}
        has_own = key != "preset" and (len({*values.values()}) > 1 or usual == _BY_AUTO)
        defaults[key] = ", ".join(f"{name} {value}" for name, value in values.items()) if has_own else usual
        inner = key.partition("optimizer.")[2]
        if others := [
            f"{name} {_shown(each[inner])}" for name, each in DEFAULTS.items() if name != "Muon" and inner in each
        ]:
            defaults[key] += f"; with {', '.join(others)}"
    return defaults


def _type_in_words(name: str, kind: Any, has_options: bool) -> str:
    if is_plain(kind):
        return describe(kind)
    return "an option or an object" if has_options else "files" if name.endswith("_text") else "any"


def _describe(conf: Any, defaults: dict[str, str], prefix: str = "") -> list[KeyDescription]:
    tables, found = Tables(conf), []
    for name in dict.fromkeys([*conf._rules, *tables.chosen]):
        rules = conf._rules.get(name, Rules())
        options = [*option_names(conf, name), *rules.choices]
        kind = _type_in_words(name, tables.types[name], bool(options))
        found.append(KeyDescription(prefix + name, kind, defaults[prefix + name], options, rules.about))
    return found + [each for name, cls in conf._nested.items() for each in _describe(cls(), defaults, f"{name}.")]


def describe_keys(cls: type, key: str | None = None, given: Mapping[str, Any] | None = None) -> list[KeyDescription]:
    """With `given` keys, each default is the value that it would have beside those."""
    keys = _describe(cls(), _values(cls, given) if given else _defaults(cls))
    if not (wanted := [each for each in keys if key is None or key in (each.name, each.name.partition(".")[0])]):
        raise UserError(f"There is no key {key!r}.{did_you_mean(key or '', [each.name for each in keys])}")
    return wanted
