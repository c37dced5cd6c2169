"""Holding out a tenth of a corpus for validation.

One text gives its last tenth. Many documents give about a tenth of themselves, whole. They are picked by their content,
so copies of a document stay on one side. A strict split also cuts a document that is too long to hold out whole, and
takes out of the validation part each long stretch that the training part holds.
"""

from bisect import bisect_left
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..errors import UserError
from . import spans
from .repeats import Fingerprints, spacing_for
from .snapshot import Snapshot

VALID_SHARE = 0.1
MAX_VALID_PAIRS = 2000
REPEAT_BYTES = 128  # prose seldom repeats this much by chance
_REPORTED_REPEAT_BYTES = 64  # in validation text that the user chose, a whole sentence counts
_MANY_DOCUMENTS = 10_000  # among fewer, chance might give validation none, or the largest
_MIN_BYTES_TO_CUT = 200
# A text that only repeats a line or two has no honest split. It is cut as it falls, and its repeated share says so.
_MIN_TRAIN_BYTES, _MIN_VALID_BYTES = 1000, 16


@dataclass
class Split:
    snapshot: Snapshot
    name: str
    is_strict: bool

    def __post_init__(self) -> None:
        self.train = self.valid = self.snapshot.documents
        if not len(self.snapshot.documents):
            return
        self.train, self.valid = self._held_out(VALID_SHARE)
        if self.is_strict:
            train, valid = self._without_repeated_targets() if self.snapshot.is_pairs else self._without_repeats()
            if spans.length(valid) >= min(_MIN_VALID_BYTES, spans.length(self.valid)):
                self.train, self.valid = train, valid

    @property
    def left_out_bytes(self) -> int:
        return spans.length(spans.without(spans.without(self.snapshot.documents, self.train), self.valid))

    @cached_property
    def prints(self) -> Fingerprints:
        return Fingerprints(self.snapshot, REPEAT_BYTES, spacing_for(self.snapshot.size))

    def _held_out(self, share: float) -> tuple[np.ndarray, np.ndarray]:
        snapshot, documents = self.snapshot, self.snapshot.documents
        sizes = documents[:, 1] - documents[:, 0]
        is_heavy, is_long = np.zeros(len(sizes), bool), np.full(len(sizes), len(sizes) == 1 and not snapshot.is_pairs)
        if self.is_strict and len(sizes) > 1 and not snapshot.is_pairs:
            copies_of = np.unique(snapshot.marks, return_inverse=True)[1]
            is_heavy = np.bincount(copies_of, sizes)[copies_of] > VALID_SHARE * snapshot.size
            is_long = is_heavy & (sizes >= _MIN_BYTES_TO_CUT)
        is_valid = np.zeros(len(sizes), bool)
        if len(sizes) > _MANY_DOCUMENTS:
            share = min(share, MAX_VALID_PAIRS / len(sizes)) if snapshot.is_pairs else share
            is_valid = (snapshot.marks < int(share * 2**32)) & ~is_heavy
        elif not is_long.all():
            is_valid[~is_long] = self._picked(np.flatnonzero(~is_long), share, needs_one=not is_long.any())
        cuts = [self._cut(start, end) for start, end in documents[is_long].tolist()]
        return (
            spans.in_order(documents[~is_valid & ~is_long], *(train for train, _ in cuts)),
            spans.in_order(documents[is_valid], *(valid for _, valid in cuts)),
        )

    def _picked(self, numbers: np.ndarray, share: float, needs_one: bool) -> np.ndarray:
        """Which of a few documents to hold out, in the order of their marks, to come near to the share."""
        marks, copies_of = np.unique(self.snapshot.marks[numbers], return_inverse=True)
        if len(marks) == 1 and needs_one:
            raise UserError(f"All the documents of {self.name} are alike, so none is left to validate on.")
        lengths = [self.snapshot.count_characters(*span) for span in self.snapshot.documents[numbers].tolist()]
        sizes, is_picked = np.bincount(copies_of, lengths), np.zeros(len(marks), bool)
        room = share * sizes.sum()
        for i, size in enumerate(sizes):
            if size < 2 * room:  # taking it comes nearer to the share than leaving it
                is_picked[i], room = True, room - size
        is_picked[sizes.argmin()] |= needs_one and not is_picked.any()
        return is_picked[copies_of]

    def _cut(self, start: int, end: int) -> tuple[np.ndarray, np.ndarray]:
        """A document's first nine tenths and its last. What repeats earlier text does not count towards the last."""
        snapshot = self.snapshot
        cut = snapshot.after_characters(start, int(snapshot.count_characters(start, end) * (1 - VALID_SHARE)))
        repeats = self.prints.spans_of(self.prints.seen_before(start, end)) if self.is_strict else spans.NO_SPANS

        def after(position: int) -> np.ndarray:
            return spans.without(np.array([[position, end]]), repeats[repeats[:, 1] > position])

        valid = after(cut)
        if spans.length(valid) < end - cut:
            new = after(start)

            def is_late_enough(position: int) -> bool:
                n_valid = (new[:, 1] - np.maximum(new[:, 0], position)).clip(min=0).sum()
                return bool(n_valid <= VALID_SHARE * (position - start + n_valid))

            earlier = snapshot.character_start(start + bisect_left(range(start, cut), True, key=is_late_enough))
            is_enough = earlier - start >= _MIN_TRAIN_BYTES
            cut, valid = (earlier, after(earlier)) if is_enough else (cut, np.array([[cut, end]]))
        ending = [[end - 1, end]] * snapshot.has_ends  # the training part is a document too
        return np.array([[start, cut], *ending]), self._whole_characters(valid)

    def _whole_characters(self, own: np.ndarray) -> np.ndarray:
        if not self.snapshot.is_ascii:
            is_inner = ~np.isin(own, self.snapshot.documents)
            own = own.copy()
            own[is_inner] = [self.snapshot.character_start(position) for position in own[is_inner].tolist()]
        return own[own[:, 0] < own[:, 1]]

    def _in_training(self, train: np.ndarray, valid: np.ndarray) -> np.ndarray:
        """The numbers of the validation anchors whose stretches the training part holds."""
        return self.prints.among(self.prints.within(valid), self.prints.hashes[self.prints.within(train)])

    def _without_repeats(self) -> tuple[np.ndarray, np.ndarray]:
        """Where most documents have near copies, little of a tenth is left, and more of them are held out."""
        snapshot, prints, train, valid = self.snapshot, self.prints, self.train, self.valid
        for next_share in (2 * VALID_SHARE, 4 * VALID_SHARE, None):
            if not len(repeated := self._in_training(train, valid)):
                break
            valid = self._whole_characters(spans.without(valid, prints.spans_of(repeated)))
            if snapshot.has_ends:  # a document of which only the end token is left goes altogether
                numbers = snapshot.document_at(valid[:, 0])
                valid = valid[np.bincount(numbers, valid[:, 1] - valid[:, 0])[numbers] > 1]
            distinct_bytes = snapshot.size - spans.length(prints.spans_of(prints.seen_before(0, snapshot.size)))
            if next_share is None or spans.length(valid) > VALID_SHARE / 2 * distinct_bytes:
                break
            train, valid = self._held_out(next_share)
        return train, valid

    def _without_repeated_targets(self) -> tuple[np.ndarray, np.ndarray]:
        """A pair cannot be cut, so one whose target shares a long stretch with the training part joins that part."""
        snapshot, train, valid = self.snapshot, self.train, self.valid
        while len(valid):
            targets = np.array([[start + snapshot.read(start, end).index(0), end] for start, end in valid.tolist()])
            repeated = snapshot.document_at(self.prints.anchors[self._in_training(train, targets)])
            if not len(repeated):
                break
            moves = np.isin(snapshot.document_at(valid[:, 0]), repeated)
            train, valid = spans.in_order(train, valid[moves]), valid[~moves]
        return train, valid

    def repeated_share(self) -> float:
        """How much of the validation part stands in the training part. For a strict split, that is seldom any."""
        if self.snapshot.is_pairs or not spans.length(self.valid):
            return 0.0
        return _share(self.valid, self.prints.spans_of(self._in_training(self.train, self.valid)))


def _share(own: np.ndarray, covered: np.ndarray) -> float:
    return 1 - spans.length(spans.without(own, covered)) / max(spans.length(own), 1)


def repeated_share(valid: Snapshot, train: Snapshot, train_spans: np.ndarray) -> float:
    """How much of one corpus stands in a part of another: as whole documents or pairs, or in long stretches."""
    is_whole = np.isin(train.documents, train_spans).all(1) if train_spans is not train.documents else slice(None)
    covered = valid.documents[np.isin(valid.digests, train.digests[is_whole])]
    if not valid.is_pairs:
        spacing = spacing_for(max(valid.size, train.size))
        own, theirs = (Fingerprints(each, _REPORTED_REPEAT_BYTES, spacing) for each in (valid, train))
        found = own.among(np.ones(len(own.hashes), bool), theirs.hashes[theirs.within(train_spans)])
        covered = spans.in_order(covered, own.spans_of(found))
    return _share(valid.documents, spans.merged(covered)) if len(covered) else 0.0
