import os
import random
import runpy
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose
from scipy.linalg import orthogonal_procrustes
from sklearn.metrics import roc_auc_score

from brain_decoding.errors import InputError
from brain_decoding.features.edges import Edges, select_edges
from brain_decoding.features.embeddings import Embedding, embed, karateclub_backend
from brain_decoding.features.embeddings.axes import align_vectors, sample_orthonormal_basis
from brain_decoding.features.embeddings.config import NATIVE_METHODS
from brain_decoding.features.threads import limit_threads

ROOT = Path(__file__).parents[2]


def make_community_graphs(region_count=60, graph_count=1):
    """Return unweighted graphs with three dense communities, assigned by region index modulo 3."""
    group = torch.arange(region_count) % 3
    edge_probability = torch.where(group[:, None] == group, 0.6, 0.05)
    draws = torch.rand(
        graph_count, region_count, region_count, generator=torch.Generator().manual_seed(0)
    )
    upper = (draws < edge_probability).float().triu(1)
    return upper + upper.mT


def make_karateclub_config(method, **options):
    pytest.importorskip("karateclub")
    return Embedding(method, "karateclub", walk_number=2, walk_length=10, **options)


@pytest.fixture(
    params=[*NATIVE_METHODS, "biased", *(f"karateclub {name}" for name in NATIVE_METHODS)]
)
def embedding(request):
    if request.param == "biased":
        return Embedding("node2vec", p=0.5, q=2, walk_length=10)
    if request.param in NATIVE_METHODS:
        return Embedding(request.param)
    return make_karateclub_config(request.param.split()[1])


@pytest.mark.parametrize("dimensions", [1, 7, 32])
def test_degenerate_graphs_give_finite_vectors_of_requested_width(embedding, dimensions):
    graphs = make_community_graphs(17, 4)
    graphs[0, :5] = graphs[0, :, :5] = 0
    graphs[1], graphs[2], graphs[3] = 0, 1, 0
    graphs[3, 0, 1] = graphs[3, 1, 0] = 0.3
    vectors = embed(graphs, replace(embedding, dimensions=dimensions))
    assert (vectors.shape, vectors.dtype) == ((4, 17, dimensions), torch.float32)
    assert vectors.isfinite().all()
    assert vectors[0].any()


def test_embedding_is_independent_of_batch(embedding):
    graphs = make_community_graphs(17, 3)
    assert torch.equal(embed(graphs, embedding)[2:], embed(graphs[2:], embedding))


def test_input_and_global_rng_states_are_unchanged(embedding):
    def get_rng_states():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return random.getstate(), numpy_state[1].tolist(), torch.get_rng_state().tolist()

    random.random()  # advance the state, which an earlier reseeding could otherwise reproduce
    graphs, initial_states = make_community_graphs(17), get_rng_states()
    embed(graphs, embedding)
    assert get_rng_states() == initial_states
    assert torch.equal(graphs, make_community_graphs(17))


def test_seed_changes_embedding(embedding):
    graphs = make_community_graphs(17)
    assert not torch.allclose(embed(graphs, embedding), embed(graphs, replace(embedding, seed=1)))


def test_subprocess_is_bitwise_identical_without_optional_imports(tmp_path):
    script = """
import sys, torch
from brain_decoding.features import connectivity, edges, selection, statistics
from brain_decoding.features.embeddings import Embedding, embed
graphs, options = torch.load("input.pt")
torch.set_num_threads(int(sys.argv[1]))
torch.save([embed(graphs, Embedding(**kwargs)) for kwargs in options], "output.pt")
assert not {"karateclub", "networkx", "pandas", "scipy", "tsfresh"} & set(sys.modules)
"""
    options = [{"method": name} for name in NATIVE_METHODS] + [{"method": "node2vec", "q": 2}]
    torch.save((make_community_graphs(), options), tmp_path / "input.pt")
    command = [sys.executable, "-c", script, str(torch.get_num_threads())]
    subprocess.run(command, cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True)
    for kwargs, expected in zip(options, torch.load(tmp_path / "output.pt"), strict=True):
        assert torch.equal(embed(make_community_graphs(), Embedding(**kwargs)), expected)


@pytest.mark.parametrize("method", NATIVE_METHODS)
def test_embedding_separates_communities(method):
    vectors = embed(make_community_graphs(), Embedding(method))[0]
    group = torch.arange(60) % 3
    is_same_community = (group[:, None] == group).flatten()
    assert roc_auc_score(is_same_community, -torch.cdist(vectors, vectors).flatten()) > 0.85


@pytest.mark.parametrize("method", NATIVE_METHODS)
def test_embedding_depends_on_weights_but_not_their_scale(method):
    unweighted = make_community_graphs(17)
    weighted, embedding = unweighted * (unweighted @ unweighted + 1), Embedding(method)
    assert_allclose(embed(weighted / 64, embedding), embed(weighted, embedding), atol=1e-4)
    assert not torch.allclose(embed(weighted, embedding), embed(weighted.sign(), embedding))


@pytest.mark.parametrize("window", [None, 3])
@pytest.mark.parametrize("method", ["netmf", "randne"])
def test_closed_form_methods_match_karateclub_up_to_rotation(method, window):
    karateclub = make_karateclub_config(method, dimensions=8, window=window, align=False)
    expected = embed(make_community_graphs(), karateclub)[0].numpy()
    actual = embed(make_community_graphs(), replace(karateclub, backend="native"))[0].numpy()
    rotation, _ = orthogonal_procrustes(actual, expected)
    assert np.linalg.norm(actual @ rotation - expected) < 0.01 * np.linalg.norm(expected)


@pytest.mark.parametrize("region_count", [5, 40])
def test_alignment_is_rotation_invariant_and_preserves_distances(region_count):
    vectors = torch.randn(region_count, 8, generator=torch.Generator().manual_seed(0))
    aligned = align_vectors(vectors, seed=0)
    assert_allclose(
        align_vectors(vectors @ sample_orthonormal_basis(8, 8, 1), seed=0), aligned, atol=1e-4
    )
    assert_allclose(aligned @ aligned.T, vectors @ vectors.T, atol=1e-4)


@pytest.mark.parametrize("region_count", [20, 250])
def test_netmf_matches_dense_float64_subspace_iteration(region_count):
    points = torch.rand(region_count, 2, generator=torch.Generator().manual_seed(0))
    graph = select_edges(2 - torch.cdist(points, points)[None], Edges("nearest", nearest=3)).sign()
    weights = graph[0].double().numpy()
    degree = weights.sum(axis=1) + 2
    transition = (weights + np.eye(region_count)) / degree[:, None]
    pmi = np.log(np.fmax((transition + transition @ transition) * degree.sum() / 4 / degree, 1))
    basis = sample_orthonormal_basis(region_count, 12 + 16, 42).double().numpy()
    for _ in range(5):
        basis = np.linalg.qr(np.linalg.matrix_power(pmi, 3) @ basis).Q
    left, singular_values, _ = np.linalg.svd(pmi @ basis, full_matrices=False)
    expected = (left * singular_values)[:, :12]
    with limit_threads(1):  # the products are then sparse
        actual = embed(graph, Embedding("netmf", dimensions=12))[0].numpy()
    assert_allclose(actual @ actual.T, expected @ expected.T, atol=2e-3)


def test_netmf_zeroes_isolated_regions_if_regions_exceed_dimensions():
    graphs = make_community_graphs(17)
    graphs[0, :3] = graphs[0, :, :3] = 0
    assert embed(graphs, Embedding("netmf", dimensions=17))[0, :3].any(dim=1).all()
    assert not embed(graphs, Embedding("netmf", dimensions=16))[0, :3].any()


def test_aligned_netmf_matches_karateclub():
    karateclub = make_karateclub_config("netmf", dimensions=3)
    native = replace(karateclub, backend="native")
    assert_allclose(
        embed(make_community_graphs(), native),
        embed(make_community_graphs(), karateclub),
        atol=1e-3,
    )


@pytest.mark.parametrize("method", ["DeepWalk", "Diff2Vec", "GraRep", "HOPE", "SocioDim", "TADW"])
def test_other_karateclub_methods_are_deterministic(method):
    graphs = make_community_graphs(17)
    graphs[0, 0] = graphs[0, :, 0] = 0
    vectors = embed(graphs, make_karateclub_config(method))
    assert vectors.shape == (1, 17, 32)
    assert vectors.any()
    assert torch.equal(vectors, embed(graphs, make_karateclub_config(method)))


def test_karateclub_glee_is_stable_under_rounding():
    weights = torch.rand(1, 30, 30, generator=torch.Generator().manual_seed(0))
    graphs, embedding = weights + weights.mT, make_karateclub_config("glee", dimensions=8)
    assert_allclose(embed(graphs * 1.001, embedding), embed(graphs, embedding), atol=1e-3)


def test_karateclub_prints_no_progress_bar(capsys):
    embed(make_community_graphs(17), make_karateclub_config("firstorderline"))
    assert capsys.readouterr() == ("", "")


def test_options_are_passed_to_karateclub():
    default, longer = (
        make_karateclub_config("deepwalk"),
        make_karateclub_config("deepwalk", options={"epochs": 9}),
    )
    assert not torch.equal(
        embed(make_community_graphs(17), default), embed(make_community_graphs(17), longer)
    )


def test_invalid_karateclub_option_error_lists_choices():
    with pytest.raises(InputError, match=r"method` is netfm; use one of .*netmf"):
        make_karateclub_config("netfm")
    with pytest.raises(InputError, match="use only arguments of netmf: dimensions"):
        make_karateclub_config("netmf", options={"epochs": 2})


def test_missing_karateclub_error_names_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "karateclub", None)
    karateclub_backend._load_estimators.cache_clear()
    with pytest.raises(InputError, match=r"install the karateclub extra"):
        Embedding("netmf", "karateclub")


def test_null_method_gives_zero_width():
    assert embed(make_community_graphs(17), Embedding()).shape == (1, 17, 0)


@pytest.mark.parametrize(
    ("option", "value"),
    [
        ("method", "hope"),
        ("backend", "gensim"),
        ("dimensions", 0),
        ("window", 0),
        ("p", 0),
        ("walk_length", 2),
        ("seed", -1),
        ("options", {"epochs": 2}),
    ],
)
def test_invalid_option_error_names_config_key(option, value):
    with pytest.raises(InputError, match=f"`data.features.embedding.{option}` is"):
        Embedding(**{option: value})


@pytest.mark.parametrize("method", ["node2vec", "walklets"])
def test_walk_methods_match_karateclub_link_prediction_on_real_data(method, real_data_directory):
    pytest.importorskip("karateclub")
    predict = runpy.run_path(str(ROOT / "benchmarks" / "embedding_quality.py"))[
        "score_link_prediction"
    ]
    window = torch.from_numpy(
        np.load(max((real_data_directory / "glasser360").glob("*.npy")))[:284]
    ).float()
    native, karateclub = (
        predict(window, Embedding(method, name)) for name in ("native", "karateclub")
    )
    assert native[0] >= karateclub[0]
    assert native[1] >= karateclub[1] - 0.02  # the Walklets regression scores are similar
