"""Builds an engine, runs it if there is a GPU that can, and adds it to its bundle."""

import os
from contextlib import nullcontext

import msgspec

from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.manifest import Engine, parse_precision
from visionbridge.bundle.writing import add_engine
from visionbridge.engines.builder import build_plan
from visionbridge.engines.gpu import find_gpu, require_gpu
from visionbridge.engines.library import find_library
from visionbridge.engines.loading import differences
from visionbridge.errors import UnavailableError, VisionBridgeError
from visionbridge.progress import log, task
from visionbridge.runtime.backends.gpu.selection import using

DEFAULT_MAX_MEMORY = 8.0


def build_engine(
    bundle: PathLike,
    precision: str = "fp16",
    target: str | None = None,
    max_batch: int | None = None,
    max_tokens: int | None = None,
    device: int = 0,
    max_memory: float = DEFAULT_MAX_MEMORY,
) -> Engine:
    """Build a TensorRT engine, and add it to a bundle.

    If its attention cannot be fused and neither limit is given, the limits are lowered until it fits `max_memory`.

    Args:
        bundle: The bundle's folder.
        precision: The variant to build.
        target: A compute capability such as `sm89`, or `portable`. By default that of GPU `device`, if there is one.
        max_batch: The most tiles or pictures in one batch.
        max_tokens: The same limit in image tokens.
        device: The GPU's index.
        max_memory: The most GiB that one batch may need to work in.

    Returns:
        The manifest's record of the engine.

    Raises:
        UnavailableError: There is no TensorRT that can build here.
        GateError: The engine runs here and fails its probes, so it is not added.
        VisionBridgeError: The bundle is read-only or lacks the variant, the build fails, or the engine needs more than
            `max_memory`.
    """
    opened, wanted = Bundle.open(bundle), parse_precision(precision)
    if opened.hub is not None:
        raise VisionBridgeError("A bundle on the hub cannot be changed. Get a copy with `hf download --local-dir`.")
    if not os.access(opened.folder, os.W_OK):
        raise VisionBridgeError(f"The bundle {opened.folder} is read-only. Build in a copy of it.")
    library, gpu = find_library(), require_gpu(device) if device else find_gpu()
    with task(f"Building the {wanted} engine with {library}"), using(gpu) if gpu else nullcontext():
        engine, plan = build_plan(opened, wanted, target, gpu, max_batch, max_tokens, max_memory)
    if gpu is not None and not differences(engine, library, gpu):
        from visionbridge.runtime.backends.gpu.tensorrt import start_engine

        try:
            with task("Running the engine's probes"):
                start_engine(opened, engine, plan, gpu, gpu_jpeg=False, threads=1).close()
            engine = msgspec.structs.replace(engine, proven_on=gpu.name)
        except UnavailableError as error:
            log.warning("The engine was built, but not run. %s", error)
    add_engine(opened.folder, engine, plan)
    return engine
