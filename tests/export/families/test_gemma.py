"""What is particular to Gemma 3n and to Gemma 4's unified model."""

import pytest
import torch
import transformers as hf
from own import logit_error
from support import pictures
from tiny import MODELS

from visionbridge import Encoder, VisionBridgeError
from visionbridge.errors import GateError
from visionbridge.export import export_model
from visionbridge.integrations import llama_cpp, vllm
from visionbridge.integrations import transformers as integration


@pytest.mark.parametrize("name", ["gemma3n", "gemma4-unified"])
def test_audio_is_refused(exported, name):
    content = [{"type": "audio", "audio": "talk.wav"}, {"type": "text", "text": "Who?"}]
    with pytest.raises(VisionBridgeError, match="audio"):
        Encoder.load(exported(name).bundle, "cpu").encode_messages([{"role": "user", "content": content}])


def test_gemma3n_embeds_the_tokens_of_both_projectors_as_the_model_does(exported):
    source = exported("gemma3n")
    encoder = Encoder.load(source.bundle, "cpu", "fp32")
    for llm in integration.load_llm(encoder), source.model:
        assert logit_error(encoder, llm, source.model, source.processor, *pictures((90, 60)), "<image><eoa>Why?") < 1e-4


def test_stitch_alone_gives_what_gemma3ns_llm_is_given(exported):
    source, images, given = exported("gemma3n"), pictures((90, 60), (40, 70)), {}
    encoder, table = Encoder.load(source.bundle, "cpu", "fp32"), source.model.get_input_embeddings()
    features = encoder.encode(images)
    prompt = encoder.prompt("<soft>and<soft>Why?", features)
    pixels = source.processor.image_processor(images, return_tensors="pt")["pixel_values"]
    decoder = source.model.get_decoder()
    with decoder.register_forward_pre_hook(lambda _, args, more: given.update(more), with_kwargs=True), torch.no_grad():
        source.model(torch.as_tensor(prompt.input_ids), pixel_values=pixels)
        for embed in table, table.weight.detach().numpy():
            stitched = torch.as_tensor(encoder.stitch(prompt, features, embed))
            torch.testing.assert_close(stitched, given["inputs_embeds"], atol=1e-3, rtol=1e-4)


def test_gemma3n_is_refused_where_its_ids_would_be_lost(exported):
    source = exported("gemma3n")
    encoder = Encoder.load(source.bundle, "cpu")
    features, table = encoder.encode(pictures((90, 60))), source.model.get_input_embeddings()
    with pytest.raises(VisionBridgeError, match="Gemma 3n would be wrong"):
        vllm.embeds_request(encoder, "<soft>Why?", features, table)
    with pytest.raises(VisionBridgeError, match=r"wrong through llama\.cpp"):
        llama_cpp.complete(None, encoder, "<soft>Why?", features)
    text_only = hf.Gemma3nForCausalLM(source.model.config.text_config)
    text_only.set_input_embeddings(table)
    with pytest.raises(VisionBridgeError, match="token that ends an image"), torch.no_grad():
        integration.model_inputs(text_only, encoder, encoder.prompt("<soft>Why?", features), features)


def test_another_timm_tower_and_a_model_without_one_are_refused(tmp_path):
    model, processor = MODELS["gemma3n"]()
    model.config.vision_config.architecture = "resnet50"
    with pytest.raises(VisionBridgeError, match="resnet50 tower is not supported"):
        export_model(model, tmp_path / "bundle", processor, engine=False)
    model, processor = MODELS["gemma4-unified"]()
    model.config.vision_config = None
    with pytest.raises(VisionBridgeError, match="takes no images"):
        export_model(model, tmp_path / "bundle", processor, engine=False)


def test_the_unified_models_one_layer_is_too_coarse_in_fp8(exported, calibration, tmp_path):
    """Its projector is the only layer that can be quantized, and nothing after it dilutes the rounding."""
    with pytest.raises(GateError, match="No layer of this tower can be in fp8"):
        export_model(exported("gemma4-unified").checkpoint, tmp_path / "bundle", None, "fp8", calibration, engine=False)


@pytest.mark.parametrize("name", ["gemma3n", "gemma4", "qwen2.5-omni"])
def test_the_llm_is_loaded_without_an_audio_tower(exported, name):
    source = exported(name)
    llm = integration.load_llm(Encoder.load(source.bundle, "cpu"))
    assert any("audio_tower" in key for key in source.model.state_dict())
    assert not any("audio_tower" in key for key in llm.state_dict())
