"""PyTorch's side of every comparison."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from transformers import BaseImageProcessor, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.batches import Batch
from visionbridge.checkpoints.image_features import Inputs, Nested, features_from, image_features, joined
from visionbridge.checkpoints.normalization import Normalization
from visionbridge.export.checks.items import frames_of, grid_batch, picture_of
from visionbridge.export.processors.settings import using_processor
from visionbridge.geometry import Geometry
from visionbridge.runtime.batching import BatchKey


def stacked(inputs: Inputs, images: BaseImageProcessor) -> Sequence[Tensor]:
    values = inputs["pixel_values"]
    return values.reshape(-1, *values.shape[-3:]).unbind()


def stacked_frames(inputs: Inputs, videos: Any) -> Tensor:
    values = inputs["pixel_values_videos" if "pixel_values_videos" in inputs else "pixel_values"]
    return values.reshape(-1, *values.shape[-3:])


def rope_index(model: PreTrainedModel, inputs: Inputs) -> Tensor:
    names = "input_ids", "mm_token_type_ids", "image_grid_thw", "video_grid_thw", "second_per_grid_ts"
    return model.get_rope_index(**{name: torch.as_tensor(inputs[name]) for name in names if name in inputs})[0]


@dataclass(frozen=True, kw_only=True)
class Calls:
    """How to get a model's own results. The defaults suit most."""

    settings: Callable[[ProcessorMixin], Mapping[str, Any]] = lambda processor: {}
    """What the processor passes to its image processor."""
    video_settings: Callable[[ProcessorMixin, float], Mapping[str, Any]] = lambda processor, rate: {}
    """What the processor passes to its video processor, for a clip that was sampled at `rate` frames a second."""
    positions: Callable[[PreTrainedModel, Inputs], Tensor] = rope_index
    """From a base model that has `get_rope_index`, and the processor's result: the M-RoPE positions."""
    pictures: Callable[[Inputs, BaseImageProcessor], Sequence[Tensor]] = stacked
    """From one image's inputs and the image processor: each tile or picture, `[3, height, width]`, in our order."""
    frames: Callable[[Inputs, Any], Tensor] = stacked_frames
    """From one video's inputs and the video processor: its frames, `[frames, 3, height, width]`."""
    frame_views: Callable[[Inputs, Any, int], Sequence[Sequence[Tensor]]] | None = None
    """In place of `frames`, under a rule that makes views. It also takes the number of frames, and gives each one's."""
    features: Callable[[PreTrainedModel, Inputs], Nested] = image_features
    """From the base model and the inputs: the embeddings."""
    picture_inputs: Callable[[Tensor, BaseImageProcessor], Inputs] | None = None
    """The inputs for one normalised picture, `[3, height, width]`, if the processor cannot be told not to resize it."""
    tile_features: Callable[[PreTrainedModel, Inputs], Nested] | None = None
    """The embeddings of one tile, if `features` takes only whole images. Their arrangement is then gated as well."""
    ask: Callable[[ProcessorMixin, str, list[Image.Image]], Inputs] = lambda processor, text, images: processor(
        text=[text], images=[images]
    )
    """The processor's result for a text with markers, and its images."""


@dataclass(frozen=True)
class Reference:
    """A model's own preprocessing and its own embeddings."""

    processor: ProcessorMixin | BaseImageProcessor
    model: Any
    """The base model or, for separate modules, the module that joins them."""
    geometry: Geometry
    calls: Calls

    @property
    def image_processor(self) -> BaseImageProcessor:
        return getattr(self.processor, "image_processor", self.processor)

    def inputs(self, images: Sequence[Image.Image | Tensor], **changes: Any) -> Inputs:
        settings = {**self.calls.settings(self.processor), **changes}
        with using_processor():
            found = self.image_processor(images=list(images), return_tensors="pt", **settings)
        return {"pixel_values": found} if isinstance(found, Tensor) else found

    def items(self, image: Image.Image, instruction: tuple[int, ...] | None = None) -> list[Batch]:
        """The processor's pixels as our graph takes them, one item to a batch."""
        inputs, normalization, items = self.inputs([image]), Normalization.of(self.image_processor), []
        for picture in self.calls.pictures(inputs, self.image_processor):
            levels = (picture.permute(1, 2, 0).numpy() - normalization.shift) / normalization.scale
            levels = np.ascontiguousarray(levels.round().clip(0, 255), np.uint8)[None]
            native = self.geometry.is_native
            items.append(
                grid_batch(self.geometry, levels)
                if native
                else BatchKey(None, instruction).batch(self.geometry, levels)
            )
        return items

    def embeddings(self, batch: Batch) -> np.ndarray:
        """`[items, tokens, hidden]`. One item at a time, which bounds memory."""
        return np.stack([self._item_embeddings(item) for item in batch.singles()])

    def video_embeddings(self, inputs: Inputs) -> np.ndarray:
        """From the processor's result for one video: `[tokens, hidden]`, with any DeepStack layers after the rest."""
        if "pixel_values_videos" not in inputs:  # The model takes frames as it does tiles.
            return self._run(self.calls.features, inputs)
        return self._run(lambda model, given: features_from(model.get_video_features, given), inputs)

    def image_embeddings(self, image: Image.Image) -> np.ndarray:
        return self._run(self.calls.features, self.inputs([image]))

    def _item_embeddings(self, item: Batch) -> np.ndarray:
        if len(frames := frames_of(item)) == 1:
            return self._run(self.calls.tile_features or self.calls.features, self._item_inputs(item))
        with using_processor():
            options = {"do_resize": False, "do_sample_frames": False, "return_tensors": "pt"}
            inputs = self.processor.video_processor(videos=[frames], input_data_format="channels_last", **options)
        return self.video_embeddings(inputs)

    def _item_inputs(self, item: Batch) -> Inputs:
        normalization = Normalization.of(self.image_processor)
        if self.calls.picture_inputs is not None:
            picture = torch.from_numpy(picture_of(item) * normalization.scale + normalization.shift)
            return self.calls.picture_inputs(picture.permute(2, 0, 1), self.image_processor)
        if self.geometry.is_native:
            whole = {"do_image_splitting": False} if hasattr(self.image_processor, "do_image_splitting") else {}
            return self.inputs([Image.fromarray(picture_of(item))], do_resize=False, **whole)
        values = torch.from_numpy(item.items * normalization.scale + normalization.shift).permute(0, 3, 1, 2)
        return {"pixel_values": values.contiguous()} | {name: torch.tensor(t) for name, t in item.tables.items()}

    @torch.no_grad()
    def _run(self, features: Callable[[PreTrainedModel, Inputs], Nested], inputs: Inputs) -> np.ndarray:
        device = next(self.model.parameters(), torch.empty(0)).device
        moved = {name: value.to(device) if isinstance(value, Tensor) else value for name, value in inputs.items()}
        return joined(features(self.model, moved)).float().cpu().numpy()
