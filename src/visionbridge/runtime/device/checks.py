"""What is checked at load beside the probes: that the GPU's resizing and JPEG decoding agree with the CPU's."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
from PIL import Image

from visionbridge.bundle.gates import compare_pixels, compare_rows
from visionbridge.bundle.limits import enforce, has_margin
from visionbridge.bundle.manifest import GateResult, Manifest
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.progress import log
from visionbridge.runtime.device.decoding import has_gpu_jpeg
from visionbridge.runtime.device.lane import DeviceLane
from visionbridge.runtime.drawings import scene
from visionbridge.runtime.images import ImageSource
from visionbridge.runtime.jobs import Job, Options
from visionbridge.runtime.passes import run_jobs
from visionbridge.runtime.tiling import make_tiles

# The share of the gate's allowance that the synthetic JPEGs may use. Photos move SmolVLM's embeddings twice as far.
_JPEG_MARGIN = 1 / 3
_ON_THE_CPU = "JPEG is decoded on the CPU, since nvImageCodec %s"


def check_resizing(lane: DeviceLane, manifest: Manifest, description: str) -> None:
    """This also compiles the kernel, which the first caller would otherwise wait for."""
    noise = np.random.default_rng(0).integers(0, 256, (131, 211, 3), np.uint8)
    job = Job(ImageSource.read(noise), manifest)
    pairs = [(lane.copy(tiles), make_tiles(job.source.decode(), plan)) for ((_, plan),), tiles in lane.tiles([job])]
    enforce([compare_pixels(pairs)], f"{description} will not serve, since its resizing")


def check_gpu_jpeg(
    take_lane: Callable[[], AbstractContextManager[DeviceLane]], manifest: Manifest
) -> tuple[GateResult | None, bool]:
    """How far nvImageCodec moves the tower's embeddings on the worst of a few images, and whether it may be used."""
    if not has_gpu_jpeg():
        return None, False
    # Decoders differ most in smooth gradients, and at coloured edges.
    images = scene(640, 480, 0), scene(1600, 1200, 1), scene(12, 9, 2).resize((640, 480), Image.Resampling.BICUBIC)
    results = []
    try:
        for image in images:
            with take_lane() as lane:
                results.append(_compare_decoders(lane, manifest, image))
    except (ImportError, RuntimeError, VisionBridgeError) as error:
        log.warning(_ON_THE_CPU, f"could not be checked: {summary(error)}")
        return None, False
    # Each image must pass alone, so that an easy one cannot carry a hard one.
    worst = min(results, key=lambda result: (has_margin(result, _JPEG_MARGIN), result.metrics.get("mean_cosine", 0)))
    if not (passed := has_margin(worst, _JPEG_MARGIN)):
        log.warning(_ON_THE_CPU, "would move this tower's embeddings too far.")
    return worst, passed


def _compare_decoders(lane: DeviceLane, manifest: Manifest, image: Image.Image) -> GateResult:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    job = Job(ImageSource.read(file.getvalue()), manifest, Options(instruction=(0,) if manifest.instruction else None))

    def embeddings(gpu_jpeg: bool) -> np.ndarray:
        lane.gpu_jpeg = gpu_jpeg
        return lane.copy(run_jobs(lane, [job])[0].embeddings)

    before, from_gpu = lane.decoder.decoded_on_gpu, embeddings(True)
    if lane.decoder.decoded_on_gpu == before:  # the CPU's pixels would be compared with themselves
        raise VisionBridgeError("it declined to decode a plain JPEG.")
    return compare_rows([(from_gpu, embeddings(False))], "fp16")
