"""What is particular to GOT-OCR2, Granite Docling 2, Cohere's two models and Llama 4."""

import shutil

import numpy as np
import pytest
import torch
from own import reference_rows
from support import pictures, relative_error
from tiny import MODELS

from visionbridge import Encoder, VisionBridgeError
from visionbridge.export import export_model
from visionbridge.export.families import llama4
from visionbridge.export.processors.settings import with_overrides

PAGES = pictures((400, 250), (60, 90))


def model_of(exported, name):
    if name not in MODELS:
        pytest.skip(f"this release of transformers has no {name}")
    return exported(name)


@pytest.fixture(scope="module")
def cropping(exported, tmp_path_factory):
    """GOT-OCR2 with tiles, from a checkpoint that has no chat template, as the real one has none."""
    source, folder = exported("got-ocr2"), tmp_path_factory.mktemp("got")
    shutil.copytree(source.checkpoint, folder / "checkpoint", ignore=shutil.ignore_patterns("chat_template.*"))
    overrides = {"crop_to_patches": True, "max_patches": 4}
    export_model(folder / "checkpoint", folder / "bundle", None, (), processor_overrides=overrides, engine=False)
    return source, Encoder.load(folder / "bundle", "cpu")


@pytest.mark.parametrize(("count", "question"), [(1, " OCR"), (2, " OCR across multi pages")])
@torch.no_grad()
def test_got_ocr2s_messages_give_the_prompt_that_its_processor_writes(cropping, count, question):
    (source, encoder), pages = cropping, PAGES[:count]
    text = {"type": "text", "text": question + " upon the patch reference: "}
    content = [text, *({"type": "image", "image": page} for page in pages)]
    prompt, features = encoder.encode_messages([{"role": "user", "content": content}])
    settings = {"crop_to_patches": True, "max_patches": 4, "num_image_tokens": 9, "multi_page": count > 1}
    expected = source.processor.own(images=pages, return_tensors="pt", **settings)
    assert features[0].grid == (1, 2) and prompt.input_ids.tolist() == expected["input_ids"].tolist()
    embeddings = source.model.model.get_image_features(expected["pixel_values"]).pooler_output.flatten(0, 1)
    assert relative_error(np.concatenate([page.embeddings for page in features]), embeddings.numpy()) < 1e-4


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("granite-docling", {"max_patches": 3, "dense_max_patches": 0}),
        ("aya-vision", {"max_patches": 3}),
        ("cohere2-vision", {"max_patches": 3}),
        ("llama4", {"max_patches": 3}),
    ],
)
def test_a_budget_gives_what_the_processor_gives_with_fewer_tiles(exported, name, setting):
    source = model_of(exported, name)
    encoder = Encoder.load(source.bundle, "cpu")
    (features,) = encoder.encode(PAGES[:1], max_tokens=16)
    assert len(features.embeddings) < encoder.count_tokens(*PAGES[0].size)
    ours = np.concatenate([features.embeddings, *(() if features.deepstack is None else features.deepstack)])
    assert (
        relative_error(ours, reference_rows(source.model, with_overrides(source.processor, setting), PAGES[0])) < 1e-4
    )


def test_each_deepstack_layer_is_reduced_tile_by_tile(exported):
    encoder = Encoder.load(model_of(exported, "granite-docling").bundle, "cpu")
    (whole,) = encoder.encode(PAGES[:1])
    tiles = len(whole.embeddings) // 4
    (pooled,) = encoder.encode(PAGES[:1], max_tokens=tiles, reduction="average")
    assert tiles > 1
    np.testing.assert_allclose(pooled.deepstack, whole.deepstack.reshape(2, tiles, 4, -1).mean(2), atol=1e-5)


def test_llama_4s_table_has_its_processors_value_for_every_level(exported):
    images, levels = exported("llama4").processor.image_processor, torch.arange(256).expand(3, 1, -1).to(torch.uint8)
    expected = images.rescale_and_normalize(levels, True, images.rescale_factor, True, 0.5, 0.5).float()
    exact = levels / 127.5 - 1
    assert torch.equal(llama4.rounded(exact, llama4.ROUNDED), expected) and (expected - exact).abs().max() > 1e-3


@pytest.mark.parametrize(
    ("name", "overrides", "cause"),
    [
        ("got-ocr2", {"do_resize": False}, "do_resize=False"),
        ("aya-vision", {"crop_to_patches": False}, "sets crop_to_patches itself"),
        ("aya-vision", {"min_patches": 7}, "min_patches=7"),
        ("granite-docling", {"min_patches": 4, "dense_max_patches": 2}, "dense_max_patches=2"),
        ("cohere2-vision", {"size.width": 64}, "size="),
        ("llama4", {"resize_to_max_canvas": True}, "resize_to_max_canvas=True"),
        ("llama4", {"image_mean": [0.4, 0.5, 0.5]}, "image_mean="),
        ("llama4", {"do_normalize": False}, "do_normalize=False"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(exported, tmp_path, name, overrides, cause):
    with pytest.raises(VisionBridgeError, match=cause):
        export_model(model_of(exported, name).checkpoint, tmp_path / "bundle", processor_overrides=overrides)


def test_granite_doclings_fine_path_is_refused(exported, tmp_path, monkeypatch):
    source = model_of(exported, "granite-docling")
    monkeypatch.setattr(source.processor, "fine_route", True)
    with pytest.raises(VisionBridgeError, match="fine_route=True"):
        export_model(source.model, tmp_path / "bundle", source.processor)
