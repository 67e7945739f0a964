"""The model families that can be exported, one to a file. Other packages add theirs by an entry point."""

import pkgutil
from difflib import get_close_matches
from functools import cache
from importlib import import_module
from importlib.metadata import entry_points

from visionbridge.errors import VisionBridgeError, summary
from visionbridge.export.families.base import Family

__all__ = ["Family", "find_family", "model_types", "register_family"]
_registered: list[Family] = []


def register_family(family: Family) -> None:
    """Make a family known to this process. It takes precedence over any other for the same models.

    Args:
        family: It is not checked until a model of one of its `model_types` is exported.
    """
    _registered.insert(0, family)


@cache
def _installed() -> list[Family]:
    families = []
    for entry in entry_points(group="visionbridge.families"):
        try:
            families.append(entry.load())
        except Exception as error:  # another package's code
            raise VisionBridgeError(f"The family {entry.value} cannot be loaded: {summary(error)}") from error
    modules = [import_module(f"{__name__}.{module.name}") for module in pkgutil.iter_modules(__path__)]
    return families + [value for module in modules for name, value in vars(module).items() if name.endswith("FAMILY")]


def model_types() -> list[str]:
    """Every `model_type` that can be exported."""
    return sorted({name for family in (*_registered, *_installed()) for name in family.model_types})


def find_family(model_type: str, encoder: str | None = None) -> Family:
    """`encoder` is the `model_type` of the vision config. Without it, any family of the model type will do."""
    families = [family for family in (*_registered, *_installed()) if model_type in family.model_types]
    if not families:
        near = get_close_matches(str(model_type), model_types(), cutoff=0.7)
        raise VisionBridgeError(
            f"The model type {model_type!r} is not supported. "
            + f"Similar types that are: {', '.join(near)}. " * bool(near)
            + "Use a conversion to one of the types in docs/families.md, which also says how to add one. Or, if the "
            "tower is a plain encoder and a projector, name its parts with --encoder, --projector and --llm."
        )
    for family in families:
        if encoder is None or not family.encoders or encoder in family.encoders:
            return family
    supported = ", ".join(name for family in families for name in family.encoders)
    raise VisionBridgeError(f"A {model_type} model with a {encoder} tower is not supported. Supported: {supported}.")
