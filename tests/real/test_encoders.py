"""The FP32 gate lies between real encoders' own rounding and the subtlest faults."""

import copy

import pytest
import torch
from faults import FAULTS
from PIL import Image
from skimage import data
from transformers import AutoImageProcessor, SiglipVisionModel

from visionbridge.bundle.gates import compare_embeddings
from visionbridge.export import export_parts
from visionbridge.export.projectors import KINDS, save_projector
from visionbridge.parity import verify

pytestmark = pytest.mark.real
SIGLIP = "google/siglip-base-patch16-224"
PHOTOS = [Image.fromarray(photo()) for photo in (data.astronaut, data.coffee, data.chelsea)]


@pytest.mark.parametrize("kind", ["linear", "mlp"])
@pytest.mark.parametrize(("encoder", "width"), [(SIGLIP, 768), ("facebook/dinov2-small", 384)])
def test_a_sound_tower_passes(encoder, width, kind, tmp_path):
    torch.manual_seed(0)
    save_projector(KINDS[kind](width, 576), tmp_path / "p")
    export_parts(encoder, tmp_path / "p", None, tmp_path / "b", engine=False)
    verify(tmp_path / "b", PHOTOS, "cpu", "fp32,fp16").check()


@pytest.mark.parametrize("fault", FAULTS)
@torch.no_grad()
def test_a_subtle_fault_fails(fault):
    sound = SiglipVisionModel.from_pretrained(SIGLIP)
    FAULTS[fault](faulty := copy.deepcopy(sound))
    pixels = AutoImageProcessor.from_pretrained(SIGLIP)(images=PHOTOS, return_tensors="pt")
    ours, expected = (model(**pixels, output_hidden_states=True).hidden_states[-2].numpy() for model in (faulty, sound))
    for pair in zip(ours, expected, strict=True):
        assert compare_embeddings([pair], "fp32").metrics["mean_relative_error"] > 2e-4
        assert not compare_embeddings([pair], "fp32").passed
