"""Answers two questions in one padded batch, from a bundle's embeddings: python examples/embed.py BUNDLE"""

import sys
from pathlib import Path

from visionbridge import Encoder
from visionbridge.integrations.transformers import generate, load_llm, load_tokenizer

encoder = Encoder.load(sys.argv[1])
llm, tokenizer = load_llm(encoder), load_tokenizer(encoder)

features = encoder.encode([Path(__file__).with_name("house.png")], on_device=True)
turns = [
    [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What colour is the house?"}]}],
    [{"role": "user", "content": [{"type": "text", "text": "What is the capital of France?"}]}],
]
prompt = encoder.prompt(tokenizer.apply_chat_template(turns, add_generation_prompt=True, tokenize=False), features)
ids = generate(llm, encoder, prompt, features, max_new_tokens=16, do_sample=False)
print(*tokenizer.batch_decode(ids[:, prompt.input_ids.shape[1] :], skip_special_tokens=True), sep="\n")
