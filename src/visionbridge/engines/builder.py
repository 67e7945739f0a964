"""Builds a strongly typed engine from a variant's graph, the same way for TensorRT 10, 11 and RTX."""

import hashlib
import warnings
from contextlib import suppress
from typing import Any

from msgspec.structs import replace

from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import Engine, Precision, Profile
from visionbridge.engines.gpu import Gpu
from visionbridge.engines.library import Library, find_library, logged_errors
from visionbridge.environment import cache_dir, install_line
from visionbridge.errors import UnavailableError, VisionBridgeError

PORTABLE = "portable"
"""TensorRT-RTX's default: any GPU that it supports, from Ampere on."""
_NARROWEST_FUSED_HEAD = 16


def build_plan(
    bundle: Bundle, precision: Precision, profiles: tuple[Profile, ...], target: str | None, gpu: Gpu | None
) -> tuple[Engine, memoryview]:
    """The target defaults to `gpu`, which must be the current device, or without one to `PORTABLE`."""
    variant, library = bundle.variant(precision), find_library()
    target = _choose_target(library, precision, target, gpu)
    bundle.checked(variant.weights)
    graph = bundle.checked(variant.graph)

    from polygraphy.backend import trt as loaders
    from polygraphy.exception import PolygraphyException

    name, timings = bundle.manifest.inputs[0].name, _timing_cache(library, gpu)
    with logged_errors() as errors, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        try:
            builder, network, parser = loaders.network_from_onnx_path(str(graph), strongly_typed=True)
            _allow_unfusable_attention(library.trt, network)
            shapes = [loaders.Profile() for _ in profiles]
            for theirs, ours in zip(shapes, profiles, strict=True):
                for tensor, bounds in (name, ours), *ours.tables.items():
                    theirs.add(tensor, bounds.smallest, bounds.usual, bounds.largest)
            config = loaders.CreateConfig(profiles=shapes, load_timing_cache=timings)(builder, network)
            if library.is_rtx:
                _configure_rtx(library.trt, config, target, gpu)
            plan = memoryview(loaders.engine_bytes_from_network((builder, network, parser), config, timings))
        except PolygraphyException as error:
            failure = f"{library} cannot build the {precision} engine for {target}: {errors}"
            if library.is_rtx and target not in _rtx_targets(library):
                fix = f"It does not list this GPU. Run: {install_line('tensorrt')}"
                raise UnavailableError(f"{failure} {fix}") from error
            raise VisionBridgeError(failure) from error
    if len(errors.memory) == len(profiles):
        profiles = tuple(replace(p, memory=size) for p, size in zip(profiles, errors.memory, strict=True))
    # A name of its own, so that the engine it supersedes stays whole until the manifest is replaced.
    file = f"{precision}-{target}-{hashlib.sha256(plan).hexdigest()[:8]}.plan"
    return Engine(file, precision, library.name, library.version, target, profiles), plan


def _rtx_targets(library: Library) -> list[str]:
    return [PORTABLE, *(name.lower() for name in library.trt.ComputeCapability.__members__ if name[:2] == "SM")]


def _choose_target(library: Library, precision: Precision, target: str | None, gpu: Gpu | None) -> str:
    known = [] if gpu is None else [gpu.target]
    if library.is_rtx:
        known += _rtx_targets(library)
    if target is None:
        # FP8 needs Ada or newer, so it cannot be portable.
        return "sm89" if precision == "fp8" and gpu is None else known[0]
    if target.lower() not in known:
        raise VisionBridgeError(f"{library} cannot build for {target!r} here. Choose from: {', '.join(known)}.")
    return target.lower()


def _configure_rtx(trt: Any, config: Any, target: str, gpu: Gpu | None) -> None:
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or it cannot be captured in a CUDA graph
    if target != PORTABLE:
        config.num_compute_capabilities = 1
        name = "CURRENT" if gpu is not None and target == gpu.target else target.upper()
        if not config.set_compute_capability(getattr(trt.ComputeCapability, name), 0):
            raise UnavailableError(f"TensorRT-RTX refuses the target {target}.")


def _allow_unfusable_attention(trt: Any, network: Any) -> None:
    """Any other attention is left as parsed, so that the build fails unless it gets a fused kernel."""
    for index in range(network.num_layers):
        layer = network.get_layer(index)
        if layer.type == trt.LayerType.ATTENTION_INPUT:
            query = layer.get_input(0)
            heads, width = query.shape[1], query.shape[-1]  # one head has no kernel that takes a mask
            if query.dtype == trt.float32 or heads == 1 or not _NARROWEST_FUSED_HEAD <= width <= 256 or width % 8:
                layer.__class__ = trt.IAttentionInputLayer
                layer.attention.decomposable = True


def _timing_cache(library: Library, gpu: Gpu | None) -> str | None:
    """A cache is valid for one library and one kind of GPU. None if there is nowhere to keep it."""
    if library.is_rtx:  # it times nothing in the build; its kernels are cached as they are loaded
        return None
    folder = cache_dir() / "tensorrt"
    with suppress(OSError):
        folder.mkdir(parents=True, exist_ok=True)
        path = folder / f"timings-{hashlib.sha256(f'{library} {gpu and gpu.name}'.encode()).hexdigest()[:16]}"
        path.touch()
        return str(path)
    return None
