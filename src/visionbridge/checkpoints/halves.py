"""Loads the tower without the LLM, or the LLM without the tower."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import transformers

from visionbridge.bundle.probes import EmbeddingSample
from visionbridge.checkpoints import embeddings
from visionbridge.checkpoints.adapters import Adapter
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.checkpoints.tensors import Tensors
from visionbridge.errors import VisionBridgeError


class Tower(NamedTuple):
    model: Any
    """The base model in float32, with only the tower's submodules."""
    embedding: EmbeddingSample
    embedding_scale: float


def load_tower(checkpoint: Checkpoint, modules: Collection[str], adapter: Adapter | None = None) -> Tower:
    """`adapter` is applied only to the sample of the embedding table."""
    config, tensors = checkpoint.config(), Tensors(checkpoint)
    if hasattr(config, "quantization_config"):
        del config.quantization_config  # as a rule only the LLM is quantized; a quantized tower is refused below
    names = [name for name in tensors.shards if _within(name, modules)]
    state = tensors.read(names)
    if packed := [name for name, tensor in state.items() if tensor.element_size() == 1]:
        raise VisionBridgeError(f"The tower is quantized ({packed[0]}). Export from the checkpoint it was made from.")
    with checkpoint.reading("the tower"), _quiet():
        whole = _empty(config)
        model, report = _keeping(type(whole.base_model), lambda name: name in modules).from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=torch.float32,
            attn_implementation="sdpa",
            output_loading_info=True,
        )
    _refuse(checkpoint, "lacks", report["missing_keys"])
    _refuse(checkpoint, "has no place in its model for", report["unexpected_keys"])

    return Tower(model.eval(), embeddings.sample_stored(tensors, whole, state, adapter), embeddings.scale_of(whole))


def sample_embedding(checkpoint: Checkpoint, adapter: Adapter | None) -> tuple[EmbeddingSample, float]:
    """A few rows of an LLM's embedding table, and what it multiplies them by. Nothing else is read."""
    with checkpoint.reading("the language model"), _quiet():
        whole = _empty(checkpoint.config())
    return embeddings.sample_stored(Tensors(checkpoint), whole, (), adapter), embeddings.scale_of(whole)


def _empty(config: Any) -> Any:
    with torch.device("meta"):
        return _class_of(config)._from_config(copy.deepcopy(config))


def _class_of(config: Any) -> Any:
    for mapping in (
        transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
        transformers.MODEL_FOR_CAUSAL_LM_MAPPING,
        transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING,
    ):
        if type(config) in mapping:
            return mapping[type(config)]
    raise VisionBridgeError(f"A {config.model_type} model does not generate text.")


def copy_tower(model: Any, modules: Collection[str], adapter: Adapter | None = None) -> Tower:
    """What `load_tower` gives, from a loaded model, which is left as it is."""
    base = model.base_model
    dropped = {id(child): None for name, child in base.named_children() if name not in modules}
    tower = copy.deepcopy(base, dropped).to("cpu").float().eval()
    for module in tower.modules():
        if isinstance(getattr(module, "config", None), transformers.PreTrainedConfig):
            module.config._attn_implementation = "sdpa"
    return Tower(tower, embeddings.sample_loaded(model, adapter), embeddings.scale_of(model))


def load_llm(checkpoint: Checkpoint, tower_modules: Collection[str], dtype: Any) -> Any:
    """A model that generates from `inputs_embeds`: a vision-language model less its tower, or a plain LLM."""
    config = checkpoint.config()
    loader = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        loader = _keeping(whole, lambda name: name not in tower_modules)
    with _quiet():
        model, report = checkpoint.load(loader, "the language model", dtype=dtype, output_loading_info=True)
    _refuse(checkpoint, "lacks", report["missing_keys"])
    return model.eval()


def load_whole(checkpoint: Checkpoint, loader: Any, what: str, **options: Any) -> Any:
    """In float32. Only a pooling head may be missing."""
    with _quiet():
        model, report = checkpoint.load(loader, what, dtype=torch.float32, output_loading_info=True, **options)
    _refuse(checkpoint, "lacks", [name for name in report["missing_keys"] if not name.startswith("pooler.")])
    return model.eval()


def context_of(config: Any) -> int | None:
    """The most tokens that an LLM takes, if its config says."""
    text = config.get_text_config()
    length, rope = getattr(text, "max_position_embeddings", None), getattr(text, "rope_parameters", None) or {}
    if length and rope.get("rope_type") in ("dynamic", "linear", "yarn") and rope.get("factor"):
        length = max(length, int(rope.get("original_max_position_embeddings", length) * rope["factor"]))
    return length


def _within(tensor: str, modules: Collection[str]) -> bool:
    return tensor.removeprefix("model.").partition(".")[0] in modules


def _keeping(model_class: Any, keep: Callable[[str], bool]) -> Any:
    """A subclass that drops submodules while they are still empty, so that transformers loads only the rest."""

    def initialize(self: Any, config: Any) -> None:
        model_class.__init__(self, config)
        for name, _ in list(self.base_model.named_children()):
            if not keep(name):
                setattr(self.base_model, name, None)
                tied = self.all_tied_weights_keys
                for key in [key for key in tied if _within(key, [name])]:
                    del tied[key]

    # transformers finds a model's renamings of old checkpoints, and its source file, by these two names.
    return type(model_class.__name__, (model_class,), {"__init__": initialize, "__module__": model_class.__module__})


def _refuse(checkpoint: Checkpoint, problem: str, names: Collection[str]) -> None:
    if names:
        raise VisionBridgeError(f"{checkpoint.location} {problem} {len(names)} weights, such as {min(names)}.")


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
