"""Takes each image through PyTorch once, and holds every tower's pixels, rows and answers to the result."""

import io
import math
from collections.abc import Sequence

import msgspec
import numpy as np
from PIL import Image
from torch import Tensor

from visionbridge.bundle.folder import Bundle, PathLike
from visionbridge.bundle.gates import PixelComparison, RowComparison, compare_rows, token_errors
from visionbridge.bundle.manifest import GateResult, Precision
from visionbridge.export.language import compare_prompts
from visionbridge.export.subject import ImageSubject
from visionbridge.export.taps import compare_taps
from visionbridge.parity.answers import Examiner, Tally
from visionbridge.parity.results import ImageResult, LayerResult, Report, VariantResult
from visionbridge.progress import task, track
from visionbridge.runtime import Encoder, ImageFeatures
from visionbridge.runtime.backends import Backend
from visionbridge.runtime.backends.base import NotFiniteError
from visionbridge.runtime.drawings import scene
from visionbridge.runtime.geometry import plan_image
from visionbridge.runtime.images import ImageInput, ImageSource
from visionbridge.runtime.prompts import Prompter

_SAMPLED_TILES = 3
_FP32_DRIFT = 5e-5  # relative; a sound block of SmolVLM reaches a quarter of it
_PICTURE_SIDE = 640


class _Contender:
    def __init__(self, encoder: Encoder, result: VariantResult) -> None:
        self.encoder, self.result = encoder, result
        self.pixels, self.tally = PixelComparison(), Tally()
        self.rows = RowComparison(encoder.precision, encoder.tower.simulated)
        self.from_files = RowComparison(encoder.precision)
        self.worst: tuple[float, Tensor | None] = -1.0, None
        """The largest error of any tile, and that tile."""


class Comparison:
    def __init__(
        self,
        bundle: Bundle,
        subject: ImageSubject,
        towers: Sequence[Backend],
        report: Report,
        all_tiles: bool,
        keep_pictures: bool,
    ) -> None:
        assert bundle.manifest.geometry is not None
        self._bundle, self._geometry, self._subject, self._report = bundle, bundle.manifest.geometry, subject, report
        self._all_tiles, self._keep_pictures = all_tiles, keep_pictures
        self._examiner: Examiner | None = None
        self._contenders = [
            _Contender(Encoder(bundle, tower, 0), result) for tower, result in zip(towers, report.variants, strict=True)
        ]

    def ask(self, questions: Sequence[str], llm: PathLike | None, trust_remote_code: bool) -> None:
        """Compare the LLM's answers to these questions too."""
        reference = self._subject.reference
        unrelated = reference.rows(reference.pixel_values(scene(640, 480, 20))[-1:])[0]
        with task("Loading the language model"):
            self._examiner = Examiner(self._contenders[0].encoder, questions, unrelated, llm, trust_remote_code)

    def run(self, images: Sequence[tuple[str, ImageInput]]) -> None:
        for name, image in track(images, "Comparing with PyTorch"):
            self._add(name, ImageSource.read(image, name))
        prompt = self._prompt_gates()
        for contender in self._contenders:
            tower, result, rows = contender.encoder.tower, contender.result, contender.rows.result()
            result.gates += [contender.pixels.result(), *prompt, rows]
            if tower.gpu_jpeg:
                result.gates.append(
                    msgspec.structs.replace(contender.from_files.result(), gate=f"{rows.gate} (from files)")
                )
            if self._examiner is not None:
                result.gates += self._examiner.gates(contender.tally, tower.precision, tower.simulated)
            if not rows.passed or self._keep_pictures:
                result.layers = self._layers(contender, failed=not rows.passed)

    def _add(self, name: str, source: ImageSource) -> None:
        reference, image = self._subject.reference, source.decode()
        values = reference.pixel_values(image)
        levels, grid = reference.levels(values), plan_image(self._geometry, *image.size).grid
        # The last tile is the whole image, and is always taken.
        count = len(values) if self._all_tiles else min(len(values), _SAMPLED_TILES)
        chosen = [(index + 1) * len(values) // count - 1 for index in range(count)]
        expected = reference.rows(values[chosen])
        if self._keep_pictures:
            self._report.pictures.append(_pictures(levels, grid, image.size))
        exam = self._examiner and self._examiner.set_exam(_features(expected, grid))

        for contender in self._contenders:
            tower = contender.encoder.tower
            with tower.lane() as lane:
                for _, tiles in lane.tiles([ImageSource(name, image)], self._geometry):
                    contender.pixels.add(lane.copy(tiles), levels)
            try:
                ours = tower.run(levels[chosen]) if levels.shape[1:] == self._tile else expected[:0]
                if tower.gpu_jpeg:
                    whole = contender.encoder.encode([source.content])[0].embeddings
                    contender.from_files.add(whole.reshape(-1, *ours.shape[1:])[chosen], expected)
            except NotFiniteError:
                ours = np.full_like(expected, np.nan)
            contender.rows.add(ours, expected)
            gate = compare_rows([(ours, expected)], tower.precision, tower.simulated)
            result = ImageResult(name, gate, grid, {}, [])
            contender.result.images.append(result)
            if not gate.metrics:
                contender.worst = math.inf, self._first_not_finite(tower, values[chosen], levels[chosen])
                continue
            cosines, errors = token_errors(ours, expected)
            if errors.max() > contender.worst[0]:
                contender.worst = errors.max(), values[[chosen[errors.max(1).argmax()]]]
            if self._keep_pictures:
                result.token_errors = dict(zip(chosen, np.maximum(1 - cosines, 0).tolist(), strict=True))
            if self._examiner and exam:
                result.answers = self._examiner.sit(exam, _features(ours, grid), contender.tally)

    @property
    def _tile(self) -> tuple[int, int, int]:
        return self._geometry.tile[1], self._geometry.tile[0], 3

    def _first_not_finite(self, tower: Backend, values: Tensor, levels: np.ndarray) -> Tensor | None:
        if levels.shape[1:] != self._tile:
            return None
        for index in range(len(levels)):
            try:
                tower.run(levels[index : index + 1])
            except NotFiniteError:
                return values[index : index + 1]
        return values[:1]

    def _prompt_gates(self) -> list[GateResult]:
        language, text = self._subject.language, self._bundle.manifest.text
        if language is None or text is None:
            return []
        prompter = Prompter(text, self._bundle.path(text.tokenizer))
        images = [scene(300, 200, 0), scene(90, 700, 1)]
        return [compare_prompts(language, prompter, self._geometry, self._bundle.manifest.rows_per_tile, images)]

    def _layers(self, contender: _Contender, failed: bool) -> list[LayerResult]:
        precision, tile = contender.encoder.precision, contender.worst[1]
        if tile is None:
            return []
        graph = self._bundle.path(self._bundle.variant(precision).graph)
        with task(f"Comparing {precision} block by block"):
            results = compare_taps(self._bundle.manifest.taps, self._subject.reference, graph, precision, tile)
        return [
            LayerResult(
                tap.module if tap.side == "output" else f"the input of {tap.module}",
                max(1 - gate.metrics["mean_cosine"], 0) if gate.metrics else None,
                failed and _diverges(gate, precision),
            )
            for tap, gate in results
        ]


def _diverges(block: GateResult, precision: Precision) -> bool:
    """By its tokens as a whole: a block has far more of them than the limits on the worst one were made for."""
    if precision == "fp32" and block.metrics:
        return max(math.sqrt(2 * max(1 - block.metrics["mean_cosine"], 0)), block.metrics["norm_error"]) > _FP32_DRIFT
    return any(not failure.startswith("worst_cosine") for failure in block.failures)


def _features(rows: np.ndarray, grid: tuple[int, int]) -> ImageFeatures:
    return ImageFeatures(rows.reshape(-1, rows.shape[-1]), grid)


def _pictures(tiles: np.ndarray, grid: tuple[int, int], size: tuple[int, int]) -> list[bytes]:
    """What the tower saw: the grid of tiles in the image's proportions, if there is one, and the last tile."""
    pictures = [Image.fromarray(tiles[-1])]
    if len(tiles) - 1 == grid[0] * grid[1] > 0:
        mosaic = np.vstack([np.hstack(list(row)) for row in np.split(tiles[:-1], grid[0])])
        width, height = (max(round(edge * _PICTURE_SIDE / max(size)), _PICTURE_SIDE // 8) for edge in size)
        pictures.insert(0, Image.fromarray(mosaic).resize((width, height)))
    files = [io.BytesIO() for _ in pictures]
    for picture, file in zip(pictures, files, strict=True):
        picture.thumbnail((_PICTURE_SIDE, _PICTURE_SIDE))
        picture.save(file, "JPEG", quality=75)
    return [file.getvalue() for file in files]
