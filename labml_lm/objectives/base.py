"""What the trainer, the config and a loaded model need of an objective."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar

from torch import Tensor

from ..console import Styled
from ..decoding.generator import Generator
from ..scoring.evaluation import Evaluator
from ..text.cache import Tokens
from ..text.loaders import Batch
from ..text.pairs import PairTable
from ..text.tokenizers import Tokenizer

LossFunction = Callable[[Tensor, Tensor], Tensor]  # from the logits and the target to the mean loss
Example = tuple[dict[str, Any], list[Styled]]  # a row for a table of samples, and the lines that show it


class Objective(ABC):
    """The class's own attributes and methods are those that a config needs before there is a model."""

    name: ClassVar[str]
    is_causal: ClassVar[bool]  # whether its model sees only the past
    loss_is_upper_bound: ClassVar[bool]  # on the negative log-likelihood, and not that itself
    scores_every_position: ClassVar[bool]
    tokens_needed: ClassVar[float]  # to make use of a model of some size, as a multiple of the autoregressive count
    epochs_for_one: ClassVar[float]  # after which it knows a text by heart as well as an autoregressive model after one
    shows_greedy_sample: ClassVar[bool] = True  # while it trains, beside a drawn one
    unused_keys: ClassVar[Mapping[str, Sequence[str]]] = {}  # by the cause

    generator: ClassVar[type[Generator]]
    evaluator: ClassVar[type[Evaluator]]
    pair_table: ClassVar[type[PairTable]]

    mask_id: int | None = None

    @staticmethod
    def adapt(recipe: dict[str, Any], is_running_text: bool) -> dict[str, Any]:
        """A preset, as it suits this objective."""
        return recipe

    @staticmethod
    def conflicts(model_kind: str, chosen: Mapping[str, Any]) -> Iterable[str]:
        """The problems with the keys that the user has set."""
        return []

    @abstractmethod
    def prepare(self, batch: Batch, seed: Sequence[int], first_row: int | None = None) -> Batch:
        """The task for a loader's batch: the model's input, the target, and anything else that the loss needs.

        For measuring, pass `first_row`: any noise then depends on each row's number, and not on the batches.
        """

    @abstractmethod
    def loss(self, logits: Tensor, task: Batch, where: Tensor | slice, loss_func: LossFunction) -> Tensor:
        """The mean loss of a task, from the logits at the positions `where`, which include all that have a target."""

    @abstractmethod
    def counted(self, task: Batch) -> Tensor:
        """Which positions the loss is averaged over."""

    @abstractmethod
    def scored_tokens(self, batch: Batch) -> Tensor:
        """The tokens of a loader's batch whose probability the loss measures."""

    def require_left_to_right(self, feature: str, remedy: str = "") -> None:  # noqa: B027 (most objectives have it)
        """Refuse a feature that needs each token's probability given those before it, if the model has none."""

    def examples(
        self,
        fill: Callable[..., Any],
        tokenizer: Tokenizer,
        tokens: Callable[[], Tokens],
        count: int,
        length: int,
        seed: list[int],
    ) -> list[Example]:
        """What to show of a model at work on held-out `tokens`, besides its free samples."""
        return []

    def __repr__(self) -> str:
        return self.name
