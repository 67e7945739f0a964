"""The encoder's features for every image, computed once and kept on disk, so that a killed run loses little."""

import shutil
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from numpy.lib.format import open_memmap

from visionbridge.bundle.writing import replacing
from visionbridge.checkpoints.normalization import Normalization
from visionbridge.environment import cores
from visionbridge.errors import VisionBridgeError
from visionbridge.export.sources.base import PixelTower
from visionbridge.export.sources.encoder import VisionEncoder
from visionbridge.geometry import plan_image
from visionbridge.progress import task
from visionbridge.runtime.batching import in_parallel
from visionbridge.runtime.media.images import ImageSource
from visionbridge.runtime.media.tiling import make_tiles

_SHARD, _BATCH = 64, 16


class Features:
    """The features are stored in shards of bfloat16, which has float32's range.

    Every process must see the same folder.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def compute(self, encoder: VisionEncoder, images: Sequence[Path], accelerator: Accelerator) -> None:
        shards = range(accelerator.process_index, -(-len(images) // _SHARD), accelerator.num_processes)
        missing = [shard for shard in shards if not self._path(shard).exists()]
        needed = min(len(missing) * _SHARD, len(images)) * encoder.tokens * encoder.width * 2
        if needed > shutil.disk_usage(self._folder).free:
            raise VisionBridgeError(f"The features need {needed / 1e9:.1f} GB, and {self._folder} has less free.")
        tower = PixelTower(encoder.module, Normalization.of(encoder.processor)).to(accelerator.device)

        def tiles(source: ImageSource) -> torch.Tensor:
            image = source.decode()
            return torch.from_numpy(make_tiles(image, plan_image(encoder.geometry, *image.size)))

        with task("Computing the encoder's features", len(missing)) as advance, torch.no_grad():
            for shard in missing:
                sources = map(ImageSource.read, images[shard * _SHARD : (shard + 1) * _SHARD])
                pixels = torch.cat(list(in_parallel(tiles, sources, cores(), lambda one: one.header().memory)))
                found = torch.cat(
                    [tower(part.to(accelerator.device)).bfloat16().cpu() for part in pixels.split(_BATCH)]
                )
                with replacing(self._path(shard)) as partial, partial.open("wb") as stream:
                    np.save(stream, found.view(torch.int16).numpy())
                advance(1)
        tower.cpu()
        accelerator.wait_for_everyone()

    def of(self, indices: Sequence[int]) -> torch.Tensor:
        """`[images, tokens, width]`, float32."""
        stored = [open_memmap(self._path(index // _SHARD), "r")[index % _SHARD] for index in indices]
        return torch.from_numpy(np.array(stored)).view(torch.bfloat16).float()

    def _path(self, shard: int) -> Path:
        return self._folder / f"features-{shard}.npy"
