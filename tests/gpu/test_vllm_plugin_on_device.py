"""The vLLM plugin over the TensorRT backend, in a stand-in for vLLM."""

import cupy
import numpy as np
import pytest
from support import moving, pictures
from vllm_stand_in import Vllm

from visionbridge import VisionBridgeError
from visionbridge.bundle.gates import compare_embeddings
from visionbridge.integrations.pytorch import torch_device

pytestmark = [pytest.mark.gpu, pytest.mark.tensorrt]
IMAGES = pictures((90, 60), (40, 100), (90, 60))


@pytest.mark.parametrize("name", ["llava-next", "llava-onevision", "qwen3-vl"])
def test_embeddings_match_the_cpu_s_and_stay_on_the_device(name, exported, with_engine, device, monkeypatch):
    family, images = exported(name), [*IMAGES, IMAGES[0]]
    (on_cpu := Vllm(monkeypatch)).start(family, backend="cpu", compare_tower="0")
    videos = [] if name == "llava-next" else [np.stack(moving(4))]

    def embed(server):
        return [*server.embed(images), *(server.embed_videos(videos) if videos else ())]

    expected = embed(on_cpu)
    vllm = Vllm(monkeypatch)
    with torch_device():
        tower = vllm.start(family, with_engine(name)).visionbridge_tower
    assert (tower.encoder.backend, tower.encoder.precision) == ("tensorrt", "fp16")
    if device is not None:
        monkeypatch.delattr(cupy.ndarray, "get")  # the only way from the simulated device to the host
    for _ in range(4):  # the backend captures a CUDA graph once a shape has recurred
        ours = embed(vllm)
        assert {embeddings.device for embeddings in ours} == {torch_device()}
        pairs = [(a.cpu().numpy(), b.numpy()) for a, b in zip(ours, expected, strict=True)]
        assert compare_embeddings(pairs, "fp16").failures == ()
    tower.encoder.close()


def test_a_server_whose_images_outgrow_the_engine_stops_at_its_start(exported, with_engine, monkeypatch):
    family = exported("qwen3-vl")
    size = type(family.processor.image_processor.size)(shortest_edge=256, longest_edge=1000 * 8 * 8)
    with pytest.raises(VisionBridgeError, match="up to 961 tokens"):
        Vllm(monkeypatch).start(family, with_engine("qwen3-vl"), {"media.mm_processor_kwargs": {"size": size}})
    size = type(size)(shortest_edge=256, longest_edge=2 * 1000 * 8 * 8)
    settings = {"media.mm_processor_kwargs": {"videos_kwargs": {"size": size}}}
    with pytest.raises(VisionBridgeError, match=r"pairs of frames of up to \d+ tokens.*--limit-mm-per-prompt"):
        Vllm(monkeypatch).start(family, with_engine("qwen3-vl"), settings)
