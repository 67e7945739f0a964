"""Generation with llama-cpp-python from a bundle's embeddings. The model needs no `mmproj` file, and nothing torch."""

import ctypes
import hashlib
import os
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import numpy as np

from visionbridge.bundle.folder import PathLike
from visionbridge.environment import choose_threads, require
from visionbridge.errors import BackendError, VisionBridgeError, summary
from visionbridge.integrations.generation import Chooser
from visionbridge.integrations.pairing import prompt_text, require_plain_sequence, with_deepstack
from visionbridge.runtime import Bridge, ImageFeatures, Prompt
from visionbridge.runtime.features import Features, flatten
from visionbridge.runtime.prompting.messages import Messages

__all__ = ["LlamaCppModel", "complete"]
_NOT_A_TOKEN = -1  # so that no later prompt is taken to share an image's cached keys
_LONGEST_DEFAULT_CONTEXT = 16384  # its memory is taken at once
_INSTEAD = "Use transformers, vLLM or SGLang."
_SAMPLE = "Is this the model's own vocabulary? 12 + 34 = 46."


def complete(
    llama: Any,
    bridge: Bridge,
    text: str | Messages,
    features: Features,
    add_special_tokens: bool | None = None,
    **options: Any,
) -> Any:
    """`llama.create_completion`, with its options and its result. `text` is messages, or a chat template's text."""
    require_plain_sequence(bridge, "llama.cpp", _INSTEAD)
    prompt = bridge.prompt(prompt_text(bridge, text), features, add_special_tokens=add_special_tokens)
    ids = _checked_ids(llama, bridge, prompt)
    bridge.check_context(prompt, features, llama.n_ctx())
    if llama.cache is not None:
        raise VisionBridgeError("llama.cpp's prompt cache cannot tell one image from another. Turn it off.")
    llama.reset()
    # All but the last token, which it evaluates itself once it has found the rest in its memory.
    _read(llama, ids[:-1], _joined(bridge, flatten(features)[0]))
    return llama.create_completion(ids.tolist(), **options)


class LlamaCppModel:
    """A GGUF file as a `LanguageModel`. The start that a prompt shares with the last one is not read again."""

    def __init__(self, bridge: Bridge, path: PathLike, context: int | None = None, threads: int | None = None) -> None:
        require_plain_sequence(bridge, "llama.cpp", _INSTEAD)
        require("A GGUF file", "llama")
        import llama_cpp

        threads = choose_threads(threads)
        try:
            # Opening only the vocabulary gives the settings, and takes no memory for the context.
            settings = llama_cpp.Llama(os.fspath(path), vocab_only=True, verbose=False).metadata
            trained = int(settings[f"{settings['general.architecture']}.context_length"])
            self.context: int | None = min(context or _LONGEST_DEFAULT_CONTEXT, trained)
            self._llama = llama_cpp.Llama(
                os.fspath(path),
                n_ctx=self.context,
                n_gpu_layers=-1,
                n_threads=threads,
                n_threads_batch=threads,
                flash_attn=True,  # as in llama.cpp's own server; the binding turns it off
                verbose=False,
            )
        except (KeyError, ValueError) as error:
            raise VisionBridgeError(f"llama.cpp cannot load {path} as a language model: {summary(error)}") from error
        self._bridge, self.vocabulary = bridge, self._llama.n_vocab()
        _checked_ids(self._llama, bridge, bridge.prompt(_SAMPLE))
        self.stop_ids: Sequence[int] = [self._llama.token_eos()]
        self._in_memory: list[int | bytes] = []
        """For each position that llama.cpp holds, its token or a digest of its embedding."""

    def generate(self, prompt: Prompt, features: Sequence[ImageFeatures], choose: Chooser) -> None:
        import llama_cpp

        llama = self._llama
        ids, embeddings = _checked_ids(llama, self._bridge, prompt), _joined(self._bridge, features)
        digests = (hashlib.sha256(embedding).digest() for embedding in embeddings)
        keys = [next(digests) if token == _NOT_A_TOKEN else token for token in ids.tolist()]
        pairs = zip(self._in_memory, keys[:-1], strict=False)  # the last token must be read, for its logits
        shared = sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        self._in_memory = []  # which stays true if anything below fails
        memory = llama_cpp.llama_get_memory(llama.ctx)
        # A recurrent model cannot go back, and one with a sliding window may have dropped the start.
        if (
            not llama_cpp.llama_memory_seq_rm(memory, 0, shared, -1)
            or llama_cpp.llama_memory_seq_pos_min(memory, 0) > 0
        ):
            llama_cpp.llama_memory_clear(memory, True)
            shared = 0
        llama.n_tokens = shared
        _read(llama, ids[shared:], embeddings[np.count_nonzero(ids[:shared] == _NOT_A_TOKEN) :])
        while True:
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(llama.ctx, -1), (self.vocabulary,))
            if (token := choose(logits)) is None:
                break
            llama.eval([token])
            keys.append(token)
        self._in_memory = keys


def _checked_ids(llama: Any, bridge: Bridge, prompt: Prompt) -> np.ndarray:
    """One prompt's ids, with no token at the images. Raises unless this is the LLM that the bundle is for."""
    if llama.n_embd() != bridge.hidden_size:
        raise VisionBridgeError(
            f"The embeddings are {bridge.hidden_size} wide, but the LLM's hidden size is {llama.n_embd()}."
        )
    slots = np.isin(prompt.input_ids[0], bridge.text.placeholder_ids)
    words = prompt.input_ids[0][~slots].tolist()
    if slots[-1]:
        raise VisionBridgeError("The prompt must end in text, as a chat template's does.")
    if max(words) >= llama.n_vocab() or _spelling(llama.detokenize(words, special=True)) != _spelling(
        bridge.decode(words).encode()
    ):
        raise VisionBridgeError("This is not the LLM that the bundle was exported for: its tokens are others.")
    return np.where(slots, _NOT_A_TOKEN, prompt.input_ids[0])


def _spelling(text: bytes) -> bytes:
    """Decoders differ in the spaces that they put around special tokens."""
    return b"".join(text.split())


def _joined(bridge: Bridge, images: Sequence[ImageFeatures]) -> np.ndarray:
    return np.concatenate([np.empty((0, bridge.hidden_size), np.float32), *map(with_deepstack, images)])


def _read(llama: Any, ids: np.ndarray, embeddings: np.ndarray) -> None:
    """Evaluate these after the `n_tokens` that it holds. There is an embedding for each id that is no token."""
    llama.eval([])  # this clears its keys and values beyond those
    for run in np.split(ids, np.flatnonzero(np.diff(ids == _NOT_A_TOKEN)) + 1):
        if run.size and run[0] == _NOT_A_TOKEN:
            own, embeddings = np.split(embeddings, [len(run)])
            for start in range(0, len(own), llama.n_batch):
                _read_embeddings(llama, own[start : start + llama.n_batch])
        else:
            llama.eval(run.tolist())


def _read_embeddings(llama: Any, embeddings: np.ndarray) -> None:
    import llama_cpp

    count, start = len(embeddings), llama.n_tokens
    batch = llama_cpp.llama_batch_init(count, embeddings.shape[1], 1)
    try:
        batch.n_tokens = count
        ctypes.memmove(batch.embd, np.ascontiguousarray(embeddings, np.float32).tobytes(), embeddings.size * 4)
        for index in range(count):
            batch.pos[index], batch.logits[index] = start + index, 0
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
        if status := llama_cpp.llama_decode(llama.ctx, batch):
            raise BackendError(f"llama.cpp failed on an image's embeddings, with status {status}.")
    finally:
        llama_cpp.llama_batch_free(batch)
    llama.input_ids[start : start + count] = _NOT_A_TOKEN
    llama.n_tokens += count
