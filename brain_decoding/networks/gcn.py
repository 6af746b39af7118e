"""The graph convolutional network of Saeidi et al. (2022)."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from brain_decoding.networks.base import LARGE_LAYER, Network, is_built_in
from brain_decoding.networks.convolutions import DENSE_LAYERS, build_convolution
from brain_decoding.networks.dropout import Dropout


@dataclass(eq=False, repr=False, kw_only=True)
class GCN(Network):
    """Graph convolutions with ReLU, batch norm and dropout, followed by mean pooling.

    Saeidi et al. (2022), "Decoding task-based fMRI data with graph neural networks, considering
    individual differences".

    Args:
        width: Number of features per node after each layer.
        depth: Number of layers.
        dropout: Dropout rate after each layer.
        convolution: `kipf`, `graph`, `chebyshev`, or any PyG convolution's class path.
        convolution_options: Additional arguments for the convolution,
            such as {K: 4} or {heads: 2}.
    """

    width: int = 92
    depth: int = 3
    dropout: float = 0.65
    convolution: str = "kipf"
    convolution_options: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("width", "depth")
        self.convolutions: Any = nn.ModuleList()
        self.activations = nn.ModuleList()
        width = self.features
        for _ in range(self.depth):
            options = self.convolution_options or {}
            layer, width = build_convolution(self.convolution, width, self.width, options)
            self.convolutions.append(layer)
            self.activations.append(
                nn.Sequential(nn.ReLU(), nn.BatchNorm1d(width), Dropout(self.dropout))
            )
        self.head = nn.Linear(width, self.classes)

    def forward(self, nodes: Tensor, adjacency: Tensor) -> Tensor:
        operator = self.convolutions[0].prepare_operator(adjacency)
        for convolution, activation in zip(self.convolutions, self.activations, strict=True):
            convolved = convolution(nodes, operator)  # (batch, regions, width)
            nodes = activation(convolved.flatten(0, 1)).view_as(convolved)
        return self.head(nodes.mean(dim=1))

    @property
    def capturable(self) -> bool:
        # A sparse layer reads its edge count on the host, and so may a user's subclass.
        return self.convolution in DENSE_LAYERS and is_built_in(self)

    @property
    def bound_by_products(self) -> bool:
        return self.convolution in DENSE_LAYERS and self.regions * self.width >= LARGE_LAYER
