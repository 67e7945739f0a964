"""The `cpu` and `cuda` backends, on ONNX Runtime."""

import math
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import numpy as np

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import Precision
from visionbridge.engines.gpu import Gpu
from visionbridge.environment import cores, install_line, require
from visionbridge.errors import BackendError, UnavailableError, summary
from visionbridge.runtime.backends.base import Backend, ClosedError, Lane
from visionbridge.runtime.backends.host import HostLane

# Input values in one pass. On a CPU more than one 512 x 512 tile is no faster, and only takes more memory.
_CPU_BATCH_VALUES, _GPU_BATCH_VALUES = 2**20, 24 * 2**20
_NO_FP8 = ["ClipQuantRewrite", "ReluQuantRewrite"]
"""Optimizers that fail on FP8."""
_CUDA = "CUDAExecutionProvider"


def require_cuda_provider() -> None:
    require("The cuda backend", "gpu")
    import onnxruntime

    if _CUDA not in onnxruntime.get_available_providers():
        raise UnavailableError(
            f"The installed ONNX Runtime has no CUDA. Run: pip uninstall onnxruntime && {install_line('gpu')}"
        )


def open_session(graph: Path | bytes, weights_folder: Path | None = None, gpu: Gpu | None = None) -> Any:
    """A graph that is given as bytes needs the folder that its weights are in."""
    require("Running an ONNX graph", "cpu")
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors reach us as exceptions
    if weights_folder is not None:
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights_folder))
    # Left alone, it counts the machine's cores rather than this process's, and spins while images are decoded.
    options.intra_op_num_threads = cores()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.intra_op.spin_duration_us", "20")
    # With these it keeps a plan for every shape that it sees, and buffers long past their use: three times the memory.
    options.enable_mem_pattern = options.enable_mem_reuse = False
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # the graph's own, which frees values soonest
    # On x86 without VNNI the usual INT8 kernel saturates. This picks an exact one there, and changes nothing elsewhere.
    options.add_session_config_entry("session.x64quantprecision", "1")
    # Our graphs say which products are integer. Left to guess, it fuses FP8 Q/DQ into an operator that has no FP8.
    options.add_session_config_entry("session.disable_quant_qdq", "1")
    providers: list[Any] = ["CPUExecutionProvider"]
    if gpu is not None:
        onnxruntime.preload_dlls()
        options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        providers = [(_CUDA, {"device_id": gpu.index, "use_tf32": 0})]  # TF32 would miss the FP32 gate
    try:
        session = onnxruntime.InferenceSession(
            graph, options, providers, enable_fallback=0, disabled_optimizers=_NO_FP8
        )
    except Exception as error:  # its exceptions share no base class
        raise UnavailableError(f"ONNX Runtime cannot load the graph: {summary(error)}") from error
    if gpu is not None:
        refuse_cpu(session)
    return session


def refuse_cpu(session: Any) -> None:
    """Asked for CUDA, ONNX Runtime puts on the CPU whatever it cannot run there, up to the whole graph."""
    parts = session.get_provider_graph_assignment_info() if _CUDA in session.get_providers() else None
    if parts is None:
        raise UnavailableError(f"ONNX Runtime could not start CUDA. Check the driver, and run: {install_line('gpu')}")
    on_cpu = {node.op_type for part in parts if part.ep_name != _CUDA for node in part.get_nodes()}
    if heavy := sorted(on_cpu & {"MatMul", "Gemm", "Conv", "Attention", "MultiHeadAttention", "LayerNormalization"}):
        raise UnavailableError(f"This ONNX Runtime would run {', '.join(heavy)} on the CPU. Upgrade onnxruntime-gpu.")


class OnnxRuntimeBackend(Backend):
    def __init__(self, session: Any, precision: Precision, gpu: Gpu | None = None) -> None:
        self.name = "cpu" if gpu is None else "cuda"
        self.precision, self.gpu = precision, gpu
        self.description = f"ONNX Runtime on {f'{cores()} CPU cores' if gpu is None else gpu.name}"
        self._session = session
        self._input = session.get_inputs()[0].name
        self._batch_values = _CPU_BATCH_VALUES if gpu is None else _GPU_BATCH_VALUES

    @classmethod
    def open(cls, bundle: Bundle, precision: Precision, gpu: Gpu | None = None) -> "OnnxRuntimeBackend":
        variant = bundle.variant(precision)
        with bundle.checking(variant.weights):
            return cls(open_session(bundle.checked(variant.runtime_graph), gpu=gpu), precision, gpu)

    def lane(self) -> AbstractContextManager[Lane]:
        return nullcontext(HostLane(self.run_whole, self.precision, self.max_batch))

    def close(self) -> None:
        self._session = None  # a call that is running holds it until it returns

    def max_batch(self, item: tuple[int, ...]) -> int:
        return max(self._batch_values // math.prod(item), 1)

    def run_whole(self, batch: Batch) -> np.ndarray:
        """One pass of the graph, with the batch unsplit and the rows unchecked."""
        if (session := self._session) is None:
            raise ClosedError
        try:
            return session.run(None, {self._input: batch.items, **batch.tables})[0]
        except Exception as error:
            shape = list(batch.items.shape)
            raise BackendError(f"ONNX Runtime failed on shape {shape}: {summary(error)}") from error
