import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from support import pictures, relative_error
from tiny import ENCODER
from torch import nn

from visionbridge import Encoder, GateError, VisionBridgeError
from visionbridge.bench import random_models
from visionbridge.export import export_modules, export_projector
from visionbridge.parity import verify


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Queries(nn.Module):
    def __init__(self):
        super().__init__()
        self.queries, self.attention = (
            nn.Parameter(torch.randn(1, 5, 32)),
            nn.MultiheadAttention(32, 2, batch_first=True),
        )

    def forward(self, x):
        return self.attention(self.queries.expand(x.shape[0], -1, -1), x, x, need_weights=False)[0]


def test_any_two_modules_even_in_training_mode(tmp_path):
    tokens = Function(lambda x: x.flatten(2).transpose(1, 2))
    encoder = nn.Sequential(nn.Conv2d(3, 16, 8, 8), nn.BatchNorm2d(16), nn.ReLU(), nn.Dropout(), tokens)
    projector, mean, std = nn.Linear(16, 24), (0.4, 0.5, 0.6), (0.2, 0.3, 0.4)
    bundle = export_modules(encoder, projector, tmp_path / "b", image_size=(32, 16), mean=mean, std=std)
    assert encoder.training
    assert [engine.precision for engine in bundle.manifest.engines] == ["fp16"]
    (image,) = pictures((32, 16))
    pixels = torch.tensor((np.asarray(image) / 255 - mean) / std).float().permute(2, 0, 1)[None]
    loaded = Encoder.load(bundle.folder, "cpu")
    features = loaded.encode([image, Image.new("RGB", (5, 90))])
    assert relative_error(features[0].embeddings, projector(encoder.eval()(pixels))[0].numpy()) < 1e-5
    stitched = loaded.stitch([1, *[7] * 8], features[0], np.ones((3, 24), np.float32), placeholder_id=7)
    np.testing.assert_array_equal(stitched[1:], features[0].embeddings)
    with pytest.raises(VisionBridgeError, match="no tokenizer"):
        loaded.prompt("<image>", features[0])


def test_a_transformers_encoder_with_its_processor_and_a_tokenizer(tmp_path):
    modules = transformers.SiglipVisionModel(transformers.SiglipVisionConfig(**ENCODER)), nn.Linear(32, 24)
    processor = transformers.SiglipImageProcessor(size={"height": 32, "width": 32})
    export_modules(*modules, tmp_path / "b", processor, tokenizer=random_models.tokenizer(), engine=False)
    loaded = Encoder.load(tmp_path / "b", "cpu")
    assert loaded.prompt("a<image>", loaded.encode(pictures((9, 9)))).input_ids.shape == (1, 18)
    assert verify(tmp_path / "b", model=modules, processor=processor, backend="cpu").passed
    assert not verify(tmp_path / "b", model=(modules[0], nn.Linear(32, 24)), processor=processor, backend="cpu").passed


@pytest.mark.parametrize("make", [lambda: nn.Sequential(nn.Linear(32, 64), nn.GELU(), nn.Linear(64, 48)), Queries])
def test_a_projector_alone_has_both_axes_dynamic_and_an_engine(make, tmp_path):
    projector = make().eval()
    bundle = export_projector(projector, tmp_path / "b", 32)
    assert bundle.manifest.engines[0].profiles[0].largest == (8, 4096, 32)
    loaded = Encoder.load(bundle.folder, "cpu")
    for shape in (1, 1), (5, 3), (2, 577):
        features = torch.randn(*shape, 32)
        assert relative_error(loaded.project(features.numpy()), projector(features).numpy()) < 1e-5
    with pytest.raises(VisionBridgeError, match=r"\[batch, tokens, 32\], not float32 of shape \[1, 2, 33\]"):
        loaded.project(np.zeros((1, 2, 33), np.float32))
    with pytest.raises(VisionBridgeError, match="NaN or infinity"):
        loaded.project(np.full((1, 2, 32), np.nan))
    with pytest.raises(VisionBridgeError, match="projector alone"):
        loaded.encode(pictures((9, 9)))


@pytest.mark.parametrize(
    ("function", "error", "message"),
    [
        (
            lambda x: torch.stack([x[:, i] for i in range(x.shape[1])], 1),
            VisionBridgeError,
            "tokens axis|cannot export",
        ),
        (lambda x: x + 1 if x.shape[1] < 50 else x - 1, GateError, "fp32 rows"),
        (lambda x: x if x.sum() > 0 else -x, VisionBridgeError, "cannot export|does not match"),
        (lambda x: x.reshape(2, 11, 32), VisionBridgeError, r"fails on an input of shape \[3, 1, 32\]"),
        (lambda x: x[..., None], VisionBridgeError, r"must return \[batch, tokens, hidden\]"),
    ],
)
def test_code_that_a_trace_would_freeze_is_refused(function, error, message, tmp_path):
    with pytest.raises(error, match=message):
        export_projector(Function(function), tmp_path / "b", 32)
    assert not list(tmp_path.iterdir())


def test_a_module_that_mixes_the_items_of_a_batch_is_refused(tmp_path):
    with pytest.raises(GateError):
        export_projector(Function(lambda x: x - x.mean(0)), tmp_path / "b", 32)
