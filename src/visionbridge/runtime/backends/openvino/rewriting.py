"""Puts a graph that OpenVINO has read into the form that it has fast kernels for."""

from typing import Any

import numpy as np

from visionbridge.runtime.backends.openvino.library import import_openvino

_RESTORING = "Multiply", "Subtract", "Convert", "Reshape"
"""What `DequantizeLinear` becomes as it is read."""


def use_integer_products(model: Any) -> None:
    """Turn each Q/DQ pair around a product, which is in FP16, into the FP32 form that OpenVINO fuses."""
    ov = import_openvino()
    ops, rounded = ov.opset13, dict[int, Any]()
    for node in model.get_ordered_ops():
        if node.get_type_name() != "MatMul":
            continue
        quantize, levels = (_behind_restoring(node, index) for index in range(2))
        if quantize.get_type_name() != "FakeQuantize" or levels.get_element_type() != ov.Type.i8:
            continue
        if quantize.get_instance_id() not in rounded:
            values, low, high = quantize.input_values()[:3]
            rounded[quantize.get_instance_id()] = ops.fake_quantize(values, low, high, low, high, 256)
        steps = _behind_restoring(node.input_value(1).get_node(), 1).get_data().astype(np.float32)
        weight = ops.multiply(ops.convert(levels, "f32"), ops.constant(steps.reshape(1, -1)))
        product = ops.matmul(rounded[quantize.get_instance_id()], weight, False, False)
        ov.utils.replace_node(node, ops.convert(product, node.get_element_type()))


def spell_out_attention(model: Any) -> None:
    """Write each unmasked attention as two products and a softmax, with its scale on the queries.

    OpenVINO fuses either form, but in its own it also scales every score and adds a mask of zeros to it.
    """
    ov = import_openvino()
    ops = ov.opset13
    for node in model.get_ordered_ops():
        if node.get_type_name() != "ScaledDotProductAttention" or node.get_input_size() != 5:
            continue
        query, key, value, mask, scale = node.input_values()
        if len(mask.get_partial_shape()) or node.get_attributes()["causal"]:
            continue
        scores = ops.matmul(ops.multiply(query, scale), key, False, True)
        ov.utils.replace_node(node, ops.matmul(ops.softmax(scores, -1), value, False, False))


def _behind_restoring(node: Any, index: int) -> Any:
    node = node.input_value(index).get_node()
    while node.get_type_name() in _RESTORING:
        node = node.input_value(0).get_node()
    return node
