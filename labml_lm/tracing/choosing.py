"""When a loaded model gets its traced step."""

import time
from concurrent.futures import Future
from contextlib import suppress
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor, nn

from ..console import say
from ..devices import machine_memory
from ..errors import UserError, import_extra
from ..models.interface import PLAIN, Predictor, View
from ..workers import in_background
from . import graphs
from .graphs import Graphs, Untraceable
from .predictor import Traced

_MAX_BYTES = 4e9  # of weights. Past this, reading them takes all the time, and the calls do not count.
# What each stage costs on a laptop, in seconds. It starts once the plain pass has taken as long.
LOADING_SECONDS, _LOADING_SECONDS_PER_GB = 1.0, 4.0
TRACING_SECONDS, _TRACING_SECONDS_PER_MODULE = 8.0, 0.13


class WhenItPays(Traced):
    """Nobody knows how much will be decoded. So it goes by the time spent so far, and never waits for tracing."""

    def __init__(self, plain: Predictor, n_bytes: int, n_modules: int) -> None:
        super().__init__(plain)
        self.spent, self.loading_at = 0.0, LOADING_SECONDS + _LOADING_SECONDS_PER_GB * n_bytes / 1e9
        self.tracing_at = TRACING_SECONDS + _TRACING_SECONDS_PER_MODULE * n_modules
        self.is_settled = self.has_looked = False
        self.tracing: Future[Graphs] | None = None

    def read(self, tokens: Tensor, cache: Any = None, view: View = PLAIN) -> Tensor:
        if self.is_settled or cache is None or tokens.shape[1] > 1:
            return super().read(tokens, cache, view)
        if self.spent >= self.loading_at:
            self._go_on()
        start = time.perf_counter()
        states = super().read(tokens, cache, view)
        self.spent += 0 if cache.stays_plain else time.perf_counter() - start
        return states

    def _go_on(self) -> None:
        try:
            found = None if self.has_looked else graphs.cached(self.skeleton)
            self.has_looked = True
            if not found and not self.tracing and self.spent >= self.tracing_at:
                self.tracing = in_background(lambda: graphs.traced(self.skeleton))
            if found := found or (self.tracing.result() if self.tracing and self.tracing.done() else None):
                self.is_settled = True
                self.start(found)
        except Exception:  # a user's part may resist even being copied
            self.is_settled = True

    def __getstate__(self) -> dict[str, Any]:
        return super().__getstate__() | {"tracing": None}

    def module(self) -> nn.Module:
        self.is_settled = True
        return super().module()


def _obstacle(plain: Predictor) -> str | None:
    if plain.device.type != "cpu":
        return "that runs on a CPU alone"
    if any(parameter.dtype != torch.float32 for parameter in plain.module().parameters()):
        return "that is made from float32 weights"
    return None if plain.traces else "this kind of model does not trace"


def require_extra() -> None:
    for library in graphs.LIBRARIES:
        if not find_spec(library):
            import_extra(library, "onnx")


def graphs_of(model: Traced) -> Graphs:
    """At once, however long that takes."""
    require_extra()
    if obstacle := _obstacle(model.plain):
        raise Untraceable(obstacle)
    with suppress(Untraceable):  # whatever stood in the way may have gone
        if found := graphs.cached(model.skeleton):
            return found
    say("Tracing the model. That is needed once for each shape of model, and may take a minute.")
    return graphs.traced(model.skeleton)


def with_traced_step(plain: Predictor, n_bytes: int, is_traced: bool | None, is_int8: bool) -> Predictor:
    """`is_traced` is the user's choice. By default, the step is used when it pays, and if it works."""
    if is_traced or is_int8:
        try:
            (model := Traced(plain)).start(graphs_of(model), is_int8)
        except Untraceable as error:
            raise UserError(
                f"{'precision=int8' if is_int8 else 'traced'} needs a traced step, and cannot have one: {error}."
            ) from None
        return model
    fits = n_bytes <= min(_MAX_BYTES, machine_memory() / 8)  # ONNX Runtime has a copy of the weights
    if is_traced is None and fits and not _obstacle(plain) and all(map(find_spec, graphs.LIBRARIES)):
        n_modules = sum(not list(layer.children()) for layer in plain.module().modules())
        return WhenItPays(plain, n_bytes, n_modules)
    return plain
