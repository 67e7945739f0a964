"""Merges a PEFT adapter into one half of a model. PEFT itself needs the whole, which is never loaded."""

import json
import re
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from visionbridge.checkpoints.locating import ADAPTER_CONFIG, Checkpoint
from visionbridge.checkpoints.weights import read_weights
from visionbridge.errors import VisionBridgeError

# Parts of a weight's name that PEFT adds, or that differ between versions of transformers.
_NOISE = {"base_model", "model", "vision_model", "base_layer", "modules_to_save", "default"}
_LORA = re.compile(r"(.*?)\.?lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
_TOWER_TOPS = {
    *("vision_tower", "mm_projector", "multi_modal_projector", "projector", "llama_proj"),
    *("vision_model", "timm_model", "encoder", "embeddings", "qformer"),
}
_UNSUPPORTED = "layer_replication", "use_qalora", "alora_invocation_tokens", "arrow_config", "use_bdlora"
# These change the base weights as they start, so the adapter alone does not describe the result.
_REBASING = "pissa", "olora", "corda", "loftq", "lora_ga"


def plain_name(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _NOISE)


def is_tower_key(key: str, tower_modules: Collection[str] = ()) -> bool:
    """`tower_modules` are the base model's. With none, the key may be from LLaVA's own code, or an encoder's alone."""
    top = next(part for part in key.split(".") if part not in ("base_model", "model"))
    if tower_modules:
        return top in tower_modules or top == "mm_projector"
    return top in _TOWER_TOPS or key.startswith("base_model.model.layers.")


def family_name(key: str) -> str:
    """From LLaVA's own names to transformers'."""
    key = re.sub(
        r"mm_projector\.([02])\.", lambda found: f"multi_modal_projector.linear_{int(found[1]) // 2 + 1}.", key
    )
    return key.replace("vision_tower.vision_tower.", "vision_tower.")


@dataclass(frozen=True)
class Adapter:
    location: str
    config: Mapping[str, Any]
    weights: Mapping[str, Tensor]

    @classmethod
    def read(cls, source: Checkpoint) -> "Adapter":
        path = source.file(ADAPTER_CONFIG)
        file = source.file("adapter_model.safetensors") or source.file("adapter_model.bin")
        if path is None or file is None:
            raise VisionBridgeError(f"{source.location} is not a PEFT adapter: it has no adapter_model.safetensors.")
        with source.reading(ADAPTER_CONFIG):
            config = dict(json.loads(path.read_bytes()))
        refused = [name for name in _UNSUPPORTED if config.get(name)]
        refused += ["peft_type"] * (config.get("peft_type") != "LORA")
        refused += ["init_lora_weights"] * str(config.get("init_lora_weights")).lower().startswith(_REBASING)
        if refused:
            raise VisionBridgeError(
                f"The adapter's {refused[0]}={config.get(refused[0])!r} is not supported. "
                "Merge it with PEFT's merge_and_unload, and export the result."
            )
        rest = source.file("non_lora_trainables.bin")  # where LLaVA keeps its fine-tuned projector
        return cls(source.location, config, read_weights(file) | (read_weights(rest) if rest else {}))

    @torch.no_grad()
    def merge(self, model: nn.Module, name_in_model: Callable[[str], str | None]) -> None:
        """`name_in_model` gives None for a key of the other half."""
        parameters = {plain_name(name): x for name, x in model.named_parameters(remove_duplicate=False)}
        factors: dict[tuple[str, str], dict[str, Tensor]] = {}
        for key, tensor in self.weights.items():
            if (name := name_in_model(key)) is None:
                continue
            if lora := _LORA.fullmatch(name):
                module = key.rpartition(".lora_")[0]
                factors.setdefault((f"{lora[1]}.weight".lstrip("."), module), {})[lora[2]] = tensor.float()
            else:
                self._set(self._find(parameters, name, key), key, tensor)
        for (name, module), parts in factors.items():
            parameter = self._find(parameters, name, module)
            try:
                value = self._adapted(parameter.float(), module, parts)
            except (RuntimeError, KeyError):
                value = torch.empty(0)
            self._set(parameter, module, value)

    def tuned_table(self, module: str, stored: Callable[[], Tensor]) -> Tensor | None:
        """The LLM's embedding table, whose module has this last name, if the adapter changes it."""
        names = {key: key.rpartition(f".{module}.")[2] for key in self.weights if f".{module}." in key}
        names = {key: name for key, name in names.items() if not is_tower_key(key)}
        if not names:
            return None
        saved = [self.weights[key] for key, name in names.items() if plain_name(name) == "weight"]
        table = nn.Embedding.from_pretrained((saved[0] if saved else stored()).float().clone())
        self.merge(table, names.get)
        return table.weight

    def _find(self, parameters: Mapping[str, Tensor], name: str, key: str) -> Tensor:
        if (parameter := parameters.get(plain_name(name))) is None or not parameter.is_floating_point():
            raise VisionBridgeError(f"The adapter {self.location} has {key}, which matches no weight of the model.")
        return parameter

    def _set(self, parameter: Tensor, key: str, value: Tensor) -> None:
        if value.shape != parameter.shape:
            raise VisionBridgeError(
                f"In the adapter {self.location}, {key} does not fit a {list(parameter.shape)} weight."
            )
        parameter.copy_(value)

    def _adapted(self, weight: Tensor, module: str, parts: Mapping[str, Tensor]) -> Tensor:
        prefix = "embedding_" * ("embedding_A" in parts)
        down, up = parts[f"{prefix}A"], parts[f"{prefix}B"]
        patterns = self.config.get("alpha_pattern") or {}
        alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", module))
        scale = next(alphas, self.config["lora_alpha"]) / len(down) ** (0.5 if self.config.get("use_rslora") else 1)
        flipped = bool(prefix or self.config.get("fan_in_fan_out"))
        weight = weight.T if flipped else weight
        weight = weight + scale * (up.flatten(1) @ down.flatten(1)).unflatten(1, weight.shape[1:])
        if "magnitude_vector" in parts:  # DoRA
            gain = parts["magnitude_vector"].flatten() / weight.flatten(1).norm(dim=1)
            weight = weight * gain.reshape(-1, *[1] * (weight.ndim - 1))
        return weight.T if flipped else weight
