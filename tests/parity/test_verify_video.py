"""`verify` on videos."""

import json

import clips
import numpy as np
import pytest
from support import pictures

from visionbridge import Video, VisionBridgeError
from visionbridge.export.checks.video import ReferenceClip
from visionbridge.parity import verify
from visionbridge.runtime.backends.base import NotFiniteError


@pytest.fixture(scope="module")
def mixed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mixed")
    pictures((90, 70))[0].save(folder / "photo.png")
    clips.clip(folder / "clip.mp4", 90, fps=10)
    return folder


def video_gates(variant):
    return [gate.gate for gate in variant.gates if "(video)" in gate.gate]


@pytest.mark.parametrize("name", ["smolvlm", "qwen2.5-vl", "qwen3-vl", "llava-onevision", "gemma4"])
def test_a_video_is_gated_in_each_precision_answered_and_drawn(exported, mixed, tmp_path, name):
    options = {"questions": ["What?"], "max_new_tokens": 3, "page": tmp_path / "r.html"}
    report = verify(exported(name).bundle, mixed / "clip.mp4", "cpu", "fp32,fp16", True, **options)
    report.check()
    for variant in report.variants:
        stages = "pixels", "prompt", f"{variant.precision} rows", f"{variant.precision} answers"
        assert video_gates(variant) == [f"{stage} (video)" for stage in stages]
    (video,), page = report.variants[1].videos, (tmp_path / "r.html").read_text()
    assert len(video.timestamps) == (6 if "qwen" in name else 3) < video.frames
    assert len(video.answers) == 1 and "only the first, middle and last" in page
    assert page.count("<img") == 6 and all(f"{time:.2f} s" in page for time in video.timestamps)
    assert page.count("<rect") == 2 * 3 * len(video.token_errors[2])


def test_the_command_takes_a_folder_and_a_choice_of_frames(run, exported, mixed):
    options = "--frames", 8, "--start", 2, "--end", 6, "--all-tiles", "--backend", "cpu", "--json"
    done = run("verify", exported("internvl").bundle, "--images", mixed, *options)
    report = json.loads(done.out)
    (image,), (video,) = (report["variants"][0][kind] for kind in ("images", "videos"))
    assert (done.code, report["notes"], video["name"]) == (0, [], f"{mixed.name}/clip.mp4")
    assert set(video) - set(image) == {"timestamps", "frames"} and "token_errors" not in video
    assert video["frames"] == len(set(video["timestamps"])) == 8
    assert 2 <= video["timestamps"][0] < video["timestamps"][-1] < 6


@pytest.mark.parametrize("name", ["qwen2.5-vl", "qwen3-vl"])
def test_a_few_frames_of_a_long_clip_are_compared_at_the_size_that_they_have_in_it(exported, name):
    frames = clips.moving(7, (130, 75))
    long = Video(frames * 293, timestamps=np.arange(2051) / 30, frames=2048)
    # The mean times of these pairs fall on the borders at which their text is rounded.
    short = Video(frames, timestamps=np.arange(7) / 10)
    report = verify(exported(name).bundle, [long, short, clips.clip(None, 1)], "cpu")
    report.check()
    long, short, one = report.variants[0].videos
    assert [(len(video.timestamps), video.frames) for video in (long, short, one)] == [(6, 2048), (5, 7), (1, 1)]
    assert np.prod(long.grid) < np.prod(short.grid)


def test_embeddings_that_are_not_finite_fail_their_stage(exported, mixed, monkeypatch):
    def overflow(*_):
        raise NotFiniteError("not finite")

    monkeypatch.setattr(ReferenceClip, "encoded_by", overflow)
    report = verify(exported("smolvlm").bundle, mixed / "clip.mp4", "cpu", answers=True)
    assert "fp32 rows (video): the rows hold NaN" in report.variants[0].fault


def test_a_bundle_without_video_passes_over_a_folders_and_refuses_one_that_is_named(tiled, mixed):
    (variant,) = verify(tiled.bundle, mixed, "cpu").variants
    assert (len(variant.images), variant.videos, video_gates(variant)) == (1, [], [])
    with pytest.raises(VisionBridgeError, match=r"clip\.mp4: it is a video, and this bundle takes none"):
        verify(tiled.bundle, mixed / "clip.mp4", "cpu", model="a source that is never looked for")
    with pytest.raises(VisionBridgeError, match="no video is named"):
        verify(tiled.bundle, frames=4)
