from pathlib import Path
from typing import Annotated

from typer import Option

from visionbridge.cli.options import Backend, BundlePath, Precision


def triton(
    bundle: BundlePath,
    out: Annotated[Path, Option(metavar="REPO", help="A model repository, new or not.")],
    name: Annotated[
        str, Option("--name", metavar="NAME", help="The model's. The bare tower is NAME_tower.")
    ] = "visionbridge",
    tower: Annotated[str, Option(metavar="KIND", help="The bare tower: onnx, tensorrt or none.")] = "onnx",
    max_batch: Annotated[int, Option(metavar="N", min=1, help="Images or tiles in a dynamic batch.")] = 32,
    backend: Backend = "auto",
    precision: Precision = "auto",
    force: Annotated[bool, Option("--force", help="Replace models that this command wrote.")] = False,
) -> None:
    """Write Triton models: one that takes image files' bytes, and the bare tower.

    \b
    Example:
      visionbridge triton smolvlm --out models
      tritonserver --model-repository models
    """
    from visionbridge.serving.triton import write_repository

    for folder in write_repository(bundle, out, name, tower, max_batch, backend, precision, force):
        print(f"Wrote {folder}")
