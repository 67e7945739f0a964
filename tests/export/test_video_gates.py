"""Faults that only video shows must fail export and `verify`. A bundle that takes no video must say why."""

import shutil
from pathlib import Path

import clips
import numpy as np
import pytest
from tiny import MODELS
from traced import reuse_graph

from visionbridge import Encoder, GateError, VisionBridgeError
from visionbridge.bundle.folder import Bundle
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.export import export_model
from visionbridge.export.processors.loading import load_processor
from visionbridge.export.sources.models import load_model_source
from visionbridge.geometry.plans import for_stacked_frames
from visionbridge.parity import verify
from visionbridge.runtime import video_requests
from visionbridge.runtime.postprocess import reduction
from visionbridge.runtime.prompting import positions, video

RELEASED = Path(__file__).parents[1] / "bundle/released"


def swapped_frames(patch):
    def backwards(*arguments):
        plan = for_stacked_frames(*arguments)
        half = len(plan.steps) // 2
        return type(plan)(plan.tile, plan.steps[half:] + plan.steps[:half], plan.grid, plan.native, frames=plan.frames)

    patch.setattr(video_requests, "for_stacked_frames", backwards)


def first_frames_time(patch):
    patch.setattr(video, "item_times", lambda layout, features: features.timestamps[:: layout.frames])


def time_by_items(patch):
    spans = positions._spans

    def counted(layout, features):
        (span,) = spans(layout, features)
        span[0] = np.unique(span[0], return_inverse=True)[1]
        return [span]

    patch.setattr(positions, "_spans", counted)


def nearest_pooling(patch):
    patch.setattr(reduction, "resampled", lambda grid, axis, length: grid.take(2 * np.arange(length), axis))


@pytest.mark.parametrize(
    ("plant", "name", "stage"),
    [
        (swapped_frames, "qwen2-vl", r"pixels \(video\)"),
        (first_frames_time, "qwen3.5", r"prompt \(video\).*the tokens first differ"),
        (time_by_items, "qwen2.5-vl", r"prompt \(video\).*the positions first differ"),
        (nearest_pooling, "llava-onevision", r"fp32 rows \(video\)"),
    ],
)
def test_a_fault_in_video_fails_verify_and_export_at_its_stage(exported, monkeypatch, tmp_path, plant, name, stage):
    own = exported(name)
    reuse_graph(monkeypatch, own.bundle)
    plant(monkeypatch)
    with pytest.raises(GateError, match=f"first stage that fails is {stage}"):
        verify(own.bundle, backend="cpu").check()
    with pytest.raises(GateError, match=f"Video does not match PyTorch. {stage}.*--no-video"):
        export_model(own.checkpoint, tmp_path / "b", precision=[], engine=False)


def test_an_unsupported_video_setting_gives_a_bundle_for_images_that_names_it(exported, monkeypatch, tmp_path):
    model, processor = MODELS["internvl"]()
    reuse_graph(monkeypatch, exported("internvl").bundle)
    processor.video_processor.image_mean = (0.1, 0.2, 0.3)
    encoder = Encoder.load(export_model(model, tmp_path / "b", processor, [], engine=False).folder, "cpu")
    assert len(encoder.encode(clips.moving(1))[0].embeddings)
    with pytest.raises(VisionBridgeError, match=r"takes none\. The video processor's image_mean"):
        encoder.encode(clips.clip())
    report = verify(exported("internvl").bundle, clips.clip(), "cpu", model=model, processor=processor)
    assert "pixels (video): the source takes no video. The video processor's image_mean" in report.variants[0].fault


@pytest.mark.parametrize(
    ("name", "setting", "value", "cause"),
    [
        ("qwen3-vl", "temporal_patch_size", 4, "temporal_patch_size"),
        ("qwen3-vl", "max_frames", 4096, "max_frames"),
        ("internvl", "initial_shift", 0.5, "initial_shift"),
        ("gemma4", "do_resize", False, "do_resize"),
    ],
)
def test_each_unsupported_setting_is_named(name, setting, value, cause):
    model, processor = MODELS[name]()
    setattr(processor.video_processor, setting, value)
    assert cause in load_model_source(model, processor, {}).video


def test_no_video_is_given_as_the_cause(run, exported):
    options = "--out", "b", "--precision", "fp32", "--no-video", "--no-engine"
    assert run("export", exported("qwen2-vl").checkpoint, *options).code == 0
    assert not [gate for gate in Bundle.open("b").manifest.parity if "video" in gate.gate]
    done = run("verify", "b", "--images", clips.clip("clip.mp4"))
    assert done.code == 2 and "exported with --no-video" in " ".join(done.err.split())


@pytest.mark.parametrize("version", [1, 2, 3])
def test_a_bundle_from_before_video_asks_for_a_new_export(version):
    with pytest.raises(VisionBridgeError, match="export it again"):
        Encoder.load(RELEASED / f"format-{version}", "cpu").encode(clips.clip())


def test_an_adapters_video_settings_replace_its_bases(exported, tmp_path):
    own = exported("qwen3-vl")
    type(own.processor.video_processor)(max_frames=10).save_pretrained(tmp_path)
    shutil.copy(own.checkpoint / "config.json", tmp_path)
    processor = load_processor(own.model.config, {}, Checkpoint.find(own.checkpoint), Checkpoint.find(tmp_path))
    assert processor.video_processor.max_frames == 10
