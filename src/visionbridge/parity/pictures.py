"""The JPEGs that a page shows: what the tower saw."""

import io
from collections.abc import Sequence

import numpy as np
from PIL import Image

from visionbridge.bundle.batches import Batch
from visionbridge.export.checks.items import picture_of
from visionbridge.geometry.plans import PreprocessingPlan

_PICTURE_SIDE = 640


def image_pictures(items: Sequence[Batch], plan: PreprocessingPlan, size: tuple[int, int]) -> list[bytes]:
    """The grid of tiles in the image's proportions, if there is one, and the last item if it is not one of them."""
    *tiles, last = (Image.fromarray(picture_of(item)) for item in items)
    pictures, (down, across) = [last], plan.grid
    if plan.views and len(items) == down * across:
        tiles, pictures = [*tiles, last], []
    if len(tiles) == down * across > 0:
        edges = size if plan.unpadding is None else (across, down)
        width, height = (max(round(edge * _PICTURE_SIDE / max(edges)), _PICTURE_SIDE // 8) for edge in edges)
        parts = [np.asarray(tile.resize((-(-width // across), -(-height // down)))) for tile in tiles]
        mosaic = np.vstack([np.hstack(parts[start : start + across]) for start in range(0, len(parts), across)])
        pictures.insert(0, Image.fromarray(mosaic))
    return list(map(small_jpeg, pictures))


def small_jpeg(picture: Image.Image) -> bytes:
    picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
    picture.save(file := io.BytesIO(), "JPEG", quality=75)
    return file.getvalue()
