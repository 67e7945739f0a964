"""`Encoder`: images in, rows out."""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property, partial
from itertools import islice
from typing import Any

import numpy as np

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.manifest import Manifest, Precision
from visionbridge.bundle.probes import Probes
from visionbridge.bundle.rules import BestFit
from visionbridge.bundle.text import NO_TOKEN, Text
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.backends import Backend, Lane, open_backend
from visionbridge.runtime.cache import FeatureCache
from visionbridge.runtime.features import Array, Features, ImageFeatures
from visionbridge.runtime.images import ImageInput, ImageSource, listed
from visionbridge.runtime.jobs import Job, Options, geometry_of
from visionbridge.runtime.passes import run_jobs
from visionbridge.runtime.prompts import PaddingSide, Prompt, Prompter, check_context, open_tokenizer
from visionbridge.runtime.stitching import Stitcher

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
        if prompt is not None and not isinstance(prompt, str) and len(entries := list(entries)) != len(prompt):
            raise VisionBridgeError(f"There are {len(prompt)} prompts for {len(entries)} images or lists of images.")
        self.options(max_tokens, reduction, "")
        texts: list[str | None] = []

        def jobs() -> Iterator[Job]:
            for index, entry in enumerate(entries):
                nested = isinstance(entry, list | tuple)
                group: Any = entry if nested else [entry]
                sizes.append(len(group) if nested else None)
                text = prompt if prompt is None or isinstance(prompt, str) else prompt[index]
                for image in group:
                    options = self.options(max_tokens, reduction, text, len(group) > 1)
                    source = ImageSource.read(image, f"image {len(texts)}")
                    texts.append(text)
                    yield Job(source, self.manifest, options)

        found = self.run(jobs(), on_device)
        if self.manifest.instruction:
            found = [replace(image, prompt=self._unmarked(t or "")) for image, t in zip(found, texts, strict=True)]
        remaining = iter(found)
        return [next(remaining) if size is None else list(islice(remaining, size)) for size in sizes]

    def options(
        self,
        max_tokens: int | None = None,
        reduction: str = "resize",
        prompt: str | None = None,
        accompanied: bool = False,
    ) -> Options:
        """What `encode` makes of its arguments, less whatever this tower's rows do not depend on."""
        rule, reads, ids = geometry_of(self.manifest), self.manifest.instruction, None
        if reads is not None:
            if not isinstance(prompt, str):
                raise VisionBridgeError("This model's rows depend on the question. Pass its text as the prompt.")
            ids = tuple(self._instruction_tokenizer.encode(self._unmarked(prompt)).ids)
            if len(ids) > reads.longest:
                raise VisionBridgeError(f"The prompt has {len(ids)} tokens, and the tower reads up to {reads.longest}.")
        accompanied = accompanied and isinstance(rule, BestFit) and rule.several is not None
        return Options(max_tokens, reduction, ids, accompanied).checked(self.manifest)

    def run(self, jobs: Iterable[Job], on_device: bool = False) -> list[ImageFeatures]:
        """`encode`, for images that each have options of their own."""
        results: list[ImageFeatures | None] = []
        misses: list[tuple[int, Hashable]] = []

        def unseen(lane: Lane) -> Iterator[Job]:
            for index, job in enumerate(jobs):
                key = job.key if self._cache.capacity else None
                if cached := key and self._cache.get(key):
                    results.append(cached.copied(partial(lane.copy, on_device=on_device)))
                else:
                    results.append(None)
                    misses.append((index, key))
                    yield job

        with self.tower.lane() as lane:
            encoded = run_jobs(lane, unseen(lane))
            for (index, key), features in zip(misses, encoded, strict=True):
                if key is not None and features.nbytes <= self._cache.capacity:
                    self._cache.put(key, features.copied(partial(lane.copy, on_device=True)))
                results[index] = features if on_device else features.copied(lane.copy)
        return [features for features in results if features is not None]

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

    def count_tokens(self, width: int, height: int, max_tokens: int | None = None, reduction: str = "resize") -> int:
        """The number of rows for an image of this size, upright, without running anything."""
        return Options(max_tokens, reduction).checked(self.manifest).count(self.manifest, width, height)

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

    def check_context(self, prompt: Prompt, features: Features, context: int | None) -> None:
        """Raise, with the `max_tokens` that would do, unless each prompt leaves room in the LLM's context."""
        check_context(self.text, prompt, features, context)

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
        embeddings. Unless `check_llm` is off, an LLM other than the bundle's is refused. A bundle that has no
        placeholder puts the rows before the text, unless it is given a `placeholder_id`.
        """
        stitcher = self._stitcher
        if placeholder_id is not None:
            place = "marker" if stitcher.place == "front" else stitcher.place
            stitcher = replace(stitcher, placeholder_id=placeholder_id, place=place)
        return stitcher.stitch(prompt, features, embed, check_llm)

    def deepstack_rows(self, prompt: Prompt | Any, features: Features, like: Any) -> Any:
        """`[layers, batch, length, hidden]`, zero at text, to add to the hidden states after the LLM's first layers.

        `like` is what `stitch` gave, whose dtype and device the result has. There are no layers for most models.
        """
        if not self.manifest.deepstack:
            return like[None][:0]
        return self._stitcher.deepstack_rows(prompt, features, self.manifest.deepstack, like)

    def cross_attention_rows(self, prompt: Prompt | Any, features: Features, like: Any) -> Any:
        """`[batch, images, rows, hidden]`, padded with zeros, for an LLM that reads its images by cross-attention."""
        if self._stitcher.place != "cross_attention":
            raise VisionBridgeError("This model's rows go into the sequence, which `stitch` does.")
        shape = int(self.manifest.output.shape[1]), self.hidden_size
        return self._stitcher.cross_attention_rows(prompt, features, shape, like)

    @property
    def text(self) -> Text:
        if self.manifest.text is None:
            raise VisionBridgeError("This bundle has no tokenizer. Export it with one.")
        return self.manifest.text

    @cached_property
    def _prompter(self) -> Prompter:
        return Prompter(self.text, self.bundle.checked(self.text.tokenizer))

    @cached_property
    def _stitcher(self) -> Stitcher:
        if (text := self.manifest.text) is None:
            return Stitcher(NO_TOKEN, "front")
        sample = Probes.load(self.bundle.checked(self.manifest.probes)).embedding
        return Stitcher(text.placeholder_id, text.layout.place, sample, text.embedding_scale)

    @cached_property
    def _instruction_tokenizer(self) -> Any:
        assert self.manifest.instruction is not None
        return open_tokenizer(self.bundle.checked(self.manifest.instruction.tokenizer))

    def _unmarked(self, text: str) -> str:
        return text.replace(self.text.image_marker, "")
