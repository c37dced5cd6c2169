"""Config classes that check their values, and that know which of several values wins."""

from collections import ChainMap
from collections.abc import Mapping
from dataclasses import Field
from typing import Any, ClassVar

from ..conversion import brief, describe, is_plain
from ..errors import did_you_mean, one_of, refuse
from ..labml_fixes import IsolatedConfigs, Tables, is_config, is_ours
from ..settings import Rules, rules_of

MAX_NESTING = 8


class CheckedConfigs(IsolatedConfigs):
    """labml takes every public name in a config class for a key, so all else in these classes is private."""

    _rules: ClassVar[dict[str, Rules]] = {}  # of the keys that were declared with `setting`
    _nested: ClassVar[dict[str, type[CheckedConfigs]]] = {}  # the classes that our default options give
    _refused: ClassVar[tuple[str, ...]] = ()  # keys that the user cannot set

    def __init_subclass__(cls) -> None:
        declared = {name: value for name, value in vars(cls).items() if isinstance(value, Field)}
        cls._rules = cls._rules | {name: rules_of(field) for name, field in declared.items()}
        for name, field in declared.items():
            setattr(cls, name, field.default)
        super().__init_subclass__()

    def _suggested(self) -> dict[str, Any]:
        """Values for the keys that the user has left open, such as a preset's."""
        return {}

    def _value_to_compute(self, name: str) -> tuple[Any, bool]:
        tables = Tables(self)
        values = tables.chosen if name in tables.chosen else values_of(self)  # which spares working out the recipe
        if name not in tables.types or name not in values:
            return None, False
        value, reader = values[name], self._rules.get(name, Rules()).reader
        is_written = value is None or isinstance(value, str | list | tuple) or hasattr(value, "__fspath__")
        return reader if reader and is_written and not tables.option(name, value) else value, True

    def _finished(self, name: str, value: Any) -> Any:
        if is_config(value) and name in (waiting := Tables(self).waiting):
            waiting[name], problems = converted(value, waiting[name], f"{name}.")
            refuse(problems)
        return value

    def _flat(self, values: Mapping[str, Any]) -> dict[str, Any]:
        """Nested dicts as dotted keys. A dict is a value of its own for a key that has no options."""
        tables, flat = Tables(self), dict[str, Any]()
        for name, value in values.items():
            flat |= _dotted(str(name), value) if tables.options(str(name)) else {str(name): value}
        return flat

    def _set_values(self, values: dict[str, Any]) -> None:
        good, problems = converted(self, self._flat(values))
        super()._set_values(good)
        refuse(problems + self._problems())

    def _problems(self) -> list[str]:
        """Check what was set on the instance or by a subclass. The dict was checked when it came in."""
        problems, tables = [], Tables(self)
        for name, given in tables.chosen.items():
            if (name in tables.on_instance or name in self._rules) and name not in tables.in_dict:
                value, problem = _checked(self, name, given, "")
                problems += [problem] if problem else []
                if not problem and is_plain(tables.types[name]) and value != given:
                    tables.on_instance[name] = value
        return problems


def values_of(conf: CheckedConfigs) -> Mapping[str, Any]:
    """Each key's value before any option is run on it: the user's choice, or the suggestion, or the default."""
    tables = Tables(conf)
    return ChainMap(tables.chosen, conf._suggested(), tables.defaults)  # type: ignore[arg-type]


def flattened(cls: type[CheckedConfigs], values: Mapping[str, Any]) -> dict[str, Any]:
    """A dict for this class, with each key in its one dotted spelling."""
    return cls()._flat(values)


def overrides(conf: Any, method: str) -> bool:
    return not is_ours(getattr(type(conf), method))


def option_names(conf: Any, name: str) -> list[str]:
    """The options of a key that a user may ask for."""
    options = Tables(conf).options(name)
    return [option for option, function in options.items() if not (option[0] == "_" and is_ours(function))]


def _dotted(name: str, value: Any) -> dict[str, Any]:
    """`"optimizer", {"eps": 1}` as `{"optimizer.eps": 1}`."""
    if not isinstance(value, Mapping) or name.count(".") >= MAX_NESTING:
        return {name: value}
    return {key: each for inner in value for key, each in _dotted(f"{name}.{inner}", value[inner]).items()}


def converted(conf: Any, values: Mapping[str, Any], prefix: str = "") -> tuple[dict[str, Any], list[str]]:
    """The values that suit their keys in any labml config object, and the problems with the others."""
    good: dict[str, Any] = {}
    problems, types = [], Tables(conf).types
    nested: dict[str, type[CheckedConfigs]] = getattr(conf, "_nested", {})
    for name, value in values.items():
        parent, _, rest = name.partition(".")
        if parent not in types or parent in getattr(conf, "_refused", ()):
            known = [*types, *(f"{outer}.{inner}" for outer, cls in nested.items() for inner in cls._rules)]
            problems.append(f"There is no key {prefix + name!r}.{did_you_mean(name, known)}")
        elif rest and parent in nested and _is_made_by_us(conf, parent, values):
            inner, found = converted(nested[parent](), {rest: value}, f"{prefix}{parent}.")
            good, problems = good | {f"{parent}.{key}": each for key, each in inner.items()}, problems + found
        elif rest and is_plain(types[parent]):
            problems.append(
                f"There is no key {prefix + name!r}: {prefix + parent} is {describe(types[parent])}, "
                "with no keys inside."
            )
        else:
            value, problem = (value, None) if rest else _checked(conf, name, value, prefix)
            good, problems = (good, [*problems, problem]) if problem else (good | {name: value}, problems)
    return good, problems


def _is_made_by_us(conf: CheckedConfigs, name: str, values: Mapping[str, Any]) -> bool:
    """Whether one of our own options will make this nested config, once these values are set."""
    tables = Tables(conf)
    value = values.get(name, tables.chosen.get(name, tables.defaults[name]))
    option = tables.option(name, value)
    return is_ours(option) if option else isinstance(value, str) and bool(conf._rules[name].reader)


def _checked(conf: Any, name: str, value: Any, prefix: str) -> tuple[Any, str | None]:
    tables, rules = Tables(conf), getattr(conf, "_rules", {}).get(name)
    kind, options = tables.types[name], [*tables.options(name), *tables.aggregates(name)]
    if isinstance(value, str) and value in (*options, "__aggregate__"):
        return value, None
    if value is None and rules is None:  # a user's own key may be None, whatever its type
        return None, None
    rules, is_written = rules or Rules(), isinstance(value, str | int | float | list | dict)
    if options and is_written and not is_plain(kind) and not rules.reader:
        if names := option_names(conf, name):
            return value, one_of(names, **{prefix + name: brief(value).strip("'")})[0]
        return value, f"{prefix + name} takes an object or one of your own options, not {brief(value)}."
    return rules.checked(prefix + name, value, kind)
