"""Scoring sequences each by itself: texts, and batches of ids with the caller's own masks."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..console import html_block
from ..decoding.detokenizer import Detokenizer
from ..errors import UserError
from ..escaping import one_line
from ..models.interface import Predictor, View
from ..text.batching import batches_by_length
from ..text.cache import Tokens
from ..text.loaders import IGNORED, Windows
from ..text.tokenizers import Tokenizer
from .rows import Rows


def perplexity(loss: float) -> float:
    return math.inf if loss >= 700 else math.exp(loss)


def total_of(logprobs: np.ndarray) -> float:
    """A text's log-probability. With no token scored it has none: 0 would mean certainty, and win any ranking."""
    return float(logprobs.sum(dtype=np.float64)) if len(logprobs) else math.nan


@dataclass
class Score:
    """A text's log-probability. In a notebook it shows as the text, shaded by surprise."""

    text: str
    loss: float  # nats per scored token; NaN if there is none
    perplexity: float
    logprob: float
    tokens: int  # scored
    unknown_tokens: int = field(repr=False)
    token_logprobs: list[float] = field(repr=False)  # of the last `tokens` pieces
    pieces: list[str] = field(repr=False)
    is_greedy: bool | None = None  # after a context: whether greedy decoding would have written this text

    @classmethod
    def of(
        cls,
        text: str,
        ids: np.ndarray,
        logprobs: np.ndarray,
        tokenizer: Tokenizer,
        context: Sequence[int] = (),
        is_greedy: bool | None = None,
    ) -> Score:
        detokenizer, total = Detokenizer(tokenizer, context), total_of(logprobs)
        pieces = [detokenizer.push([token], is_last=i + 1 == len(ids)) for i, token in enumerate(ids.tolist())]
        loss, unknown = -total / max(len(logprobs), 1), tokenizer.count_unknown(ids)
        return cls(text, loss, perplexity(loss), total, len(logprobs), unknown, logprobs.tolist(), pieces, is_greedy)

    def __str__(self) -> str:
        if not self.tokens:
            return f"no score, since a text's first token needs start_token=True: {one_line(self.text[:60])}"
        return (
            f"loss {self.loss:.4f}, perplexity {self.perplexity:.2f}, {self.tokens:,} tokens: "
            f"{one_line(self.text[:60])}"
        )

    def _repr_html_(self) -> str:
        surprises = [0.0] * (len(self.pieces) - self.tokens) + [-value for value in self.token_logprobs]
        shades = [f"background:rgba(213,94,0,{min(surprise / 10, 0.8):.2f})" for surprise in surprises]
        caption = f"\nloss {self.loss:.3f} over {self.tokens:,} tokens; the more orange, the more surprising"
        return html_block([*zip(self.pieces, shades, strict=True), (caption, "opacity:.6")])


def score_sequences(
    predictor: Predictor,
    sequences: Sequence[np.ndarray],
    seq_len: int,
    context: int,
    max_tokens: int,
    banned: Tensor | None = None,
) -> list[np.ndarray]:
    """The log-probabilities of each sequence's tokens after its first. Windows of similar length share a batch."""
    windows: list[Any] = []  # the sequence's number, the data and the targets
    for number, ids in enumerate(sequences):
        pieces = Windows(Tokens(ids), seq_len, context)
        windows += [(number, *(rows[0] for rows in pieces.rows(np.array([i])))) for i in range(len(pieces))]
    lengths, found = np.array([len(data) for _, data, _ in windows]), dict[int, np.ndarray]()
    for batch in batches_by_length(lengths, max_tokens=max_tokens):
        width = lengths[batch].max()
        data, target = np.zeros((len(batch), width), np.int64), np.full((len(batch), width), IGNORED)
        for row, i in enumerate(batch):
            data[row, : len(windows[i][1])], target[row, : len(windows[i][1])] = windows[i][1:]
        with predictor.inference():
            values = predictor.score(*Rows(data, target, np.zeros(0)).read(predictor), banned).cpu().numpy()
        found.update(zip(batch, np.split(values, (target >= 0).sum(1).cumsum()[:-1]), strict=True))
    parts: list[list[np.ndarray]] = [[np.zeros(0, np.float32)] for _ in sequences]
    for i, (number, _, _) in enumerate(windows):
        parts[number].append(found[i])
    return [np.concatenate(pieces) for pieces in parts]


def _states(predictor: Predictor, ids: Tensor, mask: Tensor | None, positions: Tensor | None) -> Tensor:
    real = ids >= 0
    if mask is not None or positions is not None:
        return predictor.read(ids.clamp(min=0), None, View(None if real.all() else real, mask, positions))
    order = (~real).byte().argsort(dim=1, stable=True)  # padding is moved to the right, where no model can see it
    return predictor.read(ids.gather(1, order).clamp(min=0))[torch.arange(len(ids))[:, None], order.argsort(1)]


def score_batch(
    predictor: Predictor,
    tokens: Any,
    loss_mask: Any,
    attention_mask: Any,
    position_ids: Any,
    banned: Tensor | None,
    per_token: bool,
    max_tokens: int,
) -> Tensor:
    """Log-probabilities for ids `[B, T]` in which negative ids are padding: each token's, or each row's mean.

    A token is scored if it and the token before it are real and `loss_mask` is true for it. Others count as 0.
    """
    if isinstance(tokens, list | tuple) and all(isinstance(row, list | tuple) for row in tokens):
        tokens = [[*row, *[-1] * (max(map(len, tokens)) - len(row))] for row in tokens]
    ids = torch.as_tensor(tokens, device=predictor.device)
    if ids.ndim != 2 or ids.is_floating_point() or not ids.numel() or ids.max() >= predictor.n_tokens:
        raise UserError(f"Token ids must be integers below {predictor.n_tokens}, in the shape [batch, length].")
    if predictor.max_window and ids.shape[1] > predictor.max_window:
        raise UserError(f"Rows of {ids.shape[1]} tokens are too long: this model has {predictor.max_window} positions.")

    def given(name: str, value: Any, dtype: torch.dtype, *shape: int) -> Tensor | None:
        try:
            return None if value is None else torch.as_tensor(value, device=ids.device).to(dtype).expand(*shape)
        except RuntimeError:
            raise UserError(f"{name} must have the shape {list(shape)}, or one that broadcasts to it.") from None

    if attention_mask is not None and torch.as_tensor(attention_mask).shape == ids.shape:
        raise UserError(
            "attention_mask says who sees whom, in the shape [batch, length, length]. Mark padding with negative ids."
        )
    ids, real = ids.long(), ids >= 0
    mask = given("attention_mask", attention_mask, torch.bool, *ids.shape, ids.shape[1])
    positions = given("position_ids", position_ids, torch.long, *ids.shape)
    counts = given("loss_mask", True if loss_mask is None else loss_mask, torch.bool, *ids.shape)
    assert counts is not None
    is_scored = real[:, 1:] & real[:, :-1] & counts[:, 1:]
    values = torch.zeros(ids.shape, device=ids.device)
    size = max(max_tokens // ids.shape[1], 1)
    for rows in (slice(start, start + size) for start in range(0, len(ids), size)):
        with predictor.inference():
            states = _states(predictor, ids[rows], *(None if x is None else x[rows] for x in (mask, positions)))
            scores = predictor.score(states[:, :-1][is_scored[rows]], ids[rows, 1:][is_scored[rows]], banned)
        values[rows, 1:][is_scored[rows]] = scores
    return values if per_token else values.sum(1) / is_scored.sum(1).clamp(min=1)
