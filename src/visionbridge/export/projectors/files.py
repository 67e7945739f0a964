"""A projector's file. Its kind and sizes are read from its weights."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save
from torch import Tensor, nn

from visionbridge.bundle.folder import PathLike
from visionbridge.bundle.writing import write_file
from visionbridge.checkpoints.weights import read_metadata, read_weights
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.export.projectors.kinds import MLP, Linear, Perceiver, Projector, QFormer
from visionbridge.export.projectors.training_config import TrainingConfig
from visionbridge.runtime.storage.files import has_metadata

# What LLaVA, PEFT, transformers, MiniGPT-4 and wrappers for training put before a projector's own names.
_PREFIX = re.compile(r"\A((base_model|model|module|_orig_mod)\.)*((mm_|multi_modal_)?projector\.|llama_proj\.)?")
_LLAVAS_NAMES = re.compile(r"(\A|\.)(mm_projector\.|linear_[12]\.)")
_NOTES = "visionbridge"
_ACTIVATIONS = {"GELU(approximate='none')": "gelu", "GELU(approximate='tanh')": "gelu_pytorch_tanh"}
_ACTIVATIONS |= {"ReLU()": "relu", "SiLU()": "silu"}


def is_our_projector(path: Path) -> bool:
    return has_metadata(path, _NOTES)


def save_projector(projector: nn.Module, path: PathLike, notes: Mapping[str, object] | None = None) -> None:
    """Write a projector as safetensors.

    Args:
        projector: One of the four kinds, or a module with the same weights, such as LLaVA's `nn.Sequential`.
        path: The file to write.
        notes: What it was trained between, which is kept as JSON in the file's metadata.

    Raises:
        VisionBridgeError: The file cannot be written.
    """
    state = {name: tensor.detach().cpu().contiguous() for name, tensor in projector.state_dict().items()}
    notes = dict(notes or {})
    if not isinstance(projector, Projector):  # one of ours keeps any activation but GELU among its weights
        between = {_ACTIVATIONS.get(repr(layer)) for layer in projector.children() if not isinstance(layer, nn.Linear)}
        notes["activation"] = between.pop() if len(between) == 1 else None
    write_file(path, save(state, {_NOTES: json.dumps(notes)}))


def projector_notes(path: PathLike) -> dict[str, Any]:
    return dict(json.loads(read_metadata(Path(path)).get(_NOTES, "{}")))


def own_name(key: str) -> str:
    key = _PREFIX.sub("", key)
    return re.sub(r"\Alinear_([12])\.", lambda found: f"{2 * int(found[1]) - 2}.", key)


def load_projector(path: PathLike, activation: str | None = None, otherwise: str | None = None) -> Projector:
    """Read a projector, whose kind and sizes follow from its weights.

    Args:
        path: A safetensors file, or a pickle of tensors alone.
        activation: An MLP's activation, which is needed if its files do not say.
        otherwise: The activation to assume if neither `activation` nor the files say.

    Returns:
        The projector, in evaluation mode.

    Raises:
        VisionBridgeError: The file is not exactly one projector's weights, or an MLP's activation is not known.
    """
    weights = read_weights(path := Path(path))
    keys = {own_name(key): key for key in weights}
    state = {name: weights[key] for name, key in keys.items()}
    if repeated := sorted(set(weights) - set(keys.values())):
        raise VisionBridgeError(
            f"{path} holds more than one projector: {repeated[0]} and {keys[own_name(repeated[0])]}."
        )
    said = activation if "activation" in state else activation or _activation_of(path, weights) or otherwise
    try:
        projector = _empty(state, said if "2.weight" in state else activation)
    except (KeyError, ValueError, IndexError) as error:
        raise VisionBridgeError(
            f"{path} is not a Linear, MLP, Q-Former or Perceiver projector. Its keys begin: "
            f"{', '.join(sorted(weights)[:4]) or 'it has none'}."
        ) from error
    expected = projector.state_dict()
    if surplus := sorted(keys[name] for name in set(state) - set(expected)):
        raise VisionBridgeError(
            f"{path} has {len(surplus)} weights with no place in a {type(projector).__name__}, such as {surplus[0]}."
        )
    if lacking := sorted(set(expected) - set(state) - {"activation"}):
        raise VisionBridgeError(f"{path} lacks {len(lacking)} weights of its projector, such as {lacking[0]}.")
    try:
        projector.load_state_dict(expected | state)
    except RuntimeError as error:
        raise VisionBridgeError(f"The layers in {path} do not fit each other: {summary(error, -1)}") from error
    if "2.weight" in state and "activation" not in state and said is None:
        raise VisionBridgeError(
            f"Nothing says which activation the MLP in {path} was trained with, and no gate could tell a wrong one. "
            "Name it with --activation, such as gelu, gelu_pytorch_tanh, relu or silu."
        )
    return projector.eval()


def _activation_of(path: Path, weights: Mapping[str, Tensor]) -> str | None:
    """From the file's own notes, or else from LLaVA's config.json beside it, or else from LLaVA's names."""
    if _NOTES in read_metadata(path):
        return projector_notes(path).get("activation", "gelu")
    named = "gelu" if all(map(_LLAVAS_NAMES.search, weights)) else None
    return TrainingConfig.beside(path).setting("activation") or named


def _empty(state: Mapping[str, Tensor], activation: str | None) -> Projector:
    if "0.weight" in state:
        layers: list[tuple[int, ...]] = []
        while (name := f"{2 * len(layers)}.weight") in state:
            layers.append(state[name].shape)
        own = bytes(state["activation"].byte().tolist()).decode() if "activation" in state else None
        if own and activation and own != activation:
            raise VisionBridgeError(f"The projector's file says that its activation is {own}, not {activation}.")
        inner = [outputs for outputs, _ in layers[:-1]]
        return MLP(layers[0][1], layers[-1][0], len(layers), inner, own or activation or "gelu", "0.bias" in state)
    if activation is not None:
        raise VisionBridgeError("An activation can be chosen only for an MLP projector.")
    if "weight" in state:
        llm_dim, vision_dim = state["weight"].shape
        return Linear(vision_dim, llm_dim, "bias" in state)
    depth = len({name.split(".")[1] for name in state if name.startswith("layers.")})
    ends, heads = (len(state["vision_norm.weight"]), len(state["output.weight"])), int(state["heads"])
    if "latents" in state:
        queries, width = state["latents"].shape
        return Perceiver(*ends, queries, depth, width, heads)
    queries, width = state["query_tokens"].shape
    crossing = sorted({int(name.split(".")[1]) for name in state if ".crossattention." in name})
    return QFormer(*ends, queries, depth, width, heads, crossing[1] if len(crossing) > 1 else depth)
