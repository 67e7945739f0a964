"""An encoder, a projector's file and an LLM."""

import json

import numpy as np
import pytest
import timm
import torch
import transformers
from parts import CROPPED, save_encoder, save_llm
from safetensors.torch import save_file
from support import pictures, relative_error
from tiny import HIDDEN
from torch import nn

from visionbridge import Encoder, GateError, VisionBridgeError
from visionbridge.bundle.gates import compare_embeddings
from visionbridge.export import export_parts, export_projector
from visionbridge.export.projectors import KINDS, MLP, Linear, Perceiver, QFormer, load_projector, save_projector
from visionbridge.integrations.transformers import load_tokenizer
from visionbridge.parity import verify

IMAGES = pictures((200, 150), (61, 90))
SMALL = {
    "linear": lambda: Linear(32, HIDDEN),
    "mlp": lambda: MLP(32, HIDDEN, 3, [128, 192], "silu"),
    "qformer": lambda: QFormer(32, HIDDEN, queries=5, depth=3, width=64, heads=4, cross_every=2),
    "perceiver": lambda: Perceiver(32, HIDDEN, queries=5, width=64, heads=2),
}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    folder = tmp_path_factory.mktemp("parts")
    return folder, save_encoder(folder / "siglip", "siglip"), save_llm(folder / "llm")


def pixels_of(folder, images=IMAGES):
    return transformers.AutoImageProcessor.from_pretrained(folder)(images=images, return_tensors="pt")["pixel_values"]


def rows_of(bundle, precision="fp32"):
    return np.stack([image.embeddings for image in Encoder.load(bundle.folder, "cpu", precision).encode(IMAGES)])


@pytest.mark.parametrize("kind", KINDS)
def test_a_projector_starts_sound_and_is_read_back_from_its_weights_alone(kind, tmp_path):
    projector, features = SMALL[kind]().eval(), torch.randn(2, 7, 32)
    assert 0.1 < projector(features).std() < 3
    with torch.enable_grad():
        projector(features).square().sum().backward()
    assert all(
        p.grad is not None and p.grad.abs().sum() > 0
        for name, p in projector.named_parameters()
        if "key.bias" not in name
    )
    save_file(projector.state_dict(), tmp_path / "weights")
    loaded = load_projector(tmp_path / "weights")
    assert type(loaded) is type(projector) and torch.equal(loaded(features), projector(features))


@pytest.mark.parametrize(
    ("file", "prefix", "names"),
    [
        ("mm_projector.bin", "model.mm_projector.", "0 2"),
        ("non_lora_trainables.bin", "base_model.model.model.mm_projector.", "0 2"),
        ("model.safetensors", "multi_modal_projector.", "linear_1 linear_2"),
    ],
)
def test_llavas_files(file, prefix, names, tmp_path):
    mlp, features = nn.Sequential(nn.Linear(32, 48), nn.GELU(), nn.Linear(48, 48)).half(), torch.randn(1, 3, 32)
    state = {
        f"{prefix}{name}.{part}": getattr(layer, part)
        for name, layer in zip(names.split(), mlp[::2], strict=True)
        for part in ("weight", "bias")
    }
    (save_file if file.endswith("safetensors") else torch.save)(state, tmp_path / file)
    assert torch.equal(load_projector(tmp_path / file)(features), mlp.float()(features))


def relu_mlp(folder, prefix=""):
    mlp = nn.Sequential(nn.Linear(32, HIDDEN), nn.ReLU(), nn.Linear(HIDDEN, HIDDEN))
    torch.save({prefix + name: x for name, x in mlp.state_dict().items()}, folder / "projector.bin")
    return mlp, folder / "projector.bin"


@pytest.mark.parametrize("prefix", ["", "projector.", "module.projector."])
def test_an_activation_is_never_guessed(prefix, tmp_path):
    (mlp, file), features = relu_mlp(tmp_path, prefix), torch.randn(1, 3, 32)
    (tmp_path / "config.json").write_text('{"model_type": "llama", "hidden_act": "silu"}')
    with pytest.raises(VisionBridgeError, match="--activation"):
        export_parts(None, file, None, tmp_path / "b")
    assert torch.equal(load_projector(file, "relu")(features), mlp(features))
    save_projector(mlp, file)
    assert torch.equal(load_projector(file)(features), mlp(features))
    mlp[1] = nn.Tanh()
    save_projector(mlp, file)
    with pytest.raises(VisionBridgeError, match="--activation"):
        load_projector(file)
    save_projector(ours := MLP(32, HIDDEN), file)
    assert torch.equal(load_projector(file)(features), ours(features))


ORIGINAL = {"mm_projector_type": "mlp2x_relu", "mm_vision_select_layer": -1, "mm_vision_select_feature": "cls_patch"}
CONVERTED = {"projector_hidden_act": "relu", "vision_feature_layer": -1, "vision_feature_select_strategy": "full"}


@pytest.mark.parametrize(
    ("config", "options", "layer"),
    [
        (ORIGINAL | {"image_aspect_ratio": "pad"}, {}, -1),
        (ORIGINAL | {"image_aspect_ratio": "square"}, {"feature_layer": 1}, 1),
        (CONVERTED, {}, -1),
    ],
)
def test_llavas_config_beside_a_projector_is_followed(config, options, layer, tmp_path):
    clip, (mlp, file) = save_encoder(tmp_path / "e", "clip"), relu_mlp(tmp_path, "model.mm_projector.")
    (tmp_path / "config.json").write_text(json.dumps(config))
    bundle = export_parts(tmp_path / "e", file, None, tmp_path / "b", [], engine=False, **options)
    images = transformers.LlavaImageProcessor(**CROPPED, do_pad=config.get("image_aspect_ratio") == "pad")
    states = clip.vision_model(**images(images=IMAGES, return_tensors="pt"), output_hidden_states=True).hidden_states
    assert relative_error(rows_of(bundle), mlp(states[layer]).numpy()) < 1e-4
    (tmp_path / "config.json").unlink()  # the bundle records what it said
    verify(bundle.folder, IMAGES, "cpu").check()


@pytest.mark.parametrize(
    "setting",
    [{"image_aspect_ratio": "anyres"}, {"mm_projector_type": "mlp_downsample"}, {"mm_vision_select_layer": [-2, -5]}],
)
def test_a_training_setting_that_cannot_be_followed_is_refused(setting, folders, tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(ORIGINAL | {"mm_vision_select_feature": "patch"} | setting))
    with pytest.raises(VisionBridgeError, match=f"trained with {next(iter(setting))}="):
        export_parts(folders[0] / "siglip", relu_mlp(tmp_path)[1], None, tmp_path / "b")


class Planted:
    def __reduce__(self):
        return open, ("planted", "w")


@pytest.mark.parametrize(
    ("state", "message"),
    [
        (
            {"0.weight": torch.ones(4, 3), "model.embed_tokens.weight": torch.ones(2)},
            "no place in a MLP, such as model.embed",
        ),
        ({"0.weight": torch.ones(4, 3), "1.weight": torch.ones(4, 4)}, "such as 1.weight"),
        (
            {"0.weight": torch.ones(4, 3), "0.bias": torch.ones(4), "2.weight": torch.ones(4, 4)},
            "lacks 1 weights.*2.bias",
        ),
        ({"0.weight": torch.ones(4, 3), "2.weight": torch.ones(4, 5)}, "do not fit each other"),
        ({"weight": torch.ones(4, 3), "projector.weight": torch.ones(4, 3)}, "more than one projector"),
        ({"weight": torch.full((4, 3), torch.nan)}, "NaN"),
        ({"conv.weight": torch.ones(4)}, "not a Linear.*conv.weight"),
        ({"weight": Planted()}, "code in it is never run"),
        ([1, 2], "tensors by name"),
    ],
)
def test_a_file_that_does_not_match_is_refused(state, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    torch.save(state, "file.bin")
    with pytest.raises(VisionBridgeError, match=message):
        load_projector("file.bin")
    assert not (tmp_path / "planted").exists()


@pytest.mark.parametrize(
    ("kind", "options", "tokens"),
    [
        ("clip", {}, slice(1, None)),
        ("clip", {"feature_layer": -1, "class_token": True}, slice(None)),
        ("siglip", {"feature_layer": 1}, slice(None)),
        ("dinov2", {"class_token": True}, [0, *range(5, 21)]),
        ("vit", {}, slice(1, None)),
    ],
)
def test_each_encoder_gives_its_hidden_state_as_llava_takes_it(kind, options, tokens, tmp_path):
    model, projector = save_encoder(tmp_path / "e", kind), SMALL["linear"]()
    save_projector(projector, tmp_path / "p")
    bundle = export_parts(tmp_path / "e", tmp_path / "p", None, tmp_path / "b", [], engine=False, **options)
    states = getattr(model, "vision_model", model)(pixels_of(tmp_path / "e"), output_hidden_states=True).hidden_states
    assert (
        relative_error(rows_of(bundle), projector(states[options.get("feature_layer", -2)][:, tokens]).numpy()) < 1e-4
    )


@pytest.mark.parametrize("class_token", [False, True])
def test_a_timm_encoder(class_token, tmp_path):
    model, projector, states = save_encoder(tmp_path / "e", "timm"), SMALL["linear"](), []
    save_projector(projector, tmp_path / "p")
    bundle = export_parts(tmp_path / "e", tmp_path / "p", None, tmp_path / "b", class_token=class_token)
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    model.blocks[-2].register_forward_hook(lambda _, __, state: states.append(state[:, 1 - class_token :]))
    model(torch.stack([transform(image) for image in IMAGES]))
    assert relative_error(rows_of(bundle), projector(states[0]).numpy()) < 0.002  # its pixels are Pillow's


def test_minigpt4s_linear_layer_over_blip2s_qformer(exported, tmp_path):
    blip, layer = exported("blip2-opt"), nn.Linear(32, HIDDEN)
    checkpoint = {
        "model": {f"llama_proj.{name}": x for name, x in layer.state_dict().items()},
        "optimizer": {"state": {}},
        "epoch": 4,
    }
    torch.save(checkpoint, tmp_path / "minigpt4.pth")
    bundle = export_parts(blip.checkpoint, tmp_path / "minigpt4.pth", None, tmp_path / "b", [], engine=False)
    queries = blip.model.get_image_features(pixels_of(blip.checkpoint)).qformer_outputs[0]
    assert relative_error(rows_of(bundle), layer(queries).numpy()) < 1e-4 and not bundle.manifest.spatial


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_exports_with_an_encoder_and_alone_at_every_precision(kind, folders, calibration, tmp_path):
    (folder, vision, _), projector, precisions = folders, SMALL[kind]().eval(), "fp16,bf16,int8,fp8"
    save_projector(projector, tmp_path / "p")
    joined = export_parts(
        folder / "siglip", tmp_path / "p", folder / "llm", tmp_path / "joined", precisions, calibration
    )
    features = vision(
        pixels_of(folder / "siglip", IMAGES + pictures(*[(50, 50)] * 20)), output_hidden_states=True
    ).hidden_states[-2]
    assert relative_error(rows_of(joined), projector(features[:2]).numpy()) < 1e-4
    verify(joined.folder, IMAGES, "cpu", "fp32", answers=True, max_new_tokens=16).check()

    np.save(tmp_path / "features.npy", features[2:].numpy())
    if kind in ("linear", "mlp"):  # with no residual stream, any one layer in FP8 moves the result too far
        with pytest.raises(GateError, match=r"No layer.*Use int8"):
            export_projector(projector, tmp_path / "alone", precision="fp8", calibration=tmp_path / "features.npy")
        precisions = precisions.removesuffix(",fp8")
    alone = export_projector(projector, tmp_path / "alone", precision=precisions, calibration=tmp_path / "features.npy")
    assert [len(bundle.manifest.engines) for bundle in (joined, alone)] == [4, precisions.count(",") + 1]
    for precision in "fp32", "int8":
        rows = Encoder.load(alone.folder, "cpu", precision).project(features[:2, :13].numpy())
        assert compare_embeddings([(rows, projector(features[:2, :13]).numpy())], precision).failures == ()


@pytest.fixture(scope="module")
def full_width(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wide")
    sizes = {"hidden_size": 768, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 12}
    vision = save_encoder(folder / "e", "siglip", image_size=224, patch_size=16, **sizes)
    return folder, vision, save_llm(folder / "llm", 4096, head_dim=16, num_attention_heads=2, num_key_value_heads=2)


@pytest.mark.parametrize(("kind", "length"), [("linear", 206), ("mlp", 206), ("qformer", 42)])
def test_768_to_4096_with_rows_before_the_text(full_width, kind, length, tmp_path):
    (folder, vision, llm), projector = full_width, KINDS[kind](768, 4096).eval()
    save_projector(projector, tmp_path / "p")
    bundle = export_parts(folder / "e", tmp_path / "p", folder / "llm", tmp_path / "b")
    encoder, ids = Encoder.load(bundle.folder, "cpu"), torch.randint(3, 200, (2, 10))
    stitched = encoder.stitch(ids, encoder.encode(IMAGES), llm.get_input_embeddings())
    rows = projector(vision(pixels_of(folder / "e"), output_hidden_states=True).hidden_states[-2])
    assert stitched.shape == (2, length, 4096) and [engine.precision for engine in bundle.manifest.engines] == ["fp16"]
    assert compare_embeddings(
        [(stitched.numpy(), torch.cat([rows, llm.get_input_embeddings()(ids)], 1).numpy())], "fp32"
    ).passed


@pytest.mark.parametrize("placeholder", [False, True])
def test_the_commands_from_parts_to_an_answer(run, folders, placeholder, tmp_path):
    (folder, vision, _), llm, projector = folders, save_llm(tmp_path / "llm", placeholder=placeholder), SMALL["mlp"]()
    save_projector(projector, "p.safetensors")
    parts = "--encoder", folder / "siglip", "--projector", "p.safetensors", "--llm", "llm"
    assert run("export", *parts, "--out", "b", "--no-engine").code == 0
    rows = projector(
        vision(pixels_of(folder / "siglip", pictures((120, 90))), output_hidden_states=True).hidden_states[-2]
    )
    words = load_tokenizer(Encoder.load("b", "cpu"))
    before, after = ("<s>Q: ", "\nWhy? A:") if placeholder else ("", "<s>Q: Why? A:")
    before, after = (
        llm.get_input_embeddings()(torch.tensor([words.encode(t, add_special_tokens=False)], dtype=int))
        for t in (before, after)
    )
    ids = llm.generate(inputs_embeds=torch.cat([before, rows, after], 1), max_new_tokens=6)[0]
    answer = run("chat", "b", "photo.png", "--prompt", "Why?", "--max-new-tokens", 6).out
    assert answer == words.decode(ids).removesuffix("</s>") + "\n"
    (tmp_path / "p.safetensors").rename("moved")
    assert "--projector" in run("verify", "b", "--images", "photo.png").err
    assert run("verify", "b", "--images", "photo.png", "--projector", "moved").code == 0


def test_a_projector_alone_stitches_its_array(tmp_path):
    encoder = Encoder.load(export_projector(SMALL["linear"](), tmp_path / "b", engine=False).folder, "cpu")
    rows, table = encoder.project(np.ones((2, 4, 32), np.float32)), np.eye(HIDDEN, dtype=np.float32)
    np.testing.assert_array_equal(
        encoder.stitch([[1, 2], [3, 4]], rows, table), np.hstack([rows, table[[[1, 2], [3, 4]]]])
    )


@pytest.mark.parametrize(
    ("widths", "options", "message"),
    [
        ((40, 56), {}, "the encoder gives 32, the projector takes 40 and gives 56, the LLM takes 48"),
        ((32, 56), {}, "gives 32.*takes 32 and gives 56.*takes 48"),
        ((32, 48), {"class_token": True}, "no class token"),
        ((32, 48), {"feature_layer": -9}, "the tower has 3 layers"),
        ((32, 48), {"activation": "relu"}, "only for an MLP"),
    ],
)
def test_parts_that_do_not_fit_are_refused(folders, widths, options, message, tmp_path):
    save_projector(Linear(*widths), tmp_path / "p")
    with pytest.raises(VisionBridgeError, match=message):
        export_parts(folders[0] / "siglip", tmp_path / "p", folders[0] / "llm", tmp_path / "b", **options)
