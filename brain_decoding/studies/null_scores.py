"""The cross-validated score of kernel ridge regression under many permutations of the labels."""

from collections import defaultdict

import numpy as np

from brain_decoding.core.samples import SampleSet
from brain_decoding.core.targets import parse_measurements
from brain_decoding.modules.permuted_ridge import (
    RANK_TOLERANCE,
    PermutedRidge,
    create_design_matrix,
)
from brain_decoding.splitting.exchangeability import ExchangeabilityTree

CHUNK_VALUE_COUNT = 2**22


class NullScorer:
    """Pools the test predictions of folds, for the observed labels and for each permutation.

    With covariates, it permutes the labels' residuals (Freedman and Lane 1983). Those are not
    classes, so the score is then a correlation for classes too, over their indicator variables.

    Args:
        samples: The data.
        tree: Which labels are exchangeable.
        covariates: (all samples, terms), where there may be no terms.
        permutation_count: Number of permutations.
        rng: Draws them.

    Attributes:
        permutations: The identity, followed by the draws of `tree`, (draws, samples of `tree`).
    """

    def __init__(
        self,
        samples: SampleSet,
        tree: ExchangeabilityTree,
        covariates: np.ndarray,
        permutation_count: int,
        rng: np.random.Generator,
    ) -> None:
        self._indices, labels = tree.sample_indices, samples.labels[tree.sample_indices]
        self.permutations = np.empty((1 + permutation_count, len(labels)), np.int32)
        self.permutations[0] = np.arange(len(labels))
        for permutation in self.permutations[1:]:
            permutation[:] = tree.draw_permutation(rng)
        if samples.is_regression:
            targets = parse_measurements(labels)[:, None]
            targets = targets - targets.mean()
        else:
            targets = (labels[:, None] == np.unique(labels)).astype(float)
        self._scores_classes = not samples.is_regression and not covariates.shape[1]
        self._fitted = np.zeros_like(targets)
        if covariates.shape[1]:
            self._fitted = _fit_covariates(targets, covariates[self._indices], tree.leaf_ids)
        self._residuals = targets - self._fitted
        self._sums: dict[str, np.ndarray] = defaultdict(
            lambda: np.zeros((len(self.permutations), targets.shape[1]))
        )

    def add_fold(
        self, ridge: PermutedRidge, training_indices: np.ndarray, test_indices: np.ndarray
    ) -> None:
        """Refit `ridge`, whose rows are these samples, for every draw."""
        chunk_size = max(1, CHUNK_VALUE_COUNT // self._residuals.size)
        for start in range(0, len(self.permutations), chunk_size):
            draws = slice(start, start + chunk_size)
            baseline, increments = ridge.predict_targets(self._get_targets(training_indices, draws))
            targets = self._get_targets(test_indices, draws)
            if self._scores_classes:
                terms = _compute_recall_terms(targets, baseline, increments)
            else:
                terms = _compute_correlation_terms(targets - baseline, increments)
            for name, values in terms.items():
                self._sums[name][draws] += values.sum(axis=0)

    @np.errstate(invalid="ignore", divide="ignore")
    def compute_scores(self) -> dict[str, np.ndarray]:
        """Return the test statistic and then any other metric, each (draws,)."""
        sums, counts = self._sums, self._sums["count"]
        if self._scores_classes:
            return {
                "balanced_accuracy": np.nanmean(sums["hit"] / counts, axis=1),
                "accuracy": sums["hit"].sum(axis=1) / counts.sum(axis=1),
            }
        covariance, x_variance, y_variance = (
            (sums[first + second] - sums[first] * sums[second] / counts).sum(axis=1)
            for first, second in ("xy", "xx", "yy")
        )
        return {
            "r": np.nan_to_num(covariance / np.sqrt(x_variance * y_variance), posinf=0, neginf=0)
        }

    def _get_targets(self, indices: np.ndarray, draws: slice) -> np.ndarray:
        """Return (samples, draws, outputs)."""
        rows = self._indices.searchsorted(indices)
        return self._fitted[rows, None] + self._residuals[self.permutations[draws, rows].T]


def _fit_covariates(
    targets: np.ndarray, covariates: np.ndarray, leaf_ids: np.ndarray
) -> np.ndarray:
    """Regress on each leaf's mean covariates, so that a leaf has one residual to exchange."""
    sums = np.zeros((leaf_ids.max() + 1, covariates.shape[1]))
    np.add.at(sums, leaf_ids, covariates)
    design = create_design_matrix((sums / np.bincount(leaf_ids)[:, None])[leaf_ids])
    return design @ np.linalg.lstsq(design, targets, RANK_TOLERANCE)[0]


def _compute_recall_terms(
    targets: np.ndarray, proportions: np.ndarray, increments: np.ndarray
) -> dict[str, np.ndarray]:
    """Predict the class whose score most exceeds its training proportion, in relative terms.

    A weak signal would otherwise always give the largest class, and the test would have no power.
    """
    ratios = np.full_like(increments, -np.inf)
    np.divide(increments, proportions, out=ratios, where=proportions > 0)
    is_predicted = ratios.argmax(axis=2)[..., None] == np.arange(targets.shape[2])
    return {"hit": targets * is_predicted, "count": targets}


def _compute_correlation_terms(x: np.ndarray, y: np.ndarray) -> dict[str, np.ndarray]:
    return {"count": np.ones_like(x), "x": x, "y": y, "xx": x * x, "yy": y * y, "xy": x * y}
