"""JPEG files on the GPU path, decoded on the CPU or by nvImageCodec."""

import logging

import numpy as np
import pytest
from odd_files import ORDINARY, TRUNCATED
from on_gpu import IMAGES, assert_close, device_tiles
from simulated import codec
from support import encoded, pictures, with_orientation

from visionbridge import Encoder, VisionBridgeError
from visionbridge.runtime import load_image

pytestmark = pytest.mark.gpu


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("gpu_jpeg", [False, True])
def test_a_jpeg_is_turned_upright_on_the_gpu(encoder, orientation, gpu_jpeg):
    if gpu_jpeg:
        pytest.importorskip("nvidia.nvimgcodec")
    file, geometry = with_orientation(IMAGES[0], orientation), encoder.manifest.geometry
    ours, expected = device_tiles(encoder, file, geometry, gpu_jpeg), device_tiles(encoder, load_image(file), geometry)
    assert np.abs(ours.astype(int) - expected).mean() <= (1 if gpu_jpeg else 0)


def test_unusual_jpegs_match_and_a_truncated_one_is_refused(encoder, on_cpu):
    photo = IMAGES[0]
    files = [encoded(photo.convert(mode), "JPEG") for mode in ("L", "CMYK", "RGB")]
    files += [encoded(photo, "JPEG", progressive=True), encoded(photo, "JPEG", subsampling=0)]
    files += [encoded(image, "JPEG") for image in IMAGES[1:]]
    with pytest.raises(VisionBridgeError, match=r"image 1.*truncated"):
        encoder.encode([files[2], files[2][: len(files[2]) // 2]])
    for order in files, files[::-1]:
        assert_close(encoder.encode(order), on_cpu.encode(order))


@pytest.fixture(scope="module")
def decoding(load):
    pytest.importorskip("nvidia.nvimgcodec")
    with load(gpu_jpeg=True) as loaded:
        yield loaded


@pytest.mark.simulated
def test_a_decoder_that_passes_its_check_is_used_for_plain_jpegs_alone(decoding, on_cpu):
    assert decoding.tower.jpeg_check.passed and "nvImageCodec" in decoding.tower.description
    plain = [encoded(image, "JPEG") for image in pictures(*[(40 + index, 90 - index) for index in range(40)])]
    files = [*plain, encoded(IMAGES[1]), encoded(IMAGES[1], "JPEG", progressive=True), plain[-1]]
    with decoding.tower.session() as session:
        before = session.decoder.decoded_on_gpu
    assert_close(decoding.encode(files), on_cpu.encode(files))
    assert session.decoder.decoded_on_gpu - before == 41


@pytest.mark.simulated
def test_a_file_that_the_gpu_declines_is_decoded_on_the_cpu(decoding, on_cpu, monkeypatch):
    files, decode = [encoded(image, "JPEG") for image in IMAGES], codec.pixels_of
    monkeypatch.setattr(codec, "pixels_of", lambda file: None if file == files[1] else decode(file))
    assert_close(decoding.encode(files), on_cpu.encode(files))


def fail(pixels):
    raise RuntimeError("nvJPEG is missing")


@pytest.mark.simulated
@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda pixels: None, "declined to decode"),
        (lambda pixels: None if len(pixels) > 1000 else pixels, "declined to decode"),
        (lambda pixels: pixels[..., :1], "declined to decode"),
        (lambda pixels: pixels[..., ::-1], "too far"),
        (fail, "nvJPEG is missing"),
    ],
    ids=["nothing", "only small files", "another shape", "other pixels", "an error"],
)
@pytest.mark.tensorrt
def test_a_decoder_is_not_used_unless_it_decoded_every_image_well(with_engine, monkeypatch, caplog, change, cause):
    decode = codec.pixels_of
    monkeypatch.setattr(codec, "pixels_of", lambda file: change(decode(file)))
    monkeypatch.setattr(logging.getLogger("visionbridge"), "propagate", True)
    tower = Encoder.load(with_engine(), "tensorrt").tower
    assert not tower.gpu_jpeg and "nvImageCodec" not in tower.description
    assert not (tower.jpeg_check and tower.jpeg_check.passed)
    assert cause in caplog.text


def test_odd_files_are_read_or_refused_as_on_the_cpu(encoder, on_cpu):
    files = [file for file, _ in ORDINARY.values()]
    assert_close(encoder.encode(files), on_cpu.encode(files))
    for file in TRUNCATED.values():
        with pytest.raises(VisionBridgeError, match="truncated"):
            encoder.encode(file)
