"""Finds which of a TIFF's images are pages. Pillow counts thumbnails too, and ends a broken list without an error."""

import os
import struct
from typing import IO

MAX_PAGES = 50_000
_SIGNATURES = (
    b"II*\0",
    b"MM\0*",
    b"II+\0",
    b"MM\0+",
    b"MM*\0",
    b"II\0*",
)  # the last two are wrong, but Pillow reads them
_NEW_SUBFILE_TYPE, _THUMBNAIL_OR_MASK = 254, 0b101
_SUBFILE_TYPE, _THUMBNAIL = 255, 2
_INTEGERS = {1: "B", 3: "H", 4: "I", 16: "Q"}
_DAMAGED = "its list of pages is damaged or cut short, so pages may be missing"


def is_tiff(head: bytes) -> bool:
    return head.startswith(_SIGNATURES)


def page_frames(file: IO[bytes]) -> list[int]:
    """The frame that Pillow must seek to for each page. Thumbnails, a pyramid's levels and masks are not pages."""
    size = file.seek(0, os.SEEK_END)
    file.seek(0)
    head = file.read(4)
    order, is_big = "<" if head.startswith(b"II") else ">", b"+" in head
    count, entry, link = (
        struct.Struct(order + code) for code in (("Q", "HHQ8s", "Q") if is_big else ("H", "HHI4s", "I"))
    )
    unread = size

    def read(length: int) -> bytes:
        nonlocal unread
        unread -= length  # Directories do not overlap, so this also ends a list that leads back into itself.
        if unread < 0 or len(data := file.read(length)) < length:
            raise ValueError(_DAMAGED)
        return data

    file.seek(link.size)
    frames, seen = [], set[int]()
    while offset := link.unpack(read(link.size))[0]:
        if offset in seen or offset >= size:
            raise ValueError(_DAMAGED)
        if len(seen) == MAX_PAGES:
            raise ValueError(f"it has over {MAX_PAGES:,} pages, which is the limit. Split it")
        file.seek(offset)
        tags = {
            tag: struct.unpack_from(order + _INTEGERS[kind], value.ljust(8, b"\0"))[0]
            for tag, kind, _, value in entry.iter_unpack(read(entry.size * count.unpack(read(count.size))[0]))
            if tag in (_NEW_SUBFILE_TYPE, _SUBFILE_TYPE) and kind in _INTEGERS
        }
        if not tags.get(_NEW_SUBFILE_TYPE, 0) & _THUMBNAIL_OR_MASK and tags.get(_SUBFILE_TYPE) != _THUMBNAIL:
            frames.append(len(seen))
        seen.add(offset)
    return frames or list(range(len(seen))) or [0]
