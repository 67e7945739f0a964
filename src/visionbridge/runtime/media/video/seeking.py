"""Reads exactly the packets that are asked for, wherever the demuxer's own seeking lands."""

from collections.abc import Iterator
from contextlib import suppress
from itertools import chain
from typing import TYPE_CHECKING

from visionbridge.runtime.media.video.demuxing import Source, open_demuxer
from visionbridge.runtime.media.video.index import Index

if TYPE_CHECKING:
    from av import Packet

_CHANGED = "it changed while it was being read"


class PacketReader:
    """It belongs to one thread."""

    def __init__(self, source: Source, index: Index) -> None:
        self._source, self._index = source, index
        self._open()

    def _open(self) -> None:
        from av.stream import Discard

        self._demuxer = open_demuxer(self._source, self._index.container)
        self._stream = self._demuxer.streams[self._index.stream]
        for stream in self._demuxer.streams:
            if stream.index != self._index.stream:
                stream.discard = Discard.all
        self._is_at_start = True

    def close(self) -> None:
        self._demuxer.close()

    def read(self, start: int, last: int) -> Iterator[tuple[int, "Packet"]]:
        """Each packet from the keyframe `start` to `last`, with its number."""
        packets = self._from(start)
        for number in range(start, last + 1):
            packet = next(packets, None)
            if packet is None or packet.is_corrupt or packet.pos != self._index.packets.offsets[number]:
                raise ValueError(_CHANGED)
            yield number, packet

    def _from(self, start: int) -> Iterator["Packet"]:
        from av import FFmpegError

        offset, stamp = int(self._index.packets.offsets[start]), int(self._index.packets.stamps[start])
        # An MP4 may be searched by decoding times, and an edit list shifts them, so a miss is tried again earlier.
        for earlier in (start, max(start - 32, 0)) if start else ():
            self._is_at_start = False
            with suppress(FFmpegError):
                self._demuxer.seek(int(self._index.packets.stamps[earlier]), stream=self._stream)
                packets = self._rest()
                for packet in packets:
                    if packet.pos == offset and (packet.pts == stamp or not self._index.packets.has_pts):
                        return chain([packet], packets)
                    if (packet.pos or 0) >= offset:
                        break
        if not self._is_at_start:
            self.close()
            self._open()
        self._is_at_start = False
        packets = self._rest()
        for _ in range(start):
            next(packets, None)
        return packets

    def _rest(self) -> Iterator["Packet"]:
        return (packet for packet in self._demuxer.demux(self._stream) if packet.size)
