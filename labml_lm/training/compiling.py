"""`torch.compile`, for where it works, and off the clock."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import console
from ..errors import UserError, first_line


class _Forward:
    """Stands in for a module's `forward`."""

    def __init__(self, module: nn.Module, owner: "Compiled") -> None:
        self.module, self.owner, self.eager = module, owner, module.forward
        self.compiled: Callable[..., Any] | None = None

    def __reduce__(self) -> Any:
        """A copy of the module, such as a moving average, must run itself and not the original."""
        return partial, (type(self.module).forward, self.module)

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        if self.owner.has_failed:
            return self.eager(*arguments, **keywords)
        try:
            self.compiled = self.compiled or torch.compile(self.eager)
            return self.compiled(*arguments, **keywords)
        except torch.OutOfMemoryError:
            raise
        except RuntimeError as error:  # as the compiler's all are. Checkpointing stops a pass with another kind.
            result = self.eager(*arguments, **keywords)  # if this fails too, the fault is not the compiler's
            self.owner.give_up(first_line(error))
            return result


class Compiled:
    """Compiles some modules' `forward`. If that fails, they run as they are, unless the user asked for compiling."""

    def __init__(self, modules: Iterable[nn.Module], is_required: bool) -> None:
        self.is_required, self.has_failed, self.modules = is_required, False, list(dict.fromkeys(modules))
        for module in self.modules:
            vars(module)["forward"] = _Forward(module, self)
        self._n_frames = self._count()

    def close(self) -> None:
        """Leave the modules as they were."""
        for module in self.modules:
            eager = vars(module).pop("forward").eager
            if eager != module.forward:  # the user's own replacement
                vars(module)["forward"] = eager

    def give_up(self, reason: str) -> None:
        if self.is_required:
            raise UserError(f"torch.compile does not work here ({reason}). Leave `compile` out, or set it to false.")
        self.has_failed = True
        console.say(f"torch.compile does not work here ({reason}). Training goes on without it.")

    @staticmethod
    def _count() -> int:
        """How many functions torch has compiled. It has no public count."""
        from torch._dynamo import utils

        return getattr(utils, "counters", {}).get("frames", {}).get("total", 0)

    def has_just_compiled(self) -> bool:
        """Whether it has compiled anything since this was last asked."""
        before, self._n_frames = self._n_frames, self._count()
        return self._n_frames != before
