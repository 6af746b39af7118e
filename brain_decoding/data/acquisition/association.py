"""Test whether a variable is associated with the label."""

from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from brain_decoding.core.samples import SampleSet
from brain_decoding.core.split_plan import SplitPlan

SIGNIFICANCE_LEVEL = 0.05
"""Not corrected for multiple tests: a needless correction costs less than a missed confound."""
SEPARATING_EFFECT = 0.8
BIN_COUNT = 4
MIN_SAMPLES_PER_BIN = 10
TARGET_QUANTILE = 0.95
"""Of the worst class. Its maximum would let one outlier degrade every sample."""


@dataclass(frozen=True)
class TrainingLabels:
    """The labelled training samples.

    Attributes:
        indices: Their indices in the `SampleSet`, (samples,).
        labels: Their classes, or the quantile bins of a measurement, (samples,).
        groups: Their group ids, (samples,).
    """

    indices: np.ndarray
    labels: np.ndarray
    groups: np.ndarray

    @classmethod
    def from_plan(cls, samples: SampleSet, plan: SplitPlan) -> Self:
        """Select the samples of the plan's `train` split."""
        indices = plan.get_indices("train")
        return cls(indices, samples.get_strata(indices), plan.groups[indices])

    def is_associated(
        self, values: ArrayLike, min_effect: float = 0, level: float = SIGNIFICANCE_LEVEL
    ) -> bool:
        """Return whether a chi-squared test rejects that `values` are independent of the label.

        Args:
            values: Numbers or categories, one per training sample.
            min_effect: The smallest Cramér's V that counts.
            level: The significance level.
        """
        bin_count = np.clip(len(self.labels) // MIN_SAMPLES_PER_BIN, 2, BIN_COUNT)
        bins, targets = discretize_values(values, bin_count, BIN_COUNT), self._targets
        if not (bins.any() and targets.any()):
            return False
        from scipy.special import chdtrc

        # A group's samples of one class are one observation, divided among their bins.
        cells = pd.factorize(self.groups * (targets.max() + 1) + targets)[0]
        counts = np.zeros((bins.max() + 1, targets.max() + 1))
        np.add.at(counts, (bins, targets), 1 / np.bincount(cells)[cells])
        expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / counts.sum()
        statistic = ((counts - expected) ** 2 / expected).sum()
        effect = np.sqrt(statistic / counts.sum() / (min(counts.shape) - 1))
        p_value = chdtrc(np.prod(np.subtract(counts.shape, 1)), statistic)
        # In a small cohort, not even a perfect confound is significant.
        is_separating = effect >= SEPARATING_EFFECT and 2 * len(counts) <= round(counts.sum())
        return bool(is_separating or (p_value < level and effect >= min_effect))

    def compute_class_quantiles(self, values: ArrayLike, quantile: float) -> np.ndarray:
        """Return a quantile of `values` within each class, ignoring NaN, (classes,)."""
        by_class = pd.Series(np.asarray(values, float)).groupby(self.labels)
        return by_class.quantile(quantile, interpolation="higher").dropna().to_numpy()

    def compute_worst_quantile(self, values: ArrayLike, quantile: float = TARGET_QUANTILE) -> float:
        """Return the highest of the classes' quantiles of `values`."""
        return float(self.compute_class_quantiles(values, quantile).max())

    @cached_property
    def _targets(self) -> np.ndarray:
        return pd.factorize(self.labels)[0]


def discretize_values(values: ArrayLike, bin_count: int, max_category_count: int) -> np.ndarray:
    """Return each value's category or, if there are too many numbers, its quantile bin."""
    column = pd.Series(np.asarray(values))
    if pd.api.types.is_numeric_dtype(column) and column.nunique() > max_category_count:
        column = pd.Series(np.ceil(column.rank() * bin_count / column.count()))
    return pd.factorize(column, use_na_sentinel=False)[0]
