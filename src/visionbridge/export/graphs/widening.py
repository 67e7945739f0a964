"""Makes a 16-bit graph compute in FP32, which is all that a CPU can do with it."""

import onnx_ir as ir

from visionbridge.export.graphs.editing import FLOAT, REARRANGING, Editor, readers

_NARROW = ir.DataType.FLOAT16, ir.DataType.BFLOAT16


def compute_in_fp32(model: ir.Model) -> ir.Model:
    """Needs a graph of standard operators. Leaves it, in place, with FP32 for every 16-bit result."""
    return widen(model, keep_rounding=False)


def widen(model: ir.Model, keep_rounding: bool) -> ir.Model:
    """In place. With `keep_rounding`, each result is rounded to the type it had, and overflows as it would."""
    editor = Editor(model, "widened")
    nodes = list(model.graph)
    for value in list(model.graph.initializers.values()):
        if value.dtype in _NARROW:
            uses = readers(value)
            editor.redirect(value, editor.cast(value, FLOAT), uses)
    for node in nodes:
        for value in node.outputs:
            if (dtype := value.dtype) is not None and dtype in _NARROW:
                value.type = ir.TensorType(FLOAT)
                if node.op_type == "Cast":
                    node.attributes["to"] = ir.AttrInt64("to", int(FLOAT))
                if keep_rounding and node.op_type not in REARRANGING:
                    uses = readers(value)
                    editor.redirect(value, editor.cast(editor.cast(value, dtype), FLOAT), uses)
    return editor.finish()
