"""The images and videos that `verify` is given, each with its name in the report."""

import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from visionbridge.bundle.manifest import Manifest
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime.encoder import Input
from visionbridge.runtime.media.folders import find_images
from visionbridge.runtime.media.images import listed
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.media.video.clips import Video, holds_video, with_frames
from visionbridge.runtime.video_requests import video_settings

_SYNTHETIC_SIZES = (800, 600), (427, 1280), (1931, 97)


def named_inputs(
    given: Input | Iterable[Input] | None, manifest: Manifest, choice: Mapping[str, Any]
) -> list[tuple[str, Input]]:
    """`choice` has the settings of `Video` for each video's file. With nothing given, these are synthetic images."""
    if given is None:
        if choice:
            raise VisionBridgeError("fps, frames, start and end choose among a video's frames, and no video is named.")
        return [
            ("synthetic, {} x {}".format(*size), scene(*size, 10 + seed)) for seed, size in enumerate(_SYNTHETIC_SIZES)
        ]
    named: list[tuple[str, Input]] = []
    for index, one in enumerate([given] if isinstance(given, Video) else listed(given)):  # type: ignore[arg-type]
        if isinstance(one, str | os.PathLike):
            # From the folder's name on, since a report is passed around and the rest of the path is private.
            paths = find_images([one], videos=manifest.video is not None)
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
    return [(name, value if isinstance(value, Video) else with_frames(value, choice)) for name, value in named]
