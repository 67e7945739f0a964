"""The longest and largest video that is read."""

MAX_SECONDS = 24 * 3600
MAX_FRAMES = 3_000_000
MAX_PIXELS = 36_000_000
"""In one frame. 8K has 35.4 million."""

_FULL_HD = 1920 * 1080


def check_length(frames: int, seconds: float = 0) -> None:
    if frames > MAX_FRAMES:
        raise ValueError(f"it has more than {MAX_FRAMES:,} frames, which is the limit")
    if seconds > MAX_SECONDS:
        raise ValueError(f"it lasts more than {MAX_SECONDS // 3600} hours, which is the limit")


def check_size(width: int, height: int) -> None:
    if width * height > MAX_PIXELS:
        raise ValueError(
            f"its frames have {width} x {height} pixels, and the limit is {MAX_PIXELS // 10**6} megapixels"
        )


def most_pixels(width: int, height: int) -> int:
    """How large the frames may grow in a video that starts at this size, with room for a decoder's padding."""
    allowed = min(max(4 * width * height, _FULL_HD), MAX_PIXELS)
    return allowed + allowed // 8
