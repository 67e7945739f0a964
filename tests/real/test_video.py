"""Real SmolVLM2 on a clip, against transformers."""

import subprocess
import sys
from pathlib import Path

import clips
import numpy as np
import pytest
import torch
from skimage import data
from transformers import AutoModelForImageTextToText, AutoProcessor
from transformers.video_utils import VideoMetadata

from visionbridge import Encoder
from visionbridge.export import export_model
from visionbridge.integrations.transformers import chat, load_llm

pytestmark = pytest.mark.real
SOURCE, QUESTION = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "What does this video show?"


def test_the_greedy_answer_is_transformers_and_the_live_example_runs(tmp_path):
    photos = data.astronaut(), data.chelsea(), data.coffee()
    file = clips.clip(tmp_path / "a.mp4", [photo[:280, n * 8 : n * 8 + 360] for photo in photos for n in range(10)])
    encoder = Encoder.load(export_model(SOURCE, tmp_path / "b", precision=[]).folder, "cpu")
    ours = chat(load_llm(encoder), encoder, QUESTION, encoder.encode([file]), 32)

    # The processor chooses among all of the frames by itself.
    processor, frames = AutoProcessor.from_pretrained(SOURCE), np.stack(clips.decoded(file.read_bytes()))
    turn = [{"role": "user", "content": [{"type": "video"}, {"type": "text", "text": QUESTION}]}]
    text, metadata = processor.apply_chat_template(turn, add_generation_prompt=True), VideoMetadata(30, 10, duration=3)
    inputs = processor(
        text=[text], videos=[frames], video_metadata=[metadata], do_sample_frames=True, return_tensors="pt"
    )
    inputs.pop("video_metadata", None)
    model = AutoModelForImageTextToText.from_pretrained(SOURCE, dtype=torch.float32)
    ids = model.generate(**inputs, max_new_tokens=32, do_sample=False)[0, inputs.input_ids.shape[1] :]
    assert ours == processor.decode(ids, skip_special_tokens=True) and len(ours.split()) > 3

    example = Path(__file__).parents[2] / "examples/live_video.py"
    printed = subprocess.check_output([sys.executable, example, tmp_path / "b", file], text=True)
    assert all(f"{second} s: " in printed for second in range(3))
