"""A client of `visionbridge serve`. It needs no backend."""

import io
import os
import time
from collections.abc import Iterable
from typing import Any, Self

from visionbridge.environment import require
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.media.images import ImageInput, ImageSource, listed
from visionbridge.runtime.storage.files import load_features

require("The client", "client")

import httpx  # noqa: E402

_BUSY = 429


class Client:
    """Any number of threads may share one. The key defaults to `VISIONBRIDGE_API_KEY`."""

    def __init__(self, url: str, api_key: str | None = None, timeout: float = 600, retries: int = 3) -> None:
        key = api_key or os.environ.get("VISIONBRIDGE_API_KEY")
        headers = {b"Authorization": f"Bearer {key.strip()}".encode()} if key else {}
        self._http, self._retries = httpx.Client(base_url=url, headers=headers, timeout=timeout), retries

    def encode(
        self,
        images: ImageInput | Iterable[ImageInput],
        *,
        max_tokens: int | None = None,
        reduction: str | None = None,
        prompt: str | None = None,
        together: bool = False,
    ) -> list[ImageFeatures]:
        """As `Encoder.encode`. `together` says that the images share one prompt. A full queue is tried again."""
        settings = {"max_tokens": max_tokens, "reduction": reduction, "prompt": prompt, "together": together or None}
        settings = {name: value for name, value in settings.items() if value is not None}
        bodies = [_file(ImageSource.read(image, f"image {index}")) for index, image in enumerate(listed(images))]
        if not bodies:
            return []
        request: dict[str, Any] = {"content": bodies[0], "params": settings}
        if len(bodies) > 1 or prompt is not None:  # a URL is too short for a prompt, and is logged
            request = {"files": [("images", ("image", body)) for body in bodies], "data": settings}
        for attempt in range(self._retries + 1):
            try:
                reply = self._http.post("/v1/encode", **request)
            except httpx.HTTPError as error:
                raise VisionBridgeError(f"The service did not answer: {summary(error)}") from error
            if reply.status_code != _BUSY or attempt == self._retries:
                break
            time.sleep(0.25 * 2**attempt)
        if not reply.is_success:
            ours = reply.headers.get("content-type") == "application/json"
            cause = reply.json().get("detail") if ours else reply.reason_phrase
            raise VisionBridgeError(f"The service answered {reply.status_code}: {cause}")
        return list(load_features(reply.content).values())

    def close(self) -> None:
        self._http.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _file(source: ImageSource) -> bytes:
    if isinstance(source.content, bytes):
        return source.content
    file = io.BytesIO()
    source.decode().save(file, "PNG", compress_level=1, exif=b"")
    return file.getvalue()
