"""Runs a bundle's tower on the pixels that vLLM's processor made."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial
from itertools import chain, islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from visionbridge.errors import VisionBridgeError
from visionbridge.integrations.vllm_plugin.families import PIXELS, Family
from visionbridge.integrations.vllm_plugin.layouts.base import Fields, TiledImage
from visionbridge.integrations.vllm_plugin.pixels import PixelFormat
from visionbridge.runtime import Encoder
from visionbridge.runtime.arrays import embeddings_like, to_numpy
from visionbridge.runtime.batching import BatchKey, find_repeats, split_items
from visionbridge.runtime.features import Array, ImageFeatures
from visionbridge.runtime.pipeline import postprocess
from visionbridge.runtime.postprocess.ordering import newline_embeddings
from visionbridge.runtime.requests import Options, geometry_of
from visionbridge.runtime.session import Session
from visionbridge.runtime.video_requests import join_frames


@dataclass(frozen=True)
class BundleTower:
    encoder: Encoder
    family: Family
    config: Any
    """transformers' config of the served model, as vLLM holds it."""
    pixels: PixelFormat

    def read(self, kind: str, fields: Fields) -> list[list[TiledImage]]:
        """Each video's items, or each image alone, in uint8. Raises unless they have the size that the bundle takes."""
        values, rule = fields[self.family.pixel_fields[kind]], geometry_of(self.encoder.manifest)
        levels = self.pixels.levels(values) if isinstance(values, Tensor) else list(map(self.pixels.levels, values))
        fields = {**fields, PIXELS[kind]: levels}
        if kind == "image":
            groups = [[image] for image in self.family.read(fields, self.config, rule)]
        else:
            assert self.family.read_videos is not None  # or the server would not have started with video
            groups = self.family.read_videos(fields, self.config)
        for plan, tiles in chain.from_iterable(groups):
            expected = plan.tiles, rule.tile[1], rule.tile[0], 3
            if tiles.shape != expected or plan.native != rule.is_native:
                raise VisionBridgeError(
                    f"vLLM's processor made tiles of the shape {list(tiles.shape)}, and the bundle takes "
                    f"{list(expected)}. Export it from this model, with the same processor settings."
                )
        return groups

    def embed(self, kind: str, fields: Fields, like: Tensor) -> list[Tensor]:
        """Each image's or video's embeddings, `[tokens, hidden]`, in the dtype and on the device of `like`.

        DeepStack's layers are appended on the last axis. On a GPU the embeddings never leave it, and are complete on
        return. The pixels do come to the host, which waits for vLLM's stream and fails inside a CUDA graph's capture.
        """
        groups, manifest, features = self.read(kind, fields), self.encoder.manifest, []
        with self.encoder.tower.session() as session:
            outputs = iter(self._run(session, list(chain.from_iterable(groups))))
            keep = partial(session.copy, on_device=True)
            for group in groups:
                items = []
                for plan, _ in group:
                    options = Options(frame_plan=plan if kind == "video" else None)
                    items.append(postprocess(session, manifest, options, plan, next(outputs)))
                features.append(join_frames(items, newline_embeddings(manifest), keep) if items[1:] else items[0])
        return [_as_tensor(image, like) for image in features]

    def _run(self, session: Session, images: list[TiledImage]) -> list[list[Array]]:
        """The tower's outputs for each image, one for each view. Tiles, or pictures with one grid, share a batch."""
        pieces = [split_items(plan, to_numpy(tiles.contiguous()), None) for plan, tiles in images]
        batches: dict[BatchKey, dict[int, np.ndarray]] = defaultdict(dict)
        for index, (key, items) in enumerate(chain.from_iterable(pieces)):
            batches[key][index] = items
        outputs = {}
        for key, members in batches.items():
            batch = key.batch(geometry_of(self.encoder.manifest), np.concatenate(list(members.values())))
            output = session.run(batch, find_repeats(batch.items))
            for index, items in members.items():
                outputs[index], output = output[: len(items)], output[len(items) :]
        session.finish()
        in_order = (outputs[index] for index in range(len(outputs)))
        return [list(islice(in_order, len(image))) for image in pieces]


def _as_tensor(image: ImageFeatures, like: Tensor) -> Tensor:
    """Always a copy, so that vLLM's cache of embeddings holds PyTorch's memory, which vLLM accounts for."""
    layers = [image.embeddings, *(() if image.deepstack is None else image.deepstack)]
    return torch.cat([embeddings_like(layer, like) for layer in layers], dim=1)
