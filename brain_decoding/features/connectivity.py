"""Batched connectivity estimators that run on any device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from brain_decoding.features.threads import map_matrices

MAX_CORRELATION = 1 - 1e-6  # Fisher z is 7.25 here and infinite at 1
MIN_EIGENVALUE = 1e-6  # float32 resolution for a matrix of unit scale
CHUNK_ENTRY_COUNT = 2**21  # matrix entries per decomposition call (8 MB)
MAX_MEAN_ITERATIONS = 30
HARMONIC_RIDGE = 1e-3  # of the mean variance; it affects only the starting point of the mean


def standardize(windows: Tensor) -> Tensor:
    """Z-score each region within each window. Constant regions become zero.

    Args:
        windows: (batch, frames, regions).

    Returns:
        (batch, frames, regions), with mean 0 and population variance 1 over frames.
    """
    return compute_zscores(windows)[0]


def compute_zscores(windows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the z-scores of each region and its standard deviation.

    Args:
        windows: (batch, frames, regions).

    Returns:
        Z-scores (batch, frames, regions) and standard deviations (batch, 1, regions).
    """
    minimum = windows.amin(dim=-2, keepdim=True)
    value_range = windows.amax(dim=-2, keepdim=True) - minimum
    is_constant = value_range == 0
    # Rescale to [0, 1] first: large offsets lose no precision, and squares stay in range.
    rescaled = (windows - minimum) / value_range.masked_fill(is_constant, 1)
    centered = rescaled.sub_(rescaled.mean(dim=-2, keepdim=True))
    std = centered.square().mean(dim=-2, keepdim=True).sqrt()
    return centered / std.masked_fill(is_constant, 1), std * value_range


def pearson(windows: Tensor) -> Tensor:
    """Compute Pearson correlations between regions. Constant regions have zero correlation.

    Args:
        windows: (batch, frames, regions).

    Returns:
        (batch, regions, regions), with a unit diagonal.
    """
    return set_diagonal_(compute_covariance(standardize(windows)).clamp_(-1, 1), 1)


def fisher_z(matrices: Tensor) -> Tensor:
    """Apply the Fisher z-transform, clamping correlations of 1 and -1 to keep it finite.

    Args:
        matrices: Correlations, (batch, regions, regions).

    Returns:
        (batch, regions, regions), with a zero diagonal.
    """
    return set_diagonal_(matrices.clamp(-MAX_CORRELATION, MAX_CORRELATION).atanh(), 0)


def ledoit_wolf(windows: Tensor) -> Tensor:
    """Estimate correlations with shrinkage towards the identity (nilearn's "correlation").

    Ledoit and Wolf (2004), "A well-conditioned estimator for large-dimensional covariance
    matrices". The result is positive definite even with fewer frames than regions.

    Args:
        windows: (batch, frames, regions).

    Returns:
        (batch, regions, regions), with a unit diagonal.
    """
    frame_count, region_count = windows.shape[-2:]
    zscores = standardize(windows)
    empirical = compute_covariance(zscores)
    frame_energy = zscores.square().sum(dim=-1)
    mean_variance = frame_energy.mean(dim=-1) / region_count  # below 1 if a region is constant
    squared_norm = empirical.square().sum(dim=(-2, -1))
    distance_to_target = squared_norm - region_count * mean_variance.square()
    sampling_error = (frame_energy.square().mean(dim=-1) - squared_norm) / frame_count
    shrinkage = (sampling_error / distance_to_target.clamp(min=1e-12)).clamp(0, 1)
    shrunk_variance = 1 - shrinkage + shrinkage * mean_variance
    scale = (1 - shrinkage) / shrunk_variance.clamp(min=1e-12)
    return set_diagonal_(empirical * scale[..., None, None], 1)


def partial_correlation(windows: Tensor) -> Tensor:
    """Compute partial correlations from the Ledoit-Wolf estimate.

    Args:
        windows: (batch, frames, regions).

    Returns:
        (batch, regions, regions), with a unit diagonal.
    """
    # The ridge term matters only at zero shrinkage, e.g. when all regions are identical.
    shrunk = set_diagonal_(ledoit_wolf(windows).double(), 1 + MIN_EIGENVALUE)
    # With intra-op threads, batched LU fails above 150 regions after torch.set_num_threads.
    precision = map_matrices(lambda chunk: torch.linalg.inv_ex(chunk).inverse, shrunk)
    scale = precision.diagonal(dim1=-2, dim2=-1).abs().rsqrt()
    partial = -precision * scale[..., :, None] * scale[..., None, :]
    return set_diagonal_(_symmetrize_matrices(partial).clamp(-1, 1).to(windows.dtype), 1)


def tangent_reference(covariances: Tensor | Sequence[Tensor], tolerance: float = 1e-4) -> Tensor:
    """Compute the inverse square root of the geometric mean of covariance matrices.

    Varoquaux et al. (2010), "Detection of brain functional-connectivity difference in
    post-stroke patients using group-level covariance modeling".

    Args:
        covariances: (samples, regions, regions), positive definite, as from `ledoit_wolf`; or
            batches of that shape, which are not copied.
        tolerance: Convergence threshold for the standard deviation of the eigenvalues of the mean
            tangent vector, which is zero at the geometric mean. One more step follows.

    Returns:
        The symmetric whitening matrix, (regions, regions).
    """
    batches = [covariances] if isinstance(covariances, Tensor) else covariances
    sample_count, region_count = sum(map(len, batches)), batches[0].shape[-1]
    chunk_size = max(1, CHUNK_ENTRY_COUNT // region_count**2)
    chunks = [chunk for batch in batches for chunk in batch.split(chunk_size)]
    identity = torch.eye(region_count, dtype=torch.float64, device=batches[0].device)

    def compute_mean(function: Callable[[Tensor], Tensor]) -> Tensor:
        total = torch.zeros_like(identity)
        for chunk in chunks:
            total += function(chunk).sum(dim=0)
        return total / sample_count

    def compute_mean_tangent(whitening: Tensor) -> Tensor:
        return compute_mean(lambda chunk: tangent(chunk, whitening))

    # The start is the geometric midpoint of the arithmetic and harmonic means, which saves about
    # one iteration, at a third of its cost.
    arithmetic = compute_mean(lambda chunk: chunk)
    ridge = (HARMONIC_RIDGE * arithmetic.diagonal().mean() * identity).to(batches[0])
    precision = compute_mean(lambda chunk: map_matrices(_invert_matrices, chunk + ridge))
    root, whitening = (map_eigenvalues(arithmetic, f) for f in (torch.sqrt, torch.rsqrt))
    whitening = map_eigenvalues(root @ precision @ root, lambda values: values**0.25) @ whitening
    # Updating the whitening matrix instead of the mean keeps successive gradients in the same
    # coordinates. That allows Barzilai-Borwein step sizes, which save most iterations.
    step, previous = 1.0, None
    for _ in range(MAX_MEAN_ITERATIONS):
        direction = compute_mean_tangent(whitening)
        log_scale = direction.diagonal().mean()  # a full step corrects the scale exactly
        direction -= log_scale * identity
        if previous is not None:
            change = previous - direction
            step *= float((previous * change).sum() / change.square().sum().clamp(min=1e-30))
            step = min(max(step, 0.05), 1.0)  # the curvature of this cost is at least 1
        whitening = (
            torch.linalg.matrix_exp(-(step * direction + log_scale * identity) / 2) @ whitening
        )
        if direction.norm() < tolerance * region_count**0.5:
            break
        previous = direction
    _, singular_values, right_vectors = torch.linalg.svd(whitening)
    return _symmetrize_matrices(right_vectors.mT * singular_values @ right_vectors).to(
        batches[0].dtype
    )


def tangent(covariances: Tensor, whitening: Tensor) -> Tensor:
    """Project each covariance matrix onto the tangent space at a reference matrix.

    Args:
        covariances: (batch, regions, regions), positive definite.
        whitening: (regions, regions), from `tangent_reference`.

    Returns:
        (batch, regions, regions): the matrix logarithm of each whitened covariance.
    """
    whitening = whitening.to(covariances)
    return map_eigenvalues(whitening @ covariances @ whitening.mT, torch.log)


def compute_covariance(centered: Tensor) -> Tensor:
    """Compute the population covariance of zero-mean signals.

    Args:
        centered: (batch, frames, regions), with zero mean over frames.

    Returns:
        (batch, regions, regions).
    """
    return (centered.mT @ centered).div_(centered.shape[-2])


def map_eigenvalues(matrices: Tensor, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply a function to the eigenvalues of symmetric positive definite matrices.

    Args:
        matrices: (..., size, size).
        function: Elementwise function. Its input is clamped to at least `MIN_EIGENVALUE`.

    Returns:
        (..., size, size), with the same eigenvectors.
    """

    def map_chunk(chunk: Tensor) -> Tensor:
        eigenvalues, eigenvectors = torch.linalg.eigh(chunk)
        eigenvalues = function(eigenvalues.clamp(min=MIN_EIGENVALUE))
        return _symmetrize_matrices(eigenvectors * eigenvalues[..., None, :] @ eigenvectors.mT)

    return map_matrices(map_chunk, matrices)


def sum_windows(values: Tensor, weights: Tensor | None) -> Tensor:
    """Sum each `len(weights)` consecutive rows of (batch, ...) with `weights`, if there are any."""
    if weights is None:
        return values
    return (weights @ values.flatten(1).unflatten(0, (-1, len(weights)))).view(
        -1, *values.shape[1:]
    )


def _invert_matrices(matrices: Tensor) -> Tensor:
    return torch.cholesky_inverse(torch.linalg.cholesky_ex(matrices).L)


def _symmetrize_matrices(matrices: Tensor) -> Tensor:
    return (matrices + matrices.mT).div_(2)


def set_diagonal_(matrices: Tensor, value: float) -> Tensor:
    """Fill the diagonals of `matrices` (..., size, size) with `value` in place and return them."""
    matrices.diagonal(dim1=-2, dim2=-1).fill_(value)
    return matrices
