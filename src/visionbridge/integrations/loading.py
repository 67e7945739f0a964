"""Loads the rest of a bundle's model in transformers: all but its tower."""

from typing import Any

import torch
from transformers import AutoProcessor

from visionbridge.bundle.folder import PathLike
from visionbridge.checkpoints import partial_loading
from visionbridge.checkpoints.adapters import Adapter
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.errors import VisionBridgeError
from visionbridge.integrations import gemma3n
from visionbridge.runtime import Bridge


def load_rest(encoder: Bridge, checkpoint: Checkpoint, dtype: Any, adapter: PathLike | None, device: str) -> Any:
    """The model, still on the CPU, in the dtype that suits `device`."""
    dtype = dtype or (torch.float32 if device == "cpu" else "auto")
    found = Checkpoint.adapter_of(encoder.bundle, adapter)
    tuned = None if found is None else Adapter.read(found)
    if checkpoint.model_type() != "gemma3n":
        tower = encoder.manifest.source.tower_modules
        return partial_loading.load_llm(checkpoint, tower and (*tower, "audio_tower"), dtype, tuned)  # audio is refused
    model = partial_loading.load_llm(checkpoint, gemma3n.UNUSED_MODULES, dtype, tuned)
    gemma3n.drop_projector(model)
    return model


def usual_device(encoder: Bridge) -> str:
    gpu = encoder.gpu
    return f"cuda:{gpu.index}" if gpu is not None and torch.cuda.is_available() else "cpu"


def load_with_processor(
    encoder: Bridge, model: PathLike | None, processor: Any, dtype: Any, device: str | None, adapter: PathLike | None
) -> tuple[Any, Any]:
    """For a model that only its own kind of checkpoint can complete. The processor is the one it was exported with."""
    checkpoint, source = Checkpoint.of(encoder.bundle, model, "`model`"), encoder.manifest.source
    if (found := checkpoint.model_type()) != source.family:
        raise VisionBridgeError(f"The bundle is of a {source.family} model, and {checkpoint.location} is a {found}.")
    if processor is None:
        borrowed = "processor" in source.parts
        home = Checkpoint.of(encoder.bundle, None, "`processor`", part="processor") if borrowed else checkpoint
        processor = home.load(AutoProcessor, "the processor")
    device = device or usual_device(encoder)
    return load_rest(encoder, checkpoint, dtype, adapter, device).to(device), processor
