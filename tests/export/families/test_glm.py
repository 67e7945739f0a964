"""What the GLM-4V line has beyond the conformance tests: its other model types, and its ways of choosing frames."""

import json
import shutil

import clips
import numpy as np
import pytest
import transformers
from own import logit_error
from support import pictures
from tiny.glm import glm4v as tiny_glm
from transformers.video_utils import VideoMetadata

from visionbridge import Encoder, VisionBridgeError
from visionbridge.bundle.folder import Bundle
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.export import export_model
from visionbridge.export.families import glm4v
from visionbridge.export.sources.models import load_model_source
from visionbridge.integrations import transformers as integration
from visionbridge.parity import verify
from visionbridge.runtime.media.video.sampling import frame_count, frame_indices

EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "first_k_dense_replace": 0}
RANDOM = np.random.default_rng(0)
VIDEOS = [(30, 1), (900, 30), (901, 30), (9000, 30), (9001, 30), (400, 1), (100_000, 25), (700, 0.25)]
VIDEOS += [
    (int(total), rate) for rate in (1, 5, 23.976, 25, 29.97, 60) for total in rate * 2 ** RANDOM.uniform(0.5, 9.5, 25)
]


@pytest.mark.parametrize(
    ("family", "processing", "text"), [("Glm4vMoe", "Glm4v", EXPERTS), ("Glm46V", "Glm46V", {}), ("Glmga", "Glmga", {})]
)
def test_the_other_model_types_give_the_models_logits(family, processing, text, tmp_path):
    model, processor = tiny_glm(family, processing, **text)
    for part in model, processor:
        part.save_pretrained(tmp_path / "model")
    encoder = Encoder.load(export_model(tmp_path / "model", tmp_path / "bundle", None, (), engine=False).folder, "cpu")
    assert encoder.manifest.source.family == model.config.model_type and encoder.manifest.video is not None
    assert logit_error(encoder, integration.load_llm(encoder), model, processor, *pictures((90, 60))) < 1e-4


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *[(name, {}) for name in ("Glm4v", "Glm46V", "Glmga", "Glm5Next")],
        ("Glm4v", {"fps": 3, "max_duration": 20}),
        ("Glm5Next", {"fps": 3, "max_duration": 20}),
    ],
)
def test_each_generation_takes_its_processors_frames(name, settings):
    if not hasattr(transformers, f"{name}VideoProcessor"):
        pytest.skip("this release of transformers lacks it")
    videos = getattr(transformers, f"{name}VideoProcessor")(**settings)
    sampling = glm4v.sampling(videos)
    for total, rate in VIDEOS:
        expected = videos.sample_frames(VideoMetadata(total, rate, duration=total / rate)).tolist()
        count = frame_count(sampling, total, rate, None, None)
        found = frame_indices(sampling, total, rate, count).tolist()
        assert count == len(expected) and found + found[-1:] * (len(found) % 2) == expected, (total, rate)


@pytest.mark.parametrize(("fps", "frames", "expected"), [(0.5, None, [0, 20, 40, 60]), (None, 2, [0, 40])])
def test_a_callers_rate_or_count_is_spread_evenly(fps, frames, expected):
    sampling = glm4v.sampling(transformers.Glm46VVideoProcessor())
    assert frame_indices(sampling, 80, 10, frame_count(sampling, 80, 10, fps, frames)).tolist() == expected


@pytest.mark.parametrize(
    ("settings", "cause"), [({"max_duration": 3000}, "6000 frames"), ({"fps": 0.125}, "fps=0.125")]
)
def test_a_sampling_that_cannot_be_followed_is_refused(settings, cause):
    with pytest.raises(VisionBridgeError, match=cause):
        glm4v.sampling(transformers.Glm4vVideoProcessor(**settings))


def test_glm_ocrs_one_file_of_settings_serves_images_and_video(exported, tmp_path):
    """The real checkpoint has only preprocessor_config.json."""
    folder = shutil.copytree(exported("glm-ocr").checkpoint, tmp_path / "model")
    images = json.loads((folder / "processor_config.json").read_text())["image_processor"]
    settings = {
        name: images[name] for name in ("size", "patch_size", "image_mean", "image_std", "image_processor_type")
    }
    (folder / "processor_config.json").unlink()
    (folder / "preprocessor_config.json").write_text(json.dumps(settings | {"processor_class": "Glm46VProcessor"}))
    source = load_model_source(Checkpoint.find(folder), None, {})
    manifest = Bundle.open(exported("glm-ocr").bundle).manifest
    assert (source.geometry, source.video.settings) == (manifest.geometry, manifest.video)


def test_verify_pads_an_excerpt_of_a_long_clip_as_the_whole_clip_is_padded(exported, tmp_path):
    (tmp_path / "clip.mp4").write_bytes(clips.clip(frames=clips.moving(55, (300, 170)), fps=10))
    report = verify(exported("glm-5").bundle, [tmp_path / "clip.mp4"], "cpu", "fp32")
    report.check()
    assert "pixels (video)" in {gate.gate for gate in report.variants[0].gates}
