"""Scores for each value of `data.split.within`, their mean, and a test against chance."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from brain_decoding.core.predictions import Predictions
from brain_decoding.evaluation.bootstrap import Bootstrap, ConfidenceInterval, compute_mean_interval
from brain_decoding.evaluation.significance import run_sign_flip_test

METRICS = ("accuracy", "balanced_accuracy", "auroc")
REGRESSION_METRICS = ("r", "r2", "mae")


@dataclass(frozen=True)
class WithinScores:
    """The results of separate models for each subject, or each value of another column.

    Attributes:
        column: The value of `data.split.within`.
        scores: By value: each metric with its interval over that value's groups, `chance`,
            and the numbers of `scans` and `groups`.
        mean: Each metric with its interval over values, which count equally, and `chance`.
        p: Of a one-sided sign-flip test of balanced accuracy, or r, minus chance; NaN for one
            value.
    """

    column: str
    scores: dict[str, dict[str, Any]]
    mean: dict[str, Any]
    p: float

    @classmethod
    def compute(cls, column: str, predictions: dict[str, list[Predictions]]) -> Self:
        """Score each value's predictions, which are given per training seed."""
        is_regression = next(iter(predictions.values()))[0].target_spec.is_regression
        metrics = REGRESSION_METRICS if is_regression else METRICS
        scores = {value: _score_value(seeds, metrics) for value, seeds in predictions.items()}
        estimates = {m: np.array([row[m].value for row in scores.values()]) for m in metrics}
        chances = np.array([row["chance"] for row in scores.values()])
        mean: dict[str, Any] = {
            m: compute_mean_interval(estimates[m], not is_regression) for m in metrics
        }
        # Unlike accuracy, balanced accuracy is not raised by predicting the commonest class.
        tested = estimates["r" if is_regression else "balanced_accuracy"]
        differences = (np.nan_to_num(tested) - chances).round(12)
        p = run_sign_flip_test(differences, "greater") if len(scores) > 1 else np.nan
        return cls(column, scores, mean | {"chance": float(chances.mean())}, p)

    def to_dict(self) -> dict[str, Any]:
        """Return JSON values, with an interval's bounds as `<metric>_low` and `<metric>_high`."""
        return {
            "column": self.column,
            "scores": {value: _flatten_row(row) for value, row in self.scores.items()},
            "mean": _flatten_row(self.mean),
            **_flatten_row({"p": self.p}),
        }


def _score_value(seeds: list[Predictions], metrics: tuple[str, ...]) -> dict[str, Any]:
    bootstrap = Bootstrap(seeds)
    scores = {metric: bootstrap.get_interval(metric) for metric in metrics}
    if "r" in metrics:
        scores["r"] = Bootstrap([seed.without_training_means() for seed in seeds]).get_interval("r")
    return scores | {
        "chance": 0.0 if "r" in metrics else 1 / len(np.unique(seeds[0].targets)),
        "scans": len(seeds[0]),
        "groups": len(bootstrap.groups),
    }


def _flatten_row(row: dict[str, Any]) -> dict[str, float | None]:
    flat = {}
    for name, cell in row.items():
        numbers = cell if isinstance(cell, ConfidenceInterval) else [cell]
        for suffix, number in zip(("", "_low", "_high"), numbers, strict=False):
            flat[name + suffix] = None if np.isnan(number) else np.asarray(number).item()
    return flat
