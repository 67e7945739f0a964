"""What a bundle needs of a plain language model.

Only its tokenizer, its config and a few rows of its embedding table are read.
"""

from transformers import AutoTokenizer

from visionbridge.bundle.text import Layout
from visionbridge.checkpoints.adapters import Adapter
from visionbridge.checkpoints.locating import Checkpoint
from visionbridge.checkpoints.partial_loading import sample_embedding
from visionbridge.errors import VisionBridgeError
from visionbridge.export.processors.tokenizers import token_id
from visionbridge.export.sources.base import Language

PLACEHOLDER = "<image>"


def load_language(llm: Checkpoint, adapter: Adapter | None = None) -> Language:
    """With no placeholder in the vocabulary, an image's embeddings go before the text."""
    words = adapter.source if adapter is not None and adapter.source.has_tokenizer else llm
    if not words.has_tokenizer:
        raise VisionBridgeError(f"{llm.location} has no tokenizer. Copy that of the model it was tuned from into it.")
    tokenizer = words.load(AutoTokenizer, "the tokenizer")
    layout = Layout(place="front" if token_id(tokenizer, PLACEHOLDER) is None else "marker")
    return Language(tokenizer, PLACEHOLDER, layout, tokenizer.chat_template, None, *sample_embedding(llm, adapter))
