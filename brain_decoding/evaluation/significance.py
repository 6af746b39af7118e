"""Significance tests whose unit is the group.

scipy.stats is slow to import and a single model's report needs none of it, so functions import it.
"""

import warnings

import numpy as np
import pandas as pd

from brain_decoding.core.predictions import Predictions
from brain_decoding.evaluation.bootstrap import Bootstrap, ConfidenceInterval, compute_interval


def compute_group_scores(seeds: list[Predictions]) -> pd.DataFrame:
    """Return each group's `mean` and `sum` of `Predictions.sample_scores` over all seeds."""
    scores = pd.concat(pd.Series(seed.sample_scores, seed.groups) for seed in seeds)
    return scores.groupby(level=0).agg(["mean", "sum"])


def run_contrast_test(
    terms: list[tuple[float, list[Predictions]]],
) -> tuple[ConfidenceInterval, float]:
    """Return a weighted sum of accuracies or MAEs on shared samples, and its p-value against 0.

    Args:
        terms: Each condition's weight, and its predictions per seed.
    """
    from scipy import stats

    bootstraps = [(weight, Bootstrap(seeds, with_auroc=False)) for weight, seeds in terms]
    metric = terms[0][1][0].target_spec.mean_metric
    draws = np.sum([weight * each.draws[metric] for weight, each in bootstraps], axis=0)
    by_term = [weight * compute_group_scores(seeds)["sum"] / len(seeds) for weight, seeds in terms]
    differences = np.sum(by_term, axis=0).round(12)
    interval = compute_interval(draws.round(12), len(differences))
    if len(differences) < 2:
        return interval, np.nan
    p_value = run_sign_flip_test(differences)
    if any(seeds[1:] for _, seeds in terms) and draws.std():
        # Sign flips take the trained models as given; the bootstrap also resamples seeds.
        p_value = max(p_value, 2 * stats.t.sf(abs(draws[0]) / draws.std(), len(differences) - 1))
    return interval, float(p_value)


def run_sign_flip_test(differences: np.ndarray, alternative: str = "two-sided") -> float:
    """Return the p-value of two or more independent `differences` being symmetric about zero."""
    from scipy import stats

    result = stats.permutation_test(
        (differences,),
        np.mean,
        permutation_type="samples",
        n_resamples=9999,
        batch=1000,
        alternative=alternative,
        rng=0,
    )
    return float(result.pvalue)


def apply_holm_correction(p_values: np.ndarray) -> np.ndarray:
    """Return Holm's adjusted p-values, in the order of `p_values`."""
    order, adjusted = np.argsort(p_values), np.empty(len(p_values))
    adjusted[order] = np.maximum.accumulate(p_values[order] * np.arange(len(order), 0, -1))
    return adjusted.clip(max=1)


def run_student_test(first: pd.Series, second: pd.Series) -> tuple[ConfidenceInterval, float]:
    """Return the difference of the means of independent values, and Student's p-value."""
    from scipy import stats

    difference = first.mean() - second.mean()
    if min(len(first), len(second)) < 2 or not (np.ptp(first) or np.ptp(second)):
        return ConfidenceInterval(difference, np.nan, np.nan), np.nan
    with warnings.catch_warnings():
        if not (np.ptp(first) and np.ptp(second)):  # scipy takes zero variance for rounding error
            warnings.filterwarnings("ignore", "Precision loss occurred", RuntimeWarning)
        result = stats.ttest_ind(first, second)
    return ConfidenceInterval(difference, *result.confidence_interval()), float(result.pvalue)


def run_clustered_welch_test(
    first: pd.Series, second: pd.Series
) -> tuple[ConfidenceInterval, float]:
    """Return the difference of two means, and its p-value with a cluster-robust (CR2) variance.

    If every group has one value, this is Welch's t-test.

    Args:
        first: Values, indexed by their groups.
        second: Likewise. A group may have values in both.
    """
    from scipy import stats

    difference, influences, side_degrees = first.mean() - second.mean(), [], []
    for values in (first, second):
        residuals = (values - values.mean()).round(12).groupby(level=0)
        fractions = residuals.size() / len(values)
        influences.append(residuals.sum() / len(values) / np.sqrt(1 - fractions))
        side_degrees.append(1 / (fractions**2).sum() - 1)  # unequal groups count as fewer
    by_group = influences[0].sub(influences[1], fill_value=0)
    if min(map(len, influences)) < 2 or not (error := np.linalg.norm(by_group)):
        return ConfidenceInterval(difference, np.nan, np.nan), np.nan
    variances = np.array([(influence**2).sum() for influence in influences])
    degrees = min(variances.sum() ** 2 / (variances**2 / side_degrees).sum(), len(by_group) - 1)
    interval = ConfidenceInterval(difference, *stats.t.interval(0.95, degrees, difference, error))
    return interval, float(2 * stats.t.sf(abs(difference) / error, degrees))
