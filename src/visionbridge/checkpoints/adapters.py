"""Has PEFT merge an adapter into a model. The half of the model that is not needed stays on the meta device."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoTokenizer, PreTrainedModel

from visionbridge.checkpoints.adapter_names import PREFIX, fit, in_todays_form
from visionbridge.checkpoints.locating import ADAPTER_CONFIG, Checkpoint
from visionbridge.checkpoints.names import aliases
from visionbridge.checkpoints.weights import read_weights
from visionbridge.errors import UnavailableError, VisionBridgeError, summary

# These change the base weights as training starts, at random or from data, so loading cannot repeat them.
_UNREPEATABLE = "pissa_niter", "corda", "loftq", "lora_ga"


@dataclass(frozen=True)
class Adapter:
    source: Checkpoint
    config: Any
    """PEFT's."""
    weights: Mapping[str, Tensor]
    name_in_model: Callable[[str], str | None] = str
    """Gives None for a key that is not meant for the model at hand."""

    @classmethod
    def read(cls, source: Checkpoint) -> "Adapter":
        try:
            from peft import PeftConfig
        except ImportError as error:
            raise UnavailableError("An adapter needs peft. Run: pip install 'visionbridge[export]'") from error

        path = source.file(ADAPTER_CONFIG)
        file = source.file("adapter_model.safetensors") or source.file("adapter_model.bin")
        if path is None or file is None:
            raise VisionBridgeError(f"{source.location} is not a PEFT adapter: it has no adapter_model.safetensors.")
        with source.reading(ADAPTER_CONFIG):
            config: Any = PeftConfig.from_pretrained(str(path.parent))
        if config.is_prompt_learning or config.is_adaption_prompt:
            raise VisionBridgeError(
                f"The adapter's peft_type={config.peft_type.value!r} changes no weight, so it cannot be merged. "
                "Export its base model, and load the adapter into the LLM with PEFT."
            )
        if (start := str(getattr(config, "init_lora_weights", ""))).lower().startswith(_UNREPEATABLE):
            raise VisionBridgeError(
                f"The adapter's init_lora_weights={start!r} changed the base weights in a way that loading cannot "
                "repeat. Merge it where it was trained, with PEFT's merge_and_unload, and export the result."
            )
        rest = source.file("non_lora_trainables.bin")  # where LLaVA keeps its fine-tuned projector
        return cls(source, config, in_todays_form(read_weights(file) | (read_weights(rest) if rest else {})))

    def changes(self, module: str) -> bool:
        """Whether it has weights for a module whose name ends as this one's does."""
        return any(f".{module.rpartition('.')[2]}." in f".{key}" for key in self.weights)

    @torch.no_grad()
    def merge(self, model: nn.Module) -> None:
        """In place.

        Merging would round a quantized model's weights again, so such a model keeps PEFT's layers instead.
        """
        if not any(map(self.name_in_model, self.weights)):
            return
        # PEFT warns of each weight on the meta device, and draws initial values that are then replaced.
        with warnings.catch_warnings(action="ignore"), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)
            try:
                adapted = self._load(model)
                if not getattr(model, "is_quantized", False):
                    _untie_targets(model)
                    adapted.merge_and_unload()
            except VisionBridgeError as error:
                raise VisionBridgeError(f"Cannot merge the adapter {self.source.location}: {error}") from error
            except Exception as error:  # PEFT raises every kind
                cause = summary(error, -1 if "size mismatch" in str(error) else 0).rstrip(".")
                raise VisionBridgeError(
                    f"Cannot merge the adapter {self.source.location}: {cause}. Check that this is its base model, "
                    "or export the result of PEFT's merge_and_unload."
                ) from error
        model.eval()

    def _load(self, model: nn.Module) -> Any:
        import peft

        config, weights = fit(self.config, self.weights, model, self.name_in_model)
        if isinstance(model, PreTrainedModel) and model.can_generate():
            self._resize_table(model, weights)
        adapted = peft.PeftModel(model, config)
        result: Any = peft.set_peft_model_state_dict(adapted, weights)
        own = peft.PEFT_TYPE_TO_TUNER_MAPPING[config.peft_type].prefix
        trained = {name for name, _ in adapted.named_parameters() if f".{own}" in name}
        if lacking := trained.intersection(result.missing_keys):
            raise VisionBridgeError(f"it lacks {len(lacking)} weights, such as {min(lacking)}. Save it again.")
        # The trained tokens of a tied head may have been saved again under its name.
        if surplus := [key for key in result.unexpected_keys if ".token_adapter." not in key]:
            raise VisionBridgeError(f"its config has no place for {len(surplus)} weights, such as {min(surplus)}.")
        return adapted

    def _resize_table(self, model: PreTrainedModel, weights: Mapping[str, Tensor]) -> None:
        """Resize the embedding table to its size in training: that of the saved table, or else of the adapter's own
        tokenizer.
        """
        table = model.get_input_embeddings()
        size = len(table.weight)
        ends = [name for name, module in model.named_modules() if module in (table, model.get_output_embeddings())]
        axes = {"weight": 0, "base_layer.weight": 0, "token_adapter.base_layer.weight": 0}
        axes |= {"lora_B.weight": 0, "lora_embedding_A": 1}
        keys = {f"{PREFIX}{name}.{part}": axis for name in ends for part, axis in axes.items()}
        if saved := [weights[key].shape[axis] for key, axis in keys.items() if key in weights]:
            wanted = saved[0]
        elif self.source.has_tokenizer:
            # Idefics keeps the embeddings of its added tokens in a second table.
            words = len(self.source.load(AutoTokenizer, "the tokenizer")) - getattr(
                table, "num_additional_embeddings", 0
            )
            wanted = max(size, words)
        else:
            wanted = size
        if wanted != size:
            whole = not any(weight.is_meta for weight in model.get_decoder().parameters())
            model.resize_token_embeddings(wanted, mean_resizing=whole)


def _untie_targets(model: nn.Module) -> None:
    """An adapter on a table does not change the head that is tied to it, but merging into their one weight would."""
    from peft.tuners.tuners_utils import BaseTunerLayer

    layers: list[Any] = [module.get_base_layer() for module in model.modules() if isinstance(module, BaseTunerLayer)]
    tables = {id(module.weight) for module in model.modules() if isinstance(module, nn.Embedding)}
    for layer in layers:
        if id(getattr(layer, "weight", None)) in tables and len(aliases(model, layer.weight)) > 1:
            layer.weight = nn.Parameter(layer.weight.clone())
