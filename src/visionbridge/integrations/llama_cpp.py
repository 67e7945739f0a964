"""Generation with llama-cpp-python from a bundle's embeddings. The model needs no `mmproj` file."""

import ctypes
from typing import Any

import numpy as np

from visionbridge.errors import VisionBridgeError
from visionbridge.integrations.pairing import require_plain_sequence, with_deepstack
from visionbridge.runtime import Bridge
from visionbridge.runtime.features import Features, flatten

__all__ = ["complete"]
_NOT_A_TOKEN = -1  # so that no later prompt is taken to share an image's cached keys


def complete(
    llama: Any, bridge: Bridge, text: str, features: Features, add_special_tokens: bool | None = None, **options: Any
) -> Any:
    """`llama.create_completion`, with its options and its result. `text` is as a chat template gives it."""
    require_plain_sequence(bridge, "llama.cpp", "Use transformers, vLLM or SGLang.")
    prompt = bridge.prompt(text, features, add_special_tokens=add_special_tokens)
    if llama.n_embd() != bridge.hidden_size:
        raise VisionBridgeError(
            f"The embeddings are {bridge.hidden_size} wide, but the LLM's hidden size is {llama.n_embd()}."
        )
    bridge.check_context(prompt, features, llama.n_ctx())
    slots = prompt.input_ids[0] == bridge.text.placeholder_id
    ids = np.where(slots, _NOT_A_TOKEN, prompt.input_ids[0])
    words = ids[~slots].tolist()
    if slots[-1]:
        raise VisionBridgeError("The prompt must end in text, as a chat template's does.")
    if max(words) >= llama.n_vocab() or _spelling(llama.detokenize(words, special=True)) != _spelling(
        bridge.decode(words).encode()
    ):
        raise VisionBridgeError("This is not the LLM that the bundle was exported for: its tokens are others.")
    if llama.cache is not None:
        raise VisionBridgeError("llama.cpp's prompt cache cannot tell one image from another. Turn it off.")

    embeddings = np.concatenate(
        [np.empty((0, bridge.hidden_size), np.float32), *map(with_deepstack, flatten(features)[0])]
    )
    llama.reset()
    llama.eval([])  # this clears its keys and values
    # All but the last token, which it evaluates itself once it has found the rest in its memory.
    for run in np.split(np.arange(len(ids) - 1), np.flatnonzero(np.diff(slots[:-1])) + 1):
        if run.size and slots[run[0]]:
            own, embeddings = np.split(embeddings, [len(run)])
            for start in range(0, len(own), llama.n_batch):
                _evaluate(llama, own[start : start + llama.n_batch])
        else:
            llama.eval(ids[run].tolist())
    return llama.create_completion(ids.tolist(), **options)


def _spelling(text: bytes) -> bytes:
    """Decoders differ in the spaces that they put around special tokens."""
    return b"".join(text.split())


def _evaluate(llama: Any, embeddings: np.ndarray) -> None:
    import llama_cpp

    batch, start = llama_cpp.llama_batch_init(len(embeddings), embeddings.shape[1], 1), llama.n_tokens
    try:
        batch.n_tokens = len(embeddings)
        ctypes.memmove(batch.embd, np.ascontiguousarray(embeddings, np.float32).tobytes(), embeddings.size * 4)
        for index in range(len(embeddings)):
            batch.pos[index], batch.n_seq_id[index], batch.seq_id[index][0], batch.logits[index] = (
                start + index,
                1,
                0,
                0,
            )
        if status := llama_cpp.llama_decode(llama.ctx, batch):
            raise VisionBridgeError(f"llama.cpp failed on an image's embeddings, with status {status}.")
    finally:
        llama_cpp.llama_batch_free(batch)
    llama.input_ids[start : start + len(embeddings)] = _NOT_A_TOKEN
    llama.n_tokens += len(embeddings)
