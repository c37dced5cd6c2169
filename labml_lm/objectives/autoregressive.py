"""Predict each token from those before it."""

from collections.abc import Sequence

from torch import Tensor

from ..decoding.left_to_right import LeftToRight
from ..scoring.evaluation import Evaluator
from ..text.loaders import Batch
from ..text.pairs import PairTable
from .base import LossFunction, Objective


class Autoregressive(Objective):
    name = "autoregressive"
    is_causal = True
    loss_is_upper_bound = False
    scores_every_position = True
    tokens_needed = epochs_for_one = 1.0
    unused_keys = {  # noqa: RUF012
        "the objective is not diffusion": (
            "ngram_lookahead", "mask_skew", "samples.steps", "samples.num_restored", "samples.restore_length",
        )
    }  # fmt: skip
    generator, evaluator, pair_table = LeftToRight, Evaluator, PairTable

    def prepare(self, batch: Batch, seed: Sequence[int], first_row: int | None = None) -> Batch:
        return batch

    def loss(self, logits: Tensor, task: Batch, where: Tensor | slice, loss_func: LossFunction) -> Tensor:
        return loss_func(logits, task[1][where])

    def counted(self, task: Batch) -> Tensor:
        return task[1] >= 0

    def scored_tokens(self, batch: Batch) -> Tensor:
        return batch[1][batch[1] >= 0]
