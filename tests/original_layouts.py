"""Tiny checkpoints in LLaVA's and InternVL's own layouts, and what their authors' code makes of them.

Each has its real checkpoint's settings, image size and files, and is shrunk only in depth and width. The answers use
Pillow, SentencePiece and the stored tensors, and none of transformers' LLaVA or InternVL classes.
"""

import io
import json
import math
import re
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import sentencepiece
import torch
import transformers as hf
from PIL import Image, ImageOps
from published import write_weights
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from tiny import HIDDEN
from tokenizers.pre_tokenizers import ByteLevel
from torch.nn import functional as F
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as transforms

WIDTH = 32
CANVASES = [[336, 672], [672, 336], [672, 672], [1008, 336], [336, 1008]]
CLIP_MEAN, CLIP_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
VICUNA = (
    "A chat between a curious human and an artificial intelligence assistant. The assistant gives helpful, detailed, "
    "and polite answers to the human's questions."
)
INTERNVL = "你是书生·万象，英文名是InternVL，是由上海人工智能实验室、清华大学及多家合作单位联合开发的多模态大语言模型。"  # noqa: RUF001
CHATML = "<|im_start|>", "<|im_end|>"
IMAGE_TOKENS = "<img>", "</img>", "<IMG_CONTEXT>"


def write_json(path, settings):
    path.write_text(json.dumps(settings))


def randomized(shapes, dtype, seed):
    """Exact in `dtype`, and large enough that a wrong position or a skipped norm shows."""
    random, tensors = torch.Generator().manual_seed(seed), {}
    for name, shape in shapes.items():
        noise = torch.randn(shape, generator=random)
        if len(shape) == 1:
            noise = noise / 10 if name.endswith("bias") else 1 + noise / 5
        else:
            noise = (
                noise / 2 if re.search("embed_tokens|position_emb|class_emb", name) else noise / noise[0].numel() ** 0.5
            )
        tensors[name] = noise.to(dtype).float()
    return tensors


def with_weights(model, dtype, seed):
    model.load_state_dict(randomized({name: x.shape for name, x in model.state_dict().items()}, dtype, seed))
    return model.eval()


def plain_llm(kind, vocabulary, dtype, **more):
    """The model, and its settings as transformers 4 saved them."""
    settings = {"hidden_size": HIDDEN, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 6}
    settings |= {"num_key_value_heads": 2, "vocab_size": vocabulary, "max_position_embeddings": 32768}
    settings |= {"rms_norm_eps": 1e-5, "rope_theta": 1e6, "tie_word_embeddings": False, **more}
    config = hf.AutoConfig.for_model(kind, **json.loads(json.dumps(settings)))
    return with_weights(hf.AutoModelForCausalLM.from_config(config), dtype, 1), settings | {
        "torch_dtype": str(dtype)[6:]
    }


@cache
def trained_pieces(**options):
    lines = [VICUNA, "USER: What is in this picture? ASSISTANT: A cat", "[INST] Answer  the    questions [/INST]"]
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=model,
        model_type="bpe",
        vocab_size=420,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
        **options,
    )
    return model.getvalue()


@dataclass
class SlowTokenizer:
    """transformers 4's: SentencePiece reads each stretch of text between added tokens."""

    model: bytes
    added: dict
    legacy: bool = True
    first: tuple = (1,)

    def __call__(self, text):
        model = ModelProto.FromString(self.model)
        model.normalizer_spec.add_dummy_prefix &= self.legacy
        pieces, ids = sentencepiece.SentencePieceProcessor(model_proto=model.SerializeToString()), []
        if not self.legacy:
            text = text if not text or text.startswith(tuple(self.added)) else " " + text
        for stretch in filter(None, re.split(f"({'|'.join(map(re.escape, self.added))})", text)):
            ids += [self.added[stretch]] if stretch in self.added else pieces.encode(stretch)
        return [*self.first, *ids]


def listed(added):
    flags = {"lstrip": False, "rstrip": False, "normalized": False, "single_word": False, "special": True}
    return {"added_tokens_decoder": {id: {"content": token, **flags} for token, id in added.items()}}


def normalized(images, mean, std):
    values = (np.stack(images) / 255 - mean) / std
    return torch.from_numpy(values).permute(0, 3, 1, 2).float()


def with_pillow(image, size):
    """As the authors resize. Before version 13, Pillow always took the width first."""
    return image.resize((size[0], image.height)).resize(size)


def with_torchvision(image, size):
    """The same filter with its weights rounded as the runtime's are, so that embeddings can be compared closely."""
    return transforms.to_pil_image(
        transforms.resize(transforms.pil_to_tensor(image), size[::-1], InterpolationMode.BICUBIC)
    )


def cut(image, side):
    return [
        image.crop((x, y, x + side, y + side))
        for y in range(0, image.height, side)
        for x in range(0, image.width, side)
    ]


class Authors:
    """A subclass has `llm`, `rows`, `tiles`, `ids` and `prompt`. An id of -200 is the place of one embedding."""

    @torch.no_grad()
    def embedded(self, text, images):
        rows = [self.rows(image) for image in images]
        ids = torch.tensor(self.ids(text, list(map(len, rows))))
        embeddings = self.llm.get_input_embeddings()(ids.clamp(min=0))
        if rows:
            embeddings[ids < 0] = torch.cat(rows)
        return embeddings[None]


@dataclass
class Llava(Authors):
    llm: Any
    clip: Any
    weights: dict
    words: SlowTokenizer
    tiled: bool
    turns: tuple
    """What starts the conversation, holds a question, and holds an answer."""

    def prompt(self, *said):
        start, *forms = self.turns
        return start + "".join(forms[index % 2].format(text) for index, text in enumerate(said))

    def ids(self, text, counts):
        first, *chunks = map(self.words, text.split("<image>"))
        for count, chunk in zip(counts, chunks, strict=True):
            first += [-200] * count + chunk[len(self.words.first) :]
        return first

    def canvas(self, width, height):
        def loss(canvas):
            scale = min(canvas[0] / width, canvas[1] / height)
            used = min(int(width * scale) * int(height * scale), width * height)
            return -used, math.prod(canvas) - used

        return min(CANVASES, key=loss)

    def tiles(self, image, resize=with_torchvision):
        width, height = image.size
        if not self.tiled:
            dx, dy = max(image.size) - width, max(image.size) - height
            border = dx // 2, dy // 2, dx - dx // 2, dy - dy // 2
            return [resize(ImageOps.expand(image, border, tuple(int(255 * x) for x in CLIP_MEAN)), (336, 336))]
        canvas = Image.new("RGB", self.canvas(width, height))
        scale = min(canvas.width / width, canvas.height / height)
        fitted = resize(
            image, (min(math.ceil(width * scale), canvas.width), min(math.ceil(height * scale), canvas.height))
        )
        canvas.paste(fitted, ((canvas.width - fitted.width) // 2, (canvas.height - fitted.height) // 2))
        return [resize(image, (336, 336)), *cut(canvas, 336)]

    def kept(self, width, height):
        """The rows and the columns of the tiles' grid of embeddings that are not padding."""
        columns, rows = (edge // 14 for edge in self.canvas(width, height))
        wide = width / height > columns / rows
        top = (rows - int(height * (columns / width))) // 2 if wide else 0
        left = 0 if wide else (columns - int(width * (rows / height))) // 2
        return range(top, rows - top), range(left, columns - left)

    @torch.no_grad()
    def rows(self, image):
        pixels = normalized(self.tiles(image), CLIP_MEAN, CLIP_STD)
        hidden = self.clip(pixels, output_hidden_states=True).hidden_states[-2][:, 1:]
        first, second = (
            [self.weights[f"model.mm_projector.{n}.{part}"] for part in ("weight", "bias")] for n in (0, 2)
        )
        whole, *tiles = F.linear(F.gelu(F.linear(hidden, *first)), *second)
        if not self.tiled:
            return whole
        across, (ys, xs), rows = self.canvas(*image.size)[0] // 336, self.kept(*image.size), list(whole)
        for y in ys:
            rows += [tiles[y // 24 * across + x // 24][y % 24 * 24 + x % 24] for x in xs]
            rows.append(self.weights["model.image_newline"])
        return torch.stack(rows)


def write_clip(folder):
    """As openai/clip-vit-large-patch14-336: both halves in a pickle, and a processor from before sizes were named."""
    folder.mkdir()
    shape = {"hidden_size": WIDTH, "intermediate_size": 64, "num_attention_heads": 2, "hidden_act": "quick_gelu"}
    vision = shape | {"num_hidden_layers": 3, "image_size": 336, "patch_size": 14}
    model = with_weights(hf.CLIPVisionModel(hf.CLIPVisionConfig(**vision)), torch.float32, 2)
    others = {"logit_scale": torch.ones(()), "text_model.final_layer_norm.bias": torch.ones(WIDTH)}
    others["vision_model.embeddings.position_ids"] = torch.arange(577)[None]
    torch.save(clip_tensors(model) | others, folder / "pytorch_model.bin")
    write_json(folder / "config.json", {"model_type": "clip", "vision_config": vision, "text_config": shape})
    images = {"feature_extractor_type": "CLIPFeatureExtractor", "size": 336, "crop_size": 336, "resample": 3}
    images |= {"do_resize": True, "do_center_crop": True, "do_normalize": True}
    write_json(folder / "preprocessor_config.json", images | {"image_mean": CLIP_MEAN, "image_std": CLIP_STD})
    return model


def clip_tensors(model):
    return {"vision_model." + name.removeprefix("vision_model."): x for name, x in model.state_dict().items()}


def write_llava_tokenizer(folder, llm):
    added = {"<unk>": 0, "<s>": 1, "</s>": 2}
    if llm == "vicuna":
        words = SlowTokenizer(trained_pieces(), added, legacy=False)
        named = zip(("unk_token", "bos_token", "eos_token"), added, strict=True)
        settings = {name: {"__type": "AddedToken", "content": token, "normalized": False} for name, token in named}
        write_json(folder / "special_tokens_map.json", {"pad_token": "<unk>"})
        turns = VICUNA + " ", "USER: {} ASSISTANT:", " {}</s>"
    elif llm == "mistral":
        words, settings = SlowTokenizer(trained_pieces(), added), listed(added) | {"pad_token": "<unk>"}
        turns = "", "[INST] {} [/INST]", " {} </s>"
    else:  # Yi's puts no space before a text, and has symbols that are never split.
        names = {"bos_piece": "<|startoftext|>", "eos_piece": "<|endoftext|>"}
        model = trained_pieces(add_dummy_prefix=False, user_defined_symbols=",".join([*CHATML, "<h1>"]), **names)
        added = {token: id for id, token in enumerate(["<unk>", *names.values(), *CHATML])}
        words = SlowTokenizer(model, added, first=())
        settings = listed(added) | {"bos_token": "<|startoftext|>", "eos_token": "<|im_end|>", "pad_token": "<unk>"}
        start = "<|im_start|>system\nAnswer the questions.<|im_end|>"
        turns = start, "<|im_start|>user\n{}<|im_end|><|im_start|>assistant\n", "{}<|im_end|>"
    (folder / "tokenizer.model").write_bytes(words.model)
    settings |= {"tokenizer_class": "LlamaTokenizer", "legacy": words.legacy, "add_bos_token": bool(words.first)}
    write_json(folder / "tokenizer_config.json", settings)
    return words, turns


def write_llava(folder, llm, tiled):
    folder.mkdir(parents=True)
    clip, (words, turns) = write_clip(folder.parent / "clip"), write_llava_tokenizer(folder, llm)
    kind, dtype = "mistral" if llm == "mistral" else "llama", torch.bfloat16 if tiled else torch.float16
    stops = {"bos_token_id": 1, "eos_token_id": words.added.get("<|im_end|>", 2), "pad_token_id": 0}
    model, settings = plain_llm(kind, 420, dtype, **stops, **({"sliding_window": None} if llm == "mistral" else {}))
    shapes = {"0.weight": (HIDDEN, WIDTH), "0.bias": (HIDDEN,), "2.weight": (HIDDEN, HIDDEN), "2.bias": (HIDDEN,)}
    shapes = {f"model.mm_projector.{name}": shape for name, shape in shapes.items()}
    weights = model.state_dict() | randomized(
        shapes | {"model.image_newline": (HIDDEN,)} if tiled else shapes, dtype, 3
    )
    settings |= {
        "model_type": "llava_mistral" if llm == "mistral" else "llava",
        "architectures": [f"Llava{kind.title()}ForCausalLM"],
        "mm_vision_tower": str(folder.parent / "clip"),
        "mm_hidden_size": WIDTH,
        "mm_projector_type": "mlp2x_gelu",
        "mm_resampler_type": None,
        "mm_use_im_patch_token": False,
        "mm_use_im_start_end": False,
        "mm_vision_select_feature": "patch",
        "mm_vision_select_layer": -2,
        "image_aspect_ratio": "anyres" if tiled else "pad",
        "unfreeze_mm_vision_tower": tiled,
    }
    if tiled:  # LLaVA-1.6 trained its encoder.
        settings |= {"image_grid_pinpoints": CANVASES, "mm_patch_merge_type": "spatial_unpad"}
        own = clip_tensors(with_weights(clip, dtype, 4))
        weights |= {f"model.vision_tower.vision_tower.{name}": x for name, x in own.items()}
        write_weights({name: x.to(dtype) for name, x in weights.items()}, folder, 3)
    else:
        settings["max_length"] = 4096
        stored = weights | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(4)}
        homes = {name: f"pytorch_model-0000{1 + ('model.layers.0' not in name)}-of-00002.bin" for name in stored}
        for file in set(homes.values()):
            torch.save({name: x.to(dtype) for name, x in stored.items() if homes[name] == file}, folder / file)
        write_json(folder / "pytorch_model.bin.index.json", {"metadata": {}, "weight_map": homes})
    write_json(folder / "config.json", settings)
    write_json(folder / "generation_config.json", stops | {"max_length": 4096})
    return Llava(model, clip, weights, words, tiled, turns)


@dataclass
class InternVL(Authors):
    llm: Any
    weights: dict
    words: Any
    large: bool
    """InternViT-6B, with RMS norms, and norms on its queries and keys in place of their biases."""

    def prompt(self, *said):
        turns = [("system", INTERNVL), *((("user", "assistant")[i % 2], text) for i, text in enumerate(said))]
        return "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns) + "<|im_start|>assistant\n"

    def ids(self, text, counts):
        for count in counts:
            text = text.replace("<image>", "<img>" + "<IMG_CONTEXT>" * count + "</img>", 1)
        return [-200 if id == self.words("<IMG_CONTEXT>")[-1] else id for id in self.words(text)]

    def grid(self, width, height):
        grids = [(x, count // x) for count in range(1, 13) for x in range(1, count + 1) if count % x == 0]
        distances = {grid: abs(width / height - grid[0] / grid[1]) for grid in grids}
        first, *tied = (grid for grid in grids if distances[grid] == min(distances.values()))
        return [first, *(grid for grid in tied if width * height > 448**2 * math.prod(grid) / 2)][-1]

    def tiles(self, image, resize=with_torchvision):
        tiles = cut(resize(image, [448 * count for count in self.grid(*image.size)]), 448)
        return tiles + [resize(image, (448, 448))] * (len(tiles) > 1)

    def _linear(self, x, name):
        return F.linear(x, self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias"))

    def _norm(self, x, name, eps=1e-6):
        weight, bias = self.weights[f"{name}.weight"], self.weights.get(f"{name}.bias")
        return (
            F.rms_norm(x, weight.shape, weight, eps)
            if bias is None
            else F.layer_norm(x, weight.shape, weight, bias, eps)
        )

    def rows(self, image):
        return self.tile_rows(self.tiles(image))

    def tile_rows(self, tiles):
        def start(name):
            return self.weights[f"vision_model.embeddings.{name}"]

        pixels = normalized(tiles, (0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
        x = F.conv2d(pixels, start("patch_embedding.weight"), start("patch_embedding.bias"), 14).flatten(2).mT
        x = torch.cat([start("class_embedding").expand(len(x), 1, -1), x], 1) + start("position_embedding")
        for layer in "vision_model.encoder.layers.0", "vision_model.encoder.layers.1":
            q, k, v = self._linear(self._norm(x, f"{layer}.norm1"), f"{layer}.attn.qkv").chunk(3, -1)
            if self.large:
                q, k = self._norm(q, f"{layer}.attn.q_norm"), self._norm(k, f"{layer}.attn.k_norm")
            mixed = F.scaled_dot_product_attention(*(y.unflatten(2, (2, -1)).transpose(1, 2) for y in (q, k, v)))
            x = x + self._linear(mixed.transpose(1, 2).flatten(2), f"{layer}.attn.proj") * self.weights[f"{layer}.ls1"]
            inner = F.gelu(self._linear(self._norm(x, f"{layer}.norm2"), f"{layer}.mlp.fc1"))
            x = x + self._linear(inner, f"{layer}.mlp.fc2") * self.weights[f"{layer}.ls2"]
        grid = x[:, 1:].unflatten(1, (32, 32))
        merged = torch.cat([grid[:, down::2, across::2] for down in (0, 1) for across in (0, 1)], -1).flatten(0, 2)
        return self._linear(F.gelu(self._linear(self._norm(merged, "mlp1.0", 1e-5), "mlp1.1")), "mlp1.3")


def intern_vit_shapes(large):
    layer = {
        "attn.qkv": (3 * WIDTH, WIDTH),
        "attn.proj": (WIDTH, WIDTH),
        "mlp.fc1": (64, WIDTH),
        "mlp.fc2": (WIDTH, 64),
    }
    layer |= dict.fromkeys(["norm1", "norm2", *["attn.q_norm", "attn.k_norm"] * large], (WIDTH,))
    modules = {f"vision_model.encoder.layers.{n}.{name}": shape for n in (0, 1) for name, shape in layer.items()}
    modules |= {"mlp1.0": (4 * WIDTH,), "mlp1.1": (HIDDEN, 4 * WIDTH), "mlp1.3": (HIDDEN, HIDDEN)}
    modules["vision_model.embeddings.patch_embedding"] = WIDTH, 3, 14, 14
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {
        f"{name}.bias": shape[:1] for name, shape in modules.items() if not (large and re.search("norm|qkv", name))
    }
    shapes |= {f"vision_model.encoder.layers.{n}.ls{which}": (WIDTH,) for n in (0, 1) for which in (1, 2)}
    tables = {"class_embedding": (1, 1, WIDTH), "position_embedding": (1, 1025, WIDTH)}
    return shapes | {f"vision_model.embeddings.{name}": shape for name, shape in tables.items()}


def write_qwen_tokenizer(folder):
    symbols = [*sorted(ByteLevel.alphabet()), "ĊĊ", "is"]
    added = {token: len(symbols) + n for n, token in enumerate(["<|endoftext|>", *CHATML, *IMAGE_TOKENS])}
    write_json(folder / "vocab.json", {symbol: id for id, symbol in enumerate(symbols)})
    (folder / "merges.txt").write_text("#version: 0.2\nĊ Ċ\ni s\n", "utf-8")
    settings = {"tokenizer_class": "Qwen2Tokenizer", "eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"}
    settings |= {"additional_special_tokens": CHATML, "extra_special_tokens": {}}
    settings |= {"bos_token": None, "unk_token": None, "chat_template": "{{ messages[0]['content'] }}"}
    write_json(folder / "tokenizer_config.json", listed(added) | settings)
    return hf.AutoTokenizer.from_pretrained(folder).encode, len(symbols) + len(added)


def write_internlm2_tokenizer(folder):
    """Its tokens for chat have the ids of unused pieces."""
    model = trained_pieces(add_dummy_prefix=False, user_defined_symbols="[UNUSED_TOKEN_145],[UNUSED_TOKEN_146],▁▁▁")
    added = {"<unk>": 0, "<s>": 1, "</s>": 2, "<|im_end|>": 3, "<|im_start|>": 4}
    added |= {token: 420 + n for n, token in enumerate(IMAGE_TOKENS)}
    (folder / "tokenizer.model").write_bytes(model)
    code = {"AutoTokenizer": ["tokenization_internlm2.InternLM2Tokenizer", None]}
    settings = {"tokenizer_class": "InternLM2Tokenizer", "auto_map": code, "pad_token": "</s>"}
    write_json(folder / "tokenizer_config.json", listed(added) | settings)
    return SlowTokenizer(model, added), 423


def as_internlm2(llama):
    """Each head of keys and of values follows the three heads of queries that share it."""
    names = {"embed_tokens": "tok_embeddings", "lm_head": "output", "self_attn.o_proj": "attention.wo"}
    names |= {"input_layernorm": "attention_norm", "post_attention_layernorm": "ffn_norm"}
    names |= {f"mlp.{name}_proj": f"feed_forward.w{n}" for n, name in enumerate(["gate", "down", "up"], 1)}
    weights = dict(llama)
    for layer in "model.layers.0", "model.layers.1":
        q, k, v = (weights.pop(f"{layer}.self_attn.{letter}_proj.weight").split(HIDDEN // 6) for letter in "qkv")
        weights[f"{layer}.attention.wqkv.weight"] = torch.cat([*q[:3], k[0], v[0], *q[3:], k[1], v[1]])
    return {re.sub("|".join(names), lambda found: names[found[0]], name): x for name, x in weights.items()}


def with_separate_experts(weights):
    """As transformers 4 stored them."""
    weights = dict(weights)
    for name in [name for name in weights if ".experts." in name]:
        owner, _, part = name.rpartition(".")
        for index, expert in enumerate(weights.pop(name)):
            parts = ["gate_proj", "up_proj"] if part == "gate_up_proj" else [part]
            weights |= {
                f"{owner}.{index}.{one}.weight": x for one, x in zip(parts, expert.chunk(len(parts)), strict=True)
            }
    return weights


def write_internvl(folder, llm, large, **more):
    folder.mkdir(parents=True)
    internlm = llm == "internlm2"
    words, vocabulary = (write_internlm2_tokenizer if internlm else write_qwen_tokenizer)(folder)
    model, text = plain_llm("llama" if internlm else llm, vocabulary, torch.bfloat16, use_cache=False, **more)
    text |= {"model_type": llm, "architectures": ["InternLM2ForCausalLM" if internlm else type(model).__name__]}
    # Its configs were saved whole, with every setting that transformers 4 had.
    text |= {"_attn_implementation_autoset": True, "max_length": 20, "do_sample": False, "bad_words_ids": None}
    text |= {
        "id2label": {"0": "LABEL_0", "1": "LABEL_1"},
        "pruned_heads": {},
        "return_dict": True,
        "torchscript": False,
    }
    if internlm:
        code = {"AutoConfig": "configuration_internlm2.InternLM2Config"}
        text |= {"bias": False, "attn_implementation": "flash_attention_2", "auto_map": code, "pad_token_id": 2}
    stored = as_internlm2(model.state_dict()) if internlm else with_separate_experts(model.state_dict())
    weights = randomized(intern_vit_shapes(large), torch.bfloat16, 5)
    weights |= {f"language_model.{name}": x for name, x in stored.items()}
    write_weights({name: x.bfloat16() for name, x in weights.items()}, folder, 1 + large)
    vision = {"model_type": "intern_vit_6b", "hidden_size": WIDTH, "intermediate_size": 64, "num_hidden_layers": 2}
    vision |= {"num_attention_heads": 2, "image_size": 448, "patch_size": 14, "drop_path_rate": 0.1, "use_moe": False}
    vision |= {"norm_type": "rms_norm" if large else "layer_norm", "qk_normalization": large, "qkv_bias": not large}
    settings = {
        "model_type": "internvl_chat",
        "architectures": ["InternVLChatModel"],
        "auto_map": {"AutoConfig": "configuration_internvl_chat.InternVLChatConfig"},
        "llm_config": text,
        "vision_config": vision,
        "downsample_ratio": 0.5,
        "dynamic_image_size": True,
        "force_image_size": 448,
        "max_dynamic_patch": 12,
        "min_dynamic_patch": 1,
        "pad2square": False,
        "ps_version": "v2",
        "select_layer": -1,
        "system_message": None,
        "template": "internvl2_5",
        "use_backbone_lora": 0,
        "use_llm_lora": 0,
        "use_thumbnail": True,
    }
    write_json(folder / "config.json", settings)
    write_json(folder / "generation_config.json", {"_from_model_config": True})
    write_json(folder / "preprocessor_config.json", {"feature_extractor_type": "CLIPFeatureExtractor", "size": 448})
    for name in "configuration_internvl_chat", "configuration_internlm2", "tokenization_internlm2":
        (folder / f"{name}.py").write_text("raise SystemExit('The checkpoint had its code run.')")
    return InternVL(model, weights, words, large)


_DYNAMIC = {"rope_scaling": {"type": "dynamic", "factor": 2.0}}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "norm_topk_prob": True}
LAYOUTS = {
    "llava-v1.5-7b": partial(write_llava, llm="vicuna", tiled=False),
    "llava-v1.6-vicuna-7b": partial(write_llava, llm="vicuna", tiled=True),
    "llava-v1.6-mistral-7b": partial(write_llava, llm="mistral", tiled=True),
    "llava-v1.6-34b": partial(write_llava, llm="yi", tiled=True),
    "InternVL2_5-26B": partial(write_internvl, llm="internlm2", large=True, **_DYNAMIC),
    "InternVL3-1B": partial(write_internvl, llm="qwen2", large=False, **_DYNAMIC),
    "InternVL3_5-1B": partial(write_internvl, llm="qwen3", large=False, head_dim=16),
    "InternVL3_5-30B-A3B": partial(write_internvl, llm="qwen3_moe", large=False, head_dim=16, **_EXPERTS),
}
"""By the name of the real checkpoint. Each writes a folder, and any encoder beside it, and gives the authors' side."""
