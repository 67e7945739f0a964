"""The embeddings of the served checkpoint's own tower, from transformers, in FP32 on the CPU.

They are computed in a process of their own. It gives all of its memory back, and in it vLLM has not put its own config
classes in place of transformers'.
"""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from transformers import AutoConfig

from visionbridge.bundle.manifest import Manifest
from visionbridge.checkpoints.image_features import Inputs, features_from, image_features, joined
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.checkpoints.model_types import corrected_settings
from visionbridge.checkpoints.partial_loading import load_tower
from visionbridge.environment import choose_threads
from visionbridge.errors import VisionBridgeError


@dataclass(frozen=True)
class Request:
    model: str
    revision: str | None
    overrides: Mapping[str, Any]
    """vLLM's `--hf-overrides`, which may change the tower's settings."""
    tower_modules: tuple[str, ...]
    features: Callable[..., Any] | None = None
    """As in `Family`."""

    @classmethod
    def of(cls, model_config: Any, manifest: Manifest, features: Callable[..., Any] | None) -> "Request":
        if callable(model_config.hf_overrides) or model_config.hf_config_path:
            raise VisionBridgeError("Its config comes from a function in hf_overrides, or from --hf-config-path.")
        overrides = model_config.hf_overrides or {}
        return cls(model_config.model, model_config.revision, overrides, manifest.source.tower_modules, features)


@dataclass(frozen=True)
class _Overridden(Checkpoint):
    overrides: Mapping[str, Any] = field(default_factory=dict)

    def config(self) -> Any:
        if corrected_settings(self.settings()) is not None:
            if self.overrides:
                raise VisionBridgeError("--hf-overrides cannot be applied to its config, which names another type.")
            return super().config()
        return self.load(AutoConfig, "config.json", **self.overrides)


@torch.no_grad()
def embeddings(request: Request, samples: Sequence[Inputs]) -> list[np.ndarray]:
    """`[tokens, hidden]` for each image or video. Only the tower's tensors are read."""
    found = Checkpoint.find(request.model, request.revision)
    checkpoint = _Overridden(found.location, found.revision, overrides=request.overrides)
    model, features = load_tower(checkpoint, request.tower_modules).model, request.features or image_features
    return [
        joined(
            features_from(model.get_video_features, one) if "pixel_values_videos" in one else features(model, one)
        ).numpy()
        for one in samples
    ]


def in_subprocess(request: Request, samples: Sequence[Inputs]) -> list[np.ndarray]:
    # vLLM limits its workers' threads, and this process would inherit that.
    environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": str(choose_threads(None))}
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "embeddings.npz"
        command, given = (
            [sys.executable, "-P", "-m", __name__, str(output)],
            pickle.dumps((request, list(map(dict, samples)))),
        )
        done = subprocess.run(command, input=given, capture_output=True, env=environment)
        if done.returncode:
            lines = done.stderr.decode(errors="replace").strip().splitlines()
            killed = f"The process that ran it got signal {-done.returncode}, perhaps for lack of memory."
            raise VisionBridgeError(lines[-1] if lines and done.returncode > 0 else killed)
        with np.load(output) as arrays:
            return list(arrays.values())


if __name__ == "__main__":
    try:
        np.savez(sys.argv[1], *embeddings(*pickle.load(sys.stdin.buffer)))
    except VisionBridgeError as error:
        sys.exit(str(error))
