"""Decoding for the GPU: on threads into pinned memory or, for plain JPEGs if it is allowed, on the GPU itself."""

from collections.abc import Sequence
from dataclasses import dataclass
from importlib.util import find_spec
from typing import Any

import cupy
import cupyx
import numpy as np

from visionbridge.runtime.backends.gpu import DeviceArray
from visionbridge.runtime.media.decoding import naming
from visionbridge.runtime.media.images import ImageSource, plain_jpeg
from visionbridge.runtime.media.jpeg import decode_jpeg

# Enough images at a time to fill the decoders, and few enough that the tower soon has work.
_GROUP_IMAGES, _GROUP_PIXELS = 32, 100_000_000
_STRIP_PIXELS = 2**20


@dataclass
class Decoded:
    source: ImageSource
    stored_size: tuple[int, int]
    """The width and height of `pixels`."""
    pixels: DeviceArray | None
    """`[height, width, 3]`, on the GPU or in pinned memory."""
    orientation: int = 1
    """What is still to be applied to `pixels`."""

    @property
    def size(self) -> tuple[int, int]:
        """Width and height, upright."""
        return self.stored_size[::-1] if self.orientation >= 5 else self.stored_size


def share_of_group(image: Decoded) -> float:
    return max(image.stored_size[0] * image.stored_size[1] / _GROUP_PIXELS, 1 / _GROUP_IMAGES)


def has_gpu_jpeg() -> bool:
    return find_spec("nvidia") is not None and find_spec("nvidia.nvimgcodec") is not None


class Decoder:
    """Decodes the images of one CUDA stream."""

    def __init__(self, device: int, stream: Any, threads: int) -> None:
        self._device, self._stream, self._threads = device, stream, threads
        self._codec: Any = None
        self._outputs: list[Any] = []
        self.decoded_on_gpu = 0

    def start(self, source: ImageSource, gpu_jpeg: bool) -> Decoded:
        """Decode an image on this thread, unless it is a JPEG that `finish` may decode on the GPU."""
        if (header := plain_jpeg(source)) is None:
            return self._by_policy(source)
        image = Decoded(source, header[0], None, header[1])
        if not gpu_jpeg:
            self._jpeg_on_host(image)
        return image

    def finish(self, group: Sequence[Decoded]) -> None:
        """Decode what `start` left. All work on these pixels must be queued on the stream before the next call."""
        if waiting := [image for image in group if image.pixels is None]:
            self._on_gpu(waiting)
        for image in waiting:
            if image.pixels is None:  # the GPU's decoder declined it
                self._jpeg_on_host(image)

    def pinned(self, array: np.ndarray) -> np.ndarray:
        copy = self._empty_pinned(array.shape, array.dtype)
        copy[...] = array
        return copy

    def _empty_pinned(self, shape: tuple[int, ...], dtype: Any = np.uint8) -> np.ndarray:
        with cupy.cuda.Device(self._device):  # a worker thread would otherwise start GPU 0
            return cupyx.empty_pinned(shape, dtype)

    def _jpeg_on_host(self, image: Decoded) -> None:
        """Decode straight into pinned memory."""
        image.pixels = self._empty_pinned((*image.stored_size[::-1], 3))
        with naming(image.source.name):
            is_decoded = decode_jpeg(image.source.content, buffer=image.pixels) is not None  # type: ignore[arg-type]
        if not is_decoded:
            upright = self._by_policy(image.source)
            image.stored_size, image.pixels, image.orientation = upright.stored_size, upright.pixels, 1

    def _by_policy(self, source: ImageSource) -> Decoded:
        if isinstance(source.content, np.ndarray):
            return Decoded(source, source.content.shape[1::-1], self.pinned(source.content))
        image = source.decode()
        pixels = self._empty_pinned((image.height, image.width, 3))
        # In strips that stay in the cache: several times faster than converting a large image whole.
        rows = max(_STRIP_PIXELS // image.width, 1)
        for top in range(0, image.height, rows):
            pixels[top : top + rows] = np.asarray(image.crop((0, top, image.width, min(top + rows, image.height))))
        return Decoded(source, image.size, pixels)

    def _on_gpu(self, images: list[Decoded]) -> None:
        from nvidia import nvimgcodec

        if self._codec is None:
            kinds = nvimgcodec.BackendKind
            backends = [nvimgcodec.Backend(kinds.HW_GPU_ONLY), nvimgcodec.Backend(kinds.HYBRID_CPU_GPU)]
            # Without the option, chroma is repeated rather than interpolated as Pillow does.
            self._codec = nvimgcodec.Decoder(self._device, min(self._threads, 16), backends, ":fancy_upsampling=1")
        self._stream.synchronize()  # the last group is read from the buffers that this one is written to
        outputs = self._codec.decode(
            [image.source.content for image in images],
            images=self._outputs[: len(images)] if len(self._outputs) >= len(images) else None,
            params=nvimgcodec.DecodeParams(apply_exif_orientation=False),
            cuda_stream=self._stream.ptr,
        )
        kept = [output for output in outputs if output is not None]
        self._outputs[: len(images)] = kept
        for image, output in zip(images, outputs, strict=True):
            if output is not None and tuple(output.shape) == (*image.stored_size[::-1], 3):
                image.pixels = cupy.asarray(output)
                self.decoded_on_gpu += 1
