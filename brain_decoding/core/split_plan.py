"""The assignment of samples to splits and groups."""

from dataclasses import dataclass

import numpy as np

TRAINING_SPLITS = ("train", "pretrain")
"""`pretrain` samples are training samples whose labels are missing or withheld."""
RUN_COLUMN = "run"


@dataclass(frozen=True)
class GroupColumn:
    """What defines the groups: `data.split.group` and `data.split.within`, resolved on the data.

    Attributes:
        name: The column whose values no split divides.
        within: The column that has separate models for each of its values, if any.
        divides_subjects: Whether each model is of one subject. A group is then one or more runs,
            and equal values of `name` in two subjects are distinct groups.
    """

    name: str = "subject"
    within: str | None = None
    divides_subjects: bool = False

    @property
    def unit(self) -> str:
        """The noun for a group, such as "subject", "run" or "family group"."""
        return self.name if self.name == self.smallest_unit else f"{self.name} group"

    @property
    def smallest_unit(self) -> str:
        """The noun for what no group divides."""
        return RUN_COLUMN if self.divides_subjects else "subject"


@dataclass(frozen=True)
class SplitPlan:
    """Which samples train, and which must be held out together.

    Attributes:
        splits: Each sample's split: train, pretrain, val, test or unused, (samples,).
        groups: Each sample's group id, (samples,). No split divides a group, and a tuning fold
            does only if there are too few groups to form the folds.
    """

    splits: np.ndarray
    groups: np.ndarray

    def get_indices(self, *splits: str) -> np.ndarray:
        """Return the indices of the samples in any of `splits`, in ascending order."""
        return np.flatnonzero(np.isin(self.splits, splits))
