"""Generation with a transformers model from a bundle's embeddings. The model's own tower is never loaded or run."""

import inspect
from collections.abc import Sequence
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
import torch
from tokenizers import Tokenizer
from transformers import LogitsProcessorList, PreTrainedTokenizerFast

from visionbridge.bundle.folder import PathLike
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.checkpoints.originals import converted
from visionbridge.checkpoints.partial_loading import context_of
from visionbridge.checkpoints.wrappers import POLICIES, RETRIEVERS
from visionbridge.defaults import MAX_NEW_TOKENS
from visionbridge.errors import VisionBridgeError
from visionbridge.integrations import gemma3n, hooks
from visionbridge.integrations.generation import Chooser, greedy_text
from visionbridge.integrations.loading import load_rest, usual_device
from visionbridge.runtime import Bridge, ImageFeatures, Prompt
from visionbridge.runtime.features import Features
from visionbridge.runtime.prompting.answers import AnswerReader
from visionbridge.runtime.prompting.messages import one_turn

__all__ = ["chat", "chat_prompt", "generate", "load_llm", "load_tokenizer", "model_inputs", "new_ids"]
_TOKENIZERS: WeakKeyDictionary[Bridge, Any] = WeakKeyDictionary()


def load_llm(
    encoder: Bridge,
    llm: PathLike | None = None,
    dtype: Any = None,
    device: str | None = None,
    trust_remote_code: bool = False,
    adapter: PathLike | None = None,
) -> Any:
    """The bundle's source model without its tower, or `llm`, which may also be a plain language model.

    By default it runs in float32 beside the cpu backend, and in its own dtype on the GPU of any other. An
    adapter that was merged into the tower is merged into the source's language model too; `adapter` says where it is.
    """
    _require_text(encoder.manifest.source.family)
    checkpoint = converted(Checkpoint.of(encoder.bundle, llm, "--llm", trust_remote_code))
    width = checkpoint.config().get_text_config().hidden_size
    if width != encoder.hidden_size and encoder.text.layout.place != "cross_attention":
        raise VisionBridgeError(
            f"The embeddings are {encoder.hidden_size} wide, but the hidden size of {checkpoint.location} is {width}."
        )
    device = device or usual_device(encoder)
    return language_model(load_rest(encoder, checkpoint, dtype, adapter, device)).to(device)


def _require_text(model_type: str) -> None:
    cause = f"A {model_type} model writes no text, so it has no chat and no answers to compare."
    if model_type in RETRIEVERS:
        raise VisionBridgeError(f"{cause} For its embeddings of pages, use visionbridge.integrations.retrieval.")
    if model_type in POLICIES:
        raise VisionBridgeError(f"{cause} For its actions, use visionbridge.integrations.robots.")


def language_model(model: Any) -> Any:
    """The model itself, unless it can do nothing without pixels."""
    _require_text(model.config.model_type)
    pixels = inspect.signature(model.generate).parameters.get("pixel_values")
    return model.language_model if pixels is not None and pixels.default is pixels.empty else model


def load_tokenizer(encoder: Bridge) -> Any:
    """The bundle's tokenizer and chat template."""
    if encoder not in _TOKENIZERS:
        _TOKENIZERS[encoder] = PreTrainedTokenizerFast(
            tokenizer_object=Tokenizer.from_str(encoder.tokenizer_json),
            chat_template=encoder.chat_template,
            **encoder.text.special_tokens,
        )
    return _TOKENIZERS[encoder]


def model_inputs(model: Any, encoder: Bridge, prompt: Prompt, features: Features) -> dict[str, Any]:
    """Keyword arguments for the model's `forward`: the embeddings, and all else that its family needs."""
    model, layout = language_model(model), encoder.text.layout
    encoder.check_context(prompt, features, context_of(model.config))
    embeddings = encoder.stitch(prompt, features, model.get_input_embeddings())
    taken = inspect.signature(model.forward).parameters
    inputs = {"attention_mask": prompt.attention_mask}
    if not model.config.is_encoder_decoder:
        inputs["position_ids"] = prompt.position_ids
    if layout.positions != "flat":
        _require(model, hasattr(model.base_model, "get_rope_index"), "positions in two dimensions")
    if layout.positions == "mrope":
        # Its masks are made from a first, flat axis.
        flat = (prompt.attention_mask.cumsum(1) - 1) * prompt.attention_mask
        inputs["position_ids"] = np.concatenate([flat[None], prompt.position_ids])
    if prompt.token_type_ids is not None:
        names = [name for name in ("token_type_ids", "mm_token_type_ids") if name in taken]
        _require(model, bool(names), "attention in both directions")
        inputs[names[0]] = prompt.token_type_ids
    if prompt.image_attention_mask is not None:
        _require(model, "image_attention_mask" in taken, "cross-attention")
        inputs["image_attention_mask"] = prompt.image_attention_mask
    tensors = {name: torch.as_tensor(array, device=embeddings.device) for name, array in inputs.items()}
    if encoder.manifest.source.family == "gemma3n":
        given = torch.as_tensor(prompt.input_ids, device=embeddings.device)
        embeddings = gemma3n.with_projected_tokens(model, given, embeddings, encoder.text.placeholder_id)
    elif "per_layer_inputs" in taken and model.config.get_text_config().hidden_size_per_layer_input:
        ids = np.where(np.isin(prompt.input_ids, encoder.text.placeholder_ids), _pad_id(model), prompt.input_ids)
        look_up = model.get_decoder().get_per_layer_inputs
        tensors["per_layer_inputs"] = look_up(torch.as_tensor(ids, device=embeddings.device), None)
    return {"inputs_embeds": embeddings, **tensors, **hooks.prepare(model, encoder, prompt, features, embeddings)}


def _pad_id(model: Any) -> int:
    return int(model.config.get_text_config().pad_token_id)


def _require(model: Any, able: bool, need: str) -> None:
    if not able:
        raise VisionBridgeError(
            f"This bundle's embeddings need an LLM with {need}, and a {type(model).__name__} has none."
        )


@torch.no_grad()
def generate(model: Any, encoder: Bridge, prompt: Prompt, features: Features, **options: Any) -> Any:
    """`model.generate`, with its options and its result: the prompt's ids, unless it has an encoder, and the new."""
    model = language_model(model)
    inputs = model_inputs(model, encoder, prompt, features)
    if "generation_config" not in options:
        options.setdefault("use_cache", True)  # training turns it off, and fine-tunes are saved that way
    if model.config.is_encoder_decoder:
        return model.generate(**inputs, **options)
    if not prompt.attention_mask[:, -1].all():
        raise VisionBridgeError("A batch that is padded on the right cannot be generated from. Pad it on the left.")
    if encoder.text.layout.positions == "flat":
        del inputs["position_ids"]  # generation counts them from the mask
    # With the ids as well, repetition penalties and stopping rules see the prompt, as they do with pixels.
    unknown = prompt.input_ids < 0
    if encoder.text.layout.place != "cross_attention":  # The LLM's vocabulary may have no placeholder.
        unknown |= prompt.input_ids >= model.config.get_text_config().vocab_size
    ids = np.where(unknown, encoder.text.pad_id, prompt.input_ids)
    inputs["input_ids"] = torch.as_tensor(ids, device=inputs["inputs_embeds"].device)
    if encoder.text.layout.place == "cross_attention":
        del inputs["inputs_embeds"]  # the images are not in them
    inputs = options | inputs
    with hooks.generating(model, inputs):
        return model.generate(**inputs)


def new_ids(model: Any, prompt: Prompt, sequences: Any) -> Any:
    """What `generate` added."""
    return sequences[:, 1 if language_model(model).config.is_encoder_decoder else prompt.input_ids.shape[1] :]


class TransformersModel:
    """What `load_llm` gave, as a `LanguageModel`."""

    def __init__(self, model: Any, encoder: Bridge, context: int | None = None) -> None:
        self._model, self._encoder = language_model(model), encoder
        limits = context, None if self._model.config.is_encoder_decoder else context_of(self._model.config)
        self.context = min((limit for limit in limits if limit), default=None)
        self.stop_ids: Sequence[int] = _stop_ids(model)
        self.vocabulary: int = self._model.config.get_text_config().vocab_size

    def generate(self, prompt: Prompt, features: Sequence[ImageFeatures], choose: Chooser) -> None:
        def force_choice(_: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
            if (token := choose(scores[0].float().cpu().numpy())) is None:
                raise _AnswerEnded
            forced = torch.full_like(scores, -torch.inf)
            forced[0, token] = 0
            return forced

        # The checkpoint's own processors, such as a repetition penalty, come before ours.
        options = {"do_sample": False, "num_beams": 1, "logits_processor": LogitsProcessorList([force_choice])}
        room = self.context - prompt.input_ids.shape[1] if self.context else MAX_NEW_TOKENS
        with suppress(_AnswerEnded):
            greedy_answer(self._model, self._encoder, prompt, features, room, **options)


class _AnswerEnded(Exception):
    pass


def _stop_ids(model: Any) -> list[int]:
    stops = language_model(model).generation_config.eos_token_id
    return [] if stops is None else list(np.ravel(stops).tolist())


def chat_prompt(encoder: Bridge, question: str, features: Sequence[ImageFeatures]) -> Prompt:
    """One user turn, images first, as the chat template gives it."""
    return encoder.prompt(encoder.render_messages(one_turn(question, features)), features)


def chat(
    model: Any,
    encoder: Bridge,
    question: str,
    features: Sequence[ImageFeatures],
    max_new_tokens: int = MAX_NEW_TOKENS,
    stream: bool = False,
) -> str:
    """The greedy answer to one question about some images. With `stream`, it is printed as it is generated.

    Special tokens are kept, since some models write their markup in them. Only those that end a turn are dropped.
    """
    llm, prompt = TransformersModel(model, encoder), chat_prompt(encoder, question, features)
    return greedy_text(llm, encoder, prompt, features, max_new_tokens, stream)


def answer_reader(model: Any, encoder: Bridge) -> AnswerReader:
    return encoder.answer_reader(_stop_ids(model))


def greedy_answer(
    model: Any, encoder: Bridge, prompt: Prompt, features: Features, max_new_tokens: int, **options: Any
) -> list[int]:
    """The ids that follow one prompt, up to `max_new_tokens` or the end of the LLM's context."""
    config = language_model(model).config
    if (context := context_of(config)) and not config.is_encoder_decoder:
        max_new_tokens = min(max_new_tokens, context - prompt.input_ids.shape[1])
    options |= {"do_sample": False, "max_new_tokens": max_new_tokens, "pad_token_id": encoder.text.pad_id}
    return list(new_ids(model, prompt, generate(model, encoder, prompt, features, **options))[0].tolist())
