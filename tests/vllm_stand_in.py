"""A stand-in for the parts of vLLM that the plugin touches. Its pixels come from transformers' own processors.

It proves our logic, and nothing about vLLM: `scripts/check-vllm` runs the real one.
"""

import copy
import os
import sys
from dataclasses import dataclass
from types import ModuleType
from types import SimpleNamespace as Namespace
from typing import Any

import numpy as np
import torch
from own import own_inputs
from support import pictures
from torch import nn
from videos import own_video_inputs

from visionbridge.integrations.vllm_plugin import reference, register

LANGUAGE = "language_model", "text_model"


class VLLMValidationError(ValueError):
    def __init__(self, message, parameter):
        super().__init__(message)


@dataclass(frozen=True)
class Factories:
    processor: Any


class Processor:
    def __init__(self, model_config):
        self.config, self.media, self.family = model_config, model_config.multimodal_config, model_config.family
        self.dummy_inputs = Namespace(get_dummy_text=lambda counts: "<image>")
        self.info = Namespace(
            get_hf_processor=lambda: self.family.processor,
            parse_mm_data=lambda data: data,
            supported_mm_limits=dict.fromkeys(["image", "video"] if self.config.takes_video else ["image"]),
            ctx=Namespace(get_mm_config=lambda: self.media),
        )

    def __call__(self, prompt, data, **settings):
        data = data if isinstance(data, dict) else {"image": data}
        return self.apply(
            Namespace(images=data.get("image"), videos=data.get("video"), hf_processor_mm_kwargs=settings)
        )

    def get_dummy_mm_inputs(self, counts):
        (image,) = pictures((600, 600))
        return self("", {"video": [(np.stack([image] * 2), None)]} if "video" in counts else [image])

    def apply(self, inputs):
        processor = copy.copy(self.family.processor)
        raw = {"do_rescale": False, "do_normalize": False} if self.media.mm_device_do_normalize else {}
        part = "video_processor" if inputs.videos else "image_processor"
        setattr(processor, part, copy.copy(getattr(processor, part)))
        settings = self.media.mm_processor_kwargs or {}
        vars(getattr(processor, part)).update(
            settings | settings.get("videos_kwargs", {}) if inputs.videos else settings, **raw
        )
        if inputs.videos:
            return self._apply_to_videos(processor, [frames for frames, _ in inputs.videos])
        each = [own_inputs(self.family.model, processor, "<image>", [image]) for image in inputs.images]
        counts = [int((one["input_ids"] == self.family.model.config.image_token_id).sum()) for one in each]
        return {
            "mm_kwargs": Namespace(get_data=lambda: self._fields(each)),
            "mm_placeholders": {"image": [Namespace(get_num_embeds=lambda n=n: n) for n in counts]},
        }

    def _apply_to_videos(self, processor, videos):
        each, config = [own_video_inputs(processor, frames) for frames in videos], self.config.hf_config
        is_internvl = config.model_type == "internvl"
        token = config.image_token_id if is_internvl else config.video_token_id
        counts = [int((one["input_ids"] == token).sum()) for one in each]
        values = [one["pixel_values" if is_internvl else "pixel_values_videos"] for one in each]
        values = [value.to(self.config.dtype) if value.is_floating_point() else value for value in values]
        frames = torch.tensor(list(map(len, videos)))
        if config.model_type == "llava_onevision":
            fields = {"pixel_values_videos": torch.cat(values) if len(frames.unique()) == 1 else [v[0] for v in values]}
        elif is_internvl:
            fields = {"pixel_values_videos": torch.cat(values), "video_num_patches": frames}
        elif config.model_type == "gemma4":
            fields = {
                "pixel_values_videos": torch.cat([value.flatten(0, -3) for value in values]),
                "pixel_position_ids_videos": torch.cat([one["video_position_ids"].flatten(0, -3) for one in each]),
                "video_frame_counts": frames,
            }
        else:
            grids = torch.cat([one["video_grid_thw"] for one in each])
            fields = {"pixel_values_videos": torch.cat(values), "video_grid_thw": grids}
        return {
            "mm_kwargs": Namespace(get_data=lambda: fields),
            "mm_placeholders": {"video": [Namespace(get_num_embeds=lambda n=n: n) for n in counts]},
        }

    def _fields(self, each):
        """Named and batched as vLLM does: in one tensor where that is possible, and otherwise in a list."""
        kind, dtype = self.config.hf_config.model_type, self.config.dtype
        values = [one["pixel_values"] for one in each]
        values = [value.to(dtype) if value.is_floating_point() else value for value in values]

        def joined(name):
            return torch.cat([one[name] for one in each])

        if kind.startswith("qwen"):
            return {"pixel_values": torch.cat(values), "image_grid_thw": joined("image_grid_thw")}
        if kind in ("idefics3", "smolvlm", "gemma3", "internvl"):
            tiles = [value.flatten(0, -4) for value in values]
            counts = "image_num_patches" if kind == "internvl" else "num_patches"
            return {"pixel_values": torch.cat(tiles), counts: torch.tensor(list(map(len, tiles)))}
        if kind in ("llava_next", "llava_onevision"):  # the images of one request are padded to the same tiles
            padded = nn.utils.rnn.pad_sequence([value[0] for value in values], batch_first=True)
            return {"pixel_values": padded, "image_sizes": joined("image_sizes")}
        is_even = len({value.shape for value in values}) == 1
        fields = {"pixel_values": torch.cat(values) if is_even else [value[0] for value in values]}
        return fields | ({"pixel_position_ids": joined("image_position_ids")} if kind == "gemma4" else {})


class StockModel(nn.Module):
    _processor_factory = Factories(Processor)

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        base, owner = vllm_config.model_config.family.model.base_model, self
        if base.config.model_type in ("idefics3", "smolvlm"):
            owner = self.model = nn.Module()
        for name, part in [*base.named_children(), *base.named_parameters(recurse=False)]:
            setattr(owner, name, nn.Linear(1, 1) if name in LANGUAGE else copy.deepcopy(part))

    def embed_multimodal(self, **fields):
        return "vLLM's own"


class Vllm:
    """`start` does what `vllm serve` does: it loads plugins, makes a configuration, and builds the model."""

    def __init__(self, patch, in_subprocess=False):
        self.patch, self.is_first_stage, self.rank = patch, True, 0
        self.registry = Namespace(resolve_model_cls=lambda names, model_config: (model_config.stock_class, names[0]))
        self.EngineArgs = type("EngineArgs", (Namespace,), {"create_engine_config": _create_engine_config})
        modules = {
            "vllm": {"__version__": "9.9"},
            "vllm.engine.arg_utils": {"EngineArgs": self.EngineArgs},
            "vllm.exceptions": {"VLLMValidationError": VLLMValidationError},
            "vllm.model_executor.models": {"ModelRegistry": self.registry},
            "vllm.model_executor.model_loader": {"get_model_architecture": self._resolve},
            "vllm.multimodal": {"MULTIMODAL_REGISTRY": Namespace(create_processor=self._create_processor)},
            "vllm.distributed": {
                "get_pp_group": lambda: Namespace(is_first_rank=self.is_first_stage),
                "get_tensor_model_parallel_rank": lambda: self.rank,
            },
        }
        for name, contents in modules.items():
            patch.setitem(sys.modules, name, ModuleType(name))
            vars(sys.modules[name]).update(contents)
        for name in {"BUNDLE", "BACKEND", "PRECISION", "COMPARE_TOWER"}:
            patch.delenv(f"VISIONBRIDGE_{name}", raising=False)
        if not in_subprocess:  # which takes seconds to import transformers
            patch.setattr(reference, "in_subprocess", reference.embeddings)

    def start(self, family, bundle=None, settings=None, **variables):
        """`settings` are attributes of the configuration, by their dotted names."""
        for name, value in {"bundle": os.fspath(bundle or family.bundle), **variables}.items():
            self.patch.setenv(f"VISIONBRIDGE_{name.upper()}", value)
        register()
        settings = dict(settings or {})
        arguments = self.EngineArgs(family=family, settings=settings, additional_config={})
        arguments.limit_mm_per_prompt = settings.pop("limits", {})
        self.config = arguments.create_engine_config()
        self.processor = self._create_processor(self.config.model_config)
        torch.set_default_dtype(self.config.model_config.dtype)
        try:
            self.model = self._resolve(self.config.model_config)[0](vllm_config=self.config)
        finally:
            torch.set_default_dtype(torch.float32)
        return self.model

    def embed(self, images):
        return self.model.embed_multimodal(**self.processor("", images)["mm_kwargs"].get_data())

    def embed_videos(self, videos):
        return self.embed({"video": [(frames, None) for frames in videos]})

    def _resolve(self, model_config):
        return self.registry.resolve_model_cls(["any"], model_config=model_config)

    def _create_processor(self, model_config):
        return self._resolve(model_config)[0]._processor_factory.processor(model_config)


def stock_class(name, module="vllm.models", **members):
    return type(name, (StockModel,), {"__module__": module, **members})


def _create_engine_config(arguments):
    family = arguments.family
    media = Namespace(
        get_limit_per_prompt=lambda kind: arguments.limit_mm_per_prompt.get(kind, 999),
        is_multimodal_pruning_enabled=lambda: False,
        mm_device_do_normalize=False,
        mm_processor_kwargs=None,
    )
    model_config = Namespace(
        family=family,
        takes_video=family.model.config.model_type.startswith(("qwen", "llava_onevision", "internvl", "gemma4")),
        stock_class=stock_class(type(family.model).__name__.replace("InternVL", "InternS1")),
        model=str(family.checkpoint),
        revision=None,
        dtype=torch.float32,
        hf_config=family.model.config,
        hf_overrides={},
        hf_config_path=None,
        multimodal_config=media,
    )
    config = Namespace(
        model_config=model_config,
        additional_config=arguments.additional_config,
        compilation_config=Namespace(cudagraph_mm_encoder=False),
        parallel_config=Namespace(use_ray=False, data_parallel_backend="mp"),
        lora_config=None,
        ec_transfer_config=None,
        weight_transfer_config=None,
    )
    owners = {"": config, "model": model_config, "media": media, **vars(config)}
    for path, value in arguments.settings.items():
        owner, _, name = path.rpartition(".")
        assert hasattr(owners[owner], name)
        setattr(owners[owner], name, value)
    return config
