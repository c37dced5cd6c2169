"""Work on a long text in several processes, where Python's lock would keep threads to one core."""

from collections.abc import Callable, Iterable, Iterator
from typing import TypeVar

T = TypeVar("T")

BATCH_CHARACTERS = 1 << 23  # a shorter text is done before the workers would have started
_MAX_WORKERS = 16  # this process cannot take in the results of more


def _batches(blocks: Iterable[str]) -> Iterator[list[str]]:
    batch, length = [], 0
    for block in blocks:
        batch.append(block)
        if (length := length + len(block)) >= BATCH_CHARACTERS:
            yield batch
            batch, length = [], 0
    if batch:
        yield batch


def in_parallel(function: Callable[[str], T], blocks: Iterable[str]) -> Iterator[T]:
    """`map`, holding a batch of blocks at a time."""
    batches = _batches(blocks)
    yield from map(function, next(batches, ()))
    for batch in batches:
        import joblib  # unlike multiprocessing's, its workers do not run the user's script again

        run = joblib.Parallel(min(joblib.cpu_count(), _MAX_WORKERS), return_as="generator")
        yield from run(joblib.delayed(function)(block) for block in batch)
