"""The check at load: a backend must reproduce the probes' embeddings, which PyTorch made, before it serves."""

from visionbridge.bundle.folder import Bundle
from visionbridge.bundle.gates import NOT_FINITE
from visionbridge.bundle.limits import enforce
from visionbridge.bundle.manifest import GateResult
from visionbridge.bundle.probes import Probes, check_probes
from visionbridge.errors import GateError
from visionbridge.runtime.backends.base import Backend, NotFiniteError


def run_probes(bundle: Bundle, backend: Backend) -> GateResult:
    """A GPU runs them at small and at the largest batches, since an engine can be right at one and wrong at another."""
    cases = Probes.load(bundle.checked(bundle.manifest.probes)).cases
    cases = [case for case in cases if backend.max_batch(case.batch.items.shape[1:])]
    if not cases:
        raise GateError("None of the bundle's probes fits this engine, so it cannot be checked.")
    max_batch = None if backend.gpu is None else backend.max_batch
    limits = bundle.limits(backend.precision)
    try:
        return check_probes(cases, backend.run, backend.precision, max_batch, backend.simulated, limits)
    except NotFiniteError:
        return GateResult(f"{backend.precision} rows", {}, (NOT_FINITE,), backend.simulated)


def self_check(bundle: Bundle, backend: Backend) -> None:
    enforce([run_probes(bundle, backend)], f"{backend.description} will not serve, since it")
