"""A config's forward pass, with the short cuts that its model, its loss and its hooks allow."""

from dataclasses import replace

from torch import nn

from .. import processes
from ..models.predictors import has_own_code
from ..models.transformer import Transformer
from ..objectives.losses import CrossEntropyLoss
from ..training.sampled_softmax import RaggedSampledSoftmax, SampledSoftmax
from ..training.step import ChunkedForward, Forward
from .base import is_ours, overrides
from .hooks import Accuracy
from .resolution import Config, resolution


def has_plain_loss(c: Config) -> bool:
    return isinstance(c.loss_func, CrossEntropyLoss) and not resolution(c).has_loss_hook


def can_be_replayed(c: Config) -> bool:
    """Whether CUDA graphs suit the run. They would miss what a user's code does in a step, or changes between two."""
    r = resolution(c)
    if c.device.type != "cuda" or processes.count() > 1 or c.compile is not None or c.activation_checkpointing:
        return False
    is_all_ours = r.choices.model_kind == "transformer" and has_plain_loss(c) and not has_own_code(c.model)
    has_hooks = c.callbacks or any(overrides(c, name) for name in ("init", "other_metrics", "sample"))
    return is_all_ours and is_ours(type(c.objective)) and isinstance(c.accuracy, Accuracy) and not has_hooks


def forward_of(c: Config) -> Forward:
    if (r := resolution(c)).forward is None:
        r.forward = _forward(c)
    return r.forward


def _forward(c: Config) -> Forward:
    choices, model = resolution(c).choices, c.model
    is_ragged = not choices.data.is_running_text
    plain = Forward(model, c.objective, c.loss_func, is_padded=is_ragged and not choices.objective.is_causal)
    if overrides(c, "other_metrics") or not has_plain_loss(c):  # they get every logit
        return plain
    has_our_accuracy = isinstance(c.accuracy, Accuracy)
    if choices.is_from_transformers and model.stages and has_our_accuracy:
        sampled = _sampled_softmax(c) if choices.model_kind == "llama" else None
        return ChunkedForward(model, c.objective, skips_unscored=is_ragged, sampled=sampled)
    if type(model).forward is not Transformer.forward:
        return plain
    # Half of a pair or of a masked text has no target, and needs no logits. A GPU would stall to find which.
    is_masked = not choices.objective.scores_every_position
    can_sample = has_our_accuracy and type(model).logits is Transformer.logits and not is_masked
    skips_unscored = (is_ragged or is_masked) and c.device.type == "cpu"
    return replace(plain, skips_unscored=skips_unscored, sampled=_sampled_softmax(c) if can_sample else None)


def _sampled_softmax(c: Config) -> SampledSoftmax | None:
    """It reads the head's weights and not its outputs, so the head must be a plain one."""
    r, head = resolution(c), c.model.head
    is_plain = type(head) is nn.Linear and head.bias is None
    if not (r.dataset_in_use and is_plain and 0 < 2 * c.sampled_softmax < head.out_features):
        return None
    kind = SampledSoftmax if r.data.is_running_text else RaggedSampledSoftmax
    return kind(c.model, head.out_features, c.sampled_softmax, r.data.some_targets)
