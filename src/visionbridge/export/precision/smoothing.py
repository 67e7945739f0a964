"""Applies recipes to an FP32 graph: each group's change of basis, folded where it can be, and its rounded weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from visionbridge.export.graphs.editing import Editor, constant_of, readers
from visionbridge.export.precision.linears import Linear, find_groups
from visionbridge.export.precision.recipes import BLOCK, HADAMARD, Recipe


@dataclass(frozen=True)
class Rounded:
    """One linear layer in 8 bits."""

    recipe: Recipe
    levels: np.ndarray
    """`[inputs, outputs]`, in the recipe's basis."""
    steps: np.ndarray


def smooth(model: ir.Model, layers: Mapping[str, Rounded], untouched: Collection[str]) -> ir.Model:
    """In place, for whole groups of `MatMul` nodes, by name. The values named in `untouched` keep their meaning."""
    editor = Editor(model, "smooth")
    # In the graph's order, since a fold changes an earlier layer.
    for name, linears in find_groups(model).items():
        if linears[0].matmul.name not in layers:
            continue
        recipe = layers[str(linears[0].matmul.name)].recipe
        value = linears[0].input
        private = name not in untouched and len(readers(value)) == len(linears)
        changed = recipe.shift.any() or (recipe.scale != 1).any()
        if changed and not (
            private and (_fold_into_norm(editor, value, recipe) or _fold_into_values(editor, value, recipe))
        ):
            shifted = editor.add("Sub", [value, editor.constant(recipe.shift)])
            value = editor.add("Mul", [shifted, editor.constant(1 / recipe.scale)])
        if recipe.rotated:
            value = _rotated(editor, value, linears[0].input, len(recipe.scale))
        for linear in linears:
            layer = layers[str(linear.matmul.name)]
            weight = layer.levels.astype(np.float32) * layer.steps
            _set(editor, linear, weight, _bias(linear) + recipe.shift @ linear.weight)
            linear.matmul.replace_input_with(0, value)
    return editor.finish()


def _bias(linear: Linear) -> np.ndarray:
    bias = constant_of(linear.bias[0].inputs[linear.bias[1]]) if linear.bias else None
    return np.zeros(linear.weight.shape[1], np.float32) if bias is None else bias


def _set(editor: Editor, linear: Linear, weight: np.ndarray, bias: np.ndarray) -> None:
    linear.matmul.replace_input_with(1, editor.constant(weight))
    if linear.bias:
        linear.bias[0].replace_input_with(linear.bias[1], editor.constant(bias))
    elif bias.any():
        product = linear.matmul.outputs[0]
        uses = readers(product)
        editor.redirect(product, editor.add("Add", [product, editor.constant(bias)]), uses, take_name=True)


def _fold_into_norm(editor: Editor, value: ir.Value, recipe: Recipe) -> bool:
    norm = value.producer()
    if norm is None or norm.op_type != "LayerNormalization" or len(norm.inputs) != 3:
        return False
    gain, offset = map(constant_of, norm.inputs[1:])
    if gain is None or offset is None or gain.ndim != 1:
        return False
    norm.replace_input_with(1, editor.constant(gain / recipe.scale))
    norm.replace_input_with(2, editor.constant((offset - recipe.shift) / recipe.scale))
    return True


def _fold_into_values(editor: Editor, value: ir.Value, recipe: Recipe) -> bool:
    """Attention averages its values channel by channel, so a shift and a scale pass through it unchanged."""
    merge = value.producer()
    swap = _only_source(merge, 0, "Reshape")
    attention = _only_source(swap, 0, "Transpose")
    if attention is None or sum(x is not None for x in attention.inputs) != 3:  # a mask may leave a row with no keys
        return False
    swap_back = _only_source(attention, 2, "Attention")
    split = _only_source(swap_back, 0, "Transpose")
    source = _only_source(split, 0, "Reshape")
    linear = Linear.at(source) or Linear.at(_only_source(source, 0, "Add"))
    if linear is None or linear.weight.shape[1] != len(recipe.scale):
        return False
    assert swap is not None and swap_back is not None
    ends_at_source = source is linear.matmul or (linear.bias is not None and linear.bias[0] is source)
    if not ends_at_source or any(
        tuple(node.attributes.get_ints("perm", ())) != (0, 2, 1, 3) for node in (swap, swap_back)
    ):
        return False
    _set(editor, linear, linear.weight / recipe.scale, (_bias(linear) - recipe.shift) / recipe.scale)
    return True


def _only_source(node: ir.Node | None, index: int, op_type: str) -> ir.Node | None:
    """What feeds this input of `node`, if `node` is an `op_type` and nothing else reads that input."""
    value = node.inputs[index] if node is not None and node.op_type == op_type else None
    return value.producer() if value is not None and len(readers(value)) == 1 else None


def _rotated(editor: Editor, value: ir.Value, like: ir.Value, width: int) -> ir.Value:
    assert like.shape is not None
    leading = [0] * (len(like.shape) - 2)
    blocks = editor.add("Reshape", [value, editor.constant(np.array([*leading, -1, BLOCK]))])
    mixed = editor.add("MatMul", [blocks, editor.constant(HADAMARD)])
    return editor.add("Reshape", [mixed, editor.constant(np.array([*leading, -1, width]))])
