"""One model over many processes: a copy in each (DDP), or a share in each (FSDP2)."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .. import processes
from ..text.loaders import Batch


class _Task(nn.Module):
    """The loss as a module, so that DDP sees the model run however the user's `loss` hook calls it."""

    def __init__(self, model: nn.Module, loss: Callable[[Batch], Tensor]) -> None:
        super().__init__()
        self.model, self.loss = model, loss

    def forward(self, *batch: Tensor) -> Tensor:
        return self.loss(batch)


def shard(model: nn.Module, device: torch.device) -> None:
    """Spread each layer's parameters over the processes. Do this before the optimizer is made."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    processes.connect()
    mesh = init_device_mesh(device.type, (processes.count(),))
    for layers in reversed([module for module in model.modules() if isinstance(module, nn.ModuleList)]):
        for layer in layers:
            if not isinstance(layer, nn.ModuleList):
                fully_shard(layer, mesh=mesh)
    fully_shard(model, mesh=mesh, reshard_after_forward=True)


def is_sharded(model: nn.Module) -> bool:
    return hasattr(model, "unshard")


@contextmanager
def gathered(model: nn.Module) -> Iterator[None]:
    """Give each process the whole model, so that it can validate or sample without the others keeping step."""
    parts: list[Any] = [module for module in model.modules() if is_sharded(module)] if is_sharded(model) else []
    for part in parts:
        part.set_reshard_after_forward(False, recurse=False)
        part.unshard()
    try:
        yield
    finally:
        for part in parts:
            part.set_reshard_after_forward(True, recurse=False)
            part.reshard()


class Replicas:
    """Runs the loss so that the backward pass averages the gradients of all processes."""

    def __init__(self, model: nn.Module, loss: Callable[[Batch], Tensor], may_skip_parameters: bool) -> None:
        self.loss, self.ddp = loss, None
        if processes.count() > 1 and not is_sharded(model):
            processes.connect()
            self.ddp = nn.parallel.DistributedDataParallel(
                _Task(model, loss), find_unused_parameters=may_skip_parameters
            )

    def __call__(self, batch: Batch) -> Tensor:
        return self.loss(batch) if self.ddp is None else self.ddp(*batch)

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if is_last or self.ddp is None else self.ddp.no_sync()
