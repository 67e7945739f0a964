"""Images as people have them, through each way in."""

import io
import struct
import subprocess
import sys
import zlib

import numpy as np
import pillow_heif
import pytest
from PIL import Image
from safetensors.numpy import load
from server import serving
from support import encoded, pictures, with_orientation

from visionbridge import Encoder, VisionBridgeError, environment
from visionbridge.export.precision.sampling import sample_items
from visionbridge.runtime import load_features, load_image

PHOTOS = [image.resize((96, 64), Image.Resampling.BICUBIC) for image in pictures(*[(12, 8)] * 20)]


def heic(image):
    file = io.BytesIO()
    exif = Image.Exif()
    exif[0x0112] = 6
    pillow_heif.from_pillow(image.rotate(90, expand=True)).save(file, quality=95, exif=exif.tobytes())
    return file.getvalue()


def hidden_half(image):
    """Transparent on the left, over colours that must not be seen."""
    rgba = np.array(image.convert("RGBA"))
    rgba[:, :48, 3] = 0
    return encoded(Image.fromarray(rgba))


def white_half(image):
    return Image.fromarray(np.where(np.arange(96)[:, None] < 48, np.uint8(255), np.asarray(image)))


def grey(image):
    return image.convert("L").convert("RGB")


def palette(image):
    return image.quantize().convert("RGB")


# How each file is saved, and what a person sees in it if that is not the photo.
FILES = {
    "phone/IMG_1.JPG": (lambda image: with_orientation(image.rotate(90, expand=True), 6, quality=95), None),
    "selfie/IMG_1.JPG": (lambda image: with_orientation(image.transpose(0), 2, quality=95), None),
    "phone/IMG_2.HEIC": (heic, None),
    "progressive.jpeg": (lambda image: encoded(image, "JPEG", progressive=True, quality=95), None),
    "for print.jpg": (lambda image: encoded(image.convert("CMYK"), "JPEG", quality=95), None),
    "grey.jpg": (lambda image: encoded(image.convert("L"), "JPEG", quality=95), grey),
    "palette.png": (lambda image: encoded(image.quantize()), palette),
    "transparent.png": (hidden_half, white_half),
    "16 bits.png": (lambda image: encoded(Image.fromarray(np.asarray(image.convert("L")) * np.uint16(257))), grey),
    "café.webp": (lambda image: encoded(image, "WEBP", quality=95), None),
    "写真.avif": (lambda image: encoded(image, "AVIF", quality=95), None),
    "scan.TIF": (lambda image: encoded(image, "TIFF", compression="tiff_lzw"), None),
    "moving.gif": (lambda image: encoded(image.quantize(), "GIF", save_all=True, append_images=PHOTOS[-1:]), palette),
    "really a png.jpg": (encoded, None),
    "really heic.jpg": (heic, None),
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """The files among what else a folder collects, and what they decode to as plain PNG files."""
    real, clean = tmp_path_factory.mktemp("real"), tmp_path_factory.mktemp("clean")
    for photo, (name, (save, _)) in zip(PHOTOS, FILES.items(), strict=False):
        for path in real / name, clean / name:
            path.parent.mkdir(exist_ok=True)
        (real / name).write_bytes(save(photo))
        (clean / name).write_bytes(encoded(Image.fromarray(np.asarray(load_image(real / name)))))
    for name in ".DS_Store", "phone/._IMG_1.JPG", "Thumbs.db", "grey.txt", "metadata.csv":
        (real / name).write_text("no image")
    return real, clean


@pytest.mark.parametrize("name", FILES)
def test_each_file_decodes_to_what_a_person_sees(folders, name):
    photo = PHOTOS[list(FILES).index(name)]
    seen = np.asarray((FILES[name][1] or Image.Image.copy)(photo), int)
    assert np.abs(load_image(folders[0] / name) - seen).mean() < 3


def test_the_command_python_the_server_and_calibration_agree(run, folders, tiled):
    (real, clean), encoder = folders, Encoder.load(tiled.bundle, "cpu")
    assert run("encode", tiled.bundle, real, "--out", "rows.safetensors", "--backend", "cpu").code == 0
    saved = load_features("rows.safetensors")
    assert set(saved) == {str(real / name) for name in FILES}
    with serving(encoder) as server:
        for name in FILES:
            served = load(server.post("/v1/encode", content=(real / name).read_bytes()).content)["0"]
            for rows in saved[str(real / name)].embeddings, encoder.encode(real / name)[0].embeddings, served:
                np.testing.assert_allclose(rows, encoder.encode(clean / name)[0].embeddings, atol=1e-5)
    samples = [sample_items(folder, encoder.manifest.geometry) for folder in folders]
    np.testing.assert_array_equal(*([item.items for item in sample.fitting] for sample in samples))


def test_heic_names_its_extra_when_that_is_missing(folders, monkeypatch):
    monkeypatch.setattr(environment, "find_spec", lambda name: None)
    with pytest.raises(VisionBridgeError, match=r"IMG_2.HEIC: it is HEIC.*visionbridge\[heic\]"):
        load_image(folders[0] / "phone/IMG_2.HEIC")


def test_above_250_megapixels_is_refused_from_the_header_under_a_memory_cap(tmp_path):
    small = PHOTOS[0]
    png, jpeg, gif = bytearray(encoded(small)), bytearray(encoded(small, "JPEG")), bytearray(encoded(small, "GIF"))
    png[16:24] = struct.pack(">II", 16000, 15700)
    png[29:33] = struct.pack(">I", zlib.crc32(png[12:29]))
    start = jpeg.index(b"\xff\xc0") + 5
    jpeg[start : start + 4], gif[6:10] = struct.pack(">HH", 15700, 16000), struct.pack("<HH", 16000, 15700)
    program = """
import resource, sys
from visionbridge import VisionBridgeError
from visionbridge.runtime import load_image
held = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (held + 2**27,) * 2)
for name in sys.argv[1:]:
    try:
        load_image(name)
    except VisionBridgeError as error:
        print(error)
"""
    for name, file in {"png": png, "jpeg": jpeg, "gif": gif}.items():
        (tmp_path / name).write_bytes(file)
    printed = subprocess.check_output([sys.executable, "-c", program, *tmp_path.iterdir()], text=True)
    assert printed.count("16000 x 15700 pixels, and the limit is 250 megapixels") == 3


@pytest.mark.filterwarnings("error")
def test_a_200_megapixel_phone_photo(exported):
    photo = Image.new("L", (16320, 12240), 40)
    photo.paste(220, (0, 0, 16320, 6120))
    files = with_orientation(photo, 6), encoded(photo.reduce(10).rotate(-90, expand=True))
    for name in "idefics3", "idefics2":  # the second crops it
        large, small = Encoder.load(exported(name).bundle, "cpu").encode(files)
        np.testing.assert_allclose(large.embeddings, small.embeddings, atol=0.05)
