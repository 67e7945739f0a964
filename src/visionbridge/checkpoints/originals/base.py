"""What the layouts share: renaming tensors as they are read, loading the LLM, and refusing a setting."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from transformers import GenerationConfig, PreTrainedConfig, PreTrainedModel, ProcessorMixin

from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.checkpoints.tensors import Place, places_in, read_tensors
from visionbridge.errors import VisionBridgeError, shortened

LLM = "language_model."
"""How the names of the LLM's tensors start, once they are converted."""


@dataclass(frozen=True)
class Original(Checkpoint, ABC):
    """Its config, tensors and processor are those of the transformers model that gives its authors' results."""

    @abstractmethod
    def _config(self) -> PreTrainedConfig: ...

    @abstractmethod
    def _processor(self, words: Checkpoint) -> ProcessorMixin: ...

    @abstractmethod
    def _converted(self, stored: dict[str, Place]) -> dict[str, Place]:
        """Its own files' tensors, under the names that transformers would have saved them with."""

    @cached_property
    def saved(self) -> dict[str, Any]:
        """Its config.json."""
        return self.settings()

    @property
    def parts(self) -> dict[str, Checkpoint]:
        """Other checkpoints that it needs, by their roles."""
        return {}

    def config(self) -> PreTrainedConfig:
        with self.reading("config.json"):
            return self._config()

    def model_type(self) -> str:
        return self.config().model_type

    def processor(self, adapter: Checkpoint | None = None) -> ProcessorMixin:
        """An adapter's tokenizer is preferred, since it may have added tokens."""
        with self.reading("the processor"):
            return self._processor(adapter if adapter is not None and adapter.has_tokenizer else self)

    def places(self, stored: dict[str, Place]) -> dict[str, Place]:
        return self._converted(stored)

    def load(self, loader: Any, what: str, **options: Any) -> Any:
        """A model is loaded for its LLM, and is not given the encoder's weights. Those are read with `Tensors`."""
        if not issubclass(loader, PreTrainedModel):
            return super().load(loader, what, **options)
        config, places = options.pop("config", None) or self.config(), self._converted(places_in(self))
        with self.reading(what):
            state = read_tensors(
                {name: place for name, place in places.items() if not name.startswith("vision_tower.")}
            )
            loaded = loader.from_pretrained(None, config=config, state_dict=state, **options)
            if settings := self._generation_settings():
                model = loaded[0] if options.get("output_loading_info") else loaded
                model.generation_config = GenerationConfig.from_dict(settings)
        return loaded

    def _generation_settings(self) -> dict[str, Any]:
        # LLaVA's `max_length` is its context, and transformers would warn of it at each answer.
        return without(self.read_json("generation_config.json"), ("max_length",))

    def _require(
        self, settings: Mapping[str, Any], name: str, *allowed: Any, default: Any = None, fix: str = ""
    ) -> Any:
        """The setting's value. `default` is what the authors' code takes where there is none."""
        if (value := settings.get(name, default)) not in allowed:
            wanted = " or ".join(map(repr, allowed))
            raise VisionBridgeError(
                f"{self.location} has {name}={shortened(value)} in its config.json, which is not supported: it must be "
                f"{wanted}. {fix}".strip()
            )
        return value

    def _renamed(self, stored: Mapping[str, Place], rules: Mapping[str, str]) -> dict[str, Place]:
        """Each by the first pattern that matches the start of its name. No tensor may go without one."""
        places = {}
        for name, place in stored.items():
            if (pattern := next((pattern for pattern in rules if re.match(pattern, name)), None)) is None:
                raise VisionBridgeError(
                    f"{self.location} has the weight {name}, which is of a part that is not supported. It was saved "
                    "by another code base, or with an adapter in it that must first be merged."
                )
            places[re.sub(pattern, rules[pattern], name, count=1)] = place
        return places


def without(settings: Mapping[str, Any], names: Collection[str]) -> dict[str, Any]:
    return {name: value for name, value in settings.items() if name not in names}
