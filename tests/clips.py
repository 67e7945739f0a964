"""Small video files, written with PyAV alone."""

import io
import os
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from support import moving

ENCODERS = {"h264": "libx264", "hevc": "libx265", "vp9": "libvpx-vp9", "vp8": "libvpx", "av1": "libsvtav1"}
_FORMATS = {"mkv": "matroska"}
_OPTIONS = {
    "hevc": {"preset": "ultrafast"},
    "vp9": {"cpu-used": "8"},
    "av1": {"preset": "12"},
}
_TICKS = 1000

os.environ.setdefault("SVT_LOG", "1")  # the AV1 encoder prints its settings otherwise


def clip(
    path=None,
    frames=12,
    fps=10,
    codec="h264",
    container=None,
    *,
    times=None,
    gop=None,
    pixel_format="yuv420p",
    colour=None,
    rotation=0,
    mirrored=False,
    first=None,
    options=None,
    muxer_options=None,
):
    """Write a video and return its path or, with no path, its bytes.

    `frames` is RGB arrays, or how many of `moving` to take. `container` is a suffix, by default the path's or mp4.
    `times` gives each frame's second, in place of `fps`. `colour` is a matrix and a range, such as ("ITU709", "JPEG").
    `rotation` is in degrees anticlockwise, and comes before mirroring. `first` puts "audio" or a "cover" before it.
    """
    frames = moving(frames) if isinstance(frames, int) else frames
    container = container or (Path(path).suffix[1:] if path else "mp4")
    target = str(path) if path else io.BytesIO()
    options = _OPTIONS.get(codec, {}) | (options or {})
    if codec == "hevc":
        options["x265-params"] = "log-level=none:pools=none:" + options.get("x265-params", "")
    with av.open(target, "w", format=_FORMATS.get(container, container), container_options=muxer_options) as output:
        others = {"audio": _audio, "cover": _cover}[first](output) if first else []
        stream = output.add_stream(
            ENCODERS.get(codec, codec), rate=Fraction(fps).limit_denominator(1001), options=options
        )
        encoder = stream.cctx
        encoder.height, encoder.width = frames[0].shape[:2]
        encoder.pix_fmt, encoder.thread_count = pixel_format, 1
        if gop:
            encoder.gop_size = gop
        if times is not None:
            encoder.time_base = Fraction(1, _TICKS)
        if rotation or mirrored:
            stream.set_display_rotation(rotation, hflip=mirrored)
        conversion = {"dst_colorspace": colour[0], "dst_color_range": colour[1]} if colour else {}
        for number, pixels in enumerate(frames):
            frame = av.VideoFrame.from_ndarray(np.ascontiguousarray(pixels), "rgb24")
            frame = frame.reformat(format=pixel_format, **conversion)
            if colour and not number:
                encoder.colorspace, encoder.color_range = frame.colorspace, frame.color_range
            frame.pts = number if times is None else round(times[number] * _TICKS)
            output.mux(stream.encode(frame))
        output.mux([*stream.encode(), *others])
    return Path(path) if path else target.getvalue()


def _audio(output):
    stream = output.add_stream("libopus" if output.format.name == "webm" else "aac", rate=48000, layout="mono")
    silence = av.AudioFrame.from_ndarray(np.zeros((1, 9600), np.float32), "fltp", "mono")
    silence.sample_rate, silence.pts = 48000, 0
    return [*stream.encode(silence), *stream.encode()]


def _cover(output):
    stream = output.add_stream("mjpeg")
    stream.cctx.width, stream.cctx.height, stream.cctx.pix_fmt = 32, 32, "yuvj420p"
    stream.disposition = av.stream.Disposition.attached_pic
    return [*stream.encode(av.VideoFrame.from_ndarray(np.zeros((32, 32, 3), np.uint8), "rgb24")), *stream.encode()]


def joined(*parts, container="mkv", shift=0.0, skip=0, muxer_options=None):
    """The clips' packets one after another, without the first `skip`, and `shift` seconds later.

    In an MP4, a negative shift becomes an edit list that hides the first frames.
    """
    target = io.BytesIO()
    with av.open(target, "w", format=_FORMATS.get(container, container), container_options=muxer_options) as output:
        for number, part in enumerate(parts):
            with av.open(io.BytesIO(part)) as source:
                original = source.streams.video[0]
                stream = output.streams[0] if number else output.add_stream_from_template(original)
                ticks = round(shift / original.time_base)
                for packet in [packet for packet in source.demux(original) if packet.size][0 if number else skip :]:
                    packet.pts, packet.dts, packet.stream = packet.pts + ticks, packet.dts + ticks, stream
                    if number and packet.is_keyframe and container == "mp4":
                        _announce(packet, original.cctx.extradata)
                    output.mux(packet)
                shift += source.duration / av.time_base
    return target.getvalue()


def _announce(packet, parameters):
    kind = av.packet.packet_sidedata_type_from_literal("new_extradata")
    side_data = av.packet.PacketSideData(kind, len(parameters))
    side_data.update(parameters)
    packet.set_sidedata(side_data)


def decoded(data):
    """Every frame as it is stored, from FFmpeg's plain decoding of the whole file."""
    with av.open(io.BytesIO(data)) as source:
        stream = next(s for s in source.streams.video if not s.disposition & av.stream.Disposition.attached_pic)
        size = {"width": stream.cctx.width, "height": stream.cctx.height}
        frames = list(source.decode(stream))
    for frame in frames:
        frame.chroma_location = 0
    return np.stack([frame.to_ndarray(format="rgb24", interpolation="BICUBIC", **size) for frame in frames])


def varieties():
    """What makes each kind of file that people have, by name."""
    open_gop = {"x264-params": "open-gop=1:scenecut=0:b-adapt=0"}
    open_hevc = {"x265-params": "open-gop=1:scenecut=0:b-adapt=0:bframes=3"}
    fragments = {"movflags": "frag_keyframe+empty_moov"}
    headers = {"x264-params": "repeat-headers=1"}

    def of(frames=30, gop=10, **settings):
        return lambda: clip(None, frames, gop=gop, **settings)

    pairs = "h264.mp4 h264.mov h264.mkv h264.avi hevc.mp4 hevc.mkv vp9.webm vp9.mp4 av1.mp4 av1.webm vp8.webm mpeg4.avi"
    return {name: of(codec=name.split(".")[0], container=name.split(".")[1]) for name in pairs.split()} | {
        "mjpeg": of(codec="mjpeg", container="avi", pixel_format="yuvj420p"),
        "prores": of(5, codec="prores", container="mov", pixel_format="yuv422p10le"),
        "open GOP": of(60, options=open_gop),
        "open GOP in MKV": of(60, container="mkv", options=open_gop),
        "open GOP in AVI": of(60, container="avi", options=open_gop),
        "open GOP in HEVC": of(codec="hevc", options=open_hevc),
        "temporal layers": of(codec="hevc", gop=30, options={"x265-params": "temporal-layers=3:bframes=3:b-adapt=0"}),
        "intra refresh": of(60, options={"x264-params": "intra-refresh=1:bframes=0"}),
        "MPEG-4 B-frames in AVI": of(codec="mpeg4", container="avi", options={"bf": "2"}),
        "fragmented": of(muxer_options=fragments),
        "live WebM": of(codec="vp9", container="webm", muxer_options={"live": "1"}),
        "variable rate": of(times=np.cumsum([0, *[0.03, 0.25, 0.04] * 10])),
        "NTSC rate": of(fps=30000 / 1001),
        "edit list": lambda: joined(clip(None, 30, gop=10), container="mp4", shift=-0.4),
        "late start": lambda: joined(clip(None, 30, gop=10), shift=5),
        "full range": of(colour=("ITU601", "JPEG")),
        "BT.709": of(colour=("ITU709", "MPEG")),
        "full-range BT.709 in VP9": of(codec="vp9", container="webm", colour=("ITU709", "JPEG")),
        "10 bits": of(codec="hevc", pixel_format="yuv420p10le", colour=("BT2020", "MPEG")),
        "odd size": of(moving(12, (75, 51)), codec="vp9", container="webm"),
        "unaligned size": of(moving(12, (90, 50))),
        "one frame": of(1),
        "one frame in MKV": of(1, container="mkv"),
        "audio first": of(first="audio"),
        "audio first in MKV": of(container="mkv", first="audio"),
        "audio first in AVI": of(container="avi", first="audio"),
        "cover art": of(first="cover"),
        "changing size": lambda: joined(
            clip(None, 10, options=headers), clip(None, moving(10, (128, 96)), options=headers)
        ),
    }
