import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnxruntime
import pytest
from own import reference_rows
from PIL import Image
from support import encoded, pictures, relative_error

from visionbridge import Encoder, VisionBridgeError
from visionbridge.engines.gpu import find_gpu
from visionbridge.runtime.backends.onnx_runtime import refuse_cpu
from visionbridge.runtime.batching import even_slices, find_repeats


@pytest.fixture
def counted(tiled):
    """An encoder, and the size of each batch that its tower has run."""

    def load(**options):
        encoder, batches = Encoder.load(tiled.bundle, "cpu", **options), []
        run = encoder.tower.run_batch
        encoder.tower.run_batch = lambda tiles: batches.append(len(tiles)) or run(tiles)
        return encoder, batches

    return load


def test_every_kind_of_input_gives_the_same_rows(tiled, tmp_path):
    (image,) = pictures((70, 50))
    image.save(tmp_path / "a.png")
    inputs = [
        image,
        np.asarray(image),
        encoded(image),
        bytearray(encoded(image)),
        tmp_path / "a.png",
        str(tmp_path / "a.png"),
    ]
    encoder, expected = (
        Encoder.load(tiled.bundle, "cpu", cache_bytes=0),
        reference_rows(tiled.model, tiled.processor, image),
    )
    results = [*encoder.encode(inputs), *(features for one in inputs for features in encoder.encode(one))]
    assert len(results) == 12
    assert max(relative_error(features.embeddings, expected) for features in results) < 1e-5
    assert encoder.encode([]) == []


def test_images_share_a_batch_and_one_over_the_limit_is_split(counted):
    images = pictures((96, 96), (96, 30), (96, 60))
    encoder, batches = counted(cache_bytes=0)
    whole = encoder.encode(images)
    encoder.tower.max_batch = lambda item: 20
    for ours, expected in zip(encoder.encode(images), whole, strict=True):
        assert relative_error(ours.embeddings, expected.embeddings) < 1e-5
    assert batches == [21, 10, 11]


def test_equal_tiles_are_encoded_once(counted, tiled):
    page = Image.new("RGB", (96, 96), "white")
    page.paste("black", (40, 72, 50, 80))
    encoder, batches = counted(cache_bytes=0)
    for features in encoder.encode([page, page]):
        assert relative_error(features.embeddings, reference_rows(tiled.model, tiled.processor, page)) < 1e-5
    assert batches == [3]


def test_tiles_with_equal_sums_are_told_apart():
    tile = np.arange(16, dtype=np.uint8)
    assert find_repeats(np.stack([tile, np.roll(tile, 8)])) is None
    assert find_repeats(np.stack([tile, np.roll(tile, 8), tile])) == ([0, 1], [0, 1, 0])
    assert find_repeats(np.stack([tile, *[np.roll(tile, 8)] * 2, tile + 1])) == ([0, 1, 3], [0, 1, 1, 2])


def test_slices_cover_a_batch_within_the_limit():
    for count in range(1, 40):
        parts = [range(count)[part] for part in even_slices(count, 8)]
        assert [index for part in parts for index in part] == list(range(count))
        assert max(map(len, parts)) <= 8


def test_the_cache_goes_by_content_and_is_out_of_callers_reach(counted, tmp_path):
    first, second = pictures((96, 96), (96, 96))
    encoder, batches = counted()
    first.save(tmp_path / "a.png")
    expected = encoder.encode(tmp_path / "a.png")[0].embeddings.copy()
    for on_device in False, True, False:
        (again,) = encoder.encode((tmp_path / "a.png").read_bytes(), on_device)
        np.testing.assert_array_equal(again.embeddings, expected)
        again.embeddings[:] = 0
    assert (len(batches), again.grid) == (1, (3, 3))
    second.save(tmp_path / "a.png")
    assert relative_error(encoder.encode(tmp_path / "a.png")[0].embeddings, expected) > 0.1


def test_the_same_bytes_in_another_shape_are_another_image(counted):
    pixels = np.asarray(pictures((60, 20))[0])
    encoder, _ = counted()
    assert [encoder.encode(array)[0].grid for array in (pixels, pixels.reshape(60, 20, 3))] == [(1, 3), (3, 1)]


def test_the_cache_is_bounded_and_drops_the_least_recent(counted):
    a, b, c = pictures(*[(96, 96)] * 3)
    encoder, batches = counted(cache_bytes=2 * 40 * 48 * 4)
    runs = []
    for image in a, b, a, c, a, b:
        encoder.encode(image)
        runs.append(len(batches))
    assert runs == [1, 2, 2, 3, 3, 4]


@pytest.mark.parametrize("cache_bytes", [0, 30_000])
def test_eight_threads_equal_serial(tiled, cache_bytes):
    images = [encoded(image) for image in pictures(*[(20 + 7 * i, 200 - 5 * i) for i in range(24)])]
    encoder = Encoder.load(tiled.bundle, "cpu", cache_bytes=cache_bytes)
    serial = [encoder.encode(image)[0].embeddings for image in images]
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda index: encoder.encode([images[index], images[0]]), list(range(24)) * 3))
    for features, expected in zip(results, serial * 3, strict=True):
        assert relative_error(features[0].embeddings, expected) < 1e-5


def test_a_bad_image_is_named_and_the_encoder_goes_on(tiled):
    encoder = Encoder.load(tiled.bundle, "cpu")
    with pytest.raises(VisionBridgeError, match="image 2"):
        encoder.encode([*pictures((9, 9), (8, 8)), b"junk"])
    assert len(encoder.encode(pictures((9, 9), (313, 1)))) == 2


@pytest.mark.skipif(find_gpu() is not None, reason="about a machine with no GPU")
@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "cuda"}, "No GPU"),
        ({"backend": "tensorrt"}, "No GPU"),
        ({"device": 1}, "No GPU"),
        ({"backend": "tpu"}, "Unknown backend 'tpu'"),
        ({"precision": "fp16"}, "cpu backend cannot compute in fp16"),
        ({"precision": "int8"}, "no int8 variant"),
        ({"precision": "half"}, "Unknown precision"),
    ],
)
def test_what_is_asked_for_by_name_runs_or_raises(tiled, options, message):
    encoder = Encoder.load(tiled.bundle)
    assert (encoder.backend, encoder.precision) == ("cpu", "fp32")
    with pytest.raises(VisionBridgeError, match=message):
        Encoder.load(tiled.bundle, **options)


def test_a_session_that_fell_back_to_the_cpu_is_refused(tiled, monkeypatch):
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
    session = onnxruntime.InferenceSession(tiled.bundle / "fp16.runtime.onnx", options, ["CPUExecutionProvider"])
    with pytest.raises(VisionBridgeError, match="could not start CUDA"):
        refuse_cpu(session)
    monkeypatch.setattr(session, "get_providers", lambda: ["CUDAExecutionProvider"])
    with pytest.raises(VisionBridgeError, match="MultiHeadAttention on the CPU"):
        refuse_cpu(session)


def test_the_runtime_imports_no_torch_and_turns_telemetry_off(tiled, monkeypatch):
    monkeypatch.delenv("ORT_DISABLE_TELEMETRY")
    program = """
import os, sys, numpy
from visionbridge import Encoder
encoder = Encoder.load(sys.argv[1], "cpu")
features = encoder.encode([numpy.zeros((9, 9, 3), "uint8")])
encoder.stitch(encoder.prompt("<image>", features), features, numpy.ones((400, 48)), check_llm=False)
print({"torch", "transformers", "onnx"} & set(sys.modules), os.environ["ORT_DISABLE_TELEMETRY"])
"""
    assert subprocess.check_output([sys.executable, "-c", program, tiled.bundle], text=True) == "set() 1\n"


def test_memory_is_flat_over_200_sizes(exported):
    program = """
import sys, numpy, visionbridge
encoder, random = visionbridge.Encoder.load(sys.argv[1], "cpu", cache_bytes=0), numpy.random.default_rng(0)
for sizes in [(96, 96), (300, 300)] * 3, random.integers(8, 120, (200, 2)):
    for size in sizes:
        encoder.encode(numpy.zeros((*size, 3), numpy.uint8))
    print(open("/proc/self/status").read().partition("VmHWM:")[2].split()[0])
"""
    before, after = map(
        int, subprocess.check_output([sys.executable, "-c", program, exported("qwen2.5-vl").bundle]).split()
    )
    assert after - before < 8000  # KiB


def test_a_closed_encoder_frees_its_tower_and_still_makes_prompts(tiled):
    with Encoder.load(tiled.bundle, "cpu") as encoder:
        session, (image,) = weakref.ref(encoder.tower._session), pictures((40, 30))
        features = encoder.encode(image)
    encoder.close()
    assert session() is None
    assert encoder.prompt("<image>", features).input_ids.size > len(features[0].embeddings)
    with pytest.raises(VisionBridgeError, match="has been closed"):
        encoder.encode(image)
