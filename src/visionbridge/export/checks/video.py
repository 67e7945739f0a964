"""The gates on video: a clip's pixels, prompt and embeddings, against the model's own processor and tower."""

from dataclasses import dataclass, replace
from typing import Any

import msgspec
import numpy as np
import torch
from PIL import Image
from torchvision.transforms.v2 import functional
from transformers.image_utils import pil_torch_interpolation_mapping
from transformers.video_utils import VideoMetadata

from visionbridge.bundle.gates import EmbeddingComparison, PixelComparison
from visionbridge.bundle.limits import Limits
from visionbridge.bundle.manifest import GateResult, Manifest
from visionbridge.checkpoints.normalization import Normalization
from visionbridge.export.checks.host_gates import prompt_difference, prompt_gate
from visionbridge.export.checks.items import grid_batch
from visionbridge.export.checks.reference import Inputs, Reference
from visionbridge.export.checks.reference_outputs import Case
from visionbridge.export.processors.settings import using_processor
from visionbridge.geometry.plans import Cut, Pad, PreprocessingPlan, Resize, Restart, Step
from visionbridge.records import Size
from visionbridge.runtime.backends.base import Backend, NotFiniteError
from visionbridge.runtime.batching import BatchKey
from visionbridge.runtime.cache import FeatureCache
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.media.tiling import make_tiles
from visionbridge.runtime.media.video.clips import Video
from visionbridge.runtime.pipeline import encode_all, tiles_made_by
from visionbridge.runtime.prompting.prompts import Prompter
from visionbridge.runtime.requests import Options
from visionbridge.runtime.video_requests import VideoRequest


def synthetic_clip(manifest: Manifest) -> VideoRequest:
    """An odd number of frames, whose times pass a minute."""
    video = Video([scene(161, 120, seed) for seed in range(3)], timestamps=[0, 30.75, 61.5])
    return VideoRequest.open(video, "the synthetic clip", manifest, Options())


@dataclass(frozen=True)
class ReferenceClip:
    """What the model's own processor and tower make of the frames that a request takes."""

    request: VideoRequest
    text: str
    inputs: Inputs
    frames: np.ndarray
    """`[frames, height, width, 3]` uint8, after resizing, with the last repeated if a pair lacks one."""
    embeddings: np.ndarray
    """`[tokens, hidden]`, with any DeepStack layers after the rest."""
    views: tuple[Size, ...] = ()
    """If each frame became views, their sizes. In `frames` they are then above one another, from the left edge."""

    @classmethod
    def run(cls, reference: Reference, request: VideoRequest, among: int | None = None) -> "ReferenceClip":
        """If the request is an excerpt, `among` is the number of frames in the whole clip."""
        recording, how = request.recording, request.manifest.text
        assert how is not None and how.video is not None
        decoded, times = np.stack(list(recording.frames(request.indices))), recording.times[request.indices]
        request = replace(request, recording=replace(recording, frames=lambda indices: decoded))
        # A processor gets a frame's time as its index over a rate. At a rate of 1, the times themselves serve as
        # indices, with no rounding. The number of frames is whatever makes the processor's rate of sampling ours.
        metadata = VideoMetadata(len(times) / request.rate, 1, duration=recording.duration)
        metadata.frames_indices = times.tolist()
        text = f"User: {how.video.wrapper or how.video.marker}what is this?"
        with using_processor():
            video, options = _sized(reference, request, decoded, among or len(times))
            inputs = reference.processor(
                text=[text],
                videos=[video],
                video_metadata=[metadata],
                do_sample_frames=False,
                return_tensors="pt",
                **options,
            )
            values, views = _frames_of(reference, inputs, len(decoded))
            pixels = values.permute(0, 2, 3, 1).numpy()
            embeddings = reference.video_embeddings(inputs)
        normalization = Normalization.of(reference.image_processor)
        frames = ((pixels - normalization.shift) / normalization.scale).round().clip(0, 255).astype(np.uint8)
        return cls(request, text, inputs, frames, embeddings, views)

    def pixel_pairs(self, backend: Backend) -> list[tuple[np.ndarray, np.ndarray]]:
        """Ours and the processor's tiles, for each item."""
        with backend.session() as session:
            ours = [tiles_made_by(session, frame) for frame in self.request.frame_requests()]
        theirs = self._tiles()
        if sum(map(len, ours)) != len(theirs):
            return [(np.concatenate(ours), theirs)]
        return list(zip(ours, np.split(theirs, len(ours)), strict=True))

    def encoded_by(self, backend: Backend) -> ImageFeatures:
        """From the processor's own pixels, so that resizing is not judged twice."""
        request, (height, width), whole = self.request, self.frames.shape[1:3], self._cutting()
        resized = replace(request.recording, size=(width, height), frames=lambda indices: self.frames[: len(indices)])
        with backend.session() as session:
            (features,), _ = encode_all(
                session, [replace(request, recording=resized, frame_plan=whole)], FeatureCache(0)
            )
        return features

    def in_place_of(self, ours: ImageFeatures) -> ImageFeatures:
        """PyTorch's embeddings, with all else that a prompt needs taken from ours."""
        layers = self.embeddings.reshape(-1, *ours.embeddings.shape)
        return replace(ours, embeddings=layers[0], deepstack=None if ours.deepstack is None else layers[1:])

    def pairs_case(self) -> Case | None:
        """If the graph takes pairs of frames: a case by which every variant and engine is held to those too."""
        manifest, items = self.request.manifest, self.request.items
        assert manifest.geometry is not None
        if manifest.geometry.frames_in_item == 1:
            return None
        tiles, key = self._tiles(), BatchKey(self.request.frame_plan.grid)
        layers = self.embeddings.reshape(1 + manifest.deepstack, items, -1, manifest.hidden_size)
        batch = key.batch(manifest.geometry, tiles.reshape(items, -1, *tiles.shape[1:]))
        return batch, layers.swapaxes(0, 1).reshape(items, -1, manifest.hidden_size)

    def _cutting(self) -> PreprocessingPlan:
        """The plan that only cuts each of `frames`."""
        plan, steps, top = self.request.frame_plan, list[Step](), 0
        for width, height in self.views or [(self.frames.shape[2], self.frames.shape[1])]:
            steps += [Restart((0, top, width, top + height))] if self.views else []
            steps.append(Cut(height // plan.tile[1], width // plan.tile[0]))
            top += height
        return replace(plan, steps=tuple(steps), unpadding=None)

    def _tiles(self) -> np.ndarray:
        if self.views:
            return np.concatenate([make_tiles(Image.fromarray(frame), self._cutting()) for frame in self.frames])
        rule = self.request.manifest.geometry
        assert rule is not None
        items = grid_batch(rule, self.frames).items if rule.is_native else self.frames
        return np.ascontiguousarray(items.reshape(-1, *items.shape[-3:]))


def _frames_of(reference: Reference, inputs: Inputs, count: int) -> tuple[torch.Tensor, tuple[Size, ...]]:
    """The processor's frames, `[frames, 3, height, width]`, and the sizes of any views that each is made of."""
    videos = reference.processor.video_processor
    if reference.calls.frame_views is None:
        return reference.calls.frames(inputs, videos), ()
    frames = reference.calls.frame_views(inputs, videos, count)
    widest = max(view.shape[2] for view in frames[0])
    padded = ([functional.pad(view, [0, 0, widest - view.shape[2], 0]) for view in views] for views in frames)
    sizes = tuple((view.shape[2], view.shape[1]) for view in frames[0])
    return torch.stack([torch.cat(views, dim=1) for views in padded]), sizes


def _sized(reference: Reference, request: VideoRequest, decoded: np.ndarray, among: int) -> tuple[Any, dict[str, Any]]:
    """The video and the options that make the processor give these frames the size that they have in the whole clip.

    Where that depends on the clip's length, the processor is asked for it with frames that hold no data. Where it comes
    from the bundle's own bound on a clip's tokens, which the processor does not have, ours is taken.
    """
    assert request.manifest.video is not None
    rule, size, plan = request.manifest.video.geometry, request.recording.size, request.frame_plan
    video, videos = torch.from_numpy(decoded).permute(0, 3, 1, 2).contiguous(), reference.processor.video_processor
    settings = dict(reference.calls.video_settings(reference.processor, request.rate))
    if len(decoded) >= rule.frames_in_item and rule.plan_frame(*size, len(decoded)) == plan:
        return video, settings
    shape = [plan.grid[0] * plan.tile[1], plan.grid[1] * plan.tile[0]]
    if rule.plan_frame(*size, among) == plan:
        empty = torch.empty(max(among, rule.frames_in_item), *video.shape[1:], dtype=torch.uint8, device="meta")
        inputs = videos(videos=[empty], do_sample_frames=False, return_tensors="pt", **settings)
        shape = list(reference.calls.frames(inputs, videos).shape[-2:])
    inner = shape
    if isinstance(first := plan.steps[0], Resize) and any(isinstance(step, Pad) for step in plan.steps):
        inner = [first.y.kept, first.x.kept]  # The processor pads on the right and below.
    resized = functional.resize(video, inner, pil_torch_interpolation_mapping[videos.resample])
    resized = functional.pad(resized, [0, 0, shape[1] - inner[1], shape[0] - inner[0]])
    return resized, settings | {"do_resize": False}


def with_deepstack(features: ImageFeatures) -> np.ndarray:
    """In the form of `ReferenceClip.embeddings`."""
    return np.concatenate([features.embeddings, *([] if features.deepstack is None else features.deepstack)])


def for_video(gate: GateResult) -> GateResult:
    return msgspec.structs.replace(gate, gate=f"{gate.gate} (video)")


class ClipComparison:
    """One backend's gates on any number of clips, in constant memory."""

    def __init__(self, reference: Reference, prompter: Prompter, backend: Backend, limits: Limits = ()) -> None:
        self._reference, self._prompter, self.backend, self._limits = reference, prompter, backend, limits
        self._pixels, self._rows = PixelComparison(), self.new_rows()
        self._differences: list[str] = []

    def new_rows(self) -> EmbeddingComparison:
        return EmbeddingComparison(self.backend.precision, self.backend.simulated, self._limits)

    def add(self, clip: ReferenceClip, *also: EmbeddingComparison) -> ImageFeatures | None:
        """Our features, if there are any. Their embeddings are added to `also` too."""
        pairs, features = clip.pixel_pairs(self.backend), None
        for pair in pairs:
            self._pixels.add(*pair)
        if any(ours.shape != theirs.shape for ours, theirs in pairs):  # Nothing more can be compared.
            return None
        try:
            features = clip.encoded_by(self.backend)
        except NotFiniteError:
            embeddings = np.full_like(clip.embeddings, np.nan)
        else:
            embeddings, prompt = with_deepstack(features), self._prompter(clip.text, [features], "left", True)
            self._differences += filter(None, [prompt_difference(self._reference, prompt, clip.inputs)])
        for rows in self._rows, *also:
            rows.add(embeddings, clip.embeddings)
        return features

    def results(self) -> list[GateResult]:
        results = [self._pixels.result()]
        if results[0].metrics:
            results += [prompt_gate(self._differences), self._rows.result()]
        return list(map(for_video, results))
