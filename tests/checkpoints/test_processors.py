"""Processors as earlier releases and trainers saved them, and folders that have none."""

import json

import published
import pytest
import transformers as hf
from own import own_inputs, reference_rows
from published import edit_json
from support import pictures, relative_error
from tiny import MODELS, SQUARE

from visionbridge import Encoder, VisionBridgeError
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.export import export_model
from visionbridge.export.sources.models import load_model_source
from visionbridge.integrations import transformers as integration

(IMAGE,) = pictures((70, 50))


def saved(name, folder):
    model, processor = MODELS[name]()
    published.save(name, model, processor, folder)
    return model, processor


def export(folder, **options):
    return Encoder.load(export_model(folder, folder / "b", precision=[], engine=False, **options).folder, "cpu")


def in_separate_files(folder, settings=None):
    """As before transformers 5. With no `settings` there is no processor_config.json, as before 4.38."""
    whole = json.loads((folder / "processor_config.json").read_text())
    (folder / "preprocessor_config.json").write_text(json.dumps(whole["image_processor"]))
    (folder / "processor_config.json").unlink()
    if settings is not None:
        (folder / "processor_config.json").write_text(json.dumps(settings))


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, None) for name in ("llava-clip", "llava-next", "llava-onevision", "idefics3", "idefics2")),
        *((name, None) for name in ("blip2-opt", "instructblip", "mistral3", "gemma3")),
        ("llava-clip", {"patch_size": 8, "vision_feature_select_strategy": "default"}),
        ("llava-clip", {"patch_size": None, "vision_feature_select_strategy": None, "num_additional_image_tokens": 0}),
    ],
)
def test_settings_that_an_old_processor_lacks_come_from_the_models_config(name, settings, tmp_path):
    model, processor = saved(name, tmp_path)
    in_separate_files(tmp_path, settings)
    ours = load_model_source(Checkpoint.find(tmp_path), None, {}).language.processor
    ids = [own_inputs(model, one, "<image>Why?", [IMAGE])["input_ids"].tolist() for one in (ours, processor)]
    assert ids[0] == ids[1]
    assert ours.chat_template == processor.chat_template


@pytest.mark.parametrize("name", ["llava-clip", "llava-siglip"])
def test_llavas_padding_to_a_square(name, tmp_path):
    model, processor = saved(name, tmp_path)
    ours = export(tmp_path, processor_overrides={"do_pad": True}).encode([IMAGE])[0].embeddings
    assert relative_error(ours, reference_rows(model, processor, IMAGE)) > 0.1
    colours = {name: getattr(processor.image_processor, name) for name in ("image_mean", "image_std")}
    processor.image_processor = hf.LlavaImageProcessor(size=SQUARE, crop_size=SQUARE, do_pad=True, **colours)
    assert relative_error(ours, reference_rows(model, processor, IMAGE)) < 1e-4


def test_a_saved_do_pad_that_transformers_does_nothing_with_is_no_padding(tmp_path):
    model, _ = saved("llava-clip", tmp_path)
    edit_json(tmp_path / "processor_config.json", lambda settings: settings["image_processor"].update(do_pad=True))
    expected = reference_rows(model, hf.AutoProcessor.from_pretrained(tmp_path), IMAGE)
    assert relative_error(export(tmp_path).encode([IMAGE])[0].embeddings, expected) < 1e-4


def test_padding_that_would_do_nothing_is_refused(exported, tmp_path):
    with pytest.raises(VisionBridgeError, match="do_pad"):
        export_model(exported("blip2-opt").checkpoint, tmp_path / "b", processor_overrides={"do_pad": True})


def change_images(**settings):
    return lambda folder: edit_json(folder / "processor_config.json", lambda s: s["image_processor"].update(settings))


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (
            change_images(image_processor_type="Qwen2_5_VLImageProcessor"),
            "Change image_processor_type to Qwen2VLImageProcessor",
        ),
        (change_images(image_mean=[0.5, 0.5]), "--processor-from"),
        (lambda folder: (folder / "processor_config.json").unlink(), "has no image processor.*--processor-from"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "has no tokenizer.*--processor-from"),
        (lambda folder: (folder / "tokenizer.json").write_text("{"), "Cannot load the processor"),
        (lambda folder: (folder / "processor_config.json").write_text("{"), r"processor_config\.json"),
    ],
)
def test_a_processor_that_transformers_cannot_use_gets_a_message(damage, message, tmp_path):
    saved("qwen2.5-vl", tmp_path)
    damage(tmp_path)
    with pytest.raises(VisionBridgeError, match=message):
        export(tmp_path)


def test_a_chat_template_that_fails_gets_a_message(tmp_path):
    saved("llava-clip", tmp_path)
    (tmp_path / "chat_template.jinja").write_text("{{ 'User: ' + messages[0].content }}")
    encoder = export(tmp_path)
    with pytest.raises(VisionBridgeError, match="chat template fails"):
        integration.chat_prompt(encoder, "Why?", encoder.encode([IMAGE]))


@pytest.mark.parametrize("own_tokenizer", [False, True])
def test_a_folder_with_no_processor_borrows_one(own_tokenizer, run, exported, tmp_path):
    source = exported("llava-clip")
    source.model.save_pretrained("tuned")
    words = MODELS["llava-clip"]()[1].tokenizer
    if own_tokenizer:  # as a trainer leaves it
        words.add_tokens(["<box>"])
        words.save_pretrained("tuned")
    options = "--out", "b", "--no-engine", "--precision", "fp32"
    refused = run("export", "tuned", *options)
    assert (refused.code, "--processor-from" in refused.err) == (2, True)
    assert run("export", "tuned", *options, "--processor-from", source.checkpoint).code == 0
    assert Encoder.load("b", "cpu").prompt("<box>").input_ids[0].tolist() == words("<box>").input_ids
    report = json.loads(run("verify", "b", "--json").out)
    assert report["passed"] and report["parts"]["processor"]["name"] == "checkpoint"


def test_another_models_processor_is_not_borrowed(exported, tmp_path):
    _, processor = saved("llava-clip", tmp_path)
    edit_json(tmp_path / "config.json", lambda config: config.update(image_token_index=7))
    with pytest.raises(VisionBridgeError, match=f"another model's.*{processor.image_token_id}.* 7"):
        export(tmp_path, processor=exported("llava-clip").checkpoint)
