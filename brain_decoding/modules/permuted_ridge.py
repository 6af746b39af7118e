"""Kernel ridge regression for many target vectors, each with its own tuned kernel and penalty.

Nothing that is decomposed or inverted depends on the targets, so a permutation of them costs only
matrix products.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

PENALTIES = (0.01, 0.1, 0.3, 1, 3, 10, 100)
"""For kernels with a mean diagonal of 1."""
RANK_TOLERANCE = 1e-6


class KernelPath(NamedTuple):
    """The decompositions of one kernel, restricted to the complement of the covariates' span.

    With V the eigenvectors, A = V diag(1 / (eigenvalues + penalty)) V' maps targets to dual
    coefficients. The residuals of a fold g under the fit without it are A_gg^-1 (A y)_g.

    Attributes:
        eigenvalues: (rank,).
        eigenvectors: (training samples, rank).
        test_rows: Maps dual coefficients to test predictions, (test samples, training samples).
        block_inverses: A_gg^-1 of each tuning fold, (penalties, its samples, its samples).
    """

    eigenvalues: np.ndarray
    eigenvectors: np.ndarray
    test_rows: np.ndarray
    block_inverses: list[np.ndarray]


@dataclass(frozen=True)
class PermutedRidge:
    """One training and test set's ridge regressions, with unpenalised covariates and intercept.

    Attributes:
        paths: One per candidate kernel.
        tuning_folds: The positions of the training samples of each tuning fold.
        covariate_map: Maps training targets to the test predictions of the intercept and the
            covariates alone, (test samples, training samples).
    """

    paths: list[KernelPath]
    tuning_folds: Sequence[np.ndarray]
    covariate_map: np.ndarray

    @classmethod
    def from_kernels(
        cls,
        kernels: Sequence[np.ndarray],
        covariates: np.ndarray,
        tuning_folds: Sequence[np.ndarray],
    ) -> Self:
        """Decompose the kernels. All rows are the training samples, followed by the test samples.

        Args:
            kernels: The candidates, each (rows, training samples).
            covariates: (rows, terms), without an intercept. There may be no terms.
            tuning_folds: See the attributes.
        """
        count = kernels[0].shape[1]
        design = create_design_matrix(covariates, slice(count))
        basis, singular_values, _ = np.linalg.svd(design[:count])
        complement = basis[:, np.sum(singular_values > RANK_TOLERANCE * singular_values[0]) :]
        covariate_map = design[count:] @ np.linalg.pinv(design[:count], RANK_TOLERANCE)
        paths = []
        for kernel in kernels:
            eigenvalues, vectors = np.linalg.eigh(complement.T @ kernel[:count] @ complement)
            eigenvalues, vectors = eigenvalues.clip(min=0), complement @ vectors
            block_inverses = [_invert_blocks(vectors[fold], eigenvalues) for fold in tuning_folds]
            test_rows = kernel[count:] - covariate_map @ kernel[:count]
            paths.append(KernelPath(eigenvalues, vectors, test_rows, block_inverses))
        return cls(paths, tuning_folds, covariate_map)

    def predict_targets(self, targets: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Tune and fit each draw by its squared error in the tuning folds, and predict.

        Args:
            targets: (training samples, draws, outputs).

        Returns:
            The predictions of the intercept and the covariates alone, and what the features add to
            them. Each is (test samples, draws, outputs).
        """
        draw_count, columns = targets.shape[1], targets.reshape(len(targets), -1)
        baseline = np.tensordot(self.covariate_map, targets, 1)
        increments, best_errors = np.zeros_like(baseline), np.full(draw_count, np.inf)
        for path in self.paths:
            coordinates = path.eigenvectors.T @ columns
            best_duals, is_selected = np.zeros(targets.shape), np.zeros(draw_count, bool)
            for index, penalty in enumerate(PENALTIES):
                duals = path.eigenvectors @ (coordinates / (path.eigenvalues[:, None] + penalty))
                errors = np.zeros(columns.shape[1])
                for fold, inverses in zip(self.tuning_folds, path.block_inverses, strict=True):
                    errors += np.square(inverses[index] @ duals[fold]).sum(axis=0)
                errors = errors.reshape(draw_count, -1).sum(axis=1)
                # With a margin, so that rounding cannot tune two equal draws differently.
                is_better = errors < best_errors * (1 - 1e-9)
                best_duals[:, is_better] = duals.reshape(targets.shape)[:, is_better]
                best_errors[is_better], is_selected = errors[is_better], is_selected | is_better
            increments[:, is_selected] = np.tensordot(path.test_rows, best_duals[:, is_selected], 1)
        return baseline, increments


def create_design_matrix(covariates: np.ndarray, fitted_rows: slice = slice(None)) -> np.ndarray:
    """Return an intercept and the covariates (rows, terms), standardised over `fitted_rows`."""
    fitted = covariates[fitted_rows].astype(float)
    scale = np.where(np.ptp(fitted, axis=0) > 0, fitted.std(axis=0), np.inf)
    return np.column_stack([np.ones(len(covariates)), (covariates - fitted.mean(axis=0)) / scale])


def _invert_blocks(rows: np.ndarray, eigenvalues: np.ndarray) -> np.ndarray:
    """Pseudo-inverses: a block is singular if a covariate's level occurs only in this fold."""
    blocks = rows / np.add.outer(PENALTIES, eigenvalues)[:, None] @ rows.T
    return np.linalg.pinv(blocks, 1e-10, hermitian=True)
