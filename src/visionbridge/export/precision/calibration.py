"""A bounded sample of a folder's tiles, and what each linear layer sees on them."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.folder import PathLike
from visionbridge.bundle.rules import Geometry, Native
from visionbridge.errors import VisionBridgeError
from visionbridge.export.graphs.files import open_derived
from visionbridge.export.items import centre_of, our_items, picture_of
from visionbridge.export.precision.linears import find_groups
from visionbridge.progress import track
from visionbridge.runtime.images import find_images, load_image

_FEWEST_IMAGES = 8
_MOST_IMAGES, _MOST_OPENED = 32, 256
_TILES_PER_IMAGE = 2
_PICTURE_EDGE = 448  # for a tower that takes any size
_SET_ASIDE = 4  # one image in this many
_BLANK_LEVELS = 2.0
_WIDEST_MOMENTS = 5120
_TYPICAL_TOKENS = 1024


@dataclass(frozen=True)
class Calibration:
    """Single items, from different images."""

    fitting: list[Batch]
    held_out: list[Batch]


def sample_items(folder: PathLike, geometry: Geometry, instruction: tuple[int, ...] | None = None) -> Calibration:
    if not Path(folder).is_dir():
        raise VisionBridgeError(f"The calibration folder {folder} does not exist.")
    random, paths = np.random.default_rng(0), find_images([folder])
    images: dict[bytes, list[Batch]] = {}
    for index in random.permutation(len(paths))[:_MOST_OPENED]:
        image = load_image(paths[index])
        try:
            items = our_items(geometry, image, instruction)
        except VisionBridgeError as error:
            raise VisionBridgeError(f"Cannot calibrate on {paths[index]}. {error}") from error
        if isinstance(geometry, Native):
            small = image.resize(
                [max(edge * _PICTURE_EDGE // max(image.size), _PICTURE_EDGE // 8) for edge in image.size]
            )
            edge = _PICTURE_EDGE // geometry.tile[0]
            items = [centre_of(item, geometry, edge, edge) for item in (items[0], our_items(geometry, small)[-1])]
        # The whole image, which is the last item, and then parts of it.
        ordered = [items[i] for i in (-1, *random.permutation(len(items) - 1))]
        if varied := [item for item in ordered if picture_of(item)[::2, ::2].std((0, 1)).max() > _BLANK_LEVELS]:
            # Copies, or each would keep all of its image's tiles in memory.
            images[hashlib.sha256(items[-1].items.tobytes()).digest()] = [x[[0]] for x in varied[:_TILES_PER_IMAGE]]
        if len(images) == _MOST_IMAGES:
            break
    if len(images) < _FEWEST_IMAGES:
        raise VisionBridgeError(
            f"Calibration needs at least {_FEWEST_IMAGES} different images that are not blank, and {folder} has "
            f"{len(images)} such among {min(len(paths), _MOST_OPENED)}."
        )
    chosen = list(images.values())
    fitting = [item for index, items in enumerate(chosen) if index % _SET_ASIDE for item in items]
    return Calibration(fitting, [item for items in chosen[::_SET_ASIDE] for item in items])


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

    def add(self, values: np.ndarray) -> None:
        tokens = values.reshape(-1, values.shape[-1])
        self.tokens += len(tokens)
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
        count = self.tokens
        if self._products is None or count < 2 * len(self._products):
            return None
        mean = self._sum / count
        offset = mean + self._origin - about
        return self._products / count - np.outer(mean, mean) + np.outer(offset, offset)

    @property
    def typical(self) -> np.ndarray:
        return np.concatenate(self._typical)


def observe(graph: Path, items: Sequence[Batch]) -> dict[str, Activations]:
    model = ir.load(graph)
    groups = find_groups(model)
    if not groups:
        raise VisionBridgeError("The model has no linear layer to quantize.")
    model.graph.outputs[:] = [linears[0].input for linears in groups.values()]
    session = open_derived(model, graph.parent)
    seen = {name: Activations(len(items)) for name in groups}
    for item in track(items, "Calibrating"):
        for name, values in zip(groups, session.run(None, item.feed(session)), strict=True):
            seen[name].add(values)
    return seen
