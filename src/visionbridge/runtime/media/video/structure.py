"""Checks that a container's parts fit together, reading only their headers.

FFmpeg's demuxers take a cut for the end of the file, and step over damage to the next part that they recognise. Either
would give fewer frames without a word.
"""

from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from visionbridge.runtime.media.video import limits
from visionbridge.runtime.media.video.containers import Container
from visionbridge.runtime.media.video.demuxing import Source

CUT = "it is cut short"

_SAMPLES_PER_FRAME = 4  # how many samples all of an MP4's tracks may have, for each frame of the limit
_SEGMENT, _CLUSTER, _BLOCK_GROUP, _BLOCK, _SIMPLE_BLOCK = 0x18538067, 0x1F43B675, 0xA0, 0xA1, 0xA3
_EBML_HEADER = 0x1A45DFA3
# Beside its blocks, a cluster may hold its time, its place, the last one's size, silent tracks, padding and a checksum.
_CLUSTER_PARTS = {_BLOCK_GROUP, _SIMPLE_BLOCK, 0xE7, 0xA7, 0xAB, 0x5854, 0xEC, 0xBF}


class Counts(NamedTuple):
    """How many packets the structure shows each track to hold. Counts in headers are not trusted, and not used."""

    by_track: frozenset[int]
    may_be_edited: bool = False
    """An edit list may leave packets out or repeat them."""
    has_sound_times: bool = True
    """An MP4's tables of times agree with its packets. If not, the frames that seem edited out may just be lost."""


def check_structure(source: Source, container: Container) -> Counts:
    """Raise for a file that is cut or damaged."""
    if container == "mov":
        return _count_samples(source)
    return Counts(frozenset((_count_blocks(source) if container == "matroska" else _count_chunks(source)).values()))


def _damaged(at: int) -> ValueError:
    return ValueError(f"it is damaged at byte {at}")


def _boxes(source: Source, at: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """The type of each MP4 box, and where its content starts and ends. It stops at what cannot be a box."""
    while at + 8 <= end:
        head = source.read(at, 16)
        size, content = (
            (int.from_bytes(head[8:]), at + 16) if head[:4] == b"\0\0\0\1" else (int.from_bytes(head[:4]), at + 8)
        )
        stop = at + size if size else end
        if stop < content or min(head[4:8]) < 0x20:
            return
        yield head[4:8], content, stop
        at = stop


def _inside(source: Source, box: tuple[int, int], *path: bytes) -> list[tuple[int, int]]:
    """The boxes at the end of a path. Those on the way must be filled exactly by their own."""
    found, (reached, end) = [], box
    for kind, content, reached in _boxes(source, *box):
        if reached > end:
            raise _damaged(content)
        if kind == path[0]:
            found += _inside(source, (content, reached), *path[1:]) if path[1:] else [(content, reached)]
    if end - reached > 8:  # QuickTime may end a list with a few zeros
        raise _damaged(reached)
    return found


def _field(source: Source, box: tuple[int, int], offset: int, *path: bytes) -> int:
    return next((int.from_bytes(source.read(at + offset, 4)) for at, _ in _inside(source, box, *path)), 0)


def _count_samples(source: Source) -> Counts:
    """Cameras append data of their own after the last box. That is suspect only where a fragment could be."""
    samples: Counter[int] = Counter()
    has_index = has_fragments = is_edited = False
    agrees, reached = True, 0
    for kind, start, reached in _boxes(source, 0, source.size):
        if reached > source.size and kind in (b"moov", b"moof", b"mdat"):
            raise ValueError(CUT)
        if kind == b"moov" and not has_index:
            has_index, has_fragments = True, bool(_inside(source, (start, reached), b"mvex"))
            for track in _inside(source, (start, reached), b"trak"):
                is_long = _field(source, track, 0, b"tkhd") >> 24  # version 1 has 64-bit dates before the track's id
                count, is_consistent = _samples_of(source, track)
                samples[_field(source, track, 20 if is_long else 12, b"tkhd")] += count
                agrees &= is_consistent
                is_edited |= bool(_inside(source, track, b"edts"))
        elif kind == b"moof":
            runs = _inside(source, (start, reached), b"traf", b"trun")
            if not any(int.from_bytes(source.read(at + 4, 4)) for at, _ in runs):
                raise _damaged(start)
            for part in _inside(source, (start, reached), b"traf"):
                if (number := _field(source, part, 4, b"tfhd")) not in samples:
                    raise _damaged(part[0])
                samples[number] += sum(
                    int.from_bytes(source.read(at + 4, 4)) for at, _ in _inside(source, part, b"trun")
                )
    limits.check_length(samples.total() // _SAMPLES_PER_FRAME)  # FFmpeg would allocate for each of them as it opens
    if not has_index:
        raise ValueError(f"it has no index (the moov box), so {CUT} or its recording was not finished")
    if has_fragments and reached != source.size:
        raise ValueError(CUT) if reached + 8 > source.size else _damaged(reached)
    return Counts(frozenset(samples.values()), may_be_edited=is_edited and not has_fragments, has_sound_times=agrees)


def _samples_of(source: Source, track: tuple[int, int]) -> tuple[int, bool]:
    """How many entries FFmpeg's index will have for a track and, for video, whether its tables of times agree."""
    table, handler = (b"mdia", b"minf", b"stbl"), _field(source, track, 8, b"mdia", b"hdlr").to_bytes(4)
    if (
        handler == b"soun"
        and _field(source, track, 4, *table, b"stts") == _field(source, track, 12, *table, b"stts") == 1
    ):
        return 0, True  # uncompressed sound, which is indexed by the chunk
    count = _field(source, track, 8, *table, b"stsz") or _field(source, track, 8, *table, b"stz2")
    if handler != b"vide":
        return count, True
    limits.check_length(count)
    for start, end in _inside(source, track, b"mdia", b"minf", b"dinf", b"dref"):
        # The lowest flag of a data reference says that the data is in this file.
        if any(
            stop > at + 4 and not int.from_bytes(source.read(at, 4)) & 1
            for _, at, stop in _boxes(source, start + 8, end)
        ):
            raise ValueError("its frames are in another file, which is never opened")
    for start, end in _inside(source, track, *table, b"stsz"):
        sizes = source.read(start + 12, 4 * max(0, min((end - start) // 4 - 3, count)))
        if np.frombuffer(sizes, ">u4").max(initial=0) > source.size:  # FFmpeg would end the track there
            raise _damaged(start)
    for start, end in _inside(source, track, *table, b"stts") + _inside(source, track, *table, b"ctts"):
        pairs = source.read(start + 8, 8 * max(0, min((end - start) // 8 - 1, count)))
        if np.frombuffer(pairs, ">u4")[::2].sum() != count:
            return count, False
    return count, True


def _count_blocks(source: Source) -> Counter[int]:
    """Matroska's blocks, by track. A live recording leaves the sizes of its segment and clusters unknown."""
    blocks: Counter[int] = Counter()
    at, ends = 0, {0: source.size}  # where each element that has been entered ends, outermost first
    while at < source.size:
        head = source.read(at, 14)
        id_length = 9 - head[0].bit_length()
        if len(head) <= id_length:
            raise ValueError(CUT)
        size_length = 9 - head[id_length].bit_length()
        if id_length > 4 or size_length > 8:
            raise _damaged(at)
        kind, length, unknown = int.from_bytes(head[:id_length]), id_length + size_length, (1 << 7 * size_length) - 1
        size = int.from_bytes(head[id_length:length]) & unknown
        is_open = size == unknown and kind in (_SEGMENT, _CLUSTER)
        end = at + length + (0 if is_open else size)
        if end > source.size:
            raise ValueError(CUT)
        is_known = id_length == 4 or kind in _CLUSTER_PARTS or _BLOCK_GROUP in ends
        if end > min(ends.values()) or not is_known:
            raise _damaged(at)
        if kind == _EBML_HEADER and at:
            raise ValueError("it is several files joined end to end")
        if kind in (_BLOCK, _SIMPLE_BLOCK) and size:
            blocks[head[length]] += 1
        if kind in (_SEGMENT, _CLUSTER, _BLOCK_GROUP):
            ends |= {} if is_open else {kind: end}
            end = at + length
        at = end
        if at == ends.get(_SEGMENT) and source.read(at, 4) != _EBML_HEADER.to_bytes(4):
            break
        ends = {kind: end for kind, end in ends.items() if end > at}
    return blocks


def _count_chunks(source: Source) -> Counter[int]:
    """AVI's chunks of video, by stream. An empty one only says that the frame before it lasts longer."""
    chunks: Counter[int] = Counter()
    at = end = 0
    while at < source.size:
        head = source.read(at, 8)
        kind, size = head[:4], int.from_bytes(head[4:], "little")
        if kind == b"RIFF":  # a file over 1 GB has several, and one written to a pipe has no size
            end = source.size if size in (0, 0xFFFFFFFF) else at + 8 + size
        elif at >= end:
            break
        if len(head) < 8 or end > source.size:
            raise ValueError(CUT)
        if kind in (b"RIFF", b"LIST"):
            at += 12
            continue
        if not kind.replace(b" ", b"").isalnum():
            raise _damaged(at)
        if at + 8 + size > end:
            raise ValueError(CUT) if end == source.size else _damaged(at)
        if size and kind[:2].isdigit() and kind[2:] in (b"dc", b"db"):
            chunks[int(kind[:2])] += 1
        at += 8 + size + size % 2
    return chunks
