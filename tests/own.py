"""The unmodified model's answers, straight from transformers: none of the export's reference code is involved."""

import inspect

import torch
from tiny import CALLS
from tiny.recipe import Calls

from visionbridge.integrations import transformers as integration
from visionbridge.runtime import load_image

QUESTION = "What is it?"


def marker_of(processor):
    if hasattr(processor, "vision_bos_token"):  # Qwen Omni, whose model finds an image by the token before it
        return processor.vision_bos_token + processor.image_token + processor.vision_eos_token
    if type(processor).__name__ == "HunYuanVLProcessor":  # which refuses a bare placeholder
        return processor.image_start_token + processor.image_token + processor.image_end_token
    return str(getattr(processor, "image_placeholder_token", getattr(processor, "image_token", "<image>")))


def own_inputs(model, processor, text, images):
    """The processor's result for one text with `<image>` for each image, called as its documentation has it."""
    kind, pieces = model.config.model_type, text.split("<image>")
    if call := CALLS.get(kind, Calls()).inputs:
        return call(model, processor, text, images)
    if kind == "idefics":
        parts = [pieces[0], *(part for pair in zip(images, pieces[1:], strict=True) for part in pair)]
        return processor(text=[[part for part in parts if part != ""]], return_tensors="pt")
    if kind in ("blip-2", "instructblip"):
        inputs = processor(text=["".join(pieces)], images=images or None, return_tensors="pt")
        if len(images) > 1:  # the processor makes room for one image, and the model takes any number
            for name in "input_ids", "attention_mask":
                room = inputs[name][:, : processor.num_query_tokens].repeat(1, len(images) - 1)
                inputs[name] = torch.cat([room, inputs[name]], dim=1)
            for name in {"qformer_input_ids", "qformer_attention_mask"} & set(inputs):
                inputs[name] = inputs[name].repeat(len(images), 1)
        return inputs
    if kind == "paligemma" and not images:  # its processor insists on one
        return processor.tokenizer([f"<s>{text}\n"], return_tensors="pt", return_token_type_ids=True)
    inputs = processor(
        text=[marker_of(processor).join(pieces)], images=[images] if images else None, return_tensors="pt"
    )
    inputs.pop("labels", None)
    return inputs


def own_model(model, inputs):
    """The part of the model that takes these inputs."""
    if model.config.model_type in ("blip-2", "instructblip") and "pixel_values" not in inputs:
        return model.language_model, {name: inputs[name] for name in ("input_ids", "attention_mask")}
    return model, inputs


@torch.no_grad()
def reference_rows(model, processor, image):
    """`[rows, hidden]`, with any DeepStack rows after the rest."""
    if call := CALLS.get(model.config.model_type, Calls()).rows:
        return call(model, processor, load_image(image))
    inputs = own_inputs(model, processor, "<image>" + QUESTION, [load_image(image)])
    if model.config.model_type == "idefics":
        features = model.model.vision_model(inputs["pixel_values"][0]).last_hidden_state
        return model.model.perceiver_resampler(features)[0].numpy()
    if model.config.model_type == "mistral3" and inputs["image_sizes"].max() <= 8:  # it fails on a call of one token
        inputs = processor(text=["[IMG][IMG]"], images=[[load_image(image)] * 2])
        return model.model.get_image_features(inputs["pixel_values"], inputs["image_sizes"]).pooler_output[0].numpy()
    owner = model.base_model
    taken = inspect.signature(owner.get_image_features).parameters
    output = owner.get_image_features(**{name: inputs[name] for name in inputs if name in taken}, return_dict=True)
    layers = [output.pooler_output, *getattr(output, "deepstack_features", ())]
    return torch.cat([part.reshape(-1, part.shape[-1]) for layer in layers for part in layer]).numpy()


@torch.no_grad()
def logit_error(encoder, llm, model, processor, image, text="<image>Why?"):
    """The relative error of our LLM's logits, from the bundle's embeddings and ids, against the whole model's."""
    features = encoder.encode([image], prompt=text)
    prompt = encoder.prompt(text.replace("<image>", marker_of(processor)), features)
    ours = llm(**integration.model_inputs(llm, encoder, prompt, features)).logits
    theirs = model(**own_inputs(model, processor, text, [image])).logits
    assert ours.shape == theirs.shape
    return float((ours - theirs).norm() / theirs.norm())
