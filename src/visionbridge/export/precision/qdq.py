"""Explicit Q/DQ in the form that TensorRT takes: symmetric, one step for an input, and one for each output channel."""

from collections.abc import Mapping

import numpy as np
import onnx_ir as ir

from visionbridge.export.graphs.editing import Editor, readers
from visionbridge.export.precision.linears import Linear
from visionbridge.export.precision.recipes import Format
from visionbridge.export.precision.smoothing import Rounded

_SMALLEST_SIZE = 2.0**-12


def fake_quantize(
    editor: Editor, value: ir.Value, step: float | None, format: Format
) -> tuple[ir.Value, ir.Value | None]:
    """Round `value` with Q/DQ. With no `step`, first divide each token by its size, and return those sizes too.

    Q/DQ has one step for a whole tensor, which a tower's few huge tokens would set for all the rest. A token's size
    passes through a linear layer unchanged, so it is taken out before and put back after.
    """
    assert value.dtype is not None
    dtype, sizes = value.dtype, None
    if step is None:
        peaks = editor.add("ReduceMax", [editor.add("Abs", [value]), editor.constant(np.array([-1]))])
        sizes = editor.add("Max", [peaks, editor.constant(np.array(_SMALLEST_SIZE, dtype.numpy()))])
        value, step = editor.add("Div", [value, sizes]), float(format.steps(np.ones(())))
    grid = editor.constant(np.array(step, dtype.numpy())), editor.constant(np.zeros((), format.dtype.numpy()))
    levels = editor.add("QuantizeLinear", [value, *grid], format.dtype)
    return editor.add("DequantizeLinear", [levels, *grid], dtype), sizes


def quantize(model: ir.Model, layers: Mapping[str, Rounded], format: Format) -> ir.Model:
    """In place, on a graph that was smoothed for these `MatMul` nodes. Each keeps the float type that it has."""
    editor = Editor(model, "quantized")
    inputs: dict[ir.Value, tuple[ir.Value, ir.Value | None]] = {}
    for linear in [Linear(node) for node in model.graph if node.name in layers]:
        value, layer = linear.input, layers[str(linear.matmul.name)]
        assert value.dtype is not None
        if value not in inputs:
            inputs[value] = fake_quantize(editor, value, layer.recipe.step, format)
        parts = layer.levels, layer.steps.astype(value.dtype.numpy()), format.round(np.zeros_like(layer.steps))
        restored = editor.add("DequantizeLinear", list(map(editor.constant, parts)), value.dtype, axis=1)
        rounded, token_sizes = inputs[value]
        linear.matmul.replace_input_with(0, rounded)
        linear.matmul.replace_input_with(1, restored)
        if token_sizes is not None:
            product = linear.matmul.outputs[0]
            uses = readers(product)
            editor.redirect(product, editor.add("Mul", [product, token_sizes]), uses, take_name=True)
    return editor.finish()
