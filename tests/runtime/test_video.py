"""Videos through `encode`: what callers give, the choice of frames, budgets, the cache, prompts and files."""

import base64
import io
import tracemalloc
from dataclasses import replace

import clips
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from num2words import num2words
from support import pictures
from videos import VIDEO_FAMILIES

from visionbridge import Encoder, Video, VisionBridgeError
from visionbridge.bundle.video import MOST_FRAMES
from visionbridge.runtime import load_features
from visionbridge.runtime.prompting.video import in_words

FILE = clips.clip(frames=60, fps=10)
IMAGE = pictures((70, 100))[0]


@pytest.fixture(scope="module")
def load(exported):
    return lambda name, **options: Encoder.load(exported(name).bundle, "cpu", **options)


def counting(encoder):
    items, run = [], encoder.tower.run_batch
    encoder.tower.run_batch = lambda batch: items.append(len(batch)) or run(batch)
    return items


@pytest.mark.parametrize("name", ["smolvlm", "qwen2.5-vl"])
def test_every_form_of_a_file_equals_its_frames(load, name, tmp_path):
    encoder = load(name, cache_bytes=0)
    (tmp_path / "misnamed.jpg").write_bytes(FILE)
    url = "data:video/mp4;base64," + base64.b64encode(FILE).decode()
    first, *others = encoder.encode([FILE, tmp_path / "misnamed.jpg", io.BytesIO(FILE), url, Video(FILE)])
    assert len(first.timestamps) == {"smolvlm": 6, "qwen2.5-vl": 12}[name] and first.duration == 6
    frames = np.stack(clips.decoded(FILE))[np.rint(first.timestamps * 10).astype(int)]
    for other in *others, *encoder.encode(Video(frames, timestamps=first.timestamps)):
        np.testing.assert_allclose(other.embeddings, first.embeddings, atol=1e-5)
        np.testing.assert_array_equal(other.timestamps, first.timestamps)


@pytest.mark.parametrize(
    ("name", "settings", "expected"),
    [
        ("internvl", {"frames": 3}, [1, 3, 5]),
        ("gemma4", {"fps": 0.5}, [0, 2, 4]),
        ("gemma4", {"fps": 1, "start": 2.5, "end": 4.5}, [2.5, 3.5]),
        ("gemma4", {"start": 5.75}, [5.8, 5.9]),
        ("qwen3-vl", {"frames": 3}, [0, 3, 5.9]),
        ("qwen2-vl", {"frames": 3}, [0, 1.5, 3, 4.5]),
        ("qwen2-vl", {"end": 0.1}, [0]),
        ("qwen3-vl", {"end": 0.1}, [0]),
        ("smolvlm", {"frames": 999, "end": 0.3}, [0, 0.1, 0.2]),
        ("smolvlm", {"fps": 0.001}, [0]),
    ],
)
def test_a_rate_a_count_and_a_range(load, name, settings, expected):
    encoder, video = load(name), Video(FILE, **settings)
    (found,) = encoder.encode([video])
    assert found.timestamps.tolist() == pytest.approx(expected) and encoder.count_tokens(video) == len(found.embeddings)


def test_a_varying_rate_gives_the_prompt_true_times(load):
    encoder, file = load("gemma4"), clips.clip(frames=3, times=[0, 1, 75])
    prompt, _ = encoder.encode_messages([{"role": "user", "content": [{"type": "video", "video": file}]}])
    assert all(f"{clock} <boi>" in encoder.decode(prompt.input_ids[0]) for clock in ("00:00", "00:01", "01:15"))


@pytest.mark.parametrize("name", VIDEO_FAMILIES)
def test_max_tokens_bounds_a_clip_and_count_tokens_predicts_it(load, name):
    encoder = load(name)
    whole = encoder.count_tokens(FILE)
    for budget in whole, whole - 1, max(whole // 3, 70):
        (found,) = encoder.encode([FILE], max_tokens=budget)
        assert min(budget, whole) / 2 < len(found.embeddings) == encoder.count_tokens(FILE, max_tokens=budget) <= budget
        assert encoder.prompt(encoder.text.video.marker, [found]).input_ids.shape[1] > len(found.embeddings)
    with pytest.raises(VisionBridgeError, match="At their smallest, 8 frames have"):
        encoder.encode([Video(FILE, frames=8)], max_tokens=3)  # frames that the caller chose are never dropped


@pytest.mark.parametrize("name", ["smolvlm", "qwen3-vl"])
def test_a_sliding_window_pays_only_for_new_frames(load, name):
    encoder, frames = load(name), clips.moving(19)
    items, costs, pair = counting(encoder), [], encoder.manifest.geometry.frames_in_item
    for start in range(4):
        video = Video(frames[start : start + 16], timestamps=range(start, start + 16))
        (found,) = encoder.encode([video])
        costs.append(sum(items) - sum(costs))
    # Moving by one frame makes other pairs, which the next move but one has again.
    assert costs == ([16, 1, 1, 1] if pair == 1 else [8, 8, 1, 1])
    np.testing.assert_allclose(found.embeddings, load(name).encode([video])[0].embeddings, atol=1e-5)


def test_equal_frames_are_encoded_once_and_frames_are_not_kept(load, monkeypatch):
    monkeypatch.setattr("visionbridge.runtime.backends.host._WINDOW_BYTES", 1)
    encoder, (one, two) = load("internvl", cache_bytes=0, threads=1), clips.moving(2, (1000, 1000))
    items = counting(encoder)
    tracemalloc.start()
    (found,) = encoder.encode([Video([one, two] * 20, timestamps=range(40))])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert sum(items) == 2 and peak < 12 * one.nbytes
    frames = found.embeddings.reshape(40, -1)
    assert (frames[::2] == frames[0]).all() and (frames[1::2] == frames[1]).all() and (frames[0] != frames[1]).any()


def test_a_video_must_go_where_its_place_was_made(load):
    encoder = load("qwen2.5-vl")
    image, video = encoder.encode([IMAGE, FILE])
    table, markers = np.zeros((999, encoder.hidden_size), np.float32), "<|image_pad|> <|video_pad|>"
    prompt = encoder.prompt(markers, [image, video])
    with pytest.raises(VisionBridgeError, match="Marker 0 is for images"):
        encoder.prompt(markers, [video, image])
    with pytest.raises(VisionBridgeError, match="for the frames at"):
        encoder.stitch(prompt, [image, replace(video, rate=1.0)], table, check_llm=False)
    with pytest.raises(VisionBridgeError, match="where a video is"):
        encoder.stitch(prompt.input_ids, [replace(image, timestamps=np.zeros(1)), video], table, check_llm=False)
    assert encoder.stitch(prompt.input_ids, [image, video], table, check_llm=False).any(-1).sum() == sum(
        len(one.embeddings) for one in (image, video)
    )
    said = encoder.encode_messages([{"role": "user", "content": "a <|video_pad|>"}])[0].input_ids
    assert not np.isin(said, encoder.text.placeholder_ids).any()


FRAMES = clips.moving(2)


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: Video(FILE, fps=0), "fps must be a number, above 0"),
        (lambda: Video(FILE, fps=float("nan")), "fps must be"),
        (lambda: Video(FILE, frames=2.5), "frames must be a whole number"),
        (lambda: Video(FILE, start="1"), "start must be"),
        (lambda: Video(FILE, fps=1, frames=2), "not by both"),
        (lambda: Video(FILE, start=7), "no frame in that range"),
        (lambda: Video(FILE, start=3, end=2), "no frame in that range"),
        (lambda: Video(FILE, timestamps=[0]), "A file has its own"),
        (lambda: Video(FRAMES), "need their timestamps"),
        (lambda: Video(FRAMES, timestamps=[0]), "2 frames and 1 timestamps"),
        (lambda: Video(FRAMES, timestamps=[1, 1]), "must rise"),
        (lambda: Video(FRAMES, timestamps=[1.7e9, 1.8e9]), "count them from its start"),
        (lambda: Video([FRAMES[0], FRAMES[1][1:]], timestamps=[0, 1]), "Frame 1 of video 0 has another size"),
        (lambda: Video(FRAMES[:1] * (MOST_FRAMES + 1), timestamps=range(MOST_FRAMES + 1)), "a clip may have 2,048"),
        (lambda: FILE[: len(FILE) // 2], "Cannot read video 0"),
        (lambda: Video("missing.mp4"), "missing.mp4"),
    ],
)
def test_bad_videos_are_named(load, make, cause):
    with pytest.raises(VisionBridgeError, match=cause):
        load("smolvlm").encode([make()])


def test_what_takes_no_video_says_so(load):
    with pytest.raises(VisionBridgeError, match="Its model takes none"):
        load("llava-clip").encode([FILE])
    with pytest.raises(VisionBridgeError, match="Its model takes none"):
        load("llava-clip").encode_messages([{"role": "user", "content": [{"type": "video", "video": FILE}]}])
    with pytest.raises(VisionBridgeError, match="only by the reduction 'resize'"):
        load("smolvlm").encode([FILE], max_tokens=9, reduction="average")


@given(st.integers(1, MOST_FRAMES))
def test_numbers_are_spelt_as_the_processor_spells_them(number):
    assert in_words(number) == num2words(number)


def test_the_commands_take_videos_and_a_file_keeps_their_times(exported, run, tmp_path):
    bundle = exported("qwen3-vl").bundle
    (tmp_path / "clip.MP4").write_bytes(FILE)
    assert run("encode", bundle, ".", "--out", "a.safetensors", "--fps", 1, "--start", 1).code == 0
    found, (expected,) = load_features("a.safetensors"), Encoder.load(bundle).encode(Video(FILE, fps=1, start=1))
    assert list(found) == ["clip.MP4", "photo.png"] and found["photo.png"].timestamps is None
    np.testing.assert_equal(vars(found["clip.MP4"]), vars(expected))
    assert (
        run("chat", bundle, "photo.png", "clip.MP4", "--prompt", "What?", "--frames", 4, "--max-new-tokens", 2).code
        == 0
    )
    assert "not by both" in run("encode", bundle, ".", "--out", "a.safetensors", "--fps", 1, "--frames", 1).err
    # A bundle for images alone passes over a folder's videos.
    assert run("encode", exported("llava-clip").bundle, ".", "--out", "a.safetensors").code == 0
    assert list(load_features("a.safetensors")) == ["photo.png"]
