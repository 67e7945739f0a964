"""Puts a graph that OpenVINO has read into the form that it has fast kernels for."""

from collections.abc import Callable
from typing import Any

import numpy as np

from visionbridge.runtime.backends.openvino.library import import_openvino

_RESTORING = "Multiply", "Subtract", "Convert", "Reshape"
"""What `DequantizeLinear` becomes as it is read."""
_PRODUCTS = "MatMul", "ScaledDotProductAttention", "Convolution"
_REARRANGING = "Reshape", "Transpose"
_FOLLOWING = *_REARRANGING, "ShapeOf", "Abs", "ReduceMax", "Softmax"
"""These stay in BF16 after a product. All but the softmax, which is fused with its products, are exact in it."""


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
        scores = ops.matmul(_before_rearranging(query, ops.multiply, scale), key, False, True)
        ov.utils.replace_node(node, ops.matmul(ops.softmax(scores, -1), value, False, False))


def use_bf16_products(model: Any) -> None:
    """Put the FP16 products of an INT8 graph in BF16, all but the patch embedding. The rest is computed in FP32.

    OpenVINO's own BF16 mode rounds every value, the residual stream and the norms too. On SmolVLM that adds 40% to
    INT8's squared error, and takes a few tokens outside the gate.
    """
    ov = import_openvino()
    ops, nodes = ov.opset13, model.get_ordered_ops()
    products = [node for node in nodes if node.get_type_name() in _PRODUCTS][1:]
    narrow = {node.get_instance_id() for node in products if node.get_element_type() == ov.Type.f16}
    for node in nodes:
        floats = [port for port in node.inputs() if port.get_element_type().is_real()]
        from_narrow = [port for port in floats if port.get_source_output().get_node().get_instance_id() in narrow]
        if from_narrow and node.get_type_name() in _FOLLOWING:
            narrow.add(node.get_instance_id())
        elif node.get_instance_id() in narrow:
            for port in (port for port in floats if port not in from_narrow):
                port.replace_source_output(_before_rearranging(port.get_source_output(), ops.convert, "bf16"))
        else:
            for port in from_narrow:
                port.replace_source_output(ops.convert(port.get_source_output(), "f16").output(0))
    model.validate_nodes_and_infer_types()


def _before_rearranging(value: Any, operator: Callable[[Any, Any], Any], argument: Any) -> Any:
    """Apply an elementwise operator ahead of reshapes and transposes, so that it is fused with what made `value`."""
    ops, node = import_openvino().opset13, value.get_node()
    if node.get_type_name() not in _REARRANGING:
        return operator(value, argument).output(0)
    source, order = _before_rearranging(node.input_value(0), operator, argument), node.input_value(1)
    if node.get_type_name() == "Transpose":
        return ops.transpose(source, order).output(0)
    return ops.reshape(source, order, node.get_attributes()["special_zero"]).output(0)


def _behind_restoring(node: Any, index: int) -> Any:
    node = node.input_value(index).get_node()
    while node.get_type_name() in _RESTORING:
        node = node.input_value(0).get_node()
    return node
