"""Our two kernels alone, which need no tower and so are the first thing to try on a GPU."""

from functools import partial

import cupy
import numpy as np

from visionbridge.bench.timing import time_in_turns
from visionbridge.bench.workloads import Workload
from visionbridge.bundle.gates import compare_embeddings, compare_pixels
from visionbridge.bundle.manifest import GateResult
from visionbridge.geometry import Area, FixedSize, Geometry, Tiles, plan_image
from visionbridge.runtime.arrays import to_numpy
from visionbridge.runtime.backends.gpu.kernels import launch_copy_finite
from visionbridge.runtime.backends.gpu.memory import Scratch
from visionbridge.runtime.backends.gpu.tools import GpuTools
from visionbridge.runtime.features import Array
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.media.tiling import follow, make_tiles

_RULES: dict[str, Geometry] = {
    "SmolVLM": Tiles((512, 512), "lanczos", 2048, 4096, True),
    "LLaVA-1.5": FixedSize((336, 336), "bicubic", 336),
    "Gemma 3": FixedSize((896, 896), "bilinear", (896, 896)),
    "Qwen2.5-VL": Area((28, 28), "bicubic", 3136, 12845056, 200),
}


def gates(workload: Workload) -> dict[str, GateResult]:
    results, tools = {}, GpuTools(Scratch())
    for size in workload.sizes:
        image = scene(*size, 0)
        pixels = cupy.asarray(np.asarray(image))
        for name, rule in _RULES.items():
            pair = to_numpy(_tiles(rule, pixels, tools)), make_tiles(image, plan_image(rule, *size))
            results[f"resizing {size[0]}x{size[1]} for {name}"] = compare_pixels([pair])
    values = np.random.default_rng(0).normal(size=(1000, 7)).astype(np.float32)
    copied, alarm = _copy_finite(values)
    results["copying"] = compare_embeddings([(copied, values)], "fp32")
    values[-1, -1] = np.inf
    is_right = not alarm and _copy_finite(values)[1]
    results["the alarm"] = GateResult("finite", {}, () if is_right else ("it must be set by infinity, and only then",))
    return results


def times(workload: Workload) -> dict[str, float]:
    """Milliseconds from decoded pixels on the GPU to tiles."""
    results: dict[str, float] = {}
    tools = GpuTools(Scratch())
    for width, height in workload.sizes:
        pixels = cupy.asarray(np.zeros((height, width, 3), np.uint8))
        runs = {f"{width}x{height} for {name}": partial(_tiles, rule, pixels, tools) for name, rule in _RULES.items()}
        timings = time_in_turns("resizing", runs, workload.rounds, workload.seconds / 10)
        results |= {name: round(timing.median * 1e3, 3) for name, timing in timings.items()}
    return results


def _tiles(rule: Geometry, pixels: Array, tools: GpuTools) -> Array:
    plan = plan_image(rule, pixels.shape[1], pixels.shape[0])
    follow(plan, pixels, tools, tiles := cupy.empty(plan.shape, np.uint8))
    cupy.cuda.runtime.deviceSynchronize()
    return tiles


def _copy_finite(values: np.ndarray) -> tuple[np.ndarray, bool]:
    copy, alarm = cupy.empty(values.shape, np.float32), cupy.asarray(np.zeros(1, np.int32))
    launch_copy_finite(cupy.asarray(values).ravel(), copy.ravel(), alarm, values.size)
    return copy.get(), bool(alarm)
