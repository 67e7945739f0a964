"""ONNX Runtime's own attention operator, whose memory is linear in tokens. The standard one's is quadratic."""

import numpy as np
import onnx_ir as ir

from visionbridge.export.graphs.editing import Editor, readers

_SWAP_HEADS = [0, 2, 1, 3]


def fuse_attention(model: ir.Model) -> ir.Model:
    """Needs a graph whose float types are final, since a mask becomes a bias of its attention's type.

    Leaves it, in place, with `MultiHeadAttention` for each `Attention` over `[batch, heads, tokens, width]` that has
    such a form.
    """
    editor = Editor(model, "fused")
    biases: dict[ir.Value, ir.Value] = {}
    for node in [node for node in model.graph if node.op_type == "Attention"]:
        given = [value for value in node.inputs if value is not None]
        inputs, masks = given[:3], given[3:]
        # The heads and their width, which must be fixed and the same for queries, keys and values.
        sizes = {(value.shape[1], value.shape[3]) if value.shape and len(value.shape) == 4 else () for value in inputs}
        size = sizes.pop()
        plain = not node.attributes.get_int("is_causal", 0) and not node.attributes.get_float("softcap", 0.0)
        if len(masks) > 1 or len(node.outputs) != 1 or sizes or not plain or not all(map(_is_window_mask, masks)):
            continue
        if not size or not isinstance(heads := size[0], int) or not isinstance(width := size[1], int):
            continue
        # ONNX Runtime cancels these against the transposes and reshapes that the model has on either side.
        merged, split = (editor.constant(np.array(shape)) for shape in ([0, 0, heads * width], [0, 0, heads, width]))
        flat: list[ir.Value | None]
        flat = [editor.add("Reshape", [editor.add("Transpose", [x], perm=_SWAP_HEADS), merged]) for x in inputs]
        for mask in masks:
            if mask not in biases:
                assert inputs[0].dtype is not None
                levels = (editor.constant(np.array(level, inputs[0].dtype.numpy())) for level in (0, -np.inf))
                biases[mask] = editor.add("Where", [mask, *levels], inputs[0].dtype)
            flat += [None, None, biases[mask]]
        scale = node.attributes.get_float("scale", width**-0.5)
        attended = editor.add("MultiHeadAttention", flat, domain="com.microsoft", num_heads=heads, scale=scale)
        result = editor.add("Transpose", [editor.add("Reshape", [attended, split])], perm=_SWAP_HEADS)
        editor.redirect(node.outputs[0], result, readers(node.outputs[0]))
        model.opset_imports["com.microsoft"] = 1
    return editor.finish()


def _is_window_mask(mask: ir.Value) -> bool:
    shape = mask.shape
    return mask.dtype == ir.DataType.BOOL and shape is not None and len(shape) == 4 and shape[2] == shape[3] != 1
