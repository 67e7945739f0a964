"""Runs PyTorch once on each input, and compares every variant's pixels, embeddings and answers with the result."""

import math
from collections.abc import Sequence

import msgspec
import numpy as np
import torch

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.gates import EmbeddingComparison, PixelComparison, compare_embeddings, token_errors
from visionbridge.bundle.manifest import GateResult, Precision
from visionbridge.defaults import MAX_NEW_TOKENS
from visionbridge.export.checks.answers import AnswerScorer, Tally
from visionbridge.export.checks.host_gates import host_gates
from visionbridge.export.checks.items import tiles_of
from visionbridge.export.checks.layer_probes import compare_layer_probes
from visionbridge.export.checks.video import synthetic_clip
from visionbridge.export.sources.base import TowerSource
from visionbridge.geometry.plans import PreprocessingPlan
from visionbridge.integrations.transformers import load_llm
from visionbridge.parity.pictures import image_pictures
from visionbridge.parity.results import Answer, ImageResult, LayerResult, Report, VariantResult
from visionbridge.parity.videos import VideoComparison
from visionbridge.progress import task, track
from visionbridge.runtime import Encoder
from visionbridge.runtime.backends.base import Backend, NotFiniteError
from visionbridge.runtime.batching import BatchKey
from visionbridge.runtime.encoder import Input
from visionbridge.runtime.media.images import ImageSource
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.pipeline import tiles_made_by
from visionbridge.runtime.postprocess.ordering import in_llm_order, joined_items, newline_embeddings
from visionbridge.runtime.requests import ImageRequest, Options
from visionbridge.runtime.video_requests import VideoRequest, read_request

_SAMPLED_TILES = 3
_FP32_DRIFT = 5e-5  # relative; a sound block of SmolVLM reaches a quarter of it


class _VariantCheck:
    """One backend and precision, with its comparisons so far."""

    def __init__(self, encoder: Encoder, result: VariantResult) -> None:
        self.encoder, self.result = encoder, result
        self.pixels, self.tally = PixelComparison(), Tally()
        self.limits = encoder.bundle.limits(encoder.precision)
        self.embeddings = EmbeddingComparison(encoder.precision, encoder.tower.simulated, self.limits)
        self.from_files = EmbeddingComparison(encoder.precision, limits=self.limits)
        self.worst: tuple[float, Batch | None] = -1.0, None
        """The largest error of any item, and that item."""


class Comparison:
    def __init__(
        self,
        bundle: Bundle,
        source: TowerSource,
        towers: Sequence[Backend],
        report: Report,
        all_tiles: bool,
        keep_pictures: bool,
    ) -> None:
        assert bundle.manifest.geometry is not None
        self._bundle, self._geometry, self._source, self._report = bundle, bundle.manifest.geometry, source, report
        self._all_tiles, self._keep_pictures = all_tiles, keep_pictures
        self._scorer: AnswerScorer | None = None
        self._questions: Sequence[str] = ()
        self._videos: VideoComparison | None = None
        self._variants = [
            _VariantCheck(Encoder(bundle, tower, 0), result)
            for tower, result in zip(towers, report.variants, strict=True)
        ]

    def ask(
        self,
        questions: Sequence[str],
        llm: PathLike | None,
        trust_remote_code: bool,
        adapter: PathLike | None = None,
        max_new_tokens: int = MAX_NEW_TOKENS,
    ) -> None:
        """Compare the LLM's answers to these questions too."""
        reference = self._source.reference
        unrelated = reference.embeddings(reference.items(scene(320, 240, 20), self._source.instruction())[-1])[0]
        with task("Loading the language model"):
            encoder = self._variants[0].encoder
            model = load_llm(encoder, llm, torch.float32, trust_remote_code=trust_remote_code, adapter=adapter)
        self._scorer = AnswerScorer(encoder, model, unrelated, max_new_tokens)
        self._questions = questions

    def run(self, inputs: Sequence[tuple[str, Input]], with_synthetic_clip: bool) -> None:
        manifest = self._bundle.manifest
        for name, value in track(inputs, "Comparing with PyTorch"):
            if isinstance(request := read_request(value, name, manifest, Options()), VideoRequest):
                self._add_video(name, request)
            else:
                self._add(name, request.source)
        if with_synthetic_clip and manifest.video is not None:
            with task("Comparing a clip with PyTorch"):
                self._add_video("a synthetic clip", synthetic_clip(manifest))
        synthetic = [scene(300, 200, 0), scene(90, 700, 1)]
        prompt = host_gates(self._source, self._bundle.manifest, self._bundle.folder, synthetic)
        for variant in self._variants:
            tower, result, gate = variant.encoder.tower, variant.result, variant.embeddings.result()
            result.gates += [variant.pixels.result(), *prompt, gate] if result.images else prompt
            if tower.gpu_jpeg and result.images:
                result.gates.append(
                    msgspec.structs.replace(variant.from_files.result(), gate=f"{gate.gate} (from files)")
                )
            if self._scorer is not None:
                result.gates += self._scorer.gates(variant.tally, tower.precision, tower.simulated)
            if not gate.passed or self._keep_pictures:
                result.layers = self._layers(variant, failed=not gate.passed)
        if self._videos is not None:
            self._videos.finish(self._scorer)
        if self._scorer is not None and (cut := self._scorer.cut_answers):
            self._report.notes.append(
                f"{cut} of PyTorch's answers had not ended at --max-new-tokens or the LLM's context, and were "
                "compared only that far."
            )

    def _add_video(self, name: str, request: VideoRequest) -> None:
        if self._videos is None:
            encoders = [variant.encoder for variant in self._variants]
            self._videos = VideoComparison(self._source, encoders, self._report, self._all_tiles, self._keep_pictures)
        self._videos.add(name, request, self._scorer, self._questions)

    def _add(self, name: str, image_source: ImageSource) -> None:
        manifest, image = self._bundle.manifest, image_source.decode()
        request = ImageRequest(ImageSource(name, image), manifest)
        plan, items = request.plan(*image.size), self._source.reference.items(image)
        if self._keep_pictures:
            self._report.pictures.append(image_pictures(items, plan, image.size))
        for variant in self._variants:
            with variant.encoder.tower.session() as session:
                variant.pixels.add(tiles_made_by(session, request), tiles_of(items))
        # A tower that reads the prompt has other embeddings for each question.
        rounds = [[question] for question in self._questions] if manifest.instruction else [self._questions]
        results = [self._compare(name, image_source, plan, items, questions) for questions in rounds or [[]]]
        for variant, found in zip(self._variants, zip(*results, strict=True), strict=True):
            worst = min(found, key=lambda result: result.rows.metrics.get("mean_cosine", -2))
            answers = [answer for result in found for answer in result.answers]
            variant.result.images.append(msgspec.structs.replace(worst, answers=answers))

    def _compare(
        self,
        name: str,
        image_source: ImageSource,
        plan: PreprocessingPlan,
        items: list[Batch],
        questions: Sequence[str],
    ) -> list[ImageResult]:
        manifest, instruction = self._bundle.manifest, self._source.instruction(*questions[:1])
        # The last item is the whole image, and is always taken. So are all, if only whole images can be compared.
        whole = (
            self._all_tiles
            or self._scorer is not None
            or any(variant.encoder.tower.gpu_jpeg for variant in self._variants)
        )
        count = len(items) if whole else min(len(items), _SAMPLED_TILES)
        indices = [(index + 1) * len(items) // count - 1 for index in range(count)]
        chosen = [
            items[i] if instruction is None else BatchKey(None, instruction).batch(self._geometry, items[i].items)
            for i in indices
        ]
        expected_parts = [self._source.reference.embeddings(item) for item in chosen]
        expected = joined_items(plan, expected_parts)
        views = [(cut.rows, cut.columns) for cut in plan.cuts] if plan.views else []
        one_picture = manifest.embeddings_per_item is None and not views
        fits = tiles_of(items).shape == plan.shape
        references = (
            self._scorer and fits and self._scorer.reference_answers(in_llm_order(manifest, plan, expected), questions)
        )

        results = []
        for variant in self._variants:
            tower, ours, parts = variant.encoder.tower, expected[:0], []
            if fits:
                parts = [_run_or_nan(tower, item, like) for item, like in zip(chosen, expected_parts, strict=True)]
                ours = joined_items(plan, parts)
            if fits and tower.gpu_jpeg:
                (found,) = variant.encoder.run([ImageRequest(image_source, manifest, Options(instruction=instruction))])
                variant.from_files.add(found.embeddings, in_llm_order(manifest, plan, expected).embeddings)
            variant.embeddings.add(ours, expected)
            gate = compare_embeddings([(ours, expected)], tower.precision, tower.simulated, variant.limits)
            results.append(result := ImageResult(name, gate, plan.grid, {}, [], one_picture, views))
            if not gate.metrics:
                if fits:
                    variant.worst = math.inf, chosen[int(np.argmin([np.isfinite(part).all() for part in parts]))]
                continue
            for index, item, part, expected_part in zip(indices, chosen, parts, expected_parts, strict=True):
                cosines, errors = token_errors(part, expected_part)
                if errors.max() > variant.worst[0]:
                    variant.worst = errors.max(), item
                if self._keep_pictures and manifest.spatial:
                    places = cosines.shape[1] // (1 + manifest.deepstack) - newline_embeddings(manifest)
                    result.token_errors[index] = np.maximum(1 - cosines[0, :places], 0).tolist()
            if self._scorer and references:
                features = in_llm_order(manifest, plan, ours)
                result.answers = [
                    Answer(reference.question, *self._scorer.score_with_texts(reference, features, variant.tally))
                    for reference in references
                ]
        return results

    def _layers(self, variant: _VariantCheck, failed: bool) -> list[LayerResult]:
        precision, item = variant.encoder.precision, variant.worst[1]
        if item is None or precision not in self._bundle.manifest.variants:
            return []
        graph = self._bundle.path(self._bundle.variant(precision).graph)
        with task(f"Comparing {precision} block by block"):
            results = compare_layer_probes(self._bundle.manifest.taps, self._source.reference, graph, precision, item)
        return [
            LayerResult(
                probe.module if probe.side == "output" else f"the input of {probe.module}",
                max(1 - gate.metrics["mean_cosine"], 0) if gate.metrics else None,
                failed and _diverges(gate, precision),
            )
            for probe, gate in results
        ]


def _diverges(block: GateResult, precision: Precision) -> bool:
    """By its tokens as a whole: a block has far more of them than the limits on the worst one were made for."""
    if precision == "fp32" and block.metrics:
        return max(math.sqrt(2 * max(1 - block.metrics["mean_cosine"], 0)), block.metrics["norm_error"]) > _FP32_DRIFT
    return any(not failure.startswith("worst_cosine") for failure in block.failures)


def _run_or_nan(tower: Backend, item: Batch, like: np.ndarray) -> np.ndarray:
    try:
        return tower.run(item)
    except NotFiniteError:
        return np.full_like(like, np.nan)
