"""Asks llama.cpp about an image, from our embeddings: python examples/with_llama_cpp.py BUNDLE MODEL.gguf IMAGE"""

import sys

from llama_cpp import Llama

from visionbridge import Encoder
from visionbridge.integrations.llama_cpp import complete

SMOLVLM_PROMPT = "<|im_start|>User:<image>What colour is the house?<end_of_utterance>\nAssistant:"

bundle, model, image = sys.argv[1:]
encoder, llama = Encoder.load(bundle), Llama(model, n_ctx=4096, verbose=False)
result = complete(llama, encoder, SMOLVLM_PROMPT, encoder.encode([image]), temperature=0, max_tokens=32)
print(result["choices"][0]["text"])
