"""`Encoder`: images in, rows out."""

from collections.abc import Hashable, Iterable, Iterator, Sequence, Sized
from functools import partial
from itertools import count, islice
from typing import Any, Self

import numpy as np

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.identity import tower_id
from visionbridge.bundle.manifest import Precision
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.backends import Backend, open_backend
from visionbridge.runtime.bridge import Bridge
from visionbridge.runtime.cache import FeatureCache
from visionbridge.runtime.features import Array, ImageFeatures
from visionbridge.runtime.images import ImageInput, ImageSource, listed
from visionbridge.runtime.jobs import Job
from visionbridge.runtime.passes import run_jobs

DEFAULT_CACHE_BYTES = 256 * 2**20


class Encoder(Bridge):
    """A bundle's tower, loaded on one backend. Any number of threads may share it."""

    def __init__(self, bundle: Bundle, backend: Backend, cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        if cache_bytes < 0:
            raise VisionBridgeError(f"cache_bytes must be 0 or more, not {cache_bytes}.")
        super().__init__(bundle)
        self.tower, self.gpu = backend, backend.gpu
        self._cache = FeatureCache(cache_bytes)
        self._settings: tuple[Any, ...] | None = None

    @classmethod
    def load(
        cls,
        bundle: PathLike,
        backend: str = "auto",
        precision: str = "auto",
        device: int = 0,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        gpu_jpeg: bool = True,
        threads: int | None = None,
    ) -> "Encoder":
        """Open a bundle on `cpu`, `cuda` or `tensorrt`; `auto` takes the fastest that works.

        A backend or precision that is named runs, or this raises. `device` is the GPU's index, and `cache_bytes=0`
        turns the cache off. `gpu_jpeg=False` keeps JPEG decoding on the CPU even where nvImageCodec passes its check.
        `threads` is for the tower on a CPU, and for decoding; by default it is the cores that the process may use.
        Once this returns, the folder is not read again.
        """
        opened = Bundle.open(bundle)
        encoder = cls(opened, open_backend(opened, backend, precision, device, gpu_jpeg, threads), cache_bytes)
        encoder._settings = opened.folder, backend, precision, device, cache_bytes, gpu_jpeg, threads
        return encoder

    def __reduce__(self) -> tuple[Any, ...]:
        """It pickles as the arguments of `load`."""
        if self._settings is None:
            raise VisionBridgeError(
                "Only an encoder from `Encoder.load` can be pickled. Make this one in each process."
            )
        return _load_again, (type(self), self._settings, tower_id(self.manifest))

    def close(self) -> None:
        """Free the tower and the cache, once the calls that are running have ended. It may be called again.

        Embeddings that were returned stay valid, and `prompt` and `stitch` still work. `encode` then raises.
        """
        self.tower.close()
        self._cache = FeatureCache(0)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def backend(self) -> str:
        return self.tower.name

    @property
    def precision(self) -> Precision:
        return self.tower.precision

    def __repr__(self) -> str:
        return f"Encoder({str(self.bundle.folder)!r}, backend={self.backend!r}, precision={self.precision!r})"

    def encode(
        self,
        images: ImageInput | Iterable[ImageInput] | Iterable[Sequence[ImageInput]],
        on_device: bool = False,
        *,
        max_tokens: int | None = None,
        reduction: str = "resize",
        prompt: str | Sequence[str] | None = None,
    ) -> list[Any]:
        """One `ImageFeatures` for each path, file's bytes, PIL image or `[height, width, 3]` uint8 array.

        Given a list of images for each prompt, it returns a list for each. With `on_device`, the rows stay where the
        backend made them, as an array that offers DLPack. `max_tokens` bounds each image's rows by a `reduction`:
        `resize`, `average`, `max` or `select`. `prompt` is for a tower that reads it: one text, or one for each entry.
        """
        entries: Any = listed(images)  # type: ignore[arg-type]
        sizes: list[int | None] = []
        if prompt is not None and not isinstance(prompt, str):
            entries = _one_for_each(entries, len(prompt))
        self.options(max_tokens, reduction, "")
        numbers = count()

        def jobs() -> Iterator[Job]:
            for index, entry in enumerate(entries):
                nested = isinstance(entry, list | tuple)
                group: Any = entry if nested else [entry]
                sizes.append(len(group) if nested else None)
                text = prompt if prompt is None or isinstance(prompt, str) else prompt[index]
                for image in group:
                    options = self.options(max_tokens, reduction, text, len(group) > 1)
                    yield Job(ImageSource.read(image, f"image {next(numbers)}"), self.manifest, options)

        remaining = iter(self.run(jobs(), on_device))
        return [next(remaining) if size is None else list(islice(remaining, size)) for size in sizes]

    def run(self, jobs: Iterable[Job], on_device: bool = False) -> list[ImageFeatures]:
        """`encode`, for images that each have options of their own."""
        cache = self._cache
        looked_up: list[tuple[Hashable | None, ImageFeatures | None]] = []

        def misses() -> Iterator[Job]:
            for job in jobs:
                key = job.key if cache.capacity else None
                looked_up.append((key, cached := key and cache.get(key)))
                if cached is None:
                    yield job

        with self.tower.lane() as lane:
            encoded, copy = run_jobs(lane, misses()), partial(lane.copy, on_device=on_device)
            keys = [key for key, cached in looked_up if cached is None]
            new = cache.admitted(zip(keys, encoded, strict=True))
            new = {key: features.copied(partial(lane.copy, on_device=True)) for key, features in new.items()}
            fresh = iter(encoded if on_device else [features.copied(copy) for features in encoded])
            results = [next(fresh) if cached is None else cached.copied(copy) for _, cached in looked_up]
        for key, features in new.items():  # only now are the copies complete, for another lane to read
            cache.put(key, features)
        return results

    def run_each(self, groups: Sequence[Sequence[Job]]) -> list[list[ImageFeatures] | VisionBridgeError]:
        """Several callers' images in one call, in which a bad one fails only its own group."""
        try:
            found = iter(self.run([job for group in groups for job in group]))
        except VisionBridgeError as error:
            if len(groups) == 1:
                return [error.with_traceback(None)]
            return self.run_each(groups[: len(groups) // 2]) + self.run_each(groups[len(groups) // 2 :])
        return [list(islice(found, len(group))) for group in groups]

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
        return self.tower.run(Batch(np.ascontiguousarray(features, np.float32)), on_device)


def _one_for_each(entries: Iterable[Any], prompts: int) -> Iterator[Any]:
    """Without gathering them first, since an iterator may give the same image again with other pixels."""
    found = len(entries) if isinstance(entries, Sized) else 0
    if not found or found == prompts:
        for found, entry in enumerate(entries, 1):
            if found <= prompts:
                yield entry
    if found != prompts:
        raise VisionBridgeError(f"There are {prompts} prompts for {found} images or lists of images.")


def _load_again(kind: type[Encoder], settings: tuple[Any, ...], tower: str) -> Encoder:
    if tower_id((encoder := kind.load(*settings)).manifest) != tower:
        raise VisionBridgeError(f"The bundle {settings[0]} holds another tower than when this encoder was pickled.")
    return encoder
