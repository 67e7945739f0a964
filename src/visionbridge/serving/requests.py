"""From the parts of an HTTP request to image requests. Nothing that a client sends is ever taken as a path or a URL."""

from collections.abc import Mapping

from python_multipart import MultipartParser
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header

from visionbridge.errors import VisionBridgeError, summary
from visionbridge.runtime import Bridge
from visionbridge.runtime.media.video.clips import with_frames
from visionbridge.runtime.storage.dtypes import Dtype, parse_dtype
from visionbridge.runtime.video_requests import Request, count_images, read_request

MOST_IMAGES = 64
_OF_FRAMES = "fps", "frames", "start", "end"
SETTINGS = {
    "max_tokens": ("integer", "The most tokens that one image or video may have."),
    "reduction": ("string", "How max_tokens is met: resize, average, max or select."),
    "prompt": ("string", "For a model whose embeddings depend on it."),
    "fps": ("number", "A video's frames for each second."),
    "frames": ("integer", "A video's frames in all."),
    "start": ("number", "Where to start in a video, in seconds."),
    "end": ("number", "Where to end in a video, in seconds."),
    "dtype": ("string", "Of the reply: float32, float16 or bfloat16."),
    "together": ("boolean", "The images share one prompt, which changes some models' tiling."),
}


class Refusal(VisionBridgeError):
    def __init__(self, status: int, message: str, code: str | None = None, param: str | None = None) -> None:
        """`code` and `param` are for OpenAI's form of an error."""
        super().__init__(message)
        self.status, self.code, self.param = status, code, param


def read_encode_request(
    bridge: Bridge, content_type: str, body: bytes, query: Mapping[str, str]
) -> tuple[list[Request], Dtype]:
    """The images of a request to `/v1/encode`, and the dtype of its reply."""
    images, settings = [body], dict(query)
    if content_type.lower().startswith("multipart/"):
        images, fields = _parts(content_type, body)
        settings |= fields
    if unknown := sorted(set(settings) - set(SETTINGS)):
        raise VisionBridgeError(
            f"Unknown setting {unknown[0][:40]!r}. Send each image as a file; the settings are {', '.join(SETTINGS)}."
        )
    if not images or not body:
        raise VisionBridgeError("The request has no image. Send one as the body, or several as multipart files.")
    budget, together = settings.get("max_tokens"), settings.get("together", "false").lower()
    if budget is not None and not (budget.isascii() and budget.isdigit() and len(budget) < 10):
        raise VisionBridgeError("max_tokens must be a whole number.")
    if together not in ("true", "false"):
        raise VisionBridgeError("together must be true or false.")
    options = bridge.options(
        None if budget is None else int(budget),
        settings.get("reduction", "resize"),
        settings.get("prompt"),
        together == "true" and count_images(images, bridge.manifest) > 1,
    )
    try:
        frames = {name: (int if name == "frames" else float)(settings[name]) for name in _OF_FRAMES if name in settings}
    except ValueError as error:
        raise VisionBridgeError("fps, start and end must be numbers, and frames a whole number.") from error
    dtype, given = parse_dtype(settings.get("dtype", "float32")), [with_frames(file, frames) for file in images]
    return [read_request(one, f"image {index}", bridge.manifest, options) for index, one in enumerate(given)], dtype


def _parts(content_type: str, body: bytes) -> tuple[list[bytes], dict[str, str]]:
    """In memory: Starlette's parser would put large parts on disk, and lose an unfinished one without a word."""
    parts: list[tuple[bytearray, bytearray]] = []
    ended = []

    def begin() -> None:
        if len(parts) == MOST_IMAGES + len(SETTINGS):
            raise Refusal(413, f"A request may have {MOST_IMAGES} images.")
        parts.append((bytearray(), bytearray()))

    try:
        parser = MultipartParser(
            parse_options_header(content_type)[1][b"boundary"],
            {
                "on_part_begin": begin,
                "on_header_value": lambda data, start, end: parts[-1][0].extend(data[start:end]),
                "on_header_end": lambda: parts[-1][0].extend(b"\n"),
                "on_part_data": lambda data, start, end: parts[-1][1].extend(data[start:end]),
                "on_end": lambda: ended.append(True),
            },
        )
        parser.write(body)
        images, fields = [], {}
        for headers, data in parts:
            line = next((line for line in bytes(headers).splitlines() if line.lower().startswith(b"form-data")), b"")
            named = parse_options_header(line)[1]
            if b"filename" in named or (name := named.get(b"name", b"").decode()) not in SETTINGS:
                images.append(bytes(data))
            else:
                fields[name] = data.decode()
    except (KeyError, FormParserError, ValueError) as error:
        raise VisionBridgeError(f"The multipart body is not valid: {summary(error)}") from error
    if not ended:
        raise VisionBridgeError("The multipart body ends before its last boundary.")
    if len(images) > MOST_IMAGES:
        raise Refusal(413, f"A request may have {MOST_IMAGES} images.")
    return images, fields
