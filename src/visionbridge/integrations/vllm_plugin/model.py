"""Subclasses of vLLM's models, in which a bundle's tower stands where their own was."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn

from visionbridge.errors import VisionBridgeError
from visionbridge.geometry.rule import too_thin
from visionbridge.integrations.vllm_plugin.compatibility import using_vllm
from visionbridge.integrations.vllm_plugin.families import FAMILIES, Family, family_of
from visionbridge.integrations.vllm_plugin.settings import Settings
from visionbridge.integrations.vllm_plugin.startup import start_tower


class ReplacedModule(nn.Module):
    """Stands for a module of vLLM's tower. It has no weights, but keeps the settings that vLLM reads from it."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        vars(self).update(_replaced=module.to("meta"), _seen=set())  # not as a submodule

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("_replaced"), name)

    def forward(self, *arguments: Any, **options: Any) -> Tensor:
        raise VisionBridgeError("vLLM called its own tower, which the visionbridge plugin has replaced.")

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        """vLLM offers it the checkpoint's tensors, which it drops. One that comes again is an update."""
        for name, tensor in weights:
            key = name, getattr(tensor, "shard_id", None)  # vLLM gives the parts of a fused layer one name
            if key in self._seen:
                raise VisionBridgeError("The tower's weights cannot be updated, since a bundle holds them. Restart.")
            self._seen.add(key)
        return set()


class BundleTowerModel:
    """It comes before one of vLLM's model classes, and changes only how pixels become embeddings."""

    visionbridge_settings: Settings
    visionbridge_class: str
    """The name of vLLM's class. vLLM renames a subclass that it makes for pooling."""
    visionbridge_needs_rust: bool
    """Only vLLM's Rust frontend can make this model's pixels."""

    def __init__(self, *, vllm_config: Any, prefix: str = "") -> None:
        super().__init__(vllm_config=vllm_config, prefix=prefix)  # type: ignore[call-arg]
        with using_vllm():
            from vllm.distributed import get_pp_group

            if not get_pp_group().is_first_rank:  # only the first stage of a pipeline sees images
                return
            model_config, model = vllm_config.model_config, self
            assert isinstance(model, nn.Module)
            family = family_of(self.visionbridge_class, model_config.hf_config)
            # vLLM builds a model with its own device as the default one.
            self.visionbridge_like = torch.empty(0, dtype=model_config.dtype)
            self.visionbridge_tower = start_tower(
                self.visionbridge_settings, family, model_config, self.visionbridge_like.device
            )
            owner = model.get_submodule(family.owner)
            for name in family.modules or self.visionbridge_tower.encoder.manifest.source.tower_modules:
                if isinstance(module := getattr(owner, name), nn.Module):  # a lone parameter is small, and stays
                    setattr(owner, name, ReplacedModule(module))

    def embed_multimodal(self, **fields: Any) -> Any:
        """vLLM passes one kind of input at a time. Audio, and embeddings that a client sent, stay its own work."""
        for kind, name in FAMILIES[self.visionbridge_class].pixel_fields.items():
            if fields.get(name) is not None:
                return self.visionbridge_tower.embed(kind, fields, self.visionbridge_like)
        return super().embed_multimodal(**fields)  # type: ignore[misc]


class LoadingByName(BundleTowerModel):
    """For a class of vLLM that would not offer a module its tensors. They are taken out before it sees them."""

    def load_weights(self, weights: Iterable[tuple[str, Tensor]]) -> set[str]:
        def others() -> Iterator[tuple[str, Tensor]]:
            for name, tensor in weights:
                if isinstance(module := getattr(self, name.partition(".")[0], None), ReplacedModule):
                    module.load_weights([(name, tensor)])
                else:
                    yield name, tensor

        return super().load_weights(others())  # type: ignore[misc]


@cache
def with_our_tower(model_class: Any, settings: Settings) -> Any:
    """Any class that the plugin does not cover is returned as it is. That includes every language model."""
    name = model_class.__name__
    if name not in FAMILIES or not model_class.__module__.startswith("vllm."):
        return model_class
    if not hasattr(model_class, "embed_multimodal"):
        raise AttributeError(f"{name} has no embed_multimodal")
    factories, family = model_class._processor_factory, FAMILIES[name]
    members = {
        "__module__": __name__,
        "visionbridge_settings": settings,
        "visionbridge_class": name,
        "visionbridge_needs_rust": getattr(factories.processor, "requires_rust_frontend", False),
        "_processor_factory": replace(factories, processor=partial(_with_checks, family, factories.processor)),
    }
    return type(model_class)(name, (LoadingByName if family.loads_by_name else BundleTowerModel, model_class), members)


def _with_checks(family: Family, build: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """vLLM's processor, but it refuses a request's own `mm_processor_kwargs`, with HTTP 400.

    They could change the normalization, which would be wrong, or make an image too large for the engine, and an error
    in the tower stops the whole server. An image that is too thin is refused for the same reason.
    """
    from vllm.exceptions import VLLMValidationError

    processor = build(*arguments, **options)
    apply, own = processor.apply, processor.info.ctx.get_mm_config().mm_processor_kwargs or {}

    def checked(inputs: Any, *arguments: Any, **options: Any) -> Any:
        if changed := [name for name, value in inputs.hf_processor_mm_kwargs.items() if own.get(name) != value]:
            raise VLLMValidationError(
                f"With the visionbridge plugin, a request cannot set {', '.join(changed)}. Start the server with "
                "--mm-processor-kwargs instead.",
                parameter="mm_processor_kwargs",
            )
        if limit := family.ratio_limit:
            for size in _sizes(inputs.mm_data_items):
                if max(size) > limit * min(size):
                    cause = too_thin(*size, f"which takes proportions of up to {limit} to 1")
                    raise VLLMValidationError(str(cause), parameter="messages")
        return apply(inputs, *arguments, **options)

    processor.apply = checked
    return processor


def _sizes(items: Any) -> Iterator[tuple[int, int]]:
    """The width and the height of each image and video in a request, but for embeddings and what vLLM has cached."""
    for kind, method in ("image", "get_image_size"), ("video", "get_frame_size"):
        if size_of := getattr(items.get(kind), method, None):
            yield from (size_of(index) for index, item in enumerate(items[kind].get_all()) if item is not None)
