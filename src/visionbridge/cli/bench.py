from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from visionbridge.cli.options import Backend, BundlePath, Device, Json, Model, Threads, TrustRemoteCode
from visionbridge.cli.tables import print_table
from visionbridge.progress import showing


def bench(
    bundle: BundlePath,
    images: Annotated[
        list[Path] | None, Argument(metavar="[IMAGE_OR_DIR]...", help="By default, synthetic 640 x 480 JPEGs.")
    ] = None,
    backend: Backend = "auto",
    precision: Annotated[str, Option(metavar="LIST", help="One or more, to be timed side by side.")] = "auto",
    peers: Annotated[
        str,
        Option(metavar="LIST", help="auto, none, or any of transformers, transformers-bf16, onnx, openvino, tuned."),
    ] = "auto",
    batch: Annotated[int, Option(metavar="N", min=1, help="Images in one call.")] = 1,
    rounds: Annotated[int, Option(metavar="N", min=1, help="Passes over the images.")] = 3,
    model: Model = None,
    device: Device = 0,
    threads: Threads = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Time a bundle beside its peers, and name the fastest backend and precision for this machine.

    \b
    Example:
      visionbridge bench smolvlm photos --precision fp32,int8
    """
    from visionbridge.bench.suite import FEWEST_ROUNDS, run_suite
    from visionbridge.bundle.manifest import to_json

    with showing():
        result = run_suite(bundle, images, backend, precision, peers, batch, rounds, model, device, trust_remote_code)
    if as_json:
        print(to_json(result).decode(), end="")
        return
    for section in result.sections:
        print(section.title)
        rows = [("", "Seconds", "Range", "Times ours", "")]
        for entry in section.entries:
            time, first = entry.timing, section.entries[0].timing
            spread = f"{time.fastest:.4g} to {time.slowest:.4g}"
            has_ratio = rounds >= FEWEST_ROUNDS or section is result.sections[0]  # which always has so many
            ratio = f"{time.median / first.median:.2f}" if has_ratio else ""
            rows.append((entry.name, f"{time.median:.4g}", spread, ratio, entry.remark))
        print_table(rows)
        print()
    print(*result.notes, sep="\n")
