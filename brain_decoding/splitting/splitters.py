"""The scikit-learn splitters behind folds and tuning. Imported lazily, as scikit-learn is slow."""

from collections.abc import Iterator
from typing import Any, ClassVar

import numpy as np
from sklearn.model_selection import BaseCrossValidator, GroupKFold, train_test_split

from brain_decoding.errors import require
from brain_decoding.splitting.stratification import draw_partitions


class StratifiedGroupFolds(BaseCrossValidator):
    """Folds of equally many groups, stratified by each group's set of classes.

    Unlike `StratifiedGroupKFold`, its folds do not change between releases of scikit-learn, so a
    seed names the same test subjects as in stored runs.

    Args:
        n_splits: Number of folds.
        random_state: Seed of the assignment.
    """

    __metadata_request__split: ClassVar = {"groups": True}

    def __init__(self, n_splits: int = 5, random_state: int = 0) -> None:
        self.n_splits, self.random_state = n_splits, random_state

    def get_n_splits(self, X: Any = None, y: Any = None, groups: Any = None) -> int:
        return self.n_splits

    def _iter_test_masks(self, X: Any, y: Any, groups: Any) -> Iterator[np.ndarray]:
        group_count, folds = len(np.unique(groups)), range(self.n_splits)
        if y is None or groups is None or group_count < self.n_splits:
            raise ValueError(f"n_splits={self.n_splits} needs y and at least that many groups.")
        counts = [len(range(fold, group_count, self.n_splits)) for fold in folds]
        assigned = draw_partitions(groups, y, counts, self.random_state)
        return (assigned == fold for fold in folds)


def create_group_kfold_indices(
    groups: np.ndarray, fold_count: int
) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return (training, held-out) indices of up to `fold_count` folds; none for a single group."""
    fold_count = min(fold_count, len(np.unique(groups)))
    return list(GroupKFold(fold_count).split(groups, groups=groups)) if fold_count > 1 else []


def split_as_neurograph(labels: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the validation and test indices of the NeuroGraph benchmark's fixed split."""
    require(
        np.unique(labels, return_counts=True)[1].min() >= 10,
        "`data.split.by` benchmark needs ten samples per class. Use subject or scan.",
    )
    indices = np.arange(len(labels))
    rest, test = train_test_split(indices, test_size=0.2, stratify=labels, random_state=123)
    return train_test_split(rest, test_size=0.125, stratify=labels[rest], random_state=123)[1], test
