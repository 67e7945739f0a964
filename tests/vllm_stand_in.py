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
# What follows is from vLLM's registry and its model classes, by transformers' model type.
CLASSES = {
    "colpali": "ColPaliModel",
    "cosmos3_omni": "Cosmos3ForConditionalGeneration",
    "internvl": "InternS1ForConditionalGeneration",
    "lfm2_vl": "Lfm2VLForConditionalGeneration",
    "lighton_ocr": "LightOnOCRForConditionalGeneration",
    "qwen4_moe": "Qwen4ExpForConditionalGeneration",
}
MODULES = {
    "gemma4_unified": ("vision_embedder", "embed_vision"),
    "lighton_ocr": ("vision_tower", "multi_modal_projector"),
    "minicpm_ocr": ("vpm", "vit_merger", "merger"),
    "minicpmv4_6": ("vpm", "vit_merger", "merger"),
    "paddleocr_vl": ("visual", "mlp_AR"),
    "qianfan_ocr": ("vision_model", "mlp1"),
}
"""The tower's, where vLLM does not name them as transformers does."""
TILE_COUNTS = dict.fromkeys(["idefics3", "smolvlm", "gemma3", "cohere2_vision"], "num_patches")
TILE_COUNTS |= {"internvl": "image_num_patches", "qianfan_ocr": "image_num_patches", "llama4": "patches_per_image"}
WITH_GRIDS = "qwen", "glm", "cosmos3"
WITH_VIDEO = *WITH_GRIDS, "llava_onevision", "internvl", "gemma4", "minicpm"
IMAGENET = {"image_mean": (0.485, 0.456, 0.406), "image_std": (0.229, 0.224, 0.225)}


class VLLMValidationError(ValueError):
    def __init__(self, message, parameter):
        super().__init__(message)


@dataclass(frozen=True)
class Factories:
    processor: Any


class Processor:
    def __init__(self, model_config):
        self.config, self.media, self.family = model_config, model_config.multimodal_config, model_config.family
        self.kind = self.family.model.config.model_type
        self.dummy_inputs = Namespace(get_dummy_text=lambda counts: "<image>")
        self.info = Namespace(
            get_hf_processor=lambda: Namespace() if self.kind == "qianfan_ocr" else self.family.processor,
            parse_mm_data=lambda data: data,
            supported_mm_limits=dict.fromkeys(["image", "video"] if self.config.takes_video else ["image"]),
            ctx=Namespace(get_mm_config=lambda: self.media),
        )

    def __call__(self, prompt, data, **settings):
        data = data if isinstance(data, dict) else {"image": data}
        images, videos = data.get("image"), data.get("video")
        if videos:
            items = Namespace(get_all=lambda: videos, get_frame_size=lambda index: videos[index][0].shape[2:0:-1])
        else:
            items = Namespace(get_all=lambda: images, get_image_size=lambda index: np.shape(images[index])[1::-1])
        parsed = dict.fromkeys(data, items)
        return self.apply(
            Namespace(images=images, videos=videos, mm_data_items=parsed, hf_processor_mm_kwargs=settings)
        )

    def get_dummy_mm_inputs(self, counts):
        (image,) = pictures((600, 600))
        return self("", {"video": [(np.stack([image] * 2), None)]} if "video" in counts else [image])

    def apply(self, inputs):
        processor = copy.copy(self.family.processor)
        raw = {"do_rescale": False, "do_normalize": False} if self.media.mm_device_do_normalize else {}
        is_minicpm = self.kind.startswith("minicpm")
        if self.kind == "qianfan_ocr":  # vLLM has a processor of its own, with fixed numbers
            raw |= IMAGENET
        part = "video_processor" if inputs.videos and not is_minicpm else "image_processor"
        setattr(processor, part, copy.copy(getattr(processor, part)))
        settings = self.media.mm_processor_kwargs or {}
        vars(getattr(processor, part)).update(
            settings | settings.get("videos_kwargs", {}) if inputs.videos else settings, **raw
        )
        if inputs.videos:
            apply = self._apply_to_frames if is_minicpm else self._apply_to_videos
            return apply(processor, [frames for frames, _ in inputs.videos])
        each = [self._inputs(processor, image) for image in inputs.images]
        return _result("image", self._fields(each), list(map(self._count, each)))

    def _inputs(self, processor, image):
        if self.kind == "lighton_ocr":
            return lighton_inputs(self.family.model, processor, image)
        return own_inputs(self.family.model, processor, "<image>", [image])

    def _count(self, inputs):
        config = self.family.model.config
        return int((inputs["input_ids"] == getattr(config, "vlm_config", config).image_token_id).sum())

    def _apply_to_frames(self, processor, videos):
        """MiniCPM's frames go through the image processor, and a video is all of their views."""
        each = [[self._inputs(processor, frame) for frame in frames] for frames in videos]
        fields = {f"video_{name}": value for name, value in self._slices(each).items()}
        return _result("video", fields, [sum(map(self._count, frames)) for frames in each])

    def _slices(self, items):
        """An item's views are padded to one width."""
        config, values, sizes = self.family.model.config, [], []
        for pictures_of_item in items:
            sizes.append(torch.cat([one["target_sizes"] for one in pictures_of_item]).long())
            strip = torch.cat([one["pixel_values"][0] for one in pictures_of_item], dim=2).to(self.config.dtype)
            views = strip.permute(2, 0, 1).split((sizes[-1].prod(1) * config.vision_config.patch_size).tolist())
            values.append(nn.utils.rnn.pad_sequence(views, batch_first=True).permute(0, 2, 3, 1))
        flags = torch.full((len(items), 1), config.downsample_mode != "4x")
        return {"pixel_values": _batched(values), "tgt_sizes": _batched(sizes), "use_vit_merger": flags}

    def _apply_to_videos(self, processor, videos):
        each, config = [own_video_inputs(processor, frames) for frames in videos], self.family.model.config
        is_internvl = config.model_type == "internvl"
        token = config.image_token_id if self.kind.startswith(("internvl", "glm")) else config.video_token_id
        counts = [int((one["input_ids"] == token).sum()) for one in each]
        values = [one["pixel_values" if is_internvl else "pixel_values_videos"] for one in each]
        values = [value.to(self.config.dtype) if value.is_floating_point() else value for value in values]
        frames = torch.tensor(list(map(len, videos)))
        if config.model_type == "llava_onevision":
            fields = {"pixel_values_videos": torch.cat(values) if len(frames.unique()) == 1 else [v[0] for v in values]}
        elif is_internvl:
            fields = {"pixel_values_videos": torch.cat(values), "video_num_patches": frames}
        elif config.model_type.startswith("gemma4"):
            fields = {
                "pixel_values_videos": torch.cat([value.flatten(0, -3) for value in values]),
                "pixel_position_ids_videos": torch.cat([one["video_position_ids"].flatten(0, -3) for one in each]),
                "video_frame_counts": frames,
            }
        else:
            grids = torch.cat([one["video_grid_thw"] for one in each])
            fields = {"pixel_values_videos": torch.cat(values), "video_grid_thw": grids}
        return _result("video", fields, counts)

    def _fields(self, each):
        """Named and batched as vLLM does: in one tensor where that is possible, and otherwise in a list."""
        kind, dtype = self.kind, self.config.dtype
        values = [one["pixel_values"] for one in each]
        values = [value.to(dtype) if value.is_floating_point() else value for value in values]

        def joined(name):
            return torch.cat([one[name] for one in each])

        if kind == "paddleocr_vl" and self.config.is_old:
            return {"pixel_values": _batched(values), "image_grid_thw": joined("image_grid_thw")}
        if kind.startswith((*WITH_GRIDS, "paddleocr_vl")):
            return {"pixel_values": torch.cat(values), "image_grid_thw": joined("image_grid_thw")}
        if kind.startswith("minicpm"):
            return self._slices([[one] for one in each])
        if kind == "lfm2_vl":
            views = torch.tensor(list(map(len, values)))
            return {"pixel_values": torch.cat(values), "spatial_shapes": joined("spatial_shapes"), "num_patches": views}
        if kind in TILE_COUNTS:
            tiles = [value.flatten(0, -4) for value in values]
            name = "pixel_values_flat" if kind == "qianfan_ocr" else "pixel_values"
            return {name: torch.cat(tiles), TILE_COUNTS[kind]: torch.tensor(list(map(len, tiles)))}
        if kind in ("llava_next", "llava_onevision"):  # the images of one request are padded to the same tiles
            padded = nn.utils.rnn.pad_sequence([value[0] for value in values], batch_first=True)
            return {"pixel_values": padded, "image_sizes": joined("image_sizes")}
        fields = {"pixel_values": _batched([value[0] for value in values])}
        return fields | ({"pixel_position_ids": joined("image_position_ids")} if kind.startswith("gemma4") else {})


def _batched(values):
    return torch.stack(values) if len({value.shape for value in values}) == 1 else values


def _result(kind, fields, counts):
    placeholders = [Namespace(get_num_embeds=lambda n=n: n) for n in counts]
    return {"mm_kwargs": Namespace(get_data=lambda: fields), "mm_placeholders": {kind: placeholders}}


def lighton_inputs(model, processor, image):
    """vLLM gives LightOnOCR Pixtral's processor, which rounds an image to merged patches."""
    side = model.config.vision_config.patch_size * model.config.spatial_merge_size
    return processor(text=[processor.image_token], images=[[image]], patch_size={"height": side, "width": side})


class StockModel(nn.Module):
    _processor_factory = Factories(Processor)

    def __init__(self, *, vllm_config, prefix=""):
        super().__init__()
        model, owner = vllm_config.model_config.family.model, self
        base = getattr(model, "vlm", model.base_model)
        if names := MODULES.get(model.config.model_type):
            for name in (*names, "language_model"):
                setattr(self, name, nn.Linear(1, 1))
            return
        if base.config.model_type in ("idefics3", "smolvlm"):
            owner = self.model = nn.Module()
        for name, part in [*base.named_children(), *base.named_parameters(recurse=False)]:
            setattr(owner, name, nn.Linear(1, 1) if name in LANGUAGE else copy.deepcopy(part))

    def embed_multimodal(self, **fields):
        return "vLLM's own"

    def load_weights(self, weights):
        """As Llama 4's does."""
        parameters = dict(self.named_parameters())
        return {name for name, tensor in weights if parameters[name].data.copy_(tensor) is not None}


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


def _served_config(config):
    """As vLLM reads config.json."""
    if config.model_type.endswith("_thinker"):  # 0.36 takes the thinker's out, and 0.32 does not
        return Namespace(model_type=config.model_type.removesuffix("_thinker"), thinker_config=config)
    if kind := {"lighton_ocr": "mistral3", "qwen4_moe": "qwen4_exp"}.get(config.model_type):
        config = copy.copy(config)
        config.model_type = kind
    return config


def _create_engine_config(arguments):
    family = arguments.family
    kind = family.model.config.model_type
    media = Namespace(
        get_limit_per_prompt=lambda kind: arguments.limit_mm_per_prompt.get(kind, 999),
        is_multimodal_pruning_enabled=lambda: False,
        mm_device_do_normalize=False,
        mm_processor_kwargs=None,
    )
    model_config = Namespace(
        family=family,
        takes_video=kind.startswith(WITH_VIDEO),
        is_old=False,
        stock_class=stock_class(CLASSES.get(kind, type(family.model).__name__)),
        model=str(family.checkpoint),
        revision=None,
        dtype=torch.float32,
        hf_config=_served_config(family.model.config),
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
