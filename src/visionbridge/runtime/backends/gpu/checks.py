"""What is checked at load beside the probes: that the GPU's resizing and JPEG decoding agree with the CPU's."""

import io
from collections.abc import Callable
from contextlib import AbstractContextManager

import numpy as np
from PIL import Image

from visionbridge.bundle.gates import compare_embeddings, compare_pixels
from visionbridge.bundle.limits import enforce, has_margin
from visionbridge.bundle.manifest import GateResult, Manifest
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.progress import log
from visionbridge.runtime.backends.gpu.decoding import has_gpu_jpeg
from visionbridge.runtime.backends.gpu.session import GpuSession
from visionbridge.runtime.cache import FeatureCache
from visionbridge.runtime.media.images import ImageSource
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.media.tiling import make_tiles
from visionbridge.runtime.pipeline import encode_requests, tiles_made_by
from visionbridge.runtime.requests import ImageRequest, Options

# The share of the gate's allowance that the synthetic JPEGs may use. Photos move SmolVLM's embeddings twice as far.
_JPEG_MARGIN = 1 / 3
_ON_THE_CPU = "JPEG is decoded on the CPU, since nvImageCodec %s"


def check_resizing(session: GpuSession, manifest: Manifest, description: str) -> None:
    """This also compiles the kernel, which the first caller would otherwise wait for."""
    noise = np.random.default_rng(0).integers(0, 256, (131, 211, 3), np.uint8)
    request, image = ImageRequest(ImageSource.read(noise), manifest), Image.fromarray(noise)
    pair = tiles_made_by(session, request), make_tiles(image, request.plan(*image.size))
    enforce([compare_pixels([pair])], f"{description} will not serve, since its resizing")


def check_gpu_jpeg(
    take_session: Callable[[], AbstractContextManager[GpuSession]], manifest: Manifest
) -> tuple[GateResult | None, bool]:
    """How far nvImageCodec moves the tower's embeddings on the worst of a few images, and whether it may be used."""
    if not has_gpu_jpeg():
        return None, False
    # Decoders differ most in smooth gradients, and at coloured edges.
    images = scene(640, 480, 0), scene(1600, 1200, 1), scene(12, 9, 2).resize((640, 480), Image.Resampling.BICUBIC)
    results = []
    try:
        for image in images:
            with take_session() as session:
                results.append(_compare_decoders(session, manifest, image))
    except (ImportError, RuntimeError, VisionBridgeError) as error:
        log.warning(_ON_THE_CPU, f"could not be checked: {summary(error)}")
        return None, False
    # Each image must pass alone, so that an easy one cannot carry a hard one.
    worst = min(results, key=lambda result: (has_margin(result, _JPEG_MARGIN), result.metrics.get("mean_cosine", 0)))
    if not (passed := has_margin(worst, _JPEG_MARGIN)):
        log.warning(_ON_THE_CPU, "would move this tower's embeddings too far.")
    return worst, passed


def _compare_decoders(session: GpuSession, manifest: Manifest, image: Image.Image) -> GateResult:
    file = io.BytesIO()
    image.save(file, "JPEG", quality=85)
    options = Options(instruction=(0,) if manifest.instruction else None)
    request = ImageRequest(ImageSource.read(file.getvalue()), manifest, options)

    def embeddings(gpu_jpeg: bool) -> np.ndarray:
        session.gpu_jpeg = gpu_jpeg
        return encode_requests(session, [request], FeatureCache(0)).features[0].embeddings

    before, from_gpu = session.decoder.decoded_on_gpu, embeddings(True)
    if session.decoder.decoded_on_gpu == before:  # the CPU's pixels would be compared with themselves
        raise VisionBridgeError("it declined to decode a plain JPEG.")
    return compare_embeddings([(from_gpu, embeddings(False))], "fp16")
