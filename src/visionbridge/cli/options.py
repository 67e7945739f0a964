"""Arguments and options that several commands share."""

import json
import os
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from visionbridge.environment import THREADS_VARIABLE
from visionbridge.errors import VisionBridgeError


def _limit_threads(threads: int | None) -> None:
    """For the whole process, before PyTorch and numpy are imported."""
    if threads is not None:
        os.environ.update(dict.fromkeys([THREADS_VARIABLE, "OMP_NUM_THREADS"], str(threads)))


BundlePath = Annotated[Path, Argument(metavar="BUNDLE", help="A bundle's folder, or hf://owner/name.")]
Backend = Annotated[str, Option(metavar="NAME", help="auto, or a backend such as cpu, openvino, cuda or tensorrt.")]
Precision = Annotated[
    str, Option(metavar="NAME", help="auto (fp32 on a CPU, fp16 on a GPU), fp32, fp16, bf16, int8 or fp8.")
]
Device = Annotated[int, Option(metavar="INDEX", min=0, help="Which GPU.")]
Threads = Annotated[
    int | None, Option(metavar="N", min=1, callback=_limit_threads, help="By default, the cores that may be used.")
]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
Llm = Annotated[str | None, Option(metavar="MODEL", help="The language model, if it is not the bundle's source.")]
Model = Annotated[str | None, Option(metavar="ID_OR_DIR", help="The source model, if the bundle cannot find it.")]
TrustRemoteCode = Annotated[bool, Option("--trust-remote-code", help="Let the checkpoint run its own code.")]
MaxTokens = Annotated[int | None, Option(metavar="N", min=1, help="The most tokens that one image or video may have.")]
Fps = Annotated[float | None, Option(metavar="RATE", help="A video's frames for each second. Default: the model's.")]
Frames = Annotated[int | None, Option(metavar="N", help="A video's frames in all, in place of --fps.")]
Start = Annotated[float | None, Option(metavar="SECONDS", help="Where to start in a video.")]
End = Annotated[float | None, Option(metavar="SECONDS", help="Where to end in a video.")]
Pages = Annotated[
    str | None, Option(metavar="RANGES", help="Of each PDF or TIFF, such as 1-3,7,10-. Default: all pages.")
]
Dpi = Annotated[float | None, Option(metavar="N", help="Pages' resolution. Default: 144 for a PDF, and a TIFF's own.")]
MaxNewTokens = Annotated[int, Option(metavar="N", min=1, help="The longest answer, in tokens.")]
Reduction = Annotated[str, Option(metavar="NAME", help="How --max-tokens is met: resize, average, max or select.")]
VisionEncoder = Annotated[str | None, Option("--encoder", metavar="MODEL", help="A vision encoder's hub id or folder.")]
Projector = Annotated[Path | None, Option(metavar="FILE", help="A projector's weights.")]
Adapter = Annotated[str | None, Option(metavar="ID_OR_DIR", help="A PEFT adapter to merge.")]
FeatureLayer = Annotated[int | None, Option(metavar="N", help="The encoder's hidden state to take. Default: -2.")]
ClassToken = Annotated[bool, Option("--class-token", help="Keep the encoder's class token.")]
ProcessorFrom = Annotated[str | None, Option(metavar="ID_OR_DIR", help="A checkpoint to borrow the processor from.")]
Processor = Annotated[
    list[str] | None, Option(metavar="KEY=VALUE", help="Override a setting of the image processor. Repeatable.")
]


def overrides_of(settings: list[str] | None) -> dict[str, object]:
    overrides = {}
    for text in settings or []:
        key, equals, value = text.partition("=")
        if not equals:
            raise VisionBridgeError(
                f"--processor takes KEY=VALUE, such as do_image_splitting=false, not {text!r}. "
                "To borrow another checkpoint's processor, use --processor-from."
            )
        try:
            overrides[key.strip()] = json.loads(value.lower())
        except ValueError as error:
            raise VisionBridgeError(
                f"The value in --processor {text} must be true, false, a number or JSON."
            ) from error
    return overrides


def frames_of(fps: float | None, frames: int | None, start: float | None, end: float | None) -> dict[str, Any]:
    """The settings of `Video` that were given. Raises now if they are bad."""
    from visionbridge.runtime import Video

    given: dict[str, Any] = {"fps": fps, "frames": frames, "start": start, "end": end}
    Video(b"", **given)
    return {name: value for name, value in given.items() if value is not None}
