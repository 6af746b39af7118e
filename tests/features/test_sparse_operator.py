import pytest
import torch

from brain_decoding.features.sparse_operator import SparseOperator
from brain_decoding.features.threads import limit_threads
from brain_decoding.networks.convolutions import KipfConv
from brain_decoding.pyg import import_pyg

REGION_COUNT = 120


@pytest.fixture
def adjacency():
    """Directed graphs with about one edge per region; some regions are isolated."""
    generator = torch.Generator().manual_seed(0)
    weights, draws = torch.rand(2, 3, REGION_COUNT, REGION_COUNT, generator=generator)
    with limit_threads(1):
        yield weights * (draws < 0.005) * (1 - torch.eye(REGION_COUNT))


def test_product_and_gradient_match_dense_product(adjacency):
    nodes = torch.randn(3, REGION_COUNT, 5, requires_grad=True)
    actual, expected = SparseOperator.from_dense(adjacency) @ nodes, adjacency @ nodes
    torch.testing.assert_close(actual, expected)
    gradients = [torch.autograd.grad(output.sin().sum(), nodes) for output in (actual, expected)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize("feature_count", [3, 9])
def test_sparse_kipf_convolution_matches_pyg(adjacency, feature_count):
    pyg, adjacency = import_pyg(), adjacency + adjacency.mT
    layer, reference = KipfConv(feature_count, 6), pyg.nn.GCNConv(feature_count, 6)
    layer.load_state_dict(reference.state_dict())
    nodes, operator = torch.randn(3, REGION_COUNT, feature_count), layer.prepare_operator(adjacency)
    assert isinstance(operator, SparseOperator)
    expected = reference(nodes.flatten(0, 1), *pyg.utils.dense_to_sparse(adjacency))
    torch.testing.assert_close(layer(nodes, operator).flatten(0, 1), expected)


def test_dense_product_is_kept_for_dense_graphs_autocast_and_attribution(adjacency):
    assert SparseOperator.from_dense(adjacency + 1) is None
    with torch.autocast("cpu"):
        assert SparseOperator.from_dense(adjacency) is None
    assert SparseOperator.from_dense(adjacency.requires_grad_()) is None
