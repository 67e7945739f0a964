"""MiniCPM-V 4.6 and MiniCPM-OCR: SigLIP over slices of an image, which may merge 2 x 2 patches part of the way up."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.text import Layout
from visionbridge.bundle.video import MOST_FRAMES, Sampling, VideoSettings
from visionbridge.checkpoints.image_features import Inputs
from visionbridge.errors import VisionBridgeError
from visionbridge.export.encoders import merged_patches
from visionbridge.export.families.base import Family
from visionbridge.export.processors import filter_of, require_settings, unsupported
from visionbridge.export.processors.video import VideoSupport, layout_of, video_processor
from visionbridge.geometry import Slices

_MERGES = {"4x": 2, "16x": 4}
_RATIO_LIMIT = 1000  # the processor has none, and an engine needs a bound on a picture's tokens


class Positions(nn.Module):
    """Each patch gets the table's entry in which its corner lies, as a share of the picture's edges."""

    entries: Tensor
    strict: Tensor

    @torch.no_grad()
    def __init__(self, own: Any, merge: int) -> None:
        super().__init__()
        self.table, self.side, self.merge, chosen = own.position_embedding, own.num_patches_per_side, merge, []
        # For a patch exactly on the border of two entries, the model's rounding decides, and alike for every length.
        with self.table.register_forward_pre_hook(lambda _, ids: chosen.append(ids[0])):
            own(torch.zeros(1, 3, own.patch_size, self.side * own.patch_size), torch.tensor([[1, self.side]]))
        self.register_buffer("entries", torch.arange(1, self.side, dtype=torch.int32))
        self.register_buffer("strict", self.entries - chosen[0].flatten()[1:].int())

    def forward(self, positions: Tensor) -> Tensor:
        borders = (positions[-1:, :, None] + 1) * self.merge * self.entries + self.strict
        passed = merged_patches.patch_positions(positions, self.merge)[:, :, None] * self.side >= borders
        rows, columns = passed.float().sum(2).int().unbind(1)
        return self.table(rows * self.side + columns)


def _qkvo(own: Any) -> list[nn.Module]:
    return [own.self_attn.q_proj, own.self_attn.k_proj, own.self_attn.v_proj, own.self_attn.out_proj]


def _block(own: Any) -> nn.Module:
    norms = own.layer_norm1, own.layer_norm2
    return merged_patches.RotaryBlock(own, norms, _qkvo(own), own.mlp, own.self_attn.num_heads)


class WindowMerger(nn.Module):
    """Attention within each 2 x 2 patches, which then become one. A merged patch has four such windows."""

    def __init__(self, own: Any) -> None:
        super().__init__()
        self.stands_for, self.heads, self.norm = [own], own.self_attn.num_heads, own.layer_norm1
        self.query, self.key, self.value, self.out = _qkvo(own)
        self.mlp = nn.Sequential(own.pre_norm, own.linear_1, nn.GELU("tanh"), own.linear_2)

    def forward(self, hidden: Tensor) -> Tensor:
        batch, _, width = hidden.shape
        windows = hidden.reshape(-1, 2, 2, 2, 2 * width).transpose(2, 3).reshape(-1, 4, width)
        normed, layers = self.norm(windows), (self.query, self.key, self.value)
        query, key, value = (layer(normed).unflatten(2, (self.heads, -1)).transpose(1, 2) for layer in layers)
        attended = functional.scaled_dot_product_attention(query, key, value)
        windows = windows + self.out(attended.transpose(1, 2).flatten(2))
        return self.mlp(windows.reshape(batch, -1, 4 * width)) + windows.mean(1).reshape(batch, -1, width)


class Body(nn.Module):
    def __init__(self, model: PreTrainedModel, geometry: Slices) -> None:
        super().__init__()
        vision, (last,) = model.vision_tower, model.merger.mlp
        convolution, merge = vision.embeddings.patch_embedding, _MERGES[model.config.downsample_mode]
        self.patches = merged_patches.PatchEmbedding(convolution, convolution, geometry.tile[0])
        self.positions, self.norm = Positions(vision.embeddings, merge), vision.post_layernorm
        self.blocks = nn.Sequential(*map(_block, vision.encoder.layers))
        if merge == 4:
            self.blocks.insert(vision.config.insert_layer_id + 1, WindowMerger(vision.vit_merger))
        self.projector = nn.Sequential(last.pre_norm, last.linear_1, last.act, last.linear_2)

    def forward(self, pixels: Tensor, positions: Tensor) -> Tensor:
        hidden = self.blocks(self.patches(pixels) + self.positions(positions))
        return self.projector(merged_patches.merged(self.norm(hidden), 4))


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Slices:
    vision, mode = config.vision_config, config.downsample_mode
    supported = {
        "downsample_mode": mode in _MERGES,
        "merger_times": config.merger_times == 1,
        "merge_kernel_size": tuple(config.merge_kernel_size) == (2, 2),
        "window_kernel_size": mode == "4x" or tuple(vision.window_kernel_size) == (2, 2),
        "insert_layer_id": mode == "4x" or 0 <= vision.insert_layer_id < vision.num_hidden_layers,
    }
    if name := next((name for name, holds in supported.items() if not holds), None):
        value = getattr(config if hasattr(config, name) else vision, name)
        raise VisionBridgeError(f"The model's setting {name}={value!r} is not supported.")
    return _rule(processor.image_processor, config)


def _rule(images: Any, config: PreTrainedConfig) -> Slices:
    """Of an image processor or a video processor."""
    vision, mode = config.vision_config, config.downsample_mode
    require_settings(images, do_resize=True, patch_size=vision.patch_size, downsample_mode=mode)
    if hasattr(images, "small_image_upsize"):  # `adaptive` chooses sizes by the text that it finds in the pixels
        require_settings(images, small_image_upsize="always")
    edge, most = vision.patch_size * _MERGES[mode], images.max_slice_nums if images.slice_mode else 1
    return Slices((edge, edge), filter_of(images), images.scale_resolution, most, _RATIO_LIMIT)


def layout(processor: ProcessorMixin, config: PreTrainedConfig) -> Layout:
    whole = f"{processor.image_start_token}{{rows}}{processor.image_end_token}"
    tile = f"{processor.slice_start_token}{{rows}}{processor.slice_end_token}"
    numbered = getattr(processor, "use_image_id", None)
    numbered = processor.default_use_image_id if numbered is None else numbered
    label = f"{processor.image_id_start_token}{{index}}{processor.image_id_end_token}" if numbered else ""
    return Layout(whole, tile, overview=whole, row_separator="\n", overview_first=True, uneven=True, label=label)


def _views(values: Tensor, sizes: Tensor, patch: int, count: int) -> list[list[Tensor]]:
    """Each image's or frame's `count` views. The processor has all patches in one row, each whole image's first."""
    strips = values[0].split((sizes.prod(1) * patch).tolist(), dim=2)
    rows = zip(strips, sizes[:, 0].tolist(), strict=True)
    views = [strip.unflatten(2, (down, -1)).transpose(1, 2).flatten(1, 2) for strip, down in rows]
    return [[*views[first + 1 : first + count], views[first]] for first in range(0, len(views), count)]


def pictures(inputs: Inputs, images: BaseImageProcessor) -> list[Tensor]:
    return _views(inputs["pixel_values"], inputs["target_sizes"], images.patch_size, len(inputs["target_sizes"]))[0]


def frame_views(inputs: Inputs, videos: Any, frames: int) -> list[list[Tensor]]:
    sizes = inputs["target_sizes_videos"]
    return _views(inputs["pixel_values_videos"], sizes, videos.patch_size, len(sizes) // frames)


def picture_inputs(picture: Tensor, images: BaseImageProcessor) -> Inputs:
    sizes = torch.tensor([picture.shape[1:]], dtype=torch.int32) // images.patch_size
    return {"pixel_values": images.reshape_by_patch(picture, images.patch_size)[None], "target_sizes": sizes}


def video(processor: ProcessorMixin, config: PreTrainedConfig, rule: Slices) -> VideoSupport:
    videos = video_processor(processor)
    require_settings(videos, stack_frames=1)
    if videos.max_num_frames > MOST_FRAMES:
        raise unsupported("max_num_frames", videos.max_num_frames)
    settings = VideoSettings(Sampling("tenths", videos.max_num_frames, fps=1), _rule(videos, config))
    return VideoSupport(settings, layout_of(processor, processor.video_token, as_image=True))


FAMILY = Family(
    model_types=("minicpmv4_6", "minicpm_ocr"),
    tower_modules=("vision_tower", "merger"),
    geometry=geometry,
    layout=layout,
    body=Body,
    pictures=pictures,
    picture_inputs=picture_inputs,
    video=video,
    frame_views=frame_views,
)
