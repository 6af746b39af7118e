"""Graph convolutions on dense batches.

Brain graphs are small, so a matrix product is faster than per-edge message passing. The three
built-in layers have the parameters and initialisation of their PyG counterparts. They do not import
PyG, which takes longer than predicting a scan.

Every layer has `prepare_operator(adjacency)`, which converts (batch, regions, regions) to an
operator that all layers of a network share, and `forward(nodes, operator)`, which maps
(batch, regions, in_channels) to (batch, regions, out_channels).
"""

from typing import Any

import torch
from torch import Tensor, nn

from brain_decoding.errors import InputError
from brain_decoding.features.sparse_operator import SparseOperator


class KipfConv(nn.Module):
    """D^-1/2 (A + I) D^-1/2 X W (Kipf and Welling 2017), as PyG's `GCNConv`."""

    def __init__(self, in_channels: int, out_channels: int, bias: bool = True) -> None:
        super().__init__()
        self.bias = nn.Parameter(torch.zeros(out_channels)) if bias else None
        self.lin = _create_glorot_linear(in_channels, out_channels)

    @staticmethod
    def prepare_operator(adjacency: Tensor) -> Tensor | SparseOperator:
        operator = _normalize_adjacency(adjacency, loop_weight=1)
        return SparseOperator.from_dense(operator) or operator

    def forward(self, nodes: Tensor, operator: Tensor | SparseOperator) -> Tensor:
        if self.lin.in_features <= self.lin.out_features:  # propagate at the smaller width
            return nn.functional.linear(operator @ nodes, self.lin.weight, self.bias)
        return operator @ self.lin(nodes) + (0 if self.bias is None else self.bias)


class GraphConv(nn.Module):
    """X W1 + A X W2 (Morris et al. 2019), as PyG's `DenseGraphConv`."""

    def __init__(
        self, in_channels: int, out_channels: int, aggr: str = "add", bias: bool = True
    ) -> None:
        super().__init__()
        if aggr not in ("add", "mean", "max"):
            raise ValueError(f"aggr is {aggr}, not add, mean or max")
        self.aggr = aggr
        self.lin_rel = nn.Linear(in_channels, out_channels, bias=bias)
        self.lin_root = nn.Linear(in_channels, out_channels, bias=False)

    def prepare_operator(self, adjacency: Tensor) -> Tensor:
        if self.aggr == "mean":
            return adjacency / adjacency.sum(dim=-1, keepdim=True).clamp(min=1)
        return adjacency

    def forward(self, nodes: Tensor, operator: Tensor) -> Tensor:
        if self.aggr == "max":
            neighbors = nodes[:, :, None].where(operator[..., None] != 0, -torch.inf)
            aggregated = neighbors.amax(dim=1).nan_to_num(neginf=0)
        else:
            aggregated = operator @ nodes
        return self.lin_rel(aggregated) + self.lin_root(nodes)


class ChebyshevConv(nn.Module):
    """A polynomial of the scaled Laplacian (Defferrard et al. 2016), as PyG's `ChebConv`.

    The Laplacian's largest eigenvalue is taken as 2.
    """

    def __init__(self, in_channels: int, out_channels: int, K: int = 3) -> None:
        super().__init__()
        if K < 1:
            raise ValueError(f"K is {K}, not 1 or more")
        self.bias = nn.Parameter(torch.zeros(out_channels))
        self.lins = nn.ModuleList(
            _create_glorot_linear(in_channels, out_channels) for _ in range(K)
        )

    @staticmethod
    def prepare_operator(adjacency: Tensor) -> Tensor:
        return -_normalize_adjacency(adjacency, loop_weight=0)

    def forward(self, nodes: Tensor, operator: Tensor) -> Tensor:
        terms = [nodes]
        for order in range(1, len(self.lins)):
            propagated = operator @ terms[-1]
            terms.append(propagated if order == 1 else 2 * propagated - terms[-2])
        return sum(linear(term) for linear, term in zip(self.lins, terms, strict=True)) + self.bias


DENSE_LAYERS: dict[str, Any] = {"kipf": KipfConv, "graph": GraphConv, "chebyshev": ChebyshevConv}


def build_convolution(
    name: str, in_channels: int, out_channels: int, options: dict[str, Any]
) -> tuple[Any, int]:
    """Build a convolution and validate it with a forward pass on a two-node graph.

    Args:
        name: A key of `DENSE_LAYERS`, or the name or class path of a PyG convolution.
        in_channels: Number of input features per node.
        out_channels: Requested number of output features per node.
        options: Additional constructor arguments.

    Returns:
        The layer and its actual output width, which options such as `heads` can change.
    """
    try:
        if name in DENSE_LAYERS:
            layer = DENSE_LAYERS[name](in_channels, out_channels, **options)
        else:
            from brain_decoding.networks.pyg_adapter import PyGConvAdapter

            layer = PyGConvAdapter(name, in_channels, out_channels, **options)
        with torch.no_grad():
            operator = layer.prepare_operator(1 - torch.eye(2)[None])
            probe = layer.eval()(torch.ones(1, 2, in_channels), operator)
    except (TypeError, ValueError, AssertionError, RuntimeError, ImportError) as error:
        raise InputError(
            f"`model.network.convolution` is {name}, which fails on these graphs ({error}). Check "
            f"`model.network.convolution_options`, or use one of {', '.join(DENSE_LAYERS)}."
        ) from error
    return layer.train(), probe.shape[-1]


def _create_glorot_linear(in_channels: int, out_channels: int) -> nn.Linear:
    linear = nn.Linear(in_channels, out_channels, bias=False)
    nn.init.xavier_uniform_(linear.weight)
    return linear


def _normalize_adjacency(adjacency: Tensor, loop_weight: int) -> Tensor:
    """Normalize symmetrically. Unlike in PyG, degrees sum magnitudes, which avoids NaN."""
    degree = torch.linalg.vector_norm(adjacency, 1, dim=-1) + loop_weight
    scale = torch.where(degree > 0, degree.rsqrt(), 0)
    operator = (adjacency * scale[..., :, None]).mul_(scale[..., None, :])
    operator.diagonal(dim1=-2, dim2=-1).add_(loop_weight * scale.square())
    return operator
