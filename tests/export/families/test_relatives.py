"""Models whose towers are those of other families, and the ways in which they differ from those."""

import shutil

import clips
import numpy as np
import published
import pytest
import torch
import transformers
from own import logit_error
from support import pictures
from tiny import MODELS, RECIPES, qwen4, relatives
from tiny.recipe import CLIP_NAMES, Recipe, Storage
from transformers.video_utils import VideoMetadata
from videos import own_inputs

from visionbridge import Encoder, Video, VisionBridgeError
from visionbridge.export import export_model
from visionbridge.integrations import transformers as integration

(IMAGE,) = pictures((90, 60))
CONVERTED = Storage(torch.float32, 2, converted=True)
OTHERS = {
    "qwen4": Recipe(lambda: qwen4.qwen4("Qwen4"), CONVERTED, video=True),
    "qwen4_moe": Recipe(lambda: qwen4.qwen4("Qwen4Moe"), CONVERTED, video=True),
    "cosmos3_omni": Recipe(qwen4.cosmos3, CONVERTED, video=True),
    "mistral_large4": Recipe(relatives.mistral_large4, CONVERTED),
    "vipllava": Recipe(relatives.vipllava, Storage(torch.float32, 3, CLIP_NAMES)),
}
"""They run the same code as a family that takes all the tests. Their tensors have their real checkpoints' names."""


@pytest.mark.parametrize("model_type", OTHERS)
def test_another_name_for_a_tower_gives_the_models_logits(model_type, tmp_path, monkeypatch):
    monkeypatch.setitem(RECIPES, model_type, recipe := OTHERS[model_type])
    model, processor = recipe.build()
    checkpoint = published.save(model_type, model, processor, tmp_path / "model")
    encoder = Encoder.load(export_model(checkpoint, tmp_path / "b", None, [], engine=False).folder, "cpu")
    assert (encoder.manifest.source.family, encoder.manifest.video is not None) == (model_type, recipe.video)
    assert logit_error(encoder, integration.load_llm(encoder), model, processor, IMAGE) < 1e-4


def test_lighton_ocr_is_loaded_as_itself_whatever_its_files_name(exported, tmp_path):
    family = exported("lighton-ocr")
    checkpoint = shutil.copytree(family.checkpoint, tmp_path / "model")
    for file in "processor_config.json", "tokenizer_config.json":
        published.edit_json(checkpoint / file, lambda settings: settings.update(processor_class="LightOnOCRProcessor"))
    options = {"processor_overrides": {"patch_size": 8}, "engine": False}  # which rounds as vLLM does
    encoder = Encoder.load(export_model(checkpoint, tmp_path / "b", None, [], **options).folder, "cpu")
    assert encoder.manifest.source.family == "lighton_ocr"
    assert (encoder.count_tokens(90, 60), Encoder.load(family.bundle, "cpu").count_tokens(90, 60)) == (12 * 8, 11 * 7)
    model, processor = MODELS["lighton-ocr"]()
    processor.image_processor.patch_size = 8
    assert logit_error(encoder, integration.load_llm(encoder), model, processor, IMAGE) < 1e-4


def test_lighton_ocr_refuses_other_patches_and_mistrals_processor(exported, tmp_path):
    family = exported("lighton-ocr")
    with pytest.raises(VisionBridgeError, match="patch_size=12"):
        export_model(family.checkpoint, tmp_path / "b", processor_overrides={"patch_size": 12})
    with pytest.raises(VisionBridgeError, match="needs a LightOnOcrProcessor"):
        export_model(family.checkpoint, tmp_path / "b", MODELS["mistral3"]()[1])


@pytest.mark.parametrize("name", ["qwen2.5-omni", "qwen3-omni"])
def test_an_omni_model_refuses_audio_and_an_image_outside_its_tokens(exported, name):
    encoder = Encoder.load(exported(name).bundle, "cpu")
    for part in {"type": "audio", "audio": "talk.wav"}, {"type": "input_audio", "input_audio": {"data": ""}}:
        with pytest.raises(VisionBridgeError, match="audio"):
            encoder.encode_messages([{"role": "user", "content": [part]}])
    with pytest.raises(VisionBridgeError, match=r"Write <\|vision_bos\|><\|IMAGE\|>"):
        encoder.prompt(encoder.text.image_marker + "<|IMAGE|>", encoder.encode([IMAGE]))


def test_qwen3_omni_refuses_video(exported):
    with pytest.raises(VisionBridgeError, match="fractional positions"):
        Encoder.load(exported("qwen3-omni").bundle, "cpu").encode([Video(clips.moving(2), timestamps=[0, 1])])


def test_a_whole_omni_model_that_is_loaded_or_saved_gives_its_thinkers_tower(exported, tmp_path):
    family = exported("qwen2.5-omni")
    config = transformers.Qwen2_5OmniConfig(thinker_config=family.model.config.to_dict(), enable_audio_output=False)
    whole = transformers.Qwen2_5OmniForConditionalGeneration(config).eval()
    whole.thinker.load_state_dict(family.model.state_dict())
    whole.save_pretrained(tmp_path / "model")
    for source in whole, tmp_path / "model":
        bundle = export_model(source, tmp_path / "b", family.processor, [], video=False, engine=False, force=True)
        encoder = Encoder.load(bundle.folder, "cpu")
        llm = integration.load_llm(encoder, tmp_path / "model")
        assert logit_error(encoder, llm, family.model, family.processor, IMAGE) < 1e-4


def test_qwen25_omni_rounds_a_frames_time_as_its_model_does(exported):
    """At this rate, scaling the step between items first would put some of them one position off."""
    family, frames = exported("qwen2.5-omni"), np.zeros((40, 8, 8, 3), np.uint8)
    metadata = VideoMetadata(40 * 7, 50, frames_indices=list(range(0, 40 * 7, 7)))
    video = Video(frames, timestamps=np.array(metadata.frames_indices) / 50)
    messages, theirs = own_inputs(family.processor, video, frames, metadata)
    prompt, _ = Encoder.load(family.bundle, "cpu").encode_messages(messages)
    seconds = theirs["video_second_per_grid"]
    expected, _ = family.model.get_rope_index(
        theirs["input_ids"], None, theirs["video_grid_thw"], second_per_grids=seconds
    )
    assert prompt.position_ids.tolist() == expected.tolist()
    items = torch.arange(20)
    assert ((items * seconds * 25).long() != (items * (seconds * 25)).long()).any()
