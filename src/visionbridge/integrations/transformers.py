"""Generation with a transformers model from a bundle's rows. The model's own tower is never loaded or run."""

from collections.abc import Sequence
from functools import lru_cache
from typing import Any

import torch
from tokenizers import Tokenizer
from transformers import PreTrainedTokenizerFast, TextStreamer

from visionbridge.bundle.folder import PathLike
from visionbridge.checkpoints import halves
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.errors import VisionBridgeError
from visionbridge.runtime import Encoder, ImageFeatures, Prompt
from visionbridge.runtime.prompts import Features

__all__ = ["chat", "chat_prompt", "generate", "load_llm", "load_tokenizer", "model_inputs"]


def load_llm(
    encoder: Encoder,
    llm: PathLike | None = None,
    dtype: Any = None,
    device: str | None = None,
    trust_remote_code: bool = False,
) -> Any:
    """The bundle's source model without its tower, or `llm`, which may also be a plain language model.

    By default it runs in float32 beside the cpu backend, and in its own dtype on the GPU of any other.
    """
    checkpoint = Checkpoint.of(encoder.bundle, llm, "--llm", trust_remote_code)
    if (width := checkpoint.config().get_text_config().hidden_size) != encoder.hidden_size:
        raise VisionBridgeError(
            f"The rows are {encoder.hidden_size} wide, but the hidden size of {checkpoint.location} is {width}."
        )
    gpu = encoder.tower.gpu
    device = device or (f"cuda:{gpu.index}" if gpu is not None and torch.cuda.is_available() else "cpu")
    dtype = dtype or (torch.float32 if device == "cpu" else "auto")
    return halves.load_llm(checkpoint, encoder.manifest.source.tower_modules, dtype).to(device)


def load_tokenizer(encoder: Encoder) -> Any:
    """The bundle's tokenizer and chat template."""
    text = encoder.text
    template = text.chat_template and encoder.bundle.checked(text.chat_template).read_text("utf-8")
    return _tokenizer(
        encoder.bundle.checked(text.tokenizer).read_text("utf-8"), template, tuple(text.special_tokens.items())
    )


@lru_cache(maxsize=2)
def _tokenizer(saved: str, template: str | None, special_tokens: tuple[tuple[str, str], ...]) -> Any:
    return PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer.from_str(saved), chat_template=template, **dict(special_tokens)
    )


def model_inputs(model: Any, encoder: Encoder, prompt: Prompt, features: Features) -> dict[str, torch.Tensor]:
    """Keyword arguments for the model's `forward`."""
    embeddings = encoder.stitch(prompt, features, model.get_input_embeddings())
    return {
        "inputs_embeds": embeddings,
        "attention_mask": torch.as_tensor(prompt.attention_mask, device=embeddings.device),
        "position_ids": torch.as_tensor(prompt.position_ids, device=embeddings.device),
    }


@torch.no_grad()
def generate(model: Any, encoder: Encoder, prompt: Prompt, features: Features, **options: Any) -> Any:
    """`model.generate`, with its options and its result: the prompt's ids and then the new ones."""
    if not prompt.attention_mask[:, -1].all():
        raise VisionBridgeError("A batch that is padded on the right cannot be generated from. Pad it on the left.")
    inputs = model_inputs(model, encoder, prompt, features)
    del inputs["position_ids"]  # generation counts them from the mask
    # With the ids as well, repetition penalties and stopping rules see the prompt, as they do with pixels.
    ids = torch.as_tensor(prompt.input_ids, device=inputs["inputs_embeds"].device)
    return model.generate(input_ids=ids, **inputs, **options)


def chat_prompt(encoder: Encoder, question: str, features: Sequence[ImageFeatures]) -> Prompt:
    """One user turn, images first, as the chat template gives it."""
    tokenizer, placeholder, images = load_tokenizer(encoder), encoder.text.placeholder, len(features)
    if placeholder in question:
        raise VisionBridgeError(f"Leave {placeholder} out of the question: the images are put before it.")
    text = f"{placeholder}\n" * images + question
    if tokenizer.chat_template is not None:
        parts = [*[{"type": "image"}] * images, {"type": "text", "text": question}]
        # A plain language model's template knows only strings.
        content = parts if encoder.manifest.source.tower_modules else text
        turn = [{"role": "user", "content": content}]
        text = tokenizer.apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    add_special_tokens = tokenizer.bos_token is None or not text.startswith(tokenizer.bos_token)
    return encoder.prompt(text, features, add_special_tokens=add_special_tokens)


def chat(
    model: Any,
    encoder: Encoder,
    question: str,
    features: Sequence[ImageFeatures],
    max_new_tokens: int = 256,
    stream: bool = False,
) -> str:
    """The greedy answer to one question about some images. With `stream`, it is printed as it is generated."""
    tokenizer, prompt = load_tokenizer(encoder), chat_prompt(encoder, question, features)
    length = prompt.input_ids.shape[1]
    context = getattr(model.config.get_text_config(), "max_position_embeddings", None)
    if context is not None and length >= context:
        raise VisionBridgeError(f"The prompt has {length} tokens with its images, and the LLM's context is {context}.")
    streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True) if stream else None
    options = {"do_sample": False, "max_new_tokens": max_new_tokens, "pad_token_id": encoder.text.pad_id}
    ids = generate(model, encoder, prompt, features, streamer=streamer, **options)
    return str(tokenizer.decode(ids[0, length:], skip_special_tokens=True))
