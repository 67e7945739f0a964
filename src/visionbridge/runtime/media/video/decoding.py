"""Decodes the wanted frames of a run, and refuses any that damage may have reached."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import TYPE_CHECKING, cast

import numpy as np

from visionbridge.runtime.media.video import limits
from visionbridge.runtime.media.video.bitstream import Bitstream
from visionbridge.runtime.media.video.demuxing import Source
from visionbridge.runtime.media.video.index import Index
from visionbridge.runtime.media.video.pixels import Converter
from visionbridge.runtime.media.video.runs import MOST_REORDERED, Run
from visionbridge.runtime.media.video.seeking import PacketReader

if TYPE_CHECKING:
    from av import Packet, VideoCodecContext, VideoFrame

_FURTHEST_BACK = 63  # keyframes
_MOST_HELD = 4 * MOST_REORDERED  # frames, which only a lost one can cause


class RunDecoder:
    """It belongs to one thread, and gives up with `InterruptedError` once `stop` is set."""

    def __init__(self, source: Source, index: Index, threads: int, stop: threading.Event) -> None:
        self._index, self._threads, self._stop = index, threads, stop
        self._reader = PacketReader(source, index)
        self._converter = Converter(index.stored_size, index.turn)
        self._codec: VideoCodecContext | None = None

    def close(self) -> None:
        self._reader.close()
        self._codec = None

    def decode(self, run: Run) -> Iterator[np.ndarray]:
        """Some keyframes are not enough by themselves, as with intra refresh. Then it starts again further back."""
        keys = np.flatnonzero(self._index.packets.is_key[: run.start + 1])
        run = self._without_surplus(run) if self._index.is_counted else run
        # Counting must see the B-frames that follow an open GOP's keyframe, and those need the GOP before.
        done, back = 0, int(self._index.is_counted and len(keys) > 1 and not self._is_closed(run.start))
        while True:
            start = int(keys[max(len(keys) - 1 - back, 0)])
            for frame in self._wanted(run._replace(wanted=run.wanted[done:]), start):
                yield self._converter.to_rgb(frame)
                done += 1
            if done == len(run.wanted):
                return
            if start == keys[0] or back >= _FURTHEST_BACK:
                raise self._damaged(run.wanted[done])
            back = 2 * back + 1

    def _without_surplus(self, run: Run) -> Run:
        """A counted run goes past its last frame in case of reordering, which never crosses an IDR frame."""
        beyond = run.wanted[-1] + 1
        keys = beyond + np.flatnonzero(self._index.packets.is_key[beyond : run.last + 1])
        return run._replace(last=int(keys[0]) - 1) if len(keys) and self._is_closed(int(keys[0])) else run

    def _is_closed(self, keyframe: int) -> bool:
        _, packet = next(self._reader.read(keyframe, keyframe))
        return Bitstream(self._index.decoder, self._parameters(keyframe)).is_closed(memoryview(packet))

    def _wanted(self, run: Run, start: int) -> Iterator["VideoFrame"]:
        """The wanted frames, up to the first that the decoder does not give or that follows a lost one.

        A B-frame comes out before a frame that it was predicted from, and damage is reported only on the latter. So a
        frame is held until all that were decoded before it have come out.
        """
        is_counted = self._index.is_counted
        margin = MOST_REORDERED if is_counted else 0
        wanted, waiting = set(run.wanted), deque(run.wanted)
        held: dict[int, VideoFrame] = {}
        inside: set[int] = set()  # the packets whose frames have yet to come out
        counted, has_begun = run.start, False
        for sent, frames in self._decoded(run, start, inside):
            for frame in frames:
                number = cast(int, self._checked(frame).pts)
                if not has_begun:  # a decoder gives no frames until it has recovered from a start that is not clean
                    inside -= {earlier for earlier in inside if earlier < number}
                    has_begun = True
                inside.discard(number)
                if is_counted and number >= run.start:
                    number, counted = counted, counted + 1
                if number in wanted:
                    held[number] = frame
            settled = min(inside, default=sent + 1)
            while waiting and waiting[0] in held and min(waiting[0] + margin, run.last) < settled:
                yield held.pop(waiting.popleft())
            if len(held) > _MOST_HELD:
                return

    def _decoded(self, run: Run, start: int, inside: set[int]) -> Iterator[tuple[int, list["VideoFrame"]]]:
        """Each packet's number as it is sent, and the frames that come out then. A frame's `pts` is its packet's."""
        from av import FFmpegError

        index, stamps = self._index, self._index.packets.stamps
        codec, bitstream = self._fresh_codec(start), Bitstream(index.decoder, self._parameters(start))
        wanted = range(run.start, run.last + 1) if index.is_counted else set(run.wanted)
        number = start
        try:
            for number, packet in self._reader.read(start, run.last):
                if self._stop.is_set():
                    raise InterruptedError
                if number in index.packets.parameters:
                    bitstream = Bitstream(index.decoder, index.packets.parameters[number])
                elif number not in wanted and (
                    stamps[number] < stamps[start]  # it belongs to the GOP before
                    or bitstream.is_unreferenced(memoryview(packet))
                ):
                    continue
                if bitstream.has_hole(memoryview(packet)):
                    raise self._damaged(number)
                is_frameless = index.decoder == "vp8" and index.packets.is_hidden[number]
                if not is_frameless and (number >= run.start or not index.is_counted):
                    inside.add(number)
                yield number, codec.decode(_numbered(packet, number))
            yield run.last, codec.decode(None)
        except FFmpegError as error:
            raise self._damaged(number) from error

    def _checked(self, frame: "VideoFrame") -> "VideoFrame":
        if frame.is_corrupt or frame.decode_error_flags:
            raise self._damaged(frame.pts or 0)
        return frame

    def _damaged(self, packet: int) -> ValueError:
        stamps = self._index.packets.stamps
        frame = min(np.searchsorted(stamps[self._index.shown], stamps[packet]), len(self._index.times) - 1)
        return ValueError(f"it is damaged near {self._index.times[frame]:.2f} s, or its frames grow too large there")

    def _parameters(self, packet: int) -> bytes:
        parameters = self._index.packets.parameters
        return parameters[max(number for number in parameters if number <= packet)]

    def _fresh_codec(self, start: int) -> "VideoCodecContext":
        """The last run's decoder is used again where it can be, since it has its frames' memory already."""
        from av import CodecContext

        index = self._index
        if self._codec is not None and len(index.packets.parameters) == 1:
            self._codec.flush_buffers()
            return self._codec
        codec = self._codec = cast("VideoCodecContext", CodecContext.create(index.decoder, "r"))
        codec.extradata = self._parameters(start) or None
        codec.width, codec.height = index.stored_size
        codec.colorspace, codec.color_range = index.colour
        codec.thread_type, codec.thread_count = "FRAME", self._threads
        # H.264's decoder marks the frames that it conceals. If strict, it would also refuse to start in an open GOP.
        strictness = "crccheck" if index.decoder == "h264" else "crccheck+explode"
        codec.options = {"err_detect": strictness, "max_pixels": str(limits.most_pixels(*index.stored_size))}
        return codec


def _numbered(packet: "Packet", number: int) -> "Packet":
    from av import Packet

    if packet.is_discard:  # FFmpeg would drop its frame, and with it any report of damage
        original, packet = packet, Packet(packet.size)
        packet.update(original)
        for side_data in original.iter_sidedata():
            packet.set_sidedata(side_data)
    packet.pts = packet.dts = number
    return packet
