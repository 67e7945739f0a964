"""nvImageCodec. It decodes with Pillow, on a queue of its own, for which it makes the caller's stream wait."""

import io
from types import SimpleNamespace

import numpy as np
from PIL import Image

from simulated import arrays, memory
from simulated.streams import stream_at
from simulated.timeline import DEVICE, Queue


def pixels_of(file):
    """Tests put a worse decoder here. None declines the file."""
    return np.asarray(Image.open(io.BytesIO(file)))


class Decoder:
    def __init__(self, device_id, max_num_cpu_threads, backends, options):
        self._queue = Queue()

    def decode(self, srcs, *, images, params, cuda_stream):
        assert not params.apply_exif_orientation
        pairs = zip(srcs, images or [None] * len(srcs), strict=True)
        decoded = [self._decode(pixels_of(file), image) for file, image in pairs]
        stream_at(cuda_stream).queue.follow(self._queue.mark())
        return decoded

    def _decode(self, pixels, image):
        if pixels is None:
            return None
        if image is None or image.memory.size < pixels.nbytes:
            image = SimpleNamespace(memory=memory.Memory(pixels.nbytes))
        image.shape = pixels.shape
        image.device_array = arrays.ndarray(pixels.shape, np.uint8, memory.MemoryPointer(image.memory, 0))
        DEVICE.touch(self._queue, writes=[image.device_array.host])
        image.device_array.host[...] = pixels
        return image


CONTENTS = {
    "Decoder": Decoder,
    "DecodeParams": SimpleNamespace,
    "Backend": lambda backend_kind: backend_kind,
    "BackendKind": SimpleNamespace(HW_GPU_ONLY=0, HYBRID_CPU_GPU=1),
}
