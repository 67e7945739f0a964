"""Loads a bundle's standard graph into OpenVINO, and runs it on the CPU."""

import math
from typing import Any

import numpy as np

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.copies import read_checked, temporary_copy
from visionbridge.bundle.manifest import Precision
from visionbridge.errors import BackendError, UnavailableError, summary
from visionbridge.runtime.backends.base import Backend, ClosedError, LoadSettings
from visionbridge.runtime.backends.host import HostBackend
from visionbridge.runtime.backends.openvino.library import import_openvino
from visionbridge.runtime.backends.openvino.rewriting import (
    spell_out_attention,
    use_bf16_products,
    use_integer_products,
)
from visionbridge.runtime.backends.self_check import self_check

_TYPES: dict[Precision, str] = {"fp32": "f32", "bf16": "bf16", "fp16": "f16", "int8": "f32"}
# A tile with this many values keeps the cores busy alone, and a graph of fixed shape gets more of its operators fused.
_VALUES_OF_A_LARGE_TILE = 2**18


def load(settings: LoadSettings) -> Backend:
    backend = OpenVinoBackend(settings)
    self_check(settings.bundle, backend)
    return backend


class OpenVinoBackend(HostBackend):
    def __init__(self, settings: LoadSettings) -> None:
        openvino, precision = import_openvino(), settings.precision
        core = openvino.Core()
        core.set_property({"ENABLE_MMAP": False})  # so that nothing depends on a file once it is loaded
        floats = _float_precision(core, precision)
        beside = f", with attention in {floats}" * (precision == "int8")
        description = f"OpenVINO on {settings.threads} CPU threads{beside}"
        super().__init__("openvino", precision, description, settings.threads)
        # Left alone, it picks a lower precision by itself, counts the machine's cores, and pins threads to them.
        config = {
            "INFERENCE_PRECISION_HINT": _TYPES[precision],
            "INFERENCE_NUM_THREADS": settings.threads,
            "ENABLE_CPU_PINNING": False,
            "DYNAMIC_QUANTIZATION_GROUP_SIZE": 0,
        }
        first, *tables = settings.bundle.manifest.inputs
        item = [axis if isinstance(axis, int) else 0 for axis in first.shape[1:]]
        self._input, self._one_at_a_time = first.name, not tables and math.prod(item) >= _VALUES_OF_A_LARGE_TILE
        try:
            model = _read(core, settings)
            if self._one_at_a_time:
                model.reshape([1, *item])
                spell_out_attention(model)
            if precision == "int8":
                use_integer_products(model)
                if floats == "bf16":
                    use_bf16_products(model)
            self._compiled = core.compile_model(model, "CPU", config)
        except RuntimeError as error:
            raise UnavailableError(f"OpenVINO cannot load the graph: {summary(error, -1)}") from error

    def run_batch(self, batch: Batch) -> np.ndarray:
        if self.is_inherited:
            raise UnavailableError(
                "This encoder was loaded before the process forked, and OpenVINO's threads do not survive that. Load "
                "it in each worker instead, or use the cpu backend."
            )
        if (compiled := self._compiled) is None:
            raise ClosedError
        try:
            request = compiled.create_infer_request()
            parts = batch.singles() if self._one_at_a_time else [batch]
            embeddings = [request.infer({self._input: part.items, **part.tables})[0] for part in parts]
        except RuntimeError as error:
            raise BackendError(f"OpenVINO failed on shape {list(batch.items.shape)}: {summary(error, -1)}") from error
        return embeddings[0] if len(parts) == 1 else np.concatenate(embeddings)

    def close(self) -> None:
        self._compiled = None  # a call that is running holds it until it returns


def _float_precision(core: Any, precision: Precision) -> Precision:
    """Asked for a type that the processor lacks, OpenVINO would compute in FP32 without a word."""
    able = [name.lower() for name in core.get_property("CPU", "OPTIMIZATION_CAPABILITIES")]
    if precision == "int8":
        return "bf16" if "bf16" in able else "fp32"
    if precision not in able:
        raise UnavailableError(f"This processor has no {precision} arithmetic. Use precision fp32 or int8.")
    return precision


def _read(core: Any, settings: LoadSettings) -> Any:
    bundle = settings.bundle
    variant = bundle.variant("int8" if settings.precision == "int8" else "fp32")
    with temporary_copy(bundle, variant.weights) as copy:
        if copy is None:
            bundle.checked(variant.weights)
            return core.read_model(bundle.checked(variant.graph))
        (graph := copy.with_name(variant.graph)).write_bytes(read_checked(bundle, variant.graph))
        return core.read_model(graph)
