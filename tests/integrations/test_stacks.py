"""What the adapters hand over, against the processor's own values. Nothing here runs vLLM, SGLang or llama.cpp."""

import base64
import io

import clips
import numpy as np
import pytest
import torch
from own import own_inputs, reference_rows
from support import pictures
from videos import own_video_inputs

from visionbridge import Encoder, Video, VisionBridgeError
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


FRAMES = np.stack(clips.moving(6))


def about_a_video(encoder, fps=4, *others):
    video = Video(FRAMES, timestamps=np.arange(len(FRAMES)) / fps)
    parts = [*({"type": "image", "image": image} for image in others), {"type": "video", "video": video}]
    messages = [{"role": "user", "content": [*parts, {"type": "text", "text": "What happens?"}]}]
    return messages, encoder.encode([*others, video])


@pytest.mark.parametrize("name", ["qwen2-vl", "qwen2.5-vl", "qwen3-vl"])
def test_a_qwen_video_goes_as_a_video_with_its_grid_and_its_times(exported, name):
    family = exported(name)
    encoder, own = Encoder.load(family.bundle, "cpu"), own_video_inputs(family.processor, FRAMES, 4)
    messages, (video,) = about_a_video(encoder)
    wide = np.hstack([video.embeddings, *(() if video.deepstack is None else video.deepstack)])
    offline = vllm.image_request(encoder, messages, [video])["multi_modal_data"]["video"]
    part, arguments = vllm.chat_part(encoder, video), sglang.generate_arguments(encoder, messages, video, torch.float32)
    sent, (item,) = part[part["type"]], arguments["video_data"]
    assert (part["type"], item["modality"]) == ("video_embeds", "video")
    assert arguments["input_ids"] == own["input_ids"][0].tolist() and "image_data" not in arguments
    for rows in offline["video_embeds"], np.load(decoded(sent["video_embeds"])), item["precomputed_embeddings"]:
        np.testing.assert_array_equal(rows, wide)
    for grids in offline["video_grid_thw"].tolist(), [sent["video_grid_thw"]], item["video_grid_thw"].tolist():
        assert grids == own["video_grid_thw"].tolist()
    if name == "qwen2.5-vl":
        step = "second_per_grid_ts"
        assert offline[step].tolist() == item[step].tolist() == [np.load(decoded(sent[step]))] == own[step].tolist()
        assert part["uuid"] != vllm.chat_part(encoder, *about_a_video(encoder, 1)[1])["uuid"]
        with pytest.raises(VisionBridgeError, match="separate prompts"):
            sglang.generate_arguments(encoder, *about_a_video(encoder, 4, IMAGES[0]))
    if name == "qwen3-vl":
        assert sent["timestamps"] == offline["timestamps"][0].tolist() == [0.125, 0.625, 1.125]
    mixed = vllm.image_request(encoder, *about_a_video(encoder, 4, IMAGES[0]))["multi_modal_data"]
    assert [mixed[kind][f"{kind}_grid_thw"][:, 0].tolist() for kind in ("image", "video")] == [[1], [3]]


@pytest.mark.parametrize("name", ["llava-onevision", "internvl"])
@torch.no_grad()
def test_a_video_with_flat_positions_is_refused_alone_and_goes_in_a_whole_prompt(exported, name):
    family = exported(name)
    encoder = Encoder.load(family.bundle, "cpu")
    messages, features = about_a_video(encoder)
    for route in lambda: vllm.chat_part(encoder, *features), lambda: vllm.image_request(encoder, messages, features):
        with pytest.raises(VisionBridgeError, match=r"no video_embeds.*embeds_request"):
            route()
    with pytest.raises(VisionBridgeError, match=r"another token|They suit"):
        sglang.generate_arguments(encoder, messages, features)
    body = vllm.completion_body(encoder, messages, features, family.model.get_input_embeddings())
    embeddings = torch.load(decoded(body["prompt_embeds"]), weights_only=True)
    expected = family.model(**own_video_inputs(family.processor, FRAMES, 4)).logits
    torch.testing.assert_close(family.model(inputs_embeds=embeddings[None]).logits, expected, atol=1e-3, rtol=0)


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
