"""INT8 and FP8: calibrate, smooth, search, quantize, and put the rest in FP16."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.gates import compare_embeddings, token_errors
from visionbridge.bundle.limits import LIMITS, WITH_ANSWERS, Limits, has_margin
from visionbridge.bundle.manifest import GateResult, Precision, Quantization
from visionbridge.errors import GateError
from visionbridge.export.graphs.files import cpu_backend, save_variant
from visionbridge.export.precision.calibration import Activations, observe
from visionbridge.export.precision.half import to_half
from visionbridge.export.precision.linears import Linear, find_groups
from visionbridge.export.precision.qdq import quantize
from visionbridge.export.precision.ranges import measure_peaks
from visionbridge.export.precision.recipes import FORMATS, Format, Recipe, choose_recipe
from visionbridge.export.precision.rounding import round_weights
from visionbridge.export.precision.search import fewest, rank_by_harm
from visionbridge.export.precision.smoothing import Rounded, smooth
from visionbridge.export.precision.values import fold_into_values, values_behind
from visionbridge.progress import log, task, track
from visionbridge.runtime.backends.base import Backend

_RANKING_TILES = 2
# The images set aside are few, and others will be harder, so they may use only this share of the gate's allowance.
_MARGIN = 0.6
# The shares when no answers are compared. At the same cosine FP8 moves SmolVLM's answers nearly twice as far as INT8
# does.
_UNCHECKED_MARGINS = {"int8": _MARGIN, "fp8": 0.35}
_WORTHWHILE_SHARE = 0.5
ALTERNATIVES = {
    "fp8": "Use int8, which rounds more finely, or fp16.",
    "int8": "Calibrate on more typical images, or use fp16.",
}
"""What to suggest in place of a variant that is not good enough."""


@dataclass(frozen=True)
class _Attempt:
    limits: Limits
    """The tightest limits that this attempt meets with the margin to spare. Empty if it is not good enough."""
    errors: list[float]
    """Each item's worst relative error."""


@dataclass
class Quantizer:
    graph: Path
    """The FP32 graph."""
    scratch: Path
    """A folder for trial graphs."""
    fitting: Sequence[Batch]
    """Single items to calibrate on."""
    trials: Sequence[Sequence[tuple[Batch, np.ndarray]]]
    """Sets of single items that are not among `fitting`, with PyTorch's embeddings.

    The search must satisfy each set.
    """
    range_inputs: Sequence[Batch]
    """The inputs on which ranges are measured, for the part of the graph that is in FP16."""
    untouched: Collection[str]
    """Values that layer probes read, which smoothing must not rescale."""
    answers: Callable[[Backend], GateResult] | None = None
    """The gate on answers. With it, the embeddings are held to wider limits."""
    _folded: dict[str, Recipe] = field(default_factory=dict, init=False)

    @cached_property
    def _seen(self) -> dict[str, Activations]:
        return observe(self.graph, self.fitting)

    def convert(self, precision: Precision) -> tuple[ir.Model, Quantization, Limits]:
        """The graph, how much of it is in 8 bits, and the limits that its embeddings were held to."""
        format, seen = FORMATS[precision], self._seen
        self._folded = self._recipes_for_values(format) if format.dtype.is_integer() else {}
        groups = find_groups(self._load())
        every: dict[str, Rounded] = {}
        for name in track(list(groups), "Smoothing and rounding weights"):
            every |= _round_group(groups[name], seen[name], format, self._folded.get(name))
        layers, limits = self._search(every, precision)
        graph = self._smoothed(layers)
        model = quantize(
            to_half(ir.load(graph), ir.DataType.FLOAT16, measure_peaks(graph, self.range_inputs)), layers, format
        )
        work = {str(x.matmul.name): seen[name].tokens * x.weight.size for name in groups for x in groups[name]}
        if (share := sum(work[name] for name in layers) / sum(work.values())) < _WORTHWHILE_SHARE:
            log.warning(
                "Only %.0f%% of the linear layers' work can be in %s. %s",
                100 * share,
                precision,
                self._advice(precision),
            )
        done = Quantization(
            linear_share=round(share, 4),
            layers=len(layers),
            float_layers=len(every) - len(layers),
            rotations=len({id(layer.recipe) for layer in layers.values() if layer.recipe.block}),
        )
        return model, done, limits

    def _recipes_for_values(self, format: Format) -> dict[str, Recipe]:
        return {
            name: choose_recipe(self._seen[name], _joined(linears), format, values.head_width)
            for name, linears in find_groups(ir.load(self.graph)).items()
            if name not in self.untouched and (values := values_behind(linears))
        }

    def _load(self) -> ir.Model:
        return fold_into_values(ir.load(self.graph), self._folded)

    def _advice(self, precision: Precision) -> str:
        return ALTERNATIVES[precision] + " With --answers, the LLM's answers would decide." * (self.answers is None)

    def _smoothed(self, layers: Mapping[str, Rounded]) -> Path:
        model = smooth(self._load(), layers, self.untouched)
        return self.scratch / save_variant(model, self.scratch, "fp32").graph

    def _search(self, every: dict[str, Rounded], precision: Precision) -> tuple[dict[str, Rounded], Limits]:
        first = self._attempt(every, len(every), precision)
        if first.limits:
            return every, first.limits
        items = [item for trial in self.trials for item, _ in trial]
        hardest = [items[index] for index in np.argsort(first.errors)[-_RANKING_TILES:]]
        ranking = rank_by_harm(self._smoothed(every), every, FORMATS[precision], hardest)

        def without(worst: int) -> dict[str, Rounded]:
            return {name: every[name] for group in ranking[worst:] for name in group}

        @cache
        def limits_without(worst: int) -> Limits:
            return self._attempt(without(worst), len(every), precision).limits

        count = fewest(len(ranking), lambda count: bool(limits_without(count)))
        if layers := without(count):
            return layers, limits_without(count)
        raise GateError(
            f"No layer of this tower can be in {precision} and stay well inside its gates. {self._advice(precision)}"
        )

    def _attempt(self, layers: Mapping[str, Rounded], total: int, precision: Precision) -> _Attempt:
        with task(f"Trying {precision} with {total - len(layers)} of {total} layers in float"):
            model = quantize(smooth(self._load(), layers, self.untouched), layers, FORMATS[precision])
            tower = cpu_backend(self.scratch, save_variant(model, self.scratch, precision), precision)
            sets = [[(tower.run_batch(item), embeddings) for item, embeddings in trial] for trial in self.trials]
            errors = [token_errors(*pair)[1].max() for pairs in sets for pair in pairs]
            margin = _UNCHECKED_MARGINS[precision] if self.answers is None else _MARGIN
            for limits in [LIMITS[f"{precision} rows"], *[WITH_ANSWERS] * (self.answers is not None)]:
                if all(has_margin(compare_embeddings(pairs, precision, limits=limits), margin) for pairs in sets):
                    good = self.answers is None or has_margin(self.answers(tower), _MARGIN)
                    return _Attempt(limits if good else (), errors)
        return _Attempt((), errors)


def _joined(linears: list[Linear]) -> np.ndarray:
    return np.hstack([linear.weight for linear in linears])


def _round_group(linears: list[Linear], seen: Activations, format: Format, folded: Recipe | None) -> dict[str, Rounded]:
    """`folded` is a change of basis that the graph, and so each weight, has had already."""
    weight = _joined(linears)
    if folded is None:
        recipe = choose_recipe(seen, weight, format)
        weight, moments = recipe.weights(weight), recipe.moments(seen)
    else:
        recipe, moments = Recipe(np.zeros_like(folded.shift), np.ones_like(folded.scale), 0), folded.moments(seen)
    borders = np.cumsum([linear.weight.shape[1] for linear in linears[:-1]], dtype=int)
    levels, steps = (np.split(x, borders, -1) for x in round_weights(weight, moments, format))
    return {str(linear.matmul.name): Rounded(recipe, *own) for linear, *own in zip(linears, levels, steps, strict=True)}
