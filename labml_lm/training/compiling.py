"""`torch.compile`, for where it works, and off the clock."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from .. import console
from ..errors import UserError


class Compiled:
    """Compiles some modules' `forward`. If that fails, they run as they are, unless the user asked for compiling."""

    def __init__(self, modules: Iterable[nn.Module], is_required: bool) -> None:
        self.is_required, self.has_failed = is_required, False
        for module in modules:
            vars(module)["forward"] = self._guarded(module.forward)
        self._n_frames = self._count()

    def _guarded(self, eager: Callable[..., Any]) -> Callable[..., Any]:
        compiled = None

        def forward(*arguments: Any, **keywords: Any) -> Any:
            nonlocal compiled
            if self.has_failed:
                return eager(*arguments, **keywords)
            try:
                compiled = compiled or torch.compile(eager)
                return compiled(*arguments, **keywords)
            except torch.OutOfMemoryError:
                raise
            except RuntimeError as error:  # as the compiler's all are. Checkpointing stops a pass with another kind.
                result = eager(*arguments, **keywords)  # if this fails too, the fault is not the compiler's
                self._give_up(str(error).strip().partition("\n")[0])
                return result

        return forward

    def _give_up(self, reason: str) -> None:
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
