"""Runs PyTorch once on a few frames of each video, and compares every variant with the result."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import islice

import numpy as np
from PIL import Image

from visionbridge.bundle.gates import EmbeddingComparison, token_errors
from visionbridge.bundle.manifest import GateResult
from visionbridge.export.checks.answers import AnswerScorer, Tally
from visionbridge.export.checks.excerpts import excerpts
from visionbridge.export.checks.video import ClipComparison, ReferenceClip, for_video, with_deepstack
from visionbridge.export.sources.base import TowerSource
from visionbridge.parity.pictures import small_jpeg
from visionbridge.parity.results import Answer, Report, VideoResult
from visionbridge.runtime import Encoder, ImageFeatures
from visionbridge.runtime.postprocess.ordering import newline_embeddings
from visionbridge.runtime.prompting.prompts import Prompter
from visionbridge.runtime.requests import geometry_of
from visionbridge.runtime.video_requests import VideoRequest


@dataclass
class _VariantCheck:
    clips: ClipComparison
    tally: Tally = field(default_factory=Tally)


class VideoComparison:
    def __init__(
        self, source: TowerSource, encoders: Sequence[Encoder], report: Report, all_frames: bool, keep_pictures: bool
    ) -> None:
        bundle, text = encoders[0].bundle, encoders[0].text
        self._source, self._report, self._manifest = source, report, bundle.manifest
        self._all_frames, self._keep_pictures = all_frames, keep_pictures
        prompter = Prompter(text, bundle.path(text.tokenizer).read_bytes())
        self._variants = [
            _VariantCheck(ClipComparison(source.reference, prompter, one.tower, bundle.limits(one.precision)))
            for one in encoders
        ]
        self._shortened = 0

    def add(self, name: str, request: VideoRequest, scorer: AnswerScorer | None, questions: Sequence[str]) -> None:
        """Answers and pictures are of the first excerpt alone."""
        if isinstance(self._source.video, str):
            return
        rows = [variant.clips.new_rows() for variant in self._variants]
        compared: list[float] = []
        for excerpt in islice(excerpts(request), None if self._all_frames else 1):
            clip = ReferenceClip.run(self._source.reference, excerpt, len(request.indices))
            found = [variant.clips.add(clip, own) for variant, own in zip(self._variants, rows, strict=True)]
            if not compared:
                results = self._results(name, clip, found, rows, scorer, questions)
                self._shortened += excerpt.items < request.items
            compared += request.recording.times[excerpt.indices].tolist()
        for variant, result, own in zip(self._report.variants, results, rows, strict=True):
            result.rows, result.timestamps, result.frames = own.result(), sorted(compared), len(request.indices)
            variant.videos.append(result)

    def finish(self, scorer: AnswerScorer | None) -> None:
        """Put the gates and the notes into the report."""
        for variant, result in zip(self._variants, self._report.variants, strict=True):
            if isinstance(cause := self._source.video, str):
                failure = f"the source takes no video. {cause.rstrip('.')}"
                result.gates.append(for_video(GateResult("pixels", {}, (failure,))))
                continue
            tower = variant.clips.backend
            result.gates += variant.clips.results()
            if scorer is not None:
                result.gates += map(for_video, scorer.answer_gates(variant.tally, tower.precision, tower.simulated))
        if self._shortened and (scorer is not None or not self._all_frames):
            videos = f"{self._shortened} video{'s' * (self._shortened > 1)}"
            few = f"the first, middle and last {'pair of frames' if self._frames_in_item > 1 else 'frame'}"
            self._report.notes.append(
                f"For {videos}, the answers were about only {few}."
                if self._all_frames
                else f"For {videos}, only {few} were compared. --all-tiles compares every frame that is taken."
            )

    @property
    def _frames_in_item(self) -> int:
        return geometry_of(self._manifest).frames_in_item

    def _results(
        self,
        name: str,
        clip: ReferenceClip,
        found: Sequence[ImageFeatures | None],
        rows: Sequence[EmbeddingComparison],
        scorer: AnswerScorer | None,
        questions: Sequence[str],
    ) -> list[VideoResult]:
        manifest, request, step = self._manifest, clip.request, self._frames_in_item
        if self._keep_pictures:
            times = request.recording.times[request.indices].tolist()
            self._report.frames.append(
                [
                    (times[start : start + step], small_jpeg(Image.fromarray(clip.frames[start])))
                    for start in range(0, len(times), step)
                ]
            )
        results, references = [], None
        for variant, features, own in zip(self._variants, found, rows, strict=True):
            whole = manifest.embeddings_per_item is None
            results.append(result := VideoResult(name, own.result(), request.frame_plan.grid, {}, [], whole))
            if features is None or not result.rows.metrics:
                continue
            if self._keep_pictures and manifest.spatial and not clip.views:  # those are shown without an overlay
                cosines, _ = token_errors(with_deepstack(features), clip.embeddings)
                errors = np.maximum(1 - cosines[: len(features.embeddings) - newline_embeddings(manifest)], 0)
                result.token_errors = dict(enumerate(errors.reshape(request.items, -1).tolist()))
            if scorer is not None:
                references = references or scorer.reference_answers(clip.in_place_of(features), questions)
                result.answers = [
                    Answer(reference.question, *scorer.score_with_texts(reference, features, variant.tally))
                    for reference in references
                ]
        return results
