"""A bounded sample of a folder's tiles, and what each linear layer sees on them."""

import hashlib
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from visionbridge.bundle.folder import PathLike
from visionbridge.bundle.manifest import Geometry
from visionbridge.errors import VisionBridgeError
from visionbridge.export.graphs.files import open_derived
from visionbridge.export.precision.linears import find_groups
from visionbridge.progress import track
from visionbridge.runtime.geometry import plan_image
from visionbridge.runtime.images import find_images, load_image
from visionbridge.runtime.tiling import make_tiles

_FEWEST_IMAGES = 8
_MOST_IMAGES, _MOST_OPENED = 32, 256
_TILES_PER_IMAGE = 2
_SET_ASIDE = 4  # one image in this many
_BLANK_LEVELS = 2.0
_WIDEST_MOMENTS = 5120
_TYPICAL_TOKENS = 1024


@dataclass(frozen=True)
class Calibration:
    """`[tiles, height, width, 3]` each, from different images."""

    fitting: np.ndarray
    held_out: np.ndarray


def sample_tiles(folder: PathLike, geometry: Geometry) -> Calibration:
    if not Path(folder).is_dir():
        raise VisionBridgeError(f"The calibration folder {folder} does not exist.")
    random, paths = np.random.default_rng(0), find_images([folder])
    images: dict[bytes, np.ndarray] = {}
    for index in random.permutation(len(paths))[:_MOST_OPENED]:
        image = load_image(paths[index])
        tiles = make_tiles(image, plan_image(geometry, *image.size))
        # The whole image, which is the last tile, and then parts of it.
        order = [len(tiles) - 1, *random.permutation(len(tiles) - 1)]
        if varied := [i for i in order if tiles[i, ::2, ::2].std((0, 1)).max() > _BLANK_LEVELS]:
            images[hashlib.sha256(tiles[-1]).digest()] = tiles[varied[:_TILES_PER_IMAGE]]
        if len(images) == _MOST_IMAGES:
            break
    if len(images) < _FEWEST_IMAGES:
        raise VisionBridgeError(
            f"Calibration needs at least {_FEWEST_IMAGES} different images that are not blank, and {folder} has "
            f"{len(images)} such among {min(len(paths), _MOST_OPENED)}."
        )
    chosen = list(images.values())
    fitting = [tiles for index, tiles in enumerate(chosen) if index % _SET_ASIDE]
    return Calibration(np.concatenate(fitting), np.concatenate(chosen[::_SET_ASIDE]))


class Activations:
    """What one group of linear layers was fed, in constant memory."""

    def __init__(self, tiles: int) -> None:
        self._tiles = tiles
        self._random = np.random.default_rng(0)
        self._typical: list[np.ndarray] = []
        self.peak: np.ndarray = np.zeros((), np.float32)
        self._sum: np.ndarray = np.zeros((), np.float32)
        self._products: np.ndarray | None = None
        self._origin: np.ndarray | None = None
        self.tokens = 0
        """For each tile."""

    def add(self, values: np.ndarray) -> None:
        tokens = values.reshape(-1, values.shape[-1])
        self.tokens = len(tokens)
        self.peak = np.maximum(self.peak, np.abs(tokens).max())
        self._typical.append(tokens[self._random.permutation(len(tokens))[: -(-_TYPICAL_TOKENS // self._tiles)]])
        if tokens.shape[1] <= _WIDEST_MOMENTS:
            # Summed about a point near the mean, or float32 would lose a small spread beside a large offset.
            self._origin = tokens.mean(0) if self._origin is None else self._origin
            centred = tokens - self._origin
            self._sum = self._sum + centred.sum(0)
            self._products = centred.T @ centred + (0 if self._products is None else self._products)

    def moments(self, about: np.ndarray) -> np.ndarray | None:
        """The mean outer product of `x - about`. None if the input is too wide to keep it, or too few were seen."""
        count = self.tokens * self._tiles
        if self._products is None or count < 2 * len(self._products):
            return None
        mean = self._sum / count
        offset = mean + self._origin - about
        return self._products / count - np.outer(mean, mean) + np.outer(offset, offset)

    @property
    def typical(self) -> np.ndarray:
        return np.concatenate(self._typical)


def observe(graph: Path, tiles: np.ndarray) -> dict[str, Activations]:
    model = ir.load(graph)
    groups = find_groups(model)
    if not groups:
        raise VisionBridgeError("The model has no linear layer to quantize.")
    model.graph.outputs[:] = [linears[0].input for linears in groups.values()]
    session = open_derived(model, graph.parent)
    seen = {name: Activations(len(tiles)) for name in groups}
    for tile in track(list(tiles), "Calibrating"):
        for name, values in zip(groups, session.run(None, {session.get_inputs()[0].name: tile[None]}), strict=True):
            seen[name].add(values)
    return seen
