"""Turns INT8 Q/DQ around a `MatMul` into the integer product that ONNX Runtime has CPU kernels for."""

import numpy as np
import onnx_ir as ir

from visionbridge.export.graphs.editing import FLOAT, Editor, readers


def use_integer_products(model: ir.Model) -> ir.Model:
    """Needs a graph that computes in FP32. Leaves it, in place, with `MatMulIntegerToFloat` for each INT8 product."""
    editor = Editor(model, "integer")
    middle = editor.constant(np.uint8(128))  # the fast kernels multiply unsigned inputs by signed weights
    unsigned: dict[ir.Node, ir.Value] = {}
    for node in [node for node in model.graph if node.op_type == "MatMul"]:
        restore, weights = (value and value.producer() for value in node.inputs)
        if not (restore and weights and restore.op_type == weights.op_type == "DequantizeLinear"):
            continue
        levels = restore.inputs[0]
        if levels is None or levels.dtype != ir.DataType.INT8 or (quantize := levels.producer()) is None:
            continue
        if quantize not in unsigned:
            unsigned[quantize] = editor.add("QuantizeLinear", [*quantize.inputs[:2], middle], ir.DataType.UINT8)
        inputs = [unsigned[quantize], weights.inputs[0], restore.inputs[1], weights.inputs[1], middle]
        product = editor.add("MatMulIntegerToFloat", inputs, FLOAT, "com.microsoft")
        editor.redirect(node.outputs[0], product, readers(node.outputs[0]))
        model.opset_imports["com.microsoft"] = 1
    return editor.finish()
