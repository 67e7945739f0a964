"""Models with seeded random weights, made from transformers' own classes, for where no checkpoint can be had."""

from typing import Any

import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors
from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase, ProcessorMixin

from visionbridge.export.processors.settings import has_lanczos

_GRID_TOKENS = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_SPECIAL = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>", *_GRID_TOKENS]
_QWEN_TOKENS = {
    "image_token_id": "<|image_pad|>",
    "video_token_id": "<|video_pad|>",
    "vision_start_token_id": "<|vision_start|>",
    "vision_end_token_id": "<|vision_end|>",
}
_TEMPLATE = (
    "{% for message in messages %}User:{% for part in message.content %}"
    "{{ {'image': '<image>', 'video': '<video>'}.get(part.type, part.text) }}{% endfor %} {% endfor %}Assistant:"
)


def tokenizer(*special: str, **named: str) -> PreTrainedTokenizerBase:
    """A byte-level tokenizer.

    Its one merge joins newlines across an image's border, so a prompt comes out wrong if placeholders are expanded as
    ids instead of as text.
    """
    symbols = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ"]
    bytewise = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(symbols)}, [("Ċ", "Ċ")]))
    bytewise.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    bytewise.decoder = decoders.ByteLevel()
    bytewise.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    wrapped = transformers.PreTrainedTokenizerFast(
        tokenizer_object=bytewise,
        pad_token="<pad>",
        bos_token="<s>",
        eos_token="</s>",
        padding_side="left",
        extra_special_tokens=named,
    )
    wrapped.add_tokens(list(special) or _SPECIAL, special_tokens=True)
    return wrapped


def template(image: str = "<image>", video: str = "<video>") -> str:
    return _TEMPLATE.replace("<image>", image).replace("<video>", video)


def encoder_config(width: int, layers: int, heads: int, image: int, patch: int) -> dict[str, Any]:
    return {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "image_size": image,
        "patch_size": patch,
    }


def text_config(vocabulary: PreTrainedTokenizerBase, hidden: int, **settings: Any) -> dict[str, Any]:
    """The settings of a one-layer LLM: only its width matters to a tower."""
    text = {"hidden_size": hidden, "intermediate_size": 128, "num_hidden_layers": 1, "vocab_size": len(vocabulary)}
    text |= {"num_attention_heads": hidden // 16, "num_key_value_heads": hidden // 16, "max_position_embeddings": 32768}
    return text | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | settings


def language(
    vocabulary: PreTrainedTokenizerBase, hidden: int, image: str = "<image>", **settings: Any
) -> dict[str, Any]:
    text = text_config(vocabulary, hidden, **{"model_type": "llama"} | settings)
    return {"text_config": text, "image_token_id": vocabulary.convert_tokens_to_ids(image), "pad_token_id": 0}


@torch.no_grad()
def randomized(config: PreTrainedConfig, seed: int = 0) -> PreTrainedModel:
    """Weights large enough that a wrong position or a skipped norm shows."""
    model = transformers.AutoModelForImageTextToText.from_config(config).eval()
    random = torch.Generator().manual_seed(seed)
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=random)
        if parameter.ndim < 2:
            parameter.copy_(1 + noise / 5 if name.endswith("weight") else noise / 10)
        elif "embed_tokens" in name or "position_embedding" in name or "pos_embed" in name:
            parameter.copy_(noise / 2)
        else:
            parameter.copy_(noise / parameter[0].numel() ** 0.5)
    return model


def idefics3(
    encoder: dict[str, Any], hidden: int, shuffle: int, longest_edge: int, family: str = "Idefics3", seed: int = 0
) -> tuple[PreTrainedModel, ProcessorMixin]:
    """A model and its processor. `family` may also be SmolVLM."""
    vocabulary, side = tokenizer(), encoder["image_size"]
    config = getattr(transformers, f"{family}Config")(
        vision_config=encoder, scale_factor=shuffle, **language(vocabulary, hidden)
    )
    settings: dict[str, Any] = {"size": {"longest_edge": longest_edge}, "max_image_size": {"longest_edge": side}}
    name = f"{family}ImageProcessor"
    if not has_lanczos():
        # Pillow's processor has Lanczos, but on a tiny tile its rounding alone can exceed the pixel gate.
        if side > 64:
            name += "Pil"
        else:
            settings["resample"] = Image.Resampling.BICUBIC
    images = getattr(transformers, name)(**settings)
    frames = {"fps": 1, "max_frames": 64, "video_size": {"longest_edge": longest_edge}}
    videos = (
        {"video_processor": transformers.SmolVLMVideoProcessor(**settings, video_sampling=frames)}
        if family == "SmolVLM"
        else {}
    )
    tokens = (side // encoder["patch_size"] // shuffle) ** 2
    processor = getattr(transformers, f"{family}Processor")(
        images, vocabulary, image_seq_len=tokens, chat_template=_TEMPLATE, **videos
    )
    return randomized(config, seed), processor


def llava(
    encoder: dict[str, Any],
    hidden: int,
    kind: str = "clip",
    layer: int | list[int] = -2,
    strategy: str = "default",
    seed: int = 0,
) -> tuple[PreTrainedModel, ProcessorMixin]:
    """A model and its processor. `kind` may also be siglip."""
    vocabulary, side = tokenizer(), encoder["image_size"]
    config = transformers.LlavaConfig(
        vision_config={**encoder, "model_type": f"{kind}_vision_model"},
        vision_feature_layer=layer,
        vision_feature_select_strategy=strategy,
        **language(vocabulary, hidden),
    )
    square = {"height": side, "width": side}
    if kind == "clip":
        images = transformers.CLIPImageProcessor(size={"shortest_edge": side}, crop_size=square)
    else:
        images = transformers.SiglipImageProcessor(size=square)
    processor = transformers.LlavaProcessor(
        images, vocabulary, encoder["patch_size"], strategy, _TEMPLATE, num_additional_image_tokens=int(kind == "clip")
    )
    return randomized(config, seed), processor


def qwen(
    family: str, vision: dict[str, Any], hidden: int, tokens: tuple[int, int], **text: Any
) -> tuple[PreTrainedModel, ProcessorMixin]:
    """A model and its processor.

    `family` is the start of its config's name, and `tokens` is the fewest and the most that an image may have.
    """
    vocabulary, side = tokenizer(*_QWEN_TOKENS.values()), vision["patch_size"] * 2
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 3, 3], "partial_rotary_factor": 1.0}
    config = getattr(transformers, f"{family}Config")(
        vision_config=vision,
        text_config=text_config(vocabulary, hidden, rope_parameters=rope, **text),
        **{name: vocabulary.convert_tokens_to_ids(token) for name, token in _QWEN_TOKENS.items()},
    )
    size = {"shortest_edge": tokens[0] * side**2, "longest_edge": tokens[1] * side**2}
    images = transformers.Qwen2VLImageProcessor(size=size, patch_size=vision["patch_size"])
    # Qwen3's bounds hold for a whole clip.
    clip = size | {"longest_edge": size["longest_edge"] * 3 // 2} if family.startswith("Qwen3") else size
    normalization = {"image_mean": images.image_mean, "image_std": images.image_std}
    videos = getattr(transformers, f"{family[:5]}VLVideoProcessor")(
        size=clip, patch_size=vision["patch_size"], **normalization
    )
    processor = getattr(transformers, "Qwen3VLProcessor" if family.startswith("Qwen3") else f"{family}Processor")
    marker = "<|vision_start|><|image_pad|><|vision_end|>"
    return randomized(config), processor(
        images, vocabulary, videos, chat_template=template(marker, marker.replace("image", "video"))
    )


_QWEN_2_5 = {"depth": 32, "hidden_size": 1280, "intermediate_size": 3420, "num_heads": 16, "patch_size": 14}
FULL_SIZE = {
    "SmolVLM-256M": lambda: idefics3(encoder_config(768, 12, 12, 512, 16), 576, 4, 2048),
    "LLaVA-1.5-7B": lambda: llava(encoder_config(1024, 24, 16, 336, 14), 4096),
    "Qwen2.5-VL-7B": lambda: qwen("Qwen2_5_VL", _QWEN_2_5 | {"out_hidden_size": 3584}, 3584, (4, 16384)),
}
"""Towers with the shapes of these checkpoints'."""
