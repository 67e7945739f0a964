"""Each image goes into its own place, and comes from this bundle's tower."""

import copy
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from server import serving
from support import encoded, pictures

from visionbridge import Bridge, Encoder, VisionBridgeError
from visionbridge.export import export_model
from visionbridge.integrations import vllm
from visionbridge.runtime import build_engine, load_features


def table_of(family):
    return family.model.get_input_embeddings()


@pytest.mark.parametrize("name", ["idefics3", "qwen2-vl", "qwen3-vl", "mistral3", "llava-next", "internvl"])
def test_two_images_in_the_wrong_order_are_refused(exported, name):
    encoder, table = Encoder.load(exported(name).bundle, "cpu"), table_of(exported(name))
    features, marker = encoder.encode(pictures((96, 96), (96, 20))), encoder.text.image_marker
    prompt = encoder.prompt(f"{marker} and {marker}?", features)
    assert len(features[0].embeddings) != len(features[1].embeddings)
    stitched = encoder.stitch(prompt, features, table)
    for given in prompt, prompt.input_ids:
        assert torch.equal(encoder.stitch(given, features, table), stitched)
        with pytest.raises(VisionBridgeError, match=r"Image \d.*in the order"):
            encoder.stitch(given, features[::-1], table)
        if encoder.manifest.deepstack:
            with pytest.raises(VisionBridgeError, match="in the order"):
                encoder.deepstack_rows(given, features[::-1], stitched)


@pytest.mark.parametrize(("name", "from_bare_ids"), [("idefics3", True), ("mistral3", True), ("qwen2-vl", False)])
def test_as_many_tokens_in_another_grid_are_refused_and_the_same_grid_fits(exported, name, from_bare_ids):
    encoder, table = Encoder.load(exported(name).bundle, "cpu"), table_of(exported(name))
    wide, other, tall = encoder.encode(pictures((96, 64), (96, 64), (64, 96)))
    prompt = encoder.prompt(encoder.text.image_marker, [wide])
    assert len(wide.embeddings) == len(tall.embeddings) and encoder.stitch(prompt, [other], table).ndim == 3
    for given in [prompt, prompt.input_ids][: 1 + from_bare_ids]:
        with pytest.raises(VisionBridgeError, match="Image 0"):
            encoder.stitch(given, [tall], table)


def test_every_familys_own_ids_fit_and_so_does_a_part_of_a_batch(family):
    encoder, table = Encoder.load(family.bundle, "cpu"), table_of(family)
    features, text = encoder.encode(pictures((96, 64), (40, 90)), prompt="Why?"), encoder.text.image_marker + "Why?"
    prompt = encoder.prompt([text, text], features)
    whole = encoder.stitch(prompt, features, table)
    assert torch.equal(encoder.stitch(prompt.input_ids, features, table), whole)
    assert torch.equal(encoder.stitch(replace(prompt, input_ids=prompt.input_ids[1:]), features[1:], table), whole[1:])


def test_instructblips_prompt_must_be_the_very_question(exported):
    encoder = Encoder.load(exported("instructblip").bundle, "cpu")
    cat, empty, dog = (encoder.encode(pictures((40, 30)), prompt=text) for text in ("a cat?", "", "a dog?"))
    for features in cat, empty:
        with pytest.raises(VisionBridgeError, match="encoded for the prompt"):
            encoder.prompt("Is it not a cat?", features)
    with pytest.raises(VisionBridgeError, match=r"for the question 'a dog\?'"):
        encoder.stitch(encoder.prompt("<image>a cat?", cat), dog, table_of(exported("instructblip")))


@pytest.fixture(scope="module")
def towers(exported, tmp_path_factory):
    """A bundle; another export of its checkpoint with other settings; and a fine-tune that changes one bias."""
    source, folder = exported("llava-clip"), tmp_path_factory.mktemp("towers")
    export_model(
        source.checkpoint, folder / "again", precision=(), engine=False, processor_overrides={"size.shortest_edge": 40}
    )
    tuned = copy.deepcopy(source.model)
    tuned.model.multi_modal_projector.linear_2.bias.data += 0.1
    export_model(tuned, folder / "tuned", source.processor, precision=(), engine=False)
    return source.bundle, folder / "again", folder / "tuned"


@pytest.mark.parametrize("way", ["memory", "a file", "a reply"])
def test_another_checkpoints_embeddings_are_refused(towers, exported, run, way):
    own, again, tuned = towers
    encoder, table = Encoder.load(own, "cpu", "int8"), table_of(exported("llava-clip"))
    if way == "a file":
        assert run("encode", own, "photo.png", "--out", "a.safetensors", "--backend", "cpu").code == 0
        features = list(load_features("a.safetensors").values())
    elif way == "a reply":
        with serving(encoder) as server:
            features = list(
                load_features(server.post("/v1/encode", content=encoded(*pictures((40, 30)))).content).values()
            )
    else:
        features = encoder.encode("photo.png")
    prompt = Bridge(again).prompt("<image>", features)
    Bridge(again).stitch(prompt, features, table)
    other = Bridge(tuned)
    for work in (
        lambda: other.prompt("<image>", features),
        lambda: other.stitch(prompt.input_ids, features, table, check_llm=False),
        lambda: vllm.chat_part(other, features[0]),
    ):
        with pytest.raises(VisionBridgeError, match="another tower"):
            work()
    other.stitch(prompt, [replace(features[0], tower=None)], table)


def test_an_older_bundle_keeps_its_identity_when_an_engine_is_added(tmp_path):
    released = Path(__file__).parents[2] / "bundle/released"
    build_engine(copied := shutil.copytree(released / "format-1", tmp_path / "bundle"))
    folders = released / "format-1", copied, released / "format-2"
    first, built, other = (Encoder.load(one, "cpu").encode(pictures((40, 30)))[0].tower for one in folders)
    assert first == built != other
