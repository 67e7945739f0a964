"""`Encoder`: images in, rows out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.manifest import Geometry, Manifest, Precision, Text
from visionbridge.bundle.probes import EmbeddingSample, Probes
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.backends import Backend, Lane, open_backend
from visionbridge.runtime.cache import FeatureCache
from visionbridge.runtime.features import Array, ImageFeatures
from visionbridge.runtime.geometry import plan_image
from visionbridge.runtime.images import ImageInput, ImageSource, listed
from visionbridge.runtime.prompts import Features, PaddingSide, Prompt, Prompter
from visionbridge.runtime.stitching import stitch

DEFAULT_CACHE_BYTES = 256 * 2**20


class Encoder:
    """A bundle's tower, loaded on one backend. Any number of threads may share it."""

    def __init__(self, bundle: Bundle, backend: Backend, cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        if cache_bytes < 0:
            raise VisionBridgeError(f"cache_bytes must be 0 or more, not {cache_bytes}.")
        self.bundle = bundle
        self.tower = backend
        self._cache = FeatureCache(cache_bytes)

    @classmethod
    def load(
        cls,
        bundle: PathLike,
        backend: str = "auto",
        precision: str = "auto",
        device: int = 0,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        gpu_jpeg: bool = True,
    ) -> "Encoder":
        """Open a bundle on `cpu`, `cuda` or `tensorrt`; `auto` takes the fastest that works.

        A backend or precision that is named runs, or this raises. `device` is the GPU's index, and `cache_bytes=0`
        turns the cache off. `gpu_jpeg=False` keeps JPEG decoding on the CPU even where nvImageCodec passes its check.
        """
        opened = Bundle.open(bundle)
        return cls(opened, open_backend(opened, backend, precision, device, gpu_jpeg), cache_bytes)

    @property
    def manifest(self) -> Manifest:
        return self.bundle.manifest

    @property
    def backend(self) -> str:
        return self.tower.name

    @property
    def precision(self) -> Precision:
        return self.tower.precision

    @property
    def hidden_size(self) -> int:
        return self.manifest.hidden_size

    def __repr__(self) -> str:
        return f"Encoder({str(self.bundle.folder)!r}, backend={self.backend!r}, precision={self.precision!r})"

    def encode(self, images: ImageInput | Iterable[ImageInput], on_device: bool = False) -> list[ImageFeatures]:
        """One `ImageFeatures` for each path, file's bytes, PIL image or `[height, width, 3]` uint8 array.

        With `on_device`, the rows stay where the backend made them, as an array that offers DLPack.
        """
        geometry = self._geometry
        results: list[ImageFeatures | None] = []
        misses: list[tuple[int, bytes | None]] = []

        def unseen(lane: Lane) -> Iterator[ImageSource]:
            for index, image in enumerate(listed(images)):
                source = ImageSource.read(image, f"image {index}")
                key = source.key() if self._cache.capacity else None
                if cached := key and self._cache.get(key):
                    results.append(replace(cached, embeddings=lane.copy(cached.embeddings, on_device)))
                else:
                    results.append(None)
                    misses.append((index, key))
                    yield source

        with self.tower.lane() as lane:
            encoded = self._run(lane, geometry, unseen(lane))
            for (index, key), features in zip(misses, encoded, strict=True):
                if key is not None and features.embeddings.nbytes <= self._cache.capacity:
                    self._cache.put(key, replace(features, embeddings=lane.copy(features.embeddings, True)))
                results[index] = features if on_device else replace(features, embeddings=lane.copy(features.embeddings))
        return [features for features in results if features is not None]

    def _run(self, lane: Lane, geometry: Geometry, sources: Iterable[ImageSource]) -> list[ImageFeatures]:
        encoded = []
        for plans, tiles in lane.tiles(sources, geometry):
            rows = lane.run(tiles, merge_equal=True)
            start = 0
            for plan in plans:
                encoded.append(ImageFeatures(rows[start : start + plan.tiles].reshape(-1, self.hidden_size), plan.grid))
                start += plan.tiles
        lane.finish()
        return encoded

    def project(self, features: np.ndarray, on_device: bool = False) -> Array:
        """Run a projector that was exported alone: `[batch, tokens, vision_dim]` to `[batch, tokens, llm_dim]`."""
        if self.manifest.geometry is not None:
            raise VisionBridgeError("This bundle takes images, not a vision encoder's features. Call `encode`.")
        features, width = np.asarray(features), self.manifest.inputs[0].shape[-1]
        if features.dtype.kind != "f" or features.ndim != 3 or features.shape[2] != width or not features.size:
            raise VisionBridgeError(
                f"The projector takes floats of shape [batch, tokens, {width}], not {features.dtype} of shape "
                f"{list(features.shape)}."
            )
        return self.tower.run(np.ascontiguousarray(features, np.float32), on_device)

    def count_tokens(self, width: int, height: int) -> int:
        """The number of rows for an image of this size, upright, without running anything."""
        return plan_image(self._geometry, width, height).tiles * self.manifest.rows_per_tile

    def prompt(
        self,
        text: str | Sequence[str],
        features: Features = (),
        padding_side: PaddingSide = "left",
        add_special_tokens: bool = True,
    ) -> Prompt:
        """Tokenize text that has one placeholder for each image, as the model's processor would.

        Padding is on the left by default, since generation from a batch is wrong otherwise.
        """
        return self._prompter(text, features, padding_side, add_special_tokens)

    def stitch(
        self,
        prompt: Prompt | Any,
        features: Features,
        embed: Any,
        check_llm: bool = True,
        placeholder_id: int | None = None,
    ) -> Any:
        """The LLM's `inputs_embeds`, `[batch, length, hidden]`, in the dtype and on the device of `embed`.

        `prompt` is a `Prompt` or expanded ids, and `embed` the LLM's embedding table or a callable from ids to
        embeddings. Unless `check_llm` is off, an LLM other than the bundle's is refused. `placeholder_id` is for a
        bundle that has no tokenizer.
        """
        if placeholder_id is None:
            placeholder_id = self.text.placeholder_id
        return stitch(prompt, features, embed, placeholder_id, self._embedding if check_llm else None)

    @property
    def _geometry(self) -> Geometry:
        if self.manifest.geometry is None:
            raise VisionBridgeError("This bundle is a projector alone, and takes no images. Call `Encoder.project`.")
        return self.manifest.geometry

    @property
    def text(self) -> Text:
        if self.manifest.text is None:
            raise VisionBridgeError(
                "This bundle has no tokenizer. Export it with one, or give `stitch` a `placeholder_id`."
            )
        return self.manifest.text

    @cached_property
    def _prompter(self) -> Prompter:
        return Prompter(self.text, self.bundle.checked(self.text.tokenizer))

    @cached_property
    def _embedding(self) -> EmbeddingSample | None:
        return Probes.load(self.bundle.checked(self.manifest.probes)).embedding
