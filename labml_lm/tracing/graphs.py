"""Getting a model's graphs: from the graph cache, or from a process that traces them."""

import os
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from pathlib import Path

import torch

from ..errors import UserError, cause_of
from ..fingerprint import is_users
from ..storage import read_tensors, user_cache, write_tensors
from ..workers import Worker, pickled_with_code
from .skeleton import Skeleton

Graphs = dict[str, bytes]  # `tracer.py` describes them
LIBRARIES = ("onnx", "onnxruntime", "onnxscript")


class Untraceable(UserError):
    """The plain pass must do."""


def _path(skeleton: Skeleton) -> Path:
    return user_cache() / "graphs" / f"{skeleton.key}.safetensors"


def cached(skeleton: Skeleton) -> Graphs | None:
    """The cache also remembers that a model does not trace."""
    try:
        tensors, header = read_tensors(_path(skeleton))
    except UserError:
        return None
    if header["failure"]:
        raise Untraceable(header["failure"])
    return {name: tensor.numpy().tobytes() for name, tensor in tensors.items()}


def _tracer() -> Callable[[bytes], Graphs | str]:
    """In the worker, whose libraries have much to say."""
    with open(os.devnull, "wb") as nowhere:
        os.dup2(nowhere.fileno(), sys.stderr.fileno())
    torch.set_num_threads(1)
    from .tracer import trace

    return trace


def traced(skeleton: Skeleton) -> Graphs:
    """This takes seconds, and for a deep model a minute. Another thread can go on decoding meanwhile."""
    try:
        with closing(Worker(_tracer)) as worker:
            # The user's code goes as it is in memory, which the key is made from. Its file may have changed since.
            found = worker.call("__call__", pickled_with_code(skeleton.predictor, is_users))
    except Exception as error:
        raise Untraceable(cause_of(error)) from None
    graphs, failure = ({}, found) if isinstance(found, str) else (found, None)
    with suppress(UserError):  # without the cache, the next process traces again
        tensors = {name: torch.frombuffer(bytearray(graph), dtype=torch.uint8) for name, graph in graphs.items()}
        write_tensors(_path(skeleton), tensors, {"failure": failure})
    if failure:
        raise Untraceable(failure)
    return graphs
