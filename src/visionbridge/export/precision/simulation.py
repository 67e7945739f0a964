"""Runs a 16-bit graph on the CPU with its rounding and overflow. Left alone, ONNX Runtime would widen it to FP32."""

from pathlib import Path

import onnx_ir as ir

from visionbridge.bundle.manifest import Precision
from visionbridge.export.graphs.editing import FLOAT, Editor, readers
from visionbridge.export.graphs.files import open_derived
from visionbridge.runtime.backends.onnx_runtime import OnnxRuntimeBackend

_HALVES = ir.DataType.FLOAT16, ir.DataType.BFLOAT16


def simulate(model: ir.Model) -> ir.Model:
    """In place: each operator computes in FP32, and its result is rounded to the type it had."""
    editor = Editor(model, "simulated")
    nodes = list(model.graph)
    for value in list(model.graph.initializers.values()):
        if value.dtype in _HALVES:
            uses = readers(value)
            editor.redirect(value, editor.cast(value, FLOAT), uses)
    for node in nodes:
        for value in node.outputs:
            if (dtype := value.dtype) in _HALVES:
                assert dtype is not None
                uses = readers(value)
                if node.op_type != "Cast":
                    value.type = ir.TensorType(FLOAT)
                rounded = value if node.op_type == "Cast" else editor.cast(value, dtype)
                editor.redirect(value, editor.cast(rounded, FLOAT), uses)
    return editor.finish()


def simulated_backend(graph: Path, precision: Precision) -> OnnxRuntimeBackend:
    backend = OnnxRuntimeBackend(open_derived(simulate(ir.load(graph)), graph.parent), precision)
    backend.description += f", simulating {precision}"
    backend.simulated = True
    return backend
