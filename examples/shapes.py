"""Teaches a text-only LLM to name shapes and colours, and scores it on new images: python examples/shapes.py DIR"""

import json
import random
import subprocess
import sys
from pathlib import Path

from PIL import Image, ImageDraw

from visionbridge import Encoder
from visionbridge.integrations.transformers import chat, load_llm

MODELS = "--encoder", "google/siglip-base-patch16-224", "--llm", "HuggingFaceTB/SmolLM2-135M-Instruct"
COLOURS = "red", "green", "blue", "yellow", "purple", "orange"
SHAPES = {"circle": 64, "triangle": 3, "square": 4, "hexagon": 6}
NEW_IMAGES = 96


def draw(seed: int) -> tuple[Image.Image, str, str]:
    dice = random.Random(seed)
    colour, shape, radius = dice.choice(COLOURS), dice.choice(list(SHAPES)), dice.randint(40, 90)
    centre = dice.randint(radius, 224 - radius), dice.randint(radius, 224 - radius)
    image = Image.new("RGB", (224, 224), (dice.randint(190, 255),) * 3)
    ImageDraw.Draw(image).regular_polygon((centre, radius), SHAPES[shape], dice.randint(-20, 20), colour)
    return image, colour, shape


folder = Path(sys.argv[1])
data, projector, bundle = folder / "data", folder / "projector.safetensors", folder / "bundle"
if not (data / "metadata.jsonl").exists():
    data.mkdir(parents=True, exist_ok=True)
    lines = []
    for seed in range(640):
        image, colour, shape = draw(seed)
        image.save(data / f"{seed}.png")
        lines.append(json.dumps({"file_name": f"{seed}.png", "text": f"A {colour} {shape}."}))
    (data / "metadata.jsonl").write_text("\n".join(lines))

command = sys.executable, "-m", "visionbridge"
if not projector.exists():
    training = "--kind", "perceiver", "--queries", "4", "--width", "256", "--epochs", "4", "--batch", "8"
    subprocess.run([*command, "align", data, *MODELS, *training, "--out", projector], check=True)
subprocess.run([*command, "export", *MODELS, "--projector", projector, "--out", bundle, "--force"], check=True)

encoder = Encoder.load(bundle)
llm, right = load_llm(encoder), 0
for seed in range(10_000, 10_000 + NEW_IMAGES):
    image, colour, shape = draw(seed)
    right += chat(llm, encoder, "Describe this image.", encoder.encode([image]), 8) == f"A {colour} {shape}."
print(
    f"Colour and shape both right on {right} of {NEW_IMAGES} new images; chance is 1 in {len(COLOURS) * len(SHAPES)}."
)
