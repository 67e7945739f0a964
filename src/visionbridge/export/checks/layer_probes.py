"""A layer probe ties a value of the graph to a module of the source, to trace a fault to the block it starts in."""

import ast
import math
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
from torch import Tensor, nn

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.gates import compare_embeddings
from visionbridge.bundle.manifest import GateResult, LayerProbe, Precision
from visionbridge.export.checks.items import grid_of
from visionbridge.export.checks.reference import Reference
from visionbridge.export.graphs.editing import FLOAT, Editor
from visionbridge.export.graphs.files import open_derived
from visionbridge.export.graphs.widening import widen
from visionbridge.export.tracing import SCOPE

_LISTS = nn.ModuleList, nn.Sequential


def find_layer_probes(model: ir.Model, traced: nn.Module, source: nn.Module) -> list[LayerProbe]:
    """Candidates, in the graph's order, from the module scopes that the exporter notes on each node."""
    names = {module: name for name, module in source.named_modules()}
    blocks = {scope: names[module] for scope, module in _blocks(traced, SCOPE, source, names)}
    nodes: dict[str, list[ir.Node]] = {}
    for node in model.graph:
        for scope in ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]")):
            if scope in blocks:
                nodes.setdefault(scope, []).append(node)
    probes: dict[str, LayerProbe] = {}
    for scope, inside in nodes.items():
        inputs = [x for node in inside for x in node.inputs if x is not None and x.producer() and x.dtype == FLOAT]
        for value in inputs[:1]:
            probes.setdefault(str(value.name), LayerProbe(blocks[scope], "input", str(value.name)))
        output = str(inside[-1].outputs[0].name)
        probes[output] = LayerProbe(blocks[scope], "output", output)
    return list(probes.values())


def _blocks(
    module: nn.Module, scope: str, source: nn.Module, names: dict[nn.Module, str]
) -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules of the source that hold no list of layers, and those that one of our own modules replaces,
    which it names in `stands_for`.
    """
    for name, child in module.named_children():
        if own := getattr(child, "stands_for", None):
            yield scope + name, own[0]
        elif child in names and child is not source and not any(isinstance(part, _LISTS) for part in child.modules()):
            yield scope + name, child
        else:
            yield from _blocks(child, f"{scope}{name}.", source, names)


def compare_layer_probes(
    probes: Sequence[LayerProbe], reference: Reference, graph: Path, precision: Precision, item: Batch
) -> list[tuple[LayerProbe, GateResult]]:
    """Compare the graph with PyTorch on one item, at each layer probe that the source has.

    The graph runs on the CPU.
    """
    expected = _from_pytorch(probes, reference, item)
    probes = [probe for probe in probes if probe in expected]
    if not probes:
        return []
    model = ir.load(graph)
    editor = Editor(model, "layer_probe")
    values = ir.convenience.create_value_mapping(model.graph)
    model.graph.outputs[:] = [editor.cast(values[probe.value], FLOAT) for probe in probes]
    session = open_derived(widen(editor.finish(), keep_rounding=True), graph.parent)
    found = session.run(None, item.feed(session))
    results = []
    for probe, ours in zip(probes, found, strict=True):
        theirs = expected[probe]
        if grid_of(item) and ours.ndim == theirs.ndim == 3:
            theirs = theirs[:, : ours.shape[1]]  # a processor may pad the picture's patches
        if ours.shape == theirs.shape and ours.ndim == 4:  # a feature map: its channels make a token
            ours, theirs = np.moveaxis(ours, 1, -1), np.moveaxis(theirs, 1, -1)
        gates = [compare_embeddings([(arranged, theirs)], precision) for arranged in _orders(ours, theirs.shape, item)]
        results.append((probe, max(gates, key=lambda gate: gate.metrics.get("mean_cosine", -2))))
    return results


def _orders(ours: np.ndarray, shape: tuple[int, ...], item: Batch) -> list[np.ndarray]:
    """A model may order a picture's patches by merged patch, as we do, or by line, or by window."""
    if (grid := grid_of(item)) is None or ours.size != math.prod(shape) or ours.shape[-1] != shape[-1]:
        return [ours]
    orders, (patches, rest) = [ours], divmod(ours.size // shape[-1], math.prod(grid))
    if not rest and (merge := math.isqrt(patches)) ** 2 == patches:
        orders.append(ours.reshape(*grid, merge, merge, -1).swapaxes(1, 2))
        if "slots" in item.tables:
            orders.append(ours.reshape(math.prod(grid), -1)[item.tables["slots"].argsort()])
    return [order.reshape(shape) for order in orders]


def matching_layer_probes(
    probes: Sequence[LayerProbe], reference: Reference, graph: Path, item: Batch
) -> list[LayerProbe]:
    """The exporter's optimizer moves work across modules' borders, so only layer probes that are seen to match are
    kept.
    """
    results = compare_layer_probes(probes, reference, graph, "fp32", item)
    return [probe for probe, result in results if result.metrics.get("mean_cosine", 0) > 0.99999]


def _from_pytorch(probes: Sequence[LayerProbe], reference: Reference, item: Batch) -> dict[LayerProbe, np.ndarray]:
    found = {}

    def keep(probe: LayerProbe, _: nn.Module, inputs: tuple[Any, ...], output: Any) -> None:
        value = inputs if probe.side == "input" else output
        value = value[0] if value is not None and not isinstance(value, Tensor) and len(value) else value
        if isinstance(value, Tensor):
            found[probe] = value.float().cpu().numpy().copy()

    with ExitStack() as hooks:
        for probe in probes:
            with suppress(AttributeError):  # the source may be another model than the bundle's
                hooks.enter_context(
                    reference.model.get_submodule(probe.module).register_forward_hook(partial(keep, probe))
                )
        reference.embeddings(item)
    return found
