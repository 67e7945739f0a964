"""Adapters that PEFT wrote, against PEFT's own merge."""

import json

import peft
import pytest
import torch
from own import own_inputs, reference_rows
from parts import save_encoder
from safetensors.torch import load_file, save_file
from support import pictures, relative_error
from tiny import HIDDEN, MODELS
from transformers import AutoImageProcessor

from visionbridge import Encoder, VisionBridgeError
from visionbridge.export import export_model, export_parts
from visionbridge.export.projectors import Linear, save_projector
from visionbridge.integrations import transformers as integration
from visionbridge.parity import verify

IMAGES = pictures((90, 60))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def tuned(model, folder, **settings):
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn(parameter.shape) / 10)
    adapted.save_pretrained(folder, save_embedding_layers=False)
    return adapted.merge_and_unload().eval()


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        (
            "llava-clip",
            {"target_modules": ["q_proj", "fc1"], "modules_to_save": ["multi_modal_projector"], "bias": "lora_only"},
        ),
        ("llava-clip", {"target_modules": ["v_proj", "patch_embedding", "embed_tokens"], "use_rslora": True}),
        (
            "qwen2.5-vl",
            {
                "target_modules": "all-linear",
                "use_dora": True,
                "alpha_pattern": {"qkv": 12},
                "rank_pattern": {"proj": 2},
            },
        ),
    ],
)
def test_both_halves_equal_pefts_merge(exported, name, settings, tmp_path):
    model, processor = MODELS[name]()
    untuned, merged = reference_rows(model, processor, IMAGES[0]), tuned(model, tmp_path / "lora", **settings)
    bundle = export_model(
        exported(name).checkpoint, tmp_path / "b", precision=[], adapter=tmp_path / "lora", engine=False
    )
    encoder = Encoder.load(bundle.folder, "cpu")
    features = encoder.encode(IMAGES)
    assert relative_error(features[0].embeddings, reference_rows(merged, processor, IMAGES[0])) < 1e-4
    assert relative_error(features[0].embeddings, untuned) > 0.05
    llm, prompt = integration.load_llm(encoder), encoder.prompt(f"{encoder.text.image_marker}Why?", features)
    expected = merged(**own_inputs(merged, processor, "<image>Why?", IMAGES)).logits
    torch.testing.assert_close(
        llm(**integration.model_inputs(llm, encoder, prompt, features)).logits, expected, atol=1e-3, rtol=0
    )
    verify(bundle.folder, IMAGES, "cpu").check()


def test_an_adapter_of_an_encoder_alone(tmp_path):
    vision, projector = save_encoder(tmp_path / "e", "siglip"), Linear(32, HIDDEN)
    merged = tuned(vision, tmp_path / "lora", target_modules=["k_proj", "fc2"])
    save_projector(projector, tmp_path / "p")
    export_parts(tmp_path / "e", tmp_path / "p", None, tmp_path / "b", [], adapter=tmp_path / "lora", engine=False)
    pixels = AutoImageProcessor.from_pretrained(tmp_path / "e")(images=IMAGES, return_tensors="pt")
    expected = projector(merged(**pixels, output_hidden_states=True).hidden_states[-2])[0].numpy()
    assert relative_error(Encoder.load(tmp_path / "b", "cpu").encode(IMAGES)[0].embeddings, expected) < 1e-4


def test_llavas_fine_tuned_projector_beside_its_adapter_is_loaded(exported, tmp_path):
    model, processor = MODELS["llava-clip"]()
    merged = tuned(model, tmp_path / "lora", target_modules=["gate_proj"])
    weight = merged.model.multi_modal_projector.linear_2.weight.mul_(-2)
    torch.save({"base_model.model.model.mm_projector.2.weight": weight}, tmp_path / "lora/non_lora_trainables.bin")
    export_model(
        exported("llava-clip").checkpoint, tmp_path / "b", precision=[], adapter=tmp_path / "lora", engine=False
    )
    (features,) = Encoder.load(tmp_path / "b", "cpu").encode(IMAGES)
    assert relative_error(features.embeddings, reference_rows(merged, processor, IMAGES[0])) < 1e-4


def test_an_adapter_that_does_not_match_is_refused(exported, tmp_path):
    folder, base = tmp_path / "lora", exported("llava-clip").checkpoint
    tuned(MODELS["llava-clip"]()[0], folder, target_modules=["fc1"])
    weights, config = (
        load_file(folder / "adapter_model.safetensors"),
        json.loads((folder / "adapter_config.json").read_text()),
    )
    for changed, settings, message in [
        ({key.replace("layers.2", "layers.9"): x for key, x in weights.items()}, {}, r"layers\.9.*matches no weight"),
        ({key: x for key, x in weights.items() if "lora_A" in key}, {}, "does not fit"),
        (weights, {"peft_type": "IA3"}, "peft_type='IA3'"),
        (weights, {"init_lora_weights": "pissa"}, "init_lora_weights"),
    ]:
        save_file({key: x.clone() for key, x in changed.items()}, tmp_path / "new")
        (tmp_path / "new").replace(folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config | settings))
        with pytest.raises(VisionBridgeError, match=message):
            export_model(base, tmp_path / "b", adapter=folder)
    with pytest.raises(VisionBridgeError, match="--adapter"):
        export_model(folder, tmp_path / "b")
