"""InternVL as OpenGVLab saves it, with the model type `internvl_chat`."""

import re
from dataclasses import dataclass
from functools import partial
from typing import Any

import transformers
from torch import Tensor
from transformers import AutoConfig, PreTrainedConfig, PreTrainedTokenizerBase, ProcessorMixin
from transformers.image_utils import IMAGENET_DEFAULT_MEAN, IMAGENET_DEFAULT_STD

from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.checkpoints.originals.base import LLM, Original, without
from visionbridge.checkpoints.originals.conversations import CHATML, chat_template
from visionbridge.checkpoints.originals.pieces import load_tokenizer
from visionbridge.checkpoints.tensors import Place
from visionbridge.errors import VisionBridgeError

_INTERNLM2 = "InternLM2ForCausalLM"
_LLMS = {
    "Qwen2ForCausalLM": "qwen2",
    "Qwen3ForCausalLM": "qwen3",
    "Qwen3MoeForCausalLM": "qwen3_moe",
    _INTERNLM2: "llama",
}
_OTHER_LLM = (
    "Use a checkpoint with one of those LLMs, or this one's conversion to transformers, whose name ends in -hf."
)
_TOKENS = {"start_image_token": "<img>", "end_image_token": "</img>", "context_image_token": "<IMG_CONTEXT>"}
_VIDEO, _END = "<video>", "<|im_end|>"
_EARLIER_SYSTEM = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型，英文名叫InternVL, 是一个有用无害的人工智能助手。"  # noqa: RUF001
)
_SYSTEM = "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001
# By the config's `template`: the system message, and what ends a turn.
_CONVERSATIONS = {
    "internvl2_5": (_SYSTEM, f"{_END}\n"),
    "Hermes-2": (_EARLIER_SYSTEM, _END),
    "internlm2-chat": (_EARLIER_SYSTEM, _END),
}
# The authors' defaults, which are InternViT-6B's.
_ENCODER = {
    "hidden_size": 3200,
    "intermediate_size": 12800,
    "num_hidden_layers": 48,
    "num_attention_heads": 25,
    "image_size": 224,
    "patch_size": 14,
    "hidden_act": "gelu",
    "norm_type": "rms_norm",
    "layer_norm_eps": 1e-6,
    "qkv_bias": False,
    "qk_normalization": True,
}

_LAYER, _TO_LAYER = r"vision_model\.encoder\.layers\.(\d+)\.", r"vision_tower.encoder.layer.\1."
_TOWER_NAMES = {
    r"vision_model\.embeddings\.class_embedding$": "vision_tower.embeddings.cls_token",
    r"vision_model\.embeddings\.position_embedding$": "vision_tower.embeddings.position_embeddings",
    r"vision_model\.embeddings\.patch_embedding\.": "vision_tower.embeddings.patch_embeddings.projection.",
    _LAYER + r"attn\.(qkv|[qk]_norm)\.": _TO_LAYER + r"attention.\2.",
    _LAYER + r"attn\.proj\.": _TO_LAYER + "attention.projection_layer.",
    _LAYER + r"mlp\.(fc[12])\.": _TO_LAYER + r"mlp.\2.",
    _LAYER + r"norm1\.": _TO_LAYER + "layernorm_before.",
    _LAYER + r"norm2\.": _TO_LAYER + "layernorm_after.",
    _LAYER + r"ls([12])$": _TO_LAYER + r"lambda_\2",
    r"mlp1\.0\.": "multi_modal_projector.layer_norm.",
    r"mlp1\.1\.": "multi_modal_projector.linear_1.",
    r"mlp1\.3\.": "multi_modal_projector.linear_2.",
}
_LLM_NAMES = {r"language_model\.(model|lm_head)\.": r"\g<0>"}
# InternLM2 is Llama under other names, with its queries, keys and values in one matrix.
_BLOCK = r"(language_model\.model\.layers\.\d+\.)"
_INTERNLM2_NAMES = {
    r"language_model\.model\.tok_embeddings\.": f"{LLM}model.embed_tokens.",
    r"language_model\.model\.norm\.": r"\g<0>",
    r"language_model\.output\.": f"{LLM}lm_head.",
    _BLOCK + r"attention\.wqkv\.": r"\1self_attn.qkv.",
    _BLOCK + r"attention\.wo\.": r"\1self_attn.o_proj.",
    _BLOCK + r"attention_norm\.": r"\1input_layernorm.",
    _BLOCK + r"ffn_norm\.": r"\1post_attention_layernorm.",
    _BLOCK + r"feed_forward\.w1\.": r"\1mlp.gate_proj.",
    _BLOCK + r"feed_forward\.w3\.": r"\1mlp.up_proj.",
    _BLOCK + r"feed_forward\.w2\.": r"\1mlp.down_proj.",
}


@dataclass(frozen=True)
class InternVL(Original):
    def _llm(self) -> str:
        choices = ([name] for name in _LLMS)
        return str(self._require(self.saved["llm_config"], "architectures", *choices, fix=_OTHER_LLM)[0])

    def _config(self) -> PreTrainedConfig:
        saved, text, vision = self.saved, self._text_config(), self._vision_config()
        for name in "use_backbone_lora", "use_llm_lora":
            self._require(saved, name, 0, None, fix="Merge its adapter with InternVL's tools/merge_lora.py.")
        self._require(saved, "ps_version", "v2", default="v1")
        self._require(saved, "downsample_ratio", 0.5, default=0.5)
        self._require(saved, "force_image_size", vision.image_size[0], None)
        self._require(saved, "pad2square", False, None)
        self._require(saved, "template", *_CONVERSATIONS)
        if saved.get("dynamic_image_size"):
            self._require(saved, "use_thumbnail", True, default=False)
        quantization = saved.get("quantization_config") or saved["llm_config"].get("quantization_config")
        if quantization and self._llm() == _INTERNLM2:
            raise VisionBridgeError(
                f"The InternLM2 in {self.location} is quantized. Use the checkpoint it was made from."
            )
        return transformers.InternVLConfig(
            vision_config=vision,
            text_config=text,
            image_seq_length=(vision.image_size[0] // vision.patch_size[0]) ** 2 // 4,
            vision_feature_layer=saved.get("select_layer", -1),
            tie_word_embeddings=text.tie_word_embeddings,
            dtype=text.dtype,
            **({"quantization_config": quantization} if quantization else {}),
        )

    def _text_config(self) -> PreTrainedConfig:
        left_out = "model_type", "architectures", "auto_map", "attn_implementation", "quantization_config"
        llm, settings = self._llm(), without(self.saved["llm_config"], left_out)
        if llm == _INTERNLM2:
            settings["attention_bias"] = settings.pop("bias", True)
        return AutoConfig.for_model(_LLMS[llm], **settings)

    def _vision_config(self) -> PreTrainedConfig:
        saved = _ENCODER | self.saved["vision_config"]
        self._require(saved, "use_moe", False, None)
        if saved["qk_normalization"]:  # whose epsilon is fixed in transformers
            self._require(saved, "layer_norm_eps", 1e-6)
        return transformers.InternVLVisionConfig(
            **{name: saved[name] for name in without(_ENCODER, ("qkv_bias", "qk_normalization"))},
            attention_bias=saved["qkv_bias"],
            use_qk_norm=saved["qk_normalization"],
            use_mean_pooling=True,  # which leaves out the last norm, since InternViT has none
        )

    def _converted(self, stored: dict[str, Place]) -> dict[str, Place]:
        names = _TOWER_NAMES | (_INTERNLM2_NAMES if self._llm() == _INTERNLM2 else _LLM_NAMES)
        text, places = self._text_config(), {}
        for name, place in self._renamed(stored, names).items():
            if not re.search(r"\.qkv\.(weight|bias)$", name):
                places[name] = place
                continue
            in_llm = name.startswith(LLM)
            groups = text.num_key_value_heads if in_llm else 1
            queries = text.num_attention_heads // groups if in_llm else 1
            for index, letter in enumerate("qkv"):
                cut = partial(_split, index=index, groups=groups, queries=queries)
                places[name.replace(".qkv.", f".{letter}_proj.")] = place._replace(cut=cut)
        return places

    def _generation_settings(self) -> dict[str, Any]:
        """The authors' `chat` stops at the end of a turn, whatever the checkpoint says."""
        return super()._generation_settings() | {"eos_token_id": self._tokenizer(self).convert_tokens_to_ids(_END)}

    def _tokenizer(self, words: Checkpoint) -> PreTrainedTokenizerBase:
        if not words.has_tokenizer:
            raise VisionBridgeError(
                f"{words.location} has no tokenizer. Copy that of the model it was tuned from into it."
            )
        named = _TOKENS | {"video_token": _VIDEO}
        if self._llm() == _INTERNLM2:
            return load_tokenizer(words, None, **named)
        return words.load(transformers.Qwen2Tokenizer, "the tokenizer", extra_special_tokens=named)

    def _processor(self, words: Checkpoint) -> ProcessorMixin:
        """The checkpoint's preprocessor_config.json is a leftover, which the authors' code never reads."""
        saved, config = self.saved, self.config()
        height, width = config.vision_config.image_size
        pixels = {
            "size": {"height": height, "width": width},
            "image_mean": IMAGENET_DEFAULT_MEAN,
            "image_std": IMAGENET_DEFAULT_STD,
        }
        fewest, most = saved.get("min_dynamic_patch", 1), saved.get("max_dynamic_patch", 6)
        fewest, most = (fewest, most) if saved.get("dynamic_image_size") else (1, 1)
        system, separator = _CONVERSATIONS[saved["template"]]
        markers = {"image": _TOKENS["context_image_token"], "video": _VIDEO}
        return transformers.InternVLProcessor(
            transformers.GotOcr2ImageProcessor(min_patches=fewest, max_patches=most, **pixels),
            self._tokenizer(words),
            transformers.InternVLVideoProcessor(**pixels),
            config.image_seq_length,
            chat_template(CHATML, saved.get("system_message") or system, separator, **markers),
        )


def _split(fused: Tensor, index: int, groups: int, queries: int) -> Tensor:
    """The queries, keys or values. Each group's rows are `queries` equal shares of the first, and one of each other."""
    shares = fused.unflatten(0, (groups, queries + 2, -1))
    return shares.split([queries, 1, 1], dim=1)[index].flatten(0, 2).clone()
