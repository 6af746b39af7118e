"""Any PyG convolution as a layer on dense batches. Importing this module imports PyG."""

import inspect
from typing import Any

from torch import Tensor, nn

from brain_decoding.networks.base import import_class
from brain_decoding.pyg import import_pyg, remove_generated_files

import_pyg()

from torch_geometric import nn as geometric  # noqa: E402
from torch_geometric.utils import dense_to_sparse  # noqa: E402


class PyGConvAdapter(nn.Module):
    """Adapter that runs any PyG convolution on dense batches, based on its signature.

    Args:
        path: Class path, or the name of a class in `torch_geometric.nn`.
        in_channels: Number of input features per node.
        out_channels: Number of output features per node.
        **options: Additional constructor arguments.
    """

    def __init__(self, path: str, in_channels: int, out_channels: int, **options: Any) -> None:
        super().__init__()
        path = path if "." in path else f"torch_geometric.nn.{path}"
        is_dense = path.rpartition(".")[2].startswith("Dense")
        layer_class = import_class(path, nn.Module if is_dense else geometric.MessagePassing)
        if "nn" in inspect.signature(layer_class.__init__).parameters:  # type: ignore[misc]
            mlp = geometric.MLP([in_channels, out_channels, out_channels])
            self.conv = layer_class(mlp, **options)
        else:
            self.conv = layer_class(in_channels, out_channels, **options)
        remove_generated_files(self)
        self.parameter_names = set(inspect.signature(self.conv.forward).parameters)

    def prepare_operator(self, adjacency: Tensor) -> Any:
        return adjacency if "adj" in self.parameter_names else dense_to_sparse(adjacency)

    def forward(self, nodes: Tensor, operator: Any) -> Tensor:
        if "adj" in self.parameter_names:
            return self.conv(nodes, operator)
        edges, weights = operator
        edge_inputs = {"edge_weight": weights} if "edge_weight" in self.parameter_names else {}
        if getattr(self.conv, "edge_dim", None) == 1:
            edge_inputs = {"edge_attr": weights[:, None]}
        return self.conv(nodes.flatten(0, 1), edges, **edge_inputs).unflatten(0, nodes.shape[:2])
