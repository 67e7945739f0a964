"""Real weights. These download three checkpoints, and take some minutes."""

import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageDraw, ImageFont
from transformers import AutoModelForImageTextToText, AutoProcessor

from visionbridge.export import export_model
from visionbridge.parity import verify
from visionbridge.runtime import load_image

pytestmark = pytest.mark.real
HOUSE = Path(__file__).parents[2] / "examples" / "house.png"


def greedy_answer(source, processor, image, question):
    content = [{"type": "image", "image": load_image(image)}, {"type": "text", "text": question}]
    options = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template([{"role": "user", "content": content}], **options)
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    ids = model.generate(**inputs, max_new_tokens=2048, do_sample=False, use_cache=True)
    return ids[0, inputs.input_ids.shape[1] :]


@pytest.mark.parametrize("name", ["SmolVLM-256M-Instruct", "SmolVLM2-256M-Video-Instruct"])
def test_chat_gives_transformers_greedy_answer(name, tmp_path):
    source, question = f"HuggingFaceTB/{name}", "What colour is the house?"
    export_model(source, tmp_path / "b", processor_overrides={"size.longest_edge": 1024})
    processor = AutoProcessor.from_pretrained(source, size={"longest_edge": 1024})
    ids = greedy_answer(source, processor, HOUSE, question)
    command = [
        sys.executable,
        "-m",
        "visionbridge",
        "chat",
        tmp_path / "b",
        HOUSE,
        "--prompt",
        question,
        "--backend",
        "cpu",
    ]
    answer = subprocess.check_output(command, text=True)
    assert answer == processor.decode(ids, skip_special_tokens=True) + "\n"
    assert "red" in answer.lower()


def page_with_a_table():
    page = Image.new("RGB", (1000, 640), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(26)
    pen.text((80, 50), "Quarterly sales report", "black", ImageFont.load_default(40))
    pen.text((80, 130), "Sales rose in every region, and most of all in the north.", "black", font)
    table = ["Region Units Revenue", "North 120 3,400", "South 85 2,150", "East 97 2,780", "West 64 1,920"]
    for row, line in enumerate(table):
        for column, text in enumerate(line.split()):
            left, top = 80 + 280 * column, 210 + 60 * row
            pen.rectangle((left, top, left + 280, top + 60), outline="black", width=2)
            pen.text((left + 16, top + 14), text, "black", font)
    pen.text((80, 550), "All figures are before tax.", "black", font)
    return page


def test_a_documents_markup_is_kept_and_verified_to_its_end(run):
    source, question = "ibm-granite/granite-docling-258M", "Convert this page to docling."
    page_with_a_table().save("page.png")
    export_model(source, "b", engine=False)
    processor = AutoProcessor.from_pretrained(source)
    ids = greedy_answer(source, processor, "page.png", question)
    expected = processor.decode(ids[:-1])
    assert re.search(r"<otsl>.*<\w+>Region<\w+>Units<\w+>Revenue<nl>.*</otsl>", expected)
    assert run("chat", "b", "page.png", "--prompt", question, "--backend", "cpu").out == expected + "\n"
    report = verify("b", ["page.png"], "cpu", "fp32,fp16", answers=True, questions=[question])
    report.check()
    for variant in report.variants:
        (gate,) = [gate for gate in variant.gates if gate.gate.endswith("answers")]
        assert (gate.metrics["tokens"], gate.metrics["cut_answers"]) == (len(ids), 0)
        assert variant.images[0].answers[0].reference == expected.strip()
