"""The tower under `torch.compile`. On the simulated device, that is Dynamo without Inductor."""

import pytest
import torch
from on_gpu import IMAGES, assert_close
from support import pictures

from visionbridge import Encoder, VisionBridgeError
from visionbridge.bundle.batches import Batch
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.gates import compare_embeddings
from visionbridge.bundle.probes import Probes
from visionbridge.export import load_tower_module
from visionbridge.integrations import pytorch

pytestmark = pytest.mark.gpu


@pytest.mark.costly
def test_every_family_compiles_whole_and_matches_the_cpu(family):
    images = pictures((640, 480), (50, 200), (64, 48), (64, 48))
    tower, expected = load_tower_module(family.bundle), Encoder.load(family.bundle, "cpu").encode(images, prompt="Why?")
    with pytorch.compiled_encoder(family.bundle, tower, max_batch=4, cache_bytes=0, gpu_jpeg=False) as ours:
        for _ in range(4):
            assert_close(ours.encode(images, prompt="Why?"), expected)


class OneDevice(torch.overrides.TorchFunctionMode):
    """Notes each function that is given a tensor on the CPU. A CUDA graph cannot capture a copy from there."""

    def __init__(self):
        super().__init__()
        self.strays = []

    def __torch_function__(self, function, types, arguments=(), options=None):
        if any(torch.is_tensor(value) and value.is_cpu and value.ndim for value in arguments):
            self.strays.append(function)
        return function(*arguments, **options or {})


def test_every_family_moves_whole_to_the_device(family):
    opened, tower = Bundle.open(family.bundle), load_tower_module(family.bundle).to("meta")
    batch = Probes.load(opened.checked(opened.manifest.probes)).cases[0].batch
    arrays = {opened.manifest.inputs[0].name: batch.items, **batch.tables}
    inputs = [torch.tensor(arrays[spec.name]).to("meta") for spec in opened.manifest.inputs]
    with OneDevice() as mode, torch.no_grad():
        assert tower(*inputs).is_meta
    assert mode.strays == []


@pytest.mark.parametrize(("name", "precision"), [("qwen2-vl", "bf16"), ("mistral3", "fp16"), ("gemma4", "fp16")])
def test_positions_far_beyond_the_probes_are_turned_as_in_fp32(exported, name, precision):
    opened = Bundle.open(exported(name).bundle)
    tower = load_tower_module(opened.folder)
    halved = pytorch.in_half_precision(tower, {"fp16": torch.float16, "bf16": torch.bfloat16}[precision])
    frequencies = [[b for n, b in module.named_buffers() if n.endswith("inv_freq")] for module in (halved, tower)]
    assert frequencies[0] and all(map(torch.equal, *frequencies))
    if name != "gemma4":  # whose table of positions ends sooner
        batch = Probes.load(opened.checked(opened.manifest.probes)).cases[-1].batch
        far = Batch(batch.items, {"cells": batch.tables["cells"] * 3001})
        with pytorch.compiled_encoder(opened.folder, tower, precision, max_batch=2, gpu_jpeg=False) as ours:
            pairs = zip(ours.tower.run(far), Encoder.load(opened.folder, "cpu").tower.run(far), strict=True)
        assert compare_embeddings(pairs, precision).failures == ()


def test_a_precision_needs_no_variant_in_the_bundle(tiled, on_cpu):
    ours = pytorch.compiled_encoder(tiled.bundle, load_tower_module(tiled.bundle), "bf16", max_batch=4, gpu_jpeg=False)
    assert "bf16" not in ours.manifest.variants
    assert_close(ours.encode(IMAGES[:2]), on_cpu.encode(IMAGES[:2]), "bf16")


def test_what_cannot_be_compiled_names_the_cause(tiled, monkeypatch):
    tower = load_tower_module(tiled.bundle)
    with pytest.raises(VisionBridgeError, match="fp16 or bf16"):
        pytorch.compiled_encoder(tiled.bundle, tower, "int8")

    def refuse(array):
        raise AssertionError("Torch not compiled with CUDA enabled")

    monkeypatch.setattr(torch, "from_dlpack", refuse)
    with pytest.raises(VisionBridgeError, match="PyTorch cannot use CUDA: Torch not compiled"):
        pytorch.compiled_encoder(tiled.bundle, tower)
