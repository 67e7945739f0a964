"""What only some families need, and faults that other tools have had with them."""

import shutil
import subprocess
import sys
import textwrap
from dataclasses import replace

import msgspec
import numpy as np
import pytest
import torch
import transformers
from own import QUESTION, own_inputs, reference_rows
from PIL import Image
from support import pictures, relative_error
from tiny import CELLS, ENCODER, HIDDEN, MODELS, QWEN3

from visionbridge import Encoder, GateError, VisionBridgeError
from visionbridge.bench import random_models
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.gates import compare_embeddings
from visionbridge.engines.profiles import find_profile, make_profiles
from visionbridge.export import export_model, families
from visionbridge.export.checks.items import our_items
from visionbridge.export.graphs.files import simulated_backend
from visionbridge.geometry import plan_image
from visionbridge.integrations import transformers as integration
from visionbridge.runtime import build_engine

IMAGES = pictures((90, 60), (40, 100), (70, 70))


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def logits(family, encoder, prompt, features):
    return family.model(**integration.model_inputs(family.model, encoder, prompt, features)).logits


def test_dropping_deepstack_rows_or_flattening_positions_changes_the_logits(exported):
    family = exported("qwen3-vl")
    encoder = Encoder.load(family.bundle, "cpu")
    (image,) = encoder.encode(IMAGES[:1])
    prompt = integration.chat_prompt(encoder, QUESTION, [image])
    right = logits(family, encoder, prompt, [image])
    flat = replace(prompt, position_ids=np.broadcast_to(prompt.attention_mask.cumsum(1) - 1, prompt.position_ids.shape))
    for wrong in (
        logits(family, encoder, prompt, [replace(image, deepstack=image.deepstack * 0)]),
        logits(family, encoder, flat, [image]),
    ):
        assert (wrong - right).abs().max() > 0.1
    with pytest.raises(VisionBridgeError, match="DeepStack"):
        logits(family, encoder, prompt, [replace(image, deepstack=None)])
    # The hook that gave it those rows leaves the model's own calls alone.
    inputs = family.processor(
        text=["User:<|vision_start|><|image_pad|><|vision_end|>What is it? Assistant:"],
        images=IMAGES[:1],
        return_tensors="pt",
    )
    torch.testing.assert_close(family.model(**inputs).logits, right, atol=1e-3, rtol=0)


@pytest.mark.parametrize(
    ("name", "vision", "text"),
    [
        ("Qwen3VLMoe", {"deepstack_visual_indexes": [0]}, {}),
        ("Qwen3_5Moe", {}, {"layer_types": ["full_attention"], "shared_expert_intermediate_size": 16}),
    ],
)
def test_qwens_with_experts(name, vision, text, tmp_path):
    experts = {"num_experts": 2, "num_experts_per_tok": 1, "moe_intermediate_size": 16, "head_dim": 16}
    model, processor = random_models.qwen(name, QWEN3 | vision, HIDDEN, CELLS, **experts, **text)
    model.save_pretrained(tmp_path / "model")
    encoder = Encoder.load(export_model(tmp_path / "model", tmp_path / "b", processor, []).folder, "cpu")
    llm, features = integration.load_llm(encoder), encoder.encode(IMAGES[:1])
    ours = llm(**integration.model_inputs(llm, encoder, encoder.prompt("<|image_pad|>Why?", features), features))
    expected = model(**own_inputs(model, processor, "<image>Why?", IMAGES[:1]))
    torch.testing.assert_close(ours.logits, expected.logits, atol=1e-3, rtol=0)


def test_in_gemma_an_image_sees_all_of_itself_and_nothing_of_the_next(exported):
    family = exported("gemma3")
    encoder = Encoder.load(family.bundle, "cpu")
    first, second, other = encoder.encode(IMAGES)
    prompt = encoder.prompt("<boi><boi>?", [first, second])
    start = prompt.token_type_ids[0].argmax()
    changed_end = replace(first, embeddings=np.vstack([first.embeddings[:-1], other.embeddings[-1:]]))
    right, later, own = (
        logits(family, encoder, prompt, f)[0, start : start + 4]
        for f in ([first, second], [first, other], [changed_end, second])
    )
    assert torch.equal(right, later) and (right[0] - own[0]).abs().max() > 1e-3


@pytest.mark.parametrize("name", ["gemma3", "gemma4", "paligemma"])
def test_gemmas_embedding_scale_is_applied_once_to_a_table_or_a_layer(exported, name):
    family = exported(name)
    encoder, layer = Encoder.load(family.bundle, "cpu"), family.model.get_input_embeddings()
    features = encoder.encode(IMAGES[:1])
    prompt = integration.chat_prompt(encoder, QUESTION, features)
    expected = layer(torch.from_numpy(prompt.input_ids))
    expected[prompt.input_ids == encoder.text.placeholder_id] = torch.from_numpy(features[0].embeddings)
    assert encoder.text.embedding_scale == pytest.approx(HIDDEN**0.5)
    for embed in layer, layer.weight, layer.weight.numpy(), layer.weight * HIDDEN**0.5:
        np.testing.assert_allclose(encoder.stitch(prompt, features, embed), expected, rtol=1e-6)


@pytest.mark.parametrize(("name", "need"), [("qwen2-vl", "two dimensions"), ("gemma3", "both directions")])
def test_a_plain_llm_is_refused_where_it_would_be_wrong(exported, name, need):
    family = exported(name)
    encoder, table = Encoder.load(family.bundle, "cpu"), family.model.get_input_embeddings().weight
    plain = transformers.LlamaForCausalLM(transformers.LlamaConfig(**random_models.text_config(table, HIDDEN)))
    plain.get_input_embeddings().weight.copy_(table)
    with pytest.raises(VisionBridgeError, match=need):
        integration.chat(plain, encoder, QUESTION, encoder.encode(IMAGES[:1]))


def test_instructblips_rows_and_cache_follow_the_prompt(exported):
    encoder = Encoder.load(exported("instructblip").bundle, "cpu")
    first, second, again = (encoder.encode(IMAGES[:1], prompt=text)[0] for text in ("Why?", "Where?", "Why?"))
    assert relative_error(first.embeddings, second.embeddings) > 1e-3
    np.testing.assert_array_equal(first.embeddings, again.embeddings)
    for work, message in [
        (lambda: encoder.encode(IMAGES[:1]), "depend on the question"),
        (lambda: encoder.encode(IMAGES[:1], prompt="?" * 200), "201 tokens, and the tower reads up to 96"),
        (lambda: encoder.encode(IMAGES, prompt=["a", "b"]), "2 prompts for 3 images"),
        (lambda: encoder.prompt("Where?", [first]), "encoded for the prompt 'Why\\?'"),
    ]:
        with pytest.raises(VisionBridgeError, match=message):
            work()


def test_idefics_sees_no_image_after_the_end_of_a_document(exported):
    family, text = exported("idefics"), "a<image>b</s>c<image>d"
    encoder = Encoder.load(family.bundle, "cpu")
    expected = own_inputs(family.model, family.processor, text, IMAGES[:2])["image_attention_mask"]
    np.testing.assert_array_equal(encoder.prompt(text, encoder.encode(IMAGES[:2])).image_attention_mask, expected)


def test_onevision_resamples_a_large_grid_and_tiles_only_an_image_that_is_alone(exported):
    family, (large,) = exported("llava-onevision"), pictures((400, 390))
    encoder = Encoder.load(family.bundle, "cpu")
    (alone,), (shared, _) = encoder.encode([[large], [large, IMAGES[0]]])
    assert (alone.grid, len(alone.embeddings), len(shared.embeddings)) == ((3, 3), 16 + 8 * 9, 17)
    assert relative_error(alone.embeddings, reference_rows(family.model, family.processor, large)) < 1e-4


@pytest.mark.parametrize(
    ("name", "override", "message"),
    [
        (
            "gemma3",
            {
                "do_pan_and_scan": True,
                "pan_and_scan_min_crop_size": 8,
                "pan_and_scan_max_num_crops": 2,
                "pan_and_scan_min_ratio_to_activate": 1.2,
            },
            "do_pan_and_scan",
        ),
        ("qwen2-vl", {"do_resize": False}, "do_resize"),
        ("qwen2-vl", {"merge_size": 1}, "merge_size=1"),
        ("llava-next", {"image_grid_pinpoints": [[32, 64]]}, "image_grid_pinpoints"),
        ("internvl", {"crop_to_patches": False}, "sets crop_to_patches itself"),
        ("mistral3", {"resample": 0}, "resample"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(exported, tmp_path, name, override, message):
    with pytest.raises(VisionBridgeError, match=message):
        export_model(exported(name).checkpoint, tmp_path / "b", processor_overrides=override)


@pytest.mark.parametrize(("layer", "strategy", "kind"), [(-1, "full", "clip"), ([-2, 0], "default", "siglip")])
def test_llavas_feature_layers_and_class_token(layer, strategy, kind, tmp_path):
    model, processor = random_models.llava(ENCODER, HIDDEN, kind, layer, strategy)
    encoder = Encoder.load(export_model(model, tmp_path / "b", processor, [], engine=False).folder, "cpu")
    assert encoder.count_tokens(9, 9) == (17 if kind == "clip" else 15)
    assert relative_error(encoder.encode(IMAGES[:1])[0].embeddings, reference_rows(model, processor, IMAGES[0])) < 1e-4


def test_a_large_checkerboard_and_a_bias_of_5e4_give_finite_fp16_rows(tmp_path):
    model, processor = MODELS["gemma4"]()
    model.model.vision_tower.std_bias[3] = 5e4
    model.model.vision_tower.std_scale[3] = 1e-4
    bundle = export_model(model, tmp_path / "b", processor, engine=False)
    board = Image.fromarray((np.indices((1800, 1350)) // 56).sum(0).astype(np.uint8) % 2 * 255).convert("RGB")
    (rows,) = simulated_backend(bundle.folder, bundle.variant("fp16"), "fp16").run(
        *our_items(bundle.manifest.geometry, board)
    )
    assert compare_embeddings([(rows, reference_rows(model, processor, board))], "fp16").failures == ()


def test_images_of_one_grid_share_a_pass_and_none_is_padded(exported):
    encoder, shapes = Encoder.load(exported("qwen2.5-vl").bundle, "cpu"), []
    run = encoder.tower.run_batch
    encoder.tower.run_batch = lambda batch: shapes.append(batch.items.shape[:2]) or run(batch)
    encoder.encode(pictures((48, 32), (96, 96), (48, 32), (16, 16)))
    assert shapes == [(2, 24), (1, 144), (1, 4)]


def test_profiles_bound_batch_times_tokens_and_take_every_image(exported):
    manifest = Bundle.open(exported("qwen2.5-vl").bundle).manifest
    rule = msgspec.structs.replace(manifest.geometry, tile=(28, 28), least=3136, most=12845056)
    profiles = make_profiles(msgspec.structs.replace(manifest, geometry=rule), None, None)
    assert [profile.largest[:2] for profile in profiles] == [(32, 256), (16, 1024), (4, 4096), (1, 16384)]
    for width, height in [
        (41, 8200),
        (1, 200),
        (16320, 12240),
        *np.random.default_rng(0).integers(30, 6000, (300, 2)).tolist(),
    ]:
        grid = plan_image(rule, width, height).grid
        profile = profiles[find_profile(dict(enumerate(profiles)), (grid[0] * grid[1], 8, 8, 3))]
        assert len(rule.tables(*grid)["members"]) <= profile.tables["members"].largest[0]


def test_build_reports_and_bounds_memory(exported, run):
    folder = shutil.copytree(exported("qwen2.5-vl").bundle, "b")
    printed = run("build", folder, "--precision", "fp16", "--max-batch", 8).out
    assert "8 x 346 tokens (" in printed  # a pair of the largest frames, of 173 tokens each
    with pytest.raises(VisionBridgeError, match=r"would need 0\.0\d+ GiB.*--max-tokens"):
        build_engine(folder, max_memory=0.001)
    assert len(Bundle.open(folder).manifest.engines) == 1


def test_a_family_that_is_wrong_fails_its_gate(exported, tmp_path, monkeypatch):
    monkeypatch.setattr(families, "_registered", [])
    sound = families.find_family("qwen2_vl")
    families.register_family(
        replace(
            sound,
            layout=lambda processor, config: msgspec.structs.replace(sound.layout(processor, config), positions="flat"),
        )
    )
    with pytest.raises(GateError, match="prompt"):
        export_model(exported("qwen2-vl").checkpoint, tmp_path / "b")


def test_another_package_adds_a_family_by_an_entry_point(tmp_path):
    (tmp_path / "mine-1.dist-info").mkdir()
    (tmp_path / "mine-1.dist-info/METADATA").write_text("Name: mine\nVersion: 1")
    (tmp_path / "mine-1.dist-info/entry_points.txt").write_text("[visionbridge.families]\nmine = mine:FAMILY")
    source = """
        from dataclasses import replace
        from visionbridge.export.families import llava
        FAMILY = replace(llava.FAMILY, model_types=("mine",))
    """
    (tmp_path / "mine.py").write_text(textwrap.dedent(source))
    program = "from visionbridge.export.families import find_family; print(find_family('mine').tower_modules[0])"
    assert subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True) == "vision_tower\n"
