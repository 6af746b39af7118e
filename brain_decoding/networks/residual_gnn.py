"""NeuroGraph's residual graph neural network (Said et al. 2023)."""

from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor, nn

from brain_decoding.errors import require
from brain_decoding.networks.base import Network
from brain_decoding.networks.convolutions import DENSE_LAYERS, build_convolution
from brain_decoding.networks.dropout import Dropout


@dataclass(eq=False, repr=False, kw_only=True)
class ResidualGNN(Network):
    """An MLP on the input features and on the mean node of each graph convolution's output.

    Said et al. (2023), "NeuroGraph: benchmarks for graph machine learning in brain connectomics".
    Square node features are taken as a connectivity matrix, of which the MLP receives the strict
    upper triangle. Otherwise it receives all node features.

    Args:
        width: Number of features per node after each convolution.
        depth: Number of convolutions.
        hidden: Size of the MLP's first hidden layer. The other two have half that size.
        dropout: Dropout rate after each hidden layer of the MLP.
        convolution: `kipf`, `graph`, `chebyshev`, or any PyG convolution's class path.
        convolution_options: Additional arguments for the convolution.
    """

    width: int = 32
    depth: int = 3
    hidden: int = 64
    dropout: float = 0.5
    convolution: str = "kipf"
    convolution_options: dict[str, Any] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.require_positive("width", "depth", "hidden")
        is_input = torch.ones(self.regions, self.features, dtype=torch.bool)
        is_input = is_input.triu(1) if self.features == self.regions else is_input
        self.input_indices = nn.Buffer(is_input.flatten().nonzero()[:, 0], persistent=False)
        self.convolutions: Any = nn.ModuleList()
        widths, options = [self.features], self.convolution_options or {}
        for _ in range(self.depth):
            layer, width = build_convolution(self.convolution, widths[-1], self.width, options)
            self.convolutions.append(layer)
            widths.append(width)
        half_hidden = -(-self.hidden // 2)
        sizes = len(self.input_indices) + sum(widths[1:]), self.hidden, half_hidden, half_hidden
        self.input_norm = nn.BatchNorm1d(sizes[0])
        self.mlp = nn.Sequential()
        for in_size, size in pairwise(sizes):
            linear, norm = nn.Linear(in_size, size), nn.BatchNorm1d(size)
            self.mlp.append(nn.Sequential(linear, norm, nn.ReLU(), Dropout(self.dropout)))
        self.head = nn.Linear(half_hidden, self.classes)

    def forward(self, nodes: Tensor, adjacency: Tensor) -> Tensor:
        require(
            len(nodes) > 1 or not self.training,
            "ResidualGNN normalises over the windows of a batch. Use `data.batch_size` above 1.",
        )
        operator = self.convolutions[0].prepare_operator(adjacency)
        parts = [nodes.flatten(1).index_select(1, self.input_indices)]
        for convolution in self.convolutions:
            nodes = convolution(nodes, operator).tanh()
            parts.append(nodes.mean(dim=1))
        return self.head(self.mlp(self.input_norm(torch.cat(parts, dim=1))))

    @property
    def capturable(self) -> bool:
        return self.convolution in DENSE_LAYERS
