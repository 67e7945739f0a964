"""pi0 and pi0.5 are held to their own actions, from the same noise."""

from functools import cache
from itertools import compress

import numpy as np
import pytest
import torch
import transformers as hf
from support import pictures
from tiny import MODELS
from tiny.wrappers import JOINTS

from visionbridge import Encoder, VisionBridgeError
from visionbridge.export import export_model
from visionbridge.integrations.robots import Policy

CAMERAS = [pictures((64, 48), (48, 64), (40, 40)), pictures((90, 30), (33, 47), (64, 48))]
MASK = [[True, True, True], [True, False, True]]
TASKS = [" Put the red_block\nin the bowl ", "Wave"]
STATE = np.random.default_rng(0).normal(size=(2, JOINTS))
NOISE = torch.randn(2, 50, 32, generator=torch.Generator().manual_seed(0))
pytestmark = pytest.mark.skipif("pi0" not in MODELS, reason="this transformers is too old for pi0")
both = pytest.mark.parametrize("name", [name for name in ("pi0", "pi05") if name in MODELS])


@cache
def loaded(bundle):
    encoder = Encoder.load(bundle, "cpu", "fp32")
    return encoder, Policy(encoder)


def own_actions(model, processor, cameras, mask=None, **options):
    inputs = processor(images=cameras, text=TASKS, state=STATE, padding=True)
    if mask is not None:  # The prompt has tokens for the cameras that are on, and the pixels are those of all.
        shown = [list(compress(row, flags)) for row, flags in zip(cameras, mask, strict=True)]
        pixels = {"pixel_values": inputs["pixel_values"], "pixel_attention_mask": torch.tensor(mask)}
        inputs = {**processor(images=shown, text=TASKS, state=STATE, padding=True), **pixels}
    return model.sample_actions(**inputs, noise=NOISE, **options)


def assert_close(ours, expected):
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


@both
def test_the_actions_are_the_models_own(exported, name):
    source = exported(name)
    encoder, policy = loaded(source.bundle)
    features = encoder.encode(CAMERAS)
    ours = policy.actions(features, TASKS, STATE, noise=NOISE, steps=3)
    assert_close(ours, own_actions(source.model, source.processor, CAMERAS, num_steps=3))
    for other in (features[::-1], TASKS, STATE), (features, TASKS[::-1], STATE), (features, TASKS, -STATE):
        assert not torch.allclose(policy.actions(*other, noise=NOISE, steps=3), ours, atol=1e-2)


@both
def test_a_masked_camera_is_left_out_as_the_model_leaves_it(exported, name):
    source = exported(name)
    encoder, policy = loaded(source.bundle)
    features, expected = encoder.encode(CAMERAS), own_actions(source.model, source.processor, CAMERAS, MASK)
    assert_close(policy.actions(features, TASKS, STATE, MASK, NOISE), expected)
    assert_close(policy.actions([features[0], features[1][::2]], TASKS, STATE, noise=NOISE), expected)


@both
def test_the_prompt_is_the_processors_without_torch(exported, name):
    source = exported(name)
    encoder, _ = loaded(source.bundle)
    expected = source.processor(images=CAMERAS, text=TASKS, padding=True, padding_side="right")
    prompt = encoder.prompt(TASKS, encoder.encode(CAMERAS), padding_side="right")
    np.testing.assert_array_equal(prompt.input_ids, expected["input_ids"])


@both
def test_the_rest_of_the_model_may_run_in_bfloat16(exported, name):
    encoder, policy = loaded(exported(name).bundle)
    arguments = encoder.encode(CAMERAS), TASKS, STATE, MASK, NOISE, 2
    ours, exact = Policy(encoder, dtype=torch.bfloat16).actions(*arguments), policy.actions(*arguments)
    assert ours.dtype == torch.bfloat16 and (ours - exact).norm() < 0.1 * exact.norm()


@pytest.mark.parametrize("reduction", ["average", "max", "select"])
def test_reduced_cameras_give_other_actions(exported, reduction):
    encoder, policy = loaded(exported("pi0").bundle)
    reduced = encoder.encode(CAMERAS, max_tokens=10, reduction=reduction)
    assert all(len(camera.embeddings) <= 10 for robot in reduced for camera in robot)
    ours, whole = (policy.actions(x, TASKS, STATE, noise=NOISE, steps=1) for x in (reduced, encoder.encode(CAMERAS)))
    assert ours.shape == whole.shape and ours.isfinite().all() and not torch.equal(ours, whole)


def test_paligemmas_own_image_processor_stretches_the_cameras(tmp_path):
    model, own = MODELS["pi0"]()
    images = hf.SiglipImageProcessor(size={"height": 48, "width": 48}, image_seq_length=16)
    hf.PaliGemmaProcessor(images, own.tokenizer).save_pretrained(tmp_path / "paligemma")
    processor = hf.PI0Processor.from_pretrained(
        tmp_path / "paligemma", state_mean=own.state_mean, state_std=own.state_std
    )
    for part in model, processor:
        part.save_pretrained(tmp_path / "model")
    export_model(tmp_path / "model", tmp_path / "bundle", None, "fp32", engine=False)
    encoder = Encoder.load(tmp_path / "bundle", "cpu")
    ours = Policy(encoder).actions(encoder.encode(CAMERAS), TASKS, STATE, noise=NOISE)
    assert_close(ours, own_actions(model, processor, CAMERAS))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"tasks": "Go"}, "list of 2"),
        ({"state": STATE[0]}, r"shape \[2, joints\]"),
        ({"state": STATE * np.nan}, "finite"),
        ({"state": STATE[:, :3]}, "state cannot be used"),
        ({"state": STATE[:, :1]}, "state cannot be used"),
        ({"mask": [[True] * 3, [False] * 3]}, "needs a camera"),
        ({"mask": [[True] * 2] * 2}, "one flag for each camera"),
        ({"mask": [[True] * 3, [True]]}, "one flag for each camera"),
        ({"noise": NOISE[:1]}, "noise must have the shape"),
        ({"steps": 0}, "1 or more"),
    ],
)
def test_bad_arguments_are_refused(exported, change, cause):
    encoder, policy = loaded(exported("pi0").bundle)
    with pytest.raises(VisionBridgeError, match=cause):
        policy.actions(**{"cameras": encoder.encode(CAMERAS), "tasks": TASKS, "state": STATE} | change)


def test_a_flat_list_of_cameras_and_another_models_bundle_are_refused(exported, tiled):
    encoder, policy = loaded(exported("pi0").bundle)
    with pytest.raises(VisionBridgeError, match="one list of cameras for each robot"):
        policy.actions(encoder.encode(CAMERAS[0][:2]), TASKS, STATE)
    with pytest.raises(VisionBridgeError, match="gives no actions"):
        Policy(Encoder.load(tiled.bundle, "cpu"))


@pytest.mark.parametrize(
    "setting", [{"image_mean": [0.4, 0.5, 0.5]}, {"do_pad": False}, {"do_normalize": False}, {"pad_size.width": 60}]
)
def test_other_padding_is_refused(setting, tmp_path):
    model, processor = MODELS["pi0"]()
    with pytest.raises(VisionBridgeError, match=next(iter(setting)).partition(".")[0] + ".* is not supported"):
        export_model(model, tmp_path / "bundle", processor, processor_overrides=setting, engine=False)


def test_paligemmas_whole_processor_is_refused(tmp_path):
    with pytest.raises(VisionBridgeError, match="needs a PI0Processor"):
        export_model(MODELS["pi0"]()[0], tmp_path / "bundle", MODELS["paligemma"]()[1], engine=False)


def test_a_transformers_that_cannot_save_a_robots_statistics_is_refused(exported, monkeypatch, tmp_path):
    source = exported("pi0")
    monkeypatch.delattr(hf.PI0Processor, "normalize")
    with pytest.raises(VisionBridgeError, match="needs a later transformers"):
        export_model(source.checkpoint, tmp_path / "bundle", engine=False)
    with pytest.raises(VisionBridgeError, match="needs a later transformers"):
        Policy(Encoder.load(source.bundle, "cpu"))
