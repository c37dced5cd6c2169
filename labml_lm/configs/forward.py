"""A config's forward pass, with the short cuts that its model, its loss and its hooks allow."""

from torch import nn

from ..models.transformer import Transformer
from ..objectives.losses import CrossEntropyLoss
from ..training.sampled_softmax import SampledSoftmax
from ..training.step import ChunkedForward, Forward
from .base import overrides
from .hooks import Accuracy
from .resolution import Config, resolution


def has_plain_loss(c: Config) -> bool:
    return isinstance(c.loss_func, CrossEntropyLoss) and not resolution(c).has_loss_hook


def forward_of(c: Config) -> Forward:
    if (r := resolution(c)).forward is None:
        choices = r.choices
        is_ragged = not choices.data.is_running_text
        # Half of a pair or of a masked text has no target, and needs no logits. A GPU would stall to find which.
        is_sparse = is_ragged or not choices.objective.scores_every_position
        needs_all_logits = overrides(c, "other_metrics") or not has_plain_loss(c)
        has_our_accuracy, stages = isinstance(c.accuracy, Accuracy), getattr(c.model, "stages", None)
        can_skip = (
            type(c.model).forward is Transformer.forward or choices.model_kind == "llama"
        ) and not needs_all_logits
        skips_unscored, is_padded = is_sparse and c.device.type == "cpu", is_ragged and not choices.objective.is_causal
        sampled = _sampled_softmax(c) if can_skip and has_our_accuracy and not is_sparse else None
        if choices.is_from_transformers and stages and has_our_accuracy and not needs_all_logits:
            r.forward = ChunkedForward(c.model, c.objective, skips_unscored=is_ragged, sampled=sampled)
        else:
            r.forward = Forward(c.model, c.objective, c.loss_func, is_padded, can_skip and skips_unscored, sampled)
    return r.forward


def _sampled_softmax(c: Config) -> SampledSoftmax | None:
    """It reads the head's weights and not its outputs, so the head must be ours."""
    head, text = c.model.head, resolution(c).dataset_in_use
    is_ours = resolution(c).choices.model_kind == "llama" or type(c.model).logits is Transformer.logits
    if not (text and is_ours and type(head) is nn.Linear and head.bias is None):
        return None
    if not 0 < 2 * c.sampled_softmax < head.out_features:
        return None
    return SampledSoftmax(c.model, head.out_features, c.sampled_softmax, text.tokens("train"))
