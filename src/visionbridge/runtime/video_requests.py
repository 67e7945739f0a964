"""A video request. Each frame, or pair of frames, goes through `encode` as an image, and is cached as one."""

import threading
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice
from typing import Any, NamedTuple

import msgspec
import numpy as np

from visionbridge.bundle.manifest import Manifest
from visionbridge.bundle.video import MOST_FRAMES, VideoSettings
from visionbridge.errors import BudgetError, VisionBridgeError
from visionbridge.geometry import Rule
from visionbridge.geometry.bounds import check_plan
from visionbridge.geometry.plans import PreprocessingPlan, for_stacked_frames
from visionbridge.runtime.features import Array, ImageFeatures
from visionbridge.runtime.media.images import ImageSource
from visionbridge.runtime.media.video.clips import Recording, Video, holds_video, open_recording
from visionbridge.runtime.media.video.containers import is_video
from visionbridge.runtime.media.video.sampling import frame_count, frame_indices
from visionbridge.runtime.postprocess.ordering import count_embeddings, newline_embeddings
from visionbridge.runtime.requests import ImageRequest, Options, preparing_bytes

_LEAST_FRAME_TOKENS = 64
"""To meet a budget, frames are made as small as this before there are fewer of them."""
_FRAMES_IN_FLIGHT = 6
_WINDOW_BYTES = 3 * 96 * 2**20  # a window's tiles, apart, joined and without repeats


def video_settings(manifest: Manifest, name: str) -> VideoSettings:
    if manifest.video is None:
        cause = manifest.no_video or "If its model does, export it again: this bundle is from before video."
        raise VisionBridgeError(f"Cannot encode {name}: it is a video, and this bundle takes none. {cause}")
    return manifest.video


@dataclass(frozen=True, eq=False)
class VideoRequest:
    recording: Recording
    manifest: Manifest
    options: Options
    indices: np.ndarray
    rate: float
    """The frames that are taken for each second."""
    frame_plan: PreprocessingPlan
    cancelled: threading.Event = field(default_factory=threading.Event)
    """Once it is set, no more frames are read."""

    @classmethod
    def open(
        cls, video: Video, name: str, manifest: Manifest, options: Options, threads: int | None = None
    ) -> "VideoRequest":
        """Choose the frames and their size, without decoding any."""
        settings = video_settings(manifest, name)
        if options.reduction != "resize":
            raise VisionBridgeError(f"Cannot encode {name}: a video meets max_tokens only by the reduction 'resize'.")
        recording = open_recording(video, name, threads)
        try:
            return _choose(video, recording, manifest, settings, options)
        except VisionBridgeError as error:
            raise type(error)(f"Cannot encode {recording.name}. {error}") from error

    @property
    def items(self) -> int:
        return -(-len(self.indices) // _frames_in_item(self.manifest))

    def tokens(self) -> int:
        return self.items * _item_tokens(self.manifest, self.frame_plan) + newline_embeddings(self.manifest)

    def tower_tokens(self) -> int:
        """Before any pooling."""
        return self.items * count_embeddings(self.manifest, self.frame_plan)

    def preparing_bytes(self) -> int:
        """About the most memory that decoding and resizing take, which does not grow with the video's length."""
        (width, height), frames = self.recording.size, _frames_in_item(self.manifest)
        one = frames * preparing_bytes(self.frame_plan, (width, height), 10 * width * height)
        tiles = 3 * self.items * frames * int(np.prod(self.frame_plan.shape))
        return self.recording.memory + min(self.items, _FRAMES_IN_FLIGHT) * one + min(tiles, _WINDOW_BYTES)

    def frame_requests(self) -> Iterator[ImageRequest]:
        """Frames that make one item are stacked into one image. If there are too few, the last is repeated."""
        count, frames = _frames_in_item(self.manifest), iter(self.recording.frames(self.indices))
        options = Options(frame_plan=for_stacked_frames(self.frame_plan, self.recording.size, count))
        while group := list(islice(frames, count)):
            if self.cancelled.is_set():
                raise VisionBridgeError(f"Encoding {self.recording.name} was cancelled.")
            pixels = group[0] if count == 1 else np.concatenate(group + group[-1:] * (count - len(group)))
            yield ImageRequest(ImageSource(self.recording.name, np.ascontiguousarray(pixels)), self.manifest, options)


Request = ImageRequest | VideoRequest


def read_request(value: Any, name: str, manifest: Manifest, options: Options, threads: int | None = None) -> Request:
    """For anything that `encode` takes as one image or video."""
    if not holds_video(value):
        source = ImageSource.read(value, name)
        if not (isinstance(source.content, bytes) and is_video(source.content[:512])):
            return ImageRequest(source, manifest, options)
        value = source.content  # from a pipe, which could not be looked into
    video = value if isinstance(value, Video) else Video(value)
    return VideoRequest.open(video, name.replace("image", "video"), manifest, options, threads)


def count_images(values: Sequence[Any], manifest: Manifest) -> int:
    """Of the things that share a prompt. An image beside only videos is tiled as one that is alone."""
    return len(values) if manifest.video is None or len(values) < 2 else sum(not holds_video(one) for one in values)


def _choose(
    video: Video, recording: Recording, manifest: Manifest, settings: VideoSettings, options: Options
) -> VideoRequest:
    times = recording.times
    first, end = np.searchsorted(times, [video.start or 0, np.inf if video.end is None else video.end]).tolist()
    if (total := end - first) < 1:
        raise VisionBridgeError(f"It has no frame in that range: its frames are at {times[0]:g} to {times[-1]:g} s.")
    # Where the rate varies, that of a range is not the whole video's.
    ends_at = times[end] if end < len(times) else times[-1] + 1 / recording.rate
    rate = recording.rate if total == len(times) else float(total / (ends_at - times[first]))
    is_chosen = bool(video.fps or video.frames or video.timestamps is not None)
    takes_all = is_chosen and not (video.fps or video.frames)
    count = total if takes_all else frame_count(settings.sampling, total, rate, video.fps, video.frames)
    if count > MOST_FRAMES:
        raise VisionBridgeError(f"That is {count:,} frames, and a clip may have {MOST_FRAMES:,}. Take fewer.")
    plan, count = _within_budget(manifest, settings, recording.size, count, options.max_tokens, is_chosen)
    sampling = msgspec.structs.replace(settings.sampling, most=count) if video.frames else settings.sampling
    indices = np.arange(total) if takes_all else frame_indices(sampling, total, rate, count)
    return VideoRequest(recording, manifest, options, first + indices, count / total * rate, plan)


def _within_budget(
    manifest: Manifest,
    settings: VideoSettings,
    size: tuple[int, int],
    count: int,
    max_tokens: int | None,
    is_chosen: bool,
) -> tuple[PreprocessingPlan, int]:
    """A frame's plan, and the number of frames. Only the model's own choice of frames is ever made smaller."""
    rule, frames = settings.geometry, _frames_in_item(manifest)

    def plans(most: int) -> Iterator[PreprocessingPlan]:
        rules: Iterable[Rule] = chain([rule], rule.smaller(*size, most))
        return (check_plan(one.plan_frame(*size, count), *size) for one in rules)

    def largest_within(most: int) -> PreprocessingPlan:
        """Or else the smallest."""
        for plan in plans(most):
            if _item_tokens(manifest, plan) <= most:
                break
        return plan

    if (budget := max_tokens or settings.most_tokens) is None:
        return next(plans(1)), count
    room = budget - newline_embeddings(manifest)
    if not is_chosen:
        count = min(count, max(room // _item_tokens(manifest, largest_within(_LEAST_FRAME_TOKENS)), 1) * frames)
    items = -(-count // frames)
    plan = largest_within(room // items)
    if (needed := items * _item_tokens(manifest, plan)) > room:
        raise BudgetError(
            f"At their smallest, {count} frames have {needed + budget - room} tokens in this model, and max_tokens is "
            f"{budget}. Raise it{', or take fewer frames' * (items > 1)}."
        )
    return plan, count


def _frames_in_item(manifest: Manifest) -> int:
    return manifest.geometry.frames_in_item if manifest.geometry else 1


def _item_tokens(manifest: Manifest, plan: PreprocessingPlan) -> int:
    side = manifest.video and manifest.video.pooled_side
    return count_embeddings(manifest, plan, (side, side) if side else None) - newline_embeddings(manifest)


class _Clip(NamedTuple):
    places: list[int]
    """Where each item's result is, among those of all the images."""
    timestamps: np.ndarray
    duration: float
    rate: float
    newlines: int


class Flattened:
    """Turns the requests of one call into requests for images alone, and their results back."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self._requests = requests
        self._entries: list[int | _Clip] = []

    def images(self) -> Iterator[ImageRequest]:
        """Equal frames are asked for once."""
        count, places = 0, dict[Hashable, int]()
        for request in self._requests:
            if isinstance(request, ImageRequest):
                self._entries.append(count)
                count += 1
                yield request
                continue
            recording, newlines = request.recording, newline_embeddings(request.manifest)
            clip = _Clip([], recording.times[request.indices], recording.duration, request.rate, newlines)
            self._entries.append(clip)
            for frame in request.frame_requests():
                clip.places.append(places.setdefault(frame.key, count))
                if clip.places[-1] == count:
                    count += 1
                    yield frame

    def gathered(self, images: Sequence[ImageFeatures], keep: Callable[[Array], Array]) -> list[ImageFeatures]:
        """One result for each request. `keep` makes a new array fit to be returned."""
        return [images[entry] if isinstance(entry, int) else _joined(entry, images, keep) for entry in self._entries]


def _joined(clip: _Clip, images: Sequence[ImageFeatures], keep: Callable[[Array], Array]) -> ImageFeatures:
    video = join_frames([images[place] for place in clip.places], clip.newlines, keep)
    return replace(video, timestamps=clip.timestamps, duration=clip.duration, rate=clip.rate)


def join_frames(items: Sequence[ImageFeatures], newlines: int, keep: Callable[[Array], Array]) -> ImageFeatures:
    """Where each item ends in the model's newline, only the last keeps it."""
    *frames, last = items
    parts = [frame.embeddings[: len(frame.embeddings) - newlines] for frame in frames]
    stacks = [frame.deepstack for frame in items if frame.deepstack is not None]
    return replace(
        last,
        embeddings=keep(np.concatenate([*parts, last.embeddings])),
        deepstack=keep(np.concatenate(stacks, axis=1)) if stacks else None,
    )
