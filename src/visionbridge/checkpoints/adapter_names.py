"""Fits an adapter's names to a model's.

PEFT passes over a key that matches no module, with a warning. Most adapters from before transformers renamed its
modules have such keys, as do those from LLaVA's own code, and would change nothing.
"""

import copy
import re
from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor, nn
from transformers import PreTrainedModel

from visionbridge.checkpoints.names import aliases, renamer
from visionbridge.errors import VisionBridgeError

PREFIX = "base_model.model."
"""What PEFT puts before a model's own names."""
# Parts of a name that depend on which class the adapter was trained in.
_WRAPPERS = {"model", "vision_model", "language_model"}
_TOWER_TOPS = {
    *("vision_tower", "mm_projector", "multi_modal_projector", "projector", "llama_proj"),
    *("vision_model", "timm_model", "encoder", "embeddings", "qformer"),
}


def is_tower_key(key: str, tower_modules: tuple[str, ...] = ()) -> bool:
    """`tower_modules` are the base model's. With none, the key may be from LLaVA's own code, or an encoder's alone."""
    top = next(part for part in key.split(".") if part not in ("base_model", "model"))
    if tower_modules:
        return top in tower_modules or top == "mm_projector"
    return top in _TOWER_TOPS or key.startswith(f"{PREFIX}layers.")


def in_todays_form(weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Early releases of PEFT also saved the adapter's name, and the untrained original of each trained module."""
    plain = {key.replace(".default.", "."): x for key, x in weights.items() if ".original_module." not in key}
    trained = {key.replace(".modules_to_save.", "."): x for key, x in plain.items() if ".modules_to_save." in key}
    return {key: x for key, x in plain.items() if ".modules_to_save." not in key} | trained


def fit(
    config: Any, weights: Mapping[str, Tensor], model: nn.Module, name_in_model: Callable[[str], str | None]
) -> tuple[Any, dict[str, Tensor]]:
    """The adapter's config and weights in the model's own names, with just the targets that it has weights for.

    `name_in_model` gives None for a key of another model. Raises for any other key that the model has no place for.
    """
    from peft import PEFT_TYPE_TO_TUNER_MAPPING
    from peft.utils.constants import DUMMY_TARGET_MODULES

    own = PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type].prefix
    # These decompose each base weight as they load, which needs its values.
    rebased = str(getattr(config, "init_lora_weights", "")).lower() in ("pissa", "olora")
    find, fitted, plain, targets = _finder(model), {}, {}, {}
    for key, tensor in weights.items():
        if key.startswith("base_model.") and not key.startswith(
            PREFIX
        ):  # what all layers share, in methods such as VeRA
            fitted[key] = tensor
        elif (name := name_in_model(key)) is not None:
            name = name.removeprefix(PREFIX)
            if split := re.fullmatch(rf"(.*?)\.((?:base_layer\.)*(?:{own}|token_adapter\.).*)", name):
                module = find(f"{split[1]}.weight", key).rpartition(".")[0]
                if rebased and model.get_submodule(module).weight.is_meta:
                    continue
                fitted[f"{PREFIX}{module}.{split[2]}"] = tensor
                if not split[2].startswith("token_adapter."):
                    targets[module] = key.removeprefix(PREFIX).removesuffix(f".{split[2]}")
            else:
                plain[find(name.replace(".base_layer.", "."), key)] = tensor
    for name, tensor in plain.items():
        module, _, leaf = name.rpartition(".")
        fitted[PREFIX + (f"{module}.base_layer.{leaf}" if module in targets else name)] = tensor

    config = copy.deepcopy(config)
    config.inference_mode = True
    config.modules_to_save = _tied_modules_to_save(config, model, [name for name in plain if PREFIX + name in fitted])
    if not getattr(config, "target_parameters", None):
        config.target_modules = set(targets) or DUMMY_TARGET_MODULES
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    if not any(".token_adapter." in key for key in fitted):
        config.trainable_token_indices = None
    if any(new != old for new, old in targets.items()):
        for setting in "rank_pattern", "alpha_pattern":
            if patterns := getattr(config, setting, None):
                setattr(config, setting, _renamed_patterns(patterns, targets))
    return config, fitted


def _finder(model: nn.Module) -> Callable[[str, str], str]:
    """From a weight's name in an adapter, and the key to blame, to its name in the model."""
    # A quantized layer has no tensor that is named `weight`.
    known = {*model.state_dict(), *(f"{name}.weight" for name, _ in model.named_modules(remove_duplicate=False))}
    rename = renamer(model) if isinstance(model, PreTrainedModel) else str
    unwrapped: dict[str, list[str]] = {}
    for name in known:
        unwrapped.setdefault(_unwrapped(name), []).append(name)

    def find(name: str, key: str) -> str:
        if exact := [found for found in (name, rename(name)) if found in known]:
            return exact[0]
        for guess in name, rename(name), _from_llava(name):
            if len(found := unwrapped.get(_unwrapped(guess), [])) == 1:
                return found[0]
        raise VisionBridgeError(f"it has {key}, which matches no weight of the model. Name its own base model.")

    return find


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _WRAPPERS)


def _from_llava(name: str) -> str:
    """From the names in LLaVA's own code to transformers'."""
    name = re.sub(r"mm_projector\.([02])\.", lambda at: f"multi_modal_projector.linear_{int(at[1]) // 2 + 1}.", name)
    return name.replace("vision_tower.vision_tower.", "vision_tower.")


def _tied_modules_to_save(config: Any, model: nn.Module, saved: list[str]) -> list[str] | None:
    """The `modules_to_save` whose weights are tied, of which PEFT must make copies. Others are loaded in place."""
    endings = tuple(name.rpartition(".")[2] for name in getattr(config, "modules_to_save", None) or ())
    owners = {name: name.rpartition(".")[0] for name in saved if name.endswith(".weight")}
    return [
        owner
        for name, owner in owners.items()
        if owner.endswith(endings) and len(aliases(model, model.get_parameter(name))) > 1
    ] or None


def _renamed_patterns(patterns: Mapping[str, Any], targets: Mapping[str, str]) -> dict[str, Any]:
    """Each target's value by its new name, from the first pattern that matches its old one."""
    values = {}
    for new, old in targets.items():
        if found := [value for pattern, value in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", old)]:
            values[re.escape(new)] = found[0]
    return values
