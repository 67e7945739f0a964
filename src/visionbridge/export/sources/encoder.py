"""A transformers or timm vision encoder, up to the layer whose features the projector reads."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn
from transformers import BaseImageProcessor, PreTrainedModel

from visionbridge.checkpoints import partial_loading
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.environment import require
from visionbridge.errors import VisionBridgeError
from visionbridge.export.encoders.transformer import state_indices
from visionbridge.export.families import blip2
from visionbridge.export.processors.settings import check_padding, fixed_size, timm_rule, with_overrides
from visionbridge.geometry import FixedSize

DEFAULT_LAYER = -2
_VISION_CLASSES = {"clip": "CLIPVisionModel", "siglip": "SiglipVisionModel"}
_MODEL_TYPES = (
    *(*_VISION_CLASSES, "clip_vision_model", "siglip_vision_model"),
    *("dinov2", "dinov2_with_registers", "vit", "timm_wrapper", "blip-2"),
)


@dataclass(frozen=True)
class VisionEncoder:
    module: nn.Module
    """Normalised `[batch, 3, height, width]` to `[batch, tokens, width]`."""
    features: Callable[[Tensor], Tensor]
    """The same, from the model's own `forward`."""
    processor: BaseImageProcessor
    geometry: FixedSize
    tokens: int
    width: int
    spatial: bool


class HiddenState(nn.Module):
    """`hidden_states[index]`, as LLaVA takes it, with the layers after it dropped."""

    def __init__(self, model: PreTrainedModel, layer: int, class_token: bool, patches: int) -> None:
        super().__init__()
        layers = next(part for part in model.modules() if isinstance(part, nn.ModuleList))
        (depth,) = state_indices(layer, len(layers))
        self.embeddings, self.layers = model.embeddings, layers[:depth]
        self.norm = getattr(model, "pre_layrnorm", nn.Identity())
        self.masked = model.config.model_type.endswith("_vision_model")
        self.class_token, self.patches = class_token, patches

    def forward(self, pixels: Tensor) -> Tensor:
        hidden = self.norm(self.embeddings(pixels))
        for layer in self.layers:
            hidden = layer(hidden, None) if self.masked else layer(hidden)
        return _tokens(hidden[:, : -self.patches], hidden[:, -self.patches :], self.class_token)


class TimmState(nn.Module):
    def __init__(self, model: Any, layer: int, class_token: bool) -> None:
        super().__init__()
        (depth,) = state_indices(layer, len(model.feature_info))
        if not depth:
            raise VisionBridgeError("A timm encoder gives no features from before its first layer.")
        self.model, self.index, self.class_token = model, depth - 1, class_token
        prefixed = getattr(model, "num_prefix_tokens", 0) > 0
        self.options = {"return_prefix_tokens": True} if class_token and prefixed else {}

    def forward(self, pixels: Tensor) -> Tensor:
        (found,) = self.model.forward_intermediates(
            pixels, [self.index], stop_early=True, intermediates_only=True, **self.options
        )
        patches = (found[0] if self.options else found).flatten(2).transpose(1, 2)
        return _tokens(found[1] if self.options else patches[:, :0], patches, self.class_token)


def _hidden_state(model: PreTrainedModel, layer: int, class_token: bool, patches: int, pixels: Tensor) -> Tensor:
    hidden = model(pixel_values=pixels, output_hidden_states=True).hidden_states[layer]
    return _tokens(hidden[:, :-patches], hidden[:, -patches:], class_token)


def _tokens(leading: Tensor, patches: Tensor, class_token: bool) -> Tensor:
    """Registers, which follow the class token, are always dropped."""
    if class_token and not leading.shape[1]:
        raise VisionBridgeError("This encoder has no class token to keep.")
    return torch.cat([leading[:, :1], patches], dim=1) if class_token else patches


def load_encoder(
    checkpoint: Checkpoint, layer: int | None, class_token: bool, overrides: Mapping[str, object]
) -> tuple[VisionEncoder, nn.Module]:
    """The encoder, and the checkpoint's own model, which shares its weights."""
    if (kind := checkpoint.model_type()) not in _MODEL_TYPES:
        raise VisionBridgeError(f"A {kind} encoder is not supported. Supported: {', '.join(_MODEL_TYPES)}.")
    if kind == "timm_wrapper":
        require("A timm encoder", "timm")
    images = _processor(checkpoint, kind, overrides)
    geometry = timm_rule(images) if kind == "timm_wrapper" else fixed_size(images)
    check_padding(overrides, geometry)
    module: nn.Module
    features: Callable[[Tensor], Tensor]
    if kind == "blip-2":
        if layer is not None or class_token:
            raise VisionBridgeError("BLIP-2 gives its Q-Former's queries, so no layer or class token can be chosen.")
        model, *_, missing = partial_loading.load_tower(checkpoint, blip2.FAMILY.tower_modules)
        partial_loading.refuse_missing(checkpoint, missing)
        model.language_projection = nn.Identity()
        module, features = blip2.Body(model, geometry), lambda pixels: model.get_image_features(pixels).pooler_output
    else:
        loader = getattr(transformers, _VISION_CLASSES.get(kind, "AutoModel"))
        options, layer = {}, DEFAULT_LAYER if layer is None else layer
        if arguments := getattr(checkpoint.config(), "model_args", None):
            # timm saves this one, and transformers then passes its own as well.
            options["model_args"] = {name: value for name, value in arguments.items() if name != "num_classes"}
        model = partial_loading.load_whole(checkpoint, loader, "the encoder", **options)
        if kind == "timm_wrapper":
            module = features = TimmState(model.timm_model, layer, class_token)
        else:
            patches = math.prod(edge // model.config.patch_size for edge in geometry.tile)
            module = HiddenState(getattr(model, "vision_model", model), layer, class_token, patches)
            features = partial(_hidden_state, model, layer, class_token, patches)
    with torch.no_grad(), checkpoint.reading(f"the encoder for {geometry.tile[0]} x {geometry.tile[1]} pixels"):
        _, tokens, width = module.eval()(torch.zeros(1, 3, *geometry.tile[::-1])).shape
    return VisionEncoder(module, features, images, geometry, tokens, width, kind != "blip-2"), model


def _processor(checkpoint: Checkpoint, kind: str, overrides: Mapping[str, object]) -> BaseImageProcessor:
    images = checkpoint.load(transformers.AutoImageProcessor, "the image processor")
    if overrides and kind == "timm_wrapper":
        raise VisionBridgeError("A timm encoder's preprocessing comes from its config, and cannot be overridden.")
    return with_overrides(SimpleNamespace(image_processor=images), overrides).image_processor
