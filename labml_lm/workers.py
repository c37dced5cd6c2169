"""Ways to run work beside the main thread. Nothing that they start outlives its use."""

import os
import pickle
import signal
import subprocess
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, suppress
from functools import partial
from itertools import chain
from queue import SimpleQueue
from types import ModuleType
from typing import Any

SERIAL_CHARACTERS = 1 << 23  # a shorter text is done before the workers would have started
_MAX_WORKERS = 16  # this process cannot take in the results of more


def in_turns[T](jobs: Iterable[Callable[[], T]], n_threads: int = 2) -> Iterator[T]:
    """Each job's result, in order. While one waits for a library that uses all cores, the next runs its Python."""
    with ThreadPoolExecutor(n_threads) as pool:
        running: deque[Future[T]] = deque()
        for job in jobs:
            running.append(pool.submit(job))
            if len(running) > n_threads:
                yield running.popleft().result()
        yield from (future.result() for future in running)


def in_background[T](job: Callable[[], T]) -> Future[T]:
    """In a thread that, unlike a pool's, does not keep the process from ending."""
    outcome: Future[T] = Future()

    def run() -> None:
        try:
            outcome.set_result(job())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return outcome


def interruptibly[T](job: Callable[[], T]) -> T:
    """The result of a long call into a library. It runs in a thread, so that Ctrl-C need not wait for it."""
    outcome = in_background(job)
    while not outcome.done():
        wait([outcome], 0.1)  # on Windows, a wait with no time limit cannot be interrupted
    return outcome.result()


class Worker:
    """Another Python process, which holds one object and calls its methods.

    Unlike multiprocessing's, it does not run the user's script again, and it ends with its pipe even after `kill -9`.
    """

    def __init__(self, make: Callable[[], Any]) -> None:
        start = f"import sys; sys.path[:] = {sys.path!a}; from {__name__} import serve; serve()"
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", start], stdin=subprocess.PIPE, stdout=subprocess.PIPE
        )
        self._lock = threading.Lock()
        self.close = weakref.finalize(self, _end, self._process)
        self._send(make)

    def _send(self, message: Any) -> None:
        assert self._process.stdin
        pickle.dump(message, self._process.stdin, pickle.HIGHEST_PROTOCOL)
        self._process.stdin.flush()

    def call(self, method: str, *arguments: Any) -> Any:
        assert self._process.stdout
        with self._lock:
            try:
                self._send((method, arguments))
                has_failed, result = pickle.load(self._process.stdout)
            except BaseException as error:
                self.close()  # half a message may be left in the pipe
                if isinstance(error, EOFError | OSError | ValueError):
                    raise ChildProcessError("A worker process has ended. It may have run out of memory.") from None
                raise
        if has_failed:
            raise result
        return result


def pickled_with_code(value: Any, is_sent: Callable[[ModuleType], bool] = lambda module: False) -> bytes:
    """With the code that another process cannot import, as a notebook's or `--user-module`'s, and what `is_sent`."""
    import cloudpickle

    named = [each for name, each in list(sys.modules.items()) if getattr(each, "__dict__", {}).get("__name__") == name]
    modules = [module for module in named if "_is_user_module" in vars(module) or is_sent(module)]
    with ExitStack() as stack:
        for module in modules:
            cloudpickle.register_pickle_by_value(module)
            stack.callback(cloudpickle.unregister_pickle_by_value, module)
        return cloudpickle.dumps(value)


def _end(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    with suppress(OSError), process:  # which closes its pipes, and waits for it
        pass


def serve() -> None:
    """A worker's life."""
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent
    answers, sys.stdout = sys.stdout.buffer, sys.stderr
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        make, held = pickle.load(sys.stdin.buffer), None
        while True:
            method, arguments = pickle.load(sys.stdin.buffer)
            try:
                held = make() if held is None else held
                answer = False, getattr(held, method)(*arguments)
            except Exception as error:
                answer = True, error
            pickle.dump(answer, answers, pickle.HIGHEST_PROTOCOL)
            answers.flush()
    os._exit(0)  # without flushing to a parent that has gone


def in_parallel[T](function: Callable[[str], T], blocks: Iterable[str]) -> Iterator[T]:
    """`map` in several processes, for work that holds Python's lock."""
    blocks, length = iter(blocks), 0
    n_cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for block in blocks:
        if (length := length + len(block)) > SERIAL_CHARACTERS and n_cores > 1:
            break
        yield function(block)
    else:
        return
    idle: SimpleQueue[Worker] = SimpleQueue()

    def work(text: str) -> T:
        worker = idle.get()
        try:
            return worker.call("__call__", text)
        finally:
            idle.put(worker)

    with ExitStack() as stack:
        for _ in range(n_workers := min(n_cores, _MAX_WORKERS)):
            idle.put(stack.enter_context(closing(Worker(partial(partial, function)))))
        yield from in_turns((partial(work, text) for text in chain([block], blocks)), 2 * n_workers)
