"""Asks vLLM's offline engine about an image, from our embeddings: python examples/with_vllm.py BUNDLE MODEL IMAGE"""

import sys

from vllm import LLM, SamplingParams

from visionbridge import Encoder, VisionBridgeError
from visionbridge.integrations import vllm
from visionbridge.integrations.transformers import load_llm, load_tokenizer

if __name__ == "__main__":  # vLLM starts processes that import this file
    bundle, model, image = sys.argv[1:]
    encoder = Encoder.load(bundle)
    features = encoder.encode([image])
    turn = [{"role": "user", "content": [{"type": "image"}, {"type": "text", "text": "What colour is the house?"}]}]
    text = load_tokenizer(encoder).apply_chat_template(turn, add_generation_prompt=True, tokenize=False)
    try:
        request = vllm.image_request(encoder, text, features)
    except VisionBridgeError:  # vLLM takes no image embeddings for this family, so the whole prompt goes as embeddings
        request = vllm.embeds_request(encoder, text, features, load_llm(encoder, model).get_input_embeddings())

    routes = {"enable_mm_embeds": "multi_modal_data" in request, "enable_prompt_embeds": "prompt_embeds" in request}
    llm = LLM(model, max_model_len=4096, dtype="float32", enforce_eager=True, skip_mm_profiling=True, **routes)
    print(llm.generate(request, SamplingParams(temperature=0, max_tokens=16))[0].outputs[0].text)
