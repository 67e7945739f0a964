"""A variant's files: writing them, and running them and graphs derived from them on the CPU."""

from pathlib import Path
from typing import Any

import onnx_ir as ir

from visionbridge.bundle.limits import LIMITS
from visionbridge.bundle.manifest import Precision, Variant
from visionbridge.export.graphs.fused_attention import fuse_attention
from visionbridge.export.graphs.integer_products import use_integer_products
from visionbridge.export.graphs.widening import compute_in_fp32, widen
from visionbridge.runtime.backends.onnx_runtime import OnnxRuntimeBackend, open_session

# Shapes and scalars stay in the graph, where parsers look for them.
_INLINE_BYTES = 256

# The passes, in order, that turn a variant's standard graph into the one that ONNX Runtime runs. Each says what it
# needs and leaves. None adds weights, so the two graphs share one file of them.
_RUNTIME_PASSES = (fuse_attention,)
_INT8_RUNTIME_PASSES = (compute_in_fp32, use_integer_products, fuse_attention)


def save_variant(model: ir.Model, folder: Path, precision: Precision) -> Variant:
    """Write the standard graph, its weights, and the graph for ONNX Runtime that is derived from it."""
    files = f"{precision}.onnx", f"{precision}.runtime.onnx", f"{precision}.weights"
    variant = Variant(*files, limits=LIMITS[f"{precision} rows"])
    (folder / variant.weights).unlink(missing_ok=True)  # not overwritten, since an earlier trial may have it mapped
    ir.save(model, folder / variant.graph, external_data=variant.weights, size_threshold_bytes=_INLINE_BYTES)
    (folder / variant.weights).touch()  # a tiny model may have put nothing in it
    derived = ir.load(folder / variant.graph)
    for graph_pass in _INT8_RUNTIME_PASSES if precision == "int8" else _RUNTIME_PASSES:
        derived = graph_pass(derived)
    ir.save(derived, folder / variant.runtime_graph)
    return variant


def open_derived(model: ir.Model, folder: Path) -> Any:
    """An ONNX Runtime session of a graph whose weights are still in `folder`. Nothing is written."""
    proto, home = ir.to_proto(fuse_attention(model)), folder
    for entry in (entry for tensor in proto.graph.initializer for entry in tensor.external_data):
        # In the hub's cache every file is a link, which ONNX Runtime follows only from a graph that is one too.
        if entry.key == "location" and (folder / entry.value).parent == folder:
            real = (folder / entry.value).resolve()
            home, entry.value = real.parent, real.name
    return open_session(proto.SerializeToString(), home)


def cpu_backend(folder: Path, variant: Variant, precision: Precision) -> OnnxRuntimeBackend:
    """The variant's runtime graph, as the cpu backend runs it."""
    return OnnxRuntimeBackend(open_session(folder / variant.runtime_graph), precision)


def simulated_backend(folder: Path, variant: Variant, precision: Precision) -> OnnxRuntimeBackend:
    """The variant's standard graph, with the rounding and overflow that ONNX Runtime would hide by widening it."""
    model = widen(ir.load(folder / variant.graph), keep_rounding=True)
    backend = OnnxRuntimeBackend(open_derived(model, folder), precision)
    backend.description += f", simulating {precision}"
    backend.simulated = True
    return backend
