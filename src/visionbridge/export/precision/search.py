"""Finds the fewest groups of linear layers to leave in float, on images that calibration did not see."""

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from pathlib import Path

import numpy as np
import onnx_ir as ir

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.gates import token_errors
from visionbridge.export.graphs.editing import Editor
from visionbridge.export.graphs.files import open_derived
from visionbridge.export.precision.linears import Linear
from visionbridge.export.precision.qdq import fake_quantize
from visionbridge.export.precision.recipes import Format
from visionbridge.export.precision.smoothing import Rounded
from visionbridge.progress import track


def rank_by_harm(graph: Path, layers: Mapping[str, Rounded], format: Format, items: Sequence[Batch]) -> list[list[str]]:
    """The `MatMul` nodes of each group of a smoothed graph, first the one whose rounding moves the embeddings most."""
    model = ir.load(graph)
    editor = Editor(model, "trial")
    groups: dict[ir.Value, list[ir.Node]] = {}
    for node in model.graph:
        if node.name in layers:
            groups.setdefault(Linear(node).input, []).append(node)
    # One graph with a switch for each group, since making a session takes longer than running it.
    switches = ir.val("switches", ir.DataType.BOOL, [len(groups)])
    model.graph.inputs.append(switches)
    for index, (value, nodes) in enumerate(groups.items()):
        switch = editor.add("Gather", [switches, editor.constant(np.int64(index))])
        rounded, sizes = fake_quantize(editor, value, layers[str(nodes[0].name)].recipe.step, format)
        rounded = rounded if sizes is None else editor.add("Mul", [rounded, sizes])
        chosen = editor.add("Where", [switch, rounded, value], value.dtype)
        for node in nodes:
            node.replace_input_with(0, chosen)
    session = open_derived(editor.finish(), graph.parent)

    def run(setting: np.ndarray) -> np.ndarray:
        return np.hstack([session.run(None, item.feed(session) | {"switches": setting})[0] for item in items])

    embeddings, harm = run(np.zeros(len(groups), bool)), []
    for setting in track(list(np.eye(len(groups), dtype=bool)), "Ranking layers by the harm that rounding does"):
        harm.append(np.square(token_errors(run(setting), embeddings)[1]).mean())
    names = [[str(node.name) for node in nodes] for nodes in groups.values()]
    return [names[index] for index in np.argsort(harm)[::-1]]


def fewest(total: int, enough: Callable[[int], bool]) -> int:
    """The smallest count, from 1, that is `enough`; `total` if no fewer is. Small counts are tried first."""
    enough, high = cache(enough), 1
    while high < total and not enough(high):
        high *= 2
    counts = range(high // 2 + 1, min(high, total))
    return counts.start + bisect_left(counts, True, key=enough)
