"""From images to embeddings and on into an LLM, on both runners."""

import cupy
import numpy as np
import pytest
import torch
from on_gpu import IMAGES, assert_close, captured, device_tiles, plant
from PIL import Image
from support import encoded

from visionbridge import Encoder, GateError, VisionBridgeError
from visionbridge.bundle.gates import compare_pixels
from visionbridge.errors import BackendError
from visionbridge.geometry import Area, BestFit, ClosestRatio, FixedSize, Quarters, Tiles, plan_image
from visionbridge.integrations import pytorch
from visionbridge.integrations import transformers as integration
from visionbridge.runtime import arrays
from visionbridge.runtime.backends.gpu import kernels, tools
from visionbridge.runtime.media.tiling import make_tiles

pytestmark = pytest.mark.gpu


def test_mixed_sizes_beyond_the_profile_match_the_cpu_before_and_after_capture(encoder, on_cpu):
    inputs = [*IMAGES, encoded(IMAGES[0]), np.asarray(IMAGES[1])]
    for _ in range(4):
        assert_close(encoder.encode(inputs), on_cpu.encode(inputs))
    assert 0 < len(captured(encoder)[0]) <= 8
    assert encoder.encode([]) == []


def test_equal_tiles_keep_their_places(encoder, on_cpu):
    page = Image.new("RGB", (96, 96), "white")
    page.paste(IMAGES[4].crop((0, 0, 20, 20)), (38, 70))
    assert_close(encoder.encode([page, page, IMAGES[3]]), on_cpu.encode([page, page, IMAGES[3]]))


@pytest.mark.parametrize(
    "geometry",
    [
        Tiles((32, 32), "lanczos", 96, 4096, True),
        FixedSize((32, 32), "bicubic", 36),
        FixedSize((32, 32), "bilinear", (20, 50)),
        FixedSize((32, 32), "bicubic", 32, (122, 116, 104)),
        ClosestRatio((32, 32), "bicubic", 1, 6),
        BestFit((32, 32), "bicubic", ((64, 32), (32, 96), (64, 64))),
        Area((8, 8), "bicubic", 256, 9000, 400),
        Quarters((6, 6), "bilinear", 20, 60, True),
    ],
)
def test_the_gpu_follows_the_same_plan_as_the_cpu(encoder, geometry):
    images = [image for image in IMAGES if min(image.size) > 1 or not isinstance(geometry, Quarters)]
    pairs = [(device_tiles(encoder, i, geometry), make_tiles(i, plan_image(geometry, *i.size))) for i in images]
    assert compare_pixels(pairs).failures == ()


def test_a_very_narrow_image_is_refused_before_any_memory_is_taken_for_it(encoder):
    gemma, before = FixedSize((896, 896), "bilinear", (896, 896)), cupy.cuda.runtime.memGetInfo()
    with pytest.raises(VisionBridgeError, match="1 x 900000 image is too long"):
        device_tiles(encoder, encoded(Image.new("L", (1, 900_000))), gemma)
    assert cupy.cuda.runtime.memGetInfo()[0] > before[0] - 2**26


def test_a_kernel_refuses_what_it_cannot_count(monkeypatch):
    monkeypatch.setattr(kernels, "_LARGEST_INDEX", 99)
    values = cupy.asarray(np.zeros(100, np.float32))
    with pytest.raises(BackendError, match="copy_finite takes arrays of up to 99"):
        kernels.launch_copy_finite(values, values, cupy.asarray(np.zeros(1, np.int32)), 50)


def test_a_gpu_that_resizes_wrongly_does_not_serve(load, monkeypatch):
    taps = tools.make_taps
    monkeypatch.setattr(tools, "make_taps", lambda length, span, filter: taps(length, span, "bilinear"))
    with pytest.raises(GateError, match="will not serve, since its resizing"):
        load()


class Writes(torch.overrides.TorchFunctionMode):
    """Notes the address of each tensor that is assigned into another."""

    def __init__(self):
        super().__init__()
        self.sources = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if function is torch.Tensor.__setitem__:
            self.sources.append(arguments[2].data_ptr())
        return function(*arguments, **options or {})


@pytest.mark.parametrize("through_the_host", [False, True])
def test_stitch_reads_the_embeddings_where_they_lie(encoder, on_cpu, tiled, monkeypatch, through_the_host):
    if through_the_host:
        plant(monkeypatch, arrays, "like", "torch.from_dlpack(array)", "torch.as_tensor(array.get())")
    llm = integration.load_llm(encoder, dtype=torch.float32)
    features = encoder.encode(IMAGES[:2], on_device=True)
    prompt = encoder.prompt(["<image>and<image>", "none"], features)
    with Writes() as writes:
        stitched = encoder.stitch(prompt, features, llm.get_input_embeddings())
    assert (writes.sources == [image.embeddings.data.ptr for image in features]) != through_the_host
    expected = on_cpu.stitch(prompt, on_cpu.encode(IMAGES[:2]), tiled.model.get_input_embeddings())
    assert stitched.device == pytorch.torch_device()
    torch.testing.assert_close(stitched.cpu(), expected, atol=0.05, rtol=0.02)
    assert integration.generate(llm, encoder, prompt, features, max_new_tokens=2).shape[0] == 2


def test_cached_rows_belong_to_each_caller(encoder):
    cached = Encoder(encoder.bundle, encoder.tower)
    first = cached.encode(IMAGES[:1], on_device=True)[0].embeddings
    expected = first.get()
    first[...] = 0
    np.testing.assert_array_equal(cached.encode(IMAGES[:1], on_device=True)[0].embeddings.get(), expected)
    np.testing.assert_array_equal(cached.encode(IMAGES[:1])[0].embeddings, expected)
