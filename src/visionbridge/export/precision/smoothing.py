"""Applies recipes to an FP32 graph: each group's change of basis, folded where it can be, and its rounded weights."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from visionbridge.export.graphs.editing import Editor, constant_of, readers
from visionbridge.export.precision.linears import find_groups
from visionbridge.export.precision.recipes import Recipe, rotation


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
    for name, linears in find_groups(model).items():
        if linears[0].matmul.name not in layers:
            continue
        recipe = layers[str(linears[0].matmul.name)].recipe
        value = linears[0].input
        private = name not in untouched and len(readers(value)) == len(linears)
        changed = recipe.shift.any() or (recipe.scale != 1).any()
        if changed and not (private and _fold_into_norm(editor, value, recipe)):
            shifted = editor.add("Sub", [value, editor.constant(recipe.shift)])
            value = editor.add("Mul", [shifted, editor.constant(1 / recipe.scale)])
        if recipe.block:
            value = _rotated(editor, value, linears[0].input, len(recipe.scale), recipe.block)
        for linear in linears:
            layer = layers[str(linear.matmul.name)]
            weight = layer.levels.astype(np.float32) * layer.steps
            linear.set(editor, weight, linear.offset + recipe.shift @ linear.weight)
            linear.matmul.replace_input_with(0, value)
    return editor.finish()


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


def _rotated(editor: Editor, value: ir.Value, like: ir.Value, width: int, block: int) -> ir.Value:
    assert like.shape is not None
    leading = [0] * (len(like.shape) - 2)
    blocks = editor.add("Reshape", [value, editor.constant(np.array([*leading, -1, block]))])
    mixed = editor.add("MatMul", [blocks, editor.constant(rotation(block))])
    return editor.add("Reshape", [mixed, editor.constant(np.array([*leading, -1, width]))])
