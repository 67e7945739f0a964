"""Limits on what a plan makes on the way to its tiles. An image is refused from its size, before any of that is made.

Resizing goes horizontally first, as the processors' does, so a very narrow image grows wide while it is still tall.
"""

from collections.abc import Iterator

from visionbridge.errors import VisionBridgeError
from visionbridge.geometry.plans import Pad, PreprocessingPlan, Resize, Restart

LONGEST_EDGE = 4_000_000
"""The resampling weights grow with it."""
MOST_PIXELS = 400_000_000
"""At any step. The GPU's kernels count bytes in int32."""
_FREE_PIXELS, _GROWTH = 64_000_000, 4
"""Halfway through a resize there may be this many pixels, or this many times as many as before or after it."""


def check_plan(plan: PreprocessingPlan, width: int, height: int) -> PreprocessingPlan:
    if max(width, height) > LONGEST_EDGE:
        raise _too_long(width, height, f"an edge may have up to {LONGEST_EDGE:,} pixels")
    for pixels, limit in _sizes(plan, width, height):
        if pixels > limit:
            cause = f"preparing it would take {pixels // 10**6:,} megapixels, and the limit is {limit // 10**6}"
            raise _too_long(width, height, cause)
    return plan


def pixels_made(plan: PreprocessingPlan, width: int, height: int) -> int:
    """The most that following the plan holds at once, beside the image and its tiles: a step's input and output."""
    sizes = [0, *(pixels for pixels, _ in _sizes(plan, width, height)), 0]
    return max(map(sum, zip(sizes, sizes[1:], sizes[2:], strict=False)), default=0)


def _sizes(plan: PreprocessingPlan, width: int, height: int) -> Iterator[tuple[int, int]]:
    """The pixels of each image that is made, and their limit."""
    size = width, height
    for step in plan.steps:
        if isinstance(step, Resize):
            ends = max(size[0] * size[1], step.x.kept * step.y.kept)
            yield step.x.kept * size[1], min(max(_FREE_PIXELS, _GROWTH * ends), MOST_PIXELS)
            size = step.x.kept, step.y.kept
            yield size[0] * size[1], MOST_PIXELS
        elif isinstance(step, Pad):
            size = step.size
            yield size[0] * size[1], MOST_PIXELS
        elif isinstance(step, Restart):
            left, top, right, bottom = step.box or (0, 0, width, height)
            size = right - left, bottom - top


def _too_long(width: int, height: int, cause: str) -> VisionBridgeError:
    return VisionBridgeError(f"A {width} x {height} image is too long for this model: {cause}. Crop it.")
