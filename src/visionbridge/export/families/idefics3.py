"""Idefics3, SmolVLM and SmolVLM2: a SigLIP encoder over square tiles, a pixel shuffle and one linear layer."""

import torch
from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.bundle.video import VideoSettings
from visionbridge.checkpoints.image_features import Inputs, Nested, image_features
from visionbridge.export.families.base import Family
from visionbridge.export.processors import filter_of, require_settings, size_of, unsupported
from visionbridge.export.processors.video import VideoSupport, layout_of, sampling_of, video_processor
from visionbridge.geometry import Tiles

_EDGE_LIMIT = 4096  # the processor's MAX_IMAGE_SIZE


class Body(nn.Module):
    positions: Tensor

    def __init__(self, model: PreTrainedModel, geometry: Tiles) -> None:
        super().__init__()
        vision, tile = model.vision_model, geometry.tile
        self.patches = vision.embeddings.patch_embedding
        self.layers = vision.encoder.layers
        self.norm = vision.post_layernorm
        self.connector = model.connector

        # Positions depend on a padding mask, and whole tiles have no padding. Let the model choose them, once.
        chosen: list[Tensor] = []
        mask = torch.ones(1, tile[1] // vision.patch_size, tile[0] // vision.patch_size, dtype=torch.bool)
        with vision.embeddings.position_embedding.register_forward_hook(
            lambda _, __, embeddings: chosen.append(embeddings)
        ):
            vision.embeddings(torch.zeros(1, 3, tile[1], tile[0]), mask)
        self.register_buffer("positions", chosen[0].detach())

    def forward(self, pixels: Tensor) -> Tensor:
        hidden = self.patches(pixels).flatten(2).transpose(1, 2) + self.positions
        for layer in self.layers:
            hidden = layer(hidden, None)
        return self.connector(self.norm(hidden))


def geometry(images: BaseImageProcessor) -> Tiles:
    side, size = size_of(images.max_image_size)["longest_edge"], size_of(images.size)
    if images.do_resize and set(size) != {"longest_edge"}:
        raise unsupported("size", size)
    longest_edge = size["longest_edge"] if images.do_resize else None
    return Tiles((side, side), filter_of(images), longest_edge, _EDGE_LIMIT, bool(images.do_image_splitting))


def layout(processor: ProcessorMixin, config: PreTrainedConfig) -> Layout:
    fence = processor.fake_image_token
    whole = getattr(processor, "global_image_token", None) or processor.global_image_tag
    single = f"{fence}{whole}{{rows}}{fence}"
    return Layout(single, fence + "<row_{row}_col_{column}>{rows}", "\n", "\n" + single)


def video(processor: ProcessorMixin, config: PreTrainedConfig, rule: Tiles) -> VideoSupport:
    videos = video_processor(processor)
    from transformers.models.smolvlm import processing_smolvlm, video_processing_smolvlm

    require_settings(videos, do_resize=True, max_image_size={"longest_edge": rule.tile[0]})
    if set(size := size_of(videos.size)) != {"longest_edge"}:
        raise unsupported("size", size)
    frame = Tiles(rule.tile, filter_of(videos), min(size["longest_edge"], _EDGE_LIMIT), _EDGE_LIMIT, split=False)
    sampling = sampling_of(videos, "truncated", margin=1)
    texts = video_processing_smolvlm
    how = layout_of(
        processor,
        processor.image_token,
        start=texts.DEFAULT_VIDEO_INTRO.format(frame_count="{count}", video_duration="{duration}"),
        item=texts.FRAME_TIMESTAMP_MESSAGE.format(timestamp="{clock}") + layout(processor, config).single,
        end=texts.DEFAULT_MEDIA_OUTTRO,
    )
    return VideoSupport(VideoSettings(sampling, frame), how, chat_template=processing_smolvlm.DEFAULT_CHAT_TEMPLATE)


def features(model: PreTrainedModel, inputs: Inputs) -> Nested:
    """This model's `get_image_features` expects the tiles grouped by prompt."""
    values = inputs["pixel_values"]
    return image_features(model, {"pixel_values": values.reshape(1, -1, *values.shape[-3:])})


FAMILY = Family(
    model_types=("idefics3", "smolvlm"),
    tower_modules=("vision_model", "connector"),
    geometry=lambda processor, config: geometry(processor.image_processor),
    layout=layout,
    body=Body,
    features=features,
    video=video,
    processor_defaults=lambda config: {
        "image_seq_len": (config.vision_config.image_size // config.vision_config.patch_size // config.scale_factor)
        ** 2
    },
)
