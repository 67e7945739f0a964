from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from visionbridge.cli.options import Backend, BundlePath, Device, Precision
from visionbridge.progress import showing


def encode(
    bundle: BundlePath,
    images: Annotated[list[Path], Argument(metavar="IMAGE_OR_DIR...", help="Images, and folders to search.")],
    out: Annotated[Path, Option(metavar="FILE.safetensors", help="Gets one tensor for each image, named by its path.")],
    backend: Backend = "auto",
    precision: Precision = "auto",
    device: Device = 0,
) -> None:
    """Turn images into rows for the language model.

    \b
    Example:
      visionbridge encode smolvlm photo.jpg more-photos --out rows.safetensors
    """
    from visionbridge.runtime import Encoder
    from visionbridge.runtime.images import find_images
    from visionbridge.runtime.saving import encode_to_file

    paths = find_images(images)
    with showing():
        encoder = Encoder.load(bundle, backend, precision, device)
        rows = encode_to_file(encoder, paths, out)
    print(f"Wrote {rows} rows of {encoder.hidden_size} for {len(paths)} image{'s' * (len(paths) != 1)} to {out}")
