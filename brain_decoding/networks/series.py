"""The graph-conditioned transformer on regions' time courses."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor, nn
from torch.nn.functional import gelu, pad

from brain_decoding.core.batch import InputName
from brain_decoding.errors import require
from brain_decoding.features.activation import COSINE_COUNT
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.networks.base import Network
from brain_decoding.networks.dropout import Dropout, add_noise
from brain_decoding.networks.tokenizer import Tokenizer
from brain_decoding.networks.transformer import Block, list_alphas, require_divisible_width

MAX_REGION_COUNT = 4096
"""The whitening and the clustering are quadratic in memory."""
MIN_POWER = 0.01


class SeriesEncoder(nn.Module):
    """Attention within communities, followed by spatial filters and one hidden layer.

    Args:
        network: The transformer whose settings define the layers.

    Attributes:
        region_axes: For transfer to another atlas, the axis and role of each parameter that is
            indexed by region. No parameter depends on the repetition time or the window.
        rescaled_keys: The weights that transfer to other data scales to their initial norm.
    """

    def __init__(self, network: "SeriesTransformer") -> None:
        super().__init__()
        width, alpha = network.width, network.alpha if network.graph_bias else None
        self.identity = nn.Parameter(0.02 * torch.randn(network.regions, width))
        self.blocks = nn.ModuleList(
            Block(width, network.heads, network.feed_forward, 0.0, alpha)
            for _ in range(network.depth)
        )
        self.filters = nn.Linear(network.regions, network.filters, bias=False)
        self.dropout = Dropout(network.filter_dropout)
        self.hidden = nn.Linear(width * network.filters, network.hidden)
        self.region_axes = {"identity": (0, "embedding"), "filters.weight": (1, "weights")}
        self.rescaled_keys = "filters.weight", "hidden.weight"

    def encode_regions(self, tokens: Tensor, graph: Tensor, communities: Tensor) -> Tensor:
        """Return each token's latent vector, (batch, tokens, width).

        Args:
            tokens: (batch, tokens, cosines), from the `Tokenizer`.
            graph: G within each community, (batch, communities, size, size).
            communities: Each token's region, (communities, size).
        """
        # No learned projection: in pretraining, it would discard the least predictable cosines.
        latents = pad(tokens, (0, self.identity.shape[1] - tokens.shape[2]))
        latents = latents + self.identity[communities.flatten()]
        latents = latents.reshape(-1, communities.shape[1], latents.shape[2])
        for block in self.blocks:
            latents = block(latents, graph.flatten(0, 1).to(latents.dtype))
        return latents.view(*tokens.shape[:2], -1)

    def forward(self, tokens: Tensor, graph: Tensor, communities: Tensor) -> Tensor:
        """Return each window's hidden units and the filters' power, (batch, hidden + filters)."""
        latents = self.encode_regions(tokens, graph, communities).mT.contiguous()
        filtered = latents @ self.filters.weight[:, communities.flatten()].T
        # A sustained state has no time-locked response, and shows only in the filters' power.
        power = (filtered.float().square().mean(dim=1) + MIN_POWER).log()
        power = (power - power.mean(dim=1, keepdim=True)).to(filtered.dtype)
        return torch.cat([gelu(self.hidden(self.dropout(filtered.flatten(1)))), power], dim=1)


@dataclass(eq=False, repr=False, kw_only=True)
class SeriesTransformer(Network):
    """A transformer whose tokens are regions' time courses, with the group's graph as G.

    Attention is softmax(QK^T / sqrt(d) + alpha G)V within each community of the group's graph.

    Args:
        width: Size of a token, whose first 8 values are its time course.
        depth: Number of layers.
        heads: Number of attention heads per layer.
        feed_forward: Hidden size of the feed-forward network.
        community_size: Maximum regions that attend to each other.
        graph_bias: Whether attention has the alpha G term.
        alpha: Initial value of alpha in each layer.
        filters: Number of spatial filters, which pool the tokens.
        hidden: Number of hidden units.
        filter_dropout: Dropout rate on the filters' outputs in supervised training.
        dropout: Dropout rate on the encoder's output.
        noise: Standard deviation of the noise that training adds to tokens of unit variance.
    """

    input_names: ClassVar[tuple[InputName, ...]] = ("activation",)

    width: int = 8
    depth: int = 1
    heads: int = 1
    feed_forward: int = 16
    community_size: int = 30
    graph_bias: bool = True
    alpha: float = 4.0
    filters: int = 64
    hidden: int = 256
    filter_dropout: float = 0.2
    dropout: float = 0.3
    noise: float = 1.2

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            self.width >= COSINE_COUNT,
            f"`model.network.width` is {self.width}. Use {COSINE_COUNT} or more.",
        )
        self.require_positive(
            "depth", "heads", "feed_forward", "community_size", "filters", "hidden"
        )
        require_divisible_width(self.width, self.heads)
        require(self.noise >= 0, f"`model.network.noise` is {self.noise}. Use 0 or more.")
        require(
            self.regions <= MAX_REGION_COUNT,
            f"{type(self).__name__} takes at most {MAX_REGION_COUNT:,} regions, and the data have "
            f"{self.regions:,}. Use an atlas, a smaller mask, or the config recommended.",
        )
        self.tokenizer = Tokenizer(self.regions, self.community_size)
        self.encoder = SeriesEncoder(self)
        self.latent_dropout = Dropout(self.dropout)
        self.head = nn.Linear(self.hidden + self.filters, self.classes)
        nn.init.zeros_(self.head.weight)  # a random head would first distort a pretrained encoder

    def forward(self, activation: Tensor) -> Tensor:
        return self.classify(activation)

    def classify(self, activation: Tensor, graph: Tensor | None = None) -> Tensor:
        """Return logits, given G (batch, regions, regions) or else with the group's."""
        tokens = self.tokenizer(activation)
        if self.training:
            noise = add_noise(tokens.new_zeros(tokens.shape), self.noise)
            tokens = noise.mul_(self.tokenizer.noise_scales).add_(tokens)
        latents = self._encode_invariantly(tokens, self.select_graph(len(tokens), graph))
        return self.head(self.latent_dropout(latents))

    def select_graph(self, batch_size: int, graph: Tensor | None = None) -> Tensor:
        """Return G within each community, (batch, communities, size, size)."""
        if graph is None:
            return self.tokenizer.group_graph.expand(batch_size, -1, -1, -1)
        return self.tokenizer.select_edges(graph)

    def _encode_invariantly(self, tokens: Tensor, graph: Tensor) -> Tensor:
        """Keep only the odd part in the restricted cosines, to which noise has a mean of zero."""

        def encode(values: Tensor) -> Tensor:
            return self.encoder(values, graph, self.tokenizer.communities)

        if not (count := int(self.tokenizer.odd_cosine_count)):
            return encode(tokens)
        unrestricted = tokens * (torch.arange(COSINE_COUNT, device=tokens.device) >= count)
        odd_part = (encode(tokens) - encode(2 * unrestricted - tokens)) / 2
        return odd_part + encode(unrestricted) if count < COSINE_COUNT else odd_part

    def fit_statistics(
        self, activation: Tensor, targets: Tensor, pipeline: FeaturePipeline
    ) -> None:
        self.tokenizer.fit(activation, targets, pipeline)

    @property
    def needs_statistics(self) -> bool:
        return not self.tokenizer.is_fitted

    @property
    def adds_noise(self) -> bool:
        return self.noise > 0

    def watched(self) -> dict[str, Tensor]:
        return list_alphas(self)


@dataclass(eq=False, repr=False, kw_only=True)
class RunSeriesTransformer(SeriesTransformer):
    """A `SeriesTransformer` whose G is the correlation matrix of the window's run."""

    input_names: ClassVar[tuple[InputName, ...]] = ("activation", "run_graph")

    def forward(self, activation: Tensor, run_graph: Tensor) -> Tensor:  # type: ignore[override]
        return self.classify(activation, run_graph)


@dataclass(eq=False, repr=False, kw_only=True)
class SubjectSeriesTransformer(SeriesTransformer):
    """A `SeriesTransformer` whose G is the mean correlation matrix of the subject's runs."""

    input_names: ClassVar[tuple[InputName, ...]] = ("activation", "subject_graph")

    def forward(self, activation: Tensor, subject_graph: Tensor) -> Tensor:  # type: ignore[override]
        return self.classify(activation, subject_graph)
