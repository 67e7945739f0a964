"""Adapters that PEFT wrote, against the `PeftModel` that was trained."""

import json

import peft
import published
import pytest
import torch
from own import logit_error, reference_rows
from parts import save_encoder, save_llm
from published import edit_json, renamed
from safetensors.torch import load_file, save_file
from support import pictures, relative_error
from tiny import HIDDEN, MODELS
from tiny.recipe import CLIP_NAMES, QWEN_NAMES
from torch import nn
from transformers import AutoImageProcessor

from visionbridge import Encoder, VisionBridgeError
from visionbridge.export import export_model, export_parts
from visionbridge.export.projectors import Linear, save_projector
from visionbridge.integrations import transformers as integration
from visionbridge.parity import verify

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
IMAGES = pictures((90, 60))
PREFIX, WEIGHTS = "base_model.model.", "adapter_model.safetensors"
BOTH = ["q_proj", "qkv"]
ENDS = ["embed_tokens", "lm_head"]
WORDS = list(range(3, 200))


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def lora(**settings):
    return peft.LoraConfig(r=4, lora_alpha=6, **settings)


def trained(model, folder, config, save_tables=False):
    adapted = peft.get_peft_model(model, config).eval()
    for parameter in adapted.parameters():
        if parameter.requires_grad:
            parameter.add_(torch.randn(parameter.shape) / 10)
    adapted.save_pretrained(folder, save_embedding_layers=save_tables)
    return adapted


def tuned(model, folder, **settings):
    return trained(model, folder, lora(**settings)).merge_and_unload()


def assert_same_logits(source, adapter, adapted, processor, tmp_path, text="<image>Why?"):
    bundle = export_model(source, tmp_path / "b", precision=[], adapter=adapter, engine=False)
    encoder = Encoder.load(bundle.folder, "cpu")
    llm = integration.load_llm(encoder)
    assert logit_error(encoder, llm, adapted, processor, IMAGES[0], text) < 1e-4
    with adapted.disable_adapter():
        assert logit_error(encoder, llm, adapted, processor, IMAGES[0], text) > 0.005
    return encoder


KINDS = {
    "projector": (
        "llava-clip",
        lora(target_modules=["q_proj", "fc1"], modules_to_save=["multi_modal_projector"], bias="lora_only"),
    ),
    "rslora": ("llava-clip", lora(target_modules=["v_proj", "patch_embedding", "embed_tokens"], use_rslora=True)),
    "dora": (
        "qwen2.5-vl",
        lora(target_modules="all-linear", use_dora=True, alpha_pattern={"qkv": 12}, rank_pattern={"proj": 2}),
    ),
    "pissa": ("qwen2-vl", lora(target_modules=BOTH, init_lora_weights="pissa")),
    "some layers": ("llava-clip", lora(target_modules=["q_proj"], layers_to_transform=[0], task_type="CAUSAL_LM")),
    "tied, trained apart": ("qwen2-vl", lora(target_modules=BOTH, modules_to_save=ENDS)),
    "tied, only the head trained": ("qwen2-vl", lora(target_modules=BOTH, modules_to_save=["lm_head"])),
    "tied, trained together": (
        "qwen2-vl",
        lora(target_modules=BOTH, modules_to_save=ENDS[:1], ensure_weight_tying=True),
    ),
    "tied, lora on both": ("gemma3", lora(target_modules=ENDS)),
    "tied, lora on the head": ("qwen2-vl", lora(target_modules=["lm_head"])),
    "tied, one lora": ("qwen2-vl", lora(target_modules=["embed_tokens"], ensure_weight_tying=True)),
    "tied, some tokens": ("gemma3", lora(target_modules=BOTH, trainable_token_indices=WORDS)),
    "some tokens": (
        "llava-clip",
        lora(target_modules=BOTH, trainable_token_indices={"embed_tokens": WORDS, "lm_head": [5]}),
    ),
    "only tokens": ("qwen2-vl", peft.TrainableTokensConfig(token_indices=WORDS)),
    "audio tower": ("gemma4", lora(target_modules=r".*(language_model.*q_proj|_tower.*q_proj\.linear)")),
    "ia3": ("llava-clip", peft.IA3Config(target_modules=["v_proj", "fc2"], feedforward_modules=["fc2"])),
    "loha": ("qwen2-vl", peft.LoHaConfig(r=4, alpha=40, target_modules=BOTH)),
}


@pytest.mark.parametrize("kind", KINDS)
def test_the_logits_are_the_peft_models(exported, kind, tmp_path):
    (name, config), folder = KINDS[kind], tmp_path / "adapter"
    model, processor = MODELS[name]()
    adapted = trained(model, folder, config, save_tables="lora on" in kind)
    encoder = assert_same_logits(exported(name).checkpoint, folder, adapted, processor, tmp_path)
    if kind in ("projector", "dora"):
        report = verify(encoder.bundle.folder, IMAGES, "cpu")
        assert report.passed and report.to_dict()["parts"]["adapter"]["name"] == "adapter"


@pytest.mark.parametrize(
    ("name", "settings", "save_tables"),
    [
        ("llava-clip", {"target_modules": BOTH, "modules_to_save": ENDS}, False),
        ("llava-clip", {"target_modules": BOTH + ENDS}, True),
        ("qwen2-vl", {"target_modules": BOTH}, True),
        (
            "gemma4",
            {"target_modules": r".*language_model.*q_proj", "modules_to_save": [*ENDS, "embed_tokens_per_layer"]},
            False,
        ),
        ("qwen2-vl", {"target_modules": BOTH, "trainable_token_indices": [264, 265]}, False),
        ("qwen2-vl", {"target_modules": BOTH, "trainable_token_indices": [264]}, True),
    ],
)
def test_an_adapter_that_adds_tokens(exported, name, settings, save_tables, tmp_path):
    (model, processor), folder = MODELS[name](), tmp_path / "adapter"
    processor.tokenizer.add_tokens(["<box>", "</box>"], special_tokens=True)
    padding = 8 if save_tables else None
    model.resize_token_embeddings(len(processor.tokenizer), padding, mean_resizing=False)
    adapted = trained(model, folder, lora(**settings), save_tables)
    processor.tokenizer.save_pretrained(folder)
    encoder = export_model(exported(name).checkpoint, tmp_path / "b", precision=[], adapter=folder, engine=False)
    encoder = Encoder.load(encoder.folder, "cpu")
    assert (
        logit_error(encoder, integration.load_llm(encoder), adapted, processor, IMAGES[0], "<image><box></box>") < 1e-4
    )


@pytest.mark.parametrize("kind", ["Idefics3ImageProcessor", "SinceRemovedImageProcessor"])
def test_the_processor_that_an_adapter_was_trained_with_is_used(exported, kind, tmp_path):
    (model, processor), folder = MODELS["idefics3"](), tmp_path / "adapter"
    processor.image_processor.do_image_splitting, processor.chat_template = False, "{{ 'tuned' }}"
    adapted = trained(model, folder, lora(target_modules=BOTH))
    processor.save_pretrained(folder)
    edit_json(
        folder / "processor_config.json", lambda saved: saved["image_processor"].update(image_processor_type=kind)
    )
    encoder = assert_same_logits(exported("idefics3").checkpoint, folder, adapted, processor, tmp_path)
    assert integration.load_tokenizer(encoder).chat_template == "{{ 'tuned' }}"


@pytest.mark.parametrize(
    ("name", "names", "now", "then"),
    [
        (
            "qwen2.5-vl",
            QWEN_NAMES,
            {"modules_to_save": ["merger", "embed_tokens"], "alpha_pattern": {"layers.0.self_attn.q_proj": 20}},
            {"modules_to_save": ["visual.merger", "model.embed_tokens"], "alpha_pattern": {"^model.layers.0.*": 20}},
        ),
        ("llava-clip", CLIP_NAMES, {"modules_to_save": ["multi_modal_projector", "lm_head"], "use_dora": True}, {}),
    ],
)
def test_an_adapter_from_before_transformers_renamed_its_modules(exported, name, names, now, then, tmp_path):
    (model, processor), folder = MODELS[name](), tmp_path / "adapter"
    adapted = trained(model, folder, lora(target_modules=BOTH, **now))
    old = {PREFIX + renamed(key.removeprefix(PREFIX), names): x for key, x in load_file(folder / WEIGHTS).items()}
    targets = sorted({key.removeprefix(PREFIX).partition(".lora_")[0] for key in old if ".lora_" in key})
    for key in [key for key in old if key.endswith(("lm_head.weight", "embed_tokens.weight"))]:
        old[key.replace(".weight", ".original_module.weight")] = old[key] * 0
        old[key.replace(".weight", ".modules_to_save.default.weight")] = old.pop(key)
    torch.save(old, folder / "adapter_model.bin")
    (folder / WEIGHTS).unlink()
    edit_json(folder / "adapter_config.json", lambda config: config.update(then, target_modules=targets))
    assert_same_logits(exported(name).checkpoint, folder, adapted, processor, tmp_path)


@pytest.mark.parametrize("inside", [False, True])
def test_an_adapters_folder_is_a_model(exported, inside, tmp_path):
    """transformers takes the base from the same folder if it is there, and else from the adapter's config."""
    (model, processor), folder = MODELS["llava-clip"](), tmp_path / "adapter"
    if inside:
        published.save("llava-clip", model, processor, folder)
    adapted = trained(model, folder, lora(target_modules=BOTH))
    base = "gone" if inside else str(exported("llava-clip").checkpoint)
    edit_json(folder / "adapter_config.json", lambda config: config.update(base_model_name_or_path=base))
    encoder = assert_same_logits(folder, None, adapted, processor, tmp_path)
    verify(encoder.bundle.folder, IMAGES, "cpu").check()


def test_an_adapter_on_a_loaded_model_leaves_it_as_it_was(tmp_path):
    (model, processor), (base, _) = MODELS["qwen2-vl"](), MODELS["qwen2-vl"]()
    before = {name: x.clone() for name, x in base.state_dict().items()}
    merged = tuned(model, tmp_path / "lora", target_modules=BOTH, modules_to_save=ENDS)
    export_model(base, tmp_path / "b", processor, [], adapter=tmp_path / "lora", engine=False)
    encoder = Encoder.load(tmp_path / "b", "cpu")
    assert logit_error(encoder, merged, merged, processor, IMAGES[0]) < 1e-4
    torch.testing.assert_close(dict(base.state_dict()), before, rtol=0, atol=0)


def test_an_adapter_from_llavas_own_code_over_separate_parts(tmp_path):
    vision, llm, projector = save_encoder(tmp_path / "e", "siglip"), save_llm(tmp_path / "llm"), nn.Linear(32, HIDDEN)
    save_projector(projector, tmp_path / "p")
    llm.model.mm_projector, llm.model.vision_tower = projector, nn.ModuleDict({"vision_tower": vision})
    merged = tuned(llm, tmp_path / "lora", target_modules=["v_proj", "mm_projector"], modules_to_save=["embed_tokens"])
    export_parts(*(tmp_path / name for name in ("e", "p", "llm", "b")), [], adapter=tmp_path / "lora", engine=False)
    encoder = Encoder.load(tmp_path / "b", "cpu")
    pixels = AutoImageProcessor.from_pretrained(tmp_path / "e")(images=IMAGES, return_tensors="pt")
    rows = merged.model.mm_projector(vision(**pixels, output_hidden_states=True).hidden_states[-2])
    features, ours = encoder.encode(IMAGES), integration.load_llm(encoder)
    inputs = integration.model_inputs(ours, encoder, encoder.prompt("Why?", features), features)
    assert relative_error(features[0].embeddings, rows[0].numpy()) < 1e-4
    assert relative_error(ours(**inputs).logits.numpy(), merged(**inputs).logits.numpy()) < 1e-4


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
        ({key: x for key, x in weights.items() if "lora_A" in key}, {}, "lacks 3 weights.*lora_B"),
        (weights, {"r": 2}, "size mismatch"),
        (weights, {"peft_type": "UNKNOWN"}, r"adapter_config\.json"),
        (weights, {"peft_type": "PROMPT_TUNING"}, "cannot be merged"),
        (weights, {"init_lora_weights": "pissa_niter_4"}, "init_lora_weights"),
    ]:
        save_file({key: x.clone() for key, x in changed.items()}, tmp_path / "new")
        (tmp_path / "new").replace(folder / "adapter_model.safetensors")
        (folder / "adapter_config.json").write_text(json.dumps(config | settings))
        with pytest.raises(VisionBridgeError, match=message):
            export_model(base, tmp_path / "b", adapter=folder)
    with pytest.raises(VisionBridgeError, match="--adapter"):
        export_model(folder, tmp_path / "b")
