"""For a model that wraps another family's, as ColPali and pi0 wrap PaliGemma."""

from transformers import PreTrainedConfig

from visionbridge.errors import VisionBridgeError
from visionbridge.export.families import Family, find_family


def wrapped_family(config: PreTrainedConfig, supported: tuple[str, ...]) -> Family:
    """From the wrapped model's config. It raises unless that is of one of these model types."""
    if config.model_type not in supported:
        raise VisionBridgeError(
            f"This model wraps a {config.model_type} model, which is not supported. Supported: {', '.join(supported)}."
        )
    return find_family(config.model_type, config.vision_config.model_type)
