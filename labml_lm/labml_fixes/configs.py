"""Config classes, which in labml leak their defaults and options into their parents."""

import inspect
from annotationlib import Format, get_annotations
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from types import SimpleNamespace
from typing import Any

import labml.internal.configs.base as configs
from labml.internal.configs import config_function
from labml.internal.configs.config_item import ConfigItem

from .tables import Tables


def is_config(value: Any) -> bool:
    return isinstance(value, configs.Configs)


class _Unhashable:
    """Carries a list or a dict past the place where labml looks every value up among the options."""

    def __init__(self, value: Any) -> None:
        self.value = value


class IsolatedConfigs(configs.Configs):
    """A config class whose subclasses leave it as it is, and that decides by itself which value a key has."""

    def __init_subclass__(cls) -> None:
        cls.__annotations__ = get_annotations(cls, format=Format.FORWARDREF)  # a type may be defined further down
        super().__init_subclass__()
        # Give the class its own item for each inherited key, or `@option(Sub.key)` would register on the parent.
        for parent in cls.__mro__[1:]:
            for key, item in vars(parent).items():
                if isinstance(item, ConfigItem) and key not in vars(cls):
                    inherited = ConfigItem(
                        key=key,
                        configs_class=cls,
                        has_annotation=False,
                        annotation=item.annotation,
                        has_value=False,
                        value=None,
                    )
                    setattr(cls, key, inherited)

    @classmethod
    def _add_config_function(cls, *arguments: Any, **keywords: Any) -> None:
        """An option that is registered again, as when a notebook's cell runs twice, takes the place of the first."""
        super()._add_config_function(*arguments, **keywords)
        for options in cls._calculators.values():
            options[:] = {option.option_name: option for option in options}.values()

    def _Configs__collect_config_items(self, classes: list[type]) -> None:
        # labml's version writes a subclass's defaults into its parent's items, and ignores a new annotation.
        for cls in classes:
            for key, item in vars(cls).items():
                if isinstance(item, ConfigItem):
                    Tables(self).declare(key, item)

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

    def _Configs__set_calculated_value(self, key: str, value: Any) -> None:
        value = value.value if isinstance(value, _Unhashable) else value
        super()._Configs__set_calculated_value(key, self._finished(key, value))

    def _finished(self, key: str, value: Any) -> Any:
        """A key's value once its option has run, and before labml gives a nested config its dotted keys."""
        return value

    def _set_update_callback(self, callback: Callable[[], None]) -> None:
        self._on_update = callback  # labml would write all keys to YAML each time that one is read


def publish(conf: IsolatedConfigs) -> None:
    """Hand the computed values to labml's own files."""
    vars(conf).get("_on_update", lambda: None)()


# An option's annotations may name types that are imported for type checkers alone.
_signature = partial(inspect.signature, annotation_format=Format.STRING)
config_function.inspect = SimpleNamespace(vars(inspect), signature=_signature)
configs.monit = SimpleNamespace(section=lambda *_, **__: nullcontext())  # no "Prepare …" line for each key
