"""A bounded sample of the user's images or features, to calibrate on."""

import hashlib
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.folder import PathLike
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.export.checks.items import centre_of, our_items, picture_of
from visionbridge.geometry import Geometry
from visionbridge.runtime.media.folders import find_images
from visionbridge.runtime.media.images import load_image

_FEWEST_IMAGES = 8
_MOST_IMAGES, _MOST_OPENED = 32, 256
_TILES_PER_IMAGE = 2
_PICTURE_EDGE = 448  # for a tower that takes any size
_SET_ASIDE = 4  # one image in this many
_BLANK_LEVELS = 2.0


@dataclass(frozen=True)
class Calibration:
    """Single items, from different images."""

    fitting: list[Batch]
    held_out: list[Batch]
    held_out_files: list[Path] = field(default_factory=list)


def sample_items(folder: PathLike, geometry: Geometry, instruction: tuple[int, ...] | None = None) -> Calibration:
    if not Path(folder).is_dir():
        raise VisionBridgeError(f"The calibration folder {folder} does not exist.")
    random, paths = np.random.default_rng(0), find_images([folder])
    images: dict[bytes, list[Batch]] = {}
    files: dict[bytes, Path] = {}
    for index in random.permutation(len(paths))[:_MOST_OPENED]:
        image = load_image(paths[index])
        try:
            items = our_items(geometry, image, instruction)
        except VisionBridgeError as error:
            raise VisionBridgeError(f"Cannot calibrate on {paths[index]}. {error}") from error
        if geometry.is_native:
            small = image.resize(
                [max(edge * _PICTURE_EDGE // max(image.size), _PICTURE_EDGE // 8) for edge in image.size]
            )
            edge = _PICTURE_EDGE // geometry.tile[0]
            items = [centre_of(item, geometry, edge, edge) for item in (items[0], our_items(geometry, small)[-1])]
        # The whole image, which is the last item, and then parts of it.
        ordered = [items[i] for i in (-1, *random.permutation(len(items) - 1))]
        if varied := [item for item in ordered if picture_of(item)[::2, ::2].std((0, 1)).max() > _BLANK_LEVELS]:
            digest = hashlib.sha256(items[-1].items.tobytes()).digest()
            # Copies, or each would keep all of its image's tiles in memory.
            images[digest], files[digest] = [x[[0]] for x in varied[:_TILES_PER_IMAGE]], paths[index]
        if len(images) == _MOST_IMAGES:
            break
    if len(images) < _FEWEST_IMAGES:
        raise VisionBridgeError(
            f"Calibration needs at least {_FEWEST_IMAGES} different images that are not blank, and {folder} has "
            f"{len(images)} such among {min(len(paths), _MOST_OPENED)}."
        )
    return replace(_split(list(images.values())), held_out_files=list(files.values())[::_SET_ASIDE])


def sample_features(source: PathLike, width: int) -> Calibration:
    """From `.npy` files of `[images, tokens, width]` or `[tokens, width]`."""
    files = sorted(Path(source).glob("[!.]*.npy")) if Path(source).is_dir() else [Path(source)]
    random, found = np.random.default_rng(0), []
    for file in [files[index] for index in random.permutation(len(files))[:_MOST_OPENED]]:
        try:
            features = np.load(file, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise VisionBridgeError(f"Cannot read {file} as a .npy file: {summary(error)}") from error
        if getattr(features, "ndim", 0) not in (2, 3) or features.dtype.kind != "f" or features.shape[-1] != width:
            raise VisionBridgeError(f"{file} must hold floats of shape [images, tokens, {width}].")
        features = features.reshape(-1, *features.shape[-2:])
        for index in random.permutation(len(features))[: -(-2 * _MOST_IMAGES // len(files))]:
            found.append(np.array(features[index : index + 1], np.float32))
            if not np.isfinite(found[-1]).all():
                raise VisionBridgeError(f"{file} holds NaN or infinity.")
    different = {hashlib.sha256(item.tobytes()).digest(): item for item in found if item.std() > 0}
    if len(different) < _FEWEST_IMAGES:
        raise VisionBridgeError(
            f"Calibration needs the features of at least {_FEWEST_IMAGES} different images, and {source} has "
            f"{len(different)}. A projector alone takes .npy files of [images, tokens, {width}]."
        )
    return _split([[Batch(item)] for item in different.values()])


def _split(chosen: list[list[Batch]]) -> Calibration:
    fitting = [item for index, items in enumerate(chosen) if index % _SET_ASIDE for item in items]
    return Calibration(fitting, [item for items in chosen[::_SET_ASIDE] for item in items])
