"""How much of the validation text a run can afford to score, if the user has not said."""

import math
import time

import torch
from torch import nn

from .. import processes
from ..devices import synchronize
from ..models.predictors import logits_of, multiplied_weights
from ..objectives.losses import cross_entropy, likeliest
from .base import overrides
from .resolution import Config, resolution

MAX_VALID_TOKENS = 2_000_000
_SHARE = 0.05  # of the training, for each of a run's five validations
# A validation of fewer operations than this takes a second or two on a laptop, and is never cut short.
_CHEAP_FLOPS = {"seconds": 2e11, "steps": 5e11}
_OUR_LOADERS = ("shuffled_valid_loader", "sequential_valid_loader")
_PASSES_IN_A_STEP = 3  # a training step takes as long as so many forward passes
_FEWEST_TOKENS = 2048
_SHORTEST_SECONDS = 0.3
_FLOPS_PER_LOGIT = 100  # what the softmax and the accuracy cost, as if they were matrix products


def affordable_valid_tokens(c: Config) -> int:
    """A run of so many seconds goes by this device's speed. Any other goes by counts, so that it repeats exactly."""
    r = resolution(c)
    text = r.dataset_in_use
    is_own = r.has_loss_hook or r.values["valid_loader"] not in _OUR_LOADERS
    if not text or is_own or r.is_loading or not isinstance(c.model, nn.Module):
        return MAX_VALID_TOKENS
    is_timed = c.max_seconds and processes.count() == 1
    cheap = _CHEAP_FLOPS["seconds" if is_timed else "steps"] / (
        2 * multiplied_weights(c.model) + _FLOPS_PER_LOGIT * c.n_tokens
    )
    n_valid = len(text.tokens("valid"))
    if n_valid <= cheap:
        return MAX_VALID_TOKENS
    by_steps = (c.max_steps or math.inf) * c.batch_size * c.seq_len
    n_trained = min(by_steps, (c.epochs or math.inf) * len(text.tokens("train")))
    affordable = max(_PASSES_IN_A_STEP * _SHARE * n_trained, cheap)
    if is_timed:
        affordable = min(affordable, max(_SHARE * c.max_seconds, _SHORTEST_SECONDS) * _scoring_speed(c))
    if 2 * affordable >= n_valid:  # the whole text's figure is worth more than a small saving
        return MAX_VALID_TOKENS
    return int(min(max(affordable, _FEWEST_TOKENS), MAX_VALID_TOKENS))


def planned_steps(c: Config) -> float:
    """Infinite for a run that only `max_seconds` ends."""
    return min((c.epochs or math.inf) * len(c.train_loader), c.max_steps or math.inf)


def thrifty_valid_every(c: Config, n_valid: int) -> int | None:
    """For a run of a grid: three validations, where the usual five would take over half as long as its training."""
    if c.max_seconds or c.valid_every or c.inner_iterations:
        return None
    n_steps = planned_steps(c)
    n_trained = n_steps * c.batch_size * resolution(c).data.row_length(c.seq_len)
    return math.ceil(n_steps / 3) if 5 * min(n_valid, c.valid_tokens) > _PASSES_IN_A_STEP * n_trained / 2 else None


def valid_batch_size(c: Config) -> int:
    size = c.batch_size if overrides(c, "step") else max(c.batch_size // c.accumulation_steps, 1)
    if not (resolution(c).choices.data.is_running_text and resolution(c).is_built_in):
        return size
    # In float32 and without gradients, half a batch takes no more memory than a training step. On a CPU, 2,048 tokens
    # are about the fastest, as long as their logits fit in the processor's cache.
    size = max(size // 2, 2048 // c.seq_len)
    return max(min(size, (1 << 22) // (c.n_tokens * c.seq_len)) if c.device.type == "cpu" else size, 1)


def _scoring_speed(c: Config) -> float:
    """In tokens a second."""
    length = c.seq_len if resolution(c).choices.data.is_running_text else min(c.seq_len, 64)
    data, was_training = torch.zeros(length, valid_batch_size(c), dtype=torch.long, device=c.device), c.model.training
    c.model.eval()
    with torch.no_grad():
        for _ in range(2):  # the first warms up
            start = time.perf_counter()
            logits = logits_of(c.model(data))
            cross_entropy(logits, likeliest(logits))
            synchronize(c.device)
    c.model.train(was_training)
    return data.numel() / (time.perf_counter() - start)
