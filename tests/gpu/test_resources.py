"""What an encoder holds and waits for: memory, CUDA graphs, and the GPU itself."""

import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from on_gpu import IMAGES, assert_close, captured
from PIL import Image
from support import encoded, pictures, with_orientation

from visionbridge import Encoder, VisionBridgeError
from visionbridge.errors import BackendError
from visionbridge.runtime.backends.gpu.session import GpuSession
from visionbridge.runtime.backends.gpu.tensorrt import EngineRunner

pytestmark = pytest.mark.gpu


@pytest.fixture
def used(device):
    """The bytes taken since the test began. The garbage collector is off, so that a reference cycle shows."""
    gc.collect()
    gc.disable()
    start = device.counts["bytes"]
    yield lambda: device.counts["bytes"] - start
    gc.enable()


@pytest.mark.simulated
@pytest.mark.tensorrt
def test_loading_takes_one_workspace_for_each_lane_and_del_frees_all(with_profiles, used):
    encoder = Encoder.load(with_profiles, "tensorrt")
    (engine,) = encoder.manifest.engines
    workspace = max(profile.memory for profile in engine.profiles)
    assert len(engine.profiles) == 3 and 2 * workspace < used()
    runners = [one for one in gc.get_objects() if type(one) is EngineRunner and one._loaded.record == engine]
    assert len(runners) == 2
    del runners
    for _ in range(4):
        encoder.encode(IMAGES[1])
    del encoder
    assert used() == 0


@pytest.mark.simulated
def test_close_frees_all_but_the_embeddings_that_callers_hold(load, on_cpu, used):
    with load(cache_bytes=2**20, gpu_jpeg=True) as encoder:
        for seed in range(4):
            encoder.encode([IMAGES[1].rotate(seed), encoded(IMAGES[1], "JPEG")])
        features = encoder.encode(IMAGES[0], on_device=True)
    assert 0 < used() < 2 * features[0].nbytes
    assert_close(features, on_cpu.encode(IMAGES[0]))
    del features
    assert used() == 0


def test_close_waits_for_a_running_call_and_refuses_later_ones(load, on_cpu):
    encoder, started, go = load(), threading.Event(), threading.Event()

    def slowly():
        started.set()
        go.wait(60)
        yield IMAGES[1]

    with ThreadPoolExecutor(3) as pool:
        call = pool.submit(encoder.encode, slowly())
        started.wait(60)
        closing = [pool.submit(encoder.close) for _ in range(2)]
        assert not wait(closing, 0.2).done
        go.set()
        assert_close(call.result(), on_cpu.encode(IMAGES[1]))
        assert [one.result(60) for one in closing] == [None, None]
    with pytest.raises(VisionBridgeError, match="has been closed"):
        encoder.encode(IMAGES[1])


@pytest.mark.simulated
@pytest.mark.tensorrt
def test_the_first_burst_takes_no_lanes_memory(with_profiles, used):
    encoder = Encoder.load(with_profiles, "tensorrt", gpu_jpeg=False)
    loaded, both = used(), threading.Barrier(2, timeout=60)

    def together():
        both.wait()
        yield IMAGES[1]

    with ThreadPoolExecutor(2) as pool:
        list(pool.map(encoder.encode, [together(), together()]))
    assert used() - loaded < 0.05 * loaded


@pytest.mark.simulated
@pytest.mark.tensorrt
def test_a_gpu_with_room_for_one_lane_refuses_at_load(with_profiles, used, device, monkeypatch):
    with Encoder.load(with_profiles, "tensorrt", gpu_jpeg=False):
        needed = used()
    monkeypatch.setattr(device, "capacity", device.counts["bytes"] + needed * 2 // 3)
    with pytest.raises(BackendError, match=r"out of memory\. Free some"):
        Encoder.load(with_profiles, "tensorrt", gpu_jpeg=False)
    assert used() == 0


@pytest.mark.simulated
def test_the_steady_state_allocates_nothing(encoder, device, monkeypatch):
    monkeypatch.setattr("visionbridge.runtime.backends.gpu.memory._QUARANTINE_BYTES", 2**16)

    def allocations():
        for _ in range(30):
            encoder.encode(IMAGES[1:3], on_device=True)
        return device.counts["allocations"]

    assert allocations() == allocations()


@pytest.mark.simulated
def test_an_unusually_large_images_buffers_are_not_kept(encoder, used, monkeypatch):
    monkeypatch.setattr("visionbridge.runtime.backends.gpu.memory._LARGEST_KEPT", 2**22)
    encoder.encode(np.zeros((2000, 2000, 3), np.uint8))
    assert used() < 2**22


@pytest.mark.tensorrt
def test_the_checks_at_load_leave_every_graph_to_the_traffic(with_profiles):
    encoder = Encoder.load(with_profiles, "tensorrt", cache_bytes=0)
    assert captured(encoder) == [[], []]
    for _ in range(3):
        encoder.encode(pictures(*[(16, 8 * cells) for cells in range(2, 12)]))
    assert [shapes.items[1] for shapes in captured(encoder)[0]] == list(range(4, 20, 2))


@pytest.mark.simulated
@pytest.mark.parametrize("cache_bytes", [0, 2**24])
def test_the_host_waits_only_at_the_end_of_a_call(load, device, cache_bytes):
    encoder, images = load(cache_bytes=cache_bytes), pictures(*[(96, 96)] * 15)
    for image in images[12:]:  # so that nothing is captured or allocated below
        encoder.encode(image)
    for _ in range(2):  # with a cache, the second finds every image in it
        before = device.counts.copy()
        encoder.encode(images[:12], on_device=True)
        spent = device.counts - before
        assert spent["downloads"] == 0 and spent["waits"] <= 3


@pytest.mark.simulated
@pytest.mark.parametrize(("kind", "tiles"), [("a page", 3), ("a turned page", 3), ("a photo, twice", 10)])
def test_equal_tiles_are_still_encoded_once(encoder, on_cpu, device, monkeypatch, kind, tiles):
    page = Image.new("RGB", (96, 96), "white")
    page.paste("black", (40, 72, 50, 80))
    given = {"a page": [page], "a turned page": [with_orientation(page, 6, "PNG")], "a photo, twice": IMAGES[4:5] * 2}
    counts, passes = [], GpuSession._run_batches
    monkeypatch.setattr(GpuSession, "_run_batches", lambda session, *a: counts.append(len(a[0])) or passes(session, *a))
    with encoder.tower.session() as session:
        before = device.counts["downloads"]
        monkeypatch.setattr(session, "_capacity", 10**6)
    found = encoder.encode(given[kind], on_device=True)
    assert (counts, device.counts["downloads"] - before) == ([tiles], 2)
    assert_close(found, on_cpu.encode(given[kind]))


@pytest.mark.parametrize(
    "backend", [pytest.param("tensorrt", marks=pytest.mark.tensorrt), pytest.param("cuda", marks=pytest.mark.simulated)]
)
@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_is_told_to_load_its_own(tiled, with_engine, on_cpu, backend):
    encoder = Encoder.load(with_engine() if backend == "tensorrt" else tiled.bundle, backend, gpu_jpeg=False)
    if not (child := os.fork()):
        try:
            encoder.encode(IMAGES[1])
        except VisionBridgeError as error:
            encoder.close()
            os._exit("Load it in each worker" not in str(error))
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_close(encoder.encode(IMAGES[1]), on_cpu.encode(IMAGES[1]))
