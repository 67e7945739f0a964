"""What today's transformers calls the tensors that an earlier release, or a model's publisher, saved."""

from collections.abc import Callable

from torch import Tensor
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key


def renamer(model: PreTrainedModel) -> Callable[[str], str]:
    """From a tensor's name in a file to the name under which `from_pretrained` would load it into `model`."""
    conversions, state = get_model_conversion_mapping(model), model.state_dict()
    steps = [[step for step in conversions if isinstance(step, kind)] for kind in (WeightRenaming, WeightConverter)]

    def rename(stored: str) -> str:
        name: str = rename_source_key(stored, *steps, model.base_model_prefix, state)[0]
        return stored if name not in state and stored in state else name

    return rename


def top_module(model: PreTrainedModel, name: str) -> str:
    """The submodule or parameter of the model's base model that the tensor of this name belongs to."""
    return name.removeprefix(f"{model.base_model_prefix}.").partition(".")[0]


def aliases(model: PreTrainedModel, weight: Tensor) -> list[str]:
    """Every name of a parameter. One that is tied has several."""
    return [name for name, other in model.named_parameters(remove_duplicate=False) if other is weight]
