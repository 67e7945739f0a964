"""Models that wrap a vision-language model, and give something other than text: embeddings for search, or actions."""

import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from visionbridge.errors import VisionBridgeError

# No auto class has both of these.
RETRIEVERS = {"colpali": "ColPaliForRetrieval", "colqwen2": "ColQwen2ForRetrieval"}
POLICIES = "pi0", "pi05"


def whole_class(config: PreTrainedConfig) -> type[PreTrainedModel] | None:
    """The class of a model that has a tower. None for any other, such as a plain LLM."""
    if config.model_type in RETRIEVERS:
        return getattr(transformers, RETRIEVERS[config.model_type])
    return transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING.get(type(config), None)


def require_policies() -> None:
    """An earlier processor cannot save a robot's statistics, and normalises its state with those of another robot."""
    if not hasattr(transformers.PI0Processor, "normalize"):
        raise VisionBridgeError(
            f"pi0 needs a later transformers than {transformers.__version__}, whose processor cannot save a robot's "
            "statistics. Run: pip install 'transformers>=5.27'"
        )


def tower_owner(model: PreTrainedModel) -> PreTrainedModel:
    """The part of a model whose submodules are the tower and the LLM. As a rule that is its base model."""
    return getattr(model.base_model, "vlm", model.base_model)
