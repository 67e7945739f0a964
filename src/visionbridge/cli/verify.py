from pathlib import Path
from typing import Annotated

from typer import Exit, Option

from visionbridge.cli.options import (
    Adapter,
    Backend,
    BundlePath,
    Device,
    Dpi,
    End,
    Fps,
    Frames,
    Json,
    Llm,
    MaxNewTokens,
    Model,
    Pages,
    ProcessorFrom,
    Projector,
    Start,
    Threads,
    TrustRemoteCode,
    VisionEncoder,
)
from visionbridge.cli.tables import print_gates, print_table
from visionbridge.defaults import MAX_NEW_TOKENS, QUESTIONS
from visionbridge.progress import showing


def verify(
    bundle: BundlePath,
    images: Annotated[
        list[Path] | None,
        Option(metavar="DIR", help="A folder, an image, a video or a PDF. Repeatable. By default, synthetic ones."),
    ] = None,
    answers: Annotated[bool, Option("--answers", help="Compare the language model's answers too.")] = False,
    question: Annotated[list[str] | None, Option(metavar="TEXT", help="What --answers asks. Repeatable.")] = None,
    max_new_tokens: MaxNewTokens = MAX_NEW_TOKENS,
    report: Annotated[Path | None, Option(metavar="FILE.html", help="Write a page with the errors drawn.")] = None,
    backend: Backend = "auto",
    precision: Annotated[
        str, Option(metavar="LIST", help="auto, all, or any of fp32, fp16, bf16, int8, fp8.")
    ] = "auto",
    all_tiles: Annotated[
        bool, Option("--all-tiles", help="Compare every tile and frame, not three of each file.")
    ] = False,
    fps: Fps = None,
    frames: Frames = None,
    start: Start = None,
    end: End = None,
    pages: Pages = None,
    dpi: Dpi = None,
    probes_only: Annotated[bool, Option("--probes-only", help="Check only the embeddings in the bundle.")] = False,
    model: Model = None,
    llm: Llm = None,
    encoder: VisionEncoder = None,
    projector: Projector = None,
    adapter: Adapter = None,
    processor_from: ProcessorFrom = None,
    device: Device = 0,
    threads: Threads = None,
    trust_remote_code: TrustRemoteCode = False,
    as_json: Json = False,
) -> None:
    """Compare a bundle with PyTorch, and exit with 1 if a gate fails.

    \b
    Example:
      visionbridge verify smolvlm --images photos --precision int8 --answers --report parity.html
    """
    from visionbridge.bundle.manifest import to_json
    from visionbridge.parity import verification

    parts = {"encoder": encoder, "projector": projector, "adapter": adapter, "processor": processor_from}
    with showing():
        found = verification.verify(
            bundle,
            images,
            backend,
            precision,
            answers or bool(question),
            model=model,
            llm=llm,
            parts={name: place for name, place in parts.items() if place is not None},
            questions=question or QUESTIONS,
            max_new_tokens=max_new_tokens,
            all_tiles=all_tiles,
            fps=fps,
            frames=frames,
            start=start,
            end=end,
            pages=pages,
            dpi=dpi,
            probes_only=probes_only,
            page=report,
            device=device,
            trust_remote_code=trust_remote_code,
        )
    if as_json:
        print(to_json(found.to_dict()).decode(), end="")
    else:
        print_table(found.facts())
        print()
        for variant in found.variants:
            videos = f", {len(variant.videos)} video{'s' * (len(variant.videos) > 1)}" * bool(variant.videos)
            print(f"{variant.precision}: {variant.description}, {len(variant.images)} images{videos}")
            print_gates(variant.gates)
            print(f"{variant.fault}\n" if variant.fault else "")
        print(*found.notes, "Passed." if found.passed else "Failed.", sep="\n")
    raise Exit(0 if found.passed else 1)
