"""Export of an encoder, a projector's file and an LLM that no transformers class joins."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from torch import Tensor, nn

from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.manifest import Origin, Source
from visionbridge.checkpoints.adapter_names import is_tower_key
from visionbridge.checkpoints.adapters import Adapter
from visionbridge.checkpoints.locating import Checkpoint, locate_part, remember
from visionbridge.errors import VisionBridgeError
from visionbridge.export.checks.answers import llm_loader
from visionbridge.export.checks.reference import Calls, Reference
from visionbridge.export.pipeline import export
from visionbridge.export.projectors.files import load_projector, own_name, projector_notes
from visionbridge.export.projectors.kinds import MLP, Linear, Projector
from visionbridge.export.projectors.training_config import TrainingConfig
from visionbridge.export.sources.base import ExportSource, Language, ProjectorSource, TowerSource
from visionbridge.export.sources.encoder import DEFAULT_LAYER, VisionEncoder, load_encoder
from visionbridge.export.sources.llm import load_language
from visionbridge.progress import log, task

FAMILY = "parts"


@dataclass(frozen=True)
class Parts:
    encoder: Checkpoint | None
    projector: Path
    llm: Checkpoint | None
    adapter: Checkpoint | None = None
    settings: Mapping[str, Any] = field(default_factory=dict)
    """`feature_layer`, `class_token` and `activation`, where they were chosen."""
    overrides: Mapping[str, object] = field(default_factory=dict)
    unsaid_activation: str | None = None
    """For a bundle of format 2, which did not record that it had taken GELU for granted."""


def export_parts(
    encoder: PathLike | None,
    projector: PathLike,
    llm: PathLike | None,
    out: PathLike,
    precision: str | Sequence[str] = ("fp16",),
    calibration: PathLike | None = None,
    *,
    feature_layer: int | None = None,
    class_token: bool | None = None,
    activation: str | None = None,
    adapter: PathLike | None = None,
    answers: bool = False,
    processor_overrides: Mapping[str, object] | None = None,
    trust_remote_code: bool = False,
    engine: bool = True,
    force: bool = False,
) -> Bundle:
    """Export a separate encoder and projector to a bundle, and check it against PyTorch.

    A setting that is not given is read from a file that `align` wrote, or from LLaVA's config.json beside the file.
    Where neither says, the features are those of layer -2 without the class token, and images are not padded.

    Args:
        encoder: A hub id or a folder, or None to export the projector alone.
        projector: The projector's file of weights.
        llm: A hub id or a folder, or None for a bundle that makes no prompts.
        out: The bundle's folder.
        precision: Any of `fp16`, `bf16`, `int8` and `fp8`. FP32 is always exported too.
        calibration: Typical images or, for a projector alone, features. INT8 and FP8 need it.
        feature_layer: The index of the encoder's hidden state that the projector reads.
        class_token: Whether the projector reads the class token too.
        activation: An MLP projector's activation, such as `gelu`.
        adapter: The hub id or folder of a PEFT adapter to merge.
        answers: Load the LLM, and judge INT8 and FP8 by its answers.
        processor_overrides: Settings of the image processor to change, such as `{"size.longest_edge": 1024}`.
        trust_remote_code: Let a checkpoint run its own code.
        engine: Build a TensorRT engine for each precision, where this machine can.
        force: Replace a bundle that is already at `out`.

    Returns:
        The bundle that was written.

    Raises:
        GateError: A result differs from PyTorch's by more than its gate allows.
        VisionBridgeError: A part cannot be loaded, the widths differ, a setting contradicts the projector's file, or
            `out` cannot be written.
    """
    chosen = {"feature_layer": feature_layer, "class_token": class_token, "activation": activation}
    settings = {name: value for name, value in chosen.items() if value is not None}
    overrides = dict(processor_overrides or {})
    if encoder is None and (unused := sorted({*settings, *overrides} - {"activation"})):
        raise VisionBridgeError(f"{unused[0]} is a setting of the encoder, and no --encoder was given.")
    notes = projector_notes(projector) if encoder is not None else {}
    for own, trained in (settings, notes.get("settings", {})), (overrides, notes.get("overrides", {})):
        for name, value in trained.items():
            if own.setdefault(name, value) != value:
                raise VisionBridgeError(f"{projector} was trained with {name}={value}, not {own[name]}.")
    if answers and None in (encoder, llm):
        raise VisionBridgeError("--answers needs an --encoder and an --llm.")
    found = [None if name is None else Checkpoint.find(name, None, trust_remote_code) for name in (encoder, llm)]
    if found[0] is not None and "settings" not in notes and found[0].model_type() != "blip-2":  # which has no choices
        _follow_training_config(Path(projector), settings, overrides)
    tuned = None if adapter is None else Checkpoint.find(adapter, kind="adapter")
    parts = Parts(found[0], Path(projector).absolute(), found[1], tuned, settings, overrides)
    for role, checkpoint in zip(("encoder", "llm"), found, strict=True):
        if checkpoint is not None and notes.get(role, checkpoint.origin.name) != checkpoint.origin.name:
            log.warning("The projector was trained with the %s %s, not %s.", role, notes[role], checkpoint.origin.name)
    bundle = export(
        lambda: load_parts_source(parts),
        out,
        precision,
        calibration,
        engine,
        force,
        llm_loader(parts.llm, tuned) if answers else None,
    )
    remember(bundle, "projector", parts.projector)
    for role, checkpoint in ("", parts.llm), ("encoder", parts.encoder), ("adapter", tuned):
        if checkpoint is not None:
            checkpoint.remember_for(bundle, role)
    return bundle


def _follow_training_config(projector: Path, settings: dict[str, Any], overrides: dict[str, object]) -> None:
    """Fills in what the user did not choose."""
    config = TrainingConfig.beside(projector)
    for own, name in (settings, "feature_layer"), (settings, "class_token"), (overrides, "do_pad"):
        if name not in own:
            # Not padding is what an encoder's processor does by itself.
            if (value := config.setting(name)) is not None and (value or name != "do_pad"):
                own[name] = value
        elif config.settings.get(name, own[name]) != own[name]:
            log.warning("Using %s=%s, although %s says %s.", name, own[name], config.path, config.settings[name])
    assumed = [f"the encoder's layer {DEFAULT_LAYER} (--feature-layer)"] * ("feature_layer" not in settings)
    assumed += ["no padding (--processor do_pad=true)"] * ("do_pad" not in {*overrides, *config.settings})
    if assumed:
        log.warning("Nothing says how %s was trained, so this assumes %s.", projector.name, " and ".join(assumed))


def parts_of(bundle: Bundle, given: Mapping[str, PathLike], trust_remote_code: bool) -> Parts:
    """What a bundle's tower was made from. The LLM is not needed for that."""
    source = bundle.manifest.source
    encoder = Checkpoint.of(bundle, given.get("encoder"), "--encoder", trust_remote_code, "encoder")
    projector = Path(given.get("projector") or locate_part(bundle, "projector", "--projector"))
    adapter = Checkpoint.adapter_of(bundle, given.get("adapter"))
    return Parts(encoder, projector, None, adapter, source.settings, source.processor_overrides, "gelu")


class _Tower(nn.Module):
    def __init__(self, encoder: nn.Module, projector: nn.Module) -> None:
        super().__init__()
        self.encoder, self.projector = encoder, projector

    def forward(self, pixels: Tensor) -> Tensor:
        return self.projector(self.encoder(pixels))


def load_parts_source(parts: Parts) -> ExportSource:
    with task("Loading the parts"):
        projector = load_projector(parts.projector, parts.settings.get("activation"), parts.unsaid_activation)
        adapter = None if parts.adapter is None else Adapter.read(parts.adapter)
        language = None if parts.llm is None else load_language(parts.llm, adapter)
        encoder = own = None
        if parts.encoder is not None:
            layer, class_token = parts.settings.get("feature_layer"), parts.settings.get("class_token", False)
            encoder, own = load_encoder(parts.encoder, layer, class_token, parts.overrides)
        check_widths(encoder, projector, language)
        if adapter is not None:
            _merge(adapter, own, projector)

    origins = {name: part.origin for name, part in (("encoder", parts.encoder), ("adapter", parts.adapter)) if part}
    origins["projector"] = Origin("file", parts.projector.name)
    main = parts.llm.origin if parts.llm else Origin("memory", parts.projector.name)
    settings = dict(parts.settings)
    if isinstance(projector, MLP):
        settings["activation"] = projector.activation_name
    provenance = Source(main.kind, main.name, FAMILY, main.revision, (), dict(parts.overrides), origins, settings)
    if encoder is None:
        return ProjectorSource(provenance, projector, projector.vision_dim, language)
    tower = _Tower(encoder.module, projector).eval()
    calls = Calls(features=lambda model, inputs: projector(encoder.features(inputs["pixel_values"])))
    reference = Reference(encoder.processor, tower, encoder.geometry, calls)
    return TowerSource(provenance, tower, reference, language, encoder.spatial and projector.queries is None)


def check_widths(encoder: VisionEncoder | None, projector: Projector, language: Language | None) -> None:
    given = None if encoder is None else encoder.width
    taken = None if language is None or language.embedding is None else language.embedding.rows.shape[1]
    if given not in (None, projector.vision_dim) or taken not in (None, projector.llm_dim):
        facts = [f"the encoder gives {given}"] * (given is not None)
        facts += [f"the projector takes {projector.vision_dim} and gives {projector.llm_dim}"]
        facts += [f"the LLM takes {taken}"] * (taken is not None)
        raise VisionBridgeError(f"The widths do not match: {', '.join(facts)}.")


def _merge(adapter: Adapter, encoder: nn.Module | None, projector: Projector) -> None:
    def in_projector(key: str) -> str | None:
        return f"projector.{own_name(key)}" if re.search(r"(projector|llama_proj)\.", key) else None

    def in_encoder(key: str) -> str | None:
        return re.sub(r"(vision_tower\.)+", "", key) if is_tower_key(key) and not in_projector(key) else None

    layers: Any = projector
    if isinstance(projector, Linear):  # PEFT adapts only an nn.Linear, so one is given the same parameters
        layers = nn.Linear(projector.vision_dim, projector.llm_dim, device="meta")
        layers.weight, layers.bias = projector.weight, projector.bias
    replace(adapter, name_in_model=in_projector).merge(nn.ModuleDict({"projector": layers}))
    if encoder is not None:
        replace(adapter, name_in_model=in_encoder).merge(encoder)
