"""Makes a GPU the current one."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from visionbridge.engines.gpu import Gpu
from visionbridge.errors import UnavailableError, summary


@contextmanager
def using(gpu: Gpu) -> Iterator[None]:
    """The first use of CUDA, where a driver that is too old for it shows."""
    with ExitStack() as stack:
        try:
            import cupy

            stack.enter_context(cupy.cuda.Device(gpu.index))
        except (ImportError, RuntimeError) as error:
            raise UnavailableError(
                f"CUDA cannot start on this {gpu.name}: {summary(error)}. CUDA 13 needs driver 580 or newer. With an "
                "older one, install the extras whose names end in -cu12 in place of the others."
            ) from error
        yield
