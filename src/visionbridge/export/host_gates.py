"""Gates on what the runtime does around the tower: prompts, and the arrangement of tiles' rows."""

from collections.abc import Sequence
from pathlib import Path

import msgspec
import numpy as np
import torch
from PIL import Image

from visionbridge.bundle.gates import compare_rows
from visionbridge.bundle.limits import judge
from visionbridge.bundle.manifest import GateResult, Manifest
from visionbridge.export.items import together
from visionbridge.export.subject import ImageSubject
from visionbridge.runtime.arranging import arrange, count_rows
from visionbridge.runtime.drawings import scene
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.jobs import Options
from visionbridge.runtime.prompts import Prompter, open_tokenizer


def host_gates(
    subject: ImageSubject, manifest: Manifest, folder: Path, images: Sequence[Image.Image]
) -> list[GateResult]:
    gates = []
    if manifest.text is not None and subject.language is not None and subject.language.processor is not None:
        prompter = Prompter(manifest.text, folder / manifest.text.tokenizer)
        shown = [[image] for image in images]
        if manifest.text.layout.place != "front":  # such processors take one image
            shown.append([images[0], images[-1]])
        different = sum(not _same_prompt(subject, manifest, folder, prompter, group) for group in shown)
        gates.append(judge("prompt", {"different_prompts": different}))
    if subject.reference.calls.tile_features is not None:
        gates.append(_arrangement(subject, manifest))
    return gates


def _same_prompt(
    subject: ImageSubject, manifest: Manifest, folder: Path, prompter: Prompter, images: list[Image.Image]
) -> bool:
    assert manifest.text is not None
    reference, marker = subject.reference, manifest.text.image_marker * (manifest.text.layout.place != "front")
    text = "User: " + f"{marker}\nand " * (len(images) - 1) + f"{marker}what is this?"
    plans = [Options(accompanied=len(images) > 1).plan(manifest, *image.size) for image in images]
    features = [ImageFeatures(np.empty((count_rows(manifest, plan), 0)), plan.grid) for plan in plans]
    ours, theirs = prompter(text, features, "left", True), reference.calls.ask(reference.processor, text, images)

    pairs = [(ours.input_ids, theirs["input_ids"])]
    if ours.token_type_ids is not None:
        pairs.append((ours.token_type_ids, theirs.get("token_type_ids", theirs.get("mm_token_type_ids"))))
    if ours.image_attention_mask is not None:
        pairs.append((ours.image_attention_mask, theirs["image_attention_mask"]))
    if manifest.instruction is not None:
        ids = open_tokenizer(folder / manifest.instruction.tokenizer).encode(text).ids
        pairs.append((np.array([ids]), theirs["qformer_input_ids"]))
    if hasattr(reference.model, "get_rope_index"):
        given = {name: torch.as_tensor(theirs[name]) for name in ("input_ids", "mm_token_type_ids", "image_grid_thw")}
        pairs.append((ours.position_ids, reference.model.get_rope_index(**given)[0]))
    return all(np.array_equal(*pair) for pair in pairs)


def _arrangement(subject: ImageSubject, manifest: Manifest) -> GateResult:
    """PyTorch's rows for each tile, as we arrange them, against its rows for the whole image."""
    reference, (width, height) = subject.reference, subject.geometry.tile
    image = scene(width * 3 // 2, height * 3 // 5, 0)  # few tiles, with padding to drop
    rows = reference.rows(together(reference.items(image)))
    ours = arrange(manifest, Options().plan(manifest, *image.size), rows).embeddings
    gate = compare_rows([(ours, reference.image_rows(image))], "fp32")
    return msgspec.structs.replace(gate, gate=f"{gate.gate} (arrangement)")
