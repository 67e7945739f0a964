"""The main request through the `tensorrt` backend, with real weights: on the card, or on the simulated device."""

import pytest
from on_gpu import assert_close
from PIL import Image
from skimage import data

from visionbridge import Encoder
from visionbridge.export import export_model
from visionbridge.runtime import build_engine

pytestmark = [pytest.mark.real, pytest.mark.gpu, pytest.mark.tensorrt]


def test_chat_on_smolvlms_fp16_engine_gives_the_cpus_answer(no_hazards, run, tmp_path):
    bundle = export_model("HuggingFaceTB/SmolVLM-256M-Instruct", tmp_path / "b", engine=False).folder
    engine = build_engine(bundle, max_batch=4)
    assert engine.proven_on and engine.fused_attention
    Image.fromarray(data.chelsea()).save("cat.jpg", quality=90)
    question = "cat.jpg", "--prompt", "Describe this photo in one sentence."
    ours, on_cpu = (run("chat", bundle, *question, "--backend", backend) for backend in ("tensorrt", "cpu"))
    assert "Backend tensorrt, fp16" in ours.err and (ours.code, on_cpu.code) == (0, 0)
    assert ours.out == on_cpu.out and "cat" in ours.out
    with Encoder.load(bundle, "tensorrt", gpu_jpeg=False) as encoder:
        assert_close(encoder.encode("cat.jpg"), Encoder.load(bundle, "cpu").encode("cat.jpg"))
