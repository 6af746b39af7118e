"""The linear baseline: L2 logistic or ridge regression on connectivity or on node features."""

import logging
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from threading import Event

import numpy as np
import pandas as pd
import torch
from threadpoolctl import threadpool_limits
from torch import Tensor
from torch.nn.functional import cross_entropy

from brain_decoding.data.dataset import WindowDataset
from brain_decoding.data.window_batches import average_by_sample
from brain_decoding.errors import require
from brain_decoding.features.threads import limit_threads
from brain_decoding.modules.linear_fit import TrainingSet, load_head_inputs
from brain_decoding.modules.logistic import fit_logistic_path, fit_ridge_slopes
from brain_decoding.modules.residualization import residualize_fold
from brain_decoding.modules.ridge_path import solve_ridge_path
from brain_decoding.modules.sample_matrix import (
    combine_rows,
    compute_gram,
    standardize_columns,
)
from brain_decoding.modules.solved import SolvedClassifier
from brain_decoding.networks.linear import LinearNetwork, RegionReadout
from brain_decoding.splitting.stratification import draw_nested_order

log = logging.getLogger(__name__)

MAX_TUNING_ROWS = 3000
"""Tuning is quadratic in its rows. Beyond this, it uses a subsample, and the final fit all rows."""


class LinearClassifier(SolvedClassifier):
    """Logistic regression or, for a measurement, ridge; tuned by grouped cross-validation.

    Args:
        network: The linear map.
        strengths: Candidate values of C, the inverse of the penalty. Features are jointly scaled
            to a mean squared norm of 1, so one range serves any atlas.
        folds: Number of tuning folds.
    """

    network: LinearNetwork | RegionReadout

    def __init__(
        self,
        network: LinearNetwork | RegionReadout,
        strengths: tuple[float, ...] = (0.1, 0.3, 1, 3, 10, 30, 100, 300, 1000),
        folds: int = 5,
    ) -> None:
        super().__init__(network)
        require(strengths and min(strengths) > 0, "`model.strengths` must be numbers above 0.")
        require(folds >= 2, f"`model.folds` is {folds}. Use 2 or more.")
        self.strengths, self.fold_count = sorted(strengths), folds

    def solve(
        self, dataset: WindowDataset, groups: np.ndarray, batch_size: int
    ) -> dict[str, float]:
        import scipy.optimize  # noqa: F401  (loads its BLAS, for threadpool_limits to find)

        if self.is_regression:
            return {"C": self._fit_ridge(TrainingSet(dataset, groups, 1), batch_size)}
        features = load_head_inputs(self.network, dataset, torch.arange(len(dataset)), batch_size)
        indices, targets = dataset.windows.sample_indices, torch.from_numpy(dataset.targets)
        design = (
            None if dataset.covariates is None else torch.from_numpy(dataset.covariates[indices])
        )
        # scipy's thread pool and torch's would compete for the cores.
        with threadpool_limits(1, "blas"):
            return {"C": self._fit_weights(features, targets, indices, groups[indices], design)}

    def _fit_ridge(self, training: TrainingSet, batch_size: int) -> float:
        """Set the head's weights from each sample's mean window, and return the selected C."""
        features = load_head_inputs(
            self.network, training.dataset, training.window_rows, batch_size
        ).cpu()
        mean, scale = standardize_columns(features, torch.ones(features.shape[1]))
        targets, penalties = training.create_ridge_targets(), 1 / torch.tensor(self.strengths)
        intercept = targets.mean(dim=0)
        rows = draw_tuning_rows(training.indices, np.zeros(len(training)))
        tuning = training if isinstance(rows, slice) else training.select(torch.from_numpy(rows))
        duals, scores = solve_ridge_path(
            compute_gram(features[rows]),
            targets[rows] - intercept,
            tuning.assign_folds(self.fold_count),
            penalties,
            tuning.covariates,
        )
        best = int((scores + intercept - targets[rows]).square().mean(dim=(1, 2)).argmin())
        log.info("The tuning folds selected C = %g.", self.strengths[best])
        self.calibrate_intervals(scores[best] + intercept, tuning.indices)
        if tuning is training:
            weight = combine_rows(duals[best, -1].T, features) * scale
        else:
            centered, penalty = (targets - intercept)[:, 0], float(penalties[best])
            weight = fit_ridge_slopes(features, centered, penalty)[None] * scale
        self.network.head.load_state_dict({"weight": weight, "bias": intercept - weight @ mean})
        return self.strengths[best]

    def _fit_weights(
        self,
        features: Tensor,
        targets: Tensor,
        sample_indices: np.ndarray,
        groups: np.ndarray,
        design: Tensor | None,
    ) -> float:
        """Set the head's weights from one row per window, and return the selected C."""
        factors = torch.ones(features.shape[1], device=features.device)
        mean, scale = standardize_columns(features, factors)
        weights = _compute_row_weights(sample_indices)
        rows = draw_tuning_rows(sample_indices, targets.numpy())
        coordinates, to_feature_space = _project_onto_row_space(features[rows])
        selected = self._select_strength(
            coordinates,
            targets[rows],
            _compute_row_weights(sample_indices[rows]),
            sample_indices[rows],
            groups[rows],
            None if design is None else design[rows],
        )
        log.info("The tuning folds selected C = %g.", selected)
        if isinstance(rows, slice):
            path = [strength for strength in self.strengths if strength <= selected]
            *_, (coefficients, intercepts) = fit_logistic_path(
                coordinates, targets, weights, path, self.network.classes
            )
            coefficients = to_feature_space(coefficients.to(scale))
        else:
            ((coefficients, intercepts),) = fit_logistic_path(
                features, targets, weights, [selected], self.network.classes
            )
        coefficients = coefficients * scale
        with torch.no_grad():
            self.network.head.weight.copy_(coefficients)
            self.network.head.bias.copy_(intercepts.to(coefficients) - coefficients @ mean)
        return selected

    def _select_strength(
        self,
        coordinates: Tensor,
        targets: Tensor,
        weights: Tensor,
        sample_indices: np.ndarray,
        groups: np.ndarray,
        design: Tensor | None,
    ) -> float:
        """Return the strength with the lowest loss on the samples of held-out training groups."""
        from brain_decoding.splitting.splitters import create_group_kfold_indices

        class_count, cancelled = self.network.classes, Event()

        def compute_fold_losses(fold: tuple[np.ndarray, np.ndarray]) -> np.ndarray:
            (training, held_out), losses = fold, np.zeros(len(self.strengths))
            if len(targets[training].unique()) < len(targets.unique()):
                return losses
            is_training = torch.from_numpy(np.isin(np.arange(len(targets)), training))
            adjusted = residualize_fold(coordinates, design, is_training)
            fits = fit_logistic_path(
                adjusted[training],
                targets[training],
                weights[training],
                self.strengths,
                class_count,
            )
            for index, (coefficients, intercepts) in enumerate(fits):
                if cancelled.is_set():
                    break
                logits = adjusted[held_out] @ coefficients.T + intercepts
                logits, first = average_by_sample(
                    logits, torch.from_numpy(sample_indices[held_out])
                )
                losses[index] = cross_entropy(logits, targets[held_out][first], reduction="sum")
            return losses

        folds = create_group_kfold_indices(groups, self.fold_count)
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            try:
                fold_losses = pool.map(limit_threads(1)(compute_fold_losses), folds)
                losses = sum(fold_losses, np.zeros(len(self.strengths)))
            finally:
                cancelled.set()  # or Ctrl-C would wait for whole folds
        return self.strengths[int(losses.argmin()) if losses.any() else len(losses) // 2]


def draw_tuning_rows(sample_indices: np.ndarray, labels: np.ndarray) -> slice | np.ndarray:
    """Return a full slice, or a mask of `MAX_TUNING_ROWS` rows from as many samples as possible.

    C weights the summed loss, so like a prior's variance it depends little on the sample count.
    """
    if len(sample_indices) <= MAX_TUNING_ROWS:
        return slice(None)
    shuffled = pd.Series(sample_indices).sample(frac=1, random_state=0)
    window_ranks = shuffled.groupby(shuffled).cumcount().sort_index().to_numpy()
    sample_ranks = pd.Index(draw_nested_order(sample_indices, labels, 0)).get_indexer(
        sample_indices
    )
    return np.lexsort([sample_ranks, window_ranks]).argsort() < MAX_TUNING_ROWS


def _compute_row_weights(sample_indices: np.ndarray) -> Tensor:
    """Count each sample once, however many windows it has."""
    return torch.from_numpy(1 / np.bincount(sample_indices)[sample_indices])


def _project_onto_row_space(features: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
    """Return coordinates in the span of the rows, and the map of coefficients back to features.

    An L2 solution lies in that span, whose dimension is far below the number of region pairs.
    """
    if features.shape[1] <= len(features):
        return features.cpu().float(), lambda coefficients: coefficients
    factor = compute_gram(features).cpu().double()
    factor.diagonal().add_(1e-4)  # centered rows are linearly dependent
    # In place and transposed, so that LAPACK makes no copy.
    torch.linalg.cholesky(factor.T, upper=True, out=factor.T)

    def to_feature_space(coefficients: Tensor) -> Tensor:
        dual = torch.linalg.solve_triangular(
            factor, coefficients.to(factor), upper=False, left=False
        )
        return combine_rows(dual.to(coefficients), features)

    return factor.float(), to_feature_space
