import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from visionbridge.cli.inspect import print_bundle
from visionbridge.cli.options import TrustRemoteCode
from visionbridge.errors import VisionBridgeError
from visionbridge.progress import showing, task


def export(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub id or a folder.")],
    out: Annotated[Path, Option(metavar="BUNDLE", help="The folder to write.")],
    precision: Annotated[str, Option(metavar="LIST", help="Beside fp32: any of fp16, bf16, int8, fp8.")] = "fp16",
    calibration: Annotated[Path | None, Option(metavar="DIR", help="Typical images, for int8 and fp8.")] = None,
    processor: Annotated[
        list[str] | None, Option(metavar="KEY=VALUE", help="Override a setting of the image processor. Repeatable.")
    ] = None,
    revision: Annotated[str | None, Option(metavar="REF", help="A branch, tag or commit on the hub.")] = None,
    no_engine: Annotated[bool, Option("--no-engine", help="Build no TensorRT engine.")] = False,
    force: Annotated[bool, Option("--force", help="Replace the bundle at --out.")] = False,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Export a model's vision encoder and projector, prove parity, and build its engines.

    \b
    Example:
      export-projector HuggingFaceTB/SmolVLM-256M-Instruct --out smolvlm
      export-projector ./my-model --out small --processor do_image_splitting=false
    """
    overrides = dict(map(_setting, processor or []))
    with showing():
        with task("Importing PyTorch"):
            from visionbridge.export import export_model
        bundle = export_model(
            model,
            out,
            precision=precision,
            calibration=calibration,
            processor_overrides=overrides,
            revision=revision,
            trust_remote_code=trust_remote_code,
            engine=not no_engine,
            force=force,
        )
    print_bundle(bundle)


def _setting(text: str) -> tuple[str, object]:
    key, equals, value = text.partition("=")
    if not equals:
        raise VisionBridgeError(f"--processor takes KEY=VALUE, such as do_image_splitting=false, not {text!r}.")
    try:
        return key.strip(), json.loads(value.lower())
    except ValueError as error:
        raise VisionBridgeError(f"The value in --processor {text} must be true, false, a number or JSON.") from error
