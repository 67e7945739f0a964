"""The contents of `bundle.json`. docs/bundle-format.md describes every field."""

from collections.abc import Sequence
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from visionbridge.bundle.text import Instruction, Text
from visionbridge.errors import VisionBridgeError
from visionbridge.geometry import Geometry
from visionbridge.records import FileName, Positive, Record

MANIFEST = "bundle.json"
FORMAT = "visionbridge-bundle"
FORMAT_VERSION = 3

Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
EMBEDDING_METRICS = "mean_cosine", "worst_cosine", "norm_error", "mean_relative_error", "relative_error"


Kind = Literal["hub", "folder", "file", "memory"]


class Origin(Record, frozen=True):
    kind: Kind
    name: str
    revision: str | None = None


class Source(Record, frozen=True):
    """The model, or for a tower from separate parts, the LLM."""

    kind: Kind
    name: str
    """A hub id, the last part of a folder's path, or a class name."""
    family: str
    revision: str | None = None
    tower_modules: tuple[str, ...] = ()
    """The source model's submodules that the bundle replaces."""
    processor_overrides: dict[str, object] = {}
    parts: dict[str, Origin] = {}
    """Any `encoder`, `projector` and `adapter`."""
    settings: dict[str, object] = {}


class Tensor(Record, frozen=True):
    name: str
    dtype: Literal["uint8", "int32", "float32"]
    shape: tuple[Positive | str, ...]
    """A string is a symbolic axis."""


class Limit(Record, frozen=True):
    metric: str
    bound: float
    at_least: bool = False

    def holds(self, value: float) -> bool:
        return value >= self.bound if self.at_least else value <= self.bound

    def __str__(self) -> str:
        return f"{'>=' if self.at_least else '<='} {self.bound:g}"


class GateResult(Record, frozen=True):
    gate: str
    metrics: dict[str, float]
    failures: tuple[str, ...] = ()
    simulated: bool = False
    """The CPU imitated this precision's rounding and overflow."""
    limits: tuple[Limit, ...] = ()
    """What the metrics were judged by. A metric with no limit is only reported."""

    @property
    def passed(self) -> bool:
        return not self.failures


class Quantization(Record, frozen=True):
    linear_share: float
    """The share of the linear layers' arithmetic that is in 8 bits."""
    layers: int
    float_layers: int
    rotations: int


class Variant(Record, frozen=True):
    graph: FileName
    """Standard operators only."""
    runtime_graph: FileName
    """For ONNX Runtime, with its fused operators, over the same weights."""
    weights: FileName
    quantization: Quantization | None = None
    limits: tuple[Limit, ...] = ()
    """What its embeddings were held to at export, and what its probes are judged by."""

    def __post_init__(self) -> None:
        if unknown := {limit.metric for limit in self.limits}.difference(EMBEDDING_METRICS):
            raise ValueError(f"unknown metric {min(unknown)}")


class LayerProbe(Record, frozen=True):
    """A value of every variant's graph that equals the input or output of one of the source's modules."""

    module: str
    side: Literal["input", "output"]
    value: str


class Profile(Record, frozen=True):
    """Input shapes, as TensorRT takes them."""

    smallest: tuple[int, ...]
    usual: tuple[int, ...]
    largest: tuple[int, ...]
    tables: "dict[str, Profile]" = {}
    """Those of the graph's other inputs."""
    memory: int | None = None
    """The working memory of a pass in bytes, as the builder reported it."""


class Engine(Record, frozen=True):
    file: FileName
    precision: Precision
    library: Literal["tensorrt", "tensorrt_rtx"]
    version: str
    target: str
    """A compute capability such as `sm89`, or `portable`."""
    profiles: tuple[Profile, ...]
    proven_on: str | None = None
    """The GPU on which the engine passed its probes when it was built."""
    fused_attention: bool = True
    """False if an attention was allowed to go without a fused kernel. It may then take memory quadratic in tokens."""


class File(Record, frozen=True):
    size: int
    sha256: str


class Manifest(Record, frozen=True, kw_only=True):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    producer: str
    source: Source
    tower: str | None = None
    """A digest of the source's weights, which is the same in every export of them."""
    hidden_size: Positive
    inputs: Annotated[tuple[Tensor, ...], Meta(min_length=1)]
    output: Tensor
    deepstack: Annotated[int, Meta(ge=0)] = 0
    """An item's rows are followed by as many again for each of this many layers of the LLM."""
    spatial: bool = True
    """False if rows stand for learned queries rather than for places in the image."""
    instruction: Instruction | None = None
    geometry: Geometry | None
    """None for a projector alone."""
    text: Text | None
    variants: dict[Precision, Variant]
    engines: tuple[Engine, ...] = ()
    probes: FileName
    taps: tuple[LayerProbe, ...] = ()
    parity: tuple[GateResult, ...] = ()
    files: dict[FileName, File] = {}

    @property
    def embeddings_per_item(self) -> int | None:
        """None if there is one for each of the item's tokens."""
        return rows if isinstance(rows := self.output.shape[1], int) else None


class Header(Struct):
    """What every format version has."""

    format: str
    format_version: int
    files: dict[str, object] = {}


def parse_precision(name: str) -> Precision:
    for precision in PRECISIONS:
        if precision == name.strip().lower():
            return precision
    raise VisionBridgeError(f"Unknown precision {name!r}. Choose from: {', '.join(PRECISIONS)}.")


def split_names(names: str | Sequence[str]) -> list[str]:
    """A list, or the same with commas, without repeats."""
    return list(dict.fromkeys(name.strip().lower() for name in (names.split(",") if isinstance(names, str) else names)))


def to_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"
