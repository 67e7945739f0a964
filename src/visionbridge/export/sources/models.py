"""Export of a transformers vision-language model."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from torch import nn
from transformers import BaseImageProcessor, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.manifest import Origin, Source
from visionbridge.checkpoints.adapters import Adapter
from visionbridge.checkpoints.locating import ADAPTER_CONFIG, Checkpoint
from visionbridge.checkpoints.originals import Original, converted
from visionbridge.checkpoints.partial_loading import copy_tower, load_tower, refuse_missing
from visionbridge.checkpoints.tensors import weights_file
from visionbridge.errors import NoSourceError, VisionBridgeError
from visionbridge.export.checks.answers import llm_loader
from visionbridge.export.checks.reference import Reference
from visionbridge.export.families import Family, find_family
from visionbridge.export.pipeline import export
from visionbridge.export.processors.loading import load_processor
from visionbridge.export.processors.settings import check_padding, using_processor, with_overrides
from visionbridge.export.processors.tokenizers import token_id
from visionbridge.export.processors.video import VideoSupport
from visionbridge.export.sources import parts
from visionbridge.export.sources.base import Language, TowerSource
from visionbridge.export.sources.modules import modules_source
from visionbridge.geometry import Geometry
from visionbridge.progress import log, task
from visionbridge.runtime.media.synthetic import scene

type SourceModel = PathLike | PreTrainedModel | tuple[nn.Module, nn.Module]
"""A hub id, a folder, a loaded model, or the encoder and the projector that `export_modules` was given."""


def export_model(
    model_or_id: PathLike | Checkpoint | PreTrainedModel,
    out: PathLike,
    processor: PathLike | ProcessorMixin | None = None,
    precision: str | Sequence[str] = ("fp16",),
    calibration: PathLike | None = None,
    *,
    processor_overrides: Mapping[str, object] | None = None,
    adapter: PathLike | None = None,
    answers: bool = False,
    revision: str | None = None,
    trust_remote_code: bool = False,
    video: bool = True,
    engine: bool = True,
    force: bool = False,
) -> Bundle:
    """Export the tower of a transformers vision-language model to a bundle, and check it against PyTorch.

    Args:
        model_or_id: A hub id, a folder, or a loaded model, which is not changed.
        out: The bundle's folder.
        processor: Used instead of the checkpoint's: a loaded processor, or the hub id or folder to borrow one from.
        precision: Any of `fp16`, `bf16`, `int8` and `fp8`. FP32 is always exported too.
        calibration: A folder of typical images or videos, which INT8 and FP8 need.
        processor_overrides: Settings of the image processor to change, such as `{"size.longest_edge": 1024}`.
        adapter: The hub id or folder of a PEFT adapter to merge.
        answers: Load the LLM, and judge INT8 and FP8 by its answers.
        revision: A branch, tag or commit on the hub.
        trust_remote_code: Let a checkpoint run its own code.
        video: Export for video too, if the model takes it.
        engine: Build a TensorRT engine for each precision, where this machine can.
        force: Replace a bundle that is already at `out`.

    Returns:
        The bundle that was written.

    Raises:
        GateError: A result differs from PyTorch's by more than its gate allows.
        VisionBridgeError: The model cannot be found or is not supported, an option is wrong, or `out` cannot be
            written.
    """
    model, tuned = model_or_id, None if adapter is None else Checkpoint.find(adapter, kind="adapter")
    if isinstance(model, str | os.PathLike):
        model = Checkpoint.find(model, revision, trust_remote_code, "model or adapter")
        if model.file(ADAPTER_CONFIG):
            model, tuned = _base_of(model), tuned or model
    elif answers and tuned is not None:
        raise VisionBridgeError("Answers need the adapter in the LLM too. Merge it first, or name the model's folder.")
    if isinstance(processor, str | os.PathLike):
        processor = Checkpoint.find(processor, None, trust_remote_code, "processor")
    load = partial(load_model_source, model, processor, processor_overrides or {}, tuned, video)
    bundle = export(load, out, precision, calibration, engine, force, llm_loader(model, tuned) if answers else None)
    for part, checkpoint in ("", model), ("adapter", tuned), ("processor", processor):
        if isinstance(checkpoint, Checkpoint):
            checkpoint.remember_for(bundle, part)
    return bundle


def _base_of(adapter: Checkpoint) -> Checkpoint:
    """The model that an adapter is for: the one in its own folder, or else the one that its config names."""
    if adapter.file("config.json") and weights_file(adapter):
        return adapter
    config, fix = adapter.read_json(ADAPTER_CONFIG), "Name the base model, and this with --adapter."
    if not (base := config.get("base_model_name_or_path")):
        raise VisionBridgeError(f"{adapter.location} is an adapter that does not name its base model. {fix}")
    try:
        return Checkpoint.find(base, config.get("revision"), adapter.trust_remote_code)
    except VisionBridgeError as error:
        raise VisionBridgeError(f"{adapter.location} is an adapter whose base is not found. {fix} {error}") from error


def load_model_source(
    model: Any,
    processor: Any,
    overrides: Mapping[str, object],
    adapter: Checkpoint | None = None,
    video: bool = True,
) -> TowerSource:
    """`model` is a `Checkpoint` or a loaded model. So is `processor`, unless it is None for the model's own."""
    stored = isinstance(model, Checkpoint)
    if not stored and not hasattr(getattr(model, "config", None), "model_type"):
        raise VisionBridgeError(f"A {type(model).__name__} is not a transformers model. Use `export_modules` for it.")
    if hasattr(model, "peft_config"):
        raise VisionBridgeError("This model has PEFT layers in it. Pass merge_and_unload()'s result, or use `adapter`.")
    model = getattr(model, "thinker", model)  # the part of a loaded Qwen Omni model that reads images
    if stored and adapter is None and model.file(ADAPTER_CONFIG):
        adapter = model
    model = converted(model) if stored else model
    model_type = model.model_type() if stored else model.config.model_type
    find_family(model_type)  # before the config is built, which for an unknown model may need its own code
    config = model.config() if stored else model.config
    family = find_family(model_type, getattr(getattr(config, "vision_config", None), "model_type", None))
    given = {"adapter": adapter, "processor": processor, **(model.parts if isinstance(model, Original) else {})}
    added = {role: part.origin for role, part in given.items() if isinstance(part, Checkpoint)}
    with task("Loading the tower"):
        processor = with_overrides(_processor(model, config, family, processor, adapter), overrides)
        with using_processor():
            if fixed := sorted(set(overrides) & set(family.settings(processor))):
                raise VisionBridgeError(f"This model's processor sets {fixed[0]} itself, so it cannot be overridden.")
            geometry, layout = family.geometry(processor, config), family.layout(processor, config)
            placeholder = family.placeholder(processor)
        check_padding(overrides, geometry)
        support = _video_support(family, processor, config, geometry) if video else "It was exported with --no-video."
        geometry = geometry if isinstance(support, str) else support.image_rule or geometry
        if "processor" in added:
            _check_placeholder(processor, placeholder, config)
        modules, tuned = family.tower_modules, None if adapter is None else Adapter.read(adapter)
        tower = load_tower(model, modules, tuned) if stored else copy_tower(model, modules, tuned)

    origin = model.origin if stored else Origin("memory", type(model).__name__)
    provenance = Source(
        origin.kind, origin.name, model_type, origin.revision, family.tower_modules, dict(overrides), added
    )
    language = Language(
        processor.tokenizer,
        placeholder,
        layout,
        processor.chat_template or processor.tokenizer.chat_template,
        processor,
        tower.embedding,
        tower.embedding_scale,
        family.marker(processor) or placeholder,
        family.end_token(tower.model, processor),
    )
    source = TowerSource(
        provenance,
        family.body(tower.model, geometry),
        Reference(processor, tower.model, geometry, family),
        language,
        family.spatial,
        family.deepstack(config),
        family.reader(processor, config),
        support,
    )
    if tower.missing:  # which does no harm if they are of layers that the model never runs, or whose result it drops
        item = source.reference.items(scene(64, 48, 0), source.instruction())[-1]
        if not np.isfinite(source.reference.embeddings(item)).all():
            refuse_missing(model, tower.missing)
    return source


def _video_support(
    family: Family, processor: ProcessorMixin, config: PreTrainedConfig, geometry: Geometry
) -> VideoSupport | str:
    """Or why there is none. Settings that are wrong only for video do not keep a model's images from being exported."""
    if family.video is None:
        return "Its model takes none."
    try:
        with using_processor():
            return family.video(processor, config, geometry)
    except VisionBridgeError as error:
        if getattr(processor, "video_processor", None) is not None:
            log.warning("The bundle will take no video. %s", error)
        return str(error)


def _processor(
    model: Checkpoint | PreTrainedModel,
    config: PreTrainedConfig,
    family: Family,
    given: Checkpoint | ProcessorMixin | None,
    adapter: Checkpoint | None,
) -> ProcessorMixin:
    if given is not None and not isinstance(given, Checkpoint):
        if not (hasattr(given, "image_processor") and hasattr(given, "tokenizer")):
            raise VisionBridgeError(
                f"A {type(given).__name__} lacks an image processor or a tokenizer. Pass the whole processor."
            )
        return given
    if isinstance(model, Original):
        if given is not None:
            raise VisionBridgeError(
                f"{model.location} is in its authors' layout, where config.json says how images are prepared, so it "
                "cannot borrow a processor. Change a setting with --processor."
            )
        return model.processor(adapter)
    if not isinstance(model, Checkpoint):
        model = Checkpoint.find(model.name_or_path) if model.name_or_path and given is None else None
    return load_processor(config, family.processor_defaults(config), model, adapter, given)


def _check_placeholder(processor: ProcessorMixin, placeholder: str, config: PreTrainedConfig) -> None:
    ours, expected = token_id(processor.tokenizer, placeholder), getattr(config, "image_token_id", None)
    if expected not in (None, ours):
        raise VisionBridgeError(
            f"The borrowed processor is another model's: its {placeholder} has the id {ours}, and this model's image "
            f"token is {expected}. Borrow that of the model it was tuned from."
        )


def load_source(
    bundle: Bundle,
    model: SourceModel | None = None,
    processor: PathLike | ProcessorMixin | BaseImageProcessor | None = None,
    trust_remote_code: bool = False,
    given: Mapping[str, PathLike] | None = None,
) -> TowerSource:
    """The PyTorch tower that a bundle was exported from.

    `given` names any `encoder`, `projector`, `adapter` or `processor` that is not where it was.
    """
    provenance, given = bundle.manifest.source, given or {}
    if provenance.family == parts.FAMILY and model is None:
        source = parts.load_parts_source(parts.parts_of(bundle, given, trust_remote_code))
        assert isinstance(source, TowerSource)
        return source
    if isinstance(model, tuple):
        return modules_source(model[0], model[1], processor)
    if not provenance.tower_modules:
        raise NoSourceError(f"The bundle came from the modules {provenance.name}, which only Python can be given.")
    if model is None or isinstance(model, str | os.PathLike):
        model = converted(Checkpoint.of(bundle, model, "--model", trust_remote_code), _encoder_of(bundle, given))
    if isinstance(processor, str | os.PathLike) or (processor is None and "processor" in {*provenance.parts, *given}):
        borrowed = processor or given.get("processor")
        processor = Checkpoint.of(bundle, borrowed, "--processor-from", trust_remote_code, "processor")
    adapter, video = Checkpoint.adapter_of(bundle, given.get("adapter")), bundle.manifest.video is not None
    return load_model_source(model, processor, provenance.processor_overrides, adapter, video)


def _encoder_of(bundle: Bundle, given: Mapping[str, PathLike]) -> Checkpoint | None:
    """A separate encoder that was named, or that the bundle has the commit of. A folder is found by the config."""
    origin = bundle.manifest.source.parts.get("encoder")
    if origin is None or not (origin.kind == "hub" or "encoder" in given):
        return None
    return Checkpoint.of(bundle, given.get("encoder"), "--encoder", part="encoder")


def load_tower_module(
    bundle: PathLike,
    model: SourceModel | None = None,
    processor: PathLike | ProcessorMixin | BaseImageProcessor | None = None,
) -> nn.Module:
    """Load the PyTorch module that was traced into a bundle.

    Args:
        bundle: The bundle's folder.
        model: The source, if the bundle cannot find it: a hub id, a folder, a loaded model, or the `(encoder,
            projector)` that `export_modules` was given.
        processor: Its processor, if that is not the checkpoint's own.

    Returns:
        A float32 module from the graph's inputs to `[batch, tokens, hidden]`.

    Raises:
        NoSourceError: The source cannot be found, and `model` does not name it.
        VisionBridgeError: The bundle or the source cannot be loaded.
    """
    return load_source(Bundle.open(bundle), model, processor).module
