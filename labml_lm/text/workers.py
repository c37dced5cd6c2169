"""Work on a long text in several processes, where Python's lock would keep threads to one core."""

from collections.abc import Callable, Iterable, Iterator
from itertools import chain, islice
from typing import TypeVar

T = TypeVar("T")

BLOCKS_ALONE = 16  # a shorter text is done before the workers would have started
_MAX_WORKERS = 16  # this process cannot take in the results of more


def in_parallel(function: Callable[[str], T], blocks: Iterable[str]) -> Iterator[T]:
    """`map`, holding a few blocks for each core at a time."""
    blocks = iter(blocks)
    yield from map(function, islice(blocks, BLOCKS_ALONE))
    if (first := next(blocks, None)) is None:
        return
    import joblib  # unlike multiprocessing's, its workers do not run the user's script again

    blocks, n_workers = chain([first], blocks), min(joblib.cpu_count(), _MAX_WORKERS)
    with joblib.Parallel(n_workers, return_as="generator", batch_size=1) as run:
        while batch := list(islice(blocks, 8 * n_workers)):
            yield from run(joblib.delayed(function)(block) for block in batch)
