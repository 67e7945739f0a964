"""The C++ runtime against vectors that the Python one makes."""

import io
from pathlib import Path

import numpy as np
from native import (
    BAD_IMAGE,
    INVALID_ARGUMENT,
    TOO_SMALL,
    UNAVAILABLE,
    assert_same_embeddings,
    assert_same_images,
    request_for,
)
from parts import save_encoder
from PIL import Image, PngImagePlugin
from support import encoded, pictures, with_orientation

from visionbridge import Bridge, Encoder, ImageFeatures, VisionBridgeError
from visionbridge.export import export_parts
from visionbridge.export.projectors import Linear, save_projector
from visionbridge.runtime.prompting.prompts import image_text
from visionbridge.runtime.requests import Options

RANDOM = np.random.default_rng(0)
SIZES = [[1, 1], [313, 1], [313, 3], [1, 199], [4000, 3000], [16320, 12240], [64, 64], [96, 32], [12, 20]]
SIZES += [pair for longest in (12, 150, 5000) for pair in RANDOM.integers(1, longest, (150, 2)).tolist()]


def expected_of(bridge, width, height):
    try:
        plan, tokens = Options().plan(bridge.manifest, width, height), bridge.count_tokens(width, height)
    except VisionBridgeError as error:
        return {"status": BAD_IMAGE, "message": str(error)}
    image = ImageFeatures(np.empty((tokens, 0)), plan.grid, tile_tokens=plan.tile_tokens)
    text, fence = image_text(bridge.text, image), bridge.text.layout.fence
    return {"shape": [tokens, *plan.grid], "text": text.replace(fence * 2, fence)}


def test_every_family(family, drive, tmp_path):
    encoder = Encoder.load(family.bundle, "cpu")
    images = pictures((200, 150), (48, 32), (32, 48), (48, 32), (313, 9), (3, 5), (190, 100))
    files = [encoded(image, "JPEG" if index % 2 else "PNG") for index, image in enumerate([*images, images[0]])]
    files.append(files[0])
    marker, cases = encoder.text.image_marker, []
    for together in False, True:
        text = "<s>" * together + f" é {marker}{marker}\u00a0a {marker}b" + marker * (len(files) - 3) + " ? "
        features = encoder.encode([files], prompt=text)[0] if together else encoder.encode(files, prompt=text)
        prompt, options = encoder.prompt(text, features), encoder.options(prompt=text, accompanied=together)
        settings = {"prompt": text, "ids": prompt.input_ids[0].tolist(), "instruction": options.instruction or []}
        cases.append(
            (features, prompt, options, request_for(tmp_path, files, str(together), together=together, **settings))
        )
    requests = [case[-1] for case in cases]
    (answer,) = drive({"bundle": family.bundle, "sizes": SIZES, "encode": requests, "race": requests[0]})

    assert answer["sizes"] == [expected_of(Bridge(family.bundle), *size) for size in SIZES]
    assert answer["race"] == {"different": 0, "compared": 72}
    for (features, prompt, options, request), found in zip(cases, answer["encode"], strict=True):
        assert_same_images(encoder, files, options, features, request, found)
        assert (found["one short"], found["on device"]) == (TOO_SMALL, UNAVAILABLE)
        ids = encoder._prompter.tokenizer.encode(
            found["expanded"], add_special_tokens=found["needs_special_tokens"]
        ).ids
        front = sum(len(image.embeddings) for image in features) * (encoder.text.layout.place == "front")
        assert [encoder.text.placeholder_id] * front + ids == request["ids"]
        stitched = found["stitched"]
        assert stitched["positions"] == prompt.position_ids.ravel().tolist()
        assert prompt.token_type_ids is None or stitched["token_types"] == prompt.token_type_ids[0].tolist()
        if encoder.text.layout.place != "cross_attention":
            assert stitched["one short"] == [TOO_SMALL] * 3 + [INVALID_ARGUMENT]
            assert_same_embeddings(encoder, prompt, features, request["out"])


def test_the_decoding_policy_is_pythons(exported, drive, tmp_path):
    (photo,), bundle = pictures((32, 20)), exported("llava-siglip").bundle
    alpha = photo.convert("RGBA")
    alpha.putalpha(Image.linear_gradient("L").resize(photo.size))
    grey = Image.fromarray(RANDOM.integers(0, 65536, (20, 32)).astype(np.uint16))
    xmp, raw, exif = '<x tiff:Orientation="6"/>', PngImagePlugin.PngInfo(), Image.Exif()
    exif[0x0112] = 8
    raw.add_text("Raw profile type exif", f"\nexif\n 32\n{exif.tobytes().hex()}\n", zip=True)
    files = [with_orientation(photo, turn, format) for turn in range(10) for format in ("JPEG", "PNG")]
    files += [encoded(photo.convert(mode), "JPEG") for mode in ("L", "CMYK")]
    files += [
        encoded(photo, "JPEG", **more) for more in ({"progressive": True}, {"keep_rgb": True}, {"xmp": xmp.encode()})
    ]
    files += [encoded(image) for image in (alpha, alpha.convert("LA"), photo.convert("P"), photo.convert("1"), grey)]
    files += [encoded(photo.convert("P"), transparency=bytes(range(256))), encoded(photo, pnginfo=raw)]
    files += [encoded(grey, transparency=grey.getpixel((3, 3))), encoded(photo, transparency=photo.getpixel((3, 3)))]
    files += [encoded(photo, save_all=True, append_images=[photo.rotate(180)]), files[2] + b"a trailer"]
    assert Image.open(io.BytesIO(files[-5])).getexif()[0x0112] == 8
    encoder, request = Encoder.load(bundle, "cpu"), request_for(tmp_path, files)
    (answer,) = drive({"bundle": bundle, "encode": [request]})
    assert_same_images(encoder, files, Options(), encoder.encode(files), request, answer["encode"][0])


def test_timms_order_of_resizing_and_its_crop(drive, tmp_path):
    save_encoder(tmp_path / "e", "timm")
    save_projector(Linear(32, 16), tmp_path / "p")
    bundle = export_parts(tmp_path / "e", tmp_path / "p", None, tmp_path / "b", [], engine=False).folder
    files = [encoded(image) for image in pictures((150, 411), (411, 150), (50, 60))]
    encoder, request = Encoder.load(bundle, "cpu"), request_for(tmp_path, files)
    (answer,) = drive({"bundle": bundle, "encode": [request]})
    assert_same_images(encoder, files, Options(), encoder.encode(files), request, answer["encode"][0])


def test_rgb_pixels_with_a_stride_a_large_image_and_no_images(tiled, drive, tmp_path):
    images, encoder = pictures((37, 21), (2400, 1500)), Encoder.load(tiled.bundle, "cpu")
    padded = np.pad(np.asarray(images[0]).reshape(21, -1), ((0, 0), (0, 5))).tobytes()[:-5]
    request = request_for(tmp_path, [padded, images[1].tobytes()])
    request["images"][0] |= {"width": 37, "height": 21, "stride": 116}
    request["images"][1] |= {"width": 2400, "height": 1500}
    (answer,) = drive({"bundle": tiled.bundle, "encode": [request, request_for(tmp_path, [], "none")]})
    assert_same_images(encoder, images, Options(), encoder.encode(images), request, answer["encode"][0])
    assert answer["encode"][1]["shapes"] == []


def test_int8_and_a_bundle_of_each_released_format(exported, drive, tmp_path):
    files = [encoded(image) for image in pictures((90, 60))]
    request = request_for(tmp_path, files)
    released = [(folder, "fp32") for folder in (Path(__file__).parents[1] / "bundle/released").iterdir()]
    for bundle, precision in (exported("qwen2.5-vl").bundle, "int8"), *released:
        (answer,) = drive({"bundle": bundle, "precision": precision, "encode": [request]})
        (expected,) = Encoder.load(bundle, "cpu", precision).encode(files)
        rows = np.fromfile(tmp_path / "out.rows", np.float32).reshape(expected.embeddings.shape)
        assert answer["backend"] == "cpu"
        assert np.linalg.norm(rows - expected.embeddings) < 0.01 * np.linalg.norm(rows)
