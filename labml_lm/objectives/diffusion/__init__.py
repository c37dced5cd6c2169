"""Masked diffusion (Sahoo et al., 2024; Shi et al., 2024): restore tokens that were each hidden with a probability p.

The expected sum of the hidden tokens' losses, weighted by 1/p, is the negative evidence lower bound (ELBO), and so an
upper bound on the negative log-likelihood.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from torch import Tensor

from ...text.cache import Tokens
from ...text.loaders import Batch
from ...text.tokenizers import Tokenizer
from ..base import Example, LossFunction, Objective
from ..losses import token_losses
from .elbo import ElboEvaluator
from .masking import CanvasTable, mask_batch, needs_left_to_right, unsoftened
from .restoring import restorations
from .unmasking import Unmasking


class Diffusion(Objective):
    name = "diffusion"
    is_causal = False
    loss_is_upper_bound = True
    scores_every_position = False
    tokens_needed, epochs_for_one = 1.5, 4.0
    shows_greedy_sample = False  # with nothing around it, every slot's likeliest token is a space
    generator, evaluator, pair_table = Unmasking, ElboEvaluator, CanvasTable

    mask_id: int

    def __init__(self, mask_id: int) -> None:
        self.mask_id = mask_id

    @staticmethod
    def adapt(recipe: dict[str, Any]) -> dict[str, Any]:
        """The masks differ each time that a text is seen, so the model takes longer to learn it by heart."""
        shape = {"seq_len": 128, "batch_size": 2 * recipe["batch_size"]} if recipe["seq_len"] == 256 else {}
        parts = {"ngram_order": min(recipe["ngram_order"], 4), "pointer": False}  # a mask spoils most longer n-grams
        return recipe | shape | parts | {"epochs": round(Diffusion.epochs_for_one * recipe["epochs"])}

    @staticmethod
    def conflicts(model_kind: str, chosen: Mapping[str, Any]) -> Iterator[str]:
        if model_kind in ("lstm", "llama"):
            yield f"Diffusion needs a model that reads both ways, and the {model_kind} does not. Use model=transformer."
        if chosen.get("pointer"):
            yield "The pointer copies tokens from the past, and a diffusion model has none. Leave `pointer` out."
        if chosen.get("loss_func", "cross_entropy") != "cross_entropy":
            yield "Diffusion weights each token's loss, so it does not use loss_func. Override the `loss` hook instead."

    def prepare(self, batch: Batch, seed: Sequence[int], first_row: int | None = None) -> Batch:
        return mask_batch(batch, self.mask_id, seed, first_row)

    def loss(self, logits: Tensor, task: Batch, where: Tensor | slice, loss_func: LossFunction) -> Tensor:
        """In training, the gradient has the softened weights. The value is the negative ELBO's, as in validation."""
        losses, weights = token_losses(logits, task[1][where]) / self.counted(task).sum(), task[2][where].flatten()
        loss = (losses * weights).sum()
        return loss + ((losses * unsoftened(weights)).sum() - loss).detach() if loss.requires_grad else loss

    def counted(self, task: Batch) -> Tensor:
        """All that could have been masked."""
        return task[2] > 0

    def scored_tokens(self, batch: Batch) -> Tensor:
        return batch[0][batch[1] >= 0]

    def require_left_to_right(self, feature: str, remedy: str = "") -> None:
        raise needs_left_to_right(feature, remedy)

    def examples(
        self,
        fill: Callable[..., Any],
        tokenizer: Tokenizer,
        tokens: Callable[[], Tokens],
        count: int,
        length: int,
        seed: list[int],
    ) -> list[Example]:
        return restorations(fill, tokenizer, tokens(), count, length, seed)
