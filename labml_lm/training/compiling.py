"""`torch.compile`, for where it works, and off the clock."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from .. import console
from ..errors import UserError, first_line
from ..models.predictors import multiplied_weights, transformers_in
from ..objectives.losses import CrossEntropyLoss

_PAYS_FROM_FLOPS = 2e16  # about two minutes of an A100
_PAYS_FROM_SECONDS = 240


def compiling_pays(model: nn.Module, device: torch.device, n_tokens: float, seconds: float) -> bool:
    """Whether a run of at most so many tokens and seconds is long enough to repay it."""
    flops = 6 * multiplied_weights(model) * n_tokens
    is_long = flops > _PAYS_FROM_FLOPS and seconds > _PAYS_FROM_SECONDS
    return device.type == "cuda" and bool(transformers_in(model)) and is_long


class _Forward:
    """Stands in for a module's `forward`."""

    def __init__(self, module: nn.Module, owner: Compiled) -> None:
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
    """Compiles a model and its loss. If that fails, they run as they are, unless compiling is required."""

    def __init__(self, model: nn.Module, loss_func: Any, compiling: str) -> None:
        self.is_on, self.is_required, self.has_failed = compiling != "no", compiling == "required", False
        # Layer by layer: they share one compilation, and hooks around them stay cheap.
        modules = (
            [*getattr(model, "blocks", [model]), *[loss_func] * isinstance(loss_func, CrossEntropyLoss)]
            if self.is_on
            else []
        )
        self.modules, self._n_frames = list(dict.fromkeys(modules)), self._count()

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Afterwards the modules are as they were."""
        for module in self.modules:
            vars(module)["forward"] = _Forward(module, self)
        try:
            yield
        finally:
            for module in self.modules:
                eager = vars(module).pop("forward").eager
                if eager != module.forward:  # the user's own replacement
                    vars(module)["forward"] = eager

    def paused(self) -> AbstractContextManager[Any]:
        """For validation and samples, whose shapes would each be compiled anew."""
        return torch.compiler.set_stance("force_eager") if self.is_on else nullcontext()

    def give_up(self, reason: str) -> None:
        if self.is_required:
            raise UserError(f"torch.compile does not work here ({reason}). Leave `compile` out, or set it to false.")
        self.has_failed = True
        console.say(f"torch.compile does not work here ({reason}). Training goes on without it.")

    def _count(self) -> int:
        """How many functions torch has compiled. It has no public count."""
        if not self.is_on:
            return 0
        from torch._dynamo import utils

        return getattr(utils, "counters", {}).get("frames", {}).get("total", 0)

    def has_just_compiled(self) -> bool:
        """Whether it has compiled anything since this was last asked."""
        before, self._n_frames = self._n_frames, self._count()
        return self._n_frames != before
