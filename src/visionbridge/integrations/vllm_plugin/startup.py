"""Loads the bundle in one of vLLM's workers, and checks that it suits the served model and vLLM's processor."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from PIL import Image

from visionbridge.bundle.gates import compare_embeddings
from visionbridge.checkpoints.normalization import Normalization
from visionbridge.errors import GateError, UnavailableError, VisionBridgeError
from visionbridge.integrations.vllm_plugin.families import Family, Fields
from visionbridge.integrations.vllm_plugin.pixels import PixelFormat
from visionbridge.integrations.vllm_plugin.settings import BACKEND_VARIABLE, COMPARE_VARIABLE, Settings
from visionbridge.integrations.vllm_plugin.tower import BundleTower
from visionbridge.runtime import Encoder
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.requests import geometry_of

log = logging.getLogger("vllm.visionbridge")  # under vLLM's name, so that it goes to vLLM's log


def start_tower(settings: Settings, family: Family, model_config: Any, device: torch.device) -> BundleTower:
    """`model_config` is vLLM's `ModelConfig`. Raises, with the cause, unless the tower can stand in for vLLM's."""
    from vllm.distributed import get_tensor_model_parallel_rank
    from vllm.multimodal import MULTIMODAL_REGISTRY

    with _usual_defaults():
        encoder = load_encoder(settings, device)
        source, config = encoder.manifest.source, model_config.hf_config
        if source.family != config.model_type:
            raise VisionBridgeError(
                f"The bundle {settings.bundle} is of a {source.family} model ({source.name}), and vLLM serves a "
                f"{config.model_type} model. Export a bundle from {model_config.model}."
            )
        processor = MULTIMODAL_REGISTRY.create_processor(model_config)
        normalization = Normalization.of(processor.info.get_hf_processor().image_processor)
        is_normalized = not model_config.multimodal_config.mm_device_do_normalize
        tower = BundleTower(encoder, family, config, PixelFormat(normalization, is_normalized, family.channel_run))
        if get_tensor_model_parallel_rank() == 0:  # the other ranks would repeat the same work
            _check_largest_image(tower, processor)
            _check_sample(tower, processor, model_config, settings)
    log.info("visionbridge runs the tower: %s in %s, %s", settings.bundle, encoder.precision, encoder.tower.description)
    return tower


@contextmanager
def _usual_defaults() -> Iterator[None]:
    """vLLM builds a model with its own device and dtype as torch's defaults, under which processors would round."""
    dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.device("cpu"):
            yield
    finally:
        torch.set_default_dtype(dtype)


def load_encoder(settings: Settings, device: torch.device) -> Encoder:
    """vLLM has its own cache of embeddings and decodes the images, so the encoder's cache and decoder are off."""
    backend: Any = settings.backend
    precision: Any = settings.precision
    encoder = Encoder.load(settings.bundle, backend, precision, device.index or 0, cache_bytes=0, gpu_jpeg=False)
    if device.type != "cpu" and encoder.gpu is None and settings.backend == "auto":
        raise UnavailableError(
            f"vLLM runs on {device}, and no GPU backend can run the bundle, so its tower would be far slower than "
            f"vLLM's. Set {BACKEND_VARIABLE}=tensorrt to see the cause, or {BACKEND_VARIABLE}=cpu to accept that."
        )
    return encoder


def _check_largest_image(tower: BundleTower, processor: Any) -> None:
    """Now, since an image that does not fit would stop the server when a client sent it."""
    if not geometry_of(tower.encoder.manifest).is_native:  # any number of tiles can be split into batches
        return
    ((_, tiles),) = tower.read(processor.get_dummy_mm_inputs({"image": 1})["mm_kwargs"].get_data())
    if not tower.encoder.tower.max_batch(tuple(tiles.shape)):
        raise VisionBridgeError(
            f"vLLM's processor makes images of up to {len(tiles)} tokens, which the bundle's engine cannot take. Lower "
            "that with --mm-processor-kwargs, or export and build the bundle for larger images."
        )


def _sample_image() -> Image.Image:
    """It is thin, so that it has few tiles. It has black and white, which show a normalization that is out of range."""
    image = scene(460, 110, 0)
    image.paste("black", (205, 0, 230, 25))
    image.paste("white", (230, 0, 255, 25))
    return image


def _check_sample(tower: BundleTower, processor: Any, model_config: Any, settings: Settings) -> None:
    """Take one image through vLLM's processor and the bundle's tower."""
    prompt = processor.dummy_inputs.get_dummy_text({"image": 1})
    processed = processor(prompt, processor.info.parse_mm_data({"image": [_sample_image()]}))
    fields, (placeholder,) = processed["mm_kwargs"].get_data(), processed["mm_placeholders"]["image"]
    if not tower.pixels.describes(fields["pixel_values"]):
        raise VisionBridgeError(
            "vLLM's pixels do not have the normalization of the model's image processor, and a bundle's is fixed. "
            "Remove any such setting from --mm-processor-kwargs."
        )
    (embeddings,) = tower.embed(fields, torch.empty(0, dtype=torch.float32))
    hidden = model_config.hf_config.get_text_config().hidden_size
    found, expected = (len(embeddings), tower.encoder.manifest.hidden_size), (placeholder.get_num_embeds(), hidden)
    if found != expected:
        raise VisionBridgeError(
            f"The bundle gives an image {found[0]} embeddings of width {found[1]}, and vLLM expects {expected[0]} of "
            f"width {expected[1]}. Export a bundle from {model_config.model}."
        )
    if settings.compare_tower:
        # transformers has DeepStack's layers one after another.
        _compare(tower, fields, torch.cat(embeddings.split(hidden, dim=1)), model_config)
    else:
        log.warning("%s=0, so nothing checks that the bundle holds this model's tower.", COMPARE_VARIABLE)


def _compare(tower: BundleTower, fields: Fields, embeddings: torch.Tensor, model_config: Any) -> None:
    """By embeddings and not by names, so that a fine-tune passes only if it left the tower as it was."""
    from visionbridge.integrations.vllm_plugin import reference  # it imports transformers' model code

    manifest, precision = tower.encoder.manifest, tower.encoder.precision
    exact = tower.pixels.normalized(tower.pixels.levels(fields["pixel_values"]))
    inputs = tower.family.for_transformers({**fields, "pixel_values": exact})
    try:
        expected = reference.in_subprocess(reference.Request.of(model_config, manifest), inputs)
    except VisionBridgeError as error:
        raise VisionBridgeError(
            f"The bundle cannot be compared with the tower of {model_config.model}. {error} If you know that the "
            f"bundle is this model's, set {COMPARE_VARIABLE}=0."
        ) from error
    result = compare_embeddings([(embeddings.numpy(), expected)], precision, limits=manifest.variants[precision].limits)
    if not result.passed:
        raise GateError(
            f"The bundle, from {manifest.source.name}, does not match the tower of {model_config.model}: "
            f"{'; '.join(result.failures)}. Their weights, settings or normalization differ. Export a bundle from the "
            "model that is served."
        )
    log.info("The bundle matches the model's own tower, with a mean cosine of %.6f", result.metrics["mean_cosine"])
