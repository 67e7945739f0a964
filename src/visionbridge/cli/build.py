from typing import Annotated

from typer import Option

from visionbridge.cli.options import BundlePath, Device
from visionbridge.cli.tables import describe_engine
from visionbridge.progress import showing


def build(
    bundle: BundlePath,
    precision: Annotated[
        str | None, Option(metavar="LIST", help="The variants to build. By default, all but fp32.")
    ] = None,
    target: Annotated[
        str | None, Option(metavar="GPU", help="Such as sm89, or portable. By default, this machine's GPU.")
    ] = None,
    max_batch: Annotated[
        int | None, Option(metavar="N", help="Tiles or images in one batch; more are split. Default: 32.")
    ] = None,
    max_tokens: Annotated[int | None, Option(metavar="N", help="Image tokens in one batch.")] = None,
    max_memory: Annotated[float, Option(metavar="GIB", help="The most that one batch may need.")] = 8,
    device: Device = 0,
) -> None:
    """Build TensorRT engines and add them to a bundle.

    \b
    Example:
      visionbridge build smolvlm --precision fp16 --target sm89 --max-batch 64
    """
    from visionbridge.bundle.folder import Bundle
    from visionbridge.bundle.manifest import split_names
    from visionbridge.runtime import build_engine

    lower = [str(name) for name in Bundle.open(bundle).manifest.variants if name != "fp32"]
    for name in split_names(precision) if precision else lower or ["fp32"]:
        with showing():
            engine = build_engine(bundle, name, target, max_batch, max_tokens, device, max_memory)
        print(describe_engine(engine))
