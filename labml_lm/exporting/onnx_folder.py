"""A folder with the traced step and the tokenizer, for ONNX Runtime."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..configs.reopening import LoadedRun
from ..errors import UserError
from ..runs import Run
from ..storage import atomic_folder
from ..tracing.choosing import graphs_of, require_extra
from ..tracing.graphs import Untraceable
from ..tracing.predictor import Traced
from .hf_folder import folder_problems, tokenizer_problems, write_tokenizer
from .vocabulary import Vocabulary


def problems(run: Run, out: Path) -> Iterator[str]:
    require_extra()
    if run.config.get("model") == "lstm" or run.config.get("objective") == "diffusion":
        yield "ONNX takes the step of a transformer that writes from left to right, and this run has none."
    yield from tokenizer_problems(run)
    yield from folder_problems(out)


def _joined(model: Traced, graphs: dict[str, bytes]) -> Any:
    """The step and then the output layer, with their weights."""
    import onnx

    from ..tracing.sessions import as_it_is, with_weights

    parts = [with_weights(graphs[name], model.skeleton.weights, as_it_is) for name in ("step", "head")]
    for part, values in parts:
        for name in list(values):
            part.graph.initializer.add().CopyFrom(onnx.numpy_helper.from_array(values.pop(name), name))
    (whole, _), (head, _) = parts
    step, head = whole.graph, onnx.compose.add_prefix_graph(head.graph, "head.", inplace=True)
    step.node.append(onnx.helper.make_node("Identity", ["states"], ["head.states"]))
    step.node.extend([*head.node, onnx.helper.make_node("Identity", ["head.logits"], ["logits"])])
    for weight in head.initializer:
        step.initializer.add().CopyFrom(weight)
    step.output[0].CopyFrom(head.output[0])
    step.output[0].name = "logits"
    step.ClearField("value_info")
    for each in (*step.input, *step.output):
        varying = (axis for axis in each.type.tensor_type.shape.dim if not axis.dim_value)
        for axis, name in zip(varying, ["rows", "new" if each.name in ("tokens", "logits") else "room"], strict=False):
            axis.dim_param = name
    return whole


def write(loaded: LoadedRun, out: Path) -> None:
    import onnx

    lm = loaded.language_model()
    try:
        (model := Traced(lm.predictor)).start(graphs := graphs_of(model))
    except Untraceable as error:
        raise UserError(f"An export for ONNX needs a traced step, and cannot have one: {error}.") from None
    model.sessions.clear()  # they were for the check, and hold a copy of the weights
    with atomic_folder(out) as folder:
        write_tokenizer(Vocabulary.of(lm), folder)
        whole = _joined(model, graphs)
        onnx.save_model(whole, folder / "model.onnx", save_as_external_data=True, location="model.onnx.data")
