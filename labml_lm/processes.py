"""The processes that torchrun starts. Without torchrun there is one, and everything here is trivial."""

import atexit
import os
import sys
import time
import uuid
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from .errors import UserError

# The others wait in a collective while one process prepares a corpus or trains an index. A process that dies does not
# use this up: its sockets close, and that fails the collective at once.
PATIENCE = timedelta(hours=2)


def rank() -> int:
    return int(os.environ.get("RANK", 0)) if count() > 1 else 0


def count() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "MASTER_ADDR" in os.environ else 1


def is_main() -> bool:
    return rank() == 0


def connect() -> None:
    """Join the other processes. Tensors on the host travel by gloo, and those on a GPU by NCCL."""
    import torch
    import torch.distributed as dist

    if dist.is_initialized():
        return
    backend = "cpu:gloo,cuda:nccl" if torch.cuda.is_available() and dist.is_nccl_available() else "gloo"
    store, _, _ = next(dist.rendezvous("env://", timeout=PATIENCE))
    store = dist.PrefixStore(_fresh_prefix(store), store)
    dist.init_process_group(backend, store=store, rank=rank(), world_size=count(), timeout=PATIENCE)
    atexit.register(_leave)


def _leave() -> None:
    import torch.distributed as dist

    if dist.is_initialized() and not hasattr(sys, "last_value"):  # which an uncaught error sets
        dist.destroy_process_group()


def abandon() -> None:
    """After an error, exit without a farewell. NCCL's would wait for the others, who are waiting for this process."""
    atexit.unregister(_leave)


def _fresh_prefix(store: Any) -> str:
    """A name that all the living processes agree on, and that no earlier attempt has used.

    torchrun keeps its store across restarts, and in it the addresses of processes that are dead. Its count of restarts
    differs from one machine to the next, so it will not do as the name.
    """
    mark = uuid.uuid4().hex
    if not is_main():
        store.set(f"asks/{rank()}", mark)
        prefix = store.get(f"answer/{mark}").decode()
        store.add(f"agreed/{prefix}", 1)
        return prefix
    while store.add(f"agreed/{mark}", 0) < count() - 1:
        for other in range(1, count()):
            store.set(f"answer/{store.get(f'asks/{other}').decode()}", mark)
        time.sleep(0.02)
    return mark


def gather[T](value: T) -> list[T]:
    """Every process's value, in the order of their ranks."""
    if count() == 1:
        return [value]
    import torch.distributed as dist

    connect()
    values = [value] * count()
    dist.all_gather_object(values, value)
    return values


def on_main[T](action: Callable[[], T]) -> T:
    """Run `action` in the main process alone. All get its result, or its error."""
    if count() == 1:
        return action()
    outcome: T | UserError | None = None
    if is_main():
        try:
            outcome = action()
        except UserError as error:
            outcome = error
    outcome = gather(outcome)[0]
    if isinstance(outcome, UserError):
        raise outcome
    return outcome  # type: ignore[return-value]


def reduce(values: list[float], operation: str = "SUM") -> list[float]:
    """The sum, or the MAX, of each value over all processes."""
    if count() == 1:
        return values
    import torch
    import torch.distributed as dist

    connect()
    tensor = torch.tensor(values, dtype=torch.float64)
    dist.all_reduce(tensor, getattr(dist.ReduceOp, operation))
    return tensor.tolist()
