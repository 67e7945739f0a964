"""Loads the tower without the LLM, or the LLM without the tower."""

import copy
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
import transformers

from visionbridge.bundle.probes import EmbeddingSample
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.checkpoints.tensors import Tensors
from visionbridge.errors import VisionBridgeError

_SAMPLED_ROWS = 16


def load_tower(checkpoint: Checkpoint, modules: Collection[str]) -> tuple[Any, EmbeddingSample]:
    """The base model in float32, with only the named submodules; and a few rows of the LLM's embedding table."""
    config, tensors = checkpoint.config(), Tensors(checkpoint)
    if hasattr(config, "quantization_config"):
        del config.quantization_config  # as a rule only the LLM is quantized; a quantized tower is refused below
    names = [name for name in tensors.shards if _within(name, modules)]
    state = tensors.read(names)
    if packed := [name for name, tensor in state.items() if tensor.element_size() == 1]:
        raise VisionBridgeError(f"The tower is quantized ({packed[0]}). Export from the checkpoint it was made from.")
    base = transformers.MODEL_MAPPING[type(config)]
    with checkpoint.reading("the tower"), _quiet():
        model, report = _keeping(base, lambda name: name in modules).from_pretrained(
            None,
            config=config,
            state_dict=state,
            dtype=torch.float32,
            attn_implementation="sdpa",
            output_loading_info=True,
        )
        with torch.device("meta"):
            whole = base(copy.deepcopy(config))
    _refuse(checkpoint, "lacks", report["missing_keys"])
    _refuse(checkpoint, "has no place in its model for", report["unexpected_keys"])

    table = whole.get_input_embeddings()
    leaf = next(name for name, module in whole.named_modules() if module is table).rpartition(".")[2]
    stored = [name for name in tensors.shards if name.endswith(f".{leaf}.weight") and name not in state]
    _refuse(checkpoint, "lacks", [] if stored else [f"{leaf}.weight"])
    ids = _sampled_ids(table.num_embeddings)
    return model.eval(), EmbeddingSample(ids, tensors.read_rows(stored[0], ids.tolist()).float().numpy())


def copy_tower(model: Any, modules: Collection[str]) -> tuple[Any, EmbeddingSample]:
    """What `load_tower` gives, from a loaded model, which is left as it is."""
    base = model.base_model
    dropped = {id(child): None for name, child in base.named_children() if name not in modules}
    tower = copy.deepcopy(base, dropped).to("cpu").float().eval()
    for module in tower.modules():
        if isinstance(getattr(module, "config", None), transformers.PreTrainedConfig):
            module.config._attn_implementation = "sdpa"
    table = model.get_input_embeddings().weight
    ids = _sampled_ids(len(table))
    return tower, EmbeddingSample(ids, table.detach()[ids.tolist()].float().cpu().numpy())


def load_llm(checkpoint: Checkpoint, tower_modules: Collection[str], dtype: Any) -> Any:
    """A model that generates from `inputs_embeds`: a vision-language model less its tower, or a plain LLM."""
    config = checkpoint.config()
    loader = transformers.AutoModelForCausalLM
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        whole = transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING[type(config)]
        loader = _keeping(whole, lambda name: name not in tower_modules)
    with _quiet():
        model, report = checkpoint.load(loader, "the language model", dtype=dtype, output_loading_info=True)
    _refuse(checkpoint, "lacks", report["missing_keys"])
    return model.eval()


def _within(tensor: str, modules: Collection[str]) -> bool:
    return tensor.removeprefix("model.").partition(".")[0] in modules


def _keeping(model_class: Any, keep: Callable[[str], bool]) -> Any:
    """A subclass that drops submodules while they are still empty, so that transformers loads only the rest."""

    def initialize(self: Any, config: Any) -> None:
        model_class.__init__(self, config)
        for name, _ in list(self.base_model.named_children()):
            if not keep(name):
                setattr(self.base_model, name, None)

    # transformers finds a model's renamings of old checkpoints, and its source file, by these two names.
    return type(model_class.__name__, (model_class,), {"__init__": initialize, "__module__": model_class.__module__})


def _sampled_ids(vocabulary: int) -> np.ndarray:
    # Not from the ends, where untrained special tokens are, and where a fine-tune may add or drop entries.
    return np.unique(np.linspace(vocabulary // 50, vocabulary // 4, _SAMPLED_ROWS).astype(np.int64))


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
