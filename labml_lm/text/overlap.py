"""What two texts have in common, word for word, in time and memory that grow no faster than the texts."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from .cache import Tokens

_BASE = np.uint64(0x9E3779B97F4A7C15)
_FILTER_BITS = np.uint64(22)
MAX_SEARCHED_TOKENS = 50_000_000


def _hashes(ids: np.ndarray, length: int) -> np.ndarray:
    """A 64-bit hash of every stretch of `length` ids, a power of two, built by doubling."""
    hashes, span = (ids.astype(np.uint64) + np.uint64(1)) * _BASE, 1
    while span < length:
        hashes = (hashes[:-span] ^ (hashes[:-span] >> np.uint64(29))) * _BASE + hashes[span:]
        span *= 2
    return hashes


def _occurs(wanted: np.ndarray, text: Tokens, length: int) -> np.ndarray:
    """Which of the wanted hashes belong to a stretch of the text."""
    unique, inverse = np.unique(wanted, return_inverse=True)
    found = np.zeros(len(unique), bool)
    shift = np.uint64(64) - _FILTER_BITS
    may_be_wanted = np.zeros(1 << int(_FILTER_BITS), bool)
    may_be_wanted[unique >> shift] = True
    for _, ids in text.blocks(1 << 16, overlap=length - 1):
        hashes = _hashes(ids, length)
        hashes = hashes[may_be_wanted[hashes >> shift]]
        at = np.minimum(np.searchsorted(unique, hashes), len(unique) - 1)
        found[at[unique[at] == hashes]] = True
    return found[inverse]


def share_in(tokens: Tokens, text: Tokens, length: int = 64) -> float:
    """The share of the stretches of `length` tokens that also stand in `text`; of a million, if there are more."""
    while length > len(tokens):
        length //= 2
    stride = len(tokens) // 1_000_000 + 1
    wanted = np.concatenate([_hashes(ids, length)[::stride] for _, ids in tokens.blocks(1 << 16, length - 1)])
    return float(_occurs(wanted, text, length).mean())


def longest_copied(samples: Sequence[Sequence[int]], text: Tokens) -> list[list[int]]:
    """For each sample, its longest stretch that stands in the first `MAX_SEARCHED_TOKENS` of the text."""
    flat = np.array([token for sample in samples for token in [*sample, -1]], np.int64)
    bounds = np.cumsum([0] + [len(sample) + 1 for sample in samples])
    reach = np.zeros(len(flat), np.int64)  # the longest match that starts at each token of the samples
    for start, ids in text.blocks(1 << 20, overlap=max(map(len, samples), default=0)):
        if start >= MAX_SEARCHED_TOKENS:
            break
        reach = np.maximum(reach, _match_lengths(flat, np.append(ids.astype(np.int64), -2)))
    starts = [begin + int(reach[begin:end].argmax()) for begin, end in pairwise(bounds)]
    return [flat[start : start + reach[start]].tolist() for start in starts]


def _match_lengths(query: np.ndarray, text: np.ndarray) -> np.ndarray:
    """For each position of the query, the length of its longest match in the text. Each ends with its own sentinel.

    Positions that agree so far share a class. Each round extends them by a token, and drops those of either side
    whose class the other side lacks, so few are left after the first rounds.
    """
    lengths = np.zeros(len(query), np.int64)
    n_ids = int(max(query.max(), text.max())) + 3
    in_query, in_text = np.arange(len(query)), np.arange(len(text))
    query_class, text_class = np.zeros_like(in_query), np.zeros_like(in_text)
    length = 0
    while len(in_query):
        classes, query_class = np.unique(query_class * n_ids + query[in_query + length] + 2, return_inverse=True)
        keys = text_class * n_ids + text[in_text + length] + 2
        if classes[-1] < 1 << 22:
            lookup = np.zeros(classes[-1] + 1, np.int64)
            lookup[classes] = np.arange(len(classes))
            text_class = lookup.take(keys, mode="clip")
        else:
            text_class = np.minimum(np.searchsorted(classes, keys), len(classes) - 1)
        agrees = classes[text_class] == keys
        in_text, text_class = in_text[agrees], text_class[agrees]
        survives = np.bincount(text_class, minlength=len(classes))[query_class] > 0
        in_query, query_class, length = in_query[survives], query_class[survives], length + 1
        lengths[in_query] = length
    return lengths
