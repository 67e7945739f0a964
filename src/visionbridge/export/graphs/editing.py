"""Small tools that every graph pass uses."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike
from onnx_ir.passes import common as passes

FLOAT = ir.DataType.FLOAT
REARRANGING = {"Reshape", "Transpose", "Flatten", "Squeeze", "Unsqueeze", "Identity"}
"""Operators whose result has the same numbers as their first input."""


def constant_of(value: ir.Value | None) -> np.ndarray | None:
    return None if value is None or value.const_value is None else value.const_value.numpy()


def readers(value: ir.Value) -> list[tuple[ir.Node, int]]:
    return [(use.node, use.idx) for use in value.uses()]


class Editor:
    """Adds nodes and constants to a graph under names that are not taken. `finish` puts the graph in order."""

    def __init__(self, model: ir.Model, prefix: str) -> None:
        self.model = model
        self.graph = model.graph
        self._names = (f"{prefix}_{number}" for number in itertools.count())

    def constant(self, array: ArrayLike) -> ir.Value:
        name = next(self._names)
        tensor = ir.tensor(np.asarray(array, order="C"), name=name)
        value = ir.Value(
            name=name, shape=ir.Shape(np.shape(array)), type=ir.TensorType(tensor.dtype), const_value=tensor
        )
        self.graph.register_initializer(value)
        return value

    def add(
        self,
        op_type: str,
        inputs: Sequence[ir.Value | None],
        dtype: ir.DataType | None = None,
        domain: str = "",
        **attributes: Any,
    ) -> ir.Value:
        """The output of a new node. It has the type of the first input unless `dtype` is given."""
        name = next(self._names)
        assert inputs[0] is not None
        output = ir.Value(name=name, type=inputs[0].type if dtype is None else ir.TensorType(dtype))
        self.graph.append(ir.node(op_type, inputs, attributes, domain=domain, outputs=[output], name=f"node_{name}"))
        return output

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        output = self.add("Cast", [value], dtype, to=int(dtype))
        output.shape = value.shape
        return output

    def redirect(
        self, old: ir.Value, new: ir.Value, uses: Sequence[tuple[ir.Node, int]], take_name: bool = False
    ) -> None:
        """Make `uses` read `new`. If `old` is an output of the graph, `new` takes its place and its name."""
        for node, index in uses:
            node.replace_input_with(index, new)
        new.shape = old.shape
        if old.is_graph_output():
            self.graph.outputs[list(self.graph.outputs).index(old)] = new
        if take_name or new.is_graph_output():
            old.name, new.name = new.name, old.name

    def finish(self) -> ir.Model:
        self.graph.sort()
        passes.RemoveUnusedNodesPass()(self.model)
        return self.model
