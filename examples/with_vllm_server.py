"""Sends embeddings to `vllm serve MODEL --enable-mm-embeds`: python examples/with_vllm_server.py BUNDLE URL IMAGE"""

import sys

import httpx

from visionbridge import Encoder
from visionbridge.integrations.vllm import chat_part

bundle, url, image = sys.argv[1:]
encoder = Encoder.load(bundle)
content = [chat_part(encoder, *encoder.encode([image])), {"type": "text", "text": "What colour is the house?"}]
body = {"messages": [{"role": "user", "content": content}], "temperature": 0, "max_tokens": 16}
reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=600).raise_for_status()
print(reply.json()["choices"][0]["message"]["content"])
