"""Calibration on videos, and 8-bit variants on pairs of frames."""

import clips
import numpy as np
import onnx_ir as ir
import pytest
from support import pictures
from traced import reuse_graph

from visionbridge import Encoder, GateError, VisionBridgeError
from visionbridge.bundle.folder import Bundle
from visionbridge.export import export_model, variants
from visionbridge.export.checks.items import frames_of
from visionbridge.export.precision import answer_gate
from visionbridge.export.precision.linears import Linear
from visionbridge.export.precision.sampling import sample_items
from visionbridge.runtime.media.synthetic import scene
from visionbridge.runtime.pipeline import tiles_made_by
from visionbridge.runtime.requests import Options
from visionbridge.runtime.video_requests import read_request


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    folder = tmp_path_factory.mktemp("videos")
    for seed in range(5):
        wide = np.asarray(scene(200, 64, seed))
        clips.clip(folder / f"{seed}.mp4", [wide[:, 4 * n : 4 * n + 96] for n in range(24)], fps=2)
    return folder


@pytest.mark.parametrize("name", ["qwen3-vl", "gemma4", "llava-onevision"])
def test_items_are_those_that_encode_makes_and_no_file_is_on_both_sides(exported, videos, name):
    encoder = Encoder.load(exported(name).bundle, "cpu")
    manifest, files = encoder.manifest, {}
    with encoder.tower.session() as session:
        for path in videos.iterdir():
            for frame in read_request(path, "", manifest, Options()).frame_requests():
                files[tiles_made_by(session, frame).tobytes()] = path
    sample = sample_items(videos, manifest.geometry, video=manifest.video)
    fitted, held = ({files[item.items.tobytes()] for item in items} for items in (sample.fitting, sample.held_out))
    assert (len(sample.fitting), len(fitted), held) == (24, 3, set(sample.held_out_files)) and not fitted & held
    assert {len(frames_of(item)) for item in sample.fitting} == {2 if "qwen" in name else 1}


def test_a_video_counts_as_two_images_and_only_for_a_model_that_takes_it(exported, videos, tmp_path):
    manifest = Bundle.open(exported("qwen3-vl").bundle).manifest
    for index, image in enumerate(pictures(*[(40, 40)] * 5)):
        image.save(tmp_path / f"{index}.png")
    for name in "one.mp4", "its copy.mp4":
        (tmp_path / name).write_bytes((videos / "0.mp4").read_bytes())
    with pytest.raises(VisionBridgeError, match=r"has 7 such among 7\. A video counts as two"):
        sample_items(tmp_path, manifest.geometry, video=manifest.video)
    with pytest.raises(VisionBridgeError, match=r"has 5 such among 5\.$"):
        sample_items(tmp_path, manifest.geometry)


def test_videos_alone_calibrate_and_are_asked_about(exported, videos, tmp_path, monkeypatch):
    monkeypatch.setattr(answer_gate, "_ANSWER_TOKENS", 4)
    reuse_graph(monkeypatch, exported("qwen2-vl").bundle)
    bundle = export_model(
        exported("qwen2-vl").checkpoint, tmp_path / "b", None, "int8", videos, answers=True, engine=False
    )
    answers = bundle.manifest.parity[-1]
    assert (answers.gate, answers.passed) == ("int8 answers", True) and bundle.variant("int8").quantization.layers


def test_an_8_bit_variant_that_is_right_only_for_images_is_refused(exported, calibration, tmp_path, monkeypatch):
    class Swapping(variants.Quantizer):
        """It exchanges the patch projection's weights for the two frames, which no still image can show."""

        def convert(self, precision):
            model, *rest = super().convert(precision)
            first = next(x for x in map(Linear.at, model.graph) if x and len(x.weight) == 2 * 4 * 4 * 3)
            value = first.matmul.inputs[1]
            value.const_value = ir.tensor(np.roll(first.weight, len(first.weight) // 2, 0), name=value.name)
            return model, *rest

    monkeypatch.setattr(variants, "Quantizer", Swapping)
    reuse_graph(monkeypatch, exported("qwen2-vl").bundle)
    with pytest.raises(GateError, match="int8 rows: mean_cosine"):
        export_model(exported("qwen2-vl").checkpoint, tmp_path / "b", None, "int8", calibration, engine=False)
