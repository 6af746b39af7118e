import numpy as np
import pytest
import torch
import yaml
from numpy.testing import assert_array_equal

from brain_decoding.errors import InputError
from brain_decoding.features.edges import Edges, select_edges
from brain_decoding.parsing.config_files import find_config

REGION_COUNT = 20


@pytest.fixture
def matrices():
    noise = np.random.default_rng(0).uniform(-0.5, 0.5, (3, REGION_COUNT, REGION_COUNT))
    return (noise + noise.mT) * (1 - np.eye(REGION_COUNT))


def compute_adjacency(matrices, **options):
    return select_edges(torch.from_numpy(matrices), Edges(**options)).numpy()


def test_default_keeps_top_ten_percent_with_weights(matrices):
    for matrix, graph in zip(matrices, compute_adjacency(matrices), strict=True):
        min_weight = np.sort(matrix[np.triu_indices(REGION_COUNT, 1)])[-19]
        assert_array_equal(graph, np.where(matrix >= min_weight, matrix, 0))


@pytest.mark.parametrize(
    ("negative", "policy"),
    [("drop", lambda x: x.clip(min=0)), ("absolute", np.abs), ("keep", lambda x: x)],
)
def test_negative_weights_follow_policy(matrices, negative, policy):
    weights = policy(matrices)
    assert_array_equal(compute_adjacency(matrices, keep="all", negative=negative), weights)
    assert_array_equal(
        compute_adjacency(
            matrices, keep="threshold", threshold=0.4, negative=negative, weighted=False
        ),
        np.sign(weights) * (np.abs(weights) >= 0.4),
    )


def test_nearest_keeps_union_of_neighbor_sets(matrices):
    is_neighbor = np.argsort(np.argsort(-matrices)) < 3
    assert_array_equal(
        compute_adjacency(matrices, keep="nearest", nearest=3),
        matrices * (is_neighbor | is_neighbor.mT),
    )


@pytest.mark.parametrize("options", [{"share": 1}, {"keep": "nearest", "nearest": 99}])
def test_excess_edge_count_keeps_all_edges(matrices, options):
    assert_array_equal(compute_adjacency(matrices, **options), matrices.clip(min=0))


def test_diagonal_is_ignored(matrices):
    infinite = np.where(np.eye(REGION_COUNT), np.inf, matrices)
    assert_array_equal(compute_adjacency(infinite), compute_adjacency(matrices))


def test_zero_connectivity_gives_no_edges():
    assert not compute_adjacency(np.zeros((1, 5, 5)), weighted=False).any()


@pytest.mark.parametrize(
    ("option", "value"),
    [("keep", "top"), ("share", 10), ("threshold", -1), ("nearest", 0), ("negative", "abs")],
)
def test_invalid_option_error_names_config_key(option, value):
    with pytest.raises(InputError, match=f"`data.features.edges.{option}` is {value}; use"):
        Edges(**{option: value})


@pytest.mark.parametrize("rule", ["all", "threshold", "share"])
def test_gcn_config_accepts_another_rule(rule):
    options = yaml.safe_load(find_config("gcn").read_text())["data"]["features"]["edges"]
    assert Edges(**options | {"keep": rule}).keep == rule
    with pytest.raises(InputError, match="no effect"):
        Edges(**options | {"keep": rule, "nearest": 5})
