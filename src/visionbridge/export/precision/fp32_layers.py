"""Keeps a tower's first layers in FP32, if its later ones magnify FP16's rounding on a few tokens.

Some encoders turn a few tokens into huge ones part of the way through. Any rounding before that point moves a token
that could go either way tens of times as far as the rest. How far varies much from image to image, so a tower that
passes its gate narrowly on the probes would fail it on photos.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.gates import compare_embeddings
from visionbridge.bundle.limits import limit_of
from visionbridge.bundle.manifest import GateResult
from visionbridge.export.graphs.files import open_derived, save_variant, simulated_backend
from visionbridge.export.precision.half import HEAVY, to_half
from visionbridge.progress import log, task
from visionbridge.runtime.backends.onnx_runtime import OnnxRuntimeBackend

# Shares of the gate's allowance for the worst token: above the first on the probes, more images are tried; above the
# second on those, layers are kept in FP32; and the third is what they then aim for.
_TRY_MORE_ABOVE, _USE_FP32_ABOVE, _TARGET = 0.01, 0.25, 0.05
_SHARES_IN_FP32 = 1 / 8, 2 / 8, 3 / 8, 4 / 8
_MOST_ITEMS = 3


def _allowance_used(result: GateResult) -> float:
    """The share of the gate's allowance that the worst token uses.

    Zero for a fault of another kind, such as an overflow.
    """
    limit = limit_of(result, "worst_cosine")
    return 0.0 if limit is None else (1 - result.metrics["worst_cosine"]) / (1 - limit.bound)


def with_first_layers_in_fp32(
    graph: Path, probes: GateResult, items: Sequence[Batch], peaks: Mapping[str, float], scratch: Path
) -> ir.Model | None:
    """An FP16 graph whose first layers stay in FP32, or None if the plain FP16 graph is as good.

    `graph` is the FP32 graph, and `probes` is the plain FP16 graph's result on the probes.
    """
    if _allowance_used(probes) <= _TRY_MORE_ABOVE:
        return None
    items = [other for item in items[:_MOST_ITEMS] for other in _recoloured(item)]
    exact = OnnxRuntimeBackend(open_derived(ir.load(graph), graph.parent), "fp32")
    expected = [exact.run_batch(item) for item in items]
    del exact

    def converted(share: float) -> ir.Model:
        model = ir.load(graph)
        heavy = [node for node in model.graph if node.op_type in HEAVY]
        first = heavy[: round(len(heavy) * share)]
        if "cells" in items[0].tables:  # in FP32 attention is not fused, and a large picture's would not fit in memory
            first = [node for node in first if node.op_type != "Attention"]
        return to_half(model, ir.DataType.FLOAT16, peaks, first)

    def allowance_used_with(share: float) -> float:
        with task(f"Trying fp16 with the first {share:.0%} of the layers in FP32"):
            tower = simulated_backend(scratch, save_variant(converted(share), scratch, "fp16"), "fp16")
            return _allowance_used(compare_embeddings(zip(map(tower.run_batch, items), expected, strict=True), "fp16"))

    if (plain := allowance_used_with(0)) <= _USE_FP32_ABOVE:
        return None
    tried = {}
    for share in _SHARES_IN_FP32:
        tried[share] = allowance_used_with(share)
        if tried[share] <= _TARGET:
            break
    if tried[best := min(tried, key=tried.__getitem__)] > plain / 2:
        return None
    log.warning("This tower magnifies FP16's rounding, so the first %.0f%% of its layers stay in FP32.", 100 * best)
    return converted(best)


def _recoloured(item: Batch) -> list[Batch]:
    """Six images from one, by rotating its colour channels and inverting it.

    An encoder's features are left as they are.
    """
    if item.items.dtype != np.uint8:
        return [item]
    turned = [np.roll(item.items, shift, -1) for shift in range(3)]
    return [Batch(pixels, item.tables) for plain in turned for pixels in (plain, 255 - plain)]
