"""Loads a model's processor, from the folders that hold its parts: the model's, an adapter's, or a borrowed one."""

import inspect
from collections.abc import Mapping
from typing import Any

import transformers
from PIL import Image
from transformers import AutoImageProcessor, AutoTokenizer, PreTrainedConfig, ProcessorMixin

from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.checkpoints.model_types import processor_loader
from visionbridge.errors import VisionBridgeError
from visionbridge.export.processors.settings import has_lanczos

_BORROW = "Borrow that of the model it was tuned from, with --processor-from ID_OR_DIR."


def load_processor(
    config: PreTrainedConfig,
    defaults: Mapping[str, Any],
    model: Checkpoint | None,
    adapter: Checkpoint | None = None,
    borrowed: Checkpoint | None = None,
) -> ProcessorMixin:
    """The borrowed processor, or the model's with any parts that were saved beside the adapter in training.

    The tokenizer is that of the last fine-tune to save one, since it may have added tokens. `defaults` are settings
    that follow from the model's config, for a processor that was saved before it had them.
    """
    own = [folder for folder in (model, adapter) if folder is not None]
    whole = borrowed or next((folder for folder in own if _image_settings(folder) and folder.has_tokenizer), None)
    if whole is None:
        raise VisionBridgeError(_lacking(own))
    later = own if borrowed else own[own.index(whole) + 1 :]
    images_from = next((folder for folder in later if _image_settings(folder) and not borrowed), whole)
    tokenizer_from = next((folder for folder in reversed(later) if folder.has_tokenizer), whole)
    if not tokenizer_from.has_tokenizer:
        raise VisionBridgeError(_lacking([whole]))
    if unknown := _unknown_image_class(whole):
        raise VisionBridgeError(
            f"{whole.location} names the image processor {unknown}, which transformers lacks. {_usual_class(config)}"
        )

    processor = whole.load(processor_loader(config), "the processor")
    if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
        raise VisionBridgeError(f"The processor of {whole.location} lacks an image processor or a tokenizer. {_BORROW}")
    changes = _settings(processor, images_from) if images_from is not whole else {}
    if tokenizer_from is not whole:
        changes["tokenizer"] = tokenizer = tokenizer_from.load(AutoTokenizer, "the tokenizer")
        # A tokenizer saves the template that it was loaded with, which may be for text alone.
        if tokenizer_from is not images_from and tokenizer.chat_template not in (
            None,
            processor.tokenizer.chat_template,
        ):
            changes["chat_template"] = tokenizer.chat_template
    saved = _settings(processor, whole)
    changes |= _unsaved(defaults, saved | changes)
    if changes:
        with whole.reading("the processor"):
            parts = {name: getattr(processor, name) for name in processor.get_attributes()}
            processor = type(processor)(**saved | parts | changes)
    if images_from is not whole and _unknown_image_class(
        images_from
    ):  # whose settings are those of its base model's class
        processor.image_processor = images_from.load(type(processor.image_processor), "the image processor")
    elif images_from is not whole:
        processor.image_processor = images_from.load(AutoImageProcessor, "the image processor")
    videos_from = next((folder for folder in reversed(later) if _has_video_settings(folder) and not borrowed), None)
    if videos_from is not None and getattr(processor, "video_processor", None) is not None:
        processor.video_processor = videos_from.load(type(processor.video_processor), "the video processor")
    # The default depends on transformers' version. Without Lanczos, torchvision would resize bicubically instead.
    pillow = getattr(processor.image_processor, "resample", None) == Image.Resampling.LANCZOS and not has_lanczos()
    if processor.image_processor.backend != (backend := "pil" if pillow else "torchvision"):
        processor.image_processor = images_from.load(AutoImageProcessor, "the image processor", backend=backend)
    return processor


def _lacking(folders: list[Checkpoint]) -> str:
    if not folders:
        return "This model was not loaded from a checkpoint, so pass its processor as `processor`."
    part = "tokenizer" if _image_settings(folders[0]) else "image processor (preprocessor_config.json)"
    return f"{folders[0].location} has no {part}, so its processor cannot be loaded. {_BORROW}"


def _image_settings(folder: Checkpoint) -> dict[str, Any]:
    nested = folder.read_json("processor_config.json").get("image_processor")
    return nested or folder.read_json("preprocessor_config.json")


def _has_video_settings(folder: Checkpoint) -> bool:
    nested = folder.read_json("processor_config.json").get("video_processor")
    return bool(nested or folder.read_json("video_preprocessor_config.json"))


def _unknown_image_class(folder: Checkpoint) -> str | None:
    settings = _image_settings(folder)
    name = settings.get("image_processor_type")
    known = name is None or "auto_map" in settings or hasattr(transformers, str(name).removesuffix("Fast"))
    return None if known else str(name)


def _usual_class(config: PreTrainedConfig) -> str:
    if type(config) not in transformers.IMAGE_PROCESSOR_MAPPING:
        return _BORROW
    usual = transformers.IMAGE_PROCESSOR_MAPPING[type(config)]["torchvision"].__name__
    return f"Change image_processor_type to {usual} in its processor's JSON file, or pass --processor-from."


def _settings(processor: ProcessorMixin, folder: Checkpoint) -> dict[str, Any]:
    """The arguments of this class of processor that the folder has, but for its parts."""
    with folder.reading("the processor"):
        saved = processor.get_processor_dict(folder.location, revision=folder.revision)[0]
    taken = set(inspect.signature(type(processor).__init__).parameters) - set(processor.get_attributes())
    return {name: value for name, value in saved.items() if name in taken}


def _unsaved(defaults: Mapping[str, Any], saved: Mapping[str, Any]) -> dict[str, Any]:
    # An old processor that was loaded and saved again has null for one setting, and its class's defaults for the rest.
    if any(saved.get(name, "") is None for name in defaults):
        return dict(defaults)
    return {name: value for name, value in defaults.items() if name not in saved}
