"""How large each of a graph's values gets."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from visionbridge.bundle.batches import Batch
from visionbridge.export.graphs.editing import FLOAT, REARRANGING, Editor
from visionbridge.export.graphs.files import open_derived
from visionbridge.progress import track


def logits_name(attention: ir.Node) -> str:
    return f"{attention.outputs[0].name}:logits"


def measure_peaks(graph: Path, inputs: Sequence[Batch]) -> dict[str, float]:
    """The largest magnitude of each float value over these batches, by name, weights included.

    Under `logits_name` is a bound on each attention's scores, which are not values of the graph.
    """
    model = ir.load(graph)
    editor = Editor(model, "peak")
    peaks = {
        name: _largest_weight(value.const_value)
        for name, value in model.graph.initializers.items()
        if value.dtype == FLOAT and value.const_value is not None
    }
    last_axis = editor.constant(np.array([-1]))

    def largest(op_type: str, value: ir.Value, *others: ir.Value) -> ir.Value:
        sizes = editor.add(op_type, [value, *others])
        peak = editor.add("ReduceMax", [sizes], keepdims=0)
        if producer := value.producer():  # at once, so that the value need not be kept
            model.graph.insert_after(producer, [node for node in (sizes.producer(), peak.producer()) if node])
        return peak

    nodes = list(model.graph)
    values = [*model.graph.inputs, *(value for node in nodes for value in node.outputs)]
    watched: dict[str, ir.Value] = {}
    same: dict[str, str] = {}
    for value in (value for value in values if value.dtype == FLOAT):
        if (node := value.producer()) and node.op_type in REARRANGING and (source := node.inputs[0]):
            same[str(value.name)] = same.get(str(source.name), str(source.name))
        else:
            watched[str(value.name)] = largest("Abs", value)
    for node in nodes:
        if node.op_type == "Attention":
            lengths = [largest("ReduceL2", side, last_axis) for side in node.inputs[:2] if side is not None]
            scale = editor.constant(np.float32(node.attributes.get_float("scale", 1.0)))
            watched[logits_name(node)] = editor.add("Mul", [editor.add("Mul", lengths), scale])
    model.graph.outputs[:] = list(watched.values())

    session = open_derived(editor.finish(), graph.parent)
    seen = np.max(
        [session.run(None, batch.feed(session)) for batch in track(inputs, "Measuring activations' ranges")], axis=0
    )
    peaks |= zip(watched, seen.tolist(), strict=True)
    return peaks | {name: peaks.get(source, 0.0) for name, source in same.items()}


def _largest_weight(tensor: ir.TensorProtocol) -> float:
    peak = float(np.abs(tensor.numpy()).max(initial=0))
    if isinstance(tensor, ir.ExternalTensor):
        tensor.release()  # or every weight would stay mapped beside ONNX Runtime's copy
    return peak
