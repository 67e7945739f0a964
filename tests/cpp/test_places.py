import pytest
from native import INVALID_ARGUMENT, request_for
from support import encoded, pictures

from visionbridge import Encoder


@pytest.mark.parametrize("name", ["idefics3", "qwen2-vl", "mistral3"])
def test_two_images_in_the_wrong_order_are_refused(exported, drive, tmp_path, name):
    encoder, files = Encoder.load(exported(name).bundle, "cpu"), [encoded(i) for i in pictures((96, 96), (96, 20))]
    text = " and ".join([encoder.text.image_marker] * 2)
    ids = encoder.prompt(text, encoder.encode(files)).input_ids[0].tolist()
    requests = [request_for(tmp_path, files[::step], str(step), prompt=text, ids=ids) for step in (1, -1)]
    right, wrong = drive({"bundle": encoder.bundle.folder, "encode": requests})[0]["encode"]
    assert "stitched" in right and wrong["status"] == INVALID_ARGUMENT and "in the order" in wrong["message"]


def test_an_open_encoder_does_not_depend_on_its_folder(bundle, tiled, drive, tmp_path):
    """The first request writes its embeddings over the weights, through a link."""
    files = [encoded(*pictures((96, 96)))]
    requests = [request_for(tmp_path, files, name) for name in ("first", "second")]
    (tmp_path / "first.rows").symlink_to(bundle / "fp32.weights")
    drive({"bundle": bundle, "encode": requests})
    assert (bundle / "fp32.weights").read_bytes() == (tmp_path / "second.rows").read_bytes()
