"""Lists a video's packets, and which frame each one is, without decoding them."""

from array import array
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from visionbridge.runtime.media.video import limits
from visionbridge.runtime.media.video.containers import HEAD_BYTES, Container, container_of
from visionbridge.runtime.media.video.demuxing import CODEC_NAMES, DECODERS, Source, open_demuxer
from visionbridge.runtime.media.video.pixels import Turn, turn_of
from visionbridge.runtime.media.video.structure import Counts, check_structure

if TYPE_CHECKING:
    from av.container import InputContainer
    from av.video.stream import VideoStream

_REORDERING = "h264", "hevc", "mpeg4"
_FURTHEST_MOVED = 64  # places between a frame's decoding and its display, which is far more than encoders use
# H.264's pixel format is not known before decoding, so its profiles stand in for it.
_PLAIN_FORMATS = "yuv420p", "yuvj420p", "Constrained Baseline", "Baseline", "Main", "High"
_USUAL_FPS = 25


class Packets(NamedTuple):
    """A stream's packets, numbered in the order in which they are decoded."""

    offsets: np.ndarray
    """Where each is in the file."""
    stamps: np.ndarray
    """When each is shown, in ticks. Where the container does not say, it is when each is decoded."""
    durations: np.ndarray
    is_key: np.ndarray
    is_hidden: np.ndarray
    """Decoded only for the sake of others, such as those that an edit list cuts off."""
    has_pts: bool
    parameters: dict[int, bytes]
    """The codec's parameter sets, by the first packet that they apply to."""
    largest: int


@dataclass(frozen=True, eq=False)
class Index:
    container: Container
    stream: int
    decoder: str
    is_8_bit_420: bool
    stored_size: tuple[int, int]
    turn: Turn
    colour: tuple[int, int]
    """The matrix and the range that the container states, for a stream that has none of its own."""
    packets: Packets
    shown: np.ndarray
    """The packet of each frame, in display order."""
    is_counted: bool
    """The container does not say how frames are reordered, so the decoder's nth frame is taken for packet n's."""
    times: np.ndarray
    duration: float


def read_index(source: Source) -> Index:
    container = container_of(source.read(0, HEAD_BYTES))
    if container is None:
        raise ValueError("it is not an MP4, MOV, MKV, WebM or AVI file")
    counts = check_structure(source, container)
    with open_demuxer(source, container) as demuxer:
        stream = _video_stream(demuxer)
        codec = stream.cctx
        limits.check_size(codec.width, codec.height)
        if entries := len(stream.index_entries):
            span = stream.index_entries[entries - 1].timestamp - stream.index_entries[0].timestamp
            limits.check_length(entries, span * float(stream.time_base))
        packets = _scan(demuxer, stream, container)
        if not _is_complete(packets, counts, stream):
            raise ValueError("it is cut short or damaged, since some of its frames cannot be found")
        if not codec.width or not codec.height:
            raise ValueError("its frames have no size, or one over the limit")
        # A raw stream that was copied into a container has B-frames, and stamps that pretend otherwise.
        hides_order = not packets.has_pts or (codec.reorder_depth > 0 and bool((np.diff(packets.stamps) >= 0).all()))
        shown = _display_order(packets, codec.name in _REORDERING)
        times, duration = _times(packets, shown, stream)
        return Index(
            container=container,
            stream=stream.index,
            decoder=codec.name,
            is_8_bit_420=(codec.pix_fmt or codec.profile) in _PLAIN_FORMATS,
            stored_size=(codec.width, codec.height),
            turn=turn_of(codec.coded_side_data.get("display_matrix")),
            colour=(codec.colorspace, codec.color_range),
            packets=packets,
            shown=shown,
            is_counted=hides_order and codec.name in _REORDERING,
            times=times,
            duration=duration,
        )


def _video_stream(demuxer: "InputContainer") -> "VideoStream":
    """The first that is marked as the default, or else the first. Cover art and thumbnails do not count."""
    from av.stream import Discard, Disposition

    pictures = Disposition.attached_pic | Disposition.timed_thumbnails | Disposition.still_image
    videos = [stream for stream in demuxer.streams.video if not stream.disposition & pictures]
    if not videos:
        raise ValueError("it has no video stream")
    chosen = max(videos, key=lambda stream: bool(stream.disposition & Disposition.default))
    if chosen.cctx is None or chosen.cctx.name not in DECODERS:
        raise ValueError(f"its codec is {chosen.cctx.name if chosen.cctx else 'unknown'}, not {CODEC_NAMES}")
    for stream in demuxer.streams:
        if stream.index != chosen.index:
            stream.discard = Discard.all
    return chosen


def _scan(demuxer: "InputContainer", stream: "VideoStream", container: Container) -> Packets:
    rows = array("q")
    parameters = {0: stream.cctx.extradata or b""}
    is_vp8, has_pts = stream.cctx.name == "vp8", container != "avi"
    count = largest = 0
    for packet in demuxer.demux(stream):
        if not packet.size:
            continue
        if packet.is_corrupt:
            raise ValueError("it is cut short or damaged, since one of its frames is incomplete")
        if packet.pts is None and packet.dts is None and 0 < count < _FURTHEST_MOVED:
            packet.pts = -1  # Matroska has no time for a B-frame that lies before the start of a copy
        has_pts = has_pts and packet.pts is not None
        stamp = packet.pts if has_pts else packet.dts
        if stamp is None or packet.pos is None:
            raise ValueError("one of its frames has no time")
        if packet.has_sidedata("new_extradata"):
            parameters[count] = bytes(packet.get_sidedata("new_extradata"))
        hides = packet.is_discard or (is_vp8 and not memoryview(packet)[0] & 0x10)  # VP8's show_frame bit
        rows.extend((packet.pos, stamp, packet.duration or 0, packet.is_keyframe, hides))
        count, largest = count + 1, max(largest, packet.size)
        limits.check_length(count)
    offsets, stamps, durations, is_key, is_hidden = np.frombuffer(rows, np.int64).reshape(-1, 5).T
    flags = is_key.astype(bool), is_hidden.astype(bool)
    return Packets(offsets.copy(), stamps.copy(), durations.copy(), *flags, has_pts, parameters, largest)


def _is_complete(packets: Packets, counts: Counts, stream: "VideoStream") -> bool:
    """Whether the demuxer found every packet that the file's structure holds."""
    found = len(packets.offsets)
    if not counts.may_be_edited or not counts.has_sound_times:
        return found in (counts.by_track or {0}) and (counts.has_sound_times or not packets.is_hidden.any())
    return found == len(stream.index_entries)


def _display_order(packets: Packets, reorders: bool) -> np.ndarray:
    order = np.argsort(packets.stamps, kind="stable")
    order = order[~packets.is_hidden[order]]
    if not len(order):
        raise ValueError("it has no frames")
    if np.abs(order - np.sort(order)).max() > (_FURTHEST_MOVED if reorders else 0):
        raise ValueError("it is damaged, since its frames' times are out of order")
    first_key = int(packets.is_key.argmax())
    if not packets.is_key[first_key] or order.min() < first_key:
        raise ValueError("it does not start with a keyframe, so its beginning is cut off")
    # A copy that starts inside an open GOP has B-frames of the part that was left out. No player shows them.
    order = order[packets.stamps[order] >= packets.stamps[first_key]]
    if not len(order):
        raise ValueError("it has no frames")
    return order


def _times(packets: Packets, shown: np.ndarray, stream: "VideoStream") -> tuple[np.ndarray, float]:
    def seconds(ticks: np.ndarray) -> np.ndarray:
        return ticks * stream.time_base.numerator / stream.time_base.denominator

    stamps = packets.stamps[shown].astype(np.float64)
    times = seconds(stamps - stamps[0])
    # The two ends are converted apart, as torchcodec does, since samplers round what they compute from the rate.
    duration = float(seconds(stamps + packets.durations[shown]).max() - seconds(stamps[:1])[0])
    if packets.durations[shown[-1]] <= 0 or duration <= 0:  # the file does not say how long its last frame lasts
        duration = float(times[-1] * len(times) / (len(times) - 1) if times[-1] else len(times) / _USUAL_FPS)
    limits.check_length(len(times), duration)
    times.flags.writeable = False
    return times, duration
