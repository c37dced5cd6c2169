"""The KV cache: the keys and values of the tokens that a model has read, so that each new token costs one step.

It is two lists of plain tensors, in the order in which the layers ask for them. Nothing in it names a layer.
"""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn import functional as F


class KVCache:
    """One step on tensors of a fixed size, which are written in place at `slots`. It can be traced."""

    is_trimmed = False

    def __init__(self, buffers: Sequence[Tensor], recent: Sequence[Tensor], slots: Tensor) -> None:
        self.buffers = list(buffers)  # keys and values, each [B, heads, room, d_head]
        self.recent = list(recent)  # the last few inputs of each layer that looks at its neighbours, each [B, count, D]
        self.slots = slots  # [T]
        self._n_buffers = self._n_recent = 0  # how many this step has used

    def begin(self, n_new: int, device: torch.device) -> tuple[Tensor, int]:
        """Start a step. Gives the slots of its tokens, and the number of slots that attention will read."""
        self._n_buffers = self._n_recent = 0
        return self.slots, self.buffers[0].size(2)

    def extend(self, new: Tensor) -> Tensor:
        """Write the next layer's keys or values, `[B, heads, T, d_head]`, and give all that it has."""
        self._n_buffers += 1
        return self.buffers[self._n_buffers - 1].index_copy_(2, self.slots, new)

    def after_recent(self, new: Tensor, count: int) -> Tensor:
        """`[B, count + T, D]`: the next layer's inputs `[B, T, D]` after the `count` before them, or after zeros."""
        index, self._n_recent = self._n_recent, self._n_recent + 1
        joined = torch.cat([self.recent[index], new], 1) if index < len(self.recent) else F.pad(new, (0, 0, count, 0))
        self.recent[index : index + 1] = [joined.narrow(1, -count, count)]
        return joined


class GrowingKVCache(KVCache):
    """Counts the tokens itself, makes room for them, and shows attention only the slots that are filled."""

    is_trimmed = True

    def __init__(self, buffers: Sequence[Tensor] = (), recent: Sequence[Tensor] = (), length: int = 0) -> None:
        super().__init__(buffers, recent, torch.empty(0))
        self.length = length

    def begin(self, n_new: int, device: torch.device) -> tuple[Tensor, int]:
        self._n_buffers = self._n_recent = 0
        self.slots = torch.arange(self.length, self.length + n_new, device=device)
        self.length += n_new
        return self.slots, self.length

    def extend(self, new: Tensor) -> Tensor:
        index, start = self._n_buffers, self.length - new.size(2)
        if index == len(self.buffers) or self.buffers[index].size(2) < self.length:
            wider = new.new_empty(*new.shape[:2], self.length * 3 // 2 + 64, new.shape[3])
            if start:
                wider[:, :, :start] = self.buffers[index][:, :, :start]
            self.buffers[index : index + 1] = [wider]
        return super().extend(new).narrow(2, 0, self.length)

    def select(self, rows: Tensor) -> GrowingKVCache:
        """A new cache of these rows, with little room to spare: a beam search selects again after a token or two."""
        buffers = [buffer[:, :, : self.length + 4].index_select(0, rows) for buffer in self.buffers]
        return GrowingKVCache(buffers, [x.index_select(0, rows) for x in self.recent], self.length)
