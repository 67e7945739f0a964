"""Real weights. These download two checkpoints, and take some minutes."""

import subprocess
import sys
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from visionbridge.export import export_model
from visionbridge.runtime import load_image

pytestmark = pytest.mark.real
HOUSE = Path(__file__).parents[2] / "examples" / "house.png"


@pytest.mark.parametrize("name", ["SmolVLM-256M-Instruct", "SmolVLM2-256M-Video-Instruct"])
def test_chat_gives_transformers_greedy_answer(name, tmp_path):
    source, question = f"HuggingFaceTB/{name}", "What colour is the house?"
    export_model(source, tmp_path / "b", processor_overrides={"size.longest_edge": 1024})
    processor = AutoProcessor.from_pretrained(source, size={"longest_edge": 1024})
    content = [{"type": "image", "image": load_image(HOUSE)}, {"type": "text", "text": question}]
    inputs = processor.apply_chat_template(
        [{"role": "user", "content": content}],
        add_generation_prompt=True,
        tokenize=True,
        return_dict=True,
        return_tensors="pt",
    )
    model = AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)
    ids = model.generate(**inputs, max_new_tokens=256, do_sample=False)[0, inputs.input_ids.shape[1] :]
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
