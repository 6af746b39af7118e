import numpy as np
import pytest
import torch
from scipy.stats import pearsonr
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge

from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.modules import connectome, linear, logistic
from brain_decoding.networks.linear import LinearNetwork
from brain_decoding.readers.simulator import SimulationConfig
from brain_decoding.splitting.config import SplitConfig


@pytest.mark.parametrize("design", [{"tasks": 2}, {"tasks": 3}, {"design": "trait"}])
def test_subsampled_tuning_keeps_the_final_fit_exact(monkeypatch, design):
    simulation = SimulationConfig(subjects=60, regions=12, frames=40, **design)
    data = BrainDataModule(simulation=simulation, split=SplitConfig(val=0), window="longest")
    network = LinearNetwork(regions=12, features=data.node_features, classes=data.classes)
    module, gram_sizes = linear.LinearClassifier(network, strengths=(1, 10)), []
    monkeypatch.setattr(type(module), "is_regression", "design" in design)
    monkeypatch.setattr(module, "calibrate_intervals", lambda *_: None)
    compute_gram = linear.compute_gram
    monkeypatch.setattr(
        linear, "compute_gram", lambda rows: gram_sizes.append(len(rows)) or compute_gram(rows)
    )
    monkeypatch.setattr(linear, "MAX_TUNING_ROWS", 30)
    monkeypatch.setattr(logistic, "CHUNK_VALUE_COUNT", 1)
    strength = module.solve(data.graphs("train"), data.split_plan.groups, 32)["C"]
    assert 25 <= max(gram_sizes) <= 30

    batch = next(data.graphs("train").iter_batches(10**6))
    edges = batch.inputs["adjacency"].double().numpy()[:, *np.triu_indices(12, 1)]
    edges = (edges - edges.mean(axis=0)) / edges.var(axis=0).sum() ** 0.5
    actual, targets = network(*batch.inputs.values()).detach(), batch.targets.numpy()
    if "design" in design:
        actual, expected = actual[:, 0], Ridge(1 / strength).fit(edges, targets).predict(edges)
    else:  # scaled features stand in for the penalty, whose parameter scikit-learn is renaming
        edges *= strength**0.5
        expected = LogisticRegression(tol=1e-8).fit(edges, targets).predict_proba(edges)
        actual = actual.softmax(dim=1)
    np.testing.assert_allclose(actual, expected, atol=2e-3)


def test_chunked_cpm_fold_matches_scipy_and_scikit_learn(monkeypatch):
    monkeypatch.setattr(connectome, "CHUNK_VALUE_COUNT", 7 * 50)
    rng, is_used = np.random.default_rng(0), np.arange(50) % 5 > 0
    targets, design = rng.normal(size=50), rng.normal(size=(50, 2))
    edges = rng.normal(size=(50, 30)) + np.c_[targets, design] @ rng.normal(0, 0.3, (3, 30))
    adjusted = edges - LinearRegression().fit(design[is_used], edges[is_used]).predict(design)
    r, p = pearsonr(adjusted[is_used], targets[is_used, None])
    sums = adjusted @ np.c_[(p < 0.05) & (r > 0), (p < 0.05) & (r < 0)]
    expected = LinearRegression().fit(sums[is_used], targets[is_used]).predict(sums)
    inputs = torch.tensor(edges).float(), torch.tensor(targets).float()
    *_, actual = connectome.fit_edge_sums(*inputs, 0.05, *map(torch.tensor, (is_used, design)))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize(("sample_count", "window_count"), [(100, 300), (5000, 2)])
def test_tuning_rows_cover_as_many_samples_as_possible(sample_count, window_count):
    sample_indices = np.arange(sample_count).repeat(window_count)
    labels = sample_indices % 4 == 0
    rows = linear.draw_tuning_rows(sample_indices, labels)
    assert rows.sum() == linear.MAX_TUNING_ROWS
    assert len(set(sample_indices[rows])) == min(sample_count, linear.MAX_TUNING_ROWS)
    assert labels[rows].mean() == pytest.approx(0.25, abs=0.01)
