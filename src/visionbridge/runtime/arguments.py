"""Reads the images and prompts that `Encoder.encode` was given, and puts its results back into the same shape."""

from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any

from visionbridge.bundle.manifest import Manifest
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.media.images import listed
from visionbridge.runtime.requests import Options
from visionbridge.runtime.video_requests import Request, count_images, read_request


class Arguments:
    """An entry is one image or video, or a list of those that share a prompt.

    Each image is read only when its request is asked for, since an iterator may give one array again and again with
    other pixels in it.
    """

    def __init__(
        self,
        entries: Any,
        prompt: str | Sequence[str] | None,
        manifest: Manifest,
        options_for: Callable[[str | None, bool], Options],
        threads: int,
    ) -> None:
        """`options_for` takes an entry's prompt, and whether the entry has several images."""
        self._entries: Iterable[Any] = listed(entries)
        self._prompt, self._manifest, self._options_for = prompt, manifest, options_for
        self._threads = threads
        self._lengths: list[int | None] = []

    def requests(self) -> Iterator[Request]:
        number = 0
        for entry, prompt in _with_prompts(self._entries, self._prompt):
            is_list = isinstance(entry, list | tuple)
            self._lengths.append(len(entry) if is_list else None)
            is_accompanied = is_list and count_images(entry, self._manifest) > 1
            for image in entry if is_list else [entry]:
                options = self._options_for(prompt, is_accompanied)
                yield read_request(image, f"image {number}", self._manifest, options, self._threads)
                number += 1

    def regrouped(self, features: Iterable[ImageFeatures]) -> list[Any]:
        """The results of all of `requests`, with a list for each entry that was one."""
        remaining = iter(features)
        return [next(remaining) if length is None else list(islice(remaining, length)) for length in self._lengths]


def _with_prompts(entries: Iterable[Any], prompts: str | Sequence[str] | None) -> Iterator[tuple[Any, str | None]]:
    if prompts is None or isinstance(prompts, str):
        yield from ((entry, prompts) for entry in entries)
        return
    found = len(entries) if isinstance(entries, Sized) else 0
    if found in (0, len(prompts)):  # a list of the wrong length is refused before any of it is encoded
        for found, entry in enumerate(entries, 1):
            if found <= len(prompts):
                yield entry, prompts[found - 1]
    if found != len(prompts):
        raise VisionBridgeError(f"There are {len(prompts)} prompts for {found} images or lists of images.")
