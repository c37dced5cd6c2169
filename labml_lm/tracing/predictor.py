"""The next-token interface with a traced step behind it, and the choice of when to use that."""

import threading
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from ..devices import one_thread
from ..errors import UserError, cause_of
from ..models.interface import PLAIN, Cache, Predictor, View
from .fixed_cache import FixedCache
from .graphs import Graphs, Untraceable
from .skeleton import Skeleton

if TYPE_CHECKING:
    from .sessions import Session

_TOLERANCES = 2e-4, 0.5  # in float32 and in int8: the expected error of a log-probability, after random tokens


@dataclass
class _Transcript:
    """What has been read, and its KV cache in either form. To change the form, the tokens are read again."""

    sources: list[list[int]] | None
    tokens: np.ndarray | None = None  # [B, S], with −1 for padding
    cache: Any = None
    stays_plain: bool = False  # after a mask or positions of the caller's own, which the tokens do not tell

    def select(self, rows: Tensor) -> _Transcript:
        cache = self.cache and self.cache.select(rows.numpy() if isinstance(self.cache, FixedCache) else rows)
        return self.with_rows(rows.tolist(), cache)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"cache": None} if isinstance(self.cache, FixedCache) else {})

    def with_rows(self, rows: list[int], cache: Any) -> _Transcript:
        tokens, sources = None if self.tokens is None else self.tokens[rows], self.sources
        return _Transcript(sources and [sources[i] for i in rows], tokens, cache, self.stays_plain)

    def shared(self, first: int, second: int) -> int | None:
        """How many tokens two rows begin alike with, or None if their sources differ."""
        assert self.tokens is not None
        if self.sources and self.sources[first] is not self.sources[second]:
            return None
        return int((self.tokens[first] != self.tokens[second]).argmax())

    def add(self, tokens: np.ndarray, real: np.ndarray | None) -> None:
        tokens = tokens.copy() if real is None else np.where(real[:, -tokens.shape[1] :], tokens, -1)
        self.tokens = tokens if self.tokens is None else np.concatenate([self.tokens, tokens], 1)


class Traced(Predictor):
    """It runs the plain pass until it has `sessions`, and for all that they cannot do, such as a caller's own mask."""

    def __init__(self, plain: Predictor) -> None:
        self._resemble(plain)
        self._plain, self.takes_masks = plain, plain.takes_masks
        self.allows_inference_mode = plain.allows_inference_mode
        self.sessions: dict[str, Session] = {}
        self.is_int8 = self._used_step = False

    @property
    def plain(self) -> Predictor:
        return self._plain

    def __getstate__(self) -> dict[str, Any]:
        """Sessions cannot be copied, so a copy in float32 runs the plain pass."""
        state = {name: value for name, value in vars(self).items() if name != "skeleton"}
        return state if self.is_int8 else state | {"sessions": {}}

    @cached_property
    def skeleton(self) -> Skeleton:
        return Skeleton(self.plain)

    def start(self, found: Graphs, is_int8: bool = False) -> None:
        """From now on use these graphs, if they give what the plain pass does."""
        from . import int8
        from .sessions import Session, as_it_is

        try:
            for name, graph in found.items():
                rewrite = int8.rewrite_for(name, self.has_encoder) if is_int8 else as_it_is
                self.sessions[name] = Session(graph, self.skeleton.weights, rewrite)
            ours, exact = (_probe(each, self.plain.has_own_code) for each in (self, self.plain))
            if not (error := float((exact.exp() * (ours - exact).abs()).sum(-1).mean())) <= _TOLERANCES[is_int8]:
                raise Untraceable(f"the traced log-probabilities are {error:.2g} off those of the plain pass")
        except Exception as error:
            self.sessions = {}
            raise Untraceable(cause_of(error)) from None
        self.is_int8 = is_int8

    def new_cache(self, sources: list[list[int]] | None = None) -> Cache:
        return _Transcript(sources)

    def _prepared(self, past: _Transcript, n_rows: int, is_traced: bool) -> Any:
        """A transcript's KV cache in the wanted form."""
        if past.cache is not None and isinstance(past.cache, FixedCache) == is_traced:
            return past.cache
        past.cache = self._fixed_cache(past.sources, n_rows) if is_traced else self.plain.new_cache(past.sources)
        if past.tokens is not None:
            tokens, real = past.tokens.clip(0), past.tokens >= 0
            if is_traced:
                past.cache.read(tokens, real)
            else:
                view = PLAIN if real.all() else View(torch.from_numpy(real))
                self.plain.read(torch.from_numpy(tokens), past.cache, view)
        return past.cache

    def _fixed_cache(self, sources: list[list[int]] | None, n_rows: int) -> FixedCache:
        encoded = {}
        if encoder := self.sessions.get("encoder"):
            tokens, real = self.plain.source_tokens(sources)
            encoded = dict(zip(encoder.outputs, encoder(tokens=tokens.numpy(), real=real.numpy()), strict=True))
        return FixedCache.empty(self.sessions["step"], n_rows, encoded)

    def read(self, tokens: Tensor, cache: Any = None, view: View = PLAIN) -> Tensor:
        self.check_view(view)
        past = cache or _Transcript(None, stays_plain=not self.is_int8)  # without a cache, torch is as fast
        if view is not PLAIN:
            is_own = view.mask is not None or view.positions is not None or view.bias is not None
            # A user's part may need positions that leave out the padding, and the traced step has none.
            past.stays_plain |= is_own or (view.real is not None and self.plain.has_own_code)
        self._used_step = is_traced = bool(self.sessions) and not past.stays_plain
        if cache is None and not is_traced:
            return self.plain.read(tokens, None, view)
        ids, real = tokens.numpy(), None if view.real is None else view.real.numpy()
        inner = self._prepared(past, len(ids), is_traced)
        past.add(ids, real)
        return torch.from_numpy(inner.read(ids, real)) if is_traced else self.plain.read(tokens, inner, view)

    def read_with_keys(self, kind: str, tokens: Tensor, cache: Any = None, view: View = PLAIN) -> tuple[Tensor, Tensor]:
        self._used_step = False
        if cache:
            cache.stays_plain = True
        return self.plain.read_with_keys(kind, tokens, cache and self._prepared(cache, len(tokens), False), view)

    def logits(self, states: Tensor) -> Tensor:
        if not (self._used_step and self.sessions and len(states)):
            return self.plain.logits(states)
        return torch.from_numpy(self.sessions["head"](states=states.numpy()[None])[0][0])

    def choosing(self) -> AbstractContextManager[Any]:
        """After their work, torch's threads would spin for some milliseconds on the cores that the step needs."""
        return (
            one_thread() if self._used_step and threading.current_thread() is threading.main_thread() else nullcontext()
        )

    def reorder(self, cache: Any, rows: list[int]) -> Cache:
        if not isinstance(cache.cache, FixedCache) or len(rows) > len(cache.tokens):
            return super().reorder(cache, rows)
        cache.cache.reorder(rows, cache.shared)
        return cache.with_rows(rows, cache.cache)

    def attention(self, tokens: Tensor, sources: list[list[int]] | None = None) -> dict[int, Tensor]:
        return self.plain.attention(tokens, sources)

    def module(self) -> nn.Module:
        """The caller may change it, which the graphs would not follow."""
        if self.is_int8:
            raise UserError("With precision=int8, the model is not a torch module. Load it in float32.")
        self.sessions = {}
        return self.plain.module()


def _probe(predictor: Predictor, has_own_code: bool) -> Tensor:
    """Log-probabilities from a prompt, single tokens and a change of rows, as decoding has them.

    A user's part may do anything at any length, so it is tried up to the end of the window.
    """
    length, is_padded = max(predictor.window * has_own_code, 8), predictor.takes_masks and not has_own_code
    tokens = torch.randint(predictor.n_tokens, (2, length), generator=torch.Generator().manual_seed(0))
    real = torch.arange(length) >= torch.tensor([[0], [2]])
    with predictor.inference():
        cache, found = predictor.new_cache([[5, 1, 4], [3]] if predictor.has_encoder else None), []
        for start, end in pairwise([0, 4, 5, length - 1, length]):
            states = predictor.read(tokens[:, start:end], cache, View(real[:, :end]) if is_padded else PLAIN)
            found.append(predictor.log_probs(states[:, -1]))
            if end == 5:
                cache, real = cache.select(torch.tensor([1, 0])), real.flip(0)
    return torch.cat(found)
