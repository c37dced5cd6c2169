"""Scoring what follows a context. Each context is read once, into the KV cache, for all that follow it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from ..models.interface import PLAIN, Predictor, View
from ..text.batching import batches_by_length
from ..text.cache import encode, spellable
from ..text.tokenizers import Tokenizer

_CACHED_BATCHES = 8  # the copies of the contexts in a KV cache hold at most so many batches' tokens

Ids = tuple[int, ...]


def pair_ids(
    texts: Sequence[str], contexts: Sequence[str], tokenizer: Tokenizer, start_token: bool
) -> Iterator[tuple[Ids, Ids]]:
    """The ids of each context, and of the text after it. A space at a context's end joins the text's first subword."""
    known: dict[str, Ids] = {}
    for text, context in zip(texts, contexts, strict=True):
        if text[:1].strip() and context.endswith(" ") and tokenizer.space_id is not None:
            context, text = context[:-1], " " + text
        if context not in known:
            known[context] = tuple(encode(context, tokenizer, start_token).tolist()) or (tokenizer.start_id,)
        yield known[context], tuple(tokenizer.encode(spellable(text, tokenizer), bool(context)).tolist())


def _pieces(context: Ids, ids: Ids, window: int) -> Iterator[tuple[Ids, Ids]]:
    """Each with as much before it as fits. A text that leaves under a quarter of the window for that is cut up."""
    is_whole = len(ids) <= window * 3 // 4 or len(context) + len(ids) <= window + 1
    size, joined = max(len(ids) if is_whole else window // 2, 1), context + ids
    for start in range(len(context), len(joined), size):
        end = min(start + size, len(joined))
        yield joined[max(end - window - 1, 0) : start], joined[start:end]


@dataclass
class ContinuationScorer:
    predictor: Predictor
    window: int
    max_tokens: int
    banned: Tensor | None = None

    def __call__(self, pairs: Sequence[tuple[Ids, Ids]]) -> list[tuple[np.ndarray, bool]]:
        """For each context and text: its tokens' log-probabilities, and whether each was the likeliest."""
        pieces = [list(_pieces(*pair, self.window)) for pair in pairs]
        texts: dict[Ids, dict[Ids, np.ndarray]] = {}  # by the context. Each gets [n, 2].
        for context, ids in (piece for each in pieces for piece in each):
            texts.setdefault(context, {})[ids] = np.zeros(0)
        with self.predictor.inference():
            for contexts in self._batches(sorted(texts, key=len), texts):
                self._score(contexts, texts)
        found = [np.concatenate([np.zeros((0, 2)), *(texts[context][ids] for context, ids in each)]) for each in pieces]
        return [(each[:, 0], bool(len(each) and each[:, 1].all())) for each in found]

    def _batches(self, contexts: list[Ids], texts: dict[Ids, dict[Ids, np.ndarray]]) -> Iterator[list[Ids]]:
        """Contexts of two lengths need padding, which must be masked, and must not push a text out of the window."""

        def kind(context: Ids) -> int:
            is_roomy = max(len(context), *map(len, texts[context])) <= self.window // 2
            return 0 if self.predictor.takes_masks and is_roomy else len(context)

        for _, alike in groupby(sorted(contexts, key=kind), kind):
            group = list(alike)
            for batch in batches_by_length([len(context) for context in group], max_tokens=self.max_tokens):
                yield [group[i] for i in batch]

    def _tensor(self, rows: Sequence[Sequence[int]]) -> Tensor:
        return torch.tensor(rows, dtype=torch.long, device=self.predictor.device)

    def _score(self, contexts: list[Ids], texts: dict[Ids, dict[Ids, np.ndarray]]) -> None:
        """The KV cache gets each context but for its last token, whose state predicts the text's first."""
        predictor, width = self.predictor, max(map(len, contexts)) - 1
        padded = self._tensor([(-1,) * (width + 1 - len(context)) + context[:-1] for context in contexts])
        is_padded, cache = len(contexts[0]) <= width, predictor.new_cache()
        if width:
            predictor.read(padded.clamp(min=0), cache, View(real=padded >= 0) if is_padded else PLAIN)
        work = [(row, context, ids) for row, context in enumerate(contexts) for ids in texts[context]]
        costs = [max(len(ids), width // _CACHED_BATCHES) for _, _, ids in work]
        for batch in batches_by_length(costs, max_tokens=self.max_tokens):
            rows, longest = [work[i] for i in batch], max(len(work[i][2]) for i in batch)
            tokens = self._tensor([context[-1:] + ids + (-1,) * (longest - len(ids)) for _, context, ids in rows])
            origins, is_scored = self._tensor([[row for row, _, _ in rows]])[0], tokens[:, 1:] >= 0
            view = View(real=torch.cat([padded[origins] >= 0, torch.ones_like(is_scored)], 1)) if is_padded else PLAIN
            copies = cache.select(origins) if width else predictor.new_cache()
            states = predictor.read(tokens[:, :-1].clamp(min=0), copies, view)
            found = self._judged(states[is_scored], tokens[:, 1:][is_scored]).split([len(ids) for _, _, ids in rows])
            for (_, context, ids), each in zip(rows, found, strict=True):
                texts[context][ids] = each.numpy()

    def _judged(self, states: Tensor, targets: Tensor) -> Tensor:
        """`[N, 2]`: each target's log-probability, and 1 if it is the likeliest token."""
        found = []
        for part, log_probs in self.predictor.log_probs_in_chunks(states, self.banned):
            own = log_probs.gather(1, targets[part, None])[:, 0]
            found.append(torch.stack([own, (log_probs.max(-1).indices == targets[part]).float()], 1))
        return torch.cat(found).cpu()
