"""Checkpoints whose config.json names another model type than that of the class which reads their images."""

from collections.abc import Mapping
from typing import Any

from transformers import PROCESSOR_MAPPING, AutoProcessor, PreTrainedConfig

_WITH_THINKERS = "qwen2_5_omni", "qwen3_omni_moe"
_LIGHTON_OCR = "lighton_ocr"


def corrected_settings(settings: Mapping[str, Any]) -> dict[str, Any] | None:
    """From the contents of config.json, the settings of the model to load. None if they are those already."""
    kind, classes = settings.get("model_type"), [str(name).lower() for name in settings.get("architectures") or ()]
    # A Qwen Omni model's thinker reads the input and writes the text. Its other parts make speech of that text.
    if kind in _WITH_THINKERS:
        stored = {name: settings[name] for name in ("dtype", "torch_dtype", "quantization_config") if name in settings}
        return stored | dict(settings.get("thinker_config") or {}) | {"model_type": f"{kind}_thinker"}
    # LightOnOCR is published as a Mistral 3, though its tensors' names and its prompt are its own.
    if kind == "mistral3" and "lightonocrforconditionalgeneration" in classes:
        return {**settings, "model_type": _LIGHTON_OCR}
    return None


def processor_loader(config: PreTrainedConfig) -> Any:
    """`AutoProcessor`, unless a checkpoint's files would lead that to the wrong class."""
    return PROCESSOR_MAPPING[type(config)] if config.model_type == _LIGHTON_OCR else AutoProcessor
