"""INT8 and FP8: calibrate, smooth, search, quantize, and put the rest in FP16."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
import onnx_ir as ir

from visionbridge.bundle.gates import compare_rows, token_errors
from visionbridge.bundle.manifest import Precision, Quantization
from visionbridge.errors import GateError
from visionbridge.export.graphs.files import cpu_backend, save_variant
from visionbridge.export.precision.calibration import Activations, observe
from visionbridge.export.precision.half import to_half
from visionbridge.export.precision.linears import find_groups
from visionbridge.export.precision.quantizing import quantize
from visionbridge.export.precision.ranges import survey
from visionbridge.export.precision.recipes import FORMATS, Recipe, choose_recipe
from visionbridge.export.precision.search import fewest, has_margin, rank_by_harm
from visionbridge.export.precision.smoothing import smooth
from visionbridge.progress import task, track

_RANKING_TILES = 2


@dataclass
class Quantizer:
    graph: Path
    """The FP32 graph."""
    scratch: Path
    """A folder for trial graphs."""
    fitting: np.ndarray
    trials: Sequence[tuple[np.ndarray, np.ndarray]]
    """Tiles that are not among `fitting`, with PyTorch's rows. The search must satisfy each batch on its own."""
    surveyed: Sequence[np.ndarray]
    untouched: Collection[str]

    @cached_property
    def _seen(self) -> dict[str, Activations]:
        return observe(self.graph, self.fitting)

    def convert(self, precision: Precision) -> tuple[ir.Model, Quantization]:
        format, groups = FORMATS[precision], find_groups(ir.load(self.graph))
        recipes = {
            name: choose_recipe(self._seen[name], np.hstack([linear.weight for linear in groups[name]]), format)
            for name in track(list(groups), "Smoothing")
        }
        recipes = self._search(recipes, precision, {str(x.matmul.name): name for name in groups for x in groups[name]})
        graph, steps = self._smoothed(recipes)
        model = quantize(to_half(ir.load(graph), ir.DataType.FLOAT16, survey(graph, self.surveyed)), steps, format)
        work = {name: self._seen[name].tokens * sum(linear.weight.size for linear in groups[name]) for name in groups}
        return model, Quantization(
            linear_share=round(sum(work[name] for name in recipes) / sum(work.values()), 4),
            layers=sum(len(groups[name]) for name in recipes),
            float_layers=sum(len(groups[name]) for name in groups if name not in recipes),
            rotations=sum(recipe.rotated for recipe in recipes.values()),
        )

    def _smoothed(self, recipes: Mapping[str, Recipe]) -> tuple[Path, dict[str, float]]:
        model = ir.load(self.graph)
        steps = smooth(model, recipes, self.untouched)
        return self.scratch / save_variant(model, self.scratch, "fp32").graph, steps

    def _search(
        self, recipes: dict[str, Recipe], precision: Precision, group_of: Mapping[str, str]
    ) -> dict[str, Recipe]:
        def attempt(kept: Collection[str]) -> tuple[bool, list[np.ndarray]]:
            with task(f"Trying {precision} with {len(kept)} of {len(recipes)} groups of layers in float"):
                model = ir.load(self.graph)
                steps = smooth(model, {name: recipes[name] for name in recipes if name not in kept}, self.untouched)
                variant = save_variant(quantize(model, steps, FORMATS[precision]), self.scratch, precision)
                run = cpu_backend(self.scratch, variant, precision).run_whole
                found = [np.concatenate([run(tile[None]) for tile in tiles]) for tiles, _ in self.trials]
            pairs = (zip(ours, rows, strict=True) for ours, (_, rows) in zip(found, self.trials, strict=True))
            return all(has_margin(compare_rows(batch, precision)) for batch in pairs), found

        enough, found = attempt([])
        if enough:
            return recipes
        tiles, rows = (np.concatenate(part) for part in zip(*self.trials, strict=True))
        hardest = np.argsort(token_errors(np.concatenate(found), rows)[1].max(1))[-_RANKING_TILES:]
        ranking = rank_by_harm(*self._smoothed(recipes), FORMATS[precision], tiles[hardest], rows[hardest])
        order = [group_of[names[0]] for names in ranking]
        count = fewest(order, lambda count: attempt(order[:count])[0])
        if count == len(order):
            raise GateError(f"No layer of this tower can be in {precision} and leave its rows well inside their gate.")
        return {name: recipe for name, recipe in recipes.items() if name not in order[:count]}
