import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image, ImageOps
from support import encoded, pictures, with_orientation

from visionbridge import VisionBridgeError
from visionbridge.runtime import load_image
from visionbridge.runtime.media.folders import find_images
from visionbridge.runtime.media.images import ImageSource, plain_jpeg

(PHOTO,) = pictures((60, 40))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_orientation_is_applied_once_from_any_kind_of_input(orientation, format, tmp_path):
    file = with_orientation(PHOTO, orientation, format)
    (tmp_path / "photo").write_bytes(file)
    expected = np.asarray(ImageOps.exif_transpose(Image.open(io.BytesIO(file))))
    assert expected.shape[:2] == ((60, 40) if orientation >= 5 else (40, 60))
    for image in file, tmp_path / "photo", str(tmp_path / "photo"), Image.open(io.BytesIO(file)), load_image(file):
        np.testing.assert_array_equal(load_image(image), expected)


def test_what_is_under_transparency_is_not_seen():
    rgba = Image.fromarray(np.array([[[200, 0, 0, 0], [0, 0, 0, 128], [1, 2, 3, 255]]], np.uint8))
    assert np.asarray(load_image(encoded(rgba))).tolist() == [[[255] * 3, [127] * 3, [1, 2, 3]]]
    palette = Image.new("P", (1, 1))
    palette.putpalette([200, 0, 0])
    keyed = encoded(Image.new("RGB", (1, 1), (9, 9, 9)), transparency=(9, 9, 9))
    for file in encoded(palette, transparency=0), encoded(palette, "GIF", transparency=0), keyed:
        assert load_image(file).getpixel((0, 0)) == (255, 255, 255)


@pytest.mark.parametrize("format", ["PNG", "TIFF", "PPM"])
def test_16_bit_grey_is_scaled_rather_than_clipped(format):
    grey = Image.fromarray(np.array([[0, 257 * 100, 65535]], np.uint16))
    assert np.asarray(load_image(encoded(grey, format)))[0, :, 0].tolist() == [0, 100, 255]


def test_the_first_frame_is_taken():
    frames = [Image.new("RGB", (4, 4), colour) for colour in ("red", "blue")]
    assert load_image(encoded(frames[0], "GIF", save_all=True, append_images=frames[1:])).getpixel((0, 0)) == (
        255,
        0,
        0,
    )


@pytest.mark.parametrize(
    ("image", "message"),
    [
        ("absent.jpg", "absent.jpg: No such file"),
        (b"", "not a JPEG, PNG"),
        (b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 1 1\n", "not a JPEG, PNG"),
        (encoded(PHOTO, "JPEG")[:-200], "truncated"),
        (Image.new("F", (2, 2)), "no known range"),
        (Image.new("RGB", (0, 2)), "no pixels"),
        (np.zeros((3, 8, 8), np.uint8), r"\[3, 8, 8\].*channels seem to come first"),
        (np.zeros((8, 8, 3)), "float64.*range is not known"),
        (np.zeros((8, 8, 4), np.uint8), "transparent pixels"),
        (None, "NoneType"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_image_names_the_cause(image, message):
    with pytest.raises(VisionBridgeError, match=message):
        load_image(image)


def test_only_plain_whole_jpegs_are_offered_to_another_decoder():
    plain = with_orientation(PHOTO, 6)
    assert plain_jpeg(ImageSource.read(plain + b"a trailer")) == ((60, 40), 6)
    others = [encoded(PHOTO.convert(mode), "JPEG") for mode in ("L", "CMYK")]
    others += [encoded(PHOTO, "JPEG", progressive=True), encoded(PHOTO, "JPEG", keep_rgb=True), encoded(PHOTO)]
    for other in [*others, plain[:-100], PHOTO]:
        assert plain_jpeg(ImageSource.read(other)) is None


def test_folders_are_searched_for_images_alone(tmp_path):
    for name in "b.JPG", "a/b.png", "a/b.txt", ".DS_Store", "._b.JPG", ".cache/c.png":
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    assert find_images([tmp_path, tmp_path / "b.JPG"]) == [tmp_path / "a/b.png", tmp_path / "b.JPG"]
    (tmp_path / "a/linked").symlink_to(tmp_path / ".cache")
    (tmp_path / "a/circle").symlink_to(tmp_path / "a")
    assert find_images([tmp_path / "a"]) == [tmp_path / "a/b.png", tmp_path / "a/linked/c.png"]
    (tmp_path / "empty").mkdir()
    with pytest.raises(VisionBridgeError, match="holds no images"):
        find_images([tmp_path / "empty"])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("format", ["JPEG", "PNG", "TIFF", "WEBP", "AVIF", "GIF", "BMP"])
def test_our_limit_takes_the_place_of_pillows_and_leaves_it_as_it_was(format, monkeypatch):
    file = encoded(PHOTO, format)
    monkeypatch.setattr(Image, "MAX_IMAGE_PIXELS", 1000)
    with ThreadPoolExecutor(4) as pool:
        assert {image.size for image in pool.map(load_image, [file] * 40)} == {PHOTO.size}
    with pytest.raises(VisionBridgeError):
        load_image(file[: len(file) // 2])
    assert Image.MAX_IMAGE_PIXELS == 1000


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("side", [20_000, 25_000, 65_000])
def test_a_header_far_over_the_limit_names_ours(side):
    file = bytearray(encoded(PHOTO, "JPEG"))
    start = file.index(b"\xff\xc0") + 5
    file[start : start + 4] = side.to_bytes(2) * 2
    with pytest.raises(VisionBridgeError, match="the limit is 250 megapixels"):
        load_image(file)
