"""The graph-conditioned transformer."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor, nn

from brain_decoding.errors import require
from brain_decoding.networks.attention import compute_biased_attention
from brain_decoding.networks.base import LARGE_LAYER, Network
from brain_decoding.networks.dropout import Dropout


class Block(nn.Module):
    """A pre-norm transformer layer with an optional graph bias on its attention scores.

    Args:
        width: Size of a token.
        heads: Number of attention heads.
        feed_forward: Hidden size of the feed-forward network.
        dropout: Dropout rate on the residual branches.
        alpha: Initial weight of the graph bias, or None for no bias.
    """

    def __init__(
        self, width: int, heads: int, feed_forward: int, dropout: float, alpha: float | None
    ) -> None:
        super().__init__()
        self.heads = heads
        self.alpha = None if alpha is None else nn.Parameter(torch.tensor(float(alpha)))
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.merge = nn.Linear(width, width)
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(width),
            nn.Linear(width, feed_forward),
            nn.ReLU(inplace=True),
            nn.Linear(feed_forward, width),
        )
        self.dropout = Dropout(dropout)

    def forward(self, tokens: Tensor, graph: Tensor | None) -> Tensor:
        """Transform `tokens` (batch, regions, width), given `graph` (batch, regions, regions)."""
        qkv = self.qkv(self.attention_norm(tokens)).unflatten(-1, (3, self.heads, -1))
        attended = compute_biased_attention(qkv, graph, self.alpha)  # (batch, regions, width)
        tokens = tokens + self.dropout(self.merge(attended))
        # Flatten first: autograd would copy the input of an in-place ReLU on a reshaped view.
        return tokens + self.dropout(self.feed_forward(tokens.flatten(0, 1)).view_as(tokens))


class Encoder(nn.Module):
    """The transformer layers that map each region to a latent vector. Pretraining fits these.

    Args:
        network: The transformer whose settings define the layers.

    Attributes:
        region_axes: For transfer to another atlas, the axis and role of each parameter that is
            indexed by region. `project.weight` is so only if nodes start with a connectivity row.
    """

    def __init__(self, network: "GraphTransformer") -> None:
        super().__init__()
        width, alpha = network.width, network.alpha if network.graph_bias else None
        self.project = nn.Linear(network.features, width)
        self.identity = None
        self.region_axes: dict[str, tuple[int, str]] = {"project.weight": (1, "weights")}
        if network.region_embedding:
            self.identity = nn.Parameter(0.02 * torch.randn(network.regions, width))
            self.region_axes["identity"] = 0, "embedding"
        self.blocks = nn.ModuleList(
            Block(width, network.heads, network.feed_forward, network.dropout, alpha)
            for _ in range(network.depth)
        )
        self.norm = nn.LayerNorm(width)

    def forward(self, nodes: Tensor, graph: Tensor, selection: Tensor | None = None) -> Tensor:
        """Encode all regions, or a subset of them.

        Args:
            nodes: (batch, tokens, features).
            graph: (batch, tokens, tokens).
            selection: One-hot region index of each token, (batch, tokens, regions). If None, there
                is one token per region, in order.

        Returns:
            (batch, tokens, width).
        """
        tokens = self.project(nodes)
        graph = graph.to(tokens.dtype)  # cast once for all layers under mixed precision
        if self.identity is not None:
            tokens = tokens + (self.identity if selection is None else selection @ self.identity)
        for block in self.blocks:
            tokens = block(tokens, graph)
        return self.norm(tokens)


@dataclass(eq=False, repr=False, kw_only=True)
class GraphTransformer(Network):
    """A transformer over regions, with attention softmax(QK^T / sqrt(d) + alpha G)V.

    Shoumik et al. (2026), "Graph-conditioned attention for task-fMRI classification: from
    supervised learning to self-supervised GC-JEPA". The thesis fixes the width, the depth,
    pre-norm and one alpha per layer; the other settings are this package's choices.

    Args:
        width: Size of a token.
        depth: Number of layers.
        heads: Number of attention heads per layer.
        feed_forward: Hidden size of the feed-forward network.
        dropout: Dropout rate on the residual branches.
        graph_bias: Whether attention has the alpha G term.
        alpha: Initial value of alpha in each layer.
        region_embedding: Add a learned positional embedding per region.
        readout: `regions` concatenates a projection of each region; `mean` averages over regions.
        readout_width: Size of the projection of each region.
    """

    width: int = 128
    depth: int = 4
    heads: int = 4
    feed_forward: int = 512
    dropout: float = 0.1
    graph_bias: bool = True
    alpha: float = 1.0
    region_embedding: bool = True
    readout: Literal["regions", "mean"] = "regions"
    readout_width: int = 16

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("width", "depth", "heads", "feed_forward", "readout_width")
        require_divisible_width(self.width, self.heads)
        self.encoder = Encoder(self)
        self.head = nn.Linear(self.width, self.classes)
        if self.readout == "regions":
            self.narrow = nn.Linear(self.width, self.readout_width)
            self.head = nn.Linear(self.regions * self.readout_width, self.classes)

    def forward(self, nodes: Tensor, adjacency: Tensor) -> Tensor:
        latents = self.encoder(nodes, adjacency)  # (batch, regions, width)
        if self.readout == "mean":
            return self.head(latents.mean(dim=1))
        return self.head(self.narrow(latents).flatten(1))

    @property
    def capturable(self) -> bool:
        return True

    @property
    def separable(self) -> bool:
        return True

    @property
    def bound_by_products(self) -> bool:
        return self.regions * self.width >= LARGE_LAYER

    def watched(self) -> dict[str, Tensor]:
        return list_alphas(self)


def list_alphas(network: nn.Module) -> dict[str, Tensor]:
    """Return each layer's weight of the graph bias, under its name in TensorBoard."""
    alphas = [value for name, value in network.named_parameters() if name.endswith(".alpha")]
    return {f"alpha/layer_{layer}": alpha for layer, alpha in enumerate(alphas, 1)}


def require_divisible_width(width: int, head_count: int) -> None:
    """Raise `InputError` unless the heads can share `width` equally."""
    require(
        width % head_count == 0,
        f"`model.network.width` is {width}. Use a multiple of the {head_count} heads.",
    )
