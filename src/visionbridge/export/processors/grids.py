"""The settings of image processors that cut an image into a grid of tiles of one size, as GOT-OCR2's does."""

from transformers import BaseImageProcessor

from visionbridge.export.processors.settings import filter_of, require_settings, size_of, unsupported
from visionbridge.geometry import ClosestRatio
from visionbridge.records import Size


def tile_of(images: BaseImageProcessor) -> Size:
    require_settings(images, do_resize=True)
    if set(size := size_of(images.size)) != {"width", "height"}:
        raise unsupported("size", size)
    return size["width"], size["height"]


def closest_ratio(images: BaseImageProcessor, crop: bool) -> ClosestRatio:
    """Without `crop`, each image is one tile."""
    fewest, most = (images.min_patches, images.max_patches) if crop else (1, 1)
    if not 1 <= fewest <= most:
        raise unsupported("min_patches", fewest)
    return ClosestRatio(tile_of(images), filter_of(images), fewest, most)
