"""A file's bytes, from a `data:` URL or from a file that is open."""

import binascii
from typing import Any
from urllib.parse import unquote_to_bytes

from visionbridge.errors import VisionBridgeError, summary

_URL_SAFE = bytes.maketrans(b"-_", b"+/")


def decode_data_url(url: str, name: str) -> bytes:
    """Its media type is passed over, since clients often write `image/jpeg` whatever the file is."""
    head, comma, rest = url.partition(",")
    try:
        if not comma:
            raise ValueError("it has no comma")
        data = unquote_to_bytes(rest)
        if not head.lower().endswith(";base64"):
            return data
        digits = data.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
        return binascii.a2b_base64(digits + b"=" * (-len(digits) % 4), strict_mode=True)
    except ValueError as error:
        raise VisionBridgeError(f"Cannot read {name}: it is not a valid data: URL ({summary(error)}).") from error


def read_open_file(file: Any, name: str) -> bytes:
    """From its start, as Pillow reads one. It is left open."""
    try:
        if getattr(file, "seekable", bool)():
            file.seek(0)
        data = file.read()
    except UnicodeError:
        data = ""
    except (OSError, ValueError) as error:
        raise VisionBridgeError(f"Cannot read {name}: {summary(error)}") from error
    if not isinstance(data, bytes | bytearray):
        raise VisionBridgeError(
            f"Cannot read {name}: it must be open in binary mode, and its `read` must not be async."
        )
    return bytes(data)
