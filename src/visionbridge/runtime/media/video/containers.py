"""Tells a video's container from its first bytes."""

from typing import Literal

Container = Literal["mov", "matroska", "avi"]
"""FFmpeg's names for the only demuxers that are used. The first also reads MP4, and the second WebM."""

SUFFIXES = frozenset({".mp4", ".m4v", ".mov", ".3gp", ".mkv", ".webm", ".avi"})
HEAD_BYTES = 256

# HEIC, AVIF and Canon's raw photos are built of the same boxes as MP4.
_IMAGE_BRANDS = {
    *(b"heic", b"heix", b"heim", b"heis", b"hevc", b"hevx", b"hevm", b"hevs"),
    *(b"mif1", b"mif2", b"msf1", b"miaf", b"avif", b"avis", b"crx "),
}


def container_of(head: bytes) -> Container | None:
    first_box = head[4:8]
    if first_box == b"ftyp":
        end = min(int.from_bytes(head[:4]), HEAD_BYTES)
        brands = {head[at : at + 4] for at in (8, *range(16, end, 4))}
        return None if brands & _IMAGE_BRANDS else "mov"
    if first_box == b"mdat" or (first_box in (b"moov", b"wide", b"free", b"skip") and head[0] == 0):
        return "mov"  # older QuickTime files name no brand
    if head.startswith(b"\x1a\x45\xdf\xa3"):
        return "matroska"
    return "avi" if head.startswith(b"RIFF") and head[8:12] == b"AVI " else None


def is_video(head: bytes) -> bool:
    """Whether a file that starts with these bytes is MP4, MOV, MKV, WebM or AVI. The first 256 are enough."""
    return container_of(head) is not None
