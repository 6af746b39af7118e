"""Where data and scores come from. Logic reads the fields; `str` is for people."""

from dataclasses import dataclass
from typing import Literal

from brain_decoding.core.split_plan import GroupColumn

Kind = Literal["series", "connectivity", "activation"]
"""What a sample's array is: (frames, regions), (regions, regions) or (1, regions)."""
ControlKind = Literal["noise", "acquisition", "permutation"]
SplitUnit = Literal["subject", "scan", "benchmark"]


@dataclass(frozen=True)
class DataSource:
    """The origin of a `SampleSet`.

    Attributes:
        name: The path as given, or the name of a built-in data set.
        is_from_simulator: Whether the simulator generated the samples.
        control: The negative control that was applied to them, if any.
    """

    name: str
    is_from_simulator: bool = False
    control: ControlKind | None = None

    @property
    def is_simulated(self) -> bool:
        """Whether the values are simulated, by the simulator or by a control."""
        return self.is_from_simulator or self.control in ("noise", "acquisition")

    def __str__(self) -> str:
        if self.control == "noise":
            return f"simulated noise in place of {self.name}"
        if self.control == "acquisition":
            return f"simulated noise acquired like {self.name}"
        return f"{self.name} with permuted labels" if self.control else self.name


@dataclass(frozen=True)
class EvaluationProtocol:
    """How scored samples relate to the training set, and what the model saw of them.

    Attributes:
        split_by: The value of `data.split.by`.
        group_column: The column whose values no split divides.
        kind: What the samples are.
        windows: The distinct window lengths in frames, in ascending order. Cross-validation can
            have several; whole runs and supplied matrices have none.
        has_inferred_groups: Whether training used clusters in place of unknown subjects.
        has_subject_ids: Whether every scored sample has a subject id.
        seen_count: Number of scored samples whose groups were seen in training.
        is_training_set: Whether the scored samples are the training samples themselves.
        within: The column that has separate models for each of its values, if any.
        divides_subjects: Whether each model is of one subject, and held out some of their runs.
        outside_count: Number of scored samples with another value of `within` than the model's.
        train_on: The column values that selected the training samples, if any.
        test_on: The column values that selected the scored samples, if any.
        is_across_orders: Whether the scored samples' block orders were excluded from training.
    """

    split_by: SplitUnit
    group_column: str
    kind: Kind
    windows: list[int]
    has_inferred_groups: bool = False
    has_subject_ids: bool = True
    seen_count: int = 0
    is_training_set: bool = False
    within: str | None = None
    divides_subjects: bool = False
    outside_count: int = 0
    train_on: str | None = None
    test_on: str | None = None
    is_across_orders: bool = False

    @property
    def grouping(self) -> GroupColumn:
        """What defines the groups."""
        return GroupColumn(self.group_column, self.within, self.divides_subjects)

    @property
    def uses_whole_runs(self) -> bool:
        """Whether the model sees whole runs, and hence their length."""
        return self.kind == "series" and not self.windows

    @property
    def has_subject_overlap(self) -> bool:
        """Whether subjects, or the runs of a within-subject model, may not be held out."""
        return self.split_by != "subject" or self.is_training_set or self.seen_count > 0

    def describe_input(self) -> str:
        """Return a phrase for the model's input, such as "windows of 60 frames"."""
        if self.kind == "connectivity":
            return "supplied matrices"
        if self.kind == "activation":
            return "activation estimates"
        if self.uses_whole_runs:
            return "whole runs as in the papers, so run length is visible"
        if len(self.windows) == 1:
            return f"windows of {self.windows[0]} frames"
        return f"windows of {self.windows[0]} to {self.windows[-1]} frames"

    def describe_selection(self) -> str:
        """Return a phrase for the selected samples, such as "across block orders"; or ""."""
        clauses = (
            self.train_on and f"trained on {self.train_on}",
            self.test_on and f"tested on {self.test_on}",
        )
        selectors = " and ".join(filter(None, clauses))
        orders = "across block orders" if self.is_across_orders else ""
        return ", ".join(filter(None, [selectors, orders]))

    def __str__(self) -> str:
        unit = self.grouping.smallest_unit
        if self.seen_count:
            return f"not held out: {self.seen_count} samples are of {unit}s seen in training"
        if self.is_training_set:
            holdout = "not held out: the model's training samples"
        elif self.split_by != "subject":
            holdout = f"the papers' protocol: {self.split_by} split, subjects not held out"
        elif self.has_inferred_groups:
            holdout = "training subjects not known, so perhaps not held out"
        elif not self.has_subject_ids:
            holdout = "subjects not known"
        elif self.group_column != unit:
            holdout = f"unseen {unit}s, grouped by {self.group_column}"
        else:
            holdout = f"unseen {unit}s"
        if self.outside_count:
            holdout = (
                f"a model of one {self.within}, with {self.outside_count} samples from outside "
                f"that {self.within}, {holdout}"
            )
        elif self.within:
            holdout = f"within {self.within}, {holdout}"
        return "; ".join(filter(None, [holdout, self.describe_selection(), self.describe_input()]))


@dataclass(frozen=True)
class Provenance:
    """The origin of `Predictions`.

    Attributes:
        source: The scored data.
        training_source: The data that the model was trained on.
        protocol: How the two relate.
        split: Which samples were scored: train, val, test, "new source", "all rows" or
            "held-out folds".
        checkpoint: The model's path; None if several models' predictions are pooled.
        excluded_count: Number of samples of a new source that were excluded as seen in training.
    """

    source: DataSource
    training_source: DataSource
    protocol: EvaluationProtocol
    split: str
    checkpoint: str | None = None
    excluded_count: int | None = None

    @property
    def is_simulated(self) -> bool:
        """Whether the scored data or the training data are simulated."""
        return self.source.is_simulated or self.training_source.is_simulated
