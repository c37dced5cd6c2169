"""Traces a skeleton into ONNX graphs whose weights are inputs. It runs in a process of its own.

| Graph | Inputs | Outputs |
|---|---|---|
| `step` | `tokens [B, T]`, their first slot `start`, `real [B, room]`, and the state | `states`, and `new_…` |
| `head` | `states [B, T, D]` | `logits` |
| `encoder` | `tokens [B, L]`, `real [B, L]` | The `source_N` that `step` reads |

The state is the KV cache's `buffer_N [B, heads, room, d]` and `recent_N [B, count, D]`. Each `new_…` may be written
over its input.
"""

import pickle
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import onnx_ir
import onnxscript.optimizer
import torch
from onnxscript.rewriter import onnx_fusions
from torch import Tensor, nn
from torch.export import Dim

from ..caller import environment
from ..errors import cause_of
from ..models.interface import Predictor
from ..models.kernels import use_plain_kernels
from ..models.kv_cache import KVCache

_OPSET = 24  # the first with TensorScatter
_LARGEST = 2**30
_N_ROWS, _N_NEW, _N_SOURCE, _ROOM = 3, 5, 7, 11  # of the examples. They differ, so that none is taken for another.

Inputs = dict[str, tuple[Tensor, dict[int, Any]]]  # by name: an example, and the axes that vary


class _ScatteringCache(KVCache):
    """`index_copy_` would be traced as a copy of the whole buffer. ONNX has an operator that writes in place."""

    def extend(self, new: Tensor) -> Tensor:
        index, self._n_buffers = self._n_buffers, self._n_buffers + 1
        inputs = buffer, _, _ = self.buffers[index], new, self.slots[:1].expand(new.size(0))
        self.buffers[index] = torch.onnx.ops.symbolic(
            "TensorScatter", inputs, dtype=buffer.dtype, shape=buffer.shape, version=_OPSET
        )
        return self.buffers[index]


class _FirstCache(KVCache):
    """For a first step that fills every slot. It keeps what the layers write, which shows the buffers' shapes."""

    def begin(self, n_new: int, device: torch.device) -> tuple[Tensor, int]:
        return self.slots, n_new

    def extend(self, new: Tensor) -> Tensor:
        self.buffers.append(new)
        return new


class _Function(nn.Module):
    def __init__(self, model: nn.Module, function: Callable[..., Any]) -> None:
        super().__init__()
        self.model, self.function = model, function

    def forward(self, inputs: list[Tensor]) -> Any:
        return self.function(*inputs)


def _graph(model: nn.Module, function: Callable[..., Any], inputs: Inputs, outputs: Sequence[str]) -> Any:
    examples, axes = map(list, zip(*inputs.values(), strict=True))
    whole = _Function(model, function)
    program = torch.export.export(whole, (examples,), dynamic_shapes=(axes,), strict=False)
    for sizes in program.range_constraints.values():
        if sizes.upper < _LARGEST:  # a branch below the examples' sizes shows in the check against the plain pass
            raise ValueError(f"its code takes another way past a size of {sizes.upper}, and a trace has only one")
    names: dict[str, Any] = {"input_names": list(inputs), "output_names": list(outputs)}
    traced = torch.onnx.export(program, opset_version=_OPSET, optimize=False, verbose=False, **names)
    assert traced
    graph = traced.model.graph
    for name, _ in whole.named_parameters(remove_duplicate=False):  # before anything is computed from their zeros
        if (weight := graph.initializers.pop(name, None)) is not None and weight.uses():
            weight.const_value = None
            graph.inputs.append(weight)
    onnxscript.optimizer.optimize(traced.model)
    graph.opset_imports[""] = 23  # the only one for which onnxscript makes RMSNorm and RoPE single operators
    onnx_fusions.fuse(traced.model)
    graph.opset_imports[""] = _OPSET
    onnxscript.optimizer.remove_unused_nodes(traced.model)
    onnx_ir.passes.common.ClearMetadataAndDocStringPass()(traced.model)  # which has the paths of the source files
    return traced.model


def _numbered(name: str, tensors: Sequence[Tensor], axes: dict[int, Any]) -> Inputs:
    return {
        f"{name}_{i}": (tensor.clone(memory_format=torch.contiguous_format), axes) for i, tensor in enumerate(tensors)
    }


def _graphs(predictor: Predictor) -> dict[str, bytes]:
    model, graphs = predictor.module(), {}
    by_row, by_slot = {0: Dim.DYNAMIC}, {0: Dim.DYNAMIC, 1: Dim.DYNAMIC}
    by_place = {0: Dim.DYNAMIC, 2: Dim.DYNAMIC}

    def text(length: int) -> Inputs:
        shape = _N_ROWS, length
        return {"tokens": (torch.zeros(shape, dtype=torch.long), by_slot), "real": (torch.ones(shape) > 0, by_slot)}

    def examples(inputs: Inputs) -> list[Tensor]:
        return [example for example, _ in inputs.values()]

    sources: Inputs = {}
    if predictor.has_encoder:
        sources = _numbered("source", predictor.encoded(*examples(text(_N_SOURCE))), by_place)
        graphs["encoder"] = _graph(model, predictor.encoded, text(_N_SOURCE), list(sources))
    tokens, real = examples(text(_N_NEW))
    states = predictor.fixed_step(tokens, first := _FirstCache([], [], torch.arange(_N_NEW)), real, examples(sources))
    buffers = _numbered("buffer", [buffer[:, :, [0] * _ROOM] for buffer in first.buffers], by_place)
    state = buffers | _numbered("recent", first.recent, by_row)

    def step(tokens: Tensor, start: Tensor, real: Tensor, *rest: Tensor) -> list[Tensor]:
        slots = start + torch.arange(tokens.size(1))
        cache = _ScatteringCache(rest[: len(buffers)], rest[len(buffers) : len(state)], slots)
        return [predictor.fixed_step(tokens, cache, real, rest[len(state) :]), *cache.buffers, *cache.recent]

    inputs = {"tokens": (tokens, by_slot), "start": (torch.tensor(2), {}), "real": text(_ROOM)["real"]}
    graphs["step"] = _graph(model, step, inputs | state | sources, ["states", *(f"new_{name}" for name in state)])
    graphs["step"].graph.outputs[0].shape = onnx_ir.Shape(["B", "T", states.size(-1)])  # a pointer hides the width
    graphs["head"] = _graph(model, predictor.logits, {"states": (states.contiguous(), by_slot)}, ["logits"])
    return {name: onnx_ir.to_proto(graph).SerializeToString() for name, graph in graphs.items()}


def trace(pickled: bytes) -> dict[str, bytes] | str:
    """The graphs, or why there are none."""
    predictor = pickle.loads(pickled)
    try:
        model = use_plain_kernels(predictor.module())
        for parameter in list(model.parameters()):  # numpy's zeros take no memory
            torch.utils.swap_tensors(parameter, nn.Parameter(torch.from_numpy(np.zeros(parameter.shape, "f")), False))
        # Without this setting, transformers would copy the keys for each head that shares them.
        with torch.no_grad(), environment(TRANSFORMERS_SDPA_FORCE_GQA="1"):
            return _graphs(predictor)
    except MemoryError, ImportError, OSError:  # which say nothing of the model, and must not be remembered
        raise
    except Exception as error:
        while error.__cause__:
            error = error.__cause__  # type: ignore[assignment]
        return cause_of(error)
