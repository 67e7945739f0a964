"""The four kinds of projector.

What their weights' shapes do not say is kept in a buffer, so a state dict describes one.
"""

from itertools import pairwise

import torch
from torch import Tensor, nn
from transformers import Blip2QFormerConfig, Idefics2PerceiverConfig
from transformers.activations import ACT2FN
from transformers.models.blip_2.modeling_blip_2 import Blip2QFormerLayer
from transformers.models.idefics2.modeling_idefics2 import Idefics2PerceiverLayer

from visionbridge.errors import VisionBridgeError

_HEAD_WIDTH = 64


class Projector(nn.Module):
    """The base of the four kinds, from `[batch, tokens, vision_dim]` to `[batch, tokens or queries, llm_dim]`.

    Args:
        vision_dim: The width of the encoder's features.
        llm_dim: The width of the LLM's embeddings.
        sizes: A subclass's other sizes, which are only checked.

    Raises:
        VisionBridgeError: A size is under 1.
    """

    vision_dim: int
    llm_dim: int
    queries: int | None = None
    """The number of embeddings, if there is not one for each token."""

    def __init__(self, vision_dim: int, llm_dim: int, **sizes: int) -> None:
        super().__init__()
        for name, size in {"vision_dim": vision_dim, "llm_dim": llm_dim, **sizes}.items():
            if size < 1:
                raise VisionBridgeError(f"A projector's {name} must be at least 1, not {size}.")
        self.vision_dim, self.llm_dim = vision_dim, llm_dim

    @torch.no_grad()
    def _initialize(self) -> None:
        """Each layer keeps the variance of its input, so that depth neither kills nor blows up the gradient."""
        for layer in self.modules():
            if isinstance(layer, nn.Linear):
                nn.init.trunc_normal_(layer.weight, std=(std := layer.in_features**-0.5), a=-3 * std, b=3 * std)
                if layer.bias is not None:
                    layer.bias.zero_()

    def _heads(self, width: int, heads: int | None) -> int:
        heads = max(width // _HEAD_WIDTH, 1) if heads is None else heads
        if heads < 1 or width % heads:
            raise VisionBridgeError(f"A width of {width} cannot be shared among {heads} heads.")
        self.register_buffer("heads", torch.tensor(heads))
        return heads


class MLP(Projector):
    """Linear layers with an activation between them, numbered as in LLaVA's `nn.Sequential`.

    Args:
        vision_dim: The width of the encoder's features.
        llm_dim: The width of the LLM's embeddings.
        depth: The number of linear layers.
        hidden: One width for all inner layers, or a list with each one's. By default `llm_dim`.
        activation: One of transformers' names, such as `gelu` or `silu`.
        bias: Whether the layers have biases.

    Raises:
        VisionBridgeError: A size is under 1, or the activation is unknown.
    """

    def __init__(
        self,
        vision_dim: int,
        llm_dim: int,
        depth: int = 2,
        hidden: int | list[int] | None = None,
        activation: str = "gelu",
        bias: bool = True,
    ) -> None:
        inner = hidden if isinstance(hidden, list) else [llm_dim if hidden is None else hidden] * (depth - 1)
        super().__init__(vision_dim, llm_dim, depth=depth, hidden=min(inner, default=1))
        if activation not in ACT2FN:
            raise VisionBridgeError(f"Unknown activation {activation!r}. Choose from: {', '.join(sorted(ACT2FN))}.")
        self.activation_name = activation
        if activation != "gelu":
            self.register_buffer("activation", torch.tensor(list(activation.encode()), dtype=torch.uint8))
        for index, widths in enumerate(pairwise([vision_dim, *inner, llm_dim])):
            if index:
                self.add_module(str(2 * index - 1), ACT2FN[activation])
            self.add_module(str(2 * index), nn.Linear(*widths, bias=bias))
        self._initialize()

    def forward(self, features: Tensor) -> Tensor:
        for layer in self.children():
            features = layer(features)
        return features


class Linear(Projector):
    """One linear layer, applied to each token.

    Args:
        vision_dim: The width of the encoder's features.
        llm_dim: The width of the LLM's embeddings.
        bias: Whether it has a bias.

    Raises:
        VisionBridgeError: A size is under 1.
    """

    def __init__(self, vision_dim: int, llm_dim: int, bias: bool = True) -> None:
        super().__init__(vision_dim, llm_dim)
        layer = MLP(vision_dim, llm_dim, 1, bias=bias).get_submodule("0")
        self.weight, self.bias = layer.weight, layer.bias

    def forward(self, features: Tensor) -> Tensor:
        return nn.functional.linear(features, self.weight, self.bias)  # type: ignore[arg-type]


class QFormer(Projector):
    """BLIP-2's layers: learned queries attend to each other and to the encoder's tokens.

    Args:
        vision_dim: The width of the encoder's features.
        llm_dim: The width of the LLM's embeddings.
        queries: The number of embeddings that it gives for an image.
        depth: The number of layers.
        width: The width of its layers.
        heads: The number of attention heads. By default, one for each 64 of `width`.
        cross_every: One layer in this many attends to the encoder's tokens.

    Raises:
        VisionBridgeError: A size is under 1, or `heads` does not divide `width`.
    """

    def __init__(
        self,
        vision_dim: int,
        llm_dim: int,
        queries: int = 32,
        depth: int = 2,
        width: int = 768,
        heads: int | None = None,
        cross_every: int = 1,
    ) -> None:
        super().__init__(vision_dim, llm_dim, queries=queries, depth=depth, width=width, cross_every=cross_every)
        config = Blip2QFormerConfig(
            hidden_size=width,
            intermediate_size=4 * width,
            num_attention_heads=self._heads(width, heads),
            encoder_hidden_size=vision_dim,
            cross_attention_frequency=cross_every,
            hidden_dropout_prob=0.0,
            attention_probs_dropout_prob=0.0,
            attn_implementation="sdpa",
        )
        self.queries, self.query_tokens = queries, nn.Parameter(torch.randn(queries, width))
        self.vision_norm = nn.LayerNorm(vision_dim)
        self.layers = nn.ModuleList(Blip2QFormerLayer(config, index) for index in range(depth))
        self.output = nn.Linear(width, llm_dim)
        self._initialize()

    def forward(self, features: Tensor) -> Tensor:
        hidden, features = self.query_tokens.expand(features.shape[0], -1, -1), self.vision_norm(features)
        for layer in self.layers:
            hidden = layer(hidden, None, encoder_hidden_states=features, query_length=self.queries)
        return self.output(hidden)


class Perceiver(Projector):
    """Idefics2's resampler layers: learned latents attend to the tokens and to themselves at once.

    Args:
        vision_dim: The width of the encoder's features.
        llm_dim: The width of the LLM's embeddings.
        queries: The number of embeddings that it gives for an image.
        depth: The number of layers.
        width: The width of its layers.
        heads: The number of attention heads. By default, one for each 64 of `width`.

    Raises:
        VisionBridgeError: A size is under 1, or `heads` does not divide `width`.
    """

    def __init__(
        self,
        vision_dim: int,
        llm_dim: int,
        queries: int = 64,
        depth: int = 2,
        width: int = 768,
        heads: int | None = None,
    ) -> None:
        super().__init__(vision_dim, llm_dim, queries=queries, depth=depth, width=width)
        heads = self._heads(width, heads)
        config = Idefics2PerceiverConfig(
            hidden_size=width,
            resampler_n_heads=heads,
            num_key_value_heads=heads,
            resampler_head_dim=width // heads,
            attn_implementation="sdpa",
        )
        self.queries, self.latents = queries, nn.Parameter(torch.randn(queries, width))
        self.vision_norm, self.input = nn.LayerNorm(vision_dim), nn.Linear(vision_dim, width)
        self.layers = nn.ModuleList(Idefics2PerceiverLayer(config, index) for index in range(depth))
        self.norm, self.output = nn.LayerNorm(width), nn.Linear(width, llm_dim)
        self._initialize()

    def forward(self, features: Tensor) -> Tensor:
        hidden, context = self.latents.expand(features.shape[0], -1, -1), self.input(self.vision_norm(features))
        for layer in self.layers:
            hidden = layer(hidden, context)
        return self.output(self.norm(hidden))


KINDS: dict[str, type[Projector]] = {"linear": Linear, "mlp": MLP, "qformer": QFormer, "perceiver": Perceiver}
