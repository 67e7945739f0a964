"""PyTorch's streams and graphs, and ONNX Runtime's CUDA provider. Both compute on the CPU."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import onnxruntime
import torch

from simulated.arrays import consumer
from simulated.streams import enqueue, stream_at
from simulated.timeline import DEVICE

_CUDA = "CUDAExecutionProvider"


def stand_in_for_torch(patch):
    compile = torch.compile

    def with_dynamo_alone(function, mode=None, **options):
        return _on_the_device(compile(function, backend="eager", **options))

    patch.setattr(torch, "compile", with_dynamo_alone)
    patch.setattr(torch.cuda, "ExternalStream", lambda stream_ptr, device: stream_ptr)
    patch.setattr(torch.cuda, "stream", _stream)
    patch.setattr(torch.cuda, "CUDAGraph", _Graph)
    patch.setattr(torch.cuda, "graph", _capture)
    patch.setattr(torch.cuda, "synchronize", lambda device=None: DEVICE.synchronize())


def _on_the_device(compiled):
    """A call is work on the current stream, which reads its tensors, and writes those whose version it raises."""

    def call(*arguments):
        tensors = [value for value in arguments if torch.is_tensor(value) and DEVICE.find(value.data_ptr())]
        if not tensors:
            return compiled(*arguments)

        @torch.no_grad()
        def work(queue):
            views = [DEVICE.view(tensor.data_ptr(), tensor.nbytes, np.uint8) for tensor in tensors]
            before = [tensor._version for tensor in tensors]
            compiled(*arguments)
            changed = zip(views, tensors, before, strict=True)
            DEVICE.touch(queue, views, [view for view, tensor, version in changed if tensor._version != version])

        return enqueue(consumer().queue, work)

    return call


@contextmanager
def _stream(pointer):
    consumer.stack.append(stream_at(pointer))
    try:
        yield
    finally:
        consumer.stack.pop()


class _Graph:
    def pool(self):
        return self.memory_pool

    def replay(self):
        self.captured.launch(consumer())


@contextmanager
def _capture(cuda_graph, pool, stream, capture_error_mode):
    DEVICE.synchronize()
    with _stream(stream):
        consumer().begin_capture()
        try:
            yield
        finally:
            cuda_graph.captured, cuda_graph.memory_pool = consumer().end_capture(), pool or object()


def stand_in_for_cuda_provider(patch):
    class Session(onnxruntime.InferenceSession):
        def __init__(self, graph, options=None, providers=None, **settings):
            self._is_cuda = bool(providers) and providers[0][0] == _CUDA
            super().__init__(graph, options, ["CPUExecutionProvider"], **settings)

        def get_providers(self):
            return [_CUDA] * self._is_cuda + super().get_providers()

        def get_provider_graph_assignment_info(self):
            parts = super().get_provider_graph_assignment_info()
            return [SimpleNamespace(ep_name=_CUDA, get_nodes=part.get_nodes) for part in parts]

    available = onnxruntime.get_available_providers()
    patch.setattr(onnxruntime, "InferenceSession", Session)
    patch.setattr(onnxruntime, "get_available_providers", lambda: [_CUDA, *available])
    patch.setattr(onnxruntime, "preload_dlls", lambda: None)
