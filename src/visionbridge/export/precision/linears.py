"""Finds a graph's linear layers."""

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from visionbridge.export.graphs.editing import Editor, constant_of, readers


@dataclass(frozen=True)
class Linear:
    """`MatMul` by a constant `[inputs, outputs]`, and the `Add` of its bias if it has one."""

    matmul: ir.Node

    @classmethod
    def at(cls, node: ir.Node | None) -> "Linear | None":
        if node is None or node.op_type != "MatMul" or (weight := node.inputs[1]) is None:
            return None
        return cls(node) if weight.const_value is not None and len(weight.const_value.shape) == 2 else None

    @property
    def input(self) -> ir.Value:
        assert self.matmul.inputs[0] is not None
        return self.matmul.inputs[0]

    @property
    def weight(self) -> np.ndarray:
        weight = constant_of(self.matmul.inputs[1])
        assert weight is not None
        return weight

    @property
    def bias(self) -> tuple[ir.Node, int] | None:
        """The `Add`, and which of its inputs is the bias."""
        uses = readers(self.matmul.outputs[0])
        if len(uses) != 1 or uses[0][0].op_type != "Add":
            return None
        node, index = uses[0]
        bias = constant_of(node.inputs[1 - index])
        return (node, 1 - index) if bias is not None and bias.shape == self.weight.shape[1:] else None

    @property
    def offset(self) -> np.ndarray:
        """The bias, or zeros."""
        bias = constant_of(self.bias[0].inputs[self.bias[1]]) if self.bias else None
        return np.zeros(self.weight.shape[1], np.float32) if bias is None else bias

    def set(self, editor: Editor, weight: np.ndarray, bias: np.ndarray) -> None:
        """Give the layer a new weight and bias."""
        self.matmul.replace_input_with(1, editor.constant(weight))
        if self.bias:
            self.bias[0].replace_input_with(self.bias[1], editor.constant(bias))
        elif bias.any():
            product = self.matmul.outputs[0]
            uses = readers(product)
            editor.redirect(product, editor.add("Add", [product, editor.constant(bias)]), uses, take_name=True)


def find_groups(model: ir.Model) -> dict[str, list[Linear]]:
    """Linear layers by the name of their input. Those that share one, as Q, K and V do, are quantized together."""
    groups: dict[str, list[Linear]] = {}
    # Pixels and tables that have been through no layer yet. The patch embedding loses most by being rounded.
    plain = {value for value in model.graph.inputs if value.dtype != ir.DataType.FLOAT}
    for node in model.graph:
        sources = [x for x in node.inputs if x is not None and x.const_value is None]
        if node.op_type not in ("MatMul", "Gemm", "Conv") and all(x in plain for x in sources):
            plain.update(node.outputs)
    for linear in filter(None, map(Linear.at, model.graph)):
        if linear.input.const_value is None and linear.input not in plain:
            groups.setdefault(str(linear.input.name), []).append(linear)
    return groups
