"""Checkpoints in their authors' layouts, against what the authors' code makes of them."""

import random
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pytest
import torch
from original_layouts import LAYOUTS, with_pillow, with_torchvision
from published import edit_json
from safetensors.torch import load_file, save_file
from sentencepiece.sentencepiece_model_pb2 import ModelProto
from support import pictures, relative_error

from visionbridge import Encoder, Video, VisionBridgeError
from visionbridge.bundle.gates import compare_pixels
from visionbridge.checkpoints.adapters import Adapter
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.checkpoints.originals import converted
from visionbridge.checkpoints.partial_loading import load_llm
from visionbridge.export import export_model
from visionbridge.export.sources.models import load_model_source
from visionbridge.integrations import transformers as integration
from visionbridge.parity import verify
from visionbridge.runtime.media.tiling import make_tiles

EXPORTED = ["llava-v1.5-7b", "llava-v1.6-mistral-7b", "InternVL2_5-26B", "InternVL3-1B"]
TEXTS = [
    "<image>\nWhat is in this picture?",
    " Is <image> like<image><image>  this?</s><image></s> Or</s>this<image>",
    "<|im_start|>user\n<image>\n\n    图片 <h1>12,345 déjà vu<|im_end|> <s>",
    "No image.",
]


@dataclass(frozen=True)
class Case:
    authors: Any
    checkpoint: Path
    bundle: Path
    encoder: Encoder
    llm: Any


@pytest.fixture(scope="module")
def case_of(tmp_path_factory):
    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("original")
        authors = LAYOUTS[name](folder / name)
        export_model(folder / name, folder / "bundle", precision="fp32", engine=False)
        encoder = Encoder.load(folder / "bundle", "cpu")
        return Case(authors, folder / name, folder / "bundle", encoder, integration.load_llm(encoder))

    return make


@pytest.fixture(scope="module", params=EXPORTED)
def case(request, case_of):
    return case_of(request.param)


def source_of(folder, **options):
    return load_model_source(Checkpoint.find(folder), options.pop("processor", None), {}, **options)


def as_authors_write(ids, placeholder):
    return [-200 if id == placeholder else id for id in np.ravel(ids).tolist()]


def message(role, text):
    image, rest = {"type": "image"}, text.removeprefix("<image>\n")
    return {"role": role, "content": text if rest == text else [image, {"type": "text", "text": rest}]}


def test_pixels_are_the_authors(case):
    seeded, rule = random.Random(1), case.encoder.manifest.geometry
    for image in pictures(*[(seeded.randint(8, 1100), seeded.randint(8, 1100)) for _ in range(12)]):
        ours, expected = make_tiles(image, rule.plan(*image.size)), np.stack(case.authors.tiles(image, with_pillow))
        if "v1.6" in case.checkpoint.name:  # whose authors put the whole image first
            ours = np.roll(ours, 1, axis=0)
        assert compare_pixels([(ours, expected)]).failures == ()


def test_embeddings_are_the_authors(case):
    # A small square ties two canvases, and at 704 x 396 transformers' LLaVA-NeXT keeps other rows.
    images = pictures((300, 300), (704, 396), (333, 500), (900, 121), (7, 3))
    for image, features in zip(images, case.encoder.encode(images), strict=True):
        assert relative_error(features.embeddings, case.authors.rows(image).numpy()) < 1e-4


def test_token_counts_are_the_authors_at_many_sizes(case_of):
    llava, internvl, seeded = case_of("llava-v1.6-mistral-7b"), case_of("InternVL3-1B"), random.Random(0)
    sizes = [(seeded.randint(20, 2500), seeded.randint(20, 2500)) for _ in range(1000)]
    counting = source_of(llava.checkpoint).language.processor._get_num_multimodal_tokens
    for width, height in [*sizes, (1408, 792), (792, 1408), (352, 110), (336, 336), (1000, 800), (448, 448)]:
        rows, columns = map(len, llava.authors.kept(width, height))
        assert llava.encoder.count_tokens(width, height) == 576 + rows * (columns + 1)
        assert counting([(height, width)]).num_image_tokens == [576 + rows * (columns + 1)]
        tiles = np.prod(internvl.authors.grid(width, height))
        assert internvl.encoder.count_tokens(width, height) == 256 * (tiles + (tiles > 1))


@pytest.mark.parametrize("text", TEXTS)
def test_ids_are_the_authors(case, text):
    features = case.encoder.encode(pictures((60, 60))) * text.count("<image>")
    prompt = case.encoder.prompt(text.replace("<image>", case.encoder.text.image_marker), features)
    expected = case.authors.ids(text, [len(image.embeddings) for image in features])
    assert as_authors_write(prompt.input_ids, case.encoder.text.placeholder_id) == expected


@torch.no_grad()
def test_a_conversation_gives_the_authors_logits(case):
    said, (image,) = ["<image>\nWhat is this?", "A cat.", "Why?"], pictures((200, 150))
    messages = [message(role, text) for role, text in zip(["user", "assistant", "user"], said, strict=True)]
    messages[0]["content"][0]["image"] = image
    prompt, features = case.encoder.encode_messages(messages)
    ours = case.llm(**integration.model_inputs(case.llm, case.encoder, prompt, features)).logits
    expected = case.authors.llm(inputs_embeds=case.authors.embedded(case.authors.prompt(*said), [image])).logits
    torch.testing.assert_close(ours, expected, atol=1e-3, rtol=0)


def test_chat_gives_the_authors_answer(case):
    images, question = pictures((200, 150)), "What is this?"
    embeddings = case.authors.embedded(case.authors.prompt(f"<image>\n{question}"), images)
    stop = case.llm.generation_config.eos_token_id
    (ids,) = case.authors.llm.generate(inputs_embeds=embeddings, max_new_tokens=6, do_sample=False, eos_token_id=stop)
    prompt = integration.chat_prompt(case.encoder, question, features := case.encoder.encode(images))
    assert integration.greedy_answer(case.llm, case.encoder, prompt, features, 6) == ids.tolist()
    assert case.encoder.decode([stop]) == ("</s>" if "llava" in case.checkpoint.name else "<|im_end|>")


def test_the_commands_take_an_original_checkpoint(run, case_of):
    case = case_of("llava-v1.5-7b")
    assert run("export", case.checkpoint, "--out", "bundle", "--no-engine").code == 0
    assert run("verify", "bundle", "--backend", "cpu").code == 0
    answer = integration.chat(case.llm, case.encoder, "Why?", case.encoder.encode(["photo.png"]), 6)
    done = run("chat", "bundle", "photo.png", "--prompt", "Why?", "--max-new-tokens", 6, "--backend", "cpu")
    assert (done.code, done.out.strip()) == (0, answer.strip())


def test_a_repetition_penalty_works_although_the_llm_has_no_image_token(case_of):
    case = case_of("llava-v1.5-7b")
    assert case.encoder.text.placeholder_id == len(case.llm.get_input_embeddings().weight)
    features = case.encoder.encode(pictures((60, 60)))
    prompt = case.encoder.prompt("<image>\nWhy?", features)
    options = {"repetition_penalty": 1.5, "max_new_tokens": 2, "min_new_tokens": 2}
    assert (
        integration.generate(case.llm, case.encoder, prompt, features, **options).shape[1] == prompt.input_ids.size + 2
    )


def test_a_users_text_cannot_end_a_turn_or_stand_for_an_image(case):
    text = "Say </s> and<|im_end|> <image><IMG_CONTEXT> twice"
    prompt, _ = case.encoder.encode_messages([{"role": "user", "content": text}])
    plain, _ = case.encoder.encode_messages([{"role": "user", "content": "Say"}])
    controls = [case.encoder.text.placeholder_id, case.llm.generation_config.eos_token_id]
    assert np.isin(prompt.input_ids, controls).sum() == np.isin(plain.input_ids, controls).sum()
    assert text in case.encoder.decode(prompt.input_ids[0].tolist())


def test_verify_passes_with_answers(case):
    report = verify(case.bundle, pictures((200, 150)), "cpu", "fp32", answers=True, max_new_tokens=4)
    report.check()
    assert {"pixels", "prompt", "fp32 answers"} <= {gate.gate for gate in report.variants[0].gates}


def test_a_videos_frames_are_numbered_as_the_authors_do(case_of):
    case, frames = case_of("InternVL3-1B"), pictures((160, 120), (160, 120))
    content = [{"type": "video", "video": Video(frames, timestamps=[0, 1])}, {"type": "text", "text": "What?"}]
    prompt, features = case.encoder.encode_messages([{"role": "user", "content": content}])
    expected = case.authors.ids(case.authors.prompt("Frame1: <image>\nFrame2: <image>\nWhat?"), [256, 256])
    assert as_authors_write(prompt.input_ids, case.encoder.text.placeholder_id) == expected
    rows = case.authors.tile_rows([with_torchvision(frame, (448, 448)) for frame in frames])
    assert relative_error(features[0].embeddings, rows.numpy()) < 1e-4


@pytest.mark.parametrize("name", [name for name in LAYOUTS if name not in EXPORTED])
@torch.no_grad()
def test_the_other_llms_give_the_authors_ids_and_logits(name, tmp_path):
    authors, (image,) = LAYOUTS[name](tmp_path / "renamed"), pictures((200, 150))
    source, said = source_of(tmp_path / "renamed"), ["<image>\nWhat is <h1>this?", "A cat.", "Why?"]
    processor = source.language.processor
    messages = [message(role, text) for role, text in zip(["user", "assistant", "user"], said, strict=True)]
    ids = processor(text=processor.apply_chat_template(messages, add_generation_prompt=True), images=[image]).input_ids
    rows = source.reference.image_embeddings(image)
    assert as_authors_write(ids, processor.image_token_id) == authors.ids(authors.prompt(*said), [len(rows)])
    assert relative_error(rows, authors.rows(image).numpy()) < 1e-4
    llm = load_llm(converted(Checkpoint.find(tmp_path / "renamed")), source.provenance.tower_modules, torch.float32)
    words = torch.arange(20)[None]
    torch.testing.assert_close(llm(input_ids=words).logits, authors.llm(words).logits, atol=1e-4, rtol=0)


def test_a_system_message_replaces_the_authors_and_other_roles_are_refused(case):
    text = case.encoder.render_messages([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"}])
    assert "Be brief." in text and "curious" not in text and "InternVL" not in text
    with pytest.raises(VisionBridgeError, match="only those of the user and the assistant"):
        case.encoder.render_messages([{"role": "user", "content": "Hi"}, {"role": "system", "content": "Be brief."}])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("llava-llama-2-13b/checkpoint-10", "natural language.\n<</SYS>>\n\nA [/INST] B </s><s>[INST] C [/INST]"),
        ("tuned", "questions. USER: A ASSISTANT: B</s>USER: C ASSISTANT:"),
        ("with-template", "C!"),
    ],
)
def test_llavas_conversation_follows_its_name_or_its_own_template(name, expected, tmp_path, caplog):
    LAYOUTS["llava-v1.5-7b"](tmp_path / name)
    if name == "with-template":
        (tmp_path / name / "chat_template.jinja").write_text("{{ messages[-1]['content'] }}!")
    messages = [message(role, text) for role, text in zip(["user", "assistant", "user"], "ABC", strict=True)]
    processor = converted(Checkpoint.find(tmp_path / name)).processor()
    assert processor.apply_chat_template(messages, add_generation_prompt=True).endswith(expected)
    assert ("assumes LLaVA-1.5's" in caplog.text) == (name == "tuned")


def test_llavas_copy_of_the_encoder_is_read_only_if_it_was_trained(tmp_path, caplog):
    authors, (image,) = LAYOUTS["llava-v1.6-vicuna-7b"](tmp_path / "llava-v1"), pictures((336, 336))
    expected = authors.rows(image).numpy()
    edit_json(tmp_path / "llava-v1/config.json", lambda config: config.pop("unfreeze_mm_vision_tower"))
    assert relative_error(source_of(tmp_path / "llava-v1").reference.image_embeddings(image), expected) > 0.1
    assert "set unfreeze_mm_vision_tower" in caplog.text
    edit_json(tmp_path / "llava-v1/config.json", lambda config: config.update(unfreeze_mm_vision_tower=True))
    (tmp_path / "clip/pytorch_model.bin").unlink()
    assert relative_error(source_of(tmp_path / "llava-v1").reference.image_embeddings(image), expected) < 1e-4


def test_verify_takes_an_encoder_that_has_moved(case_of, tmp_path):
    case = case_of("llava-v1.5-7b")
    assert case.encoder.manifest.source.parts["encoder"].name == "clip"
    clip = (case.checkpoint.parent / "clip").rename(tmp_path / "moved")
    try:
        with pytest.raises(VisionBridgeError, match="Set mm_vision_tower"):
            verify(case.bundle, pictures((90, 60)), "cpu", "fp32")
        verify(case.bundle, pictures((90, 60)), "cpu", "fp32", parts={"encoder": clip}).check()
    finally:
        clip.rename(case.checkpoint.parent / "clip")


@torch.no_grad()
def test_a_lora_from_llavas_own_code_is_merged(tmp_path):
    import peft

    authors, (image,) = LAYOUTS["llava-v1.5-7b"](tmp_path / "llava-v1"), pictures((336, 336))
    tuned = peft.get_peft_model(authors.llm, peft.LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    tuned.save_pretrained(tmp_path / "lora")
    authors.weights["model.mm_projector.2.bias"] += 1
    projector = {f"base_model.model.{name}": x for name, x in authors.weights.items() if "projector" in name}
    torch.save(projector, tmp_path / "lora/non_lora_trainables.bin")
    adapter = Checkpoint.find(tmp_path / "lora", kind="adapter")
    source = source_of(tmp_path / "llava-v1", adapter=adapter)
    assert relative_error(source.reference.image_embeddings(image), authors.rows(image).numpy()) < 1e-4
    checkpoint, words = converted(Checkpoint.find(tmp_path / "llava-v1")), torch.arange(20)[None]
    llm = load_llm(checkpoint, source.provenance.tower_modules, torch.float32, Adapter.read(adapter))
    torch.testing.assert_close(llm(input_ids=words).logits, tuned(input_ids=words).logits, atol=1e-4, rtol=0)

    (tmp_path / "lora/config.json").write_text('{"image_aspect_ratio": "square"}')
    with pytest.raises(VisionBridgeError, match="trained with image_aspect_ratio='square'"):
        source_of(tmp_path / "llava-v1", adapter=adapter)


@torch.no_grad()
def test_internvls_own_head_is_kept_where_its_llms_config_would_tie_it(tmp_path):
    authors, words = LAYOUTS["InternVL3-1B"](tmp_path / "model"), torch.arange(20)[None]
    edit_json(tmp_path / "model/config.json", lambda config: config["llm_config"].update(tie_word_embeddings=True))
    llm = load_llm(
        converted(Checkpoint.find(tmp_path / "model")), ("vision_tower", "multi_modal_projector"), torch.float32
    )
    torch.testing.assert_close(llm(input_ids=words).logits, authors.llm(words).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("name", "setting", "value", "message"),
    [
        ("llava-v1.5-7b", "architectures", ["LlavaQwenForCausalLM"], "LlavaQwenForCausalLM.*--projector"),
        ("llava-v1.5-7b", "model_type", "llava_mpt", "llava_mpt"),
        ("llava-v1.5-7b", "mm_projector_type", "linear", "mlp2x_gelu.*--projector"),
        ("llava-v1.5-7b", "mm_use_im_start_end", True, "mm_use_im_start_end=True"),
        ("llava-v1.5-7b", "mm_resampler_type", "perceiver", "mm_resampler_type"),
        ("llava-v1.5-7b", "s2", True, "s2=True"),
        ("llava-v1.5-7b", "image_aspect_ratio", "anyres_max_9", "anyres_max_9"),
        ("llava-v1.5-7b", "image_aspect_ratio", "anyres", "mm_patch_merge_type='flat'"),
        ("llava-v1.5-7b", "mm_vision_tower", "/moved/away/clip", "Set mm_vision_tower"),
        ("llava-v1.5-7b", "mm_vision_tower", ".", "is a llava model, not CLIP"),
        ("llava-v1.6-34b", "mm_vision_select_feature", "cls_patch", "cls_patch"),
        ("llava-v1.6-34b", "image_grid_pinpoints", [[336, 500]], "image_grid_pinpoints"),
        ("InternVL3-1B", "llm_config.architectures", ["Phi3ForCausalLM"], "Phi3ForCausalLM.*Qwen2ForCausalLM.*-hf"),
        ("InternVL3-1B", "template", "internvl3_5_gpt_oss", "template='internvl3_5_gpt_oss'"),
        ("InternVL3-1B", "ps_version", "v1", "ps_version='v1'"),
        ("InternVL3-1B", "downsample_ratio", 0.25, "downsample_ratio"),
        ("InternVL3-1B", "force_image_size", 336, "force_image_size=336"),
        ("InternVL3-1B", "pad2square", True, "pad2square"),
        ("InternVL3-1B", "use_thumbnail", False, "use_thumbnail"),
        ("InternVL3-1B", "use_llm_lora", 16, "merge_lora"),
        ("InternVL3-1B", "vision_config.use_moe", True, "use_moe"),
        ("InternVL2_5-26B", "vision_config.layer_norm_eps", 1e-5, "layer_norm_eps"),
        ("InternVL2_5-26B", "llm_config.quantization_config", {"quant_method": "awq"}, "InternLM2.*quantized"),
    ],
)
def test_a_setting_that_is_not_implemented_is_refused(name, setting, value, message, tmp_path):
    LAYOUTS[name](tmp_path / name)
    part, _, key = setting.rpartition(".")
    edit_json(tmp_path / name / "config.json", lambda config: config.get(part, config).update({key: value}))
    with pytest.raises(VisionBridgeError, match=message):
        source_of(tmp_path / name)


def with_weight(name):
    return lambda folder: save_file(load_file(file := folder / "model.safetensors") | {name: torch.ones(1)}, file)


def with_tokenizer_setting(**settings):
    return lambda folder: edit_json(folder / "tokenizer_config.json", lambda config: config.update(settings))


def with_even_scores(folder):
    """As in a vocabulary that was put together by hand. SentencePiece then joins whichever pair comes first."""
    model = ModelProto.FromString((folder / "tokenizer.model").read_bytes())
    for piece in model.pieces:
        piece.score = 0
    (folder / "tokenizer.model").write_bytes(model.SerializeToString())


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("llava-v1.5-7b", with_even_scores, "other ids than SentencePiece"),
        ("InternVL3-1B", with_weight("gating.0.weight"), "gating.0.weight, which is of a part that is not supported"),
        ("InternVL3-1B", lambda folder: (folder / "vocab.json").unlink(), "has no tokenizer"),
        ("llava-v1.5-7b", lambda folder: (folder / "tokenizer.model").unlink(), "has no tokenizer.model"),
        ("llava-v1.5-7b", lambda folder: (folder / "tokenizer.model").write_text("version https"), "tokenizer.model"),
        ("llava-v1.5-7b", with_tokenizer_setting(add_eos_token=True), "add_eos_token"),
        ("llava-v1.6-34b", with_tokenizer_setting(legacy=False), "symbols of its own"),
    ],
)
def test_a_file_that_cannot_be_followed_is_refused(name, damage, message, tmp_path):
    LAYOUTS[name](tmp_path / name)
    damage(tmp_path / name)
    with pytest.raises(VisionBridgeError, match=message):
        source_of(tmp_path / name)


def test_a_processor_cannot_be_borrowed(tmp_path):
    LAYOUTS["llava-v1.5-7b"](tmp_path / "llava-v1")
    with pytest.raises(VisionBridgeError, match="cannot borrow"):
        source_of(tmp_path / "llava-v1", processor=Checkpoint.find(tmp_path / "clip", kind="processor"))
