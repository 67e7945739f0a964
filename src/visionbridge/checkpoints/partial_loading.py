"""Loads the tower without the LLM, or the LLM without the tower."""

import copy
import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import transformers
from transformers import PreTrainedConfig, PreTrainedModel

from visionbridge.bundle.probes import EmbeddingSample
from visionbridge.checkpoints import embeddings
from visionbridge.checkpoints.adapter_names import is_tower_key
from visionbridge.checkpoints.adapters import Adapter
from visionbridge.checkpoints.locating import ADAPTER_CONFIG, Checkpoint
from visionbridge.checkpoints.names import renamer, top_module
from visionbridge.checkpoints.tensors import Tensors
from visionbridge.checkpoints.wrappers import RETRIEVERS, tower_owner, whole_class
from visionbridge.errors import VisionBridgeError
from visionbridge.progress import log


class Tower(NamedTuple):
    model: PreTrainedModel
    """The base model in float32, with only the tower's submodules."""
    embedding: EmbeddingSample
    embedding_scale: float
    missing: Collection[str] = ()
    """Weights that the checkpoint lacks. They are filled with NaN, so that any result that needs one shows it."""


def load_tower(checkpoint: Checkpoint, modules: Collection[str], adapter: Adapter | None = None) -> Tower:
    config, tensors = checkpoint.config(), Tensors(checkpoint)
    if hasattr(config, "quantization_config"):
        del config.quantization_config  # as a rule only the LLM is quantized; a quantized tower is refused below
    with checkpoint.reading("the tower"), _quiet():
        whole = _empty(config)
        rename = renamer(whole)
        names = {stored: rename(stored) for stored in tensors.shards}
        state = tensors.read(stored for stored, name in names.items() if _part_of(whole, name) in modules)
        _refuse_quantized(state)
        model, report = _keeping(type(whole), lambda name: name in modules).from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=torch.float32,
            attn_implementation=None,  # SDPA for each part that has it, whatever the checkpoint was trained with
            ignore_mismatched_sizes=True,  # so that the report names them
            output_loading_info=True,
        )
    if report["mismatched_keys"]:
        name, stored, wanted = min(report["mismatched_keys"])
        raise VisionBridgeError(
            f"In {checkpoint.location}, {name} has the shape {list(stored)}, and config.json gives it {list(wanted)}. "
            "Use the config that these weights were saved with."
        )
    _check_unused_weights(checkpoint, report["unexpected_keys"])
    for name in report["missing_keys"]:
        model.get_parameter_or_buffer(name).data.fill_(math.nan)
    table = embeddings.stored_table(tensors, whole, {name: stored for stored, name in names.items()})
    return _adapted(tower_owner(model).eval(), whole, table, adapter)._replace(missing=report["missing_keys"])


def copy_tower(model: PreTrainedModel, modules: Collection[str], adapter: Adapter | None = None) -> Tower:
    """What `load_tower` gives, from a loaded model, which is left as it is."""
    base = tower_owner(model)
    dropped = {id(child): None for name, child in base.named_children() if name not in modules}
    tower = copy.deepcopy(base, dropped)
    _refuse_quantized(tower.state_dict())
    # Not the model's own methods, which refuse as soon as its LLM is quantized.
    torch.nn.Module.float(torch.nn.Module.cpu(tower)).eval()
    with _quiet():
        for part in tower.modules():
            if isinstance(part, transformers.PreTrainedModel) and part is not tower:
                part.set_attn_implementation("sdpa")
        table = embeddings.loaded_table(model)
        if adapter is None:
            return Tower(tower, embeddings.merge_and_sample(model, table, None), embeddings.scale_of(model))
        return _adapted(tower, _empty(model.config), table, adapter)


def _adapted(tower: PreTrainedModel, empty: PreTrainedModel, table: embeddings.Table, adapter: Adapter | None) -> Tower:
    """An adapter is for the whole model, so the tower's parts are put into an empty one while it is merged."""
    for name, part in [*tower.named_children(), *tower.named_parameters(recurse=False)]:
        setattr(tower_owner(empty), name, part)
    return Tower(tower, embeddings.merge_and_sample(empty, table, adapter), embeddings.scale_of(empty))


def _refuse_quantized(state: Mapping[str, torch.Tensor]) -> None:
    # Tables of positions are in int64. AWQ and GPTQ pack weights into int32, and the others take a byte or less.
    if packed := [name for name, x in state.items() if x.element_size() == 1 or x.dtype == torch.int32]:
        raise VisionBridgeError(f"The tower is quantized ({packed[0]}). Export from the checkpoint it was made from.")


def _check_unused_weights(checkpoint: Checkpoint, surplus: Collection[str]) -> None:
    """Warn of weights that the tower does not use. Raise if they show that an adapter was never merged."""
    if unmerged := [name for name in surplus if "lora_" in name or ".base_layer." in name]:
        raise VisionBridgeError(
            f"{checkpoint.location} has no place in its model for {min(unmerged)}, since it was saved with PEFT's "
            "layers in it. Save the result of merge_and_unload instead."
        )
    if surplus:
        log.warning("The tower does not use %d of the checkpoint's weights, such as %s.", len(surplus), min(surplus))


def sample_embedding(checkpoint: Checkpoint, adapter: Adapter | None) -> tuple[EmbeddingSample, float]:
    """A few rows of an LLM's embedding table, and what it multiplies them by. Nothing else is read."""
    tensors = Tensors(checkpoint)
    with checkpoint.reading("the language model"), _quiet():
        whole = _empty(checkpoint.config())
        rename = renamer(whole)
    table = embeddings.stored_table(tensors, whole, {rename(stored): stored for stored in tensors.shards})
    adapter = adapter or _own_adapter(checkpoint)
    adapter = adapter and _for_llm(adapter, ())
    return embeddings.merge_and_sample(whole, table, adapter), embeddings.scale_of(whole)


def _own_adapter(checkpoint: Checkpoint) -> Adapter | None:
    """One that was saved into the model's folder, which transformers loads with the model."""
    return Adapter.read(checkpoint) if checkpoint.file(ADAPTER_CONFIG) else None


def _for_llm(adapter: Adapter, tower_modules: tuple[str, ...]) -> Adapter:
    return replace(adapter, name_in_model=lambda key: None if is_tower_key(key, tower_modules) else key)


def _empty(config: PreTrainedConfig) -> PreTrainedModel:
    with torch.device("meta"):
        if config.model_type in RETRIEVERS and (retriever := whole_class(config)):
            return retriever(copy.deepcopy(config))
        return _auto_class(config).from_config(copy.deepcopy(config), dtype=torch.float32, attn_implementation=None)


def _auto_class(config: PreTrainedConfig) -> Any:
    for mapping, auto in (
        (transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING, transformers.AutoModelForImageTextToText),
        (transformers.MODEL_FOR_CAUSAL_LM_MAPPING, transformers.AutoModelForCausalLM),
        (transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING, transformers.AutoModelForSeq2SeqLM),
    ):
        if type(config) in mapping:
            return auto
    raise VisionBridgeError(f"A {config.model_type} model does not generate text.")


def load_llm(
    checkpoint: Checkpoint, tower_modules: tuple[str, ...], dtype: torch.dtype | str, adapter: Adapter | None = None
) -> PreTrainedModel:
    """A model that generates from `inputs_embeds`: a vision-language model less its tower, or a plain LLM."""
    config = checkpoint.config()
    loader = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    whole = whole_class(config)
    multimodal = whole is not None
    if whole is not None:
        loader = _keeping(whole, lambda name: name not in tower_modules)
    options: dict[str, Any] = {"dtype": dtype, "output_loading_info": True}
    adapter = adapter or _own_adapter(checkpoint)
    with _quiet():
        if checkpoint.file(ADAPTER_CONFIG):
            model, report = _load_unadapted(checkpoint, loader if multimodal else type(_empty(config)), options)
        else:
            model, report = checkpoint.load(loader, "the language model", config=config, **options)
        if dtype == torch.float32 and not getattr(model, "is_quantized", False):
            model.float()  # on a CPU, transformers 5.17 dequantizes FP8 to bfloat16 whatever it is asked for
        refuse_missing(checkpoint, report["missing_keys"])
        if adapter is not None and multimodal and tower_modules:
            stand_ins = {
                name: part for name, part in tower_owner(_empty(config)).named_children() if name in tower_modules
            }
            for name, part in stand_ins.items():
                setattr(tower_owner(model), name, part)
            adapter.merge(model)
            for name in stand_ins:
                setattr(tower_owner(model), name, None)
        elif adapter is not None:
            _for_llm(adapter, tower_modules).merge(model)
    return model.eval()


def _load_unadapted(
    checkpoint: Checkpoint, model_class: type[PreTrainedModel], options: Mapping[str, Any]
) -> tuple[PreTrainedModel, dict[str, Any]]:
    """Given the folder, transformers would load the adapter in it too, into a model that lacks half of its targets."""
    tensors = Tensors(checkpoint)
    with checkpoint.reading("the language model"):
        state = tensors.read(tensors.shards)
        model, report = model_class.from_pretrained(None, config=checkpoint.config(), state_dict=state, **options)
    if settings := checkpoint.read_json("generation_config.json"):
        model.generation_config = transformers.GenerationConfig.from_dict(settings)
    return model, report


def load_whole(checkpoint: Checkpoint, loader: Any, what: str, **options: object) -> PreTrainedModel:
    """In float32. Only a pooling head may be missing."""
    with _quiet():
        model, report = checkpoint.load(loader, what, dtype=torch.float32, output_loading_info=True, **options)
    refuse_missing(checkpoint, [name for name in report["missing_keys"] if not name.startswith("pooler.")])
    return model.eval()


def context_of(config: PreTrainedConfig) -> int | None:
    """The most tokens that an LLM takes, if its config says."""
    text = config.get_text_config()
    length, rope = getattr(text, "max_position_embeddings", None), getattr(text, "rope_parameters", None) or {}
    if length and rope.get("rope_type") in ("dynamic", "linear", "yarn") and rope.get("factor"):
        length = max(length, int(rope.get("original_max_position_embeddings", length) * rope["factor"]))
    return length


def _keeping(model_class: type[PreTrainedModel], keep: Callable[[str], bool]) -> type[PreTrainedModel]:
    """A subclass that drops submodules while they are still empty, so that transformers loads only the rest."""

    def initialize(self: PreTrainedModel, config: PreTrainedConfig) -> None:
        model_class.__init__(self, config)
        owners = tower_owner(self), self.base_model, self
        for owner in owners:
            for name, child in list(owner.named_children()):
                if child not in owners and not keep(name):
                    setattr(owner, name, None)
        tied = self.all_tied_weights_keys
        for key in [key for key in tied if not keep(_part_of(self, key))]:
            del tied[key]

    # transformers finds a model's renamings of old checkpoints, and its source file, by these two names.
    return type(model_class.__name__, (model_class,), {"__init__": initialize, "__module__": model_class.__module__})


def _part_of(model: PreTrainedModel, name: str) -> str:
    """The submodule or parameter of the tower's owner that the tensor of this name belongs to."""
    return top_module(model, name.replace(".vlm.", ".", 1))


def refuse_missing(checkpoint: Checkpoint, names: Collection[str]) -> None:
    if names:
        raise VisionBridgeError(
            f"{checkpoint.location} lacks {len(names)} weights, such as {min(names)}, which transformers would fill "
            "at random. Save the whole model with save_pretrained."
        )


@contextmanager
def _quiet() -> Iterator[None]:
    """transformers would list the other half's weights as unexpected. Its report is checked instead."""
    logging = transformers.logging
    level, bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield
    finally:
        logging.set_verbosity(level)
        if bars:
            logging.enable_progress_bar()
