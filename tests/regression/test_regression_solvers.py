"""The solved regressions against scikit-learn and SciPy. All data are simulated."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from sklearn.linear_model import LinearRegression, Ridge
from support.commands import run_command
from support.files import write_dataset

from brain_decoding.modules.calibration import RegressionCalibrator
from brain_decoding.modules.link import fit_link


def fit_and_read(config, *options):
    """Return Fisher z edges and labels of the training set, test edges and their predictions."""
    manifest = write_dataset(Path("data"), design="trait", subjects=60, signal=1.0)
    options = *options, "--data.features.connectivity=fisher_z", "--data.split.val=0"
    run_command("fit", f"--config={config}", "--name=run", f"--data.source={manifest}", *options)
    table = pd.read_csv("logs/run/version_0/split.csv")
    matrices = np.array([np.corrcoef(np.load(f"data/{path}").T) for path in table["path"]])
    edges, is_test = np.arctanh(matrices[:, *np.triu_indices(8, 1)]), table["split"] == "test"
    predicted = pd.read_csv("logs/run/version_0/predictions.csv")["predicted"]
    return edges[~is_test], table["label"][~is_test].to_numpy(), edges[is_test], predicted


def test_linear_is_ridge_regression(working_directory):
    edges, labels, test_edges, predicted = fit_and_read("linear", "--model.strengths=[3]")
    expected = Ridge(edges.var(axis=0).sum() / 3).fit(edges, labels).predict(test_edges)
    np.testing.assert_allclose(predicted, expected, atol=0.01)


def test_cpm_regresses_on_the_sums_of_significant_edges(working_directory):
    edges, labels, test_edges, predicted = fit_and_read("cpm")
    r, p = stats.pearsonr(edges, labels[:, None])
    masks = np.column_stack([(r > 0) & (p < 0.01), (r < 0) & (p < 0.01)])
    assert masks.any(axis=0).all()
    expected = LinearRegression().fit(edges @ masks, labels).predict(test_edges @ masks)
    np.testing.assert_allclose(predicted, expected, atol=0.01)


def test_cpm_without_edges_predicts_the_training_mean(working_directory):
    _, labels, _, predicted = fit_and_read("cpm", "--model.threshold=1e-300")
    np.testing.assert_allclose(predicted, labels.mean(), atol=1e-3)


@pytest.mark.parametrize("true_slope", [-1, 0, 0.1, 2])
def test_calibration_slope_is_the_mean_of_a_truncated_normal(true_slope):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=200)
    targets = true_slope * scores + rng.normal(size=200)
    calibrator = RegressionCalibrator(torch.tensor(targets), torch.ones(200).double(), 1)
    slope = stats.linregress(scores, targets).slope
    error = np.std(targets - max(slope, 0) * scores) / scores.std() / 200**0.5
    expected = stats.truncnorm.mean(-slope / error, np.inf, slope, error)
    assert float(calibrator.fit_scale(torch.tensor(scores)[:, None])[0]) == pytest.approx(
        expected, 1e-4
    )


def test_link_follows_a_curve_and_otherwise_stays_straight():
    rng, grid = np.random.default_rng(0), np.linspace(-1.5, 1.5, 7)
    scores, noise, weights = rng.normal(size=500), rng.normal(0, 0.3, 500), np.ones(500)
    straight = fit_link(scores, scores + noise, weights)
    np.testing.assert_allclose(np.interp(3 * grid, *straight), 3 * grid, atol=0.02)
    curved = fit_link(scores, np.maximum(scores, 0.4 * scores) + noise, weights)
    np.testing.assert_allclose(np.interp(grid, *curved), np.maximum(grid, 0.4 * grid), atol=0.1)
    assert (np.diff(curved[1]) >= 0).all()


def test_link_does_not_decode_the_noise_level():
    rng, is_short = np.random.default_rng(0), np.arange(2000) % 2
    scores = rng.normal(0, 0.02 + 0.04 * is_short)
    assert fit_link(scores, 2.0 * is_short - 1, np.ones(2000)) is None
