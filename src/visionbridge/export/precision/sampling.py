"""A bounded sample of the user's images, videos, pages or features, to calibrate on."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from itertools import islice
from pathlib import Path

import numpy as np
from PIL import Image

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.folder import PathLike
from visionbridge.bundle.video import VideoSettings
from visionbridge.errors import VisionBridgeError, summary
from visionbridge.export.checks.excerpts import frames_of_items, spread
from visionbridge.export.checks.items import centre_of, one_item, our_items, picture_of, planned_items
from visionbridge.export.precision.calibration_files import CalibrationFiles
from visionbridge.geometry import Geometry
from visionbridge.geometry.bounds import check_plan
from visionbridge.runtime.media.images import ImageSource
from visionbridge.runtime.media.pages import Page
from visionbridge.runtime.media.video.clips import Video, holds_video, open_recording
from visionbridge.runtime.media.video.sampling import frame_count, frame_indices

_FEWEST_IMAGES = 8
_MOST_IMAGES, _MOST_OPENED = 32, 256
_TILES_PER_IMAGE = 2
_MOST_ITEMS_PER_VIDEO = 8  # A video gives more than an image does only where there are few files.
_PICTURE_EDGE = 448  # for a tower that takes any size
_SET_ASIDE = 4  # one image in this many
_BLANK_LEVELS = 2.0


@dataclass(frozen=True)
class Calibration:
    """Single items, from different files or pages."""

    fitting: list[Batch]
    held_out: list[Batch]
    held_out_files: list[Path | Page] = field(default_factory=list)


def sample_items(
    folder: PathLike, geometry: Geometry, instruction: tuple[int, ...] | None = None, video: VideoSettings | None = None
) -> Calibration:
    """Without `video`, the folder's videos are passed over."""
    given = folder if isinstance(folder, CalibrationFiles) else CalibrationFiles(folder)
    random, paths, opened = np.random.default_rng(0), given.paths(videos=video is not None), 0
    per_video = min(max(_TILES_PER_IMAGE * _MOST_IMAGES // len(paths), _TILES_PER_IMAGE), _MOST_ITEMS_PER_VIDEO)
    images: dict[bytes, tuple[Path | Page, list[Batch]]] = {}
    videos: dict[bytes, tuple[Path | Page, list[Batch]]] = {}
    for path in islice(given.in_turns([paths[index] for index in random.permutation(len(paths))]), _MOST_OPENED):
        opened += 1
        if video is not None and isinstance(path, Path) and holds_video(path):
            items, found, most = _video_items(path, geometry, video, per_video), videos, per_video
        else:
            items, found, most = _image_items(path, geometry, instruction, random), images, _TILES_PER_IMAGE
        if varied := [item for item in items if picture_of(item)[::2, ::2].std((0, 1)).max() > _BLANK_LEVELS]:
            # Copies, or each would keep all of its image's tiles in memory.
            found[_digest(items if found is videos else items[:1])] = path, [x[[0]] for x in varied[:most]]
        if len(images) + len(videos) == _MOST_IMAGES:
            break
    if (count := len(images) + sum(min(len(items), 2) for _, items in videos.values())) < _FEWEST_IMAGES:
        raise VisionBridgeError(
            f"Calibration needs at least {_FEWEST_IMAGES} different images that are not blank, and {folder} has "
            f"{count} such among {opened}.{' A video counts as two.' * bool(videos)}"
        )
    # Each kind is kept together, so that its share of the files that are set aside is the same.
    files, chosen = zip(*images.values(), *videos.values(), strict=True)
    return replace(_split(list(chosen)), held_out_files=list(files[::_SET_ASIDE]))


def _image_items(
    path: Path | Page, geometry: Geometry, instruction: tuple[int, ...] | None, random: np.random.Generator
) -> list[Batch]:
    """The whole image, and then parts of it."""
    image = ImageSource.read(path).decode()
    with _naming(path):
        items = our_items(geometry, image, instruction)
    if geometry.is_native:
        small = image.resize([max(edge * _PICTURE_EDGE // max(image.size), _PICTURE_EDGE // 8) for edge in image.size])
        items = [_middle(item, geometry) for item in (items[0], our_items(geometry, small)[-1])]
    return [items[i] for i in (-1, *random.permutation(len(items) - 1))]


def _video_items(path: Path, geometry: Geometry, settings: VideoSettings, most: int) -> list[Batch]:
    """Different frames or pairs, from among those that the model takes and at the size that it gives them."""
    recording, step = open_recording(Video(path), str(path)), geometry.frames_in_item
    total, rate = len(recording.times), recording.rate
    count = frame_count(settings.sampling, total, rate, None, None)
    taken = frame_indices(settings.sampling, total, rate, count)
    with _naming(path):
        plan = check_plan(settings.geometry.plan_frame(*recording.size, count), *recording.size)
    frames = recording.frames(frames_of_items(taken, step, spread(-(-count // step), most)))
    items = [_middle(planned_items(geometry, Image.fromarray(frame), plan)[0], geometry) for frame in frames]
    if step > 1:
        pictures = list(map(picture_of, items))
        items = [one_item(geometry, np.stack(pictures[i : i + step])) for i in range(0, len(pictures), step)]
    return list({_digest([item]): item for item in items}.values())


def _middle(item: Batch, geometry: Geometry) -> Batch:
    edge = _PICTURE_EDGE // geometry.tile[0]
    return centre_of(item, geometry, edge, edge)


def _digest(items: list[Batch]) -> bytes:
    return hashlib.sha256(b"".join(item.items.tobytes() for item in items)).digest()


@contextmanager
def _naming(path: Path | Page) -> Iterator[None]:
    try:
        yield
    except VisionBridgeError as error:
        raise VisionBridgeError(f"Cannot calibrate on {path}. {error}") from error


def sample_features(source: PathLike, width: int) -> Calibration:
    """From `.npy` files of `[images, tokens, width]` or `[tokens, width]`."""
    files = sorted(Path(source).glob("[!.]*.npy")) if Path(source).is_dir() else [Path(source)]
    random, found = np.random.default_rng(0), []
    for file in [files[index] for index in random.permutation(len(files))[:_MOST_OPENED]]:
        try:
            features = np.load(file, mmap_mode="r")
        except (OSError, ValueError, EOFError) as error:
            raise VisionBridgeError(f"Cannot read {file} as a .npy file: {summary(error)}") from error
        if getattr(features, "ndim", 0) not in (2, 3) or features.dtype.kind != "f" or features.shape[-1] != width:
            raise VisionBridgeError(f"{file} must hold floats of shape [images, tokens, {width}].")
        features = features.reshape(-1, *features.shape[-2:])
        for index in random.permutation(len(features))[: -(-2 * _MOST_IMAGES // len(files))]:
            found.append(np.array(features[index : index + 1], np.float32))
            if not np.isfinite(found[-1]).all():
                raise VisionBridgeError(f"{file} holds NaN or infinity.")
    different = {hashlib.sha256(item.tobytes()).digest(): item for item in found if item.std() > 0}
    if len(different) < _FEWEST_IMAGES:
        raise VisionBridgeError(
            f"Calibration needs the features of at least {_FEWEST_IMAGES} different images, and {source} has "
            f"{len(different)}. A projector alone takes .npy files of [images, tokens, {width}]."
        )
    return _split([[Batch(item)] for item in different.values()])


def _split(chosen: list[list[Batch]]) -> Calibration:
    fitting = [item for index, items in enumerate(chosen) if index % _SET_ASIDE for item in items]
    return Calibration(fitting, [item for items in chosen[::_SET_ASIDE] for item in items])
