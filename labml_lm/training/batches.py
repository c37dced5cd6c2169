"""The batch and the random state of each step. Both follow from the step's number, which makes a resume exact."""

import random
import zlib
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch

from ..errors import UserError
from ..text.loaders import Batch, Loader


def reseed(device: torch.device, *numbers: int, everywhere: bool = True) -> None:
    """Seed torch from some numbers and, for code that is not ours, Python and numpy too."""
    seed = zlib.crc32(repr(numbers).encode())
    torch.default_generator.manual_seed(seed)
    if device.type != "cpu":
        torch.get_device_module(device).manual_seed(seed)
    if everywhere:
        random.seed(seed)
        np.random.seed(seed)


def batches_from(step: int, loader: Any, seed: int) -> Iterator[Batch]:
    """The batches from a step on, without end. A user's loader is read from the start of that step's epoch."""
    epoch, start = divmod(step, len(loader))
    while True:
        yield from (
            loader.epoch(epoch, start)
            if isinstance(loader, Loader)
            else islice(_replayable(loader, seed, epoch), start, None)
        )
        epoch, start = epoch + 1, 0


def _replayable(loader: Any, seed: int, epoch: int) -> Iterator[Batch]:
    reseed(torch.device("cpu"), seed, epoch)
    batches = iter(loader)
    for index in range(len(loader)):
        reseed(torch.device("cpu"), seed, epoch, index, -1)
        if (batch := next(batches, None)) is None:
            raise UserError(f"The train_loader's length is {len(loader)}, but it ended after {index} batches.")
        yield batch
