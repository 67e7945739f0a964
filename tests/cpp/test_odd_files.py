"""Ordinary files are read and truncated ones refused, alike by both runtimes."""

import re

import numpy as np
import pytest
from native import BAD_IMAGE, assert_same_images, request_for
from odd_files import JPEGS, ORDINARY, TRUNCATED

from visionbridge import Encoder, VisionBridgeError
from visionbridge.runtime import load_image
from visionbridge.runtime.requests import Options


@pytest.mark.parametrize("name", ORDINARY)
def test_python_reads_what_a_person_sees(name):
    file, expected = ORDINARY[name]
    np.testing.assert_array_equal(load_image(file), expected)


@pytest.mark.parametrize("name", TRUNCATED)
def test_python_refuses_a_truncated_file(name):
    with pytest.raises(VisionBridgeError, match="truncated"):
        load_image(TRUNCATED[name])


def test_cpp_agrees(tiled, drive, tmp_path):
    files, encoder = [file for file, _ in ORDINARY.values()], Encoder.load(tiled.bundle, "cpu")
    requests = [request_for(tmp_path, [file], f"cut-{index}") for index, file in enumerate(TRUNCATED.values())]
    *refused, read = drive({"bundle": tiled.bundle, "encode": [*requests, whole := request_for(tmp_path, files)]})[0][
        "encode"
    ]
    assert_same_images(encoder, files, Options(), encoder.encode(files), whole, read)
    for name, answer in zip(TRUNCATED, refused, strict=True):
        assert answer.get("status") == BAD_IMAGE and "truncated" in answer["message"], name


@pytest.mark.parametrize("kind", ["baseline", "progressive", "restarting"])
def test_a_jpeg_that_is_cut_anywhere_is_refused_by_both(tiled, drive, tmp_path, kind):
    file = JPEGS[kind]
    markers = [found.start() for found in re.finditer(rb"\xff[\xc4\xda]", file)]
    ends = {*range(20, len(file) - 4, 37), *(start + step for start in markers for step in (0, 1, 3, 10))}
    cuts = [file[:end] for end in sorted(ends)]
    for cut in cuts:
        with pytest.raises(VisionBridgeError):
            load_image(cut)
    requests = [request_for(tmp_path, [cut], str(index)) for index, cut in enumerate(cuts)]
    (answer,) = drive({"bundle": tiled.bundle, "encode": requests})
    assert {one.get("status") for one in answer["encode"]} == {BAD_IMAGE}
