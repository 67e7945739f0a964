"""A variant's files: writing them, and running a graph that was derived from them."""

from pathlib import Path
from typing import Any

import onnx_ir as ir

from visionbridge.bundle.manifest import Precision, Variant
from visionbridge.export.graphs.fused_attention import fuse_attention
from visionbridge.runtime.backends.onnx_runtime import open_session

# Shapes and scalars stay in the graph, where parsers look for them.
_INLINE_BYTES = 256


def save_variant(model: ir.Model, folder: Path, precision: Precision) -> Variant:
    variant = Variant(f"{precision}.onnx", f"{precision}.runtime.onnx", f"{precision}.weights")
    ir.save(model, folder / variant.graph, external_data=variant.weights, size_threshold_bytes=_INLINE_BYTES)
    (folder / variant.weights).touch()  # a tiny model may have put nothing in it
    ir.save(fuse_attention(ir.load(folder / variant.graph)), folder / variant.runtime_graph)
    return variant


def open_derived(model: ir.Model, folder: Path) -> Any:
    """An ONNX Runtime session of a graph whose weights are still in `folder`. Nothing is written."""
    return open_session(ir.to_proto(fuse_attention(model)).SerializeToString(), folder)
