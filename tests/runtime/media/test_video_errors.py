"""A video that is cut, damaged, too large or not self-contained is an error that names it."""

import io
import os

import av
import numpy as np
import pytest
from clips import clip, decoded, joined, moving, varieties

from visionbridge.errors import VisionBridgeError
from visionbridge.runtime import load_video
from visionbridge.runtime.media.video import VideoFile, index, limits

VARIETIES = varieties()


def refused(data, cause, indices=None):
    """With no indices, opening it must be enough."""
    with (
        pytest.raises(VisionBridgeError, match=rf"^Cannot read holiday: .*({cause})"),
        VideoFile(data, "holiday") as video,
    ):
        if indices is not None:
            next(video.frames(indices, 2))


def packets_of(data):
    with av.open(io.BytesIO(data)) as source:
        return [packet for packet in source.demux(video=0) if packet.size]


def overwritten(data, at, new):
    return data[:at] + new + data[at + len(new) :]


@pytest.mark.parametrize("name", ["h264.mp4", "fragmented", "h264.mkv", "live WebM", "h264.avi"])
def test_a_cut_file_is_refused_as_it_is_opened(name):
    data = VARIETIES[name]()
    for packet in packets_of(data):
        refused(data[: packet.pos + packet.size // 2], "cut short")


@pytest.mark.parametrize("container", ["mp4", "mkv", "avi"])
def test_a_cut_between_frames_is_refused(tmp_path, container):
    options = {"movflags": "faststart"} if container == "mp4" else None
    data = clip(tmp_path / f"clip.{container}", muxer_options=options).read_bytes()
    packet = packets_of(data)[6]
    refused(data[: data.index(bytes(packet)) + packet.size], "cut short")


@pytest.mark.parametrize("name", ["h264.mkv", "live WebM", "h264.avi"])
def test_a_frame_that_the_demuxer_would_step_over_is_missed(name):
    data = VARIETIES[name]()
    refused(overwritten(data, data.index(bytes(packets_of(data)[14])) - 8, bytes(8)), "damaged")


@pytest.mark.parametrize(
    ("name", "box", "offset"),
    [("fragmented", b"moof", -4), ("fragmented", b"trun", 0), ("fragmented", b"trun", 4), ("h264.mp4", b"stsz", 40)],
)
def test_damaged_tables_are_refused(name, box, offset):
    data = VARIETIES[name]()
    refused(overwritten(data, data.rindex(box) + offset, bytes(8)), "damaged")


def test_a_frame_that_claims_more_than_the_file_holds_is_refused():
    data = VARIETIES["h264.mp4"]()
    refused(overwritten(data, data.rindex(b"stsz") + 40, b"\x7f"), "damaged")


@pytest.mark.parametrize("name", ["h264.mp4", "h264.avi", "hevc.mp4", "vp9.webm", "av1.mp4"])
def test_a_damaged_frame_spoils_only_those_that_need_it(name):
    data = VARIETIES[name]()
    key = [packet for packet in packets_of(data) if packet.is_keyframe][1]
    kept = key.size // 2 if name == "h264.avi" else 6  # in AVI, the parameter sets come first
    damaged = overwritten(data, data.index(bytes(key)) + kept, bytes(key.size - kept - 1) + b"\1")
    refused(damaged, r"damaged near [01]\.\d\d s", [13])
    with VideoFile(damaged) as video:
        assert np.array_equal(list(video.frames([2, 29])), decoded(data)[[2, 29]])


@pytest.mark.parametrize("damage", ["concealed", "lost"])
def test_a_b_frame_is_not_given_when_a_later_frame_that_it_needs_is_damaged(damage):
    data = clip(None, moving(9, (320, 240)), options={"x264-params": "b-adapt=0:scenecut=0"})
    later = packets_of(data)[1]
    at, new = (later.size // 2, bytes(later.size - later.size // 2)) if damage == "concealed" else (5, b"\0\0\1\1")
    refused(overwritten(data, later.pos + at, new), "damaged", range(1, 9))


def test_a_hole_that_the_decoder_does_not_notice_is_refused():
    data = clip(None, moving(1, (320, 240)), codec="hevc")
    (packet,) = packets_of(data)
    for at in range(packet.size // 2, packet.size - 16, 40):
        refused(overwritten(data, packet.pos + at, bytes(8)), "damaged", [0])


def test_a_file_that_is_cut_after_it_was_opened_is_refused(tmp_path):
    path = clip(tmp_path / "clip.mkv", moving(40, (320, 240)), gop=10)
    with VideoFile(path) as video:
        os.truncate(path, path.stat().st_size // 2)
        with pytest.raises(VisionBridgeError, match=r"clip\.mkv"):
            list(video.frames([39]))


def test_joined_files_are_not_read_as_the_first_alone():
    refused(2 * clip(container="mkv"), "several files")


def test_a_playlist_is_refused_whatever_its_name(tmp_path):
    clip(tmp_path / "real.mp4")
    lists = (
        "ffconcat version 1.0\nfile real.mp4\n",
        "#EXTM3U\n#EXT-X-TARGETDURATION:2\n#EXTINF:1,\nreal.mp4\n#EXT-X-ENDLIST\n",
    )
    for text in lists:
        (path := tmp_path / "list.mp4").write_text(text)
        refused(path, "not an MP4, MOV, MKV, WebM or AVI")


def test_a_movie_that_refers_to_another_file_is_refused(tmp_path):
    data = clip(tmp_path / "real.mov").read_bytes()
    path = b"/real.mov\0"
    alias = bytes(14) + bytes(28) + bytes(12) + b"\x08real.mov".ljust(64, b"\0") + bytes(16) + b"\0\1\0\1" + bytes(16)
    alias += b"\0\2" + len(path).to_bytes(2) + path + b"\xff\xff\0\0"
    grown = len(alias) - 4
    at = data.index(b"dref") + 12
    data = data[:at] + (len(alias) + 8).to_bytes(4) + b"alis" + alias + data[at + 12 :]
    for box in b"moov", b"trak", b"mdia", b"minf", b"dinf", b"dref":
        at = data.index(box) - 4
        data = overwritten(data, at, (int.from_bytes(data[at : at + 4]) + grown).to_bytes(4))
    (tmp_path / "alias.mov").write_bytes(data)
    refused(tmp_path / "alias.mov", "in another file")


def test_what_is_not_a_video_is_refused(tmp_path):
    refused(b"", "not an MP4")
    refused(tmp_path / "absent.mp4", "No such file")
    refused(tmp_path, "not a regular file")
    refused(7, "not a path or bytes")
    refused(clip(codec="ffv1", container="mkv"), "its codec is ffv1")
    refused(clip(first="audio").replace(b"vide", b"meta").replace(b"avc1", b"none"), "no video stream")
    refused(joined(clip(None, 30, gop=10), skip=3), "does not start with a keyframe")
    with pytest.raises(VisionBridgeError, match=r"absent\.mp4"):
        load_video(tmp_path / "absent.mp4")


@pytest.mark.parametrize("container", ["mp4", "mkv", "avi"])
@pytest.mark.parametrize(
    ("limit", "enough", "cause"),
    [("MAX_FRAMES", 12, "frames"), ("MAX_SECONDS", 1.21, "hours"), ("MAX_PIXELS", 96 * 64, "pixels")],
)
def test_limits(monkeypatch, container, limit, enough, cause):
    data = clip(container=container)
    monkeypatch.setattr(limits, limit, enough)
    VideoFile(data).close()
    monkeypatch.setattr(limits, limit, enough * 0.95)
    refused(data, f"{cause}.*the limit")


def test_a_claim_of_a_billion_frames_is_refused_before_ffmpeg_allocates_for_them(monkeypatch):
    data = clip()
    monkeypatch.delattr(index, "open_demuxer")
    refused(overwritten(data, data.index(b"stsz") + 8, (1).to_bytes(4) + (10**9).to_bytes(4)), "3,000,000 frames")


def test_frames_may_not_grow_far_beyond_what_was_budgeted():
    options = {"x264-params": "repeat-headers=1", "preset": "ultrafast"}
    large = clip(None, [np.zeros((1440, 2560, 3), np.uint8)], options=options)
    refused(joined(clip(None, 10, options=options), large), "grow too large", [10])
