"""Loads the bundle in one of vLLM's workers, and checks that it suits the served model and vLLM's processor."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from PIL import Image

from visionbridge.bundle.gates import compare_embeddings
from visionbridge.checkpoints.normalization import Normalization
from visionbridge.errors import GateError, UnavailableError, VisionBridgeError
from visionbridge.integrations.vllm_plugin.families import PIXELS, Family, inner_config
from visionbridge.integrations.vllm_plugin.layouts.base import Fields
from visionbridge.integrations.vllm_plugin.pixels import PixelFormat
from visionbridge.integrations.vllm_plugin.settings import BACKEND_VARIABLE, COMPARE_VARIABLE, Settings
from visionbridge.integrations.vllm_plugin.tower import BundleTower
from visionbridge.runtime import Encoder
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.postprocess.ordering import newline_embeddings
from visionbridge.runtime.requests import geometry_of
from visionbridge.runtime.video_requests import video_settings

log = logging.getLogger("vllm.visionbridge")  # under vLLM's name, so that it goes to vLLM's log
_NO_VIDEO = """To serve images alone, pass --limit-mm-per-prompt '{"video": 0}'."""


def start_tower(settings: Settings, family: Family, model_config: Any, device: torch.device) -> BundleTower:
    """`model_config` is vLLM's `ModelConfig`. Raises, with the cause, unless the tower can stand in for vLLM's."""
    from vllm.distributed import get_tensor_model_parallel_rank
    from vllm.multimodal import MULTIMODAL_REGISTRY

    with _usual_defaults():
        encoder = load_encoder(settings, device)
        source, config = encoder.manifest.source, model_config.hf_config
        if source.family not in (family.exported_as or (config.model_type,)):
            raise VisionBridgeError(
                f"The bundle {settings.bundle} is of a {source.family} model ({source.name}), and vLLM serves a "
                f"{config.model_type} model. Export a bundle from {model_config.model}."
            )
        processor = MULTIMODAL_REGISTRY.create_processor(model_config)
        is_normalized = not model_config.multimodal_config.mm_device_do_normalize
        pixels = PixelFormat(
            _normalization(family, processor), is_normalized, family.channel_run, family.rounded_values
        )
        tower = BundleTower(encoder, family, inner_config(config), pixels)
        if get_tensor_model_parallel_rank() == 0:  # the other ranks would repeat the same work
            kinds = _kinds(tower, processor, model_config)
            for kind in kinds:
                _check_largest(tower, kind, processor)
            samples = [_check_sample(tower, kind, processor, model_config) for kind in kinds]
            if settings.compare_tower:
                _compare(tower, samples, model_config)
            else:
                log.warning("%s=0, so nothing checks that the bundle holds this model's tower.", COMPARE_VARIABLE)
    log.info("visionbridge runs the tower: %s in %s, %s", settings.bundle, encoder.precision, encoder.tower.description)
    return tower


def _normalization(family: Family, processor: Any) -> Normalization:
    if family.statistics is None:
        return Normalization.of(processor.info.get_hf_processor().image_processor)
    mean, deviation = np.array(family.statistics)
    return Normalization((1 / 255 / deviation).astype(np.float32), (-mean / deviation).astype(np.float32))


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


def _kinds(tower: BundleTower, processor: Any, model_config: Any) -> list[str]:
    """What clients may send. Raises if that includes video, and the tower cannot take it."""
    limit = model_config.multimodal_config.get_limit_per_prompt("video")
    if not limit or "video" not in processor.info.supported_mm_limits:
        return ["image"]
    if tower.family.read_videos is None:
        raise VisionBridgeError(f"This vLLM takes video for this model in a form that the plugin lacks. {_NO_VIDEO}")
    try:
        video_settings(tower.encoder.manifest, "what vLLM's clients may send")
    except VisionBridgeError as error:
        raise VisionBridgeError(f"{error} {_NO_VIDEO}") from error
    return ["image", "video"]


def _check_largest(tower: BundleTower, kind: str, processor: Any) -> None:
    """Now, since an image or a frame that does not fit would stop the server when a client sent it."""
    if not (rule := geometry_of(tower.encoder.manifest)).is_native:  # any number of tiles can be split into batches
        return
    (((plan, tiles), *_),) = tower.read(kind, processor.get_dummy_mm_inputs({kind: 1})["mm_kwargs"].get_data())
    length = len(tiles)
    if plan.views:  # each is a picture of its own, and a thin image's is longer than any of vLLM's largest image
        length = max(rule.most_patches() or 0, *(cut.rows * cut.columns for cut in plan.cuts))
    if not tower.encoder.tower.max_batch((length, *tiles.shape[1:])):
        made = "images" if kind == "image" else "pairs of frames" if plan.frames > 1 else "frames"
        raise VisionBridgeError(
            f"vLLM's processor makes {made} of up to {length} tokens, which the bundle's engine cannot take. Lower "
            "that with --mm-processor-kwargs, or export and build the bundle for larger images."
            + f" {_NO_VIDEO}"
            * (kind == "video")
        )


def _sample_image() -> Image.Image:
    """It is thin, so that it has few tiles. It has black and white, which show a normalization that is out of range."""
    image = scene(460, 110, 0)
    image.paste("black", (205, 0, 230, 25))
    image.paste("white", (230, 0, 255, 25))
    return image


def _sample_video() -> tuple[np.ndarray, dict[str, Any]]:
    """Two different frames, and the metadata that vLLM's decoders give."""
    image = np.asarray(_sample_image())
    timing = {"fps": 2.0, "duration": 1.0, "total_num_frames": 2, "frames_indices": [0, 1]}
    return np.stack([image, image[::-1, ::-1]]), timing | {"video_backend": "opencv", "do_sample_frames": False}


class _Sample(NamedTuple):
    kind: str
    inputs: Fields
    """For transformers."""
    embeddings: np.ndarray
    """Ours, with DeepStack's layers one after another, as transformers has them."""


def _check_sample(tower: BundleTower, kind: str, processor: Any, model_config: Any) -> _Sample:
    """Take one image or video through vLLM's processor and the bundle's tower."""
    prompt, name = processor.dummy_inputs.get_dummy_text({kind: 1}), tower.family.pixel_fields[kind]
    sample = _sample_image() if kind == "image" else _sample_video()
    processed = processor(prompt, processor.info.parse_mm_data({kind: [sample]}))
    fields, (placeholder,) = processed["mm_kwargs"].get_data(), processed["mm_placeholders"][kind]
    if not tower.pixels.describes(fields[name]):
        raise VisionBridgeError(
            f"vLLM's {kind} pixels do not have the normalization of the model's image processor, and a bundle's is "
            "fixed. Remove any such setting from --mm-processor-kwargs."
        )
    (embeddings,) = tower.embed(kind, fields, torch.empty(0, dtype=torch.float32))
    hidden = tower.config.get_text_config().hidden_size
    found, expected = (len(embeddings), tower.encoder.manifest.hidden_size), (placeholder.get_num_embeds(), hidden)
    if found != expected:
        raise VisionBridgeError(
            f"The bundle gives a sample {kind} {found[0]} embeddings of width {found[1]}, and vLLM expects "
            f"{expected[0]} of width {expected[1]}. Export a bundle from {model_config.model}."
        )
    convert = tower.family.for_transformers if kind == "image" else tower.family.video_for_transformers
    inputs = convert({**fields, PIXELS[kind]: tower.pixels.normalized(tower.pixels.levels(fields[name]))})
    return _Sample(kind, inputs, torch.cat(embeddings.split(hidden, dim=1)).numpy())


def _compare(tower: BundleTower, samples: list[_Sample], model_config: Any) -> None:
    """By embeddings and not by names, so that a fine-tune passes only if it left the tower as it was."""
    from visionbridge.integrations.vllm_plugin import reference  # it imports transformers' model code

    manifest, precision = tower.encoder.manifest, tower.encoder.precision
    try:
        request = reference.Request.of(model_config, manifest, tower.family.features)
        references = reference.in_subprocess(request, [sample.inputs for sample in samples])
    except VisionBridgeError as error:
        raise VisionBridgeError(
            f"The bundle cannot be compared with the tower of {model_config.model}. {error} If you know that the "
            f"bundle is this model's, set {COMPARE_VARIABLE}=0."
        ) from error
    for (kind, _, ours), expected in zip(samples, references, strict=True):
        if kind == "video" and len(ours) == len(expected) + newline_embeddings(manifest):
            ours = ours[: len(expected)]  # transformers may add a video's newline only after the tower
        result = compare_embeddings([(ours, expected)], precision, limits=tower.encoder.bundle.limits(precision))
        if not result.passed:
            raise GateError(
                f"The bundle, from {manifest.source.name}, does not match the tower of {model_config.model} on a "
                f"sample {kind}: {'; '.join(result.failures)}. Their weights, settings or normalization differ. Export "
                "a bundle from the model that is served."
            )
        cosine = result.metrics["mean_cosine"]
        log.info("The bundle matches the model's own tower, with a mean cosine of %.6f on a sample %s", cosine, kind)
