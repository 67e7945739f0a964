"""LLaVA-1.5 and 1.6, as haotian-liu/LLaVA saves them: an LLM whose config names a CLIP encoder."""

import ast
import re
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers
from PIL import Image
from transformers import AutoConfig, LlavaNextProcessor, PreTrainedConfig, ProcessorMixin

from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.checkpoints.originals.base import LLM, Original, without
from visionbridge.checkpoints.originals.conversations import CHATML, INSTRUCTIONS, VICUNA, chat_template
from visionbridge.checkpoints.originals.pieces import load_tokenizer
from visionbridge.checkpoints.tensors import Place, places_in
from visionbridge.errors import VisionBridgeError
from visionbridge.progress import log

_IMAGE, _ENCODER = "<image>", "vision_tower.vision_model."
_LLMS = {"LlavaLlamaForCausalLM": "llama", "LlavaMistralForCausalLM": "mistral"}
_NAMES = {
    r"model\.vision_tower\.vision_tower\.(vision_model\.)?": _ENCODER,
    r"model\.mm_projector\.0\.": "multi_modal_projector.linear_1.",
    r"model\.mm_projector\.2\.": "multi_modal_projector.linear_2.",
    r"model\.image_newline$": "image_newline",
    r"(model\.(embed_tokens|layers|norm)|lm_head)\.": rf"{LLM}\g<0>",
}
_IN_CLIP = r"(vision_model\.)?(?=(embeddings|pre_layrnorm|encoder|post_layernorm)\.)"
_IMAGE_SETTINGS = (
    *("do_resize", "size", "resample", "do_center_crop", "crop_size"),
    *("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std"),
)
# What an adapter's own config.json may say otherwise, and the authors' code would then follow.
_SHARED_WITH_ADAPTER = (
    "image_aspect_ratio",
    "image_grid_pinpoints",
    "mm_vision_select_layer",
    "mm_vision_select_feature",
)
_AS_PARTS = "Use its conversion to transformers, or name its parts with --encoder, --projector and --llm."
_VICUNA_SYSTEM = (
    "A chat between a curious human and an artificial intelligence assistant. "
    "The assistant gives helpful, detailed, and polite answers to the human's questions."
)
_LLAMA_2_SYSTEM = (
    "You are a helpful language and vision assistant. You are able to understand the visual content that the user "
    "provides, and assist the user with a variety of tasks using natural language."
)


class TruncatingProcessor(LlavaNextProcessor):
    """Counts an image's embeddings as the authors do, who take the whole part of a length without rounding it."""

    truncates = True

    def _get_unpadded_features(
        self, height: int, width: int, patches_height: int, patches_width: int, scale_height: int, scale_width: int
    ) -> tuple[int, int]:
        rows, columns = patches_height * scale_height, patches_width * scale_width
        if width / height > columns / rows:
            rows -= (rows - int(height * (columns / width))) // 2 * 2
        else:
            columns -= (columns - int(width * (rows / height))) // 2 * 2
        return rows * columns, rows


@dataclass(frozen=True)
class Llava(Original):
    given_encoder: Checkpoint | None = None

    @property
    def parts(self) -> dict[str, Checkpoint]:
        return {"encoder": self._encoder}

    @cached_property
    def _encoder(self) -> Checkpoint:
        """It has the encoder's config and image processor, even where this checkpoint has the weights."""
        name = str(self.saved["mm_vision_tower"])
        inside = Path(self.location, name)
        try:
            encoder = self.given_encoder or Checkpoint.find(inside if self.is_folder and inside.is_dir() else name)
        except VisionBridgeError as error:
            raise VisionBridgeError(
                f"The vision encoder of {self.location} is not found. Set mm_vision_tower in its config.json to that "
                f"encoder's hub id or folder. {error}"
            ) from error
        if (kind := encoder.model_type()) not in ("clip", "clip_vision_model"):
            raise VisionBridgeError(f"The vision encoder of {self.location} is a {kind} model, not CLIP. {_AS_PARTS}")
        return encoder

    def _llm_type(self) -> str:
        self._require(self.saved, "model_type", "llava", "llava_llama", "llava_mistral", fix=_AS_PARTS)
        names = self._require(self.saved, "architectures", *([name] for name in _LLMS), fix=_AS_PARTS)
        return _LLMS[names[0]]

    def _config(self) -> PreTrainedConfig:
        saved, llm = self.saved, self._llm_type()
        self._require(saved, "mm_projector_type", "mlp2x_gelu", default="linear", fix=_AS_PARTS)
        for name in "mm_use_im_start_end", "mm_resampler_type", "s2":
            self._require(saved, name, False, None)
        feature = self._require(saved, "mm_vision_select_feature", "patch", "cls_patch", default="patch")
        tiled = self._require(saved, "image_aspect_ratio", "pad", "anyres", "square", None) == "anyres"
        if tiled:
            self._require(saved, "mm_patch_merge_type", "spatial_unpad", default="flat")
            self._require(saved, "mm_vision_select_feature", "patch", default="patch")
        clip = self._encoder.config()
        text = AutoConfig.for_model(llm, **without(saved, ("model_type", "architectures", "quantization_config")))
        settings = {
            "vision_config": getattr(clip, "vision_config", clip),
            "text_config": text,
            "image_token_index": text.vocab_size,
            "vision_feature_layer": saved["mm_vision_select_layer"],
            "vision_feature_select_strategy": "default" if feature == "patch" else "full",
            "tie_word_embeddings": text.tie_word_embeddings,
            "dtype": text.dtype,
        }
        if quantization := saved.get("quantization_config"):
            settings["quantization_config"] = quantization
        if not tiled:
            return transformers.LlavaConfig(**settings)
        # The authors give each canvas's width first, and transformers its height. Their order decides a tie.
        canvases = saved["image_grid_pinpoints"]
        canvases = ast.literal_eval(canvases) if isinstance(canvases, str) else canvases
        return transformers.LlavaNextConfig(image_grid_pinpoints=[[h, w] for w, h in canvases], **settings)

    def _converted(self, stored: dict[str, Place]) -> dict[str, Place]:
        return self._renamed(stored, _NAMES)

    def places(self, stored: dict[str, Place]) -> dict[str, Place]:
        """The authors' code reads the encoder's weights from this checkpoint only if it says that they were trained."""
        places = self._converted(stored)
        if own := {name for name in places if name.startswith(_ENCODER)}:
            if self.saved.get("unfreeze_mm_vision_tower"):
                return places
            log.warning(
                "As in LLaVA's own code, the encoder's weights are those of %s, and not the copy in %s. If that copy "
                "was trained, set unfreeze_mm_vision_tower to true in config.json.",
                self._encoder.location,
                self.location,
            )
        clip = {name: place for name, place in places_in(self._encoder).items() if re.match(_IN_CLIP, name)}
        return without(places, own) | self._renamed(clip, {_IN_CLIP: _ENCODER})

    def processor(self, adapter: Checkpoint | None = None) -> ProcessorMixin:
        tuned = {} if adapter is None else adapter.read_json("config.json")
        for name in _SHARED_WITH_ADAPTER:
            if tuned.get(name) not in (None, self.saved.get(name)):
                raise VisionBridgeError(
                    f"The adapter was trained with {name}={tuned[name]!r}, and {self.location} has "
                    f"{self.saved.get(name)!r}. Merge it with LLaVA's scripts/merge_lora_weights.py, and export that."
                )
        return super().processor(adapter)

    def _processor(self, words: Checkpoint) -> ProcessorMixin:
        config, tokenizer = self.config(), load_tokenizer(words, cut_at=_IMAGE)
        clip = self._encoder.load(transformers.CLIPImageProcessor, "the image processor")
        images = {name: value for name, value in clip.to_dict().items() if name in _IMAGE_SETTINGS}
        settings: dict[str, Any] = {
            "tokenizer": tokenizer,
            "chat_template": self._chat_template(tokenizer.get_added_vocab()),
            "patch_size": config.vision_config.patch_size,
            "vision_feature_select_strategy": config.vision_feature_select_strategy,
            "num_additional_image_tokens": 1,
        }
        if config.model_type == "llava":
            pads = self.saved.get("image_aspect_ratio") == "pad"
            return transformers.LlavaProcessor(transformers.LlavaImageProcessor(do_pad=pads, **images), **settings)
        images |= {"image_grid_pinpoints": config.image_grid_pinpoints, "resample": Image.Resampling.BICUBIC}
        return TruncatingProcessor(transformers.LlavaNextImageProcessor(**images), **settings)

    def _chat_template(self, added_tokens: dict[str, int]) -> str:
        """The authors' code goes by the checkpoint's name. A folder may be renamed, so the LLM is looked at too."""
        if own := self.file("chat_template.jinja"):
            return own.read_text("utf-8")
        path = Path(self.location)
        name = (path.parent.name if path.name.startswith("checkpoint-") else path.name).lower()
        if "llama-2" in name:
            return chat_template(INSTRUCTIONS, _LLAMA_2_SYSTEM, "<s>", image=_IMAGE)
        if "v1.6-34b" in name or "<|im_end|>" in added_tokens:
            return chat_template(CHATML, "Answer the questions.", "<|im_end|>", image=_IMAGE)
        if self._llm_type() == "mistral":
            return chat_template(INSTRUCTIONS, "", image=_IMAGE)
        if "v1" not in name:
            log.warning(
                "Nothing says which conversation format %s was trained with, so this assumes LLaVA-1.5's. For another, "
                "put a chat_template.jinja in its folder.",
                self.location,
            )
        return chat_template(VICUNA, _VICUNA_SYSTEM, image=_IMAGE)
