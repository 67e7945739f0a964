"""Folds a change of basis for attention's output projection into the value projection, where it costs nothing.

Attention averages its values channel by channel, so a shift, a scale and a rotation within each head pass through it.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from visionbridge.export.graphs.editing import Editor, readers
from visionbridge.export.precision.linears import Linear, find_groups
from visionbridge.export.precision.recipes import Recipe


@dataclass(frozen=True)
class Values:
    projection: Linear
    head_width: int


def values_behind(linears: Sequence[Linear]) -> Values | None:
    """The value projection of the attention that feeds this group, if nothing else reads what is between them."""
    value = linears[0].input
    if len(readers(value)) != len(linears) or value.is_graph_output():
        return None
    swap = _only_source(value.producer(), 0, "Reshape")
    attention = _only_source(swap, 0, "Transpose")
    if attention is None or sum(x is not None for x in attention.inputs) != 3:  # a mask may leave a row with no keys
        return None
    swap_back = _only_source(attention, 2, "Attention")
    split = _only_source(swap_back, 0, "Transpose")
    source = _only_source(split, 0, "Reshape")
    linear = Linear.at(source) or Linear.at(_only_source(source, 0, "Add"))
    if linear is None or linear.weight.shape[1] != len(linears[0].weight):
        return None
    assert swap is not None and swap_back is not None and split is not None
    if source is not linear.matmul and (linear.bias is None or linear.bias[0] is not source):
        return None
    if any(tuple(node.attributes.get_ints("perm", ())) != (0, 2, 1, 3) for node in (swap, swap_back)):
        return None
    shape = split.outputs[0].shape
    return Values(linear, width) if shape is not None and isinstance(width := shape[-1], int) else None


def fold_into_values(model: ir.Model, recipes: Mapping[str, Recipe]) -> ir.Model:
    """In place, for groups that have `values_behind` them, by name. The graph's result does not change."""
    editor, groups = Editor(model, "folded"), find_groups(model)
    for name, recipe in recipes.items():
        values = values_behind(groups[name])
        assert values is not None
        source = values.projection
        source.set(editor, recipe.directions(source.weight), recipe.inputs(source.offset))
        for linear in groups[name]:
            linear.set(editor, recipe.weights(linear.weight), linear.offset + recipe.shift @ linear.weight)
    return editor.finish()


def _only_source(node: ir.Node | None, index: int, op_type: str) -> ir.Node | None:
    """What feeds this input of `node`, if `node` is an `op_type` and nothing else reads that input."""
    value = node.inputs[index] if node is not None and node.op_type == op_type else None
    return value.producer() if value is not None and len(readers(value)) == 1 else None
