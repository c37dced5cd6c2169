"""A causal Hugging Face model in two stages for training, so that its logits need never be held all at once."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from .. import processes
from .head import Head
from .unpadding import ATTENTION, PrefixTree


class Stages:
    """Families differ in ways that no config tells, so `of` tries each short cut on a few tokens."""

    def __init__(self, inner: Any, head: Head) -> None:
        self.inner, self.logits = inner, head.logits
        self.longest_tree = 0.0  # the longest rows that can be read as a `PrefixTree`

    @classmethod
    def of(cls, inner: Any) -> Stages | None:
        """The model must be without dropout for now. None if its body and its output layer do not come apart."""
        tokens = torch.tensor([[1, 2, 0, 1, 1], [1, 2, 1, 0, 2], [0, 0, 2, 1, 2]], device=inner.device)
        stages = cls(inner, head := Head(inner, partial(inner, tokens, use_cache=False)))

        def agrees(wanted: Tensor | None) -> bool:
            with torch.no_grad(), suppress(Exception):  # each family fails in its own way
                expected = head.probed.transpose(0, 1)[slice(None) if wanted is None else wanted]
                return bool((stages.states(tokens.T, wanted) - expected).norm() <= 1e-4 * expected.norm())
            return False

        if not (head.is_apart and agrees(None)):
            return None
        if inner.config._attn_implementation == "sdpa":
            config, inner.config._attn_implementation = inner.config.get_text_config(), ATTENTION
            spans = [getattr(config, name, None) for name in ("sliding_window", "attention_chunk_size")]
            stages.longest_tree = min(filter(None, spans), default=torch.inf)
            if not agrees(tokens.T > 0):
                stages.longest_tree, inner.config._attn_implementation = 0, "sdpa"
        return stages

    def states(self, data: Tensor, only: Tensor | None) -> Tensor:
        """`[T, B, D]` for ids `[T, B]`, or `[N, D]` for the positions where `only` is true."""
        with self._sparing_embedding():
            if only is None or len(data) > self.longest_tree:
                states = self.inner.base_model(input_ids=data.T, use_cache=False)[0].transpose(0, 1)
                return states if only is None else states[only]
            tree = PrefixTree.of(data.T, only.T)
            states = self.inner.base_model(**tree.inputs(self.inner.dtype), use_cache=False)[0][0]
        return states.index_select(0, tree.nodes.T[only[: tree.nodes.shape[1]]])

    @contextmanager
    def _sparing_embedding(self) -> Iterator[None]:
        """A tied embedding adds its few rows to the output layer's gradient, and needs no whole one of its own."""
        embedding, head = self.inner.get_input_embeddings(), self.inner.get_output_embeddings()
        embedding.sparse = embedding.weight is head.weight and head.weight.is_cpu and processes.count() == 1
        try:
            yield
        finally:
            embedding.sparse = False
