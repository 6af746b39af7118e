"""The log-covariance of partially whitened signals."""

from torch import Tensor

from brain_decoding.features.connectivity import (
    MIN_EIGENVALUE,
    compute_covariance,
    map_eigenvalues,
    sum_windows,
)
from brain_decoding.features.whitening import normalize_power


def compute_log_covariance(signals: Tensor, floor: float, weights: Tensor | None = None) -> Tensor:
    """Compute log(I + C / floor), where C is the covariance scaled to a mean variance of 1.

    Args:
        signals: (batch, frames, regions), with zero mean over frames.
        floor: Variance below which a direction contributes little.
        weights: As for `sum_windows`. Short windows' own matrices are then never formed.

    Returns:
        (batch, regions, regions), or the weighted sums.
    """
    frame_count, region_count = signals.shape[1:]
    if frame_count >= region_count:
        return sum_windows(compute_regularized_log(compute_covariance(signals), floor), weights)
    # The Gram matrix over frames is smaller and has the same nonzero eigenvalues.
    signals = normalize_power(signals)
    gram = signals @ signals.mT / frame_count
    filters = map_eigenvalues(gram, lambda x: (x / floor).log1p() / x).div_(frame_count)
    if weights is None:
        return signals.mT @ (filters @ signals)
    filters.unflatten(0, (-1, len(weights))).mul_(weights[:, None, None])
    shape = -1, len(weights) * frame_count, region_count
    return signals.reshape(shape).mT @ (filters @ signals).view(shape)


def compute_regularized_log(covariances: Tensor, floor: float) -> Tensor:
    """Compute `compute_log_covariance` from covariance matrices instead of signals.

    Args:
        covariances: (batch, regions, regions). Negative eigenvalues are treated as zero.
        floor: As for `compute_log_covariance`.

    Returns:
        (batch, regions, regions).
    """
    variance = covariances.diagonal(dim1=1, dim2=2).mean(dim=1).clamp(min=MIN_EIGENVALUE)
    return map_eigenvalues(covariances / variance[:, None, None], lambda x: (x / floor).log1p())
