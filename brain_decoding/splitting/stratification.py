"""Distribute whole groups over partitions, so that each gets a similar mix of classes."""

import numpy as np
import pandas as pd

SPLIT_STRATUM_COUNT = 10
"""The quantile bins of a measurement that stand in for classes in splits and folds."""


def compute_strata(groups: np.ndarray, labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the distinct groups, and for each a stratum id that stands for its set of classes."""
    # Not pd.crosstab, which is far slower, and a study plans hundreds of splits.
    group_ids, group_indices = np.unique(groups, return_inverse=True)
    classes, class_indices = np.unique(labels, return_inverse=True)
    has_class = np.zeros((len(group_ids), len(classes)), bool)
    has_class[group_indices, class_indices] = True
    return group_ids, np.unique(has_class[:, ::-1], axis=0, return_inverse=True)[1]


def assign_groups(groups: np.ndarray, sort_keys: list[np.ndarray], cycle: np.ndarray) -> np.ndarray:
    """Systematic sampling: sort the groups, and give the k-th one the partition `cycle[k]`.

    Args:
        groups: Each sample's group, (samples,).
        sort_keys: Arrays over the sorted distinct groups; the last is the primary key.
        cycle: Partition indices, repeated if there are more groups.

    Returns:
        Each sample's partition, (samples,).
    """
    ranks = np.lexsort(sort_keys).argsort()
    return cycle[ranks % len(cycle)][np.unique(groups, return_inverse=True)[1]]


def draw_partitions(
    groups: np.ndarray, labels: np.ndarray, group_counts: list[int], seed: int
) -> np.ndarray:
    """Draw stratified partitions of exactly `group_counts` groups; return each sample's index."""
    group_ids, strata = compute_strata(groups, labels)
    shuffled = np.random.default_rng(seed).permutation(len(group_ids))
    positions = np.concatenate([(np.arange(count) + 0.5) / count for count in group_counts])
    cycle = np.repeat(range(len(group_counts)), group_counts)[positions.argsort(kind="stable")]
    return assign_groups(groups, [shuffled, strata], cycle)


def assign_stratified_tuning_folds(
    groups: np.ndarray, labels: np.ndarray, fold_count: int, min_group_count: int = 2
) -> np.ndarray:
    """Return each sample's fold among at most `fold_count`, deterministically, (samples,).

    Args:
        groups: Each sample's group, (samples,).
        labels: Each sample's class index or measurement, (samples,).
        fold_count: Maximum number of folds.
        min_group_count: With fewer groups than this, each sample is its own group.
    """
    groups = np.unique(groups, return_inverse=True)[1]
    if groups.max() + 1 < min_group_count:
        groups = groups.argsort(kind="stable").argsort()
    group_labels = np.zeros(groups.max() + 1, labels.dtype)
    group_labels[groups] = labels
    return assign_groups(groups, [group_labels], np.arange(fold_count))


def draw_nested_order(groups: np.ndarray, labels: np.ndarray, seed: int) -> np.ndarray:
    """Return the distinct groups in a random order, every prefix of which is stratified."""
    group_ids, strata = compute_strata(groups, labels)
    shuffled = np.random.default_rng(seed).permutation(len(group_ids))
    members = pd.Series(shuffled).groupby(strata[shuffled])
    quantiles = members.cumcount() / members.transform("size")
    return group_ids[shuffled[quantiles.to_numpy().argsort(kind="stable")]]
