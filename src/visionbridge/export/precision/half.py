"""FP16 and BF16: everything in 16 bits but norms, and whatever `measure_peaks` found too near the format's limits."""

from collections.abc import Collection, Mapping

import onnx_ir as ir

from visionbridge.export.graphs.editing import FLOAT, REARRANGING, Editor, constant_of
from visionbridge.export.precision.ranges import logits_name

HALF_TYPES = {"fp16": ir.DataType.FLOAT16, "bf16": ir.DataType.BFLOAT16}
# These operators do most of the arithmetic.
HEAVY = {"MatMul", "Gemm", "Conv", "Attention"}
# These are in 16 bits if an input is. Every other operator stays in FP32, and so do norms, whether fused or spelt out.
_FOLLOWING = {
    *("Add", "Sub", "Mul", "Neg", "Gelu", "Relu", "Sigmoid", "Tanh", "Where", "MaxPool"),
    *("RotaryEmbedding", "Swish", "Clip", "Min", "Max"),
    *REARRANGING,
    *("Expand", "Concat", "Split", "Slice", "Gather"),
}
_FP16_MAX = 65504.0
# Images that were not measured may go this many times higher than any that was.
_HEADROOM = 8
# If a tensor's largest value is under this, most of it is subnormal in FP16.
_FP16_SMALL = 2.0**-12


def to_half(
    model: ir.Model, dtype: ir.DataType, peaks: Mapping[str, float], kept: Collection[ir.Node] = ()
) -> ir.Model:
    """Converts an FP32 graph in place. Its input and output keep their types, and its values their names.

    The nodes that are `kept` stay in FP32.
    """
    editor = Editor(model, "half")
    converted: dict[tuple[ir.Value, ir.DataType], ir.Value] = {}

    def as_type(value: ir.Value, wanted: ir.DataType) -> ir.Value:
        if value.dtype != wanted and (value, wanted) not in converted:
            weights = constant_of(value)
            converted[value, wanted] = (
                editor.cast(value, wanted) if weights is None else editor.constant(weights.astype(wanted.numpy()))
            )
        return converted.get((value, wanted), value)

    for node in list(model.graph):
        inputs = {index: x for index, x in enumerate(node.inputs) if x is not None and x.dtype in (FLOAT, dtype)}
        wanted = (node.op_type in HEAVY and node not in kept) or (
            node.op_type in _FOLLOWING and any(value.dtype == dtype for value in inputs.values())
        )
        low = wanted and (dtype == ir.DataType.BFLOAT16 or _fits_fp16(node, list(inputs.values()), peaks))
        if node.op_type not in ("Shape", "Size"):
            for index, value in inputs.items():
                node.replace_input_with(index, as_type(value, dtype if low else FLOAT))
        for value in node.outputs:
            if low and value.dtype == FLOAT:
                value.type = ir.TensorType(dtype)
    for value in list(model.graph.outputs):
        if value.dtype == dtype:
            editor.redirect(value, editor.cast(value, FLOAT), [])
    return editor.finish()


def _fits_fp16(node: ir.Node, inputs: list[ir.Value], peaks: Mapping[str, float]) -> bool:
    if node.op_type == "Attention" and not peaks[logits_name(node)] < _FP16_MAX:
        return False
    for value in [*inputs, *node.outputs]:
        peak = peaks.get(str(value.name), 0.0)
        # A tiny term of a sum does no harm by being rounded away; a tiny factor does.
        if not peak < _FP16_MAX / _HEADROOM or (0 < peak < _FP16_SMALL and node.op_type not in ("Add", "Sub")):
            return False
    return True
