"""Builds the C++ runtime, runs its test driver, and holds the answers to Python's."""

import json
import os
import subprocess
from functools import cache
from pathlib import Path

import numpy as np
import torch
from filelock import FileLock

from visionbridge.bundle.gates import compare_pixels, token_errors
from visionbridge.runtime import load_image
from visionbridge.runtime.media.tiling import make_tiles

ROOT = Path(__file__).parents[1]
OK, INVALID_ARGUMENT, BAD_BUNDLE, NEWER_FORMAT, BAD_IMAGE, TOO_SMALL, UNAVAILABLE, GATE_FAILED, NOT_FINITE = range(9)
BUILDS = {
    "release": [],
    "sanitized": ["-DVISIONBRIDGE_SANITIZE=ON", "-DCMAKE_BUILD_TYPE=Debug", "-DCMAKE_CXX_FLAGS=-Og"],
}


@cache
def built(kind):
    folder, environment = ROOT / "build" / kind, {"VISIONBRIDGE_DEPS": str(ROOT / "build/release/deps"), **os.environ}
    command = [ROOT / "scripts/build-cpp", folder, "-DVISIONBRIDGE_TESTS=ON", *BUILDS[kind]]
    with FileLock(ROOT / "build" / "lock"):
        subprocess.run(command, check=True, env=environment)
    return folder


def drive(kind, folder, *sessions):
    """A crash, a leak or undefined behaviour fails the test."""
    (folder / "requests.json").write_text(json.dumps(sessions, default=str))
    command = [built(kind) / "visionbridge-driver", folder / "requests.json", folder / "answers.json"]
    subprocess.run(command, check=True, env={**os.environ, "ASAN_OPTIONS": "allocator_may_return_null=1"})
    return json.loads((folder / "answers.json").read_text())


def request_for(folder, files, name="out", **settings):
    for index, file in enumerate(files):
        (folder / f"{name}-{index}").write_bytes(file)
    return {"images": [{"path": folder / f"{name}-{i}"} for i in range(len(files))], "out": folder / name, **settings}


def assert_same_images(encoder, files, options, features, request, answer):
    assert answer["shapes"] == [[len(image.embeddings), *image.grid] for image in features]
    for index, image in enumerate(map(load_image, files)):
        expected = make_tiles(image, options.plan(encoder.manifest, *image.size))
        pixels = np.fromfile(f"{request['out']}.pixels{index}", np.uint8).reshape(expected.shape)
        assert compare_pixels([(pixels, expected)]).failures == (), index
    assert_same_rows(encoder, features, request["out"])


def assert_same_rows(encoder, features, out):
    layers = [rows for f in features for rows in (f.embeddings, *(() if f.deepstack is None else f.deepstack))]
    rows = np.fromfile(f"{out}.rows", np.float32).reshape(-1, encoder.hidden_size)
    cosines, errors = token_errors(rows, np.concatenate(layers))
    assert cosines.mean() >= 0.9999 and errors.max() < 0.01


def assert_same_embeddings(encoder, prompt, features, out):
    slots, hidden = np.isin(prompt.input_ids[0], encoder.text.placeholder_ids), encoder.hidden_size
    found = np.fromfile(f"{out}.embeddings", np.float32).reshape(-1, hidden)
    np.testing.assert_allclose(found[slots], np.concatenate([image.embeddings for image in features]), atol=0.02)
    stitched = encoder.stitch(
        prompt, features, lambda ids: np.full((*ids.shape, hidden), 7, np.float32), check_llm=False
    )
    written = (stitched[0] != stitched[0, :, :1]).any(1) & ~slots  # a token that the projector embeds
    np.testing.assert_array_equal(found[written], stitched[0, written])
    assert (found[~slots & ~written] == 7).all()
    deepstack = encoder.deepstack_rows(prompt, features, found[None])
    np.testing.assert_allclose(np.fromfile(f"{out}.deepstack", np.float32), deepstack.ravel(), atol=0.02)
    for name in "float16", "bfloat16":
        halves = torch.frombuffer(bytearray(Path(f"{out}.{name}").read_bytes()), dtype=getattr(torch, name))
        assert torch.equal(halves.reshape(-1, hidden)[slots], torch.from_numpy(found[slots]).to(halves.dtype))
