"""The two places where the plugin enters vLLM: where it finds a model's class, and where it makes its configuration.

`ModelRegistry.register_model` is not used. vLLM caches what it learns of a registered class by the hash of that
class's own file, so after an upgrade of vLLM it would go on using what it had learnt of the old base class.
"""

from collections.abc import Callable
from dataclasses import asdict
from functools import wraps
from typing import Any

from visionbridge.integrations.vllm_plugin.compatibility import using_vllm
from visionbridge.integrations.vllm_plugin.model import with_our_tower
from visionbridge.integrations.vllm_plugin.refusals import refuse_bypasses
from visionbridge.integrations.vllm_plugin.settings import Settings


def install() -> None:
    """It opens no bundle and imports no model, so it does not start CUDA in a process that will fork."""
    settings = Settings.from_environment()
    with using_vllm():
        from vllm.engine.arg_utils import EngineArgs
        from vllm.model_executor.models import ModelRegistry

        ModelRegistry.resolve_model_cls = _substituting(ModelRegistry.resolve_model_cls, settings)
        EngineArgs.create_engine_config = _checking(EngineArgs.create_engine_config, settings)


def _substituting(resolve: Callable[..., Any], settings: Settings) -> Callable[..., Any]:
    @wraps(resolve)
    def resolve_model_cls(*arguments: Any, **options: Any) -> tuple[type, str]:
        model_class, architecture = resolve(*arguments, **options)
        with using_vllm():
            return with_our_tower(model_class, settings), architecture

    return resolve_model_cls


def _checking(create: Callable[..., Any], settings: Settings) -> Callable[..., Any]:
    @wraps(create)
    def create_engine_config(engine_args: Any, *arguments: Any, **options: Any) -> Any:
        with using_vllm():
            # This is a part of the key of vLLM's compile cache, so a stock server's entries and ours are kept apart.
            engine_args.additional_config = {**engine_args.additional_config, "visionbridge": asdict(settings)}
        config = create(engine_args, *arguments, **options)
        with using_vllm():
            refuse_bypasses(config)
        return config

    return create_engine_config
