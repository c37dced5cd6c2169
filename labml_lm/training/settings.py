"""The plain values that a trainer runs on."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from ..devices import CPU
from .rates import Schedule, constant


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """The first fields are the config's keys of the same names. `labml-lm options` explains them."""

    epochs: float | None = None
    max_steps: int | None = None
    max_seconds: float | None = None
    stop_after_steps: int | None = None
    schedule: Schedule = constant
    accumulation_steps: int = 1
    grad_norm_clip: float | None = None
    seed: int = 0
    device: torch.device = CPU
    valid_every: int | None = None
    inner_iterations: int | None = None
    log_every: int = 10
    save_every: int | None = None
    is_save_models: bool = True
    writers: Sequence[str] = ()

    dtype: torch.dtype = torch.float32
    peak_rates: Sequence[Any] | None = None  # each group's, as the optimizer was made, if a hook has run since
    compiling: Literal["no", "if it works", "required"] = "no"
    has_cuda_graphs: bool = False
    runs_own_code: bool = True  # a user's model or hook may leave parameters unused, or draw from Python and numpy
    validation_keys: Mapping[str, Any] | None = None  # all that the validation loss depends on, if that is known
    probe_shape: tuple[int, int] | None = None  # for a user's model: the vocabulary and length to store outputs for
    base: Mapping[str, str] | None = None  # with LoRA: the model and the revision that the adapters are for
    is_trained_already: bool = False  # then it is validated before the first step too
    checks_code: bool = False  # whether the model must give the outputs that its checkpoint has
    repeated_share: float = 0.0  # of the validation text: what the training text holds word for word
