"""Settings of vLLM under which the bundle's tower would be bypassed, or would give the wrong embeddings."""

import os
from typing import Any

from visionbridge.errors import VisionBridgeError
from visionbridge.integrations.vllm_plugin import BUNDLE_VARIABLE
from visionbridge.integrations.vllm_plugin.families import REFUSED
from visionbridge.integrations.vllm_plugin.model import BundleTowerModel

_NOT_COVERED = (
    "It needs vLLM's own implementation (--model-impl vllm) of a family in docs/vllm.md, and not vLLM's "
    "transformers backend."
)


def refuse_bypasses(config: Any) -> None:
    """`config` is the engine's `VllmConfig`. Raises with every cause that applies."""
    from vllm.model_executor.model_loader import get_model_architecture

    model_class, _ = get_model_architecture(config.model_config)
    if not issubclass(model_class, BundleTowerModel):
        cause = REFUSED.get(model_class.__name__, _NOT_COVERED)
        raise VisionBridgeError(
            f"{BUNDLE_VARIABLE} is set, but vLLM would run {model_class.__module__}.{model_class.__name__}, whose "
            f"tower the plugin cannot replace. {cause} Unset the variable to serve with vLLM's own tower."
        )
    if model_class.visionbridge_needs_rust:
        raise VisionBridgeError(
            f"This vLLM makes the pixels of {model_class.__name__} only in its Rust frontend, where the plugin cannot "
            f"check them. Unset {BUNDLE_VARIABLE} to serve with vLLM's own tower."
        )
    if causes := [cause for cause, applies in _causes(config).items() if applies]:
        raise VisionBridgeError(f"{BUNDLE_VARIABLE} cannot be used with these settings. {' '.join(causes)}")


def _causes(config: Any) -> dict[str, bool]:
    media, parallel = config.model_config.multimodal_config, config.parallel_config
    lora, transfer = config.lora_config, config.ec_transfer_config
    return {
        "Images are turned off, by --language-model-only or --limit-mm-per-prompt.": (
            media.get_limit_per_prompt("image") == 0
        ),
        "--video-pruning-rate is applied beside vLLM's own tower, which the plugin replaces: remove it.": (
            media.is_multimodal_pruning_enabled()
        ),
        "cudagraph_mm_encoder captures vLLM's own tower: turn it off, since the bundle's has its own CUDA graphs.": (
            config.compilation_config.cudagraph_mm_encoder
        ),
        "--enable-tower-connector-lora cannot apply LoRA to a bundle: merge the adapter, and export that model.": (
            lora is not None and lora.enable_tower_connector_lora
        ),
        "--weight-transfer-config would update the model's weights and not the bundle's.": (
            config.weight_transfer_config is not None
        ),
        "An ec_consumer gets its embeddings from another server: set the variable on the ec_producer.": (
            transfer is not None and transfer.is_ec_consumer and not transfer.is_ec_producer
        ),
        "The Rust frontend makes pixels that the plugin cannot check: unset VLLM_USE_RUST_FRONTEND.": (
            os.environ.get("VLLM_USE_RUST_FRONTEND", "0") not in ("", "0")
        ),
        "Ray's workers may lack the plugin or its variables: use the mp backend.": (
            parallel.use_ray or parallel.data_parallel_backend == "ray"
        ),
    }
