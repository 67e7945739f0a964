from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from visionbridge.cli.options import (
    Backend,
    BundlePath,
    Device,
    Dpi,
    End,
    Fps,
    Frames,
    MaxTokens,
    Pages,
    Precision,
    Reduction,
    Start,
    Threads,
    frames_of,
)
from visionbridge.progress import log, showing


def encode(
    bundle: BundlePath,
    images: Annotated[
        list[Path], Argument(metavar="IMAGE_OR_DIR...", help="Images, videos, PDFs, and folders to search.")
    ],
    out: Annotated[
        Path, Option(metavar="FILE.safetensors", help="Gets one tensor for each image or page, named by its path.")
    ],
    max_tokens: MaxTokens = None,
    reduction: Reduction = "resize",
    prompt: Annotated[str | None, Option(metavar="TEXT", help="For a model whose embeddings depend on it.")] = None,
    skip_unreadable: Annotated[bool, Option("--skip-unreadable", help="List bad files, and encode the rest.")] = False,
    dtype: Annotated[str, Option(metavar="NAME", help="Of the file: float32, float16 or bfloat16.")] = "float32",
    fps: Fps = None,
    frames: Frames = None,
    start: Start = None,
    end: End = None,
    pages: Pages = None,
    dpi: Dpi = None,
    backend: Backend = "auto",
    precision: Precision = "auto",
    device: Device = 0,
    threads: Threads = None,
) -> None:
    """Turn images, videos and documents into embeddings for the language model.

    \b
    Example:
      visionbridge encode smolvlm photo.jpg more-photos --out embeddings.safetensors
      visionbridge encode smolvlm report.pdf --pages 1-3,7 --out pages.safetensors
    """
    from visionbridge.bundle.folder import Bundle
    from visionbridge.runtime import Encoder
    from visionbridge.runtime.backends.choice import parse_choice
    from visionbridge.runtime.media.documents import with_pages
    from visionbridge.runtime.media.folders import find_images
    from visionbridge.runtime.media.page_choice import PageChoice
    from visionbridge.runtime.storage.bulk import NothingReadError, encode_to_file, name_of
    from visionbridge.runtime.storage.dtypes import parse_dtype

    paths = find_images(images, videos=Bundle.open(bundle).manifest.video is not None, pdfs=True)
    stored, chosen = parse_dtype(dtype), frames_of(fps, frames, start, end)
    unlisted: dict[str, str] = {}
    files = {name_of(path): path for path in paths}
    if not (inputs := with_pages(files, PageChoice.parse(pages, dpi), unlisted if skip_unreadable else None)):
        raise NothingReadError(out, unlisted)
    for cause in unlisted.values():
        log.warning("Skipped. %s", cause)
    with showing():
        encoder = Encoder.load(bundle, *parse_choice(backend, precision), device)
        options = encoder.options(max_tokens, reduction, prompt)
        total, skipped = encode_to_file(encoder, inputs, out, options, skip_unreadable, dtype=stored, frames=chosen)
    for cause in skipped.values():
        log.warning("Skipped. %s", cause)
    count = len(inputs) - len(skipped)
    print(
        f"Wrote {total} rows of embeddings, {encoder.hidden_size} wide, for {count} image{'s' * (count != 1)} to {out}"
    )
