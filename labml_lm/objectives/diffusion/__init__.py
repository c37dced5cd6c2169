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

    def __init__(self, mask_id: int, skew: float = 0.0) -> None:
        self.mask_id, self.skew = mask_id, skew

    @staticmethod
    def adapt(recipe: dict[str, Any], is_running_text: bool) -> dict[str, Any]:
        """The masks differ each time that a text is seen, so the model takes longer to learn it by heart."""
        parts = {"ngram_order": min(recipe["ngram_order"], 4), "pointer": False}  # a mask spoils most longer n-grams
        epochs = {name: round(Diffusion.epochs_for_one * recipe[name]) for name in ("epochs", "reshuffle_after")}
        recipe = recipe | parts | epochs
        if not is_running_text:
            return recipe
        # With no source, a masked token is told by its neighbours, and a sequence that is mostly masks teaches little.
        local = {"ngram_lookahead": True, "mix_reach": 4, "mask_skew": 1.0}
        deeper = {"n_layers": 4, "n_local_layers": 3, "optimizer.learning_rate": 0.02, "decay_share": 1.0}
        is_shallow = recipe["n_local_layers"] == 1 and recipe["d_model"] > 64  # a narrower one is short of time
        return recipe | local | (deeper if is_shallow else {})

    @staticmethod
    def conflicts(model_kind: str, chosen: Mapping[str, Any]) -> Iterator[str]:
        if model_kind in ("lstm", "llama"):
            yield f"Diffusion needs a model that reads both ways, and the {model_kind} does not. Use model=transformer."
        if chosen.get("pointer"):
            yield "The pointer copies tokens from the past, and a diffusion model has none. Leave `pointer` out."
        if chosen.get("loss_func", "cross_entropy") != "cross_entropy":
            yield "Diffusion weights each token's loss, so it does not use loss_func. Override the `loss` hook instead."

    def prepare(self, batch: Batch, seed: Sequence[int], first_row: int | None = None) -> Batch:
        return mask_batch(batch, self.mask_id, seed, first_row, self.skew)

    def loss(self, logits: Tensor, task: Batch, where: Tensor | slice, loss_func: LossFunction) -> Tensor:
        """In training, the gradient has the softened weights. The value is the negative ELBO's, as in validation."""
        losses, weights = token_losses(logits, task[1][where]) / self.counted(task).sum(), task[2][where].flatten()
        loss = (losses * weights).sum()
        return loss + ((losses * unsoftened(weights, self.skew)).sum() - loss).detach() if loss.requires_grad else loss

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
