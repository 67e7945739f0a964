"""Other ways from image files' bytes to embeddings. Each is the best use of its library that we know."""

import copy
import io
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor
from torchvision.io import ImageReadMode, decode_jpeg
from transformers import PreTrainedModel

from visionbridge.bundle.folder import Bundle
from visionbridge.checkpoints.image_features import Inputs, Nested, joined
from visionbridge.environment import cores
from visionbridge.errors import VisionBridgeError
from visionbridge.export.checks.items import our_items
from visionbridge.export.processors.settings import settings_of
from visionbridge.export.sources.base import TowerSource
from visionbridge.export.tracing import quietly
from visionbridge.geometry import plan_image
from visionbridge.runtime import load_image
from visionbridge.runtime.backends.openvino.library import import_openvino
from visionbridge.runtime.postprocess.ordering import in_llm_order, joined_items

Peer = Callable[[Sequence[bytes]], Tensor]
"""Takes image files, and returns all their embeddings, `[tokens, hidden]`, once the device has computed them."""


def default_processor(source: TowerSource) -> Callable[..., dict[str, Any]]:
    """From images to the model's inputs, with transformers' default and faster image processor."""
    reference = source.reference
    images, name = reference.image_processor, type(reference.image_processor).__name__
    if name.endswith("Pil"):
        reference = replace(reference, processor=getattr(transformers, name.removesuffix("Pil"))(**settings_of(images)))
    ids = source.instruction()
    extra = {} if ids is None else {"instruction": torch.tensor(ids)}
    return lambda images, **options: {**reference.inputs(images, **options), **extra}


def _tiles(inputs: dict[str, Any]) -> Tensor:
    return inputs["pixel_values"].reshape(-1, *inputs["pixel_values"].shape[-3:])


def _require_tiles(source: TowerSource) -> None:
    if len(source.inputs) > 1 or source.reference.calls.tile_features is not None:
        raise VisionBridgeError("it is timed only for towers that take plain tiles")


def _decoded(files: Sequence[bytes]) -> list[Image.Image]:
    return [Image.open(io.BytesIO(file)).convert("RGB") for file in files]


def _finished(embeddings: Nested) -> Tensor:
    embeddings = joined(embeddings)
    if embeddings.is_cuda:
        torch.cuda.synchronize(embeddings.device)
    return embeddings


@torch.inference_mode()
def finished_features(source: TowerSource, model: PreTrainedModel, inputs: Inputs) -> Tensor:
    return _finished(source.reference.calls.features(model, inputs))


def documented(source: TowerSource, device: str, dtype: torch.dtype) -> Peer:
    """transformers as its documentation has it: Pillow, the processor, and `get_image_features` with SDPA."""
    processor, model = default_processor(source), source.reference.model
    if (device, dtype) != ("cpu", torch.float32):
        model = copy.deepcopy(model).to(device, dtype)

    def run(files: Sequence[bytes]) -> Tensor:
        inputs = transformers.BatchFeature(processor(_decoded(files))).to(device, dtype)
        return finished_features(source, model, inputs)

    return run


class Tuned:
    """PyTorch at its best: batched GPU decoding, the processor on the GPU, `torch.compile` and CUDA graphs.

    It compiles our thin wrapper, anew for each batch size, since `get_image_features` would break the graph.
    """

    def __init__(self, source: TowerSource, device: str) -> None:
        _require_tiles(source)
        self._processor, self._device = default_processor(source), device
        # Where padding only builds a large mask that nothing reads, it is turned off.
        makes_mask = "pixel_attention_mask" in source.reference.image_processor.model_input_names
        self._options = {"device": device} | ({"do_pad": False} if makes_mask else {})
        body = copy.deepcopy(source.body).to(device, torch.float16)
        self._body = torch.compile(body, mode="reduce-overhead", dynamic=False, fullgraph=True)

    @torch.no_grad()
    def pixel_values(self, files: Sequence[bytes]) -> Tensor:
        data = [torch.frombuffer(bytearray(file), dtype=torch.uint8) for file in files]
        images = decode_jpeg(data, ImageReadMode.RGB, self._device)
        return _tiles(self._processor(images, **self._options)).half().contiguous()

    @torch.no_grad()
    def tower(self, pixel_values: Tensor) -> Tensor:
        torch.compiler.cudagraph_mark_step_begin()
        return _finished(self._body(pixel_values))

    def __call__(self, files: Sequence[bytes]) -> Tensor:
        return self.tower(self.pixel_values(files))


def exported(source: TowerSource, folder: Path) -> Peer:
    """transformers' own ONNX export of `get_image_features`, with its fusions, on ONNX Runtime's CPU provider."""
    import onnxruntime
    from transformers.exporters.exporter_onnx import OnnxConfig, OnnxExporter

    _require_tiles(source)
    processor, reference = default_processor(source), source.reference
    model = copy.deepcopy(reference.model)

    def forward(pixel_values: Tensor) -> Tensor:
        return _finished(reference.calls.features(model, {"pixel_values": pixel_values}))

    model.forward = forward
    sample = {"pixel_values": torch.randn(1, 3, source.geometry.tile[1], source.geometry.tile[0])}
    with quietly():
        OnnxExporter().export(model, sample, config=OnnxConfig(ort_fusions="cpu")).save_pretrained(folder)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = cores()
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])

    def run(files: Sequence[bytes]) -> Tensor:
        # A tile at a time, which is its fastest on a CPU.
        tiles = _tiles(processor(_decoded(files))).split(1)
        embeddings = [session.run(None, {"pixel_values": tile.numpy()})[0] for tile in tiles if tile.any()]
        return _finished(list(map(torch.from_numpy, embeddings)))

    return run


def openvino_defaults(source: TowerSource, bundle: Bundle) -> Peer:
    """OpenVINO with no settings, which picks BF16 where it can. It is given our FP32 graph and our preprocessing."""
    variant, name = bundle.variant("fp32"), bundle.manifest.inputs[0].name
    bundle.checked(variant.weights)
    request = import_openvino().Core().compile_model(bundle.checked(variant.graph), "CPU").create_infer_request()
    layers, instruction = 1 + source.deepstack, source.instruction()

    def run(files: Sequence[bytes]) -> Tensor:
        outputs = []
        for image in map(load_image, files):
            items = our_items(source.geometry, image, instruction)
            plan = plan_image(source.geometry, *image.size)
            output = joined_items(plan, [request.infer({name: item.items, **item.tables})[0] for item in items])
            features = in_llm_order(bundle.manifest, plan, output)
            outputs.append([features.embeddings, *(features.deepstack if features.deepstack is not None else ())])
        return torch.from_numpy(np.concatenate([image[layer] for layer in range(layers) for image in outputs]))

    return run
