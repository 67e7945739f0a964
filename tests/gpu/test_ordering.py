"""Streams, threads and callers that overlap, and the faults in their ordering that these tests must catch."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import cupy
import cupyx
import numpy as np
import pytest
import simulated
from on_gpu import IMAGES, assert_close, plant
from support import encoded, pictures

from visionbridge import Encoder, ImageFeatures
from visionbridge.bundle.gates import compare_embeddings
from visionbridge.runtime.backends.gpu import kernels
from visionbridge.runtime.backends.gpu.decoding import Decoder
from visionbridge.runtime.backends.gpu.memory import EmbeddingsPool
from visionbridge.runtime.backends.gpu.session import GpuSession
from visionbridge.runtime.backends.gpu.tensorrt import EngineRunner
from visionbridge.runtime.cache import FeatureCache

pytestmark = pytest.mark.gpu


def test_eight_threads_equal_serial_and_keep_their_results(encoder, on_cpu):
    images = pictures(*[(40 + 9 * index, 300 - 7 * index) for index in range(32)])
    with ThreadPoolExecutor(8) as pool:
        results = list(pool.map(lambda image: encoder.encode([image], on_device=True)[0], images * 4))
    pairs = [(a.embeddings.get(), b.embeddings) for a, b in zip(results, on_cpu.encode(images * 4), strict=True)]
    assert compare_embeddings(pairs, "fp16").failures == ()


def test_many_batches_in_one_call_and_shapes_that_take_turns(encoder, on_cpu, monkeypatch):
    monkeypatch.setattr("visionbridge.runtime.backends.gpu.session._BYTES_IN_FLIGHT", 10**5)
    calls = pictures(*[(96, 96 - index) for index in range(5)]), pictures((96, 30)), pictures((96, 60))
    for images in calls * 4:
        assert_close(encoder.encode(images), on_cpu.encode(images))


def test_dropped_embeddings_are_not_reused_while_another_stream_still_reads_them(encoder, on_cpu, monkeypatch):
    monkeypatch.setattr("visionbridge.runtime.backends.gpu.memory._QUARANTINE_BYTES", 1)
    first, second = pictures((200, 200), (200, 200))
    for _ in range(4):
        encoder.encode([first])
    (features,) = encoder.encode([first], on_device=True)
    copy, ballast = cupy.empty(features.embeddings.shape, np.float32), cupy.empty(2**24, np.uint8)
    with cupy.cuda.Stream(non_blocking=True):
        for _ in range(1 if encoder.gpu.name == simulated.NAME else 20_000):  # so that the copy has yet to begin
            ballast.fill(0)
        copy[...] = features.embeddings
    del features
    for _ in range(4):
        encoder.encode([second], on_device=True)
    cupy.cuda.runtime.deviceSynchronize()
    assert_close([ImageFeatures(copy)], on_cpu.encode([first]))


def test_cached_embeddings_are_complete_before_another_lane_reads_them(encoder, on_cpu, monkeypatch):
    cached, found, put = Encoder(encoder.bundle, encoder.tower), [], FeatureCache.put

    def read_at_once(cache, key, features):
        put(cache, key, features)
        if cache is cached._cache:
            with cupy.cuda.Stream(non_blocking=True):
                found.append(cache.get(key).copied(lambda embeddings: embeddings.get()))

    monkeypatch.setattr(FeatureCache, "put", read_at_once)
    cached.encode(IMAGES[:2], on_device=True)
    assert_close(found, on_cpu.encode(IMAGES[:2]))


def test_groups_of_jpegs_take_turns_in_the_decoders_buffers(encoder, on_cpu, monkeypatch):
    pytest.importorskip("nvidia.nvimgcodec")
    monkeypatch.setattr("visionbridge.runtime.backends.gpu.decoding._GROUP_IMAGES", 2)
    monkeypatch.setattr(encoder.tower, "gpu_jpeg", True)
    files = [encoded(image, "JPEG", quality=95, subsampling=0) for image in pictures(*[(96, 96)] * 6)]
    assert_close(encoder.encode(files), on_cpu.encode(files))


BATCHES = test_many_batches_in_one_call_and_shapes_that_take_turns
DROPPING = test_dropped_embeddings_are_not_reused_while_another_stream_still_reads_them
CACHING = test_cached_embeddings_are_complete_before_another_lane_reads_them
JPEGS = test_groups_of_jpegs_take_turns_in_the_decoders_buffers
UNORDERED = "is not ordered after"
# The test that must catch each, the hazard that it must leave, and the change to the source.
FAULTS = {
    "the tower does not wait for its tiles": (
        (BATCHES, UNORDERED),
        (GpuSession, "_run_batches", "self._compute.wait_event(self._ready)", "pass"),
    ),
    "the next tiles do not wait for the tower": (
        (BATCHES, UNORDERED),
        (GpuSession, "_run_batches", "self.stream.wait_event(self._consumed)", "pass"),
    ),
    "the host does not wait for the tower": (
        (BATCHES, UNORDERED),
        (GpuSession, "drain", "self._compute.synchronize()", "pass"),
    ),
    "the cache does not wait for its copies": (
        (CACHING, UNORDERED),
        (GpuSession, "working", "self.drain()", "pass"),
    ),
    "pinned memory is reused early": (
        (BATCHES, "pinned memory was dropped"),
        (GpuSession, "_upload", "self._uploads[0][0].synchronize()", "pass"),
    ),
    "a caller's embeddings are reused early": (
        (DROPPING, UNORDERED),
        (EmbeddingsPool, "empty", "cupy.cuda.runtime.deviceSynchronize()", "pass"),
    ),
    "the decoder's buffers are reused early": (
        (JPEGS, UNORDERED),
        (Decoder, "_on_gpu", "self._stream.synchronize()", "pass"),
    ),
    "a graph's context takes other shapes": (
        (BATCHES, "stale graph"),
        (EngineRunner, "capture", "self._context(profile, one_shape=True)", "self._general[profile]"),
    ),
    "a graph outlives its context": (
        (BATCHES, "was destroyed"),
        (EngineRunner, "capture", "self._stream), context)", "self._stream))"),
    ),
    "a graph is captured cold": (
        (BATCHES, "first run"),
        (EngineRunner, "capture", "direct.warm_up()", "pass"),
    ),
}


@pytest.mark.simulated
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_fails_a_test(with_engine, on_cpu, device, monkeypatch, fault):
    (test, hazard), change = FAULTS[fault]
    with Encoder.load(with_engine(), "tensorrt", cache_bytes=0, gpu_jpeg=False) as encoder:
        assert device.take_hazards() == []
        plant(monkeypatch, *change)
        with contextlib.suppress(AssertionError):  # it may also give a wrong result
            test(encoder, on_cpu, monkeypatch)
    assert any(hazard in found for found in device.take_hazards())


@pytest.mark.simulated
def test_the_simulation_sees_misused_memory(device):
    memory, pinned = cupy.cuda.Memory(64), cupyx.zeros_pinned(64, np.uint8)
    array = cupy.ndarray(64, np.uint8, cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(memory.ptr, 64, None), 0))
    array.data.copy_from_host_async(pinned.ctypes.data, 64)
    pinned[0] = 1
    del memory
    array.fill(0)
    with pytest.raises(MemoryError):
        values = cupy.asarray(np.zeros(8, np.float32))
        kernels.launch_copy_finite(values, values, cupy.asarray(np.zeros(1, np.int32)), 9)
    changed, freed, outside = device.take_hazards()
    assert "changed pinned memory" in changed and "is freed" in freed and "outside an array" in outside
