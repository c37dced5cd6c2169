"""What a labml config object knows of its keys. labml keeps it in private tables."""

from collections.abc import Callable, Iterator, Mapping
from copy import copy
from functools import lru_cache
from typing import Any

from labml.internal.configs.base import PropertyKeys
from labml.internal.configs.config_item import ConfigItem

from ..fingerprint import OUR_PACKAGES

_PREFIX = "_Configs__"


def is_ours(thing: Any) -> bool:
    """Whether a class or a function is of this package or of labml, and not the user's."""
    return getattr(thing, "__module__", "").partition(".")[0] in OUR_PACKAGES


@lru_cache(maxsize=32)  # each reading of a key asks
def _own_classes(cls: type) -> list[type]:
    return [each for each in cls.__mro__ if not is_ours(each)]


class Tables:
    """The dicts are the object's own, so they stay up to date, and a change to one is a change to the object."""

    def __init__(self, conf: Any) -> None:
        self._class: Any = type(conf)
        self._attributes = vars(conf)
        self.types: dict[str, Any] = self._table("types")  # every key, with its annotation
        self.in_dict: dict[str, Any] = self._table("values_override")  # set by `experiment.configs`
        self.on_instance: dict[str, Any] = self._table("values")  # set by `conf.key = value`
        self.computed: dict[str, Any] = self._table("cached")  # the keys that have been read
        self.nested: dict[str, Any] = self._table("cached_configs")  # those of them that are config objects
        self.waiting: dict[str, dict[str, Any]] = self._table("secondary_values")  # dotted keys, by their unread parent
        self.chosen: Mapping[str, Any] = _Chosen(self)

    def _table(self, name: str) -> Any:
        return self._attributes[_PREFIX + name]

    def options(self, key: str) -> dict[str, Callable[..., Any]]:
        return {name: option.func for name, option in self._table("options").get(key, {}).items()}

    def option(self, key: str, value: Any) -> Callable[..., Any] | None:
        """The function that a value names, if it names one."""
        return self.options(key).get(value) if isinstance(value, str) else None

    def aggregates(self, key: str) -> set[str]:
        """The values of a key that set other keys, by labml's `aggregate`."""
        return self._table("aggregates_options").get(key, set())

    @property
    def defaults(self) -> dict[str, Any]:
        """Each key's value in its class, or else its first option."""
        return {key: next(iter(options)) for key, options in self._table("options").items()} | self._table("defaults")

    def dotted(self) -> dict[str, Any]:
        """Those that are waiting, by their whole names."""
        return {f"{key}.{name}": value for key, inner in self.waiting.items() for name, value in inner.items()}

    def declare(self, key: str, item: Any) -> None:
        """Take a class's declaration of a key, over those of its parents."""
        self._table("config_items")[key] = copy(item)
        if item.has_annotation or key not in self.types:
            self.types[key] = item.annotation
        if item.has_value:
            self._table("defaults")[key] = item.value

    def forget(self, keys: set[str]) -> None:
        """Have these keys computed again when they are next read."""
        for key in keys:
            del self.computed[key]
            if key in self.nested:
                self.waiting[key] = dict(Tables(self.nested.pop(key)).in_dict)

    def choices_for(self, key: str) -> Iterator[Any]:
        """The user's values for a key. The first wins."""
        yield from (table[key] for table in (self.in_dict, self.on_instance) if key in table)
        if key in (by_set_default := self._table("default_overrides")):
            value, function = by_set_default[key]
            yield value if function is None else function()
        for other, values in self._table("aggregates").get(key, {}).items():
            choice = self.chosen.get(other, self.defaults.get(other))
            yield from (value for name, value in values.items() if name == choice)
        for cls in _own_classes(self._class):
            if getattr(vars(cls).get(key), "has_value", False):
                yield vars(cls)[key].value
            yield from (option.option_name for option in vars(cls).get("_calculators", {}).get(key, []))


class _Chosen(Mapping[str, Any]):
    """The keys that the user has set: in the dict, on the instance, or by a subclass's default or first option."""

    def __init__(self, tables: Tables) -> None:
        self.tables = tables

    def __getitem__(self, key: str) -> Any:
        for value in self.tables.choices_for(key):
            if not (isinstance(value, str) and value == "__aggregate__"):
                return value
        raise KeyError(key)

    def __iter__(self) -> Iterator[str]:
        return (key for key in self.tables.types if key in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)


def fork[T](conf: T) -> T:
    """A config object that shares all that this one has computed so far, and computes the rest for itself."""
    twin = object.__new__(type(conf))
    vars(twin).update({name: copy(value) if name.startswith(_PREFIX) else value for name, value in vars(conf).items()})
    return twin


def added_options(classes: list[type]) -> list[tuple[type, str, Any]]:
    """The options that the user has registered on these classes of ours, to take to another process."""
    tables = [(cls, vars(cls).get("_calculators", {})) for cls in classes]
    return [(cls, key, each) for cls, table in tables for key in table for each in table[key] if not is_ours(each.func)]


def restore_options(options: list[tuple[type, str, Any]]) -> None:
    for cls, key, option in options:
        if "_calculators" not in vars(cls):
            cls._calculators = {}  # type: ignore[attr-defined]
        table = vars(cls)["_calculators"]
        table[key] = [each for each in table.get(key, []) if each.option_name != option.option_name] + [option]


def own_members(cls: type) -> dict[str, Any]:
    """What a config class defines besides its keys and their options: its methods and its private attributes."""
    pythons = ("__module__", "__doc__", "__annotations_cache__", "__firstlineno__")
    tables = {*vars(PropertyKeys).values(), "_rules", *pythons}
    return {name: each for name, each in vars(cls).items() if name not in tables and not isinstance(each, ConfigItem)}
