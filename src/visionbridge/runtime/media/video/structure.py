"""Checks that a container's parts fit together, reading only their headers.

FFmpeg's demuxers take a cut for the end of the file, and step over damage to the next part that they recognise. Either
would give fewer frames without a word.
"""

from collections import Counter
from collections.abc import Iterator

from visionbridge.runtime.media.video import limits
from visionbridge.runtime.media.video.containers import Container
from visionbridge.runtime.media.video.demuxing import Source

CUT = "it is cut short"

_SAMPLES_PER_FRAME = 4  # how many samples all of an MP4's tracks may have, for each frame of the limit
_SEGMENT, _CLUSTER, _BLOCK_GROUP, _BLOCK, _SIMPLE_BLOCK = 0x18538067, 0x1F43B675, 0xA0, 0xA1, 0xA3
_EBML_HEADER = 0x1A45DFA3


def check_structure(source: Source, container: Container) -> set[int] | None:
    """Raise for a cut or damaged file. Return the numbers of packets that its tracks hold, where the walk shows them."""
    if container == "mov":
        _check_boxes(source)
        return None
    return set((_count_blocks(source) if container == "matroska" else _count_chunks(source)).values())


def _damaged(at: int) -> ValueError:
    return ValueError(f"it is damaged at byte {at}")


def _boxes(source: Source, at: int, end: int) -> Iterator[tuple[bytes, int, int]]:
    """The type of each MP4 box, and where its content starts and ends. It stops at what cannot be a box."""
    while at + 8 <= end:
        head = source.read(at, 16)
        size, content = (int.from_bytes(head[8:]), at + 16) if head[:4] == b"\0\0\0\1" else (int.from_bytes(head[:4]), at + 8)
        stop = at + size if size else end
        if stop < content or min(head[4:8]) < 0x20:
            return
        yield head[4:8], content, stop
        at = stop


def _inside(source: Source, start: int, end: int, *path: bytes) -> Iterator[tuple[int, int]]:
    for kind, content, stop in _boxes(source, start, min(end, source.size)):
        if kind == path[0]:
            yield from _inside(source, content, stop, *path[1:]) if path[1:] else [(content, stop)]


def _check_boxes(source: Source) -> None:
    """Cameras append data of their own after the last box. That is suspect only where a fragment could be."""
    has_index, has_fragments, samples, reached = False, False, 0, 0
    for kind, start, reached in _boxes(source, 0, source.size):
        if reached > source.size and kind in (b"moov", b"moof", b"mdat"):
            raise ValueError(CUT)
        if kind == b"moov":
            has_index = True
            has_fragments |= any(_inside(source, start, reached, b"mvex"))
            samples += sum(_samples(source, *media) for media in _inside(source, start, reached, b"trak", b"mdia"))
        elif kind == b"moof":
            runs = _inside(source, start, reached, b"traf", b"trun")
            samples += sum(int.from_bytes(source.read(at + 4, 4)) for at, _ in runs)
        limits.check_length(samples // _SAMPLES_PER_FRAME)  # FFmpeg would allocate for each of them as it opens
    if not has_index:
        raise ValueError(f"it has no index (the moov box), so {CUT} or its recording was not finished")
    if has_fragments and reached != source.size:
        raise ValueError(CUT) if reached + 8 > source.size else _damaged(reached)


def _samples(source: Source, start: int, end: int) -> int:
    """How many entries FFmpeg's index will have for a track."""

    def field(offset: int, *path: bytes) -> bytes:
        return next((source.read(at + offset, 4) for at, _ in _inside(source, start, end, *path)), b"")

    table, handler = (b"minf", b"stbl"), field(8, b"hdlr")
    if handler == b"soun" and field(4, *table, b"stts") == field(12, *table, b"stts") == b"\0\0\0\1":
        return 0  # uncompressed sound, which is indexed by the chunk
    count = int.from_bytes(field(8, *table, b"stsz") or field(8, *table, b"stz2"))
    if handler == b"vide":
        limits.check_length(count)
    return count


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
        if end > min(ends.values()):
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
