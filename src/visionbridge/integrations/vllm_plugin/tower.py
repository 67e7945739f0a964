"""Runs a bundle's tower on the pixels that vLLM's processor made."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from visionbridge.errors import VisionBridgeError
from visionbridge.integrations.vllm_plugin.families import Family, Fields, TiledImage
from visionbridge.integrations.vllm_plugin.pixels import PixelFormat
from visionbridge.runtime import Encoder
from visionbridge.runtime.arrays import embeddings_like, to_numpy
from visionbridge.runtime.batching import BatchKey, find_repeats, split_items
from visionbridge.runtime.features import Array, ImageFeatures
from visionbridge.runtime.postprocess.ordering import in_llm_order
from visionbridge.runtime.requests import geometry_of
from visionbridge.runtime.session import Session


@dataclass(frozen=True)
class BundleTower:
    encoder: Encoder
    family: Family
    config: Any
    """transformers' config of the served model, as vLLM holds it."""
    pixels: PixelFormat

    def read(self, fields: Fields) -> list[TiledImage]:
        """Each image's tiles, in uint8. Raises unless they have the size that the bundle takes."""
        values, rule = fields["pixel_values"], geometry_of(self.encoder.manifest)
        levels = self.pixels.levels(values) if isinstance(values, Tensor) else list(map(self.pixels.levels, values))
        images = self.family.read({**fields, "pixel_values": levels}, self.config, rule)
        for plan, tiles in images:
            expected = plan.tiles, rule.tile[1], rule.tile[0], 3
            if tiles.shape != expected or plan.native != rule.is_native:
                raise VisionBridgeError(
                    f"vLLM's processor made tiles of the shape {list(tiles.shape)}, and the bundle takes "
                    f"{list(expected)}. Export it from this model, with the same processor settings."
                )
        return images

    def embed(self, fields: Fields, like: Tensor) -> list[Tensor]:
        """Each image's embeddings, `[tokens, hidden]`, in the dtype and on the device of `like`.

        DeepStack's layers are appended on the last axis. On a GPU the embeddings never leave it, and are complete on
        return. The pixels do come to the host, which waits for vLLM's stream and fails inside a CUDA graph's capture.
        """
        images, features = self.read(fields), []
        with self.encoder.tower.session() as session:
            for (plan, _), output in zip(images, self._run(session, images), strict=True):
                image = in_llm_order(self.encoder.manifest, plan, output)
                # What unpadding computes is not in the memory that a GPU backend keeps safe for vLLM's stream.
                features.append(image.copied(partial(session.copy, on_device=True)) if plan.unpadding else image)
        return [_as_tensor(image, like) for image in features]

    def _run(self, session: Session, images: list[TiledImage]) -> list[Array]:
        """The tower's output for each image. Tiles, or pictures with the same grid, share a batch."""
        batches: dict[BatchKey, dict[int, np.ndarray]] = defaultdict(dict)
        for index, (plan, tiles) in enumerate(images):
            ((key, items),) = split_items(plan, to_numpy(tiles.contiguous()), None)
            batches[key][index] = items
        outputs = {}
        for key, members in batches.items():
            batch = key.batch(geometry_of(self.encoder.manifest), np.concatenate(list(members.values())))
            output = session.run(batch, find_repeats(batch.items))
            for index, items in members.items():
                outputs[index], output = output[: len(items)], output[len(items) :]
        session.finish()
        return [outputs[index] for index in range(len(images))]


def _as_tensor(image: ImageFeatures, like: Tensor) -> Tensor:
    """Always a copy, so that vLLM's cache of embeddings holds PyTorch's memory, which vLLM accounts for."""
    layers = [image.embeddings, *(() if image.deepstack is None else image.deepstack)]
    return torch.cat([embeddings_like(layer, like) for layer in layers], dim=1)
