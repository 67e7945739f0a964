"""What LLaVA's config.json, beside a projector's file, says about how the projector was trained."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from visionbridge.errors import VisionBridgeError, summary


@dataclass(frozen=True)
class TrainingConfig:
    """Empty where there is no such file, or it is another model's."""

    path: Path
    settings: dict[str, Any] = field(default_factory=dict)
    """Any of `activation`, `feature_layer`, `class_token` and `do_pad`."""
    unsupported: dict[str, str] = field(default_factory=dict)
    """For each of those that the file gives a value which export cannot follow, that entry of the file."""

    @classmethod
    def beside(cls, projector: Path) -> "TrainingConfig":
        found = cls(projector.with_name("config.json"))
        try:
            config = dict(json.loads(found.path.read_bytes())) if found.path.is_file() else {}
        except (OSError, ValueError, TypeError) as error:
            raise VisionBridgeError(f"Cannot read {found.path}, beside the projector: {summary(error)}") from error
        if any(name.startswith(("mm_vision_", "mm_projector_type")) for name in config):
            found._read_original(config)
        elif "projector_hidden_act" in config:
            found._read_converted(config)
        return found

    def setting(self, name: str) -> Any:
        """None if the file does not say."""
        if name in self.unsupported:
            option = "--processor do_pad" if name == "do_pad" else f"--{name.replace('_', '-')}"
            raise VisionBridgeError(
                f"{self.path} says that the projector was trained with {self.unsupported[name]}, which separate parts "
                f"cannot follow. Export the whole model in transformers' format, or choose with {option}."
            )
        return self.settings.get(name)

    def _read_original(self, config: Mapping[str, Any]) -> None:
        """As LLaVA's own code saves it."""
        kind = config.get("mm_projector_type")
        self._take("activation", config, "mm_projector_type", {"linear": None, **_mlp(kind)})
        self._take_layer(config, "mm_vision_select_layer")
        leading = "siglip" not in str(config.get("mm_vision_tower")).lower()
        self._take("class_token", config, "mm_vision_select_feature", {"patch": False, "cls_patch": leading})
        self._take("do_pad", config, "image_aspect_ratio", {"pad": True, "square": False})

    def _read_converted(self, config: Mapping[str, Any]) -> None:
        """As transformers saves it. `default` drops the first token, which for SigLIP is a patch."""
        self.settings["activation"] = config["projector_hidden_act"]
        self._take_layer(config, "vision_feature_layer")
        clip = (config.get("vision_config") or {}).get("model_type", "clip_vision_model") == "clip_vision_model"
        strategies = {"default": False, "full": True} if clip else {"full": False}
        self._take("class_token", config, "vision_feature_select_strategy", strategies)
        self._take("do_pad", config, "image_grid_pinpoints", {})

    def _take_layer(self, config: Mapping[str, Any], key: str) -> None:
        layer = config.get(key)
        self._take("feature_layer", config, key, {str(layer): layer} if isinstance(layer, int) else {})

    def _take(self, name: str, config: Mapping[str, Any], key: str, meanings: Mapping[str, Any]) -> None:
        if (value := config.get(key)) is None:
            return
        if str(value) not in meanings:
            self.unsupported[name] = f"{key}={value!r}"
        elif meanings[str(value)] is not None:
            self.settings[name] = meanings[str(value)]


def _mlp(kind: object) -> dict[str, str]:
    """`mlp2x_gelu` is two layers with GELU between them."""
    named = re.fullmatch(r"mlp\d+x_(gelu|relu|silu)", str(kind))
    return {named[0]: named[1]} if named else {}
