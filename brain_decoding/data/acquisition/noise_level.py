"""Measure and equalise the sampling noise of supplied correlation matrices.

A matrix does not state its run's length, but a shorter run gives a noisier matrix.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

MAX_MEASURED_REGIONS = 200
MAX_REFERENCE_MATRICES = 256
CALIBRATION_MATRIX_COUNT = 32
SHRINKAGE = 0.01
"""Gives the matrix of a run with fewer frames than regions a finite log-determinant."""
BAND_EDGES = (4, 8, 32)
"""The mean matrix's components are grouped at these ranks."""
BISECTION_STEPS = 8
MIN_SAMPLED_FRAMES = 4
MIN_DENSITY = 0.9
ROUNDING_ERROR = 0.01


class NoiseMeter:
    """Stein's loss between a matrix and the mean matrix, per region and at the best scale.

    It is about regions / (2 * effective frames) above its value for an infinitely long run.
    """

    def __init__(self, mean_matrix: np.ndarray) -> None:
        self.mean_matrix = mean_matrix
        block = _select_block(mean_matrix)
        self._precision, self._log_determinant = np.linalg.inv(block), np.linalg.slogdet(block)[1]

    @classmethod
    def from_matrices(cls, matrices: Sequence[np.ndarray]) -> Self:
        """Use the mean of an evenly spaced subset of `matrices`."""
        subset = _select_evenly(matrices, MAX_REFERENCE_MATRICES)
        return cls(sum(subset, np.zeros_like(subset[0])) / len(subset))

    def measure(self, matrix: np.ndarray) -> float:
        """Return the noise level of one matrix."""
        block = _select_block(matrix)
        log_ratio = np.linalg.slogdet(block)[1] - self._log_determinant
        return float(np.log(abs((block * self._precision).sum()) / len(block))) - float(
            log_ratio / len(block)
        )

    def find_variance(self, matrix: np.ndarray, level: float, rng: np.random.Generator) -> float:
        """Return the `variance` at which `resample_matrix` raises `matrix` to `level`."""
        low, high = 0.0, MIN_SAMPLED_FRAMES**-0.5
        for _ in range(BISECTION_STEPS):  # on the standard deviation, for resolution near zero
            middle = (low + high) / 2
            is_below = self.measure(resample_matrix(matrix, middle**2, rng)) < level
            low, high = (middle, high) if is_below else (low, middle)
        return low * high


@dataclass(frozen=True)
class NoiseMatcher:
    """Adds sampling noise up to one level, and equalises what still distinguishes that noise.

    In the eigenbasis of the mean matrix, run length also changes the expected variances, how
    strongly the slow leading components correlate, and the eigenvalues of all those correlations.
    Each is replaced by a constant, which leaves the pattern of the correlations.

    Attributes:
        mean_matrix: The mean training matrix, (regions, regions).
        levels: Noise levels, ascending.
        variances: The variance to add at each of them.
        block_norms: The constant norm of the correlations between each two bands of components.
        eigenvalues: The constant eigenvalues, ascending, (regions,).
    """

    mean_matrix: np.ndarray
    levels: np.ndarray
    variances: np.ndarray
    block_norms: np.ndarray
    eigenvalues: np.ndarray

    @classmethod
    def fit(
        cls, matrices: Sequence[np.ndarray], levels: np.ndarray, target: float, meter: NoiseMeter
    ) -> Self:
        """Calibrate on training `matrices`, whose noise `levels` are to be raised to `target`."""
        rng, order = np.random.default_rng(0), np.argsort(levels)
        indices = _select_evenly(order[levels[order] < target].tolist(), CALIBRATION_MATRIX_COUNT)
        found = [meter.find_variance(matrices[index], target, rng) for index in indices]
        knots, variances = np.r_[levels[indices], target], np.r_[sorted(found, reverse=True), 0]
        matcher = cls(meter.mean_matrix, knots, variances, np.empty(0), np.empty(0))
        indices = _select_evenly(order.tolist(), CALIBRATION_MATRIX_COUNT)
        noisy = [matcher._add_noise(matrices[index], rng) for index in indices]
        norms = np.median(list(map(matcher._compute_block_norms, noisy)), axis=0)
        matcher = replace(matcher, block_norms=norms)
        eigenvalues = [np.linalg.eigvalsh(matcher._rescale_blocks(matrix)) + 1 for matrix in noisy]
        return replace(matcher, eigenvalues=np.mean(eigenvalues, axis=0).clip(min=0))

    def match(self, matrix: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return `matrix` at the common noise level, with a zero diagonal."""
        vectors = np.linalg.eigh(self._rescale_blocks(self._add_noise(matrix, rng)))[1]
        variances, basis = self._mean_decomposition
        factor = _normalize_rows(vectors * np.sqrt(self.eigenvalues))
        matched = _compute_correlations(basis * np.sqrt(variances.clip(min=0)) @ factor)
        np.fill_diagonal(matched, 0)
        return matched

    @cached_property
    def _meter(self) -> NoiseMeter:
        return NoiseMeter(self.mean_matrix)

    @cached_property
    def _mean_decomposition(self) -> tuple[np.ndarray, np.ndarray]:
        return np.linalg.eigh(_set_unit_diagonal(self.mean_matrix))

    @cached_property
    def _blocks(self) -> np.ndarray:
        """Each entry's block, (regions, regions); the leading components come last."""
        bands = np.searchsorted(BAND_EDGES, np.arange(len(self.mean_matrix))[::-1], "right")
        return np.minimum.outer(bands, bands) * (len(BAND_EDGES) + 1) + np.maximum.outer(
            bands, bands
        )

    def _add_noise(self, matrix: np.ndarray, rng: np.random.Generator) -> np.ndarray:
        """Return the noisier correlations between the mean's eigenvectors, without the diagonal."""
        variance = np.interp(self._meter.measure(matrix), self.levels, self.variances)
        factor = _normalize_rows(_draw_factor(matrix, variance, rng))
        rotated = _compute_correlations(self._mean_decomposition[1].T @ factor)
        np.fill_diagonal(rotated, 0)
        return rotated

    def _compute_block_norms(self, rotated: np.ndarray) -> np.ndarray:
        return np.sqrt(np.bincount(self._blocks.ravel(), np.square(rotated).ravel()))

    def _rescale_blocks(self, rotated: np.ndarray) -> np.ndarray:
        factors = self.block_norms / self._compute_block_norms(rotated).clip(min=1e-12)
        return rotated * factors[self._blocks]


def is_correlation_matrix(matrix: np.ndarray) -> bool:
    """Return whether `matrix` is dense, and positive semidefinite up to rounding."""
    is_present = matrix.any(axis=0)
    matrix = _set_unit_diagonal(matrix[np.ix_(is_present, is_present)])
    is_dense = np.count_nonzero(matrix) >= MIN_DENSITY * matrix.size
    return bool(is_dense and np.linalg.eigvalsh(matrix)[0] > -ROUNDING_ERROR * len(matrix) ** 0.5)


def resample_matrix(matrix: np.ndarray, variance: float, rng: np.random.Generator) -> np.ndarray:
    """Return the correlations of 1 / `variance` random frames whose covariance is `matrix`."""
    return _compute_correlations(_draw_factor(matrix, variance, rng))


def _draw_factor(matrix: np.ndarray, variance: float, rng: np.random.Generator) -> np.ndarray:
    """Return F, such that F @ F.T is proportional to the covariance of those frames."""
    size, matrix = len(matrix), _set_unit_diagonal(matrix)
    try:
        factor = np.linalg.cholesky(matrix + 1e-4 * np.eye(size))
    except np.linalg.LinAlgError:  # singular and rounded
        eigenvalues, vectors = np.linalg.eigh(matrix)
        factor = vectors * np.sqrt(eigenvalues.clip(min=1e-4))
    if not variance:
        return factor
    # Bartlett's decomposition, whose cost does not depend on the number of frames.
    rank = min(size, int(np.ceil(1 / variance)))
    noise = np.tril(rng.standard_normal((size, rank)), -1)
    degrees = (1 / variance - np.arange(rank)).clip(min=1e-6)
    noise[np.arange(rank), np.arange(rank)] = np.sqrt(rng.chisquare(degrees))
    return factor @ noise


def _normalize_rows(factor: np.ndarray) -> np.ndarray:
    return factor / np.linalg.norm(factor, axis=1, keepdims=True).clip(min=1e-30)


def _compute_correlations(factor: np.ndarray) -> np.ndarray:
    return (factor := _normalize_rows(factor)) @ factor.T


def _set_unit_diagonal(matrix: np.ndarray) -> np.ndarray:
    np.fill_diagonal(matrix := matrix.astype(float), 1)
    return matrix


def _select_block(matrix: np.ndarray) -> np.ndarray:
    """Return a shrunk submatrix of evenly spaced regions, with a unit diagonal."""
    step = -(-len(matrix) // MAX_MEASURED_REGIONS)
    return _set_unit_diagonal(matrix[::step, ::step] * (1 - SHRINKAGE))


def _select_evenly[T](items: Sequence[T], max_count: int) -> list[T]:
    positions = np.linspace(0, len(items) - 1, min(len(items), max_count)).round().astype(int)
    return [items[position] for position in positions]
