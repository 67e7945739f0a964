"""The model that Triton's Python backend runs."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import triton_python_backend_utils as triton

from visionbridge.errors import VisionBridgeError
from visionbridge.runtime import Encoder, ImageFeatures
from visionbridge.runtime.media.images import ImageSource
from visionbridge.runtime.requests import ImageRequest, geometry_of
from visionbridge.serving.messages import for_client, is_our_fault


class TritonPythonModel:
    def initialize(self, arguments: dict[str, str]) -> None:
        settings = json.loads(arguments["model_config"])["parameters"]
        backend, precision = (settings[name]["string_value"] for name in ("backend", "precision"))
        on_gpu = arguments["model_instance_kind"] == "GPU"
        self._encoder = Encoder.load(
            Path(arguments["model_repository"], arguments["model_version"], "bundle"),
            "cpu" if backend == "auto" and not on_gpu else backend,
            precision,
            int(arguments["model_instance_device_id"]) if on_gpu else 0,
        )

    def execute(self, requests: list[Any]) -> list[Any]:
        asked = list(map(self._images_of, requests))
        results = iter(self._encoder.run_each([found for found in asked if isinstance(found, list)]))
        folder, views = self._encoder.bundle.folder, geometry_of(self._encoder.manifest).has_views
        return [_response(next(results) if isinstance(found, list) else found, folder, views) for found in asked]

    def _images_of(self, request: Any) -> list[ImageRequest] | VisionBridgeError:
        def column(name: str) -> list[Any]:
            tensor = triton.get_input_tensor_by_name(request, name)
            return [None] * len(images) if tensor is None else tensor.as_numpy().ravel().tolist()

        images = triton.get_input_tensor_by_name(request, "image").as_numpy().ravel().tolist()
        found: list[ImageRequest] = []
        try:
            for image, budget, prompt in zip(images, column("max_tokens"), column("prompt"), strict=True):
                options = self._encoder.options(budget, "resize", None if prompt is None else prompt.decode())
                found.append(
                    ImageRequest(ImageSource(f"image {len(found)}", bytes(image)), self._encoder.manifest, options)
                )
                found[-1].tokens()  # so that what is no image at all costs the others nothing
        except UnicodeDecodeError:
            return VisionBridgeError("The prompt is not UTF-8.")
        except VisionBridgeError as error:
            return error
        return found


def _response(result: list[ImageFeatures] | Exception, bundle: Path, has_views: bool) -> Any:
    if not isinstance(result, list):
        code = triton.TritonError.INTERNAL if is_our_fault(result) else triton.TritonError.INVALID_ARG
        return triton.InferenceResponse(error=triton.TritonError(for_client(result, bundle), code))
    outputs = {
        "embeddings": _padded([image.embeddings for image in result]),
        "tokens": np.array([[len(image.embeddings)] for image in result], np.int32),
        "grid": np.array([image.grid for image in result], np.int32),
    }
    if has_views:
        outputs["tile_tokens"] = np.array([[image.tile_tokens] for image in result], np.int32)
    if result[0].deepstack is not None:
        outputs["deepstack"] = _padded([image.deepstack for image in result])
    return triton.InferenceResponse([triton.Tensor(name, array) for name, array in outputs.items()])


def _padded(parts: list[Any]) -> np.ndarray:
    """One request's images, with zeros after the tokens of the shorter."""
    longest = max(parts, key=lambda part: part.shape[-2])
    padded = np.zeros((len(parts), *longest.shape), np.float32)
    for target, part in zip(padded, parts, strict=True):
        target[..., : part.shape[-2], :] = part
    return padded
