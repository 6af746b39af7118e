import subprocess
import sys

import pytest
import torch
from torch_geometric import nn as geometric

from brain_decoding.errors import InputError
from brain_decoding.networks.convolutions import build_convolution


@pytest.mark.parametrize("aggr", ["add", "mean", "max"])
def test_graph_convolution_matches_pyg_for_each_aggregation(aggr):
    torch.manual_seed(0)
    nodes, adjacency = torch.randn(2, 7, 3), torch.randn(2, 7, 7).relu()
    adjacency[:, 0] = adjacency[:, :, 0] = 0
    reference = geometric.DenseGraphConv(3, 6, aggr, bias=False)
    layer, _ = build_convolution("graph", 3, 6, {"aggr": aggr, "bias": False})
    layer.load_state_dict(reference.state_dict())
    actual = layer(nodes, layer.prepare_operator(adjacency))
    torch.testing.assert_close(actual, reference(nodes, adjacency))


@pytest.mark.parametrize(
    ("name", "reference_class", "options"),
    [
        ("kipf", geometric.GCNConv, {}),
        ("kipf", geometric.GCNConv, {"bias": False}),
        ("chebyshev", geometric.ChebConv, {"K": 2}),
        ("graph", geometric.DenseGraphConv, {}),
    ],
)
def test_parameters_have_order_and_distribution_of_pyg(name, reference_class, options):
    torch.manual_seed(0)
    layer, _ = build_convolution(name, 30, 2000, options)
    actual, expected = (
        {key: value.std().item() for key, value in module.named_parameters()}
        for module in (layer, reference_class(30, 2000, **options))
    )
    assert list(actual) == list(expected)  # a checkpoint's optimizer state is in this order
    assert actual == pytest.approx(expected, rel=0.05)


@pytest.mark.parametrize(
    ("name", "options"),
    [("kipf", {"improved": True}), ("graph", {"aggr": "sum"}), ("chebyshev", {"K": 0})],
)
def test_invalid_option_raises(name, options):
    with pytest.raises(InputError, match=next(iter(options))):
        build_convolution(name, 3, 6, options)


def test_built_in_convolutions_do_not_import_pyg():
    script = """
import sys, torch
from brain_decoding.networks.gcn import GCN
from brain_decoding.networks.residual_gnn import ResidualGNN
for network_class in (GCN, ResidualGNN):
    for name in ("kipf", "graph", "chebyshev"):
        network = network_class(regions=40, features=3, classes=2, convolution=name)
        network(torch.ones(2, 40, 3), torch.zeros(2, 40, 40))
assert "torch_geometric" not in sys.modules
"""
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
