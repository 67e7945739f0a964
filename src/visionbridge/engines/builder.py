"""Builds a strongly typed engine from a variant's graph, the same way for TensorRT 10, 11 and RTX."""

import hashlib
import warnings
from contextlib import suppress
from types import ModuleType
from typing import Any

from msgspec.structs import replace

from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import Engine, Precision, Profile
from visionbridge.engines.gpu import Gpu, cuda_extra
from visionbridge.engines.library import Library, find_library, logged_errors
from visionbridge.engines.profiles import describe_limits, make_profiles, shrink_profiles
from visionbridge.environment import cache_dir, install_line
from visionbridge.errors import UnavailableError, VisionBridgeError
from visionbridge.progress import log

PORTABLE = "portable"
"""TensorRT-RTX's default: any GPU that it supports, from Ampere on."""
_NARROWEST_FUSED_HEAD, _WIDEST_FUSED_HEAD = 16, 256
# A builder fails on unfused attention that is far too large, without saying how much memory it would need. The next
# attempt then aims for this share of it.
_SHARE_AFTER_FAILURE, _MOST_FAILURES = 1 / 16, 2


def build_plan(
    bundle: Bundle,
    precision: Precision,
    target: str | None,
    gpu: Gpu | None,
    max_batch: int | None,
    max_tokens: int | None,
    max_memory: float,
) -> tuple[Engine, memoryview]:
    """The target defaults to `gpu`, which must be the current device, or without one to `PORTABLE`.

    Attention is fused if it can be. If not, it takes memory quadratic in tokens, so the default limits of a batch are
    lowered until it fits `max_memory` GiB. Limits that the caller names are kept, or the engine is refused.
    """
    profiles, may_shrink = make_profiles(bundle.manifest, max_batch, max_tokens), not (max_batch or max_tokens)
    builder, failures = _Builder(bundle, precision, target, gpu), []
    while True:
        try:
            engine, plan = builder.build(profiles)
            needed = max(profile.memory or 0 for profile in engine.profiles) / 2**30
            if needed <= max_memory:
                break
            share = max_memory / needed
            refusal = VisionBridgeError(
                f"One batch of the engine would need {needed:.3g} GiB, and the limit is {max_memory:g}. "
                + "Its attention may be unfused, which takes memory quadratic in tokens. " * (not builder.fused)
                + "Lower --max-tokens or --max-batch, or raise --max-memory."
            )
        except _BuildError as error:
            if builder.allow_unfused():
                continue
            failures.append(error)
            share, refusal = _SHARE_AFTER_FAILURE, failures[0]
        smaller = shrink_profiles(bundle.manifest, profiles, share) if may_shrink and not builder.fused else None
        if smaller is None or len(failures) > _MOST_FAILURES:
            raise refusal
        profiles = smaller
    if not builder.fused:
        message = "The %s engine's attention may be unfused, and so slower: %s. It takes up to %s in a batch."
        log.warning(message, precision, builder.unfused_cause, describe_limits(engine.profiles))
    return engine, plan


class _BuildError(VisionBridgeError):
    """The graph was parsed, and no engine could be made of it."""


class _Builder:
    """One variant's network, from which engines with different profiles can be built."""

    def __init__(self, bundle: Bundle, precision: Precision, target: str | None, gpu: Gpu | None) -> None:
        variant, library = bundle.variant(precision), find_library()
        self._library, self._precision, self._gpu = library, precision, gpu
        self._target, self._input = _choose_target(library, precision, target, gpu), bundle.manifest.inputs[0].name
        self._failure = f"{library} cannot build the {precision} engine for {self._target}"
        bundle.checked(variant.weights)
        path = bundle.checked(variant.graph)
        if library.reads_opset_23:
            graph = path.read_bytes()
        else:
            from visionbridge.engines.lowering import lower

            graph = lower(path)

        from polygraphy.backend import trt as loaders

        with logged_errors() as errors, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            self._builder, self._network = loaders.create_network(strongly_typed=True)
            self._parser = library.trt.OnnxParser(self._network, loaders.get_trt_logger())  # it owns the weights
            if not self._parser.parse(graph, str(path)):
                raise VisionBridgeError(f"{self._failure}: {errors}")
        self._attentions = _attentions(library.trt, self._network) if library.reads_opset_23 else []
        self.unfused_cause: str | None = None
        if unfusable := [layer for layer in self._attentions if _has_no_kernel(library.trt, layer.get_input(0))]:
            self._decompose(unfusable, "TensorRT fuses neither FP32, nor a single head, nor heads of unusual width")
        elif not library.reads_opset_23 and bundle.manifest.geometry is not None:
            self.unfused_cause = f"{library} does not say whether it fused attention that is spelt out"

    @property
    def fused(self) -> bool:
        """The build fails unless every attention gets a fused kernel."""
        return self.unfused_cause is None

    def allow_unfused(self) -> bool:
        """Let every attention go without a fused kernel. False if that changes nothing."""
        held = [layer for layer in self._attentions if not layer.attention.decomposable]
        if held:
            self._decompose(held, f"{self._library} found no fused kernel for it on {self._target}")
        return bool(held)

    def build(self, profiles: tuple[Profile, ...]) -> tuple[Engine, memoryview]:
        from polygraphy.backend import trt as loaders
        from polygraphy.exception import PolygraphyException

        library, target, timings = self._library, self._target, _timing_cache(self._library, self._gpu)
        shapes = [loaders.Profile() for _ in profiles]
        for theirs, ours in zip(shapes, profiles, strict=True):
            for tensor, bounds in (self._input, ours), *ours.tables.items():
                theirs.add(tensor, bounds.smallest, bounds.usual, bounds.largest)
        with logged_errors() as errors, warnings.catch_warnings(action="ignore", category=DeprecationWarning):
            try:
                network = self._builder, self._network
                config = loaders.CreateConfig(profiles=shapes, load_timing_cache=timings)(*network)
                if library.is_rtx:
                    _configure_rtx(library.trt, config, target, self._gpu)
                plan = memoryview(loaders.engine_bytes_from_network(network, config, timings))
            except PolygraphyException as error:
                if library.is_rtx and target not in _rtx_targets(library):
                    fix = f"It does not list this GPU. Run: {install_line(cuda_extra('tensorrt'))}"
                    raise UnavailableError(f"{self._failure}: {errors} {fix}") from error
                raise _BuildError(f"{self._failure}: {errors}") from error
        if len(errors.memory) == len(profiles):
            profiles = tuple(replace(p, memory=size) for p, size in zip(profiles, errors.memory, strict=True))
        # A name of its own, so that the engine it supersedes stays whole until the manifest is replaced.
        file = f"{self._precision}-{target}-{hashlib.sha256(plan).hexdigest()[:8]}.plan"
        names = library.name, library.version, target
        return Engine(file, self._precision, *names, profiles, fused_attention=self.fused), plan

    def _decompose(self, layers: list[Any], cause: str) -> None:
        self.unfused_cause = cause
        for layer in layers:
            layer.attention.decomposable = True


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


def _configure_rtx(trt: ModuleType, config: Any, target: str, gpu: Gpu | None) -> None:
    config.set_flag(trt.BuilderFlag.REQUIRE_USER_ALLOCATION)  # or it cannot be captured in a CUDA graph
    if target != PORTABLE:
        config.num_compute_capabilities = 1
        name = "CURRENT" if gpu is not None and target == gpu.target else target.upper()
        if not config.set_compute_capability(getattr(trt.ComputeCapability, name), 0):
            raise UnavailableError(f"TensorRT-RTX refuses the target {target}.")


def _attentions(trt: ModuleType, network: Any) -> list[Any]:
    layers = map(network.get_layer, range(network.num_layers))
    found = [layer for layer in layers if layer.type == trt.LayerType.ATTENTION_INPUT]
    for layer in found:
        layer.__class__ = trt.IAttentionInputLayer  # TensorRT's way to cast a layer down
    return found


def _has_no_kernel(trt: ModuleType, query: Any) -> bool:
    """Whether this attention is known to have no fused kernel, which saves a build that would fail.

    For a single head, there is none that takes a mask.
    """
    heads, width = query.shape[1], query.shape[-1]
    return query.dtype == trt.float32 or heads == 1 or not _NARROWEST_FUSED_HEAD <= width <= _WIDEST_FUSED_HEAD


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
