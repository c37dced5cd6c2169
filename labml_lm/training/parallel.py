"""One model over many processes: a copy in each (DDP), or a share in each (FSDP2)."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from .. import processes
from ..text.loaders import Batch
from .hooks import Prediction

Predict = Callable[[Batch], Prediction]


class _Task(nn.Module):
    """The forward pass and the loss as a module, so that DDP sees the model run however a user's loss calls it."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, predict: Predict, batch: Batch, keep: Callable[[Prediction], None]) -> Tensor:
        keep(prediction := predict(batch))
        return prediction.loss  # alone: DDP would expect a gradient for all that leads to any other output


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


def whole(tensor: Any) -> Tensor:
    """All of a tensor that FSDP may have spread over the processes."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def to_save(tensor: Any) -> Tensor:
    """A tensor for a checkpoint. Every process helps to gather it, and only the one that writes it keeps a copy."""
    tensor = whole(tensor)
    return tensor.cpu() if processes.is_main() else torch.zeros(0)


def like(model: Any, tensor: Tensor) -> Tensor:
    """A whole tensor, on the device of another and spread over the processes as that one is."""
    if not hasattr(model, "device_mesh") or tensor.shape != model.shape:
        return tensor.to(model.device)
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor.to(model.device), model.device_mesh, model.placements, src_data_rank=None)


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
    """Runs the forward pass so that the backward pass averages the gradients of all processes."""

    def __init__(self, model: nn.Module, may_skip_parameters: bool, is_alone: bool) -> None:
        self.ddp = None
        if processes.count() > 1 and not is_sharded(model) and not is_alone:
            processes.connect()
            self.ddp = nn.parallel.DistributedDataParallel(_Task(model), find_unused_parameters=may_skip_parameters)

    def __call__(self, predict: Predict, batch: Batch) -> Prediction:
        if self.ddp is None:
            return predict(batch)
        loss = self.ddp(predict, batch, (kept := list[Prediction]()).append)
        return Prediction(loss, *kept[0][1:])

    def accumulating(self, is_last: bool) -> AbstractContextManager[Any]:
        return nullcontext() if is_last or self.ddp is None else self.ddp.no_sync()
