"""The gates on video: a clip's pixels, prompt and embeddings, against the model's own processor and tower."""

import inspect
from dataclasses import dataclass, replace
from fractions import Fraction
from typing import Any

import msgspec
import numpy as np
import torch
from transformers.video_utils import VideoMetadata

from visionbridge.bundle.gates import compare_embeddings, compare_pixels
from visionbridge.bundle.limits import Limits, judge
from visionbridge.bundle.manifest import GateResult, Manifest
from visionbridge.export.checks.host_gates import prompt_difference
from visionbridge.export.checks.items import grid_batch
from visionbridge.export.checks.reference import Inputs, Reference, joined
from visionbridge.export.checks.reference_outputs import Case
from visionbridge.export.processors.settings import Normalization, using_processor
from visionbridge.geometry.plans import Cut, PreprocessingPlan
from visionbridge.runtime.backends.base import Backend
from visionbridge.runtime.batching import BatchKey
from visionbridge.runtime.cache import FeatureCache
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.media.video.clips import Video
from visionbridge.runtime.pipeline import encode_all, tiles_made_by
from visionbridge.runtime.prompting.prompts import Prompter
from visionbridge.runtime.requests import Options
from visionbridge.runtime.video_requests import VideoRequest

_TICKS = 10**6
"""A processor gets a frame's time as its index over a rate. At this rate, any time is an index."""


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

    @classmethod
    def run(cls, reference: Reference, request: VideoRequest) -> "ReferenceClip":
        recording, how = request.recording, request.manifest.text
        assert how is not None and how.video is not None
        times = recording.times[request.indices]
        # The number of frames is whatever makes the processor's rate of sampling ours.
        total = Fraction(len(times) * _TICKS) / Fraction(request.rate)
        metadata = VideoMetadata(round(total), _TICKS, duration=recording.duration)
        metadata.frames_indices = (times * _TICKS).round().astype(int).tolist()
        text = f"User: {how.video.wrapper or how.video.marker}what is this?"
        with using_processor():
            inputs = reference.processor(
                text=[text],
                videos=[np.stack(list(recording.frames(request.indices)))],
                video_metadata=[metadata],
                do_sample_frames=False,
                return_tensors="pt",
            )
            pixels = reference.calls.frames(inputs, reference.processor.video_processor).permute(0, 2, 3, 1).numpy()
            embeddings = _video_features(reference, inputs)
        normalization = Normalization.of(reference.image_processor)
        frames = ((pixels - normalization.shift) / normalization.scale).round().clip(0, 255).astype(np.uint8)
        return cls(request, text, inputs, frames, embeddings)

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
        request, (height, width) = self.request, self.frames.shape[1:3]
        plan = request.frame_plan
        whole = PreprocessingPlan(
            plan.tile, (Cut(height // plan.tile[1], width // plan.tile[0]),), plan.grid, plan.native
        )
        resized = replace(request.recording, size=(width, height), frames=lambda indices: self.frames[: len(indices)])
        with backend.session() as session:
            (features,), _ = encode_all(
                session, [replace(request, recording=resized, frame_plan=whole)], FeatureCache(0)
            )
        return features

    def gates(
        self, reference: Reference, prompter: Prompter, backend: Backend, limits: Limits = ()
    ) -> list[GateResult]:
        results = [compare_pixels(self.pixel_pairs(backend))]
        if results[0].metrics:  # or else the frames have another size, and nothing more can be compared
            features = self.encoded_by(backend)
            difference = prompt_difference(reference, prompter(self.text, [features], "left", True), self.inputs)
            prompt = judge("prompt", {"different_prompts": int(difference is not None)})
            results.append(msgspec.structs.replace(prompt, failures=(*prompt.failures, *filter(None, [difference]))))
            ours = np.concatenate([features.embeddings, *([] if features.deepstack is None else features.deepstack)])
            results.append(compare_embeddings([(ours, self.embeddings)], backend.precision, backend.simulated, limits))
        return [msgspec.structs.replace(result, gate=f"{result.gate} (video)") for result in results]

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

    def _tiles(self) -> np.ndarray:
        rule = self.request.manifest.geometry
        assert rule is not None
        items = grid_batch(rule, self.frames).items if rule.is_native else self.frames
        return np.ascontiguousarray(items.reshape(-1, *items.shape[-3:]))


@torch.no_grad()
def _video_features(reference: Reference, inputs: Inputs) -> np.ndarray:
    model: Any = reference.model
    if "pixel_values_videos" not in inputs:  # the model takes frames as it does tiles
        return joined(reference.calls.features(model, inputs)).float().numpy()
    taken = inspect.signature(model.get_video_features).parameters
    output = model.get_video_features(**{name: inputs[name] for name in inputs if name in taken}, return_dict=True)
    return joined([output.pooler_output, *(getattr(output, "deepstack_features", None) or ())]).float().numpy()
