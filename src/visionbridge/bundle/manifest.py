"""The contents of `bundle.json`. docs/bundle-format.md describes every field."""

from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from visionbridge.errors import VisionBridgeError

MANIFEST = "bundle.json"
FORMAT = "visionbridge-bundle"
FORMAT_VERSION = 1

Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
Filter = Literal["bilinear", "bicubic", "lanczos"]
Positive = Annotated[int, Meta(gt=0)]
Size = tuple[Positive, Positive]
"""Width, height."""
FileName = Annotated[str, Meta(pattern=r"\A[A-Za-z0-9][A-Za-z0-9._-]*\Z")]
"""A name with no folder in it, so that a manifest cannot point outside its bundle."""


class Record(Struct, frozen=True, forbid_unknown_fields=True):
    """An unknown field may be a setting that changes results, so it is an error."""


class Source(Record, frozen=True):
    kind: Literal["hub", "folder", "memory"]
    name: str
    """A hub id, the last part of a folder's path, or a class name."""
    family: str
    revision: str | None = None
    tower_modules: tuple[str, ...] = ()
    """The source model's submodules that the bundle replaces."""
    processor_overrides: dict[str, object] = {}


class Tensor(Record, frozen=True):
    name: str
    dtype: Literal["uint8", "float32"]
    shape: tuple[Positive | str, ...]
    """A string is a symbolic axis."""


class FixedSize(Record, frozen=True, tag_field="rule", tag="fixed"):
    """One tile to an image: pad to a square, resize, then cut out the centre."""

    tile: Size
    filter: Filter
    resize: int | Size  # not Positive: msgspec crashes on a union of a constrained number and a fixed tuple
    """The shorter edge's new length, or the exact size."""
    square_fill: tuple[int, int, int] | None = None


class Tiles(Record, frozen=True, tag_field="rule", tag="tiles"):
    """Scale the longer edge, stretch to a whole grid of square tiles, and add the whole image as a last tile."""

    tile: Size
    filter: Filter
    longest_edge: Positive | None
    edge_limit: Positive
    split: bool


Geometry = FixedSize | Tiles


class Layout(Record, frozen=True):
    """The text that replaces an image's placeholder. `{rows}` stands for one placeholder for each row of a tile."""

    single: str = "{rows}"
    """An image of one tile."""
    tile: str = "{rows}"
    """Each tile of a grid. `{row}` and `{column}` count from 1."""
    row_end: str = ""
    overview: str = "{rows}"
    """The whole image, after its grid."""


class Text(Record, frozen=True):
    tokenizer: FileName
    placeholder: str
    placeholder_id: int
    pad_id: int
    layout: Layout
    chat_template: FileName | None = None
    special_tokens: dict[str, str] = {}


class GateResult(Record, frozen=True):
    gate: str
    metrics: dict[str, float]
    failures: tuple[str, ...] = ()
    simulated: bool = False
    """The CPU imitated this precision's rounding and overflow."""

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


class Tap(Record, frozen=True):
    """A value of every variant's graph that equals the input or output of one of the source's modules."""

    module: str
    side: Literal["input", "output"]
    value: str


class Profile(Record, frozen=True):
    """Input shapes, as TensorRT takes them."""

    smallest: tuple[int, ...]
    usual: tuple[int, ...]
    largest: tuple[int, ...]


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


class File(Record, frozen=True):
    size: int
    sha256: str


class Manifest(Record, frozen=True, kw_only=True):
    format: str = FORMAT
    format_version: int = FORMAT_VERSION
    producer: str
    source: Source
    hidden_size: Positive
    inputs: Annotated[tuple[Tensor, ...], Meta(min_length=1)]
    output: Tensor
    geometry: Geometry | None
    """None for a projector alone."""
    text: Text | None
    variants: dict[Precision, Variant]
    engines: tuple[Engine, ...] = ()
    probes: FileName
    taps: tuple[Tap, ...] = ()
    parity: tuple[GateResult, ...] = ()
    files: dict[FileName, File] = {}

    @property
    def rows_per_tile(self) -> int:
        return int(self.output.shape[1])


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


def to_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"
