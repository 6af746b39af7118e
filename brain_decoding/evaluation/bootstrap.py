"""Confidence intervals that resample whole groups: a subject's samples are not independent."""

import zlib
from typing import NamedTuple

import numpy as np
import pandas as pd

from brain_decoding.core.predictions import Predictions
from brain_decoding.evaluation.metrics import compute_weighted_metrics

RESAMPLE_COUNT = 2000
MIN_GROUP_COUNT = 5
"""Resampling fewer groups gives an interval that is far too narrow, so none is given."""
MIN_ERROR_COUNT = 5
"""With fewer independent errors, or hits, resamples understate the uncertainty of a score."""
UNBOUNDED_METRICS = ("loss", "r", "r2", "mae", "rmse")
"""Those that are not proportions, and so have no binomial bounds."""


class ConfidenceInterval(NamedTuple):
    """An estimate with its 95% interval."""

    value: float
    low: float
    high: float

    def __neg__(self) -> "ConfidenceInterval":
        return ConfidenceInterval(-self.value, -self.high, -self.low)

    def __format__(self, sign: str) -> str:
        if np.isnan(self.low):
            return "n/a" if np.isnan(self.value) else f"{self.value:{sign}.3f}"
        return f"{self.value:{sign}.3f} [{self.low:{sign}.3f}, {self.high:{sign}.3f}]"


class Bootstrap:
    """Metrics under resampled groups and seeds.

    Conditions with the same groups get the same resamples, so their draws are paired.

    Args:
        seeds: Each training seed's predictions, all labelled.
        with_auroc: Whether `draws` includes the AUROC.

    Attributes:
        groups: The distinct group names.
        draws: Each metric's observed value, followed by its resampled values.
    """

    def __init__(self, seeds: list[Predictions], with_auroc: bool = True) -> None:
        self.groups = np.unique(np.concatenate([predictions.groups for predictions in seeds]))
        counts = draw_counts(len(self.groups), 0)
        metrics = [
            compute_weighted_metrics(
                p.outputs, p.targets, counts[:, self.groups.searchsorted(p.groups)], with_auroc
            )
            for p in seeds
        ]
        self._seeds = seeds
        # Seed variance is independent between conditions, so each resamples its seeds anew.
        weights = draw_counts(len(seeds), zlib.crc32(seeds[0].outputs.tobytes())) / len(seeds)
        self.draws = {
            name: (np.stack([seed[name] for seed in metrics], axis=1) * weights).sum(axis=1)
            for name in metrics[0]
        }

    def get_interval(self, metric: str) -> ConfidenceInterval:
        """Return a metric of `compute_metrics`, averaged over seeds, with its interval."""
        draws, group_count = self.draws[metric], len(self.groups)
        interval = compute_interval(draws, group_count)
        if metric in UNBOUNDED_METRICS or np.isnan(interval.low):
            return interval
        if metric not in ("accuracy", "f1_micro", "f1_weighted", "coverage"):
            # Every class counts equally, so the smallest one limits the precision.
            pooled = pd.concat(pd.Series(seed.groups, seed.targets) for seed in self._seeds)
            group_count = int(pooled.groupby(level=0).nunique().min())
        minimum = -1 if metric == "mcc" else 0
        bounds = compute_binomial_bounds((draws - minimum) / (1 - minimum), group_count)
        low, high = minimum + (1 - minimum) * bounds
        return interval._replace(low=min(interval.low, low), high=max(interval.high, high))


def compute_interval(draws: np.ndarray, group_count: int) -> ConfidenceInterval:
    """Return the expanded percentile interval (Hesterberg 2015); `draws[0]` is the estimate.

    Plain percentiles are too narrow for few groups.
    """
    from scipy.special import ndtr, stdtrit  # scipy.stats takes several times as long to import

    resampled = draws[1:][np.isfinite(draws[1:])]
    if group_count < MIN_GROUP_COUNT or not len(resampled):
        return ConfidenceInterval(draws[0], np.nan, np.nan)
    degrees = group_count - 1
    tail = ndtr(np.sqrt(group_count / degrees) * stdtrit(degrees, 0.025))
    return ConfidenceInterval(draws[0], *np.quantile(resampled, [tail, 1 - tail]))


def compute_mean_interval(values: np.ndarray, are_proportions: bool = True) -> ConfidenceInterval:
    """Return the mean of independent values, with Student's interval; in [0, 1] for proportions.

    Equal proportions have no variance to estimate, so each then counts as one binomial trial.
    """
    from scipy.special import stdtrit

    mean, count, are_equal = float(values.mean()), len(values), not np.ptp(values.round(12))
    if count < 2 or (are_equal and not are_proportions):
        return ConfidenceInterval(mean, np.nan, np.nan)
    if are_equal:
        return ConfidenceInterval(mean, *_compute_clopper_pearson_bounds(round(mean, 12), count))
    bounds = mean + stdtrit(count - 1, [0.025, 0.975]) * values.std(ddof=1) / count**0.5
    return ConfidenceInterval(mean, *(np.clip(bounds, 0, 1) if are_proportions else bounds))


def compute_binomial_bounds(draws: np.ndarray, group_count: int) -> np.ndarray:
    """Return Clopper-Pearson bounds if the proportion `draws[0]` is near 0 or 1; else itself twice.

    The trial count is the one that gives the variance of the resamples. A perfect score has no
    variance to estimate it from, so each group is then one trial.
    """
    value, variance = draws[0].round(12), np.nanvar(draws[1:])
    trial_count = group_count if value in (0, 1) else value * (1 - value) / max(variance, 1e-12)
    if trial_count * min(value, 1 - value) >= MIN_ERROR_COUNT:
        return np.array([value, value])
    return _compute_clopper_pearson_bounds(value, trial_count)


def _compute_clopper_pearson_bounds(proportion: float, trial_count: float) -> np.ndarray:
    from scipy.special import betaincinv

    hits, errors = trial_count * proportion, trial_count * (1 - proportion)
    low = betaincinv(hits, errors + 1, 0.025) if hits else 0
    return np.array([low, betaincinv(hits + 1, errors, 0.975) if errors else 1])


def draw_counts(size: int, seed: int) -> np.ndarray:
    """Return how often each item is drawn, (1 + RESAMPLE_COUNT, size); row 0 is all ones."""
    counts = np.random.default_rng(seed).multinomial(size, np.full(size, 1 / size), RESAMPLE_COUNT)
    return np.vstack([np.ones(size), counts])
