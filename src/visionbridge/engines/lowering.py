"""Spells out the operators of opset 23 in older ones, for a TensorRT that cannot read them.

Attention becomes the two products and the softmax that TensorRT recognizes and fuses. Only shapes and scalars are
added, so the lowered graph reads the variant's own file of weights.
"""

import itertools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from numpy.typing import ArrayLike

from visionbridge.errors import UnavailableError

_OPSET = 22  # the first whose convolution takes BF16


class _Replacement:
    """The nodes that take the place of one."""

    def __init__(self, old: ir.Node) -> None:
        self.old = old
        self.nodes: list[ir.Node] = []
        self._names = (f"{old.outputs[0].name}_lowered_{number}" for number in itertools.count())

    def __call__(self, op_type: str, *inputs: ir.Value | Sequence[int], **attributes: Any) -> ir.Value:
        """The output of a new node. A list of numbers stands for a constant."""
        values = [x if isinstance(x, ir.Value) else self.constant(x, ir.DataType.INT64) for x in inputs]
        name = next(self._names)
        self.nodes.append(ir.node(op_type, values, attributes, outputs=[ir.Value(name=name)], name=name))
        return self.nodes[-1].outputs[0]

    def constant(self, value: ArrayLike, dtype: ir.DataType | None) -> ir.Value:
        assert dtype is not None
        return self("Constant", value=ir.tensor(np.array(value).astype(dtype.numpy())))

    def length(self, value: ir.Value, axis: int) -> int:
        length = None if value.shape is None else value.shape[axis]
        if not isinstance(length, int):
            raise self.refusal()
        return length

    def refusal(self) -> UnavailableError:
        return UnavailableError(f"This graph's form of {self.old.op_type} needs TensorRT 10.15 or newer. Upgrade it.")


def _attention(add: _Replacement, query: ir.Value, key: ir.Value, value: ir.Value, *masks: ir.Value) -> ir.Value:
    """Over `[batch, heads, tokens, width]`."""
    settings, dtype = add.old.attributes, query.dtype
    unusual = settings.get_int("is_causal") or settings.get_float("softcap") or "q_num_heads" in settings
    if unusual or len(masks) > 1:
        raise add.refusal()
    heads, key_heads = add.length(query, 1), add.length(key, 1)
    if key_heads != heads:
        shared = [head * key_heads // heads for head in range(heads)]
        key, value = add("Gather", key, shared, axis=1), add("Gather", value, shared, axis=1)
    scale = add.constant(settings.get_float("scale", add.length(query, 3) ** -0.5), dtype)
    scores = add("MatMul", add("Mul", query, scale), add("Transpose", key, perm=[0, 1, 3, 2]))
    for mask in masks:
        if mask.dtype == ir.DataType.BOOL:
            mask = add("Where", mask, add.constant(0, dtype), add.constant(-np.inf, dtype))
        scores = add("Add", scores, mask)
    return add("MatMul", add("Softmax", scores, axis=-1), value)


def _rotary_embedding(add: _Replacement, values: ir.Value, cos: ir.Value, sin: ir.Value, *ids: ir.Value) -> ir.Value:
    """Over `[batch, tokens, hidden]`, with tables of `[batch, tokens, width / 2]`."""
    settings = add.old.attributes
    heads, hidden = settings.get_int("num_heads"), add.length(values, -1)
    if ids or not heads or settings.get_int("interleaved") or settings.get_int("rotary_embedding_dim"):
        raise add.refusal()
    width = hidden // heads
    split = add("Reshape", values, [0, 0, heads, width])
    first, second = (add("Slice", split, [start], [start + width // 2], [3]) for start in (0, width // 2))
    cos, sin = add("Unsqueeze", cos, [2]), add("Unsqueeze", sin, [2])
    real = add("Sub", add("Mul", first, cos), add("Mul", second, sin))
    imaginary = add("Add", add("Mul", first, sin), add("Mul", second, cos))
    return add("Reshape", add("Concat", real, imaginary, axis=3), [0, 0, hidden])


def _rms_normalization(add: _Replacement, values: ir.Value, scale: ir.Value) -> ir.Value:
    """Every variant keeps its norms in FP32, so the squares cannot overflow."""
    settings = add.old.attributes
    if (axis := settings.get_int("axis", -1)) >= 0:
        if values.shape is None:
            raise add.refusal()
        axis -= len(values.shape)
    mean = add("ReduceMean", add("Mul", values, values), list(range(axis, 0)))
    root = add("Sqrt", add("Add", mean, add.constant(settings.get_float("epsilon", 1e-5), values.dtype)))
    return add("Mul", add("Div", values, root), scale)


_LOWERINGS: dict[str, Callable[..., ir.Value]] = {
    "Attention": _attention,
    "RotaryEmbedding": _rotary_embedding,
    "RMSNormalization": _rms_normalization,
}


def lower(graph: Path) -> bytes:
    """The serialized graph, whose weights are to be looked for beside `graph`."""
    model = ir.load(graph)
    for node in [node for node in model.graph if node.op_type in _LOWERINGS]:
        add = _Replacement(node)
        result = _LOWERINGS[node.op_type](add, *(value for value in node.inputs if value is not None))
        ir.convenience.replace_nodes_and_values(model.graph, node, [node], add.nodes, node.outputs, [result])
    model.opset_imports[""] = _OPSET
    return bytes(ir.to_proto(model).SerializeToString())
