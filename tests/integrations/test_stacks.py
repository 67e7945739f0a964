"""What the adapters hand over, against the processor's own values. Nothing here runs vLLM, SGLang or llama.cpp."""

import base64
import io

import clips
import numpy as np
import pytest
import torch
from own import marker_of, own_inputs, reference_rows
from support import pictures, relative_error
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


@pytest.mark.parametrize("name", ["glm-ocr", "glm-4.1v", "qwen4-exp"])
def test_another_model_with_a_grid_gets_the_processor_s_grid_and_one_placeholder_for_each_image(exported, name):
    family = exported(name)
    encoder, marker = Encoder.load(family.bundle, "cpu"), marker_of(family.processor)
    grids = own_inputs(family.model, family.processor, "<image>a<image>b", IMAGES)["image_grid_thw"]
    features, own = encoder.encode(IMAGES), [reference_rows(family.model, family.processor, image) for image in IMAGES]
    request, part = vllm.image_request(encoder, f"{marker}a{marker}b", features), vllm.chat_part(encoder, features[1])
    offline, sent = request["multi_modal_data"]["image"], part["image_embeds"]
    assert request["prompt"].count(family.processor.image_token) == 2
    assert torch.equal(offline["image_grid_thw"], grids) and sent["image_grid_thw"] == grids[1].tolist()
    assert relative_error(offline["image_embeds"].numpy(), np.vstack(own)) < 1e-4
    assert relative_error(np.load(decoded(sent["image_embeds"])), own[1]) < 1e-4


@torch.no_grad()
def test_a_whole_prompt_is_refused_or_needs_nothing_but_its_embeddings(family):
    """A stack gives `prompt_embeds` flat positions and causal attention, and has no ids for them."""
    encoder, model, text = Encoder.load(family.bundle, "cpu"), family.model, "<image>Why?"
    features, marked = encoder.encode(IMAGES[:1], prompt=text), text.replace("<image>", marker_of(family.processor))
    try:
        embeddings = vllm.embeds_request(encoder, marked, features, model.get_input_embeddings())["prompt_embeds"]
    except VisionBridgeError as error:
        assert "would be wrong through prompt_embeds" in str(error)
        return
    llm, inputs = model.get_decoder(), own_inputs(model, family.processor, text, IMAGES[:1])
    if hasattr(model, "qformer"):  # BLIP's, whose LLM may have an encoder
        llm = model.language_model.get_encoder() if not model.config.use_decoder_only_language_model else llm
        inputs |= {} if model.config.use_decoder_only_language_model else {"decoder_input_ids": torch.tensor([[0]])}
    outputs = []
    with llm.register_forward_hook(lambda module, arguments, output: outputs.append(output[0])):
        model(**inputs)
        llm(inputs_embeds=embeddings[None])
    assert relative_error(outputs[1].numpy(), outputs[0].numpy()) < 1e-3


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


def test_a_video_that_vllm_times_in_another_way_is_refused(exported):
    encoder = Encoder.load(exported("glm-ocr").bundle, "cpu")
    messages, features = about_a_video(encoder)
    for route in lambda: vllm.chat_part(encoder, *features), lambda: vllm.image_request(encoder, messages, features):
        with pytest.raises(VisionBridgeError, match=r"cannot go as video_embeds.*VISIONBRIDGE_BUNDLE"):
            route()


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
        *((name, "rows", "Use embeds_request") for name in ("lighton-ocr", "llama4", "lfm2-vl", "qianfan-ocr")),
        *((name, "rows", "use the plugin") for name in ("paddleocr-vl", "gemma4-unified", "gemma3n", "qwen2.5-omni")),
        *((name, "sglang", "They suit") for name in ("idefics3", "glm-ocr", "qwen3-omni", "qianfan-ocr")),
    ],
)
def test_a_pairing_that_would_be_wrong_raises(exported, name, route, message):
    with pytest.raises(VisionBridgeError, match=message):
        ROUTES[route](Encoder.load(exported(name).bundle, "cpu"))
