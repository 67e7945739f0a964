"""From a module to an FP32 ONNX graph with symbolic axes."""

import contextlib
import io
import logging
import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import onnx_ir as ir
import torch
from onnx_ir.passes import common as passes

from visionbridge.bundle.manifest import Tensor
from visionbridge.errors import VisionBridgeError, summary

OPSET = 23  # the first with Attention, which TensorRT reads since 10.14
OUTPUT = "rows"
SCOPE = "traced."
"""What the names of the traced module's parts begin with, in the graph's notes."""


class _Listed(torch.nn.Module):
    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.traced = module

    def forward(self, inputs: list[torch.Tensor]) -> torch.Tensor:
        return self.traced(*inputs)


def trace(module: torch.nn.Module, specs: Sequence[Tensor], sizes: dict[str, int]) -> ir.Model:
    """`sizes` gives each symbolic axis of the inputs its length in the traced example."""
    shapes = [[sizes[axis] if isinstance(axis, str) else axis for axis in spec.shape] for spec in specs]
    examples = [torch.from_numpy(np.zeros(shape, spec.dtype)) for shape, spec in zip(shapes, specs, strict=True)]
    axes = [{index: axis for index, axis in enumerate(spec.shape) if isinstance(axis, str)} for spec in specs]
    try:
        with quietly(), torch.no_grad():
            program = torch.onnx.export(
                _Listed(module).eval(),
                (examples,),
                dynamo=True,
                opset_version=OPSET,
                input_names=[spec.name for spec in specs],
                output_names=[OUTPUT],
                dynamic_shapes=(axes,),
                verbose=False,
                optimize=False,
            )
            assert program is not None
            weights = list(program.model.graph.initializers.values())
            program.optimize()
    except torch.onnx.OnnxExporterError as error:
        raise VisionBridgeError(f"PyTorch cannot export this model: {summary(error.__cause__ or error)}") from error
    model = program.model
    # The exporter fixes an axis, with no error, when the model's code depends on its length.
    for value, named in zip(model.graph.inputs, axes, strict=True):
        assert value.shape is not None
        if fixed := [name for index, name in named.items() if value.shape.is_static(index)]:
            raise VisionBridgeError(f"The model's code fixes the length of the {fixed[0]} axis, which must be dynamic.")
    # Where one value is clamped several times, the exporter's optimizer gives the bounds one name and loses some.
    for value in dict.fromkeys(value for node in model.graph for value in node.inputs if value is not None):
        if value.const_value is not None and not (value.producer() or value.is_initializer()):
            model.graph.register_initializer(value)
    passes.LiftConstantsToInitializersPass(lift_all_constants=True, size_limit=0)(model)
    drop_weights(value for value in weights if not value.is_initializer())
    return model


def drop_weights(values: Iterable[ir.Value]) -> None:
    """The exporter's optimizer keeps its last graph for the life of the process, and would keep PyTorch's weights."""
    for value in values:
        value.const_value = None


def output_spec(model: ir.Model) -> Tensor:
    output = model.graph.outputs[0]
    if output.shape is None or len(output.shape) != 3 or not output.shape.is_static(2):
        raise VisionBridgeError(f"The model must return [batch, tokens, hidden], and it returns {output.shape}.")
    _, tokens, hidden = output.shape
    assert isinstance(hidden, int)
    return Tensor(OUTPUT, "float32", ("batch", tokens if isinstance(tokens, int) else "rows", hidden))


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """The exporter warns of its own internals, and prints the whole graph when it fails."""
    previous = logging.root.manager.disable
    logging.disable(logging.ERROR)
    sink = io.StringIO()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            contextlib.redirect_stderr(sink),
            contextlib.redirect_stdout(sink),
        ):
            yield
    finally:
        logging.disable(previous)
