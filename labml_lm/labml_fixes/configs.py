"""Config classes, which in labml leak their defaults and options into their parents."""

from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from types import SimpleNamespace
from typing import Any

import labml.internal.configs.base as configs
from labml.internal.configs.config_item import ConfigItem


def internal(conf: Any, name: str) -> Any:
    """One of labml's private tables of a config object: types, options, values, values_override, cached and so on."""
    return object.__getattribute__(conf, f"_Configs__{name}")


class _Unhashable:
    """Carries a list or a dict past the place where labml looks every value up among the options."""

    def __init__(self, value: Any) -> None:
        self.value = value


class IsolatedConfigs(configs.Configs):
    """A config class whose subclasses leave it as it is, and that decides by itself which value a key has."""

    def __init_subclass__(cls) -> None:
        cls.__annotations__ = dict(cls.__annotations__)
        super().__init_subclass__()
        # Give the class its own item for each inherited key, or `@option(Sub.key)` would register on the parent.
        for parent in cls.__mro__[1:]:
            for key, item in vars(parent).items():
                if isinstance(item, ConfigItem) and key not in vars(cls):
                    own = ConfigItem(
                        key=key,
                        configs_class=cls,
                        has_annotation=False,
                        annotation=item.annotation,
                        has_value=False,
                        value=None,
                    )
                    setattr(cls, key, own)

    def _Configs__collect_config_items(self, classes: list[type]) -> None:
        # labml's version writes a subclass's defaults into its parent's items, and ignores a new annotation.
        for cls in classes:
            for key, item in vars(cls).items():
                if isinstance(item, ConfigItem):
                    internal(self, "config_items")[key] = copy(item)
                    if item.has_annotation or key not in internal(self, "types"):
                        internal(self, "types")[key] = item.annotation
                    if item.has_value:
                        internal(self, "defaults")[key] = item.value

    def _Configs__get_value(self, key: str) -> tuple[Any, bool]:
        value, has = self._value_to_compute(key)
        return value if isinstance(value, Hashable) else _Unhashable(value), has

    def _Configs__calculate(self, key: str) -> None:
        with self._computing(key):
            super()._Configs__calculate(key)

    def _computing(self, key: str) -> AbstractContextManager[None]:
        return nullcontext()

    def _value_to_compute(self, key: str) -> tuple[Any, bool]:
        raise NotImplementedError

    def _given(self, key: str) -> tuple[Any, bool]:
        """The value from the dict, the instance or an aggregate, if there is one."""
        value, has = self._Configs__get_value_direct(key)
        return (
            (value, has)
            if has and not (isinstance(value, str) and value == "__aggregate__")
            else self._Configs__get_value_aggregate(key)
        )

    def _Configs__set_calculated_value(self, key: str, value: Any) -> None:
        value = value.value if isinstance(value, _Unhashable) else value
        if isinstance(value, configs.Configs):
            self._check_nested(key, value)
        super()._Configs__set_calculated_value(key, value)

    def _check_nested(self, key: str, nested: Any) -> None:
        raise NotImplementedError

    def _set_update_callback(self, callback: Callable[[], None]) -> None:
        self._on_update = callback  # labml would write all keys to YAML each time that one is read

    def _publish(self) -> None:
        """Hand the computed values to labml's files and to the dashboard."""
        self.__dict__.get("_on_update", lambda: None)()


configs.monit = SimpleNamespace(section=lambda *_, **__: nullcontext())  # no "Prepare …" line for each key
