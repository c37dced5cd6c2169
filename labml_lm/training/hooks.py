"""The places where other code joins the training loop."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..models.predictors import logits_of
from ..reporting.reporter import Reporter
from ..text.loaders import Batch


class Prediction(NamedTuple):
    loss: Tensor
    logits: Tensor | None  # or just the likeliest ids, for our accuracy. None if a user's loss never asked for them.
    target: Tensor  # at the positions of the logits


class Hooks:
    """As they stand, these add nothing. `configs/hooks.py` connects them to labml and to a config's methods."""

    loss: Callable[[Batch], Tensor] | None = None  # replaces the forward pass and the loss
    step: Callable[[Batch, int, int], None] | None = None  # replaces a whole step. It gets batch i of n.
    measures_every_step = False  # or only those that are logged

    @contextmanager
    def attached(self, reporter: Reporter) -> Iterator[None]:
        """Around the whole run."""
        self.reporter = reporter
        yield

    def training(self, is_observed: bool) -> AbstractContextManager[Any]:
        """Around each training step."""
        return nullcontext()

    def evaluating(self) -> AbstractContextManager[Any]:
        """Around each pause in the training, for validation and samples."""
        return nullcontext()

    def validating(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def sampling(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def begin_epoch(self) -> None: ...

    def measure(self, logits: Tensor, target: Tensor) -> None:
        """After a forward pass, for metrics such as accuracy."""

    def sample(self) -> None:
        """After each validation."""

    def count_tokens(self, before: int, in_batch: int) -> int:
        """The training tokens so far, after a step."""
        return before + in_batch

    def collect(self, is_last: bool = False) -> dict[str, float]:
        """What other code has tracked for a validation batch or, after the last, for all of them."""
        return {}

    def record(self, values: Mapping[str, float]) -> None:
        """Track the trainer's own figures."""
        self.reporter.write(self.reporter.progress.tokens, dict(values))

    def custom_forward(self, model: nn.Module) -> Callable[[Batch], Prediction] | None:
        """`loss`, if there is one, in the form of the usual forward pass."""
        return partial(_predict, self.loss, model) if self.loss else None


def _predict(loss_of: Callable[[Batch], Tensor], model: nn.Module, batch: Batch) -> Prediction:
    """A user's loss calls the model as it likes, so the logits for the metrics are those of its newest call."""
    newest: list[Any] = [None]

    def keep(module: nn.Module, inputs: Any, output: Any) -> None:
        if module is model:  # a copy, such as a moving average, gets the hook too
            newest[0] = logits_of(output) if isinstance(output, Tensor | tuple | list) else None

    with model.register_forward_hook(keep):
        loss = loss_of(batch)
    logits, newest[0] = newest[0], None
    fits = isinstance(logits, Tensor) and logits.shape[:-1] == batch[1].shape
    return Prediction(loss, logits if fits else None, batch[1])
