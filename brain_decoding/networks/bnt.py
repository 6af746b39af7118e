"""The Brain Network Transformer of Kan et al. (2022)."""

from dataclasses import dataclass
from typing import Any, ClassVar, cast

import torch
from torch import Tensor, nn

from brain_decoding.core.batch import InputName
from brain_decoding.networks.base import LARGE_LAYER, Network
from brain_decoding.networks.dropout import Dropout
from brain_decoding.networks.dropout_attention import compute_attention

CLUSTER_WIDTH = 8
HIDDEN_WIDTHS = (256, 32)


class FeedForward(nn.Sequential):
    """Linear, ReLU, dropout and linear layers, on (rows, width)."""

    def __init__(self, width: int, hidden_width: int, dropout: float) -> None:
        super().__init__(
            nn.Linear(width, hidden_width),
            nn.ReLU(inplace=True),
            Dropout(dropout),
            nn.Linear(hidden_width, width),
        )

    def forward(self, rows: Tensor) -> Tensor:
        expand, _, dropout, contract = cast(Any, self)
        if not dropout.draws_mask(rows):
            return super().forward(rows)
        # A unit that is zeroed before the ReLU gets no gradient, so autograd needs no mask.
        hidden = expand(rows)
        keep_mask, scale = dropout.draw_mask(hidden)
        hidden.detach().mul_(keep_mask)
        return nn.functional.linear(hidden.relu_(), contract.weight * scale, contract.bias)


class PostNormLayer(nn.Module):
    """A transformer layer that normalises after each residual sum (Vaswani et al. 2017).

    Args:
        width: Size of a token. It need not be a multiple of `heads`.
        heads: Number of attention heads, each of size `width / heads`, rounded up.
        feed_forward: Hidden size of the feed-forward network.
        dropout: Dropout rate on attention weights, hidden units and residual branches.
    """

    def __init__(self, width: int, heads: int, feed_forward: int, dropout: float) -> None:
        super().__init__()
        self.heads, attention_width = heads, heads * -(-width // heads)
        self.dropout = Dropout(dropout)
        self.qkv = nn.Linear(width, 3 * attention_width)
        self.merge = nn.Linear(attention_width, width)
        self.attention_norm = nn.LayerNorm(width)
        self.feed_forward = FeedForward(width, feed_forward, dropout)
        self.feed_forward_norm = nn.LayerNorm(width)
        nn.init.xavier_uniform_(self.qkv.weight)

    def forward(self, tokens: Tensor) -> Tensor:
        """Transform `tokens` (batch, regions, width)."""
        qkv = self.qkv(tokens).unflatten(-1, (3, self.heads, -1))
        queries, keys, values = qkv.permute(2, 0, 3, 1, 4)
        attended = compute_attention(queries, keys, values, self.dropout).transpose(1, 2).flatten(2)
        rows = self.attention_norm(tokens + self.dropout(self.merge(attended))).flatten(0, 1)
        return self.feed_forward_norm(rows + self.dropout(self.feed_forward(rows))).view_as(tokens)


@dataclass(eq=False, repr=False, kw_only=True)
class BrainNetworkTransformer(Network):
    """A transformer over connectivity rows, with an orthonormal clustering readout.

    Kan et al. (2022), "Brain Network Transformer". A token is a node's features, unprojected.
    Correlation rows arrive with a zero diagonal, so 1 is added to feature i of region i.

    Args:
        depth: Number of layers.
        heads: Number of attention heads per layer.
        feed_forward: Hidden size of the feed-forward network.
        dropout: Dropout rate in the layers.
        clusters: Number of fixed cluster centres. As they are orthonormal, it is limited to the
            number of features per node.
    """

    input_names: ClassVar[tuple[InputName, ...]] = ("nodes",)

    depth: int = 2
    heads: int = 4
    feed_forward: int = 1024
    dropout: float = 0.1
    clusters: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("depth", "heads", "feed_forward", "clusters")
        sizes = self.features, self.heads, self.feed_forward
        self.layers = nn.Sequential(
            *(PostNormLayer(*sizes, self.dropout) for _ in range(self.depth))
        )
        cluster_count = min(self.clusters, self.features)
        self.centers = nn.Buffer(nn.init.orthogonal_(torch.empty(cluster_count, self.features)))
        self.readout = nn.Sequential(
            nn.Linear(self.features, CLUSTER_WIDTH),
            nn.LeakyReLU(),
            nn.Flatten(),
            nn.Linear(cluster_count * CLUSTER_WIDTH, HIDDEN_WIDTHS[0]),
            nn.LeakyReLU(),
            nn.Linear(*HIDDEN_WIDTHS),
            nn.LeakyReLU(),
        )
        self.head = nn.Linear(HIDDEN_WIDTHS[-1], self.classes)

    def forward(self, nodes: Tensor) -> Tensor:
        diagonal = torch.eye(*nodes.shape[1:], dtype=nodes.dtype, device=nodes.device)
        latents = self.layers(nodes + diagonal)
        assignments = (latents @ self.centers.T).softmax(dim=-1)  # (batch, regions, clusters)
        reduce, *mlp = self.readout  # reducing before pooling is the same product, but cheaper
        hidden = assignments.mT @ (latents @ reduce.weight.T) + reduce.bias
        for layer in mlp:
            hidden = layer(hidden)
        return self.head(hidden)

    @property
    def capturable(self) -> bool:
        return True

    @property
    def separable(self) -> bool:
        return True

    @property
    def bound_by_products(self) -> bool:
        return self.regions * self.features >= LARGE_LAYER
