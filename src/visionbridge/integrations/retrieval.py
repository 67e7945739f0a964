"""ColPali's and ColQwen2's embeddings for search, from a bundle's. The model's own tower is never loaded."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from visionbridge.bundle.folder import PathLike
from visionbridge.checkpoints.wrappers import RETRIEVERS
from visionbridge.errors import VisionBridgeError
from visionbridge.integrations.loading import load_with_processor
from visionbridge.runtime import Bridge, ImageFeatures
from visionbridge.runtime.features import flatten

__all__ = ["Retriever"]


class Retriever:
    """Gives a page or a query one unit vector for each of its tokens.

    Args:
        encoder: An `Encoder` or a `Bridge`, of a ColPali or ColQwen2 bundle.
        model: The hub id or folder of the bundle's source, if the bundle cannot find it.
        processor: A loaded processor, in place of the source's. It words the prompts.
        dtype, device, adapter: As in `load_llm`.

    Raises:
        VisionBridgeError: The bundle is of another kind of model, or its source cannot be loaded.
    """

    def __init__(
        self,
        encoder: Bridge,
        model: PathLike | None = None,
        processor: Any = None,
        dtype: Any = None,
        device: str | None = None,
        adapter: PathLike | None = None,
    ) -> None:
        if (family := encoder.manifest.source.family) not in RETRIEVERS:
            raise VisionBridgeError(f"A {family} model gives no embeddings for search, as ColPali and ColQwen2 do.")
        self._encoder = encoder
        self.model, self.processor = load_with_processor(encoder, model, processor, dtype, device, adapter)

    @torch.no_grad()
    def embed_pages(self, features: Sequence[ImageFeatures], mrope: bool = False) -> list[Tensor]:
        """Run the language model on these pages, as one batch.

        Args:
            features: What `encode` gave for the pages.
            mrope: Give ColQwen2 each token's row and column. transformers gives it flat positions.

        Returns:
            `[tokens, embedding_dim]` for each page, with the tokens of its prompt and without padding.

        Raises:
            VisionBridgeError: Another tower made the features, or the model has no M-RoPE.
        """
        encoder, pages = self._encoder, [[page] for page in flatten(features)[0]]
        if mrope and encoder.text.layout.positions != "mrope":
            raise VisionBridgeError("This model has no positions in two dimensions. Leave mrope out.")
        if not pages:
            return []
        prompt = encoder.prompt([self.processor.visual_prompt_prefix] * len(pages), pages, padding_side="right")
        arrays = {
            "attention_mask": prompt.attention_mask,
            "token_type_ids": prompt.token_type_ids,
            "position_ids": prompt.position_ids if mrope else None,
        }
        embeddings = encoder.stitch(prompt, pages, self.model.get_input_embeddings())
        return self._embed({"inputs_embeds": embeddings} | {name: x for name, x in arrays.items() if x is not None})

    @torch.no_grad()
    def embed_queries(self, queries: Sequence[str]) -> list[Tensor]:
        """`[tokens, embedding_dim]` for each query, with the tokens that the processor adds and without padding."""
        texts = [queries] if isinstance(queries, str) else list(queries)
        return self._embed(dict(self.processor(text=texts, return_tensors="pt"))) if texts else []

    def scores(self, queries: Sequence[Tensor], pages: Sequence[Tensor]) -> Tensor:
        """`[queries, pages]`: the sum, over a query's tokens, of each one's greatest dot product with the page's."""
        found = torch.empty(len(queries), len(pages))
        for row, query in enumerate(queries):
            for column, page in enumerate(pages):
                found[row, column] = (query.float() @ page.float().T).amax(1).sum()
        return found

    def _embed(self, inputs: dict[str, Any]) -> list[Tensor]:
        tensors = {name: torch.as_tensor(value, device=self.model.device) for name, value in inputs.items()}
        embeddings = self.model(**tensors, use_cache=False).embeddings
        return [row[mask.bool()] for row, mask in zip(embeddings, tensors["attention_mask"], strict=True)]
