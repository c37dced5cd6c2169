"""Graphs with a model's weights in them, ready to run."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import numpy as np
import onnx
import onnxruntime
import torch
from torch import Tensor

from .int8 import Rewrite, Rewritten

Weights = Mapping[str, Callable[[], Tensor]]
_LARGEST_COPY = 1 << 16  # a larger table stays an input, so that it is shared with torch


def _merged(siblings: list[onnx.NodeProto], weights: Weights, rewrite: Rewrite) -> Rewritten:
    """Linear layers of one input, such as those for queries, keys and values, as one product."""
    matrices = [weights[node.input[1]]() for node in siblings]
    if len(siblings) == 1:
        return rewrite(siblings[0], matrices[0])
    joined, outputs = f"{siblings[0].output[0]}.joined", [node.output[0] for node in siblings]
    product = onnx.helper.make_node("MatMul", [siblings[0].input[0], f"{joined}.matrix"], [joined])
    nodes, constants = rewrite(product, torch.cat(matrices, 1))
    split = onnx.helper.make_node("Split", [joined, f"{joined}.widths"], outputs, axis=-1)
    return [*nodes, split], constants | {f"{joined}.widths": torch.tensor([each.size(1) for each in matrices])}


def as_it_is(node: onnx.NodeProto, matrix: Tensor) -> Rewritten:
    return [node], {node.input[1]: matrix}


def with_weights(graph: bytes, weights: Weights, rewrite: Rewrite) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """A graph without its weights among the inputs, and their values. `rewrite` replaces each linear layer."""
    model, groups = onnx.load_from_string(graph), defaultdict[Any, list[onnx.NodeProto]](list)
    for i, node in enumerate(model.graph.node):
        is_linear = node.op_type == "MatMul" and node.input[1] in weights and node.input[1].endswith(".matrix")
        groups[node.input[0] if is_linear else i].append(node)
    nodes, values = list[onnx.NodeProto](), dict[str, np.ndarray]()
    for key, group in groups.items():
        new, constants = _merged(group, weights, rewrite) if isinstance(key, str) else (group, {})
        nodes += new
        values |= {name: tensor.contiguous().numpy() for name, tensor in constants.items()}
    others = {name for node in nodes for name in node.input} & weights.keys() - values.keys()
    values |= {name: weights[name]().contiguous().numpy() for name in sorted(others)}
    inputs = [given for given in model.graph.input if given.name not in weights]
    for field, entries in (("node", nodes), ("input", inputs)):
        model.graph.ClearField(field)
        getattr(model.graph, field).extend(entries)
    if any(node.domain == "com.microsoft" for node in nodes):
        model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model, values


class Session:
    def __init__(self, graph: bytes, weights: Weights, rewrite: Rewrite) -> None:
        model, values = with_weights(graph, weights, rewrite)
        self.inputs = {given.name: given.type.tensor_type for given in model.graph.input}
        self.outputs = {made.name: made.type.tensor_type for made in model.graph.output}
        self.tables, external = dict[str, np.ndarray](), {}
        for name, value in values.items():
            kind = onnx.helper.np_dtype_to_tensor_dtype(value.dtype)
            if value.size <= _LARGEST_COPY:
                model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
            elif ".matrix" in name:  # a graph can hold 2 GB at most, so these go in beside it
                stub = model.graph.initializer.add(name=name, dims=value.shape, data_type=kind, data_location=1)
                stub.external_data.add(key="location", value="memory")
                external[name] = onnxruntime.OrtValue.ortvalue_from_numpy(value)
            else:
                model.graph.input.append(onnx.helper.make_tensor_value_info(name, kind, value.shape))
                self.tables[name] = value
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = torch.get_num_threads(), 4
        options.add_session_config_entry("session.force_spinning_stop", "1")  # other threads need the cores next
        options.add_external_initializers(list(external), list(external.values()))
        self.runtime = onnxruntime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])

    def __call__(self, **inputs: np.ndarray) -> list[np.ndarray]:
        return self.runtime.run(None, inputs | self.tables)

    def bound(self, inputs: Mapping[str, np.ndarray], outputs: Mapping[str, np.ndarray]) -> Callable[[], None]:
        """A function that runs the graph on these very arrays, with nothing to look up or to copy."""
        binding = self.runtime.io_binding()
        for bind, arrays in ((binding.bind_input, {**inputs, **self.tables}), (binding.bind_output, outputs)):
            for name, array in arrays.items():
                bind(name, "cpu", 0, array.dtype.type, array.shape, array.ctypes.data)
        return partial(self.runtime.run_with_iobinding, binding)

    def zeros(self, name: str, *sizes: int) -> np.ndarray:
        """For an input or an output, with these sizes for the axes that vary."""
        kind, given = self.inputs.get(name) or self.outputs[name], iter(sizes)
        shape = [axis.dim_value or next(given) for axis in kind.shape.dim]
        return np.zeros(shape, onnx.helper.tensor_dtype_to_np_dtype(kind.elem_type))
