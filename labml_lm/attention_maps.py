"""What `lm.attention` gives."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from .errors import UserError

if TYPE_CHECKING:
    from .reporting.plots import Plot

_MOST_DRAWN = 6  # layers, and heads


class AttentionMaps(Tensor):
    """`[layers, heads, T, T]`: where each token looks. A notebook draws it, and operations on it give plain tensors."""

    __torch_function__ = torch.nn.Parameter.__torch_function__
    tokens: list[str]
    layers: list[int]  # the numbers of those that have attention

    @classmethod
    def of(cls, by_layer: dict[int, Tensor], tokens: list[str]) -> AttentionMaps:
        n_heads = max(map(len, by_layer.values()))  # where the layers differ, missing heads are NaN
        padded = [torch.cat([x, x.new_full((n_heads - len(x), *x.shape[1:]), torch.nan)]) for x in by_layer.values()]
        maps = torch.stack(padded).to("cpu", torch.float32).as_subclass(cls)
        maps.tokens, maps.layers = tokens, list(by_layer)
        return maps

    def __deepcopy__(self, memo: object) -> AttentionMaps:
        return self.of(dict(zip(self.layers, self[:], strict=True)), list(self.tokens))

    def plot(
        self,
        layers: int | Sequence[int] = (),
        heads: int | Sequence[int] = (),
        out: str | os.PathLike[str] | None = None,
    ) -> "Plot":
        """Heat maps of these layers and heads: by default, of the last six layers and the first six heads."""
        from .reporting.plots import draw_attention

        layers, heads = ([each] if isinstance(each, int) else each for each in (layers, heads))
        layers, heads = layers or self.layers[-_MOST_DRAWN:], heads or range(self.shape[1])[:_MOST_DRAWN]
        if not (set(layers) <= set(self.layers) and set(heads) <= set(range(self.shape[1]))):
            raise UserError(f"The layers with attention are {self.layers}, and the heads are 0 to {self.shape[1] - 1}.")
        maps = {layer: {head: self[self.layers.index(layer), head].numpy() for head in heads} for layer in layers}
        figure = draw_attention(maps, self.tokens)
        if out is not None:
            figure.save(Path(out))
        return figure

    def _repr_png_(self) -> bytes:
        return self.plot()._repr_png_()
