"""Each class against the rest: ROC curves, sensitivity and specificity."""

import numpy as np
import pandas as pd

from brain_decoding.core.predictions import Predictions
from brain_decoding.evaluation.bootstrap import (
    ConfidenceInterval,
    compute_binomial_bounds,
    compute_interval,
    draw_counts,
)


def compute_roc_curves(predictions: Predictions) -> dict[str, pd.DataFrame]:
    """Return the curve of each class that has both positive and negative samples.

    A curve has `threshold`, `false_positive_rate` and `true_positive_rate` at its corners. A sample
    counts as positive if its probability of the class is at least the threshold.
    """
    curves = {}
    for index, name in enumerate(predictions.target_spec.classes):
        is_positive = predictions.targets == index
        if is_positive.any() and not is_positive.all():
            curves[name] = _compute_roc_curve(predictions.outputs[:, index], is_positive)
    return curves


def compute_curve_area(curve: pd.DataFrame) -> float:
    """Return the AUROC of one of `compute_roc_curves`."""
    return float(np.trapezoid(curve["true_positive_rate"], curve["false_positive_rate"]))


def compute_class_scores(seeds: list[Predictions]) -> pd.DataFrame:
    """Return each class's `scans`, `sensitivity`, `specificity` and `auroc`, averaged over seeds.

    A sample is assigned to its most probable class. The two rates have intervals from resampled
    groups and seeds. Undefined scores are NaN.

    Args:
        seeds: Each training seed's predictions of the same labelled samples.
    """
    curves, first = list(map(compute_roc_curves, seeds)), seeds[0]
    predicted, rows = np.stack([seed.outputs.argmax(axis=1) for seed in seeds]), []
    for index, name in enumerate(first.target_spec.classes):
        is_positive = first.targets == index
        is_correct = (predicted == index) == is_positive
        sensitivity, specificity = (
            _compute_rate_interval(is_correct[:, mask], first.groups[mask])
            for mask in (is_positive, ~is_positive)
        )
        areas = [compute_curve_area(each[name]) if name in each else np.nan for each in curves]
        rows.append((name, int(is_positive.sum()), sensitivity, specificity, np.mean(areas)))
    return pd.DataFrame(rows, columns=["class", "scans", "sensitivity", "specificity", "auroc"])


def summarize_classes(predictions: Predictions) -> dict[str, dict[str, float | None]]:
    """Return each class's sensitivity, specificity and AUROC as JSON values, without intervals."""
    predicted, curves, summary = (
        predictions.outputs.argmax(axis=1),
        compute_roc_curves(predictions),
        {},
    )
    for index, name in enumerate(predictions.target_spec.classes):
        is_positive = predictions.targets == index
        is_correct = (predicted == index) == is_positive
        masks = {"sensitivity": is_positive, "specificity": ~is_positive}
        rates = {key: float(is_correct[m].mean()) if m.any() else None for key, m in masks.items()}
        summary[name] = rates | {
            "auroc": compute_curve_area(curves[name]) if name in curves else None
        }
    return summary


def _compute_roc_curve(scores: np.ndarray, is_positive: np.ndarray) -> pd.DataFrame:
    negated, indices = np.unique(-scores, return_inverse=True)
    negatives, positives = (np.bincount(indices, mask) for mask in (~is_positive, is_positive))
    # A threshold is a corner unless the next step has the same direction.
    is_corner = np.r_[True, negatives[:-1] * positives[1:] != positives[:-1] * negatives[1:], True]
    columns = {
        "threshold": np.r_[np.inf, -negated],
        "false_positive_rate": np.r_[0, negatives.cumsum() / negatives.sum()],
        "true_positive_rate": np.r_[0, positives.cumsum() / positives.sum()],
    }
    return pd.DataFrame(columns)[is_corner].reset_index(drop=True)


def _compute_rate_interval(is_correct: np.ndarray, groups: np.ndarray) -> ConfidenceInterval:
    """Return the mean of `is_correct` (seeds, samples), as `Bootstrap` does for the accuracy.

    Resampling each group's counts, and not its samples, keeps many classes fast.
    """
    if not len(groups):
        return ConfidenceInterval(np.nan, np.nan, np.nan)
    indices = np.unique(groups, return_inverse=True)[1]
    sizes, seed_count = np.bincount(indices), len(is_correct)
    hits, counts = (
        np.stack([np.bincount(indices, row) for row in is_correct]),
        draw_counts(len(sizes), 0),
    )
    draws = (counts @ hits.T * draw_counts(seed_count, 1)).mean(axis=1) / (counts @ sizes)
    interval = compute_interval(draws, len(sizes))
    if np.isnan(interval.low):
        return interval
    low, high = compute_binomial_bounds(draws, len(sizes))
    return interval._replace(low=min(interval.low, low), high=max(interval.high, high))
