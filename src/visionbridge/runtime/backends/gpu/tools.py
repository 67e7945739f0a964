"""The steps of a plan on the GPU. Everything is queued on the current stream."""

from collections import OrderedDict

import cupy

from visionbridge.geometry.plans import Filter, Pad, Span
from visionbridge.runtime.backends.gpu import DeviceArray
from visionbridge.runtime.backends.gpu.kernels import launch_resample
from visionbridge.runtime.backends.gpu.memory import Scratch
from visionbridge.runtime.media.filters import make_taps

_KEPT_TABLES, _LARGEST_KEPT_TABLE = 64, 2**20  # bytes


class GpuTools:
    """For one stream. An image is a contiguous `[height, width, 3]` uint8 array, which lasts for one more step."""

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._tables: OrderedDict[tuple[int, Span, Filter], tuple[DeviceArray, int, int]] = OrderedDict()
        self._turn = 0

    def upright(self, image: DeviceArray, orientation: int) -> DeviceArray:
        """Apply an EXIF orientation."""
        if orientation == 1 and image.flags.c_contiguous:
            return image
        view = turned(image, orientation)
        result = self._scratch.get("upright", view.shape)  # a plan may come back to it
        result[...] = view
        return result

    def resample(self, image: DeviceArray, span: Span, axis: int, filter: Filter) -> DeviceArray:
        height, width = image.shape[:2]
        length, inner = (width, 1) if axis == 0 else (height, width)
        if length == span.length == span.kept:
            return image
        result = self._next(height, span.kept) if axis == 0 else self._next(span.kept, width)
        table, taps, bits = self._table(length, span, filter)
        launch_resample(image.ravel(), result.ravel(), table, taps, bits, length, span.kept, inner, result.size // 3)
        return result

    def pad(self, image: DeviceArray, step: Pad) -> DeviceArray:
        result = self._next(step.size[1], step.size[0])
        for channel, level in enumerate(step.fill):
            result[..., channel] = level
        result[step.top : step.top + image.shape[0], step.left : step.left + image.shape[1]] = image
        return result

    def crop(self, image: DeviceArray, box: tuple[int, int, int, int]) -> DeviceArray:
        view = image[box[1] : box[3], box[0] : box[2]]
        result = self._next(*view.shape[:2])
        result[...] = view
        return result

    def pixels(self, image: DeviceArray) -> DeviceArray:
        return image

    def _next(self, height: int, width: int) -> DeviceArray:
        """Each step reads one buffer and writes the other."""
        self._turn ^= 1
        return self._scratch.get(str(self._turn), (height, width, 3))

    def _table(self, length: int, span: Span, filter: Filter) -> tuple[DeviceArray, int, int]:
        key = length, span, filter
        if (found := self._tables.pop(key, None)) is None:
            table, bits = make_taps(length, span, filter)
            found = cupy.asarray(table.ravel()), len(table) - 1, bits
        if found[0].nbytes <= _LARGEST_KEPT_TABLE:
            self._tables[key] = found
        if len(self._tables) > _KEPT_TABLES:
            self._tables.popitem(last=False)
        return found


def turned(image: DeviceArray, orientation: int) -> DeviceArray:
    """A view of a `[height, width, 3]` image with an EXIF orientation applied."""
    if orientation in (2, 3, 7, 8):
        image = image[:, ::-1]
    if orientation in (3, 4, 6, 7):
        image = image[::-1]
    return image.swapaxes(0, 1) if orientation >= 5 else image
