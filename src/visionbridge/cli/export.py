from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from visionbridge.cli import options
from visionbridge.cli.inspect import print_bundle
from visionbridge.errors import VisionBridgeError
from visionbridge.progress import showing, task


def export(
    out: Annotated[Path, Option(metavar="BUNDLE", help="The folder to write.")],
    model: Annotated[
        str | None, Argument(metavar="[MODEL]", help="A hub id or a folder, of a model or an adapter.")
    ] = None,
    precision: Annotated[str, Option(metavar="LIST", help="Beside fp32: any of fp16, bf16, int8, fp8.")] = "fp16",
    calibration: Annotated[
        Path | None, Option(metavar="DIR", help="Images, videos or PDFs, or one PDF or TIFF, for int8 and fp8.")
    ] = None,
    pages: options.Pages = None,
    dpi: options.Dpi = None,
    answers: Annotated[bool, Option("--answers", help="Load the LLM, and judge int8 and fp8 by its answers.")] = False,
    processor: options.Processor = None,
    processor_from: options.ProcessorFrom = None,
    adapter: options.Adapter = None,
    revision: Annotated[str | None, Option(metavar="REF", help="A branch, tag or commit on the hub.")] = None,
    encoder: options.VisionEncoder = None,
    projector: options.Projector = None,
    llm: Annotated[str | None, Option(metavar="MODEL", help="The language model that --projector feeds.")] = None,
    feature_layer: options.FeatureLayer = None,
    class_token: options.ClassToken = False,
    activation: Annotated[str | None, Option(metavar="NAME", help="An MLP's, if its files do not say.")] = None,
    no_video: Annotated[bool, Option("--no-video", help="Export for images alone.")] = False,
    no_engine: Annotated[bool, Option("--no-engine", help="Build no TensorRT engine.")] = False,
    force: Annotated[bool, Option("--force", help="Replace the bundle at --out.")] = False,
    threads: options.Threads = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Export a model's vision encoder and projector, prove parity, and build its engines.

    \b
    Example:
      export-projector HuggingFaceTB/SmolVLM-256M-Instruct --out smolvlm
      export-projector ./my-model --out small --processor do_image_splitting=false
      export-projector --encoder openai/clip-vit-large-patch14-336 --projector mm_projector.bin --llm ./llm --out mine
    """
    settings: dict[str, Any] = {"feature_layer": feature_layer, "class_token": class_token or None}
    settings["activation"] = activation
    if model is not None and any(value is not None for value in (encoder, projector, llm, *settings.values())):
        raise VisionBridgeError("Name either a MODEL, or --encoder, --projector and --llm with their settings.")
    if model is None and (projector is None or revision is not None or processor_from is not None):
        raise VisionBridgeError(
            "Name a MODEL, with any --revision or --processor-from; or a --projector, with its --encoder and --llm."
        )
    if calibration is None and (pages is not None or dpi is not None):
        raise VisionBridgeError("--pages and --dpi are for the documents in --calibration.")
    common: dict[str, Any] = {
        "precision": precision,
        "processor_overrides": options.overrides_of(processor),
        "adapter": adapter,
        "answers": answers,
        "trust_remote_code": trust_remote_code,
        "engine": not no_engine,
        "force": force,
    }
    with showing():
        with task("Importing PyTorch"):
            from visionbridge.export import CalibrationFiles, export_model, export_parts
        common["calibration"] = None if calibration is None else CalibrationFiles(calibration, pages, dpi=dpi)
        if projector is None:
            bundle = export_model(model, out, processor_from, revision=revision, video=not no_video, **common)
        else:
            bundle = export_parts(encoder, projector, llm, out, **settings, **common)
    print_bundle(bundle)
