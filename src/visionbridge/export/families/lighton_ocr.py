"""LightOnOCR: Mistral 3's tower, with no break after each line. An edge need not be whole merged patches."""

from msgspec.structs import replace
from transformers import PreTrainedConfig, ProcessorMixin

from visionbridge.errors import VisionBridgeError
from visionbridge.export.families import pixtral
from visionbridge.export.families.base import Family
from visionbridge.export.processors import size_of, unsupported
from visionbridge.geometry import Box


def geometry(processor: ProcessorMixin, config: PreTrainedConfig) -> Box:
    """The published `patch_size` rounds an image to patches. vLLM rounds it to merged patches, as twice that does."""
    if not hasattr(processor, "effective_patch_size"):
        raise VisionBridgeError(f"LightOnOCR needs a LightOnOcrProcessor, not a {type(processor).__name__}.")
    rule, given, patch = pixtral.geometry(processor, config), processor.image_processor.patch_size, processor.patch_size
    edges = {given} if isinstance(given, int) else set(size_of(given).values())
    if edges == {rule.tile[0]}:
        return rule
    if edges != {patch}:
        raise unsupported("patch_size", given)
    return replace(rule, tile=(patch, patch), merge=config.spatial_merge_size)


FAMILY = Family(
    model_types=("lighton_ocr",),
    encoders=("pixtral",),
    tower_modules=("vision_encoder", "vision_projection"),
    geometry=geometry,
    body=lambda model, rule: pixtral.Body(model.vision_encoder, model.vision_projection, -1, rule),
    processor_defaults=pixtral.FAMILY.processor_defaults,
)
