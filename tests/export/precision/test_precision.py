import shutil

import numpy as np
import onnx_ir as ir
import published
import pytest
import torch
from own import reference_rows
from PIL import Image
from support import pictures
from tiny import HIDDEN, MODELS
from torch import nn

from visionbridge import Encoder, GateError, VisionBridgeError
from visionbridge.bench import random_models
from visionbridge.bundle.batches import Batch
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.gates import compare_embeddings
from visionbridge.export import export_model, export_modules
from visionbridge.export.checks.items import our_items
from visionbridge.export.graphs.files import open_derived, simulated_backend
from visionbridge.export.precision import answer_gate, half, sampling
from visionbridge.export.precision.linears import find_groups
from visionbridge.export.precision.recipes import FORMATS, Recipe, rotation
from visionbridge.export.precision.rounding import round_weights
from visionbridge.export.precision.search import fewest
from visionbridge.export.precision.values import fold_into_values, values_behind
from visionbridge.geometry import FixedSize
from visionbridge.parity import verify

GEOMETRY = FixedSize((32, 32), "bicubic", (32, 32))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def types_of(bundle, precision, op_type):
    graph = ir.load(bundle.folder / bundle.variant(precision).graph).graph
    return [node.inputs[0].dtype.name for node in graph if node.op_type == op_type]


def loud(channel):
    """LLaVA with one residual channel this large from its second layer on."""
    model, processor = MODELS["llava-clip"]()
    model.model.vision_tower.encoder.layers[0].mlp.fc2.bias[5] = channel
    model.model.multi_modal_projector.linear_1.weight[:, 5] = 0
    return model, processor


def test_norms_stay_in_fp32_and_all_else_is_in_16_bits(tmp_path):
    model, processor = loud(1000)
    bundle = export_model(model, tmp_path / "b", processor, ["fp16", "bf16"])
    assert len(bundle.manifest.engines) == 2
    for precision, name in ("fp16", "FLOAT16"), ("bf16", "BFLOAT16"):
        assert set(types_of(bundle, precision, "LayerNormalization")) == {"FLOAT"}
        assert set(types_of(bundle, precision, "MatMul") + types_of(bundle, precision, "Attention")) == {name}
    assert [(gate.gate, gate.simulated) for gate in bundle.manifest.parity[2:]] == [
        ("fp32 rows", False),
        ("fp16 rows", True),
        ("bf16 rows", True),
    ]


@pytest.mark.parametrize("channel", [5e4, 3e5])
def test_what_lacks_headroom_stays_in_fp32(channel, tmp_path):
    model, processor = loud(channel)
    products = types_of(export_model(model, tmp_path / "b", processor), "fp16", "MatMul")
    assert products[:-2] == ["FLOAT16"] * 12
    assert products[-2] == "FLOAT"


def test_the_simulation_sees_the_overflow_that_a_plain_conversion_has(tmp_path, monkeypatch):
    monkeypatch.setattr(half, "_fits_fp16", lambda *_: True)
    model, processor = MODELS["llava-clip"]()
    mlp = model.model.vision_tower.encoder.layers[0].mlp
    mlp.fc1.weight *= 5e4
    mlp.fc2.weight /= 5e4
    with pytest.raises(GateError, match="fp16 rows: the rows hold NaN or infinity"):
        export_model(model, tmp_path / "b", processor)


class Stripes(nn.Module):
    """Quiet on ordinary images, and past FP16's range on a fine checkerboard."""

    def __init__(self):
        super().__init__()
        self.detector, self.rest = nn.Conv2d(3, 1, 8, 8, bias=False), nn.Conv2d(3, 8, 8, 8)
        self.detector.weight[:] = 400.0 * (torch.arange(8)[:, None] + torch.arange(8)).remainder(2).mul(2).sub(1)

    def forward(self, pixels):
        return (self.rest(pixels) + self.detector(pixels) / 1000).flatten(2).transpose(1, 2)


def test_an_overflow_that_only_an_adversarial_image_provokes_is_prevented(tmp_path):
    encoder, projector = Stripes(), nn.Linear(8, 8)
    bundle = export_modules(encoder, projector, tmp_path / "b", image_size=32, mean=0.5, std=0.5, engine=False)
    board = np.repeat((np.indices((32, 32)).sum(0) % 2 * 255).astype(np.uint8)[None, ..., None], 3, -1)
    pixels = torch.tensor(board / 127.5 - 1).float().permute(0, 3, 1, 2)
    assert encoder.detector(pixels).abs().max() > 65504
    ours = simulated_backend(bundle.folder, bundle.variant("fp16"), "fp16").run(Batch(board))
    assert compare_embeddings([(ours, projector(encoder(pixels)).numpy())], "fp16").passed


class Magnifying(nn.Module):
    """Eight layers. After the second, one token has any rounding of its values magnified."""

    def __init__(self, gain):
        super().__init__()
        self.patches, self.gain = nn.Conv2d(3, 64, 8, 8), gain
        self.layers = nn.ModuleList(nn.Linear(64, 64) for _ in range(7))
        self.register_buffer("chosen", torch.eye(16)[:, :1])

    def forward(self, pixels):
        hidden = self.layers[0](self.patches(pixels).flatten(2).transpose(1, 2))
        hidden = hidden + self.chosen * torch.sin(hidden * self.gain)
        for layer in self.layers[1:]:
            hidden = hidden + layer(hidden)
        return hidden


@pytest.mark.parametrize(("gain", "in_fp32"), [(1.0, 0), (150.0, 0), (1000.0, 1)])
def test_the_layers_before_a_token_that_magnifies_rounding_stay_in_fp32(gain, in_fp32, tmp_path):
    bundle = export_modules(Magnifying(gain), nn.Identity(), tmp_path / "b", image_size=32, mean=0.5, std=0.5)
    assert types_of(bundle, "fp16", "MatMul") == ["FLOAT"] * in_fp32 + ["FLOAT16"] * (7 - in_fp32)


@pytest.mark.parametrize("name", ["idefics3", "llava-siglip"])
def test_8_bit_variants_are_inside_their_gates_and_build_with_fused_attention(name, calibration, tmp_path):
    model, processor = MODELS[name]()
    bundle = export_model(model, tmp_path / "b", processor, "int8,fp8", calibration)
    assert [(engine.precision, engine.target) for engine in bundle.manifest.engines] == [
        ("int8", "portable"),
        ("fp8", "sm89"),
    ]
    assert all(engine.fused_attention for engine in bundle.manifest.engines)
    assert bundle.variant("int8").quantization.linear_share == 1
    for precision in "int8", "fp8":
        assert set(types_of(bundle, precision, "MatMul") + types_of(bundle, precision, "Attention")) == {"FLOAT16"}
    runtime = ir.load(bundle.folder / bundle.variant("int8").runtime_graph).graph
    assert sum(node.op_type == "MatMulIntegerToFloat" for node in runtime) == bundle.variant("int8").quantization.layers

    images, encoder = pictures((300, 200), (90, 400)), Encoder.load(bundle.folder, "cpu", "int8")
    pairs = [
        (f.embeddings, reference_rows(model, processor, i)) for f, i in zip(encoder.encode(images), images, strict=True)
    ]
    assert compare_embeddings(pairs, "int8").passed
    assert not compare_embeddings(pairs, "fp32").passed


class Hard(nn.Module):
    """Three layers. The middle one's input has a loud token, or a loud part that its weights cancel."""

    def __init__(self, token=1.0, cancelled=0.0):
        super().__init__()
        self.patches = nn.Conv2d(3, 64, 8, 8)
        self.layers = nn.ModuleList(nn.Linear(64, 64, bias=False) for _ in range(3))
        direction = torch.randn(64).sign() / 8
        self.layers[1].weight -= torch.outer(self.layers[1].weight @ direction, direction)
        self.register_buffer("gain", torch.tensor([token] + [1.0] * 15)[:, None])
        self.register_buffer("direction", direction * cancelled)

    def forward(self, pixels):
        hidden = self.layers[0](nn.functional.layer_norm(self.patches(pixels).flatten(2).transpose(1, 2), [64]))
        return self.layers[2](self.layers[1](hidden * self.gain + hidden[..., :1] * self.direction) / self.gain)


def test_one_loud_token_does_not_set_the_step_for_the_rest(calibration, tmp_path):
    options = {"precision": "int8", "calibration": calibration, "image_size": 32, "mean": 0.5, "std": 0.5}
    bundle = export_modules(Hard(token=200.0), nn.Identity(), tmp_path / "b", **options)
    assert bundle.variant("int8").quantization.float_layers == 0


def test_the_search_keeps_just_the_layer_at_fault_in_float(calibration, tmp_path):
    options = {"precision": "int8", "calibration": calibration, "image_size": 32, "mean": 0.5, "std": 0.5}
    bundle = export_modules(Hard(cancelled=500.0), nn.Identity(), tmp_path / "b", **options)
    graph = ir.load(bundle.folder / "int8.onnx").graph
    products = [node for node in graph if node.op_type == "MatMul" and "linear" in node.name]
    assert [node.inputs[1].producer() is not None for node in products] == [True, False, True]
    assert bundle.variant("int8").quantization.float_layers == 1


def test_a_variant_that_no_search_can_save_is_refused_with_what_would_do(calibration, tmp_path):
    encoder = Hard()
    encoder.layers[0] = encoder.layers[2] = nn.Identity()
    encoder.direction.copy_(torch.linalg.svd(encoder.layers[1].weight).Vh[-1] * 2000)
    options = {"precision": "fp8", "calibration": calibration, "image_size": 32, "mean": 0.5, "std": 0.5}
    with pytest.raises(GateError, match=r"No layer.*Use int8.*fp16"):
        export_modules(encoder, nn.Identity(), tmp_path / "b", **options)
    assert not (tmp_path / "b").exists()


def attending(strength):
    """LLaVA with an LLM that the image moves this much."""
    model, processor = MODELS["llava-clip"]()
    model.model.language_model.layers[0].self_attn.o_proj.weight.mul_(strength)
    return model, processor


@pytest.fixture
def short_answers(monkeypatch):
    monkeypatch.setattr(answer_gate, "_ANSWER_TOKENS", 16)


def test_wider_limits_are_earned_by_the_llms_answers(calibration, short_answers, tmp_path):
    published.save("llava-clip", *attending(0.1), tmp_path / "model")
    options = {"precision": "fp8", "calibration": calibration, "engine": False}
    strict, judged = (export_model(tmp_path / "model", tmp_path / str(a), answers=a, **options) for a in (False, True))
    assert [bundle.variant("fp8").limits[0].bound for bundle in (strict, judged)] == [0.999, 0.99]
    assert strict.variant("fp8").quantization.layers < judged.variant("fp8").quantization.layers
    rows, answers = judged.manifest.parity[-2:]
    assert (answers.gate, answers.passed) == ("fp8 answers", True) and rows.metrics["mean_cosine"] < 0.999
    verify(judged.folder, backend="cpu", precision="fp8").check()


def test_answers_that_suffer_keep_layers_in_float_although_the_embeddings_pass(calibration, short_answers, tmp_path):
    model, processor = attending(10)
    model.model.language_model.layers[0].self_attn.q_proj.weight.mul_(40)  # sharp attention magnifies small errors
    options = {"precision": "int8", "calibration": calibration, "engine": False}
    unasked, asked = (export_model(model, tmp_path / str(a), processor, answers=a, **options) for a in (False, True))
    assert unasked.variant("int8").quantization.float_layers == 0 < asked.variant("int8").quantization.float_layers


def test_an_llm_that_ignores_the_image_vouches_for_nothing(calibration, short_answers, tmp_path):
    model, processor = attending(0)
    with pytest.raises(GateError, match="hardly depend on the image"):
        export_model(model, tmp_path / "b", processor, "fp8", calibration, answers=True)
    with pytest.raises(VisionBridgeError, match="verify --answers"):
        export_model(model, tmp_path / "b", processor, answers=True)


def test_a_channel_with_outliers_is_smoothed_or_rotated_rather_than_left_in_float(calibration, tmp_path):
    encoder = random_models.encoder_config(width=64, layers=2, heads=2, image=32, patch=8)
    model, processor = random_models.llava(encoder, HIDDEN, layer=-1)
    for layer in model.model.vision_tower.encoder.layers:
        layer.layer_norm2.weight[3] *= 100
        layer.layer_norm2.bias[9] += 30
        layer.mlp.fc1.weight[:, 3] /= 100
        layer.mlp.fc1.bias -= layer.mlp.fc1.weight[:, 9] * 30
        layer.mlp.fc1.bias[:200] -= 2.5  # channels that fire rarely
    bundle = export_model(model, tmp_path / "b", processor, "int8", calibration)
    assert bundle.variant("int8").quantization.float_layers == 0
    assert bundle.manifest.parity[-1].metrics["mean_cosine"] > 0.999


@pytest.mark.parametrize("name", ["idefics3", "qwen2-vl"])
def test_a_rotation_of_each_head_folds_into_the_values_and_changes_nothing(exported, name, tmp_path):
    bundle, random = Bundle.open(shutil.copytree(exported(name).bundle, tmp_path / "b")), np.random.default_rng(0)
    model, (item, *_) = ir.load(bundle.folder / "fp32.onnx"), our_items(bundle.manifest.geometry, pictures((90, 60))[0])
    operators = [node.op_type for node in model.graph]
    heads = {name: values.head_width for name, group in find_groups(model).items() if (values := values_behind(group))}
    assert list(heads.values()) == [16] * operators.count("Attention")
    recipes = {name: Recipe(*random.uniform(0.5, 2, (2, 32)).astype(np.float32), 16) for name in heads}
    folded = fold_into_values(model, recipes)
    assert sorted(node.op_type for node in folded.graph) == sorted(operators)
    sessions = [open_derived(graph, bundle.folder) for graph in (folded, ir.load(bundle.folder / "fp32.onnx"))]
    ours, expected = (session.run(None, item.feed(session))[0] for session in sessions)
    assert 0 < np.abs(ours - expected).max() < 1e-4


@pytest.mark.parametrize("size", [1, 16, 64, 72, 80])
def test_a_rotation_is_orthogonal_and_spreads_every_channel(size):
    np.testing.assert_allclose(rotation(size) @ rotation(size).T, np.eye(size), atol=1e-6)
    assert np.abs(rotation(size)).max() <= 1.001 * (2 / size) ** 0.5


@pytest.mark.parametrize("format", FORMATS.values(), ids=FORMATS)
def test_rounding_with_moments_beats_rounding_alone(format):
    random = np.random.default_rng(0)
    inputs = (random.standard_normal((2000, 20)) @ random.standard_normal((20, 200))).astype(np.float32)
    weight = random.standard_normal((200, 30)).astype(np.float32)

    def error(moments):
        levels, steps = round_weights(weight, moments, format)
        return np.linalg.norm(inputs @ (levels.astype(np.float32) * steps - weight))

    assert error(inputs.T @ inputs / len(inputs)) < error(None) / 2


def test_fewest():
    for total in range(1, 20):
        for needed in range(1, total + 2):
            assert fewest(total, lambda count, needed=needed: count >= needed) == min(needed, total)


def test_calibration_is_bounded_and_sets_whole_images_aside(tmp_path, monkeypatch):
    for index, image in enumerate(pictures(*[(40, 40)] * 60)):
        image.save(tmp_path / f"{index}.png")
    opened, load = [], sampling.ImageSource.read
    monkeypatch.setattr(sampling.ImageSource, "read", lambda path: opened.append(path) or load(path))
    sample = sampling.sample_items(tmp_path, GEOMETRY)
    assert (len(opened), len(sample.fitting), len(sample.held_out)) == (32, 24, 8)
    assert not {tile.items.tobytes() for tile in sample.fitting} & {tile.items.tobytes() for tile in sample.held_out}


@pytest.mark.parametrize(
    ("images", "message"),
    [
        ([], "holds no images"),
        (pictures(*[(40, 40)] * 7), "at least 8.*has 7"),
        (pictures((40, 40)) * 9, "has 1 such among 9"),
        ([Image.new("RGB", (40, 40), (shade, 0, 200)) for shade in range(9)], "not blank.*has 0"),
    ],
)
def test_too_few_or_blank_images_are_refused(tiled, tmp_path, images, message):
    for index, image in enumerate(images):
        image.save(tmp_path / f"{index}.png")
    with pytest.raises(VisionBridgeError, match=message):
        export_model(tiled.checkpoint, tmp_path / "b", precision="int8", calibration=tmp_path)
    with pytest.raises(VisionBridgeError, match=r"fp8 needs.*--calibration"):
        export_model(tiled.checkpoint, tmp_path / "b", precision="fp8")
