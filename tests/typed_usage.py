"""What an editor must be able to tell from the public types. mypy checks this file, and nothing runs it.

A `type: ignore` here is an assertion too, since mypy refuses one that hides no error.
"""

from pathlib import Path
from typing import assert_type

import numpy as np

from visionbridge import Encoder, ImageFeatures, Prompt


def results(encoder: Encoder, file: bytes) -> None:
    assert_type(encoder.encode(["a.jpg"])[0].embeddings, np.ndarray)
    assert_type(encoder.encode("a.jpg"), list[ImageFeatures])
    assert_type(encoder.encode(Path("photos").glob("*.jpg")), list[ImageFeatures])
    assert_type(encoder.encode([["a.jpg", file], [file]]), list[list[ImageFeatures]])
    assert_type(encoder.prompt("<image>", encoder.encode([file])), Prompt)


def mistakes(encoder: Encoder) -> None:
    Encoder.load("bundle", backend="cpuu")  # type: ignore[arg-type]
    Encoder.load("bundle", precision="fp61")  # type: ignore[arg-type]
    encoder.count_tokens(640, 480, 64, "mean")  # type: ignore[arg-type]
    print(encoder.encode(["a.jpg"])[0].embedings)  # type: ignore[attr-defined]
