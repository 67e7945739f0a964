"""Judges 8-bit variants by the LLM's answers, on the calibration images and videos that were set aside."""

from collections.abc import Sequence
from pathlib import Path

from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import GateResult
from visionbridge.defaults import QUESTIONS
from visionbridge.errors import GateError
from visionbridge.export.checks.answers import AnswerScorer, LlmLoader, Tally
from visionbridge.export.checks.excerpts import excerpts
from visionbridge.export.graphs.files import cpu_backend
from visionbridge.progress import task, track
from visionbridge.runtime import Bridge, Encoder
from visionbridge.runtime.backends.base import Backend
from visionbridge.runtime.features import ImageFeatures
from visionbridge.runtime.media.pages import Page
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.requests import Options
from visionbridge.runtime.video_requests import VideoRequest, read_request

# Every answer's logits are kept until the search ends.
_ANSWER_TOKENS = 128


class AnswerGate:
    """The reference is the FP32 graph, which has passed its gate, since PyTorch's tower has been freed by now."""

    def __init__(self, bundle: Bundle, load_llm: LlmLoader, images: Sequence[Path | Page]) -> None:
        self._bundle, self._images = bundle, images
        encoder = Encoder(bundle, cpu_backend(bundle.folder, bundle.variant("fp32"), "fp32"), 0)
        with task("Loading the language model"):
            llm = load_llm(encoder)
        unrelated = encoder.encode([scene(320, 240, 20)], prompt=QUESTIONS[0])[0].embeddings
        self._scorer = AnswerScorer(Bridge(bundle), llm, unrelated, _ANSWER_TOKENS)
        self._references = [
            [
                self._scorer.reference_answers(features, [text])[0]
                for text, features in self._encode(encoder, image).items()
            ]
            for image in track(images, "Asking the language model")
        ]
        (control,) = self._scorer.gates(Tally(), "fp32", False)
        if not control.passed:
            raise GateError(
                f"The LLM's answers hardly depend on the image ({control.failures[0]}), so they cannot vouch for a "
                "variant. Export without --answers."
            )

    def __call__(self, tower: Backend) -> GateResult:
        encoder, tally = Encoder(self._bundle, tower, 0), Tally()
        for image, references in zip(self._images, self._references, strict=True):
            features = self._encode(encoder, image)
            for reference in references:
                self._scorer.score(reference, features[reference.question], tally)
        return self._scorer.gates(tally, tower.precision, tower.simulated)[0]

    def _encode(self, encoder: Encoder, image: Path | Page) -> dict[str, ImageFeatures]:
        """The features of an image, or of a few frames of a video, for each question.

        The embeddings are the same for all, unless the tower reads the prompt.
        """
        if self._bundle.manifest.instruction is None:
            request = read_request(image, str(image), self._bundle.manifest, Options())
            few = next(excerpts(request)) if isinstance(request, VideoRequest) else request
            return dict.fromkeys(QUESTIONS, encoder.run([few])[0])
        given = image.draw() if isinstance(image, Page) else image
        return {text: encoder.encode([given], prompt=text)[0] for text in QUESTIONS}
