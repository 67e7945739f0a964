"""Synthetic images, made from a seed, for checks that must need no files."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

USUAL_QUESTION = "What does this image show?"
"""What a tower that reads the question is given in checks."""


def scene(width: int, height: int, seed: int) -> Image.Image:
    """Something between a photo and a screenshot: detail at every scale, with hard-edged shapes and text."""
    random = np.random.default_rng(seed)

    def colour() -> tuple[int, ...]:
        return tuple(np.clip(random.integers(20, 236) + random.integers(-70, 70, 3), 0, 255).tolist())

    def noise(blobs: int) -> Image.Image:
        shape = max(blobs * height // longer, 1), max(blobs * width // longer, 1)
        levels = random.integers(30, 226, (*shape, 1)) + random.integers(-30, 30, (*shape, 3))
        return Image.fromarray(levels.astype(np.uint8)).resize((width, height), Image.Resampling.BICUBIC)

    longer = max(width, height)
    image = noise(4)
    draw = ImageDraw.Draw(image)
    for index in range(24):
        left, top = random.integers(width), random.integers(height)
        box = left, top, left + random.integers(1, longer // 4 + 2), top + random.integers(1, longer // 4 + 2)
        (draw.ellipse if index % 2 else draw.rectangle)(list(map(int, box)), fill=colour())
    image = image.filter(ImageFilter.BoxBlur(1))
    for blobs, share in (16, 0.25), (longer // 12 + 1, 0.15), (longer // 2 + 1, 0.08):
        image = Image.blend(image, noise(blobs), share)
    draw = ImageDraw.Draw(image)
    for _ in range(12):
        place = int(random.integers(width)), int(random.integers(height))
        draw.text(place, f"Total {random.integers(10**5)}", fill=colour(), font_size=longer // 40 + 8)
    return image


def extreme_tiles(width: int, height: int) -> np.ndarray:
    """`[tiles, height, width, 3]`, of the kinds that have driven towers' activations past FP16's range."""
    y, x = np.mgrid[:height, :width]
    greys = [np.zeros_like(x), np.ones_like(x), *((x // side + y // side) % 2 for side in (1, 14, 56))]
    noise = np.random.default_rng(0).integers(0, 2, (height, width, 3))
    return (np.stack([*(np.dstack([grey] * 3) for grey in greys), noise]) * 255).astype(np.uint8)
