"""Sound video files give the frames that a plain decoding gives, at their true times."""

import io
import subprocess
import sys
import threading
import time
import tracemalloc

import av
import numpy as np
import pillow_heif
import pytest
from clips import clip, decoded, joined, moving, varieties
from PIL import Image

from visionbridge import environment
from visionbridge.errors import UnavailableError, VisionBridgeError
from visionbridge.runtime import load_video
from visionbridge.runtime.media.video import VideoFile, decoding, is_video, pixels
from visionbridge.runtime.media.video.bitstream import Bitstream

VARIETIES = varieties()


def everything(source):
    with VideoFile(source) as video:
        return np.stack(list(video.frames(range(len(video.times)))))


def workers():
    return [thread for thread in threading.enumerate() if thread.name == "video"]


@pytest.fixture(scope="module")
def long_clip():
    return clip(None, 120, gop=20, options={"x264-params": "scenecut=0:b-adapt=0"})


@pytest.fixture
def sent(monkeypatch):
    """The numbers of the packets that reach a decoder."""
    numbers, real = [], decoding._numbered
    monkeypatch.setattr(decoding, "_numbered", lambda packet, number: numbers.append(number) or real(packet, number))
    return numbers


@pytest.mark.parametrize("name", VARIETIES)
def test_any_choice_of_frames_equals_a_plain_decoding(name):
    data = VARIETIES[name]()
    expected = decoded(data)
    count = len(expected)
    assert is_video(data[:256])
    with VideoFile(data) as video:
        assert len(video.times) == count and video.times[0] == 0 and (np.diff(video.times) > 0).all()
        assert video.size == expected.shape[2:0:-1]
        choices = [(range(count), 1), (range(count), 3), (range(0, count, 7), 2), *(([n], 1) for n in range(count))]
        for indices, threads in choices:
            frames = list(video.frames(indices, threads))
            assert all(frame.flags.c_contiguous and frame.flags.writeable for frame in frames)
            assert np.array_equal(frames, expected[list(indices)]), indices


@pytest.mark.parametrize("colour", [("ITU601", "MPEG"), ("ITU601", "JPEG"), ("ITU709", "MPEG"), ("ITU709", "JPEG")])
@pytest.mark.parametrize("pixel_format", ["yuv420p", "yuv420p10le"])
def test_colours_come_back(colour, pixel_format):
    flat = np.full((32, 32, 3), (230, 40, 20), np.uint8)
    found = everything(clip(None, [flat], colour=colour, pixel_format=pixel_format, options={"qp": "1"}))
    assert np.abs(found.astype(int) - flat).max() <= 3


@pytest.mark.parametrize("container", ["mp4", "mkv"])
@pytest.mark.parametrize("mirrored", [False, True])
@pytest.mark.parametrize("turns", range(4))
def test_frames_are_upright(turns, mirrored, container):
    data = clip(None, moving(2, (90, 50)), container=container, rotation=90 * turns, mirrored=mirrored)
    expected = np.rot90(decoded(data), turns, (1, 2))[:, :, :: -1 if mirrored else 1]
    with VideoFile(data) as video:
        assert video.size == expected.shape[2:0:-1]
        frames = list(video.frames([0, 1]))
    assert frames[0].flags.c_contiguous and np.array_equal(frames, expected)


@pytest.mark.parametrize("container", ["mp4", "mkv"])
def test_a_variable_rate_has_true_times(container):
    times = [0, 0.04, 0.08, 1.5, 1.54, 4]
    with VideoFile(clip(None, 6, times=times, container=container)) as video:
        np.testing.assert_allclose(video.times, times)
        assert video.duration > 4 and video.fps == 6 / video.duration


def test_an_edit_list_hides_frames_and_moves_time():
    data = clip(None, 30, gop=10)
    with VideoFile(joined(data, container="mp4", shift=-1.4)) as video:
        assert (video.duration, video.fps) == pytest.approx((1.6, 10))
        np.testing.assert_allclose(video.times, np.arange(16) / 10)
        assert np.array_equal(list(video.frames([0, 15])), decoded(data)[[14, 29]])


def test_a_copy_that_starts_in_an_open_gop_starts_at_its_keyframe():
    data = VARIETIES["open GOP"]()
    with av.open(io.BytesIO(data)) as source:
        keys = [number for number, packet in enumerate(source.demux()) if packet.is_keyframe]
    assert keys[1] < 10, "B-frames that are shown before this keyframe follow it"
    assert np.array_equal(everything(joined(data, skip=keys[1])), decoded(data)[10:])


def test_b_frames_from_before_the_start_of_an_mkv_are_passed_over():
    data = VARIETIES["open GOP in HEVC"]()
    with av.open(io.BytesIO(data)) as source:
        second = [number for number, packet in enumerate(source.demux()) if packet.is_keyframe][1]
    copy = joined(data, skip=second, shift=-1, muxer_options={"avoid_negative_ts": "disabled"})
    with av.open(io.BytesIO(copy)) as source:
        assert [packet.pts for packet in source.demux()][:2] == [0, None]
    assert np.array_equal(everything(copy), decoded(data)[10:])


def test_parameters_that_change_in_the_header_of_an_mp4_reach_the_decoder():
    parts = clip(None, 10, gop=5), clip(None, 10, gop=5, options={"profile": "baseline"})
    expected = np.concatenate([decoded(part) for part in parts])
    with VideoFile(joined(*parts, container="mp4", shift=0.2)) as video:
        for indices in range(20), [3], [12], [17]:
            assert np.array_equal(list(video.frames(indices, 1)), expected[list(indices)])


@pytest.mark.parametrize("count", [0, 5, 4_000_000])
def test_the_count_in_the_header_is_not_trusted(count):
    data = bytearray(clip(container="avi"))
    expected = decoded(bytes(data))
    for at in data.index(b"avih") + 24, data.index(b"strh") + 40:
        assert data[at] == 12
        data[at : at + 4] = count.to_bytes(4, "little")
    assert np.array_equal(everything(data), expected)


@pytest.mark.parametrize("container", ["mp4", "mkv", "avi"])
def test_what_a_camera_appends_is_passed_over(container):
    data = clip(container=container)
    assert np.array_equal(everything(data + b"\x07\x00trailer of a camera" * 3), decoded(data))


def test_only_what_is_needed_is_decoded(long_clip, sent):
    with VideoFile(long_clip) as video:
        frames = video.frames([40, 79])
        assert not sent
        list(frames)
    assert {number // 20 for number in sent} == {2, 3}
    assert [number for number in sent if number < 60] == [40]
    assert len(sent) <= 13, "about half of a GOP is unreferenced"


@pytest.mark.parametrize(("layers", "layer", "skipped"), [(1, 1, True), (2, 2, True), (2, 1, False), (0, 1, False)])
def test_an_hevc_frame_that_a_higher_layer_may_use_is_decoded(layers, layer, skipped):
    parameters = b"\1" + bytes(20) + bytes([layers << 3 | 3, 0])
    unreferenced_in_its_layer = (3).to_bytes(4) + bytes([0, layer, 0x80])
    assert Bitstream("hevc", parameters).is_unreferenced(memoryview(unreferenced_in_its_layer)) == skipped


def test_decoding_runs_a_little_ahead_and_stops_when_dropped(long_clip, monkeypatch):
    made, real = [], pixels.Converter.to_rgb
    monkeypatch.setattr(pixels.Converter, "to_rgb", lambda *arguments: made.append(1) or real(*arguments))
    with VideoFile(long_clip) as video:
        frames = video.frames(range(120), 2)
        next(frames)
        deadline = time.monotonic() + 10
        while len(made) < 9 and time.monotonic() < deadline:
            time.sleep(0.01)
        time.sleep(0.1)
        assert 9 <= len(made) <= 11 and workers()
        del frames
        assert not workers()


def test_closing_stops_an_iterator_with_an_error(long_clip):
    with VideoFile(long_clip, "talk.mp4") as video:
        frames = video.frames(range(120))
        next(frames)
    assert not workers()
    with pytest.raises(VisionBridgeError, match=r"talk\.mp4.*closed"):
        next(frames)


def test_two_iterators_do_not_disturb_each_other(long_clip):
    with VideoFile(long_clip) as video:
        pairs = list(zip(video.frames(range(0, 60, 3)), video.frames(range(60, 120, 3)), strict=True))
    assert np.array_equal(np.concatenate(np.swapaxes(pairs, 0, 1)), decoded(long_clip)[::3])


def test_each_repeat_belongs_to_the_caller(long_clip):
    expected = decoded(long_clip)
    with VideoFile(long_clip) as video:
        for index, frame in zip(indices := [0, 0, 0, 1, 1, 2], video.frames(indices), strict=True):
            assert np.array_equal(frame, expected[index])
            frame[:] = 0
        assert list(video.frames([])) == []


@pytest.mark.parametrize("indices", [[1, 0], [-1], [120], [0.5], [[0]], np.array([2, 1], np.uint8)])
def test_wrong_indices_are_refused_at_once(long_clip, indices):
    with VideoFile(long_clip) as video, pytest.raises(VisionBridgeError, match="numbered 0 to 119"):
        video.frames(indices)


def test_a_file_is_not_read_into_memory(tmp_path, long_clip):
    padding = 20_000_000
    (path := tmp_path / "padded.mp4").write_bytes(long_clip + padding.to_bytes(4) + b"free" + bytes(padding - 8))
    tracemalloc.start()
    try:
        load_video(path, 2)
        assert tracemalloc.get_traced_memory()[1] < padding / 10
    finally:
        tracemalloc.stop()


def test_memory_grows_with_size_and_only_so_far_with_threads():
    with VideoFile(clip(None, 1)) as small, VideoFile(clip(None, [np.zeros((640, 960, 3), np.uint8)])) as large:
        assert 50 * small.memory(1) < large.memory(1) < large.memory(4) < large.memory(64) == large.memory(4096)


def test_load_video_spreads_from_first_to_last(tmp_path):
    path = clip(tmp_path / "http:a clip.mkv", 13)
    expected = decoded(path.read_bytes())
    for count, indices in (4, [0, 4, 8, 12]), (1, [0]), (50, list(range(13))):
        frames, times = load_video(path, count)
        assert frames.dtype == np.uint8 and np.array_equal(frames, expected[indices])
        np.testing.assert_allclose(times, np.array(indices) / 10)
    for wrong in 0, 2.5, True:
        with pytest.raises(VisionBridgeError, match="whole number"):
            load_video(path, wrong)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "AVIF", "HEIC", "GIF", "JPEG2000"])
def test_images_are_not_videos(kind):
    image, file = Image.new("RGB", (16, 16)), io.BytesIO()
    pillow_heif.from_pillow(image).save(file) if kind == "HEIC" else image.save(file, kind)
    assert not is_video(file.getvalue()[:256]) and not is_video(file.getvalue()[:3])


def test_the_extra_is_named_when_it_is_missing(monkeypatch):
    monkeypatch.setattr(environment, "find_spec", lambda _: None)
    with pytest.raises(UnavailableError, match=r"visionbridge\[video\]"):
        load_video(b"")


def test_pyav_is_imported_late_and_an_unfinished_iterator_lets_python_exit(tmp_path, long_clip):
    (path := tmp_path / "clip.mp4").write_bytes(long_clip)
    code = f"""
import sys
from visionbridge.runtime.media.video import VideoFile, is_video
assert is_video({long_clip[:256]!r}) and "av" not in sys.modules
frames = VideoFile({str(path)!r}).frames(range(120))
next(frames)
assert "torch" not in sys.modules
"""
    result = subprocess.run([sys.executable, "-c", code], timeout=60, capture_output=True, text=True)
    assert (result.returncode, result.stderr) == (0, "")
