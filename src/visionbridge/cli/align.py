from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from visionbridge.cli import options
from visionbridge.cli.tables import print_table
from visionbridge.progress import showing, task


def align(
    data: Annotated[Path, Argument(metavar="DATA", help="A folder with metadata.jsonl or .csv, or a captions file.")],
    encoder: Annotated[str, Option(metavar="MODEL", help="A vision encoder's hub id or folder.")],
    llm: Annotated[str, Option(metavar="MODEL", help="A language model's hub id or folder.")],
    out: Annotated[Path, Option(metavar="FILE.safetensors", help="The projector to write.")],
    images: Annotated[Path | None, Option(metavar="DIR", help="Where the images are, if not by the captions.")] = None,
    column: Annotated[
        str | None, Option(metavar="NAME", help="The captions' column. Default: text or caption.")
    ] = None,
    prompt: Annotated[str, Option(metavar="TEXT", help="What a caption answers.")] = "Describe this image.",
    kind: Annotated[str, Option(metavar="NAME", help="linear, mlp, qformer or perceiver.")] = "mlp",
    depth: Annotated[int | None, Option(metavar="N", min=1, help="The projector's layers. Default: 2.")] = None,
    width: Annotated[int | None, Option(metavar="N", min=1, help="Its inner width.")] = None,
    queries: Annotated[int | None, Option(metavar="N", min=1, help="The embeddings of a qformer or perceiver.")] = None,
    feature_layer: options.FeatureLayer = None,
    class_token: options.ClassToken = False,
    processor: options.Processor = None,
    epochs: Annotated[float, Option(metavar="N", help="Passes over the captions.")] = 1,
    batch: Annotated[int, Option(metavar="N", min=1, help="Captions in a step, for each process.")] = 16,
    learning_rate: Annotated[float, Option(metavar="RATE", help="At its peak.")] = 1e-3,
    seed: Annotated[int, Option(metavar="N", min=0, help="For the weights, the order and what is held out.")] = 0,
    force: Annotated[bool, Option("--force", help="Replace --out, or an unfinished run with other settings.")] = False,
    threads: options.Threads = None,
    trust_remote_code: options.TrustRemoteCode = False,
) -> None:
    """Train a projector between a frozen encoder and a frozen LLM. Run it again to resume.

    \b
    Example:
      visionbridge align shapes --encoder google/siglip-base-patch16-224 --kind perceiver \\
        --llm HuggingFaceTB/SmolLM2-135M-Instruct --out projector.safetensors
    """
    with showing():
        with task("Importing PyTorch"):
            from visionbridge.align import Settings, align_projector
        sizes = {"depth": depth, "width": width, "queries": queries}
        settings = Settings(
            kind=kind,
            sizes={name: size for name, size in sizes.items() if size is not None},
            feature_layer=feature_layer,
            class_token=class_token,
            overrides=options.overrides_of(processor),
            prompt=prompt,
            epochs=epochs,
            batch=batch,
            learning_rate=learning_rate,
            seed=seed,
        )
        result = align_projector(data, encoder, llm, out, settings, images, column, force, trust_remote_code)
    if result is None:
        return
    print_table(
        [
            ("Projector", str(out)),
            ("Held-out loss at the start", f"{result.first_loss:.3f}"),
            ("Held-out loss", f"{result.loss:.3f}"),
            ("The same with the images shuffled", f"{result.shuffled_loss:.3f}"),
        ]
    )
    print("The LLM uses the image." if result.uses_image else "The LLM does not use the image yet. Train for longer.")
