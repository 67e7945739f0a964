"""Converts between images and a tower's inputs. An item is one entry of a batch: a tile, or a whole picture."""

from collections.abc import Sequence

import numpy as np
from PIL import Image

from visionbridge.bundle.batches import Batch
from visionbridge.geometry import Geometry, plan_image
from visionbridge.geometry.plans import PreprocessingPlan
from visionbridge.runtime.batching import BatchKey, split_items
from visionbridge.runtime.media.tiling import make_tiles


def our_items(geometry: Geometry, image: Image.Image, instruction: tuple[int, ...] | None = None) -> list[Batch]:
    """What the runtime makes of an image, one item to a batch."""
    return planned_items(geometry, image, plan_image(geometry, *image.size), instruction)


def planned_items(
    geometry: Geometry, image: Image.Image, plan: PreprocessingPlan, instruction: tuple[int, ...] | None = None
) -> list[Batch]:
    batches = (key.batch(geometry, items) for key, items in split_items(plan, make_tiles(image, plan), instruction))
    return [item for batch in batches for item in batch.singles()]


def grid_batch(geometry: Geometry, pictures: np.ndarray) -> Batch:
    """`[items, height, width, 3]` as merged patches. What is left over at the edges is dropped."""
    width, height = geometry.tile
    rows, columns = pictures.shape[1] // height, pictures.shape[2] // width
    merged_patches = (
        pictures[:, : rows * height, : columns * width].reshape(-1, rows, height, columns, width, 3).swapaxes(2, 3)
    )
    return BatchKey((rows, columns)).batch(geometry, merged_patches.reshape(-1, rows * columns, height, width, 3))


def grid_of(item: Batch) -> tuple[int, int] | None:
    """The rows and columns of a picture's merged patches. None for a tile."""
    if "cells" not in item.tables:
        return None
    rows, columns = (item.tables["cells"][-1] + 1).tolist()
    return rows, columns


def one_item(geometry: Geometry, frames: np.ndarray) -> Batch:
    """`[frames, height, width, 3]` as the merged patches of one picture, or of one pair of frames."""
    batch = grid_batch(geometry, frames)
    return Batch(batch.items.reshape(1, -1, *batch.items.shape[2:]), batch.tables)


def frames_of(item: Batch) -> np.ndarray:
    """One item as `[frames, height, width, 3]`. Only a pair has more than one."""
    if (grid := grid_of(item)) is None:
        return item.items[:1]
    height, width = item.items.shape[2:4]
    patches = item.items.reshape(-1, *grid, height, width, 3)
    return patches.swapaxes(2, 3).reshape(-1, grid[0] * height, grid[1] * width, 3)


def picture_of(item: Batch) -> np.ndarray:
    """One item, or a pair's first frame, as `[height, width, 3]`."""
    return frames_of(item)[0]


def centre_of(item: Batch, geometry: Geometry, rows: int, columns: int) -> Batch:
    """At most this many merged patches from the middle of a picture, or of a pair.

    A tile is left whole, and so is a picture for a tower that takes only certain sizes.
    """
    if grid_of(item) is None or not geometry.takes_any_grid:
        return item
    frames, height, width = frames_of(item), rows * geometry.tile[1], columns * geometry.tile[0]
    top, left = max(frames.shape[1] - height, 0) // 2, max(frames.shape[2] - width, 0) // 2
    return one_item(geometry, frames[:, top : top + height, left : left + width])


def tiles_of(items: Sequence[Batch]) -> np.ndarray:
    """The items' pixels, in the form that `make_tiles` gives."""
    return np.concatenate([item.items.reshape(-1, *item.items.shape[-3:]) for item in items])


def together(items: Sequence[Batch]) -> Batch:
    """Items that share their tables, as one batch."""
    return Batch(np.concatenate([item.items for item in items]), items[0].tables)
