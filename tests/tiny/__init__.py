"""A tiny model of each family, from transformers' own config and processor classes, with random weights.

Each has its real checkpoint's sub-models and tied tables, and weights that are exact in that checkpoint's dtype.
`published.save` writes it as that checkpoint is stored. Every file here is found by itself. It may have `RECIPES`, by
the names that the tests show, and `CALLS`, by model type.
"""

import pkgutil
from functools import partial
from importlib import import_module

import pytest
import torch
import transformers
from packaging.version import Version

from tiny.recipe import CELLS, ENCODER, HIDDEN, QWEN3, SQUARE

__all__ = ["CALLS", "CELLS", "ENCODER", "HIDDEN", "MODELS", "QWEN3", "RECIPES", "SQUARE"]
_HAS_EVERY_FAMILY = Version("5.27")
_MODULES = [import_module(f"tiny.{module.name}") for module in pkgutil.iter_modules(__path__)]
RECIPES = {name: recipe for module in _MODULES for name, recipe in getattr(module, "RECIPES", {}).items()}
CALLS = {name: calls for module in _MODULES for name, calls in getattr(module, "CALLS", {}).items()}


@torch.no_grad()
def _as_published(name):
    try:
        model, processor = RECIPES[name].build()
    except AttributeError as error:
        if error.obj is transformers and Version(transformers.__version__) < _HAS_EVERY_FAMILY:
            pytest.skip(f"this transformers has no {error.name}")
        raise
    norm, head = getattr(model.get_decoder(), "norm", None), model.get_output_embeddings()
    if norm is not None and head is not None and head.weight is model.get_input_embeddings().weight:
        # A random model with a tied head is certain that each token repeats, which hides faults. Mixed signs end that.
        offset = (norm(torch.ones(HIDDEN)) - norm.weight).round()
        norm.weight.copy_(torch.tensor([0.3, -0.3]).repeat(HIDDEN // 2) - offset)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.copy_(tensor.to(RECIPES[name].storage.dtype))
    return model, processor


MODELS = {name: partial(_as_published, name) for name in RECIPES}
