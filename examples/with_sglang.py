"""Asks SGLang's engine about an image, from our embeddings: python examples/with_sglang.py BUNDLE MODEL IMAGE"""

import sys

from sglang import Engine

from visionbridge import Encoder
from visionbridge.integrations.sglang import generate_arguments
from visionbridge.integrations.transformers import load_tokenizer

if __name__ == "__main__":  # SGLang starts processes that import this file
    bundle, model, image = sys.argv[1:]
    encoder = Encoder.load(bundle)
    turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What colour is the house?"}]}]
    text = load_tokenizer(encoder).apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    arguments = generate_arguments(encoder, text, encoder.encode([image]))

    engine = Engine(model_path=model, dtype="bfloat16")
    print(engine.generate(**arguments, sampling_params={"temperature": 0, "max_new_tokens": 16})["text"])
    engine.shutdown()
