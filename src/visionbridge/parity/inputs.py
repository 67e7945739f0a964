"""The images, videos and pages that `verify` is given, each with its name in the report."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from visionbridge.bundle.manifest import Manifest
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.encoder import Input
from visionbridge.runtime.media.documents import name_of_page, pages_of
from visionbridge.runtime.media.folders import find_images
from visionbridge.runtime.media.images import listed
from visionbridge.runtime.media.page_choice import PageChoice
from visionbridge.runtime.media.pages import Page
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.media.video.clips import Video, holds_video, with_frames
from visionbridge.runtime.video_requests import video_settings

_SYNTHETIC_SIZES = (800, 600), (427, 1280), (1931, 97)


def named_inputs(
    given: Input | Iterable[Input] | None, manifest: Manifest, choice: Mapping[str, Any], pages: PageChoice
) -> list[tuple[str, Input]]:
    """`choice` has the settings of `Video` for each video's file. With nothing given, these are synthetic images."""
    if given is None:
        pages.require_document(False)
        if choice:
            raise VisionBridgeError("fps, frames, start and end choose among a video's frames, and no video is named.")
        return [
            ("synthetic, {} x {}".format(*size), scene(*size, 10 + seed)) for seed, size in enumerate(_SYNTHETIC_SIZES)
        ]
    named: list[tuple[str, Input]] = []
    for index, one in enumerate([given] if isinstance(given, Video) else listed(given)):  # type: ignore[arg-type]
        if isinstance(one, str | os.PathLike):
            # From the folder's name on, since a report is passed around and the rest of the path is private.
            paths = find_images([one], videos=manifest.video is not None, pdfs=True)
            named += [(str(path.relative_to(Path(one).parent)), path) for path in paths]
        elif isinstance(one, Video) and isinstance(one.source, str | os.PathLike) and os.path.isfile(one.source):  # noqa: PTH113
            named.append((Path(one.source).name, one))
        else:
            named.append((f"{'video' if holds_video(one) else 'image'} {index}", one))
    if not named:
        raise VisionBridgeError("There are no images to verify on.")
    for name, value in named:
        if holds_video(value):
            video_settings(manifest, name)  # It raises now, since loading the source may take minutes.
    named = [one for name, value in named for one in _as_pages(name, value, pages)]
    pages.require_document(any(isinstance(value, Page) for _, value in named))
    return [(name, value if isinstance(value, Video) else with_frames(value, choice)) for name, value in named]


def _as_pages(name: str, value: Any, choice: PageChoice) -> list[tuple[str, Any]]:
    pages = pages_of(value, name, choice) if isinstance(value, Path | bytes) else None
    return [(name, value)] if pages is None else [(name_of_page(name, page), page) for page in pages]
