"""The contents of `bundle.json`. docs/bundle-format.md describes every field."""

from collections.abc import Sequence
from typing import Annotated, Literal, get_args

import msgspec
from msgspec import Meta, Struct

from visionbridge.bundle.text import Instruction, Layout, Text
from visionbridge.bundle.video import VideoSettings
from visionbridge.errors import VisionBridgeError
from visionbridge.geometry import Geometry
from visionbridge.records import LARGEST_CEILING, LARGEST_LENGTH, FileName, Positive, PositiveInt32, Record

MANIFEST = "bundle.json"
FORMAT = "visionbridge-bundle"
FORMAT_VERSION = 3

Precision = Literal["fp32", "fp16", "bf16", "int8", "fp8"]
PRECISIONS: tuple[Precision, ...] = get_args(Precision)
EMBEDDING_METRICS = "mean_cosine", "worst_cosine", "norm_error", "mean_relative_error", "relative_error"

OriginKind = Literal["hub", "folder", "file", "memory"]
ByteCount = Annotated[int, Meta(ge=0, le=LARGEST_CEILING)]
Shape = Annotated[tuple[PositiveInt32, ...], Meta(min_length=1)]


class Origin(Record, frozen=True):
    kind: OriginKind
    name: str
    revision: str | None = None


class Source(Record, frozen=True):
    """The model, or for a tower from separate parts, the LLM."""

    kind: OriginKind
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
    shape: tuple[PositiveInt32 | str, ...]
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

    smallest: Shape
    usual: Shape
    largest: Shape
    tables: "dict[str, Profile]" = {}
    """The shapes of the graph's other inputs."""
    memory: ByteCount | None = None
    """The working memory of one batch in bytes, as the builder reported it."""

    def check(self, axes: int) -> None:
        """Raise ValueError unless each shape has this many axes, and each table's shapes agree too."""
        if {len(self.smallest), len(self.usual), len(self.largest)} != {axes}:
            raise ValueError("a profile's shapes must have as many axes as their input")
        for table in self.tables.values():
            table.check(len(table.largest))


class Engine(Record, frozen=True):
    file: FileName
    precision: Precision
    library: Literal["tensorrt", "tensorrt_rtx"]
    version: str
    target: str
    """A compute capability such as `sm89`, or `portable`."""
    profiles: Annotated[tuple[Profile, ...], Meta(min_length=1)]
    proven_on: str | None = None
    """The GPU on which the engine passed its probes when it was built."""
    fused_attention: bool = True
    """False if an attention was allowed to go without a fused kernel. It may then take memory quadratic in tokens."""


class File(Record, frozen=True):
    size: ByteCount
    sha256: str


class Manifest(Record, frozen=True, kw_only=True):
    format: str = FORMAT
    format_version: Positive = FORMAT_VERSION
    producer: str
    source: Source
    tower: str | None = None
    """A digest of the source's weights, which is the same in every export of them."""
    hidden_size: Positive
    inputs: Annotated[tuple[Tensor, ...], Meta(min_length=1)]
    output: Tensor
    deepstack: Annotated[int, Meta(ge=0, le=64)] = 0
    """The number of DeepStack layers. In the output, each layer's embeddings follow the item's own."""
    spatial: bool = True
    """False if embeddings stand for learned queries rather than for places in the image."""
    instruction: Instruction | None = None
    geometry: Geometry | None
    """None for a projector alone."""
    text: Text | None
    video: VideoSettings | None = None
    no_video: str | None = None
    """Why there is no `video`. None in a bundle from before there was any."""
    variants: dict[Precision, Variant]
    engines: tuple[Engine, ...] = ()
    probes: FileName
    taps: tuple[LayerProbe, ...] = ()
    parity: tuple[GateResult, ...] = ()
    files: dict[FileName, File] = {}

    @property
    def embeddings_per_item(self) -> int | None:
        """For each tile or picture, without DeepStack's. None if there is one for each of its merged patches."""
        return count // (1 + self.deepstack) if isinstance(count := self.output.shape[1], int) else None

    def check(self) -> None:
        """Raise ValueError if fields disagree with one another. Decoding has checked each one's type and range.

        The C++ runtime must accept and refuse the same: tests/bundle/manifests.json holds both to the same cases.
        """
        output = self.output
        shaped = output.dtype == "float32" and output.shape[2:] == (self.hidden_size,)
        length = output.shape[1] if shaped and isinstance(output.shape[1], int) else 0
        if not shaped or length > LARGEST_LENGTH:
            raise ValueError(
                "the output must be float32 [batch, embeddings, hidden_size], with up to 65,536 embeddings"
            )
        if length % (1 + self.deepstack):
            raise ValueError("the output must have as many embeddings for each deepstack layer as for the item")
        if self.geometry is not None:
            self._check_against_rule(self.geometry)
        if self.text is not None:
            self.text.layout.check()
            if (end := self.text.end_token) and len(end.embedding) != self.hidden_size:
                raise ValueError("the end_token's embedding must have hidden_size values")
            if end and (end.id in self.text.placeholder_ids or self.text.layout.place != "marker"):
                raise ValueError("the end_token cannot be a placeholder, and needs embeddings that go at a marker")
        self._check_video()
        if "fp32" not in self.variants:
            raise ValueError("there is no fp32 variant")
        if not all(variant.limits for variant in self.variants.values()):
            raise ValueError("a variant has no limits")
        for engine in self.engines:
            for profile in engine.profiles:
                profile.check(len(self.inputs[0].shape))
        if unlisted := self._named_files().difference(self.files):
            raise ValueError(f"there is no checksum for {min(unlisted)}")

    def _check_against_rule(self, rule: Geometry) -> None:
        rule.check(self.embeddings_per_item)
        shapes = rule.graph_inputs() | ({"instruction": ("length",)} if self.instruction else {})
        expected = [Tensor(name, "uint8" if name == "pixels" else "int32", shape) for name, shape in shapes.items()]
        if list(self.inputs) != expected:
            raise ValueError("the inputs are not those that the geometry and any instruction give")
        layout = self.text.layout if self.text else Layout()
        if self.embeddings_per_item and (layout.positions == "mrope" or layout.line_break):
            raise ValueError("mrope and line_break need an embedding for each merged patch")
        if self.embeddings_per_item and self.deepstack and (rule.is_native or rule.newline_embeddings):
            raise ValueError("deepstack needs an embedding for each merged patch, or tiles without a newline")
        if rule.has_views and (self.deepstack or layout.positions == "mrope" or layout.line_break):
            raise ValueError("deepstack, mrope and line_break need a rule that makes one picture")
        if rule.is_lined and (
            self.deepstack or layout.positions == "mrope" or layout.line_break or layout.tile is not None
        ):
            raise ValueError("deepstack, mrope, line_break and tile cannot go with a lined rule")
        if layout.positions == "xdrope" and not rule.is_lined:
            raise ValueError("xdrope needs a lined rule")
        if layout.tile is not None and layout.uneven != rule.has_views:
            raise ValueError("the layout's tiles must be uneven exactly if the rule makes views")

    def _check_video(self) -> None:
        layout = self.text and self.text.video
        if (self.video is None) != (layout is None):
            raise ValueError("video and text.video must be given together")
        if self.video and layout and self.text:
            self.video.check(self.geometry, self.embeddings_per_item)
            assert self.geometry is not None
            if (
                layout.frames != self.geometry.frames_in_item
                or layout.end.count("{row}") != self.geometry.newline_embeddings
            ):
                raise ValueError("the video's layout does not have the geometry's frames or newline")
            layout.check(self.text)
            if self.text.layout.place != "marker" or self.instruction:
                raise ValueError("video needs a model whose embeddings go at a marker, and that reads no question")

    def _named_files(self) -> set[str]:
        names = {self.probes, *(engine.file for engine in self.engines)}
        for variant in self.variants.values():
            names |= {variant.graph, variant.runtime_graph, variant.weights}
        if self.instruction is not None:
            names.add(self.instruction.tokenizer)
        if self.text is not None:
            names.update(filter(None, (self.text.tokenizer, self.text.chat_template)))
            names.update(filter(None, [self.text.video.chat_template] if self.text.video else []))
        return names


class Header(Struct):
    """The fields that every format version has, which are read first."""

    format: str
    format_version: int
    files: dict[str, object] = {}


def parse_precision(name: str) -> Precision:
    for precision in PRECISIONS:
        if precision == name.strip().lower():
            return precision
    raise VisionBridgeError(f"Unknown precision {name!r}. Choose from: {', '.join(PRECISIONS)}.")


def split_names(names: str | Sequence[str]) -> list[str]:
    """Names from a list or a comma-separated string, in lower case and without repeats."""
    return list(dict.fromkeys(name.strip().lower() for name in (names.split(",") if isinstance(names, str) else names)))


def to_json(value: object) -> bytes:
    return msgspec.json.format(msgspec.json.encode(value), indent=2) + b"\n"
