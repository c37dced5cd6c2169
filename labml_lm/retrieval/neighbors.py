"""The stored contexts that lie nearest to a text's, to read or to analyse."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from ..console import to_html
from ..escaping import one_line
from ..scoring.rows import Rows
from ..storage import atomic, refuse_to_overwrite, to_json
from ..text.tokenizers import Tokenizer
from .datastore import N_CONTEXT, Neighbor
from .mixing import Retrieving


@dataclass
class Neighborhood:
    before: str
    token: str | None  # that was generated here, if one was
    neighbors: list[Neighbor]  # nearest first

    def __str__(self) -> str:
        heading = one_line(f"{self.before}[[{'?' if self.token is None else self.token}]]")
        return "\n".join([heading, *map(str, self.neighbors)])


class Neighborhoods(list[Neighborhood]):
    def __str__(self) -> str:
        return "\n\n".join(map(str, self))

    def _repr_html_(self) -> str:
        return to_html([(str(self), "plain")])


def find_neighbors(
    model: Retrieving,
    tokenizer: Tokenizer,
    prompt: list[int],
    new: list[int],
    count: int,
    source: list[int] | None = None,
) -> Neighborhoods:
    """The neighbours that stood behind each new token or, if there is none, those for the token after the prompt."""
    found, ids = Neighborhoods(), prompt + new
    for end in range(len(prompt), max(len(ids), len(prompt) + 1)):
        with model.inference():
            tokens = torch.tensor([ids[max(end - model.window, 0) : end]], device=model.device)
            _, query = model.parts(model.read(tokens, None if source is None else model.new_cache([source]))[:, -1])
        [distances], [entries] = model.store.search(query, max(model.k, count), model.probes, rescore=True)
        nearest = [
            model.store.describe(e, d, tokenizer) for e, d in zip(entries[:count], distances, strict=False) if e >= 0
        ]
        before = tokenizer.decode(ids[max(end - N_CONTEXT, 0 if source is None else 1) : end])
        found.append(Neighborhood(before, tokenizer.spelling(ids[end]) if new else None, nearest))
    return found


@contextmanager
def dumping(model: Retrieving, path: Path) -> Iterator[Any]:
    """Yield a function that writes a line of JSON for each token of the batch that was just scored."""
    refuse_to_overwrite(path, rb'^\{"position": \d+, "target": \d+, "neighbors": ', "a list of neighbours")
    with atomic(path) as partial, partial.open("w", encoding="utf-8") as file:

        def dump(rows: Rows) -> None:
            columns = {"position": rows.positions, "target": rows.target[rows.target >= 0], **model.last}
            for values in zip(*(column.tolist() for column in columns.values()), strict=True):
                file.write(to_json(dict(zip(columns, values, strict=True))) + "\n")

        yield dump
