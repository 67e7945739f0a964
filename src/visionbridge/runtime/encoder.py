"""`Encoder`: images in, embeddings out."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from itertools import islice
from typing import Any, Self, overload

import numpy as np

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.identity import tower_id
from visionbridge.bundle.manifest import Precision
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.arguments import Arguments
from visionbridge.runtime.backends.base import Backend
from visionbridge.runtime.backends.choice import open_backend
from visionbridge.runtime.backends.table import BackendName, PrecisionName
from visionbridge.runtime.cache import FeatureCache
from visionbridge.runtime.features import Array, ImageFeatures
from visionbridge.runtime.media.images import ImageInput
from visionbridge.runtime.media.video.clips import Video
from visionbridge.runtime.pipeline import encode_all
from visionbridge.runtime.prompting.bridge import Bridge
from visionbridge.runtime.prompting.messages import Messages, read_messages
from visionbridge.runtime.prompting.prompts import Prompt
from visionbridge.runtime.requests import ReductionName
from visionbridge.runtime.video_requests import Request

Input = ImageInput | Video
DEFAULT_CACHE_BYTES = 256 * 2**20


class Encoder(Bridge):
    """A bundle's tower, loaded on one backend. Make one with `Encoder.load`. Any number of threads may share it."""

    def __init__(self, bundle: Bundle, backend: Backend, cache_bytes: int = DEFAULT_CACHE_BYTES) -> None:
        if cache_bytes < 0:
            raise VisionBridgeError(f"cache_bytes must be 0 or more, not {cache_bytes}.")
        super().__init__(bundle)
        self.tower, self.gpu = backend, backend.gpu
        self._cache = FeatureCache(cache_bytes)
        self._settings: tuple[object, ...] | None = None

    @classmethod
    def load(
        cls,
        bundle: PathLike,
        backend: BackendName = "auto",
        precision: PrecisionName = "auto",
        device: int = 0,
        cache_bytes: int = DEFAULT_CACHE_BYTES,
        gpu_jpeg: bool = True,
        threads: int | None = None,
    ) -> Self:
        """Load a bundle's tower. Once this returns, the bundle's folder is not read again.

        Args:
            bundle: The folder that export wrote, or `hf://owner/name`, from which only what is needed is downloaded.
            backend: `auto` takes the fastest that works here. One that is named runs, or this raises.
            precision: `auto` is FP32 on a CPU and, if the bundle has it, FP16 on a GPU.
            device: The GPU's index.
            cache_bytes: Room for recent images' embeddings. 0 turns the cache off.
            gpu_jpeg: False keeps JPEG decoding on the CPU, even where nvImageCodec passes its check.
            threads: For decoding, and for the tower on a CPU. By default, the cores that the process may use.

        Raises:
            GateError: The backend does not reproduce the embeddings that PyTorch gave at export.
            VisionBridgeError: The bundle is damaged, or this machine cannot run what was named.
        """
        opened = Bundle.open(bundle)
        encoder = cls(opened, open_backend(opened, backend, precision, device, gpu_jpeg, threads), cache_bytes)
        encoder._settings = opened.location, backend, precision, device, cache_bytes, gpu_jpeg, threads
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
        """The name of the backend that runs the tower."""
        return self.tower.name

    @property
    def precision(self) -> Precision:
        """The precision that the tower computes in. Embeddings are returned in float32 all the same."""
        return self.tower.precision

    def __repr__(self) -> str:
        return f"Encoder({self.bundle.location!r}, backend={self.backend!r}, precision={self.precision!r})"

    @overload
    def encode(  # type: ignore[overload-overlap]  # a path is also a sequence of strings
        self,
        images: Input | Iterable[Input],
        on_device: bool = False,
        *,
        max_tokens: int | None = None,
        reduction: ReductionName = "resize",
        prompt: str | Sequence[str] | None = None,
    ) -> list[ImageFeatures]: ...

    @overload
    def encode(
        self,
        images: Iterable[Sequence[Input]],
        on_device: bool = False,
        *,
        max_tokens: int | None = None,
        reduction: ReductionName = "resize",
        prompt: str | Sequence[str] | None = None,
    ) -> list[list[ImageFeatures]]: ...

    def encode(
        self,
        images: Input | Iterable[Input] | Iterable[Sequence[Input]],
        on_device: bool = False,
        *,
        max_tokens: int | None = None,
        reduction: ReductionName = "resize",
        prompt: str | Sequence[str] | None = None,
    ) -> list[ImageFeatures] | list[list[ImageFeatures]]:
        """Turn images and videos into embeddings for the LLM.

        Args:
            images: Paths, `data:` URLs, files' bytes, open files, PIL images, `[height, width, 3]` uint8 RGB arrays
                or uint8 tensors; a video's file in the same ways, or a `Video`; or a list of them for each prompt.
            on_device: Leave the embeddings where the backend made them. On a GPU they are then CuPy arrays.
            max_tokens: The most embeddings that one image or video may have.
            reduction: How `max_tokens` is met.
            prompt: For a tower that reads the question, as InstructBLIP's does: one text, or one for each entry.

        Returns:
            One `ImageFeatures` for each image or video, nested as `images` is. The caller owns their arrays.

        Raises:
            VisionBridgeError: An image cannot be read or cannot meet `max_tokens`, or the tower failed. The message
                names the image.
        """
        self.options(max_tokens, reduction, "")  # bad options are refused even if there are no images
        arguments = Arguments(
            images, prompt, self.manifest, partial(self.options, max_tokens, reduction), self.tower.threads
        )
        return arguments.regrouped(self.run(arguments.requests(), on_device))

    def encode_messages(
        self,
        messages: Messages,
        on_device: bool = False,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool = True,
        variables: Mapping[str, Any] | None = None,
        max_tokens: int | None = None,
        reduction: ReductionName = "resize",
        local_files: bool = True,
    ) -> tuple[Prompt, list[ImageFeatures]]:
        """Encode a conversation's images and videos, and tokenize it by the bundle's chat template.

        Args:
            messages: In OpenAI's form or transformers'. An image or a video is a `data:` URL or, in transformers'
                form, anything that `encode` takes. A web address is never fetched.
            on_device, max_tokens, reduction: As in `encode`.
            tools: The JSON schemas of functions that the model may call.
            add_generation_prompt: End with the start of the assistant's turn.
            variables: Further variables of the template, such as `enable_thinking`.
            local_files: False refuses paths. Pass it for messages that come from a client.

        Returns:
            The prompt, and one `ImageFeatures` for each image, ready for `stitch`.

        Raises:
            VisionBridgeError: As `encode` does; or the messages are malformed, or the template refuses them or would
                leave a part of them out.
        """
        conversation = read_messages(messages, self.manifest)
        text = self.template.render(conversation, tools, add_generation_prompt, variables)
        options = self.options(max_tokens, reduction, text, conversation.images > 1)
        requests = (
            one.request(self.manifest, options, local_files, self.tower.threads) for one in conversation.attachments
        )
        features = self.run(requests, on_device)
        return self.prompt(text, features), features

    def run(self, requests: Iterable[Request], on_device: bool = False) -> list[ImageFeatures]:
        """`encode`, for images that each have options of their own."""
        cache = self._cache
        with self.tower.session() as session:
            features, to_store = encode_all(session, requests, cache, on_device)
        for key, image in to_store.items():
            cache.put(key, image)
        return features

    def run_each(self, groups: Sequence[Sequence[Request]]) -> list[list[ImageFeatures] | Exception]:
        """Several callers' images in one call. A group that fails gets its error, and the others their embeddings."""
        try:
            found = iter(self.run([request for group in groups for request in group]))
        except Exception as error:
            if len(groups) > 1:
                return self.run_each(groups[: len(groups) // 2]) + self.run_each(groups[len(groups) // 2 :])
            # A traceback would keep the images alive, and only an unexpected error needs one.
            return [error.with_traceback(None) if isinstance(error, VisionBridgeError) else error]
        return [list(islice(found, len(group))) for group in groups]

    def project(self, features: np.ndarray, on_device: bool = False) -> Array:
        """Run a projector that was exported alone.

        Args:
            features: Your vision encoder's output, `[batch, tokens, vision_dim]`.
            on_device: As in `encode`.

        Returns:
            `[batch, tokens, llm_dim]`, float32.

        Raises:
            VisionBridgeError: The bundle takes images, or `features` has another shape or is not floating-point.
        """
        if self.manifest.geometry is not None:
            raise VisionBridgeError("This bundle takes images, not a vision encoder's features. Call `encode`.")
        features, width = np.asarray(features), self.manifest.inputs[0].shape[-1]
        if features.dtype.kind != "f" or features.ndim != 3 or features.shape[2] != width or not features.size:
            raise VisionBridgeError(
                f"The projector takes floats of shape [batch, tokens, {width}], not {features.dtype} of shape "
                f"{list(features.shape)}."
            )
        return self.tower.run(Batch(np.ascontiguousarray(features, np.float32)), on_device)


def _load_again(kind: type[Encoder], settings: tuple[Any, ...], tower: str) -> Encoder:
    if tower_id((encoder := kind.load(*settings)).manifest) != tower:
        raise VisionBridgeError(f"The bundle {settings[0]} holds another tower than when this encoder was pickled.")
    return encoder
