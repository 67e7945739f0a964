"""The plugin's settings. They are environment variables, which vLLM's worker processes inherit."""

import os
from dataclasses import dataclass

from visionbridge.errors import VisionBridgeError
from visionbridge.integrations.vllm_plugin import BUNDLE_VARIABLE

BACKEND_VARIABLE = "VISIONBRIDGE_BACKEND"
PRECISION_VARIABLE = "VISIONBRIDGE_PRECISION"
COMPARE_VARIABLE = "VISIONBRIDGE_COMPARE_TOWER"


@dataclass(frozen=True)
class Settings:
    bundle: str
    backend: str = "auto"
    precision: str = "auto"
    compare_tower: bool = True
    """At start-up, compare the bundle's embeddings with those of the served checkpoint's own tower."""

    @classmethod
    def from_environment(cls) -> "Settings":
        if (compare := os.environ.get(COMPARE_VARIABLE) or "1") not in ("0", "1"):
            raise VisionBridgeError(f"{COMPARE_VARIABLE} must be 0 or 1, not {compare!r}.")
        backend, precision = (os.environ.get(name) or "auto" for name in (BACKEND_VARIABLE, PRECISION_VARIABLE))
        return cls(os.environ[BUNDLE_VARIABLE], backend, precision, compare == "1")
