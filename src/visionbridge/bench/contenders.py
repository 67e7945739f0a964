"""Which of our backends and precisions `bench` times, and which of them it recommends."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from visionbridge.bundle.folder import PathLike
from visionbridge.bundle.manifest import split_names
from visionbridge.errors import GateError, UnavailableError
from visionbridge.runtime import Encoder
from visionbridge.runtime.backends.choice import parse_choice
from visionbridge.runtime.backends.table import BACKENDS


def load_contenders(
    bundle: PathLike, backend: str, precisions: str, device: int, notes: list[str]
) -> Iterator[Encoder]:
    """What was asked for comes first. With `auto`, so does all else that runs on the same kind of processor.

    Each is loaded only as it is taken, so the caller may close some first.
    """
    encoders = list[Encoder]()

    def load(name: str, precision: str) -> Iterator[Encoder]:
        if (name, precision) not in [(one.backend, one.precision) for one in encoders]:
            encoders.append(Encoder.load(bundle, *parse_choice(name, precision), device, cache_bytes=0))
            yield encoders[-1]

    for precision in split_names(precisions):
        failure = None
        try:
            yield from load(backend, precision)
        except UnavailableError as error:
            failure = error
        for name, info in BACKENDS.items() if backend == "auto" else ():
            if not encoders or info.needs_nvidia == (encoders[0].gpu is not None):
                for other in info.precisions if precision == "auto" else [precision]:
                    try:
                        with suppress(UnavailableError):
                            yield from load(name, other)
                    except GateError as error:
                        notes.append(f"{name} in {other} was not timed. {error}")
        if failure and precision not in [one.precision for one in encoders]:
            raise failure


def label(encoder: Encoder) -> str:
    return f"visionbridge, {encoder.backend} {encoder.precision}"


def recommendation(encoders: list[Encoder], seconds: Mapping[str, float]) -> str:
    """`seconds` has only the contenders whose embeddings were accurate enough."""
    ours = {label(encoder): encoder for encoder in encoders if label(encoder) in seconds}
    if not ours:
        return "None of these is accurate enough on these images. Use --precision fp32."
    best = min(ours, key=seconds.__getitem__)
    text = f"The fastest here is --backend {ours[best].backend} --precision {ours[best].precision}"
    if peer := min((name for name in seconds if name not in ours), key=seconds.__getitem__, default=None):
        text += f", at {seconds[peer] / seconds[best]:.2f} times the speed of the best peer ({peer})"
    return text + "."
