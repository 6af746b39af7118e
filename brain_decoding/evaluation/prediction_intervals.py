"""The width of a regression's prediction intervals, from the residuals of held-out groups."""

from dataclasses import replace

import numpy as np
import pandas as pd

from brain_decoding.core.targets import INTERVAL_LEVEL, RegressionSpec

MIN_TREND_SAMPLES, MIN_TREND_T = 50, 3
"""Independent errors, and the slope's t statistic, below which all intervals have one width."""
TREND_QUANTILES = (0.05, 0.95)
MIN_WIDTH_FACTOR = 0.25


def fit_prediction_intervals(
    spec: RegressionSpec, predicted: np.ndarray, targets: np.ndarray, groups: np.ndarray
) -> RegressionSpec:
    """Return `spec` with intervals for these held-out predictions and labels, each (samples,)."""
    scores, residuals = (predicted - spec.mean) / spec.scale, (predicted - targets) / spec.scale
    trend = fit_width_trend(scores, abs(residuals), groups)
    factors = np.interp(scores, trend[0], trend[1]) if trend else 1
    return replace(
        spec, half_width=compute_half_width(residuals / factors, groups), width_trend=trend
    )


def fit_width_trend(
    scores: np.ndarray, errors: np.ndarray, groups: np.ndarray
) -> list[list[float]] | None:
    """Return `RegressionSpec.width_trend`, if absolute `errors` clearly vary with the `scores`."""
    bounds, count = (
        np.quantile(scores, TREND_QUANTILES),
        compute_effective_weights(errors, groups).sum(),
    )
    if count < MIN_TREND_SAMPLES or not (np.ptp(bounds) and np.ptp(errors)):
        return None
    clipped = scores.clip(*bounds)
    correlation = np.corrcoef(clipped, errors)[0, 1]
    if correlation**2 * (count - 2) <= MIN_TREND_T**2 * (1 - correlation**2):
        return None
    slope = correlation * errors.std() / clipped.std() / errors.mean()
    return [
        bounds.tolist(),
        (1 + slope * (bounds - clipped.mean())).clip(MIN_WIDTH_FACTOR).tolist(),
    ]


def compute_half_width(residuals: np.ndarray, groups: np.ndarray) -> float:
    """Return the half-width that covers `INTERVAL_LEVEL` of a new group's samples.

    It is a conformal quantile in which groups count equally. The exact finite-sample correction is
    infinite for under nine groups, so the ratio of Student's quantile to the normal one stands in.
    Its degrees of freedom are the number of independent residuals.

    Args:
        residuals: Of predictions by models that did not train on the sample's group, (samples,).
        groups: Each sample's group, (samples,).
    """
    from scipy.special import ndtri, stdtrit

    group_indices = pd.factorize(groups)[0]
    sizes, level = np.bincount(group_indices), (1 + INTERVAL_LEVEL) / 2
    quantile = np.quantile(
        abs(residuals), INTERVAL_LEVEL, method="inverted_cdf", weights=1 / sizes[group_indices]
    )
    count = min(compute_effective_weights(x, groups).sum() for x in (residuals, abs(residuals)))
    return float(quantile * stdtrit(count, level) / ndtri(level))


def compute_effective_weights(values: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return the fraction of an independent observation that each value is, (samples,).

    That is 1 / (1 + (m - 1) ICC) in a group of m, by the one-way intraclass correlation.
    """
    by_group = pd.Series(values, dtype=float).groupby(groups)
    sizes, means = (by_group.transform(name).to_numpy() for name in ("size", "mean"))
    within = ((values - means) ** 2).sum() / max(1, len(values) - by_group.ngroups)
    between = ((means - values.mean()) ** 2).sum() / max(1, by_group.ngroups - 1)
    total = between + (len(values) / by_group.ngroups - 1) * within
    correlation = max(0, between - within) / total if total else 1
    return 1 / (1 + (sizes - 1) * correlation)
