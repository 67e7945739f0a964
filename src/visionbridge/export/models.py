"""Export of a transformers vision-language model."""

import os
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from torch import nn

from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.manifest import Origin, Source
from visionbridge.checkpoints.adapters import Adapter, family_name, is_tower_key
from visionbridge.checkpoints.halves import copy_tower, load_tower
from visionbridge.checkpoints.locating import ADAPTER_CONFIG, Checkpoint
from visionbridge.errors import NoSourceError, VisionBridgeError
from visionbridge.export.assembly import parts
from visionbridge.export.families import find_family
from visionbridge.export.modules import modules_subject
from visionbridge.export.pipeline import export
from visionbridge.export.processors import load_processor, with_overrides
from visionbridge.export.reference import Reference
from visionbridge.export.subject import ImageSubject, Language
from visionbridge.progress import task


def export_model(
    model_or_id: Any,
    out: PathLike,
    processor: Any = None,
    precision: str | Sequence[str] = ("fp16",),
    calibration: PathLike | None = None,
    *,
    processor_overrides: Mapping[str, object] | None = None,
    adapter: PathLike | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    engine: bool = True,
    force: bool = False,
) -> Bundle:
    """Export the tower of a hub id, a folder or a loaded model to the bundle `out`, and prove parity.

    FP32 is always exported, beside each `precision`. `processor` is a loaded processor to use instead of the
    checkpoint's, and `processor_overrides` changes settings of its image processor. `adapter` is a PEFT
    adapter to merge. A loaded model is not changed.
    """
    if isinstance(model_or_id, str | os.PathLike):
        model_or_id = Checkpoint.find(model_or_id, revision, trust_remote_code)
    tuned = None if adapter is None else Checkpoint.find(adapter, config=ADAPTER_CONFIG)
    subject = partial(load_subject, model_or_id, processor, processor_overrides or {}, tuned)
    bundle = export(subject, out, precision, calibration, engine, force)
    if isinstance(model_or_id, Checkpoint):
        model_or_id.remember_for(bundle)
    if tuned is not None:
        tuned.remember_for(bundle, "adapter")
    return bundle


def load_subject(
    model: Any, processor: Any, overrides: Mapping[str, object], adapter: Checkpoint | None = None
) -> ImageSubject:
    """`model` is a `Checkpoint` or a loaded model."""
    stored = isinstance(model, Checkpoint)
    if not stored and not hasattr(getattr(model, "config", None), "model_type"):
        raise VisionBridgeError(f"A {type(model).__name__} is not a transformers model. Use `export_modules` for it.")
    if hasattr(model, "peft_config"):
        raise VisionBridgeError("This model has PEFT layers in it. Pass merge_and_unload()'s result, or use `adapter`.")
    if stored and adapter is None and model.file(ADAPTER_CONFIG):
        raise VisionBridgeError(f"{model.location} holds an adapter. Name it with --adapter, beside its base model.")
    model_type = model.model_type() if stored else model.config.model_type
    find_family(model_type)  # before the config is built, which for an unknown model may need its own code
    config = model.config() if stored else model.config
    family = find_family(model_type, getattr(getattr(config, "vision_config", None), "model_type", None))
    with task("Loading the tower"):
        processor = with_overrides(_own_processor(model) if processor is None else processor, overrides)
        if not (hasattr(processor, "image_processor") and hasattr(processor, "tokenizer")):
            raise VisionBridgeError(
                f"A {type(processor).__name__} lacks an image processor or a tokenizer. Pass the whole processor."
            )
        if fixed := sorted(set(overrides) & set(family.settings(processor))):
            raise VisionBridgeError(f"This model's processor sets {fixed[0]} itself, so it cannot be overridden.")
        geometry = family.geometry(processor, config)
        modules, tuned = family.tower_modules, None if adapter is None else Adapter.read(adapter)
        tower = load_tower(model, modules, tuned) if stored else copy_tower(model, modules, tuned)
        if tuned is not None:
            tuned.merge(tower.model, lambda key: family_name(key) if is_tower_key(key, modules) else None)

    origin = model.origin if stored else Origin("memory", type(model).__name__)
    added = {} if adapter is None else {"adapter": adapter.origin}
    source = Source(origin.kind, origin.name, model_type, origin.revision, family.tower_modules, dict(overrides), added)
    placeholder = family.placeholder(processor)
    language = Language(
        processor.tokenizer,
        placeholder,
        family.layout(processor, config),
        processor.chat_template or processor.tokenizer.chat_template,
        processor,
        tower.embedding,
        tower.embedding_scale,
        str(getattr(processor, "image_token", placeholder)),
    )
    return ImageSubject(
        source,
        family.body(tower.model, geometry),
        Reference(processor, tower.model, geometry, family),
        language,
        family.spatial,
        family.deepstack(config),
        family.reader(processor, config),
    )


def load_source(
    bundle: Bundle,
    model: Any = None,
    processor: Any = None,
    trust_remote_code: bool = False,
    given: Mapping[str, PathLike] | None = None,
) -> ImageSubject:
    """The PyTorch tower that a bundle was exported from.

    `model` is a hub id, a folder, a loaded model, or the pair of modules that `export_modules` was given.
    `given` names any `encoder`, `projector` or `adapter` that is not where it was.
    """
    source, given = bundle.manifest.source, given or {}
    if source.family == parts.FAMILY and model is None:
        subject = parts.parts_subject(parts.parts_of(bundle, given, trust_remote_code))
        assert isinstance(subject, ImageSubject)
        return subject
    if isinstance(model, tuple):
        return modules_subject(model[0], model[1], processor)
    if not source.tower_modules:
        raise NoSourceError(f"The bundle came from the modules {source.name}, which only Python can be given.")
    if model is None or isinstance(model, str | os.PathLike):
        model = Checkpoint.of(bundle, model, "--model", trust_remote_code)
    return load_subject(
        model, processor, source.processor_overrides, Checkpoint.adapter_of(bundle, given.get("adapter"))
    )


def load_tower_module(bundle: PathLike, model: Any = None, processor: Any = None) -> nn.Module:
    """The module that was traced into a bundle: the graph's inputs to `[batch, tokens, hidden]`."""
    return load_source(Bundle.open(bundle), model, processor).module


def _own_processor(model: Any) -> Any:
    if isinstance(model, Checkpoint):
        return load_processor(model)
    if not model.name_or_path:
        raise VisionBridgeError("This model was not loaded from a checkpoint, so pass its processor as `processor`.")
    return load_processor(Checkpoint.find(model.name_or_path))
