"""The `cpu` and `cuda` backends, on ONNX Runtime."""

import mmap
import threading
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from visionbridge.bundle.batches import Batch
from visionbridge.bundle.copies import read_checked, temporary_copy
from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.manifest import Precision
from visionbridge.engines.gpu import Gpu, require_gpu
from visionbridge.environment import choose_threads, install_line, require
from visionbridge.errors import BackendError, UnavailableError, summary
from visionbridge.runtime.backends.base import Backend, ClosedError, LoadSettings
from visionbridge.runtime.backends.host import HostBackend
from visionbridge.runtime.backends.self_check import self_check
from visionbridge.runtime.session import Session

_GPU_BATCH_VALUES = 24 * 2**20
_NO_FP8 = ["ClipQuantRewrite", "ReluQuantRewrite"]
"""Optimizers that fail on FP8."""
_CUDA = "CUDAExecutionProvider"


def load_on_cpu(settings: LoadSettings) -> Backend:
    backend = OnnxRuntimeBackend.open(settings.bundle, settings.precision, None, settings.threads)
    if settings.precision != "fp32":  # integer kernels differ from one processor to the next
        self_check(settings.bundle, backend)
    return backend


def load_on_cuda(settings: LoadSettings) -> Backend:
    gpu = require_gpu(settings.device)
    backend = OnnxRuntimeBackend.open(settings.bundle, settings.precision, gpu, settings.threads)
    self_check(settings.bundle, backend)
    return backend


def require_installed() -> None:
    require("Running an ONNX graph", "cpu")


def require_cuda_provider() -> None:
    require("The cuda backend", "gpu")
    import onnxruntime

    if _CUDA not in onnxruntime.get_available_providers():
        raise UnavailableError(
            f"The installed ONNX Runtime has no CUDA. Run: pip uninstall onnxruntime && {install_line('gpu')}"
        )


def open_session(
    graph: Path | bytes,
    weights: Path | Mapping[str, Any] | None = None,
    gpu: Gpu | None = None,
    threads: int | None = None,
) -> Any:
    """A graph that is given as bytes needs its weights: their folder, or their files by name, which must outlive it."""
    require_installed()
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 4  # its errors reach us as exceptions
    if isinstance(weights, Path):
        options.add_session_config_entry("session.model_external_initializers_file_folder_path", str(weights))
    elif weights:
        files = list(weights.values())
        options.add_external_initializers_from_files_in_memory(list(weights), files, list(map(len, files)))
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    # Left alone, it counts the machine's cores rather than this process's, and spins while images are decoded.
    options.intra_op_num_threads = choose_threads(threads)
    options.add_session_config_entry("session.force_spinning_stop", "1")
    options.add_session_config_entry("session.intra_op.spin_duration_us", "20")
    # With these it keeps a plan for every shape that it sees, and buffers long past their use: three times the memory.
    options.enable_mem_pattern = options.enable_mem_reuse = False
    options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED  # the graph's own, which frees values soonest
    if _int8_saturates():  # This picks an exact kernel, which with VNNI would have half the speed of the usual one.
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


@cache
def _int8_saturates() -> bool:
    """Whether the usual integer kernel is wrong on large values, as it is on x86 without VNNI.

    The graph is one `MatMulInteger`.
    """
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    graph = Path(__file__).with_name("integer_product.onnx").read_bytes()
    session = onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    (product,) = session.run(None, {"a": np.full((4, 64), 255, np.uint8), "b": np.full((64, 16), 127, np.int8)})
    return bool((product != 64 * 255 * 127).any())


def refuse_cpu(session: Any) -> None:
    """Asked for CUDA, ONNX Runtime puts on the CPU whatever it cannot run there, up to the whole graph."""
    parts = session.get_provider_graph_assignment_info() if _CUDA in session.get_providers() else None
    if parts is None:
        raise UnavailableError(f"ONNX Runtime could not start CUDA. Check the driver, and run: {install_line('gpu')}")
    on_cpu = {node.op_type for part in parts if part.ep_name != _CUDA for node in part.get_nodes()}
    if heavy := sorted(on_cpu & {"MatMul", "Gemm", "Conv", "Attention", "MultiHeadAttention", "LayerNormalization"}):
        raise UnavailableError(f"This ONNX Runtime would run {', '.join(heavy)} on the CPU. Upgrade onnxruntime-gpu.")


class OnnxRuntimeBackend(HostBackend):
    def __init__(self, session: Any, precision: Precision, gpu: Gpu | None = None, threads: int | None = None) -> None:
        threads = choose_threads(threads)
        name, processor = ("cpu", f"{threads} CPU threads") if gpu is None else ("cuda", gpu.name)
        super().__init__(name, precision, f"ONNX Runtime on {processor}", threads, gpu)
        if gpu is not None:
            self.batch_values = _GPU_BATCH_VALUES
        self._session = session
        self._input = session.get_inputs()[0].name
        self._reopen: Callable[[], Any] | None = None
        self._reopening = threading.Lock()

    @classmethod
    def open(cls, bundle: Bundle, precision: Precision, gpu: Gpu | None, threads: int) -> "OnnxRuntimeBackend":
        """From a copy of the weights, since ONNX Runtime keeps parts of their file mapped while it runs."""
        variant = bundle.variant(precision)
        open_with = partial(open_session, read_checked(bundle, variant.runtime_graph), gpu=gpu, threads=threads)
        with temporary_copy(bundle, variant.weights) as copy:
            files = {variant.weights: read_checked(bundle, variant.weights) if copy is None else _mapped(copy)}
            backend = cls(open_with(files if copy is None else copy.parent), precision, gpu, threads)
        backend._reopen = partial(open_with, files)
        return backend

    def session(self) -> AbstractContextManager[Session]:
        if self.is_inherited:
            self._adopt()
        return super().session()

    def after_fork(self) -> None:
        super().after_fork()
        self._reopening = threading.Lock()

    def close(self) -> None:
        self._session = self._reopen = None  # a call that is running holds them until it returns

    def _adopt(self) -> None:
        """Reopen after a fork, which loses the thread pool. With one thread there is none, so memory stays shared."""
        if self.gpu is not None:
            self.refuse_after_fork()
        with self._reopening:
            if self.is_inherited and self._reopen is not None and self.threads > 1:
                self._session = self._reopen()
            self.is_inherited = False

    def run_batch(self, batch: Batch) -> np.ndarray:
        session, _weights = self._session, self._reopen
        if session is None:
            raise ClosedError
        try:
            return session.run(None, {self._input: batch.items, **batch.tables})[0]
        except Exception as error:
            shape = list(batch.items.shape)
            raise BackendError(f"ONNX Runtime failed on shape {shape}: {summary(error)}") from error


def _mapped(path: Path) -> mmap.mmap | bytes:
    """It takes no memory until it is read, and lasts when the file has been deleted."""
    with path.open("rb") as file:
        return mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) if path.stat().st_size else b""
