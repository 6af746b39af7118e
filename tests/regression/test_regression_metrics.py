import numpy as np
import pytest
import torch
from scipy import stats
from sklearn import metrics as sklearn_metrics

from brain_decoding.core.targets import RegressionSpec
from brain_decoding.evaluation.metrics import compute_metrics, compute_weighted_metrics
from brain_decoding.evaluation.prediction_intervals import (
    compute_half_width,
    fit_prediction_intervals,
)


@pytest.mark.parametrize(("offset", "scale"), [(0, 1), (1e7, 1), (0, 1e-7)])
def test_metrics_match_scikit_learn_under_bootstrap_weights(offset, scale):
    rng = np.random.default_rng(0)
    targets = offset + scale * rng.normal(size=50)
    outputs = (targets + scale * rng.normal(size=50))[:, None] + scale * np.array([0, -1, 1])
    counts = rng.integers(0, 3, 50)
    actual = compute_weighted_metrics(outputs, targets, counts[None].astype(float))
    pair = targets.repeat(counts), outputs[:, 0].repeat(counts)
    expected = {
        "r": stats.pearsonr(*pair).statistic,
        "r2": sklearn_metrics.r2_score(*pair),
        "mae": sklearn_metrics.mean_absolute_error(*pair),
        "rmse": sklearn_metrics.root_mean_squared_error(*pair),
        "loss": sklearn_metrics.mean_squared_error(*pair),
        "coverage": np.mean(abs(pair[0] - pair[1]) <= scale),
    }
    assert {name: value[0] for name, value in actual.items()} == pytest.approx(
        expected, rel=1e-6, abs=0
    )


def test_undefined_metrics_are_omitted():
    outputs = np.tile([0.1, np.nan, np.nan], (3, 1))
    assert set(compute_metrics(outputs, np.arange(3.0))) == {"r2", "mae", "rmse", "loss"}
    assert set(compute_metrics(outputs, np.ones(3))) == {"mae", "rmse", "loss"}


@pytest.mark.parametrize(
    ("group_count", "group_size", "group_std"),
    [(6, 1, 1), (20, 1, 1), (200, 1, 1), (8, 30, 1), (3, 40, 0)],
)
def test_intervals_cover_new_groups_at_the_nominal_rate(group_count, group_size, group_std):
    rng, groups = np.random.default_rng(0), np.arange(group_count).repeat(group_size)
    widths = [
        compute_half_width(
            rng.normal(0, group_std, group_count)[groups] + rng.normal(size=len(groups)), groups
        )
        for _ in range(400)
    ]
    assert 0.87 < np.mean(2 * stats.norm.cdf(widths, scale=np.hypot(1, group_std)) - 1) < 0.94


@pytest.mark.parametrize("growth", [0, 0.4])
def test_intervals_cover_low_and_high_predictions_alike(growth):
    rng = np.random.default_rng(0)
    predicted = rng.uniform(-2, 2, 8000)
    targets = predicted + rng.normal(0, 1 + growth * predicted)
    spec = fit_prediction_intervals(
        RegressionSpec(), predicted[:1000], targets[:1000], np.arange(1000)
    )
    assert bool(spec.width_trend) == bool(growth)
    _, low, high = spec.compute_outputs(torch.tensor(predicted)[:, None]).T
    for is_selected in (predicted < -1, predicted > 1):
        assert 0.86 < ((low < targets) & (targets < high))[is_selected].mean() < 0.94


def test_a_large_group_does_not_dominate_the_interval():
    residuals, groups = np.r_[np.ones(20), np.zeros(1000)], np.r_[range(20), [20] * 1000]
    assert compute_half_width(residuals, groups) > 1
