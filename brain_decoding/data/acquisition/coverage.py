"""Test which regions of an atlas the classes' images cover unequally."""

import numpy as np
import pandas as pd

from brain_decoding.core.samples import SampleSet
from brain_decoding.data.acquisition.association import TrainingLabels

COVERAGE_SIGNIFICANCE_LEVEL, COVERAGE_PERMUTATION_COUNT = 0.01, 500
"""Family-wise, over all regions: the coverage of ordinary data varies in hundreds of them."""
MIN_COVERAGE_DIFFERENCE = 1
"""Between the classes' means, in percentage points."""


def find_unequal_coverage(samples: SampleSet, training: TrainingLabels) -> list[int]:
    """Return the regions whose coverage differs by class, so that they average other voxels.

    The statistic is Kruskal and Wallis's. Its threshold comes from the maximum over regions under
    permutation, as a chi-squared distribution fails for rare losses and for small classes.
    """
    runs = list(map(samples.get_run, training.indices))
    if all(run.coverage is None for run in runs):
        return []
    from scipy.sparse import csc_array

    complete = np.full(samples.space.size, 100, np.uint8)
    table = pd.DataFrame(np.array([complete if r.coverage is None else r.coverage for r in runs]))
    # A group's samples of one class are one observation.
    table = table.groupby([training.labels, training.groups]).mean()
    is_large = np.ptp(table.groupby(level=0).mean().to_numpy(), axis=0) >= MIN_COVERAGE_DIFFERENCE
    if not is_large.any():
        return []
    ranks, targets = table.rank().to_numpy(), pd.factorize(table.index.get_level_values(0))[0]
    ranks = np.ascontiguousarray((ranks - ranks.mean(axis=0)) / ranks.std(axis=0).clip(min=1e-9))

    def compute_statistics(targets: np.ndarray) -> np.ndarray:
        indicators = csc_array((np.ones(len(targets)), targets, np.arange(len(targets) + 1)))
        return (1 / np.bincount(targets) @ (indicators @ ranks) ** 2).round(6)  # ties stay ties

    rng = np.random.default_rng(0)
    maxima = [
        compute_statistics(rng.permutation(targets)).max()
        for _ in range(COVERAGE_PERMUTATION_COUNT)
    ]
    threshold = np.quantile(maxima, 1 - COVERAGE_SIGNIFICANCE_LEVEL, method="higher")
    return np.flatnonzero(is_large & (compute_statistics(targets) > threshold)).tolist()
