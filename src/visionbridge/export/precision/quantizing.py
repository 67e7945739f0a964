"""Explicit Q/DQ in the form that TensorRT takes: symmetric, one step for an input, and one for each output channel."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from visionbridge.export.graphs.editing import Editor
from visionbridge.export.precision.linears import Linear
from visionbridge.export.precision.recipes import Format
from visionbridge.export.precision.smoothing import Rounded


def fake_quantize(editor: Editor, value: ir.Value, step: float, format: Format) -> ir.Value:
    assert value.dtype is not None
    grid = editor.constant(np.array(step, value.dtype.numpy())), editor.constant(np.zeros((), format.dtype.numpy()))
    return editor.add(
        "DequantizeLinear", [editor.add("QuantizeLinear", [value, *grid], format.dtype), *grid], value.dtype
    )


def quantize(model: ir.Model, layers: Mapping[str, Rounded], format: Format) -> ir.Model:
    """In place, on a graph that was smoothed for these `MatMul` nodes. Each keeps the float type that it has."""
    editor = Editor(model, "quantized")
    inputs: dict[ir.Value, ir.Value] = {}
    for linear in [Linear(node) for node in model.graph if node.name in layers]:
        value, layer = linear.input, layers[str(linear.matmul.name)]
        assert value.dtype is not None
        if value not in inputs:
            inputs[value] = fake_quantize(editor, value, layer.recipe.step, format)
        # From the weight as it now is, since the next layer's scale may have been folded into its outputs.
        sizes = [np.abs(array.astype(np.float32)).sum(0) for array in (linear.weight, layer.levels)]
        steps = np.maximum(sizes[0] / np.maximum(sizes[1], 1e-30), np.finfo(np.float16).smallest_subnormal)
        parts = layer.levels, steps.astype(value.dtype.numpy()), format.round(np.zeros_like(steps))
        restored = editor.add("DequantizeLinear", list(map(editor.constant, parts)), value.dtype, axis=1)
        linear.matmul.replace_input_with(0, inputs[value])
        linear.matmul.replace_input_with(1, restored)
    return editor.finish()
