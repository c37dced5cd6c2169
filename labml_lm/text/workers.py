"""Ways to keep all cores busy with a long text."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")

BATCH_CHARACTERS = 1 << 23  # a shorter text is done before the workers would have started
_MAX_WORKERS = 16  # this process cannot take in the results of more


def in_turns(jobs: Iterable[Callable[[], T]]) -> Iterator[T]:
    """Each job's result, in order. While one waits for a library that uses all cores, the next runs its Python."""
    with ThreadPoolExecutor(2) as pool:
        running: deque[Future[T]] = deque()
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) > 2:
                yield running.popleft().result()
        yield from (own.result() for own in running)


def interruptibly(job: Callable[[], T]) -> T:
    """The result of a long call into a library. It runs in a thread, so that Ctrl-C need not wait for it."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)

    thread = threading.Thread(target=run, daemon=True)  # unlike a pool's, it does not keep the process from ending
    thread.start()
    while thread.is_alive():
        thread.join(0.1)  # on Windows, a wait with no time limit cannot be interrupted
    return outcome.result()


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
    """`map` in several processes, for work that holds Python's lock."""
    batches = _batches(blocks)
    yield from map(function, next(batches, ()))
    for batch in batches:
        import joblib  # unlike multiprocessing's, its workers do not run the user's script again

        run = joblib.Parallel(min(joblib.cpu_count(), _MAX_WORKERS), return_as="generator")
        yield from run(joblib.delayed(function)(block) for block in batch)
