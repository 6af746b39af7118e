"""The metrics of training logs, metrics.json, reports and bootstrap intervals."""

import numpy as np
import pandas as pd


def compute_metrics(outputs: np.ndarray, targets: np.ndarray) -> dict[str, float]:
    """Score `TargetSpec.compute_outputs` against class indices, or against floats, (samples,).

    Undefined metrics, such as the AUROC of a single class, are omitted. A model that diverged has
    a loss of NaN.
    """
    metrics = compute_weighted_metrics(outputs, targets, np.ones((1, len(targets))))
    return {k: float(v) for k, [v] in metrics.items() if k == "loss" or not np.isnan(v)}


@np.errstate(invalid="ignore", divide="ignore")
def compute_weighted_metrics(
    outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray, with_auroc: bool = True
) -> dict[str, np.ndarray]:
    """Compute every metric under many sample weightings at once, as a bootstrap needs.

    Balanced accuracy and AUROC are means over the classes that occur. Macro F1, precision and
    recall also count the classes that are only predicted. `loss` is the negative log-likelihood,
    without label smoothing.

    Args:
        outputs: Probabilities (samples, classes), or values and their intervals (samples, 3).
        targets: Class indices, or the floats of a measurement, (samples,).
        weights: (draws, samples).
        with_auroc: Whether to include the AUROC, which takes most of the time.

    Returns:
        Each metric, (draws,); NaN where it is undefined.
    """
    if targets.dtype.kind == "f":
        return _compute_regression_metrics(outputs, targets, weights)
    class_indices, predicted = np.arange(outputs.shape[1]), outputs.argmax(axis=1)
    is_true, is_predicted = targets[:, None] == class_indices, predicted[:, None] == class_indices
    # Each is (draws, classes).
    true_counts, predicted_counts, hit_counts = (
        weights @ indicators.astype(float)
        for indicators in (is_true, is_predicted, is_true & is_predicted)
    )
    total, hits = true_counts.sum(axis=1), hit_counts.sum(axis=1)
    f1 = 2 * hit_counts / (true_counts + predicted_counts)
    covariance = hits * total - (true_counts * predicted_counts).sum(axis=1)
    variances = [total**2 - (counts**2).sum(axis=1) for counts in (true_counts, predicted_counts)]
    deviation, class_count = np.sqrt(variances[0] * variances[1]), np.isfinite(f1).sum(axis=1)
    likelihoods = outputs[np.arange(len(targets)), targets].clip(min=1e-30)
    metrics = {
        "accuracy": hits / total,
        "balanced_accuracy": _average_defined(hit_counts / true_counts),
        "f1_macro": _average_defined(f1),
        "f1_micro": hits / total,
        "f1_weighted": np.nansum(f1 * true_counts, axis=1) / total,
        "mcc": np.where(deviation, covariance / deviation, 0),
        "precision": np.nansum(hit_counts / predicted_counts, axis=1) / class_count,
        "recall": np.nansum(hit_counts / true_counts, axis=1) / class_count,
        "loss": weights @ -np.log(likelihoods) / total,
    }
    if with_auroc:
        aurocs = [_compute_auroc(outputs[:, k], is_true[:, k], weights) for k in class_indices]
        metrics["auroc"] = _average_defined(np.stack(aurocs, axis=1))
    return metrics


def compute_confusion_matrix(outputs: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Count samples by (true class, predicted class)."""
    class_count = outputs.shape[1]
    cells = targets * class_count + outputs.argmax(axis=1)
    return np.bincount(cells, minlength=class_count**2).reshape(class_count, class_count)


def compute_calibration_curve(
    outputs: np.ndarray, targets: np.ndarray, bin_count: int = 10
) -> tuple[pd.DataFrame, float]:
    """Return `confidence`, `accuracy` and `count` in equally wide bins, and the ECE.

    The expected calibration error (ECE) is the mean gap between confidence and accuracy.
    """
    confidence = outputs.max(axis=1)
    table = pd.DataFrame({"confidence": confidence, "accuracy": outputs.argmax(axis=1) == targets})
    bins = table.groupby(np.minimum(confidence * bin_count, bin_count - 1).astype(int))
    curve = bins.mean().assign(count=bins.size())
    gaps = (curve["confidence"] - curve["accuracy"]).abs()
    return curve, float(np.average(gaps, weights=curve["count"]))


def _compute_regression_metrics(
    outputs: np.ndarray, targets: np.ndarray, weights: np.ndarray
) -> dict[str, np.ndarray]:
    """`loss` is the mean squared error, and `coverage` the fraction within the intervals."""
    predicted, low, high = outputs.T
    errors, is_covered = predicted - targets, (low <= targets) & (targets <= high)
    x, y = predicted - np.median(predicted), targets - np.median(targets)  # avoids cancellation
    terms = x, y, x * x, y * y, x * y, errors**2, abs(errors), is_covered + 0 * low
    means = np.stack(terms) @ weights.T / weights.sum(axis=1)
    mean_x, mean_y, mean_xx, mean_yy, mean_xy, mse, mae, coverage = means
    variance_x, variance_y = (
        np.where(square - mean**2 > 1e-12 * square, square - mean**2, np.nan)
        for square, mean in ((mean_xx, mean_x), (mean_yy, mean_y))
    )
    return {
        "r": (mean_xy - mean_x * mean_y) / np.sqrt(variance_x * variance_y),
        "r2": 1 - mse / variance_y,
        "mae": mae,
        "rmse": np.sqrt(mse),
        "coverage": coverage,
        "loss": mse,
    }


def _compute_auroc(scores: np.ndarray, is_positive: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """Return the probability that a positive outscores a negative, per draw. Ties count half."""
    negatives = np.flatnonzero(~is_positive)[scores[~is_positive].argsort()]
    ranks = [scores[negatives].searchsorted(scores[is_positive], x) for x in ("left", "right")]
    # Only the sums between those ranks are accumulated, which are few with many classes.
    bounds = np.unique(np.concatenate([[0, len(negatives)], *ranks]))
    sums = np.add.reduceat(weights.T[negatives], bounds[:-1])
    cumulative = np.pad(sums.cumsum(axis=0), ((1, 0), (0, 0)))
    outscored, positive = (
        cumulative[bounds.searchsorted(ranks)].mean(axis=0),
        weights.T[is_positive],
    )
    return (positive * outscored).sum(axis=0) / (positive.sum(axis=0) * cumulative[-1])


def _average_defined(values: np.ndarray) -> np.ndarray:
    return np.nansum(values, axis=1) / np.isfinite(values).sum(axis=1)
