"""Gives a transformers model what its own arguments will not take.

Beside `inputs_embeds`, that is DeepStack's embeddings, Gemma 3n's embeddings for each layer, and the ids for Qwen4's
n-gram embeddings. In `generate`, it is cross-attention's embeddings, and for some models `inputs_embeds`.

A hook on the part of the model that reads them puts them in, and does nothing in a call that is not ours.
"""

import inspect
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from visionbridge.errors import VisionBridgeError
from visionbridge.integrations import gemma3n
from visionbridge.runtime import Bridge, Prompt
from visionbridge.runtime.features import Features

_ARGUMENT = "visionbridge_embeddings"
_STITCHED = "visionbridge_stitched"
_INSTALLING = threading.Lock()


class _Extra(NamedTuple):
    values: Tensor
    """With the batch first."""
    slots: Tensor | None
    """For DeepStack, `[batch, length]`: where the images are."""
    per_layer: bool = False


_generating: ContextVar[list[_Extra]] = ContextVar("generating")
_withheld: ContextVar[dict[str, Tensor]] = ContextVar("withheld")


def prepare(model: Any, encoder: Bridge, prompt: Prompt, features: Features, embeddings: Tensor) -> dict[str, Any]:
    """The argument to add to `forward`, if the bundle has such embeddings."""
    if getattr(model.config.get_text_config(), "ple_layer_ids", None):
        _install(model.base_model, _swap_for_ids)
        _install(model.get_decoder(), _swap_back)
        return {_ARGUMENT: _Extra(torch.as_tensor(prompt.input_ids, device=embeddings.device), None)}
    if encoder.manifest.deepstack:
        reader, needed = model.get_decoder(), "deepstack_visual_embeds"
        slots = torch.as_tensor(np.isin(prompt.input_ids, encoder.text.placeholder_ids), device=embeddings.device)
        extra = _Extra(encoder.deepstack_rows(prompt, features, embeddings).movedim(0, 2), slots)
    elif encoder.text.layout.place == "cross_attention":
        reader, needed = model.base_model, "perceiver_embeddings"
        extra = _Extra(encoder.cross_attention_rows(prompt, features, embeddings), None)
    elif encoder.manifest.source.family == "gemma3n":
        reader, needed = model.get_decoder(), "per_layer_inputs"
        ids = torch.as_tensor(prompt.input_ids, device=embeddings.device)
        extra = _Extra(gemma3n.per_layer_inputs(model, ids), None, per_layer=True)
    else:
        return {}
    if needed not in inspect.signature(reader.forward).parameters:
        raise VisionBridgeError(f"This bundle needs an LLM that takes {needed}, and a {type(model).__name__} does not.")
    _install(reader, _hand_over)
    return {_ARGUMENT: extra}


@contextmanager
def generating(model: Any, inputs: dict[str, Any]) -> Iterator[None]:
    """Takes out of `inputs` what `generate` would refuse, for the hooks to put back."""
    withheld: dict[str, Tensor] = {}
    if "inputs_embeds" not in inspect.signature(model.prepare_inputs_for_generation).parameters:
        withheld = {name: inputs.pop(name) for name in ("inputs_embeds", "per_layer_inputs") if name in inputs}
        inputs["use_cache"] = True  # as transformers has it whenever it is given embeddings
        _install(model, _start_from_embeddings)
    tokens = _generating.set([inputs.pop(_ARGUMENT)] if _ARGUMENT in inputs else []), _withheld.set(withheld)
    try:
        yield
    finally:
        _generating.reset(tokens[0])
        _withheld.reset(tokens[1])


def _install(module: Any, hook: Callable[..., Any]) -> None:
    with _INSTALLING:
        # Noted on the module, so that a copy of it, which has the hooks too, has the note.
        installed = vars(module).setdefault("visionbridge_hooks", set())
        if hook not in installed:
            module.register_forward_pre_hook(hook, with_kwargs=True)
            installed.add(hook)


def _whole_prompt(given: Tensor, ours: Tensor) -> Tensor:
    """`ours`, with a copy for each beam or sample."""
    if given.shape[1] != ours.shape[1]:
        raise VisionBridgeError("This model needs its whole prompt in one pass, with no cache of its start.")
    return ours.repeat_interleave(len(given) // len(ours), 0)


def _start_from_embeddings(_: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if withheld := _withheld.get({}):
        named = (
            named | {name: _whole_prompt(named["input_ids"], x) for name, x in withheld.items()} | {"input_ids": None}
        )
        withheld.clear()
    return arguments, named


def _swap_for_ids(_: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    """The base model takes ids or embeddings, and its decoder needs both. So the embeddings pass it by another name."""
    waiting = [named.pop(_ARGUMENT)] if _ARGUMENT in named else _generating.get([])
    if not waiting or (stitched := named.get("inputs_embeds")) is None:
        return arguments, named
    ids = _whole_prompt(stitched, waiting.pop().values)
    return arguments, named | {"input_ids": ids, "inputs_embeds": None, _STITCHED: stitched}


def _swap_back(_: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    if _STITCHED in named:
        named["inputs_embeds"] = named.pop(_STITCHED)
    return arguments, named


def _hand_over(reader: Any, arguments: tuple[Any, ...], named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
    waiting = [named.pop(_ARGUMENT)] if _ARGUMENT in named else _generating.get([])
    if not waiting:
        return arguments, named
    values, slots, per_layer = waiting[0]
    given = named["input_ids"] if named.get("inputs_embeds") is None else named["inputs_embeds"]
    if per_layer:
        waiting.clear()  # the model looks up those of the tokens that it generates
        return arguments, named | {"per_layer_inputs": _whole_prompt(given, values)}
    if slots is not None:
        waiting.clear()  # only the prompt has images
        values, slots = _whole_prompt(given, values), _whole_prompt(given, slots)
        return arguments, named | {"visual_pos_masks": slots, "deepstack_visual_embeds": values[slots].unbind(1)}
    values = values.repeat_interleave(len(given) // len(values), 0)
    name = "perceiver_embeddings" if reader.config.use_resampler else "image_encoder_embeddings"
    # Since its output has had `image_outputs`, transformers takes the images of all prompts on one axis.
    if "image_outputs" in sys.modules[type(reader).__module__].IdeficsBaseModelOutputWithPast.__dataclass_fields__:
        values = values.flatten(0, 1)
    return arguments, named | {"pixel_values": None, "image_encoder_embeddings": None, name: values}
