"""How strongly each region's activation differs between classes."""

from functools import reduce

from torch import Tensor

VARIANCE_PRIOR_COUNT = 20
"""Each variance is shrunk towards the regions' mean, as if by this many samples."""
RELEVANCE_EXPONENT = 0.25
EPSILON = 1e-12
CACHED_VALUE_COUNT = 2**19


def split_variance(values: Tensor, targets: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Subtract the class means from centered `values` (samples, cosines, regions), in place.

    Returns:
        The means (classes, features), and the mean squares between and within classes, both
        (cosines, regions), whose ratio is the F statistic.
    """
    counts, flat = targets.sum(dim=0), values.flatten(1)
    means = targets.T @ flat / counts.clamp(min=1)[:, None]
    between = (counts @ means.square()).view(values.shape[1:]) / max(1, len(counts) - 1)
    flat.addmm_(targets, means, alpha=-1)
    chunks = flat.split(max(1, CACHED_VALUE_COUNT // flat.shape[1]))
    squares = reduce(Tensor.add_, (rows.square().sum(dim=0) for rows in chunks)).view_as(between)
    residual_count = max(1, len(flat) - len(counts))
    # The second term covers classes of a single sample.
    prior = squares.mean(dim=1, keepdim=True) / residual_count + 1e-6 * between.mean() + EPSILON
    within = (squares + VARIANCE_PRIOR_COUNT * prior) / (residual_count + VARIANCE_PRIOR_COUNT)
    return means, between, within


def compute_relevance(between: Tensor, within: Tensor) -> Tensor:
    """Return a mild power of each region's F statistic, from `split_variance`'s mean squares."""
    return (between.sum(dim=0) / within.sum(dim=0)) ** RELEVANCE_EXPONENT
