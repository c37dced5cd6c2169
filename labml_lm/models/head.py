"""A transformers model in two stages: all before its output layer, and that layer with what follows it."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor

from .interface import on_input


class _Reached(Exception):
    """Ends a forward pass at the output layer, and carries that layer's input."""


def _stop(states: Tensor) -> None:
    raise _Reached(states)


class Head:
    """After its output layer a model may add a bias (BART), scale (Cohere, Granite) or cap (Gemma) its logits.

    `probe` runs the model on a few tokens. If the two stages do not give its logits, the first stage is all of it.
    """

    def __init__(self, model: Any, probe: Callable[[], Any]) -> None:
        config = model.config.get_text_config()
        self.model, self.cap = model, getattr(config, "final_logit_softcapping", None)
        self.scale = (getattr(config, "logit_scale", None) or 1) / (getattr(config, "logits_scaling", None) or 1)
        layer, seen = model.get_output_embeddings(), list[Tensor]()
        with torch.no_grad(), nullcontext() if layer is None else on_input(layer, seen.append):
            logits = probe().logits
            self.is_apart = bool(seen) and _agree(self._second_stage(seen[0]), logits)
        self.probed = seen[0] if self.is_apart else logits  # the first stage's output for the probe

    def _second_stage(self, states: Tensor) -> Tensor:
        logits = self.model.get_output_embeddings()(states)
        if (bias := getattr(self.model, "final_logits_bias", None)) is not None:
            logits = logits + bias
        logits = logits if self.scale == 1 else logits * self.scale
        return (logits / self.cap).tanh() * self.cap if self.cap else logits

    def states(self, *arguments: Any, **keywords: Any) -> Tensor:
        """The first stage, for the model's own arguments."""
        if not self.is_apart:
            return self.model(*arguments, **keywords).logits
        if torch.compiler.is_exporting():  # a trace cannot be cut short, but it drops what its result does not need
            with on_input(self.model.get_output_embeddings(), (seen := list[Tensor]()).append):
                self.model(*arguments, **keywords)
            return seen[0]
        with on_input(self.model.get_output_embeddings(), _stop):
            try:
                self.model(*arguments, **keywords)
            except _Reached as reached:
                return reached.args[0]
        raise AssertionError("The model has not run its output layer.")

    def logits(self, states: Tensor) -> Tensor:
        return self._second_stage(states) if self.is_apart else states


def _agree(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and torch.allclose(first.float(), second.float(), atol=1e-5)
