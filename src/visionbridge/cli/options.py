"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

BundlePath = Annotated[Path, Argument(metavar="BUNDLE", help="A bundle's folder.")]
Backend = Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda or tensorrt.")]
Precision = Annotated[
    str, Option(metavar="NAME", help="auto (fp32 on a CPU, fp16 on a GPU), fp32, fp16, bf16, int8 or fp8.")
]
Device = Annotated[int, Option(metavar="INDEX", min=0, help="Which GPU.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Llm = Annotated[str | None, Option(metavar="MODEL", help="The language model, if it is not the bundle's source.")]
Model = Annotated[str | None, Option(metavar="ID_OR_DIR", help="The source model, if the bundle cannot find it.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Let the checkpoint run its own code.")]
MaxTokens = Annotated[int | None, Option(metavar="N", min=1, help="The most tokens that one image may have.")]
Reduction = Annotated[str, Option(metavar="NAME", help="How --max-tokens is met: resize, average, max or select.")]
