"""How to build a datastore, and how to use one."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from ..decoding.settings import Settings, setting
from ..errors import at_least, one_of
from ..pretrained import is_pretrained
from ..scoring.settings import Reading

MAX_NEIGHBORS = 16_384


@dataclass(frozen=True, kw_only=True)
class Searching(Settings):
    k: int | None = setting(None, "kNN: how many neighbours to find.")
    probes: int | None = setting(None, "kNN: how many of the index's cells to search.")
    rescore: bool | None = setting(None, "kNN: work out exact distances from the stored keys.")

    def problems(self) -> Iterable[str | None]:
        yield from super().problems()
        yield from at_least(1, k=self.k, probes=self.probes)
        if self.k and self.k > MAX_NEIGHBORS:
            yield f"k is limited to {MAX_NEIGHBORS:,}."


@dataclass(frozen=True, kw_only=True)
class Mixing(Searching):
    """What is left at None is as the datastore has it."""

    datastore: str | os.PathLike[str] | None = setting(None, "A folder that `index` made: mix in its neighbours.")  # noqa: RUF009
    knn_lambda: float | None = setting(None, "kNN: the neighbours' share of the probability.")
    knn_temperature: float | None = setting(None, "kNN: divides the distances before their softmax.")

    def problems(self) -> Iterable[str | None]:
        yield from super().problems()
        if self.knn_lambda is not None and not 0 <= self.knn_lambda <= 1:
            yield f"knn_lambda must be from 0 to 1, not {self.knn_lambda}."
        if self.knn_temperature is not None and not self.knn_temperature > 0:
            yield f"knn_temperature must be above 0, not {self.knn_temperature}."
        if self.datastore is None and (given := [name for name, value in vars(self).items() if value is not None]):
            yield f"`{given[0]}` needs a datastore."


@dataclass(frozen=True, kw_only=True)
class Indexing(Searching, Reading):
    key: str = setting(
        "feed_forward", "The last feed-forward layer's input (feed_forward), or the last state (hidden)."
    )
    encoder: str | None = setting(None, "Take the keys from this Hugging Face model, hf:NAME.")
    metric: str = setting("l2", "Squared distance (l2), or the dot product (dot).")
    dtype: str = setting("float16", "How to store the keys: float16 or float32.")
    max_entries: int | None = setting(None, "Stop after this many entries.")

    def problems(self) -> Iterable[str | None]:
        yield from super().problems()
        yield from one_of(["feed_forward", "hidden"], key=self.key)
        yield from one_of(["l2", "dot"], metric=self.metric)
        yield from one_of(["float16", "float32"], dtype=self.dtype)
        yield from at_least(1, max_entries=self.max_entries)
        if self.encoder and not is_pretrained(self.encoder):
            yield f"encoder must have the form hf:NAME, not {self.encoder!r}."
