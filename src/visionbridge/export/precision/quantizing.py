"""Explicit Q/DQ in the form that TensorRT takes: symmetric, one step for an input, and one for each output channel."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from visionbridge.export.graphs.editing import Editor
from visionbridge.export.precision.linears import Linear
from visionbridge.export.precision.recipes import Format


def fake_quantize(editor: Editor, value: ir.Value, step: float, format: Format) -> ir.Value:
    assert value.dtype is not None
    grid = editor.constant(np.array(step, value.dtype.numpy())), editor.constant(np.zeros((), format.dtype.numpy()))
    return editor.add(
        "DequantizeLinear", [editor.add("QuantizeLinear", [value, *grid], format.dtype), *grid], value.dtype
    )


def quantize(model: ir.Model, steps: Mapping[str, float], format: Format) -> ir.Model:
    """In place, for the `MatMul` nodes that `steps` names. Each keeps the float type that it has."""
    editor = Editor(model, "quantized")
    inputs: dict[ir.Value, ir.Value] = {}
    for linear in [Linear(node) for node in model.graph if node.name in steps]:
        value, weight = linear.input, linear.weight.astype(np.float32)
        assert value.dtype is not None
        if value not in inputs:
            inputs[value] = fake_quantize(editor, value, steps[str(linear.matmul.name)], format)
        scales = format.steps(np.abs(weight).max(0))
        parts = format.round(weight / scales), scales.astype(value.dtype.numpy()), format.round(np.zeros_like(scales))
        restored = editor.add("DequantizeLinear", list(map(editor.constant, parts)), value.dtype, axis=1)
        linear.matmul.replace_input_with(0, inputs[value])
        linear.matmul.replace_input_with(1, restored)
    return editor.finish()
