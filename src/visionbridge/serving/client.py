"""Clients of `visionbridge serve`. They need no backend."""

import asyncio
import io
import os
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Self, cast

from visionbridge.environment import require
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.runtime.encoder import Input
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.media.images import ImageSource, listed
from visionbridge.runtime.media.video.clips import Video, holds_video
from visionbridge.runtime.requests import ReductionName
from visionbridge.runtime.storage.dtypes import Dtype
from visionbridge.runtime.storage.files import load_features

require("The client", "client")

import httpx  # noqa: E402

_BUSY = 429


class Client:
    """Any number of threads may share one.

    Args:
        url: The service's address.
        api_key: By default, `VISIONBRIDGE_API_KEY`.
        timeout: The seconds to wait for a reply.
        retries: How often to try again when the service is full.
    """

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600, retries: int = 3) -> None:
        self._http, self._retries = httpx.Client(base_url=url, headers=_headers(api_key), timeout=timeout), retries

    def encode(
        self,
        images: Input | Iterable[Input],
        *,
        max_tokens: int | None = None,
        reduction: ReductionName | None = None,
        prompt: str | None = None,
        together: bool = False,
        dtype: Dtype | None = None,
    ) -> list[ImageFeatures]:
        """Have the service encode images.

        Args:
            images, max_tokens, reduction, prompt: As in `Encoder.encode`.
            together: The images share one prompt, which changes some models' tiling.
            dtype: What the embeddings travel in. `float16` and `bfloat16` halve the reply.

        Returns:
            One `ImageFeatures` for each image, in float32.

        Raises:
            VisionBridgeError: An image cannot be read, or the service refuses the request or does not answer.
        """
        if not (request := _request(images, max_tokens, reduction, prompt, together, dtype)):
            return []
        for attempt in range(self._retries + 1):
            with _reaching():
                reply = self._http.post("/v1/encode", **request)
            if reply.status_code != _BUSY or attempt == self._retries:
                break
            time.sleep(_pause(attempt))
        return _features(reply)

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client`, for asyncio. Files are read on a thread, and cancelling a call cancels its work in the service."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600, retries: int = 3) -> None:
        self._http, self._retries = httpx.AsyncClient(base_url=url, headers=_headers(api_key), timeout=timeout), retries

    async def encode(
        self,
        images: Input | Iterable[Input],
        *,
        max_tokens: int | None = None,
        reduction: ReductionName | None = None,
        prompt: str | None = None,
        together: bool = False,
        dtype: Dtype | None = None,
    ) -> list[ImageFeatures]:
        """As `Client.encode`."""
        if not (request := await asyncio.to_thread(_request, images, max_tokens, reduction, prompt, together, dtype)):
            return []
        for attempt in range(self._retries + 1):
            with _reaching():
                reply = await self._http.post("/v1/encode", **request)
            if reply.status_code != _BUSY or attempt == self._retries:
                break
            await asyncio.sleep(_pause(attempt))
        return _features(reply)

    async def close(self) -> None:
        await self._http.aclose()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _headers(api_key: str | None) -> dict[bytes, bytes]:
    key = api_key or os.environ.get("VISIONBRIDGE_API_KEY")
    return {b"Authorization": f"Bearer {key.strip()}".encode()} if key else {}


def _request(
    images: Input | Iterable[Input],
    max_tokens: int | None,
    reduction: str | None,
    prompt: str | None,
    together: bool,
    dtype: str | None,
) -> dict[str, Any]:
    """The arguments for httpx, or none if there are no images."""
    given = {"max_tokens": max_tokens, "reduction": reduction, "prompt": prompt, "together": together or None}
    settings = {name: value for name, value in (given | {"dtype": dtype}).items() if value is not None}
    inputs: list[Any] = list(listed(cast(Any, images)))
    settings |= _frame_settings([one for one in inputs if holds_video(one)])
    sources: Iterable[Any] = (one.source if isinstance(one, Video) else one for one in inputs)
    bodies = [_file(ImageSource.read(source, f"image {index}")) for index, source in enumerate(sources)]
    if len(bodies) == 1 and prompt is None:  # a URL is too short for a prompt, and is logged
        return {"content": bodies[0], "params": settings}
    return {"files": [("images", ("image", body)) for body in bodies], "data": settings} if bodies else {}


def _frame_settings(videos: list[Any]) -> dict[str, Any]:
    names = "fps", "frames", "start", "end"
    choices = {tuple(getattr(video, name) if isinstance(video, Video) else None for name in names) for video in videos}
    if len(choices) > 1 or any(isinstance(video, Video) and video.timestamps is not None for video in videos):
        raise VisionBridgeError("The service takes a video as a file, and one choice of frames for each request.")
    return {name: value for choice in choices for name, value in zip(names, choice, strict=True) if value is not None}


@contextmanager
def _reaching() -> Iterator[None]:
    try:
        yield
    except httpx.HTTPError as error:
        raise VisionBridgeError(f"The service did not answer: {summary(error)}") from error


def _pause(attempt: int) -> float:
    return 0.25 * 2.0**attempt


def _features(reply: httpx.Response) -> list[ImageFeatures]:
    if not reply.is_success:
        ours = reply.headers.get("content-type") == "application/json"
        cause = reply.json().get("detail") if ours else reply.reason_phrase
        raise VisionBridgeError(f"The service answered {reply.status_code}: {cause}")
    return list(load_features(reply.content).values())


def _file(source: ImageSource) -> bytes:
    if isinstance(source.content, bytes):
        return source.content
    file = io.BytesIO()
    source.decode().save(file, "PNG", compress_level=1, exif=b"")
    return file.getvalue()
