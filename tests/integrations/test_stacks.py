"""What the adapters hand over, against the processor's own values. Nothing here runs vLLM, SGLang or llama.cpp."""

import base64
import io

import numpy as np
import pytest
import torch
from own import own_inputs, reference_rows
from support import pictures

from visionbridge import Encoder, VisionBridgeError
from visionbridge.integrations import llama_cpp, sglang, vllm

IMAGES = pictures((90, 60), (40, 100))


def decoded(text):
    return io.BytesIO(base64.b64decode(text))


def test_qwen3_gets_its_grid_and_its_deepstack_rows_on_the_last_axis(exported):
    family = exported("qwen3-vl")
    encoder, own = (
        Encoder.load(family.bundle, "cpu"),
        own_inputs(family.model, family.processor, "<image>a<image>b", IMAGES),
    )
    features, text = encoder.encode(IMAGES), "<|image_pad|>a<|image_pad|>b"
    wide = [np.hstack(np.split(reference_rows(family.model, family.processor, image), 3)) for image in IMAGES]
    offline = vllm.image_request(encoder, text, features)["multi_modal_data"]["image"]
    arguments = sglang.generate_arguments(encoder, text, features, torch.float32)
    (item,), part = arguments["image_data"], vllm.chat_part(encoder, features[1])["image_embeds"]
    assert arguments["input_ids"] == own["input_ids"][0].tolist()
    for rows, grids in (
        (offline["image_embeds"], offline["image_grid_thw"]),
        (item["precomputed_embeddings"], item["image_grid_thw"]),
    ):
        np.testing.assert_allclose(rows, np.vstack(wide), atol=1e-4)
        assert torch.equal(grids, own["image_grid_thw"])
    np.testing.assert_allclose(np.load(decoded(part["image_embeds"])), wide[1], atol=1e-4)
    assert part["image_grid_thw"] == own["image_grid_thw"][1].tolist()
    with pytest.raises(VisionBridgeError, match="wrong positions"):
        vllm.chat_part(encoder, *encoder.encode(IMAGES[:1], max_tokens=5, reduction="select"))


@torch.no_grad()
def test_a_whole_prompts_embeddings_give_the_models_logits(tiled):
    encoder = Encoder.load(tiled.bundle, "cpu")
    body = vllm.completion_body(encoder, "<image>Why?", encoder.encode(IMAGES[:1]), tiled.model.get_input_embeddings())
    embeddings = torch.load(decoded(body["prompt_embeds"]), weights_only=True)
    expected = tiled.model(**own_inputs(tiled.model, tiled.processor, "<image>Why?", IMAGES[:1])).logits
    torch.testing.assert_close(tiled.model(inputs_embeds=embeddings[None]).logits, expected, atol=1e-3, rtol=0)


ROUTES = {
    "embeds": lambda encoder: vllm.embeds_request(encoder, "", [], None),
    "rows": lambda encoder: vllm.chat_part(encoder, None),
    "llama.cpp": lambda encoder: llama_cpp.complete(None, encoder, "", []),
    "sglang": lambda encoder: sglang.generate_arguments(encoder, "", []),
}


@pytest.mark.parametrize(
    ("name", "route", "message"),
    [
        *((name, route, "flat") for name in ("qwen2-vl", "qwen3-vl") for route in ("embeds", "llama.cpp")),
        *(("gemma3", route, "causal attention") for route in ("embeds", "rows", "llama.cpp")),
        ("paligemma", "embeds", "causal attention"),
        ("gemma4", "embeds", "read the token ids"),
        ("idefics", "llama.cpp", "cross-attention"),
        ("idefics3", "rows", "Use embeds_request"),
        ("pixtral", "rows", "Use embeds_request"),
        ("idefics3", "sglang", "They suit"),
    ],
)
def test_a_pairing_that_would_be_wrong_raises(exported, name, route, message):
    with pytest.raises(VisionBridgeError, match=message):
        ROUTES[route](Encoder.load(exported(name).bundle, "cpu"))
