"""One run of `align`, from its inputs to the projector's file. Its work is kept beside that file until it ends."""

import hashlib
import logging
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict
from pathlib import Path

import numpy as np
import torch
from accelerate import Accelerator
from filelock import FileLock, Timeout

from visionbridge.align.captions import Caption, read_captions
from visionbridge.align.features import Features
from visionbridge.align.objective import Objective, Scaled
from visionbridge.align.settings import Result, Settings
from visionbridge.align.training import Example, Trainer
from visionbridge.bundle.folder import PathLike
from visionbridge.bundle.writing import refuse_other_kind, write_file
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.checkpoints.partial_loading import load_llm
from visionbridge.errors import VisionBridgeError
from visionbridge.export.projectors import save_projector
from visionbridge.export.projectors.files import is_our_projector
from visionbridge.export.sources.encoder import DEFAULT_LAYER, load_encoder
from visionbridge.export.sources.llm import load_language
from visionbridge.progress import log, task

_FEWEST_IMAGES, _HELD_OUT_SHARE, _MOST_HELD_OUT, _TYPICAL_IMAGES = 8, 10, 256, 64


def align_projector(
    data: PathLike,
    encoder: PathLike,
    llm: PathLike,
    out: PathLike,
    settings: Settings | None = None,
    images: PathLike | None = None,
    column: str | None = None,
    force: bool = False,
    trust_remote_code: bool = False,
) -> Result | None:
    """Train a projector between a frozen encoder and a frozen LLM. After a kill, the same call resumes.

    Args:
        data: A file of captions, or a folder with `metadata.jsonl` or `metadata.csv`.
        encoder: The vision encoder's hub id or folder.
        llm: The language model's hub id or folder.
        out: The safetensors file to write.
        settings: The kind of projector, and how to train it.
        images: The folder of the images, if it is not that of the captions.
        column: The captions' column, if it is not `text` or `caption`.
        force: Replace an earlier projector at `out`, and discard an unfinished run with other settings.
        trust_remote_code: Let a checkpoint run its own code.

    Returns:
        The losses on the held-out images. Under `accelerate launch`, None in all but the main process.

    Raises:
        VisionBridgeError: The data or a model cannot be used, `out` is taken, or the loss is not finite or has no
            gradient.
    """
    settings, out, accelerator = settings or Settings(), Path(out), Accelerator()
    refuse_other_kind(out, "a projector that visionbridge wrote", is_our_projector)
    if out.exists() and not (force and out.is_file()):
        raise VisionBridgeError(f"{out} exists. Choose another --out, or pass --force to replace a projector.")
    if not accelerator.is_main_process:
        log.setLevel(logging.WARNING)
    captions = read_captions(Path(data), None if images is None else Path(images), column, settings.prompt)
    paths, training, held_out = _split(captions, settings.seed)
    sources = [Checkpoint.find(name, None, trust_remote_code) for name in (encoder, llm)]
    if sources[1].config().is_encoder_decoder:
        raise VisionBridgeError(f"{llm} has an encoder and a decoder. `align` needs a decoder alone.")
    files = [(found.st_size, found.st_mtime_ns) for found in map(Path.stat, paths)]
    texts = [(index, *caption[1:]) for index, caption in training + held_out]
    identity = repr((settings, sources, files, texts, accelerator.num_processes))

    with _workplace(out, identity, force, accelerator) as work, tempfile.TemporaryDirectory() as scratch:
        with task("Loading the encoder and the LLM"):
            vision, _ = load_encoder(sources[0], settings.feature_layer, settings.class_token, settings.overrides)
            half = accelerator.device.type == "cuda" and torch.cuda.is_bf16_supported()
            model = load_llm(sources[1], (), torch.bfloat16 if half else torch.float32).requires_grad_(False)
            language = load_language(sources[1])
        features = Features(work)
        features.compute(vision, paths, accelerator)

        assert language.embedding is not None
        torch.manual_seed(settings.seed)
        projector = settings.projector(vision.width, language.embedding.rows.shape[1])
        typical = features.of([index for index, _ in training[:_TYPICAL_IMAGES]])
        scaled = Scaled(projector, typical, float(language.embedding.rows.std()) * language.embedding_scale)
        objective = Objective(model.to(accelerator.device), language, Path(scratch))
        trainer = Trainer(accelerator, scaled, objective, features, settings, work / "state.pt")
        result = trainer.train(training, held_out)
        if not accelerator.is_main_process:
            return None
        layer = DEFAULT_LAYER if settings.feature_layer is None else settings.feature_layer
        notes = {"encoder": sources[0].origin.name, "llm": sources[1].origin.name, "overrides": settings.overrides}
        notes["settings"] = {"feature_layer": layer, "class_token": settings.class_token} if vision.spatial else {}
        save_projector(scaled.folded(), out, notes | asdict(result))
    return result


def _split(captions: Sequence[Caption], seed: int) -> tuple[list[Path], list[Example], list[Example]]:
    """Whole images are held out, with all their captions."""
    indices = {path: index for index, path in enumerate(dict.fromkeys(caption.image for caption in captions))}
    if len(indices) < _FEWEST_IMAGES:
        raise VisionBridgeError(f"Training needs at least {_FEWEST_IMAGES} images, and there are {len(indices)}.")
    ranks = np.random.default_rng(seed).permutation(len(indices))
    examples = sorted(((indices[caption.image], caption) for caption in captions), key=lambda one: ranks[one[0]])
    aside = min(max(len(indices) // _HELD_OUT_SHARE, 2), _MOST_HELD_OUT)
    count = sum(ranks[index] < aside for index, _ in examples)
    return list(indices), examples[count:], examples[:count]


@contextmanager
def _workplace(out: Path, identity: str, force: bool, accelerator: Accelerator) -> Iterator[Path]:
    folder, digest = out.with_name(f"{out.name}.align"), hashlib.sha256(identity.encode()).hexdigest().encode()
    stamp = folder / "run"
    with ExitStack() as held:
        with accelerator.main_process_first():
            if accelerator.is_main_process:
                if folder.exists() and not stamp.is_file():
                    raise VisionBridgeError(f"{folder} is in the way, and is not a run of `align`.")
                if not folder.exists():
                    write_file(stamp, digest)
                try:
                    held.enter_context(FileLock(folder / "lock", timeout=0))
                except Timeout as error:
                    raise VisionBridgeError(f"Another `align` is writing {out}.") from error
                if stamp.read_bytes() != digest:
                    started = [*folder.glob("features-*"), *folder.glob("state.pt")]
                    if started and not force:
                        raise VisionBridgeError(
                            f"{folder} holds an unfinished run with other data or settings. Repeat those to resume "
                            "it, or pass --force to start again."
                        )
                    for path in started:
                        path.unlink()
                    write_file(stamp, digest)
        yield folder
    if accelerator.is_main_process:
        shutil.rmtree(folder)
