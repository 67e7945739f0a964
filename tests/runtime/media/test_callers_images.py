"""What a caller hands over is read before the caller can change it."""

import base64
import io
import tracemalloc
from urllib.parse import quote

import numpy as np
import pytest
import torch
from PIL import Image, ImageSequence
from support import encoded, pictures

from visionbridge import Encoder, VisionBridgeError
from visionbridge.runtime import load_image
from visionbridge.runtime.media.images import ImageSource, listed

PAGES = pictures(*[(40, 30)] * 6)


def tiff_pages():
    return ImageSequence.Iterator(
        Image.open(io.BytesIO(encoded(PAGES[0], "TIFF", save_all=True, append_images=PAGES[1:])))
    )


def one_array():
    frame = np.empty((30, 40, 3), np.uint8)
    for page in PAGES:
        frame[...] = page
        yield frame


def one_image():
    canvas = Image.new("RGB", (40, 30))
    for page in PAGES:
        canvas.paste(page)
        yield canvas


def one_buffer():
    buffer = bytearray(len(encoded(PAGES[0], "BMP")))
    for page in PAGES:
        buffer[:] = encoded(page, "BMP")
        yield memoryview(buffer)


@pytest.mark.parametrize("prompt", [None, ["Why?"] * 6])
@pytest.mark.parametrize("frames", [tiff_pages, one_array, one_image, one_buffer])
def test_an_iterator_that_reuses_its_image_gives_each_one(tiled, frames, prompt):
    expected = Encoder.load(tiled.bundle, "cpu", cache_bytes=0).encode(PAGES)
    encoder = Encoder.load(tiled.bundle, "cpu")
    for found in encoder.encode(frames(), prompt=prompt), encoder.encode(PAGES):  # the second from the cache
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours.embeddings, theirs.embeddings, atol=1e-5)


@pytest.mark.parametrize("count", [5, 7])
def test_an_iterator_needs_as_many_images_as_prompts(tiled, count):
    with pytest.raises(VisionBridgeError, match=f"{count} prompts for 6 images"):
        Encoder.load(tiled.bundle, "cpu").encode(one_array(), prompt=["Why?"] * count)


def test_bytes_are_not_copied_and_frames_are_not_kept(tiled):
    file = encoded(PAGES[0])
    assert ImageSource.read(file).content is file
    encoder, frame = Encoder.load(tiled.bundle, "cpu", cache_bytes=0, threads=1), np.zeros((1000, 1000, 3), np.uint8)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("visionbridge.runtime.backends.host._WINDOW_BYTES", 1)
        tracemalloc.start()
        encoder.encode(frame for _ in range(40))
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < 12 * frame.nbytes


@pytest.mark.parametrize("top", [1, 200, 255])
def test_32_bit_values_that_fit_8_bits_are_taken_as_they_are(top):
    image = Image.fromarray(np.array([[0, top]], np.int32))
    for given in image, encoded(image, "TIFF"):
        assert np.asarray(load_image(given))[0, :, 0].tolist() == [0, top]


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_a_dark_16_bit_file_stays_dark(format):
    assert np.asarray(load_image(encoded(Image.fromarray(np.array([[0, 255]], np.uint16)), format))).max() == 1


@pytest.mark.parametrize("start", ["data:image/png;base64,!", "", "https://example.com/?image="])
def test_no_message_repeats_an_image(tiled, run, start):
    text = start + base64.b64encode(encoded(*pictures((200, 200)))).decode()
    with pytest.raises(VisionBridgeError, match="image 0") as refusal:
        Encoder.load(tiled.bundle, "cpu").encode([text])
    done = run("encode", tiled.bundle, text, "--out", "a.safetensors")
    assert done.code == 2 and max(len(str(refusal.value)), len(done.err)) < 200


def test_urls_open_files_and_tensors_equal_the_file(tmp_path):
    data, pixels = encoded(PAGES[0]), np.array(PAGES[0].convert("RGB"))
    (tmp_path / "a.png").write_bytes(data)
    written, tensor = io.BytesIO(), torch.from_numpy(pixels)
    written.write(data)
    urls = [base64.b64encode(data), base64.encodebytes(data), base64.urlsafe_b64encode(data).rstrip(b"=")]
    with (tmp_path / "a.png").open("rb") as file, (tmp_path / "a.png").open() as as_text:
        forms = [f"data:image/jpeg;base64,{url.decode()}" for url in urls] + [f"DATA:,{quote(data)}", file, written]
        for given in *forms, tensor, tensor.permute(2, 0, 1), tensor.permute(2, 0, 1)[None]:
            (one,) = listed(given)
            np.testing.assert_array_equal(load_image(one), pixels)
        for bad, cause in (as_text, "binary mode"), (tensor.float(), "must be uint8"), (tensor[:3], "either end"):
            with pytest.raises(VisionBridgeError, match=cause):
                load_image(bad)
