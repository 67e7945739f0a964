"""The parts of the GPU path that are plain arithmetic. Nothing here shows that they run on a GPU."""

from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from support import pictures, with_orientation

from visionbridge.geometry.plans import Cut, PreprocessingPlan, Resize, Span
from visionbridge.runtime import load_image
from visionbridge.runtime.backends.gpu import kernels
from visionbridge.runtime.backends.gpu.decoding import Decoder
from visionbridge.runtime.backends.gpu.graphs import RecurringShapes
from visionbridge.runtime.backends.gpu.tools import turned
from visionbridge.runtime.media.filters import make_taps
from visionbridge.runtime.media.images import ImageSource
from visionbridge.runtime.media.tiling import make_tiles


def run_kernel(pixels, span, axis, filter, monkeypatch):
    height, width = pixels.shape[:2]
    length, inner = (width, 1) if axis == 0 else (height, width)
    table, bits = make_taps(length, span, filter)
    result = np.zeros((height, span.kept, 3) if axis == 0 else (span.kept, width, 3), np.uint8)
    threads = iter(range(result.size))
    monkeypatch.setattr(kernels.jit, "grid", lambda _: next(threads), raising=False)
    for _ in range(result.size // 3 + 5):
        arguments = table.ravel(), len(table) - 1, bits, length, span.kept, inner, result.size // 3
        kernels.resample(pixels.ravel(), result.ravel(), *arguments)
    return result


@pytest.mark.parametrize("filter", ["bilinear", "bicubic", "lanczos"])
@pytest.mark.parametrize(
    ("size", "x", "y"),
    [
        ((97, 5), Span(16, 0, 16), Span(12, 0, 12)),
        ((1, 23), Span(9, 0, 9), Span(20, 0, 20)),
        ((30, 40), Span(24, 4, 16), Span(32, 8, 16)),
    ],
)
def test_the_resampling_kernel_equals_the_cpus_resizer(filter, size, x, y, monkeypatch):
    noise = np.random.default_rng(0).integers(0, 256, (size[1], size[0], 3), np.uint8)
    expected = make_tiles(Image.fromarray(noise), PreprocessingPlan((x.kept, y.kept), (Resize(x, y, filter), Cut())))[0]
    np.testing.assert_array_equal(
        run_kernel(run_kernel(noise, x, 0, filter, monkeypatch), y, 1, filter, monkeypatch), expected
    )


@pytest.mark.parametrize("orientation", range(1, 9))
def test_turning_equals_the_decoding_policy(orientation):
    (image,) = pictures((7, 5))
    np.testing.assert_array_equal(
        turned(np.asarray(image), orientation), load_image(with_orientation(image, orientation, "PNG"))
    )


@pytest.mark.parametrize("subsampling", [0, 1, 2])
def test_jpegs_decoded_for_the_gpu_equal_the_decoding_policy(subsampling, monkeypatch):
    monkeypatch.setattr(Decoder, "_empty_pinned", lambda _, shape, dtype=np.uint8: np.empty(shape, dtype))
    images = pictures((101, 67), (1, 1), (2000, 600))
    files = [with_orientation(image, 6, subsampling=subsampling) for image in images]
    files += [files[0].replace(b"\xff\xdb", b"stray\xff\xdb", 1), with_orientation(images[2], 3, "PNG")]
    group = [Decoder(0, None, 2).start(ImageSource.read(file), gpu_jpeg=False) for file in files]
    for image, file in zip(group, files, strict=True):
        np.testing.assert_array_equal(turned(image.pixels, image.orientation), load_image(file))
        assert image.size == load_image(file).size


def test_only_the_first_few_recurring_shapes_are_captured():
    prepare = RecurringShapes(SimpleNamespace(prepare=lambda *_: "general", capture=lambda *_: "captured"))
    assert [prepare((1,), 0) for _ in range(4)] == ["general"] * 2 + ["captured"] * 2
    for batch in list(range(50)) * 5:
        prepare((batch,), 0)
    assert list(prepare.captured) == [(1,), (0,), *[(batch,) for batch in range(2, 8)]]
