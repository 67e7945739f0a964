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

# What LLaVA, PEFT, transformers, MiniGPT-4 and wrappers for training put before a projector's own names.
_PREFIX = re.compile(r"\A((base_model|model|module|_orig_mod)\.)*((mm_|multi_modal_)?projector\.|llama_proj\.)?")
_NOTES = "visionbridge"


def save_projector(projector: nn.Module, path: PathLike, notes: Mapping[str, object] | None = None) -> None:
    """As safetensors. `notes` say what it was trained between."""
    state = {name: tensor.detach().cpu().contiguous() for name, tensor in projector.state_dict().items()}
    write_file(path, save(state, {_NOTES: json.dumps(notes or {})}))


def projector_notes(path: PathLike) -> dict[str, Any]:
    return dict(json.loads(read_metadata(Path(path)).get(_NOTES, "{}")))


def own_name(key: str) -> str:
    key = _PREFIX.sub("", key)
    return re.sub(r"\Alinear_([12])\.", lambda found: f"{2 * int(found[1]) - 2}.", key)


def load_projector(path: PathLike, activation: str | None = None) -> Projector:
    """From safetensors, or from a pickle of tensors alone. `activation` is for an MLP whose file does not say."""
    weights = read_weights(Path(path))
    keys = {own_name(key): key for key in weights}
    state = {name: weights[key] for name, key in keys.items()}
    if repeated := sorted(set(weights) - set(keys.values())):
        raise VisionBridgeError(
            f"{path} holds more than one projector: {repeated[0]} and {keys[own_name(repeated[0])]}."
        )
    try:
        projector = _empty(state, activation)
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
    return projector.eval()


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
