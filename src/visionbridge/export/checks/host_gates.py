"""Gates on what the runtime does around the tower: prompts, and the arrangement of tiles' embeddings."""

from collections.abc import Callable, Sequence
from itertools import groupby
from pathlib import Path

import msgspec
import numpy as np
from PIL import Image

from visionbridge.bundle.gates import compare_embeddings
from visionbridge.bundle.limits import judge
from visionbridge.bundle.manifest import GateResult, Manifest
from visionbridge.export.checks.items import together
from visionbridge.export.checks.reference import Inputs, Reference
from visionbridge.export.processors.settings import using_processor
from visionbridge.export.sources.base import TowerSource
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.postprocess.ordering import count_embeddings, in_llm_order, joined_items
from visionbridge.runtime.prompting.prompts import Prompt, Prompter, open_tokenizer
from visionbridge.runtime.requests import Options

_CONTEXT = 6  # tokens, on each side of a difference
_VIEW_EDGES = [int(16 * 1.25**step) for step in range(24)]


def host_gates(
    source: TowerSource, manifest: Manifest, folder: Path, images: Sequence[Image.Image]
) -> list[GateResult]:
    gates = []
    if manifest.text is not None and source.language is not None and source.language.processor is not None:
        prompter = Prompter(manifest.text, (folder / manifest.text.tokenizer).read_bytes())
        shown = [[image] for image in images]
        if manifest.text.layout.place != "front":  # such processors take one image
            shown.append([images[0], images[-1]])
        found = [text for group in shown if (text := _difference(source, manifest, folder, prompter, group))]
        gates.append(prompt_gate(found))
    if source.geometry.has_views:
        gates.append(_arrangement_of_views(source, manifest))
    elif source.reference.calls.tile_features is not None:
        gates.append(_arrangement(source, manifest))
    return gates


def prompt_gate(differences: Sequence[str]) -> GateResult:
    gate = judge("prompt", {"different_prompts": len(differences)})
    return msgspec.structs.replace(gate, failures=(*gate.failures, *differences[:1]))


def _difference(
    source: TowerSource, manifest: Manifest, folder: Path, prompter: Prompter, images: list[Image.Image]
) -> str | None:
    """Where our prompt for these images first differs from the processor's, if it does."""
    assert manifest.text is not None
    reference, marker = source.reference, manifest.text.image_marker * (manifest.text.layout.place != "front")
    text = "User: " + f"{marker}\nand " * (len(images) - 1) + f"{marker}what is this?"
    plans = [Options(accompanied=len(images) > 1).plan(manifest, *image.size) for image in images]
    features = [
        ImageFeatures(np.empty((count_embeddings(manifest, plan), 0)), plan.grid, tile_tokens=plan.tile_tokens)
        for plan in plans
    ]
    ours = prompter(text, features, "left", True)
    with using_processor():
        theirs = reference.calls.ask(reference.processor, text, images)

    instruction = None
    if manifest.instruction is not None:
        instruction = open_tokenizer((folder / manifest.instruction.tokenizer).read_bytes()).encode(text).ids
    return prompt_difference(reference, ours, theirs, instruction)


def prompt_difference(
    reference: Reference, ours: Prompt, theirs: Inputs, instruction: Sequence[int] | None = None
) -> str | None:
    """Where our prompt first differs from the processor's, if it does."""
    if not np.array_equal(ours.input_ids, theirs["input_ids"]):
        name = reference.processor.tokenizer.convert_ids_to_tokens
        return _first_difference("tokens", ours.input_ids, theirs["input_ids"], lambda id: name(id) if id >= 0 else id)
    pairs = {}
    if ours.token_type_ids is not None:
        pairs["token types"] = ours.token_type_ids, theirs.get("token_type_ids", theirs.get("mm_token_type_ids", []))
    if ours.image_attention_mask is not None:
        pairs["image masks"] = ours.image_attention_mask, theirs["image_attention_mask"]
    if instruction is not None:
        pairs["instructions' ids"] = np.array([instruction]), theirs["qformer_input_ids"]
    if hasattr(reference.model, "get_rope_index"):
        with using_processor():
            pairs["positions"] = ours.position_ids, reference.calls.positions(reference.model, theirs)
    return next((_first_difference(what, *pair) for what, pair in pairs.items() if not np.array_equal(*pair)), None)


def _first_difference(what: str, ours: np.ndarray, theirs: np.ndarray, name: Callable[[int], object] = int) -> str:
    both = [np.asarray(values).astype(int).ravel().tolist() for values in (ours, theirs)]
    at = next((i for i, (a, b) in enumerate(zip(*both, strict=False)) if a != b), min(map(len, both)))

    def excerpt(values: list[int]) -> str:
        """The values near the difference. A run of equal ones is shortened, as in `'<image>' x 64`."""
        runs, start = [], 0
        for value, run in groupby(values):
            count = len(list(run))
            if start <= at + _CONTEXT and start + count > at - _CONTEXT:
                runs.append(f"{name(value)!r}" + f" x {count}" * (count > 1))
            start += count
        return f"[{', '.join(runs)}] of {len(values)}"

    return f"the {what} first differ at index {at}: ours are {excerpt(both[0])}, and the processor's {excerpt(both[1])}"


def _arrangement(source: TowerSource, manifest: Manifest) -> GateResult:
    """PyTorch's embeddings for each tile, as we order them, against its embeddings for the whole image."""
    reference, (width, height) = source.reference, source.geometry.tile
    image = scene(width * 3 // 2, height * 3 // 5, 0)  # few tiles, with padding to drop
    return _arranged(reference, manifest, image, reference.embeddings(together(reference.items(image))))


def _arrangement_of_views(source: TowerSource, manifest: Manifest) -> GateResult:
    """The same, for about the smallest image that is cut into tiles, if any is."""
    plans = {(2 * edge, edge): Options().plan(manifest, 2 * edge, edge) for edge in _VIEW_EDGES}
    size = next((size for size, plan in plans.items() if plan.grid[0]), min(plans))
    reference, image = source.reference, scene(*size, 0)
    parts = [reference.embeddings(item) for item in reference.items(image)]
    return _arranged(reference, manifest, image, joined_items(plans[size], parts))


def _arranged(reference: Reference, manifest: Manifest, image: Image.Image, embeddings: np.ndarray) -> GateResult:
    ours = in_llm_order(manifest, Options().plan(manifest, *image.size), embeddings).embeddings
    gate = compare_embeddings([(ours, reference.image_embeddings(image))], "fp32")
    return msgspec.structs.replace(gate, gate=f"{gate.gate} (arrangement)")
