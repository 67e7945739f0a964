"""Changes to a graph that OpenVINO has read, which it needs in order to be both fast and right."""

from typing import Any

import numpy as np

from visionbridge.runtime.backends.openvino.library import import_openvino

_RESTORING = "Multiply", "Subtract", "Convert", "Reshape"
"""What `DequantizeLinear` becomes as it is read."""


def keep_positions_precise(model: Any) -> None:
    """Keep in FP32 all that is worked out from the tables alone, such as rotary angles.

    In BF16, an angle's rounding grows with the position. A large image would be wrong while the probes passed.
    """
    pixels, *tables = (parameter.get_instance_id() for parameter in model.get_parameters())
    from_pixels, from_tables = {pixels}, set(tables)
    for node in model.get_ordered_ops():
        sources = {value.get_node().get_instance_id() for value in node.input_values()}
        if sources & from_pixels and node.get_type_name() != "ShapeOf":
            from_pixels.add(node.get_instance_id())
        elif sources & from_tables:
            from_tables.add(node.get_instance_id())
            node.get_rt_info()["precise_0"] = ""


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


def _behind_restoring(node: Any, index: int) -> Any:
    node = node.input_value(index).get_node()
    while node.get_type_name() in _RESTORING:
        node = node.input_value(0).get_node()
    return node
