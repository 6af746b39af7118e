import inspect
import json
import pkgutil
from importlib import import_module

import pytest
import torch
from torch_geometric import nn as geometric
from torch_geometric.utils import dense_to_sparse

from brain_decoding import networks
from brain_decoding.errors import InputError
from brain_decoding.features.activation import COSINE_COUNT
from brain_decoding.features.connectivity import pearson
from brain_decoding.features.edges import Edges, select_edges
from brain_decoding.networks.base import Network, build_network
from brain_decoding.networks.bnt import BrainNetworkTransformer
from brain_decoding.networks.bolt import BolT
from brain_decoding.networks.convolutions import build_convolution
from brain_decoding.networks.dropout import Dropout
from brain_decoding.networks.gcn import GCN
from brain_decoding.networks.linear import LinearNetwork, RegionReadout
from brain_decoding.networks.residual_gnn import ResidualGNN
from brain_decoding.networks.series import (
    RunSeriesTransformer,
    SeriesTransformer,
    SubjectSeriesTransformer,
)
from brain_decoding.networks.transformer import GraphTransformer

SIZES = {"regions": 11, "features": 5, "classes": 3}
NETWORKS = [
    (GraphTransformer, {}),
    (GraphTransformer, {"graph_bias": False, "readout": "mean", "region_embedding": False}),
    (LinearNetwork, {}),
    (RegionReadout, {}),
    *[(GCN, {"convolution": name}) for name in ("kipf", "graph", "chebyshev")],
    *[(GCN, {"convolution": name}) for name in ("SAGEConv", "GINConv", "DenseGCNConv")],
    (GCN, {"convolution": "torch_geometric.nn.GATConv", "convolution_options": {"heads": 2}}),
    (ResidualGNN, {}),
    (ResidualGNN, {"convolution": "GATConv", "convolution_options": {"heads": 2}}),
    (BrainNetworkTransformer, {}),
    (BolT, {}),
    (SeriesTransformer, {}),
    (RunSeriesTransformer, {"community_size": 4, "heads": 2, "depth": 2}),
    (SubjectSeriesTransformer, {"community_size": 1, "graph_bias": False}),
    (BolT, {"window": 2, "stride": 1, "heads": 2}),
    (SeriesTransformer, {}),
    (RunSeriesTransformer, {}),
    (SubjectSeriesTransformer, {}),
]


def create_graphs(negative="drop", feature_count=5):
    torch.manual_seed(0)
    adjacency = select_edges(pearson(torch.randn(4, 20, 11)), Edges(share=0.3, negative=negative))
    adjacency[:, 0] = adjacency[:, :, 0] = 0
    return torch.randn(4, 11, feature_count), adjacency


def test_contract_covers_every_built_in_network():
    modules = pkgutil.iter_modules(networks.__path__, f"{networks.__name__}.")
    members = [member for info in modules for member in vars(import_module(info.name)).values()]
    classes = {m for m in members if isinstance(m, type) and issubclass(m, Network)}
    assert classes - {Network} == {network_class for network_class, _ in NETWORKS}


@pytest.mark.parametrize(("network_class", "settings"), NETWORKS)
def test_network_satisfies_contract(network_class, settings):
    network, (nodes, adjacency) = network_class(**SIZES, **settings), create_graphs("keep")
    available = {"nodes": nodes, "adjacency": adjacency, "series": nodes.mT}
    available |= {"activation": nodes, "run_graph": adjacency, "subject_graph": adjacency}
    available |= dict.fromkeys(("run_graph", "subject_graph"), adjacency)
    available["activation"] = torch.randn(4, 11, COSINE_COUNT)
    inputs = [available[name].clone() for name in network.input_names]
    assert tuple(inspect.signature(network.forward).parameters) == network.input_names
    network(*inputs).square().sum().backward()
    assert all(parameter.grad.isfinite().all() for parameter in network.parameters())
    assert all(value.numel() == 1 for value in network.watched().values())

    rebuilt = build_network(json.loads(json.dumps(network.to_dict())))
    rebuilt.load_state_dict(network.state_dict())
    logits = network.eval()(*inputs)
    assert logits.shape == (4, 3)
    torch.testing.assert_close(rebuilt.eval()(*(tensor[1:2] for tensor in inputs)), logits[1:2])
    torch.testing.assert_close(network.head(network.embed(*inputs)), logits)
    assert all(map(torch.equal, inputs, map(available.get, network.input_names)))


def test_graph_bias_adds_one_parameter_per_layer():
    biased, unbiased = GraphTransformer(**SIZES), GraphTransformer(**SIZES, graph_bias=False)
    parameter_counts = [
        sum(p.numel() for p in network.parameters()) for network in (biased, unbiased)
    ]
    assert parameter_counts[0] - parameter_counts[1] == len(biased.watched()) == 4


def test_build_network_rejects_non_network_class():
    with pytest.raises(InputError, match="not a Network"):
        build_network({"class_path": "pathlib.Path", "init_args": {}})


@pytest.mark.parametrize("feature_count", [3, 9])
@pytest.mark.parametrize(
    ("name", "build_reference"),
    [
        ("kipf", lambda in_channels: geometric.GCNConv(in_channels, 6)),
        ("graph", lambda in_channels: geometric.GraphConv(in_channels, 6)),
        ("chebyshev", lambda in_channels: geometric.ChebConv(in_channels, 6, K=3)),
    ],
)
def test_dense_convolutions_match_sparse_pyg_layers(name, build_reference, feature_count):
    (nodes, adjacency), reference = (
        create_graphs(feature_count=feature_count),
        build_reference(feature_count),
    )
    for parameter in reference.parameters():
        torch.nn.init.normal_(parameter)
    dense, _ = build_convolution(name, feature_count, 6, {})
    dense.load_state_dict(reference.state_dict())
    lambda_max = {"lambda_max": torch.tensor(2.0)} if name == "chebyshev" else {}
    expected = reference(nodes.flatten(0, 1), *dense_to_sparse(adjacency), **lambda_max)
    actual = dense(nodes, dense.prepare_operator(adjacency)).flatten(0, 1)
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", ["NoSuchConv", "torch.nn.Linear", "RGCNConv"])
def test_unsupported_convolution_raises(name):
    with pytest.raises(InputError, match=name):
        GCN(**SIZES, convolution=name)


@pytest.mark.parametrize("rate", [0.1, 0.65])
def test_dropout_matches_rate_preserves_mean_and_follows_torch_seed(rate):
    dropout, ones = Dropout(rate), torch.ones(333, 1001)
    torch.manual_seed(0)
    first, second = dropout(ones), dropout(ones)
    assert (first == 0).float().mean() == pytest.approx(rate, abs=0.005)
    assert first.mean() == pytest.approx(1, abs=0.01)
    assert not torch.equal(first, second)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first)
    assert torch.equal(dropout.eval()(ones), ones)
