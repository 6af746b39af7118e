"""What a checkpoint stores about its data: enough to predict, and to recognise its subjects."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np
from torch import Tensor

from brain_decoding.core.batch import InputName
from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource, EvaluationProtocol, SplitUnit
from brain_decoding.core.samples import MIN_FRAMES, SampleSet
from brain_decoding.core.split_plan import GroupColumn
from brain_decoding.core.targets import TargetSpec, create_target_spec
from brain_decoding.data.acquisition.matcher import AcquisitionMatcher
from brain_decoding.data.covariates.design import compute_covariate_digest
from brain_decoding.data.covariates.model import CovariateModel
from brain_decoding.data.dataset import WindowDataset
from brain_decoding.data.identities import IdentitySet
from brain_decoding.data.novelty import NoveltyDetector
from brain_decoding.data.windows import Windows, create_evenly_spaced_windows
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.readers.options import ReadOptions
from brain_decoding.splitting.groups import compute_group_names


@dataclass
class DataState:
    """Everything that was decided or fitted when the data were prepared.

    Attributes:
        source: The training data. Its name is not stored in a checkpoint.
        fingerprint: The hash of the `SampleSet`.
        target_spec: The classes, or a measurement's scaling and interval width.
        space: The regions.
        matcher: Reduces samples to the acquisition that the model was trained on.
        excluded_counts: The training samples that were excluded to balance each variable.
        pipeline: The fitted features.
        window: Frames per window; None for whole runs and supplied matrices.
        window_step: Maximum stride between evaluation windows, as a fraction of the window.
        split_by: The value of `data.split.by`.
        group_column: What defines the groups, which no split divides.
        splits: Each sample's split, (samples,).
        digests: Each sample's hash, (samples,).
        seen: The subjects that trained the model or selected its epoch, followed by those of any
            run whose encoder it started from.
        tested: The subjects of the test set.
        repetition_time: Seconds per frame, if known.
        measure: How supplied matrices were computed, if known.
        is_detrended: Whether reading detrended the series, if known and equal for all.
        has_inferred_groups: Whether clusters stood in for unknown subjects.
        novelty: Recognises samples that are unlike the training data; None if none was fitted.
        uses_trials: Whether the samples are trials that reading estimated from runs.
        is_refitted: Whether the model trains on the validation samples too.
        validation_logits: If so, their out-of-fold logits after training, (samples, classes).
        train_on: The value of `data.split.train_on`.
        test_on: The value of `data.split.test_on`.
        is_across_orders: Whether the test samples' block orders were excluded from training.
        covariates: The fitted `data.adjust_for`, if it is set.
        covariate_digest: The hash of its columns.
    """

    source: DataSource
    fingerprint: str
    target_spec: TargetSpec
    space: FeatureSpace
    matcher: AcquisitionMatcher
    excluded_counts: dict[str, int]
    pipeline: FeaturePipeline
    window: int | None
    window_step: float
    split_by: SplitUnit
    group_column: GroupColumn
    splits: np.ndarray
    digests: np.ndarray
    seen: list[IdentitySet]
    tested: IdentitySet
    repetition_time: float | None
    measure: str | None
    is_detrended: bool | None
    has_inferred_groups: bool
    novelty: NoveltyDetector | None
    uses_trials: bool = False
    is_refitted: bool = False
    validation_logits: Tensor | None = None
    train_on: str | None = None
    test_on: str | None = None
    is_across_orders: bool = False
    covariates: CovariateModel | None = None
    covariate_digest: str = ""

    @property
    def protocol(self) -> EvaluationProtocol:
        """The protocol of the run's own test scores."""
        return EvaluationProtocol(
            split_by=self.split_by,
            group_column=self.group_column.name,
            kind=self.pipeline.kind,
            windows=[self.window] if self.window else [],
            has_inferred_groups=self.has_inferred_groups,
            within=self.group_column.within,
            divides_subjects=self.group_column.divides_subjects,
            train_on=self.train_on,
            test_on=self.test_on,
            is_across_orders=self.is_across_orders,
        )

    @property
    def has_test_set(self) -> bool:
        """Whether the run held out a test set, which a final model does not."""
        return "test" in self.splits

    def list_corrections(self) -> list[str]:
        """Return a clause for each correction of the samples, the training set or the features."""
        clauses = self.matcher.list_steps(self.space.unit) + [
            f"{count} training samples were excluded to balance the classes over {name}"
            for name, count in self.excluded_counts.items()
        ]
        if self.pipeline.get_buffer_length("connectivity_nuisance_directions"):
            clauses.append("features were orthogonalised against run-length effects")
        if count := self.pipeline.get_buffer_length("carryover_frames"):
            clauses.append(
                f"as the blocks had one order, each window's first {count} frames were excluded "
                "from its activation"
            )
        if self.pipeline.flattens_spectrum:
            clauses.append(
                "each window's mean spectrum was first flattened for statistics or series"
            )
        return [*clauses, self.covariates.describe()] if self.covariates else clauses

    def get_read_options(self, training_options: ReadOptions) -> ReadOptions:
        """Return read options that denoise new scans as the training scans were denoised."""
        options = training_options.for_new_source()
        options = replace(options, events=True, trials=True) if self.uses_trials else options
        # If left unset, detrending would depend on the new scans' format.
        return replace(options, detrend=self.is_detrended) if options.detrend is None else options

    def get_validation_logits(self, digests: np.ndarray) -> Tensor:
        """Return the out-of-fold logits of the validation samples that have these hashes."""
        assert self.validation_logits is not None
        rows = {digest: row for row, digest in enumerate(self.digests[self.splits == "val"])}
        return self.validation_logits[[rows[digest] for digest in digests]]

    def is_own_data(self, samples: SampleSet) -> bool:
        """Return whether `samples` are the run's own, with no group in two of its splits."""
        if samples.fingerprint != self.fingerprint:
            return False
        if (
            self.covariates
            and compute_covariate_digest(samples, self.covariates.names) != self.covariate_digest
        ):
            return False
        if self.split_by != "subject" or self.group_column.name == "subject":
            return True
        # The fingerprint does not cover the group column, which may have been edited.
        is_used, groups = self.splits != "unused", compute_group_names(samples, self.group_column)
        splits = np.where(self.splits == "pretrain", "train", self.splits)
        return len(set(zip(groups[is_used], splits[is_used], strict=True))) == len(
            set(groups[is_used])
        )

    def find_seen_samples(self, samples: SampleSet) -> np.ndarray:
        """Return whether each sample's group was seen in training, (samples,)."""
        return np.any(
            [seen.match_samples(samples, self.group_column) for seen in self.seen], axis=0
        )

    def find_outside_samples(self, samples: SampleSet) -> np.ndarray:
        """Return whether each sample has another value of `data.split.within` than the model."""
        if within := self.group_column.within:
            return self.seen[0].find_outside_samples(samples, within)
        return np.zeros(len(samples), bool)

    def create_evaluation_windows(self, samples: SampleSet, indices: np.ndarray) -> Windows:
        """Return the fixed windows over which the predictions of these samples are averaged."""
        return create_evenly_spaced_windows(samples, indices, self.window, self.window_step)

    def create_dataset(
        self, samples: SampleSet, windows: Windows, input_names: Sequence[InputName]
    ) -> WindowDataset:
        """Return `windows` as a dataset with this state's features and targets."""
        return WindowDataset(
            samples, windows, self.pipeline, self.target_spec, input_names, self.covariates
        )

    def to_dict(self) -> dict[str, Any]:
        """Return plain values and tensors, without the source's name."""
        return vars(self) | {
            "source": vars(replace(self.source, name="")),
            "target_spec": vars(self.target_spec),
            "space": vars(self.space),
            "group_column": vars(self.group_column),
            "matcher": self.matcher.to_dict(),
            "pipeline": self.pipeline.to_dict(),
            # As text: torch saves and loads thousands of separate strings slowly.
            "splits": " ".join(self.splits),
            "digests": " ".join(self.digests),
            "seen": list(map(vars, self.seen)),
            "tested": vars(self.tested),
            "novelty": self.novelty and self.novelty.to_dict(),
            "covariates": self.covariates and self.covariates.to_dict(),
        }

    @classmethod
    def from_dict(cls, saved: dict[str, Any], source_name: str) -> Self:
        """Invert `to_dict`."""
        decoded: dict[str, Any] = {
            "source": DataSource(**saved["source"] | {"name": source_name}),
            "target_spec": create_target_spec(saved["target_spec"]),
            "space": FeatureSpace(**saved["space"]),
            "group_column": GroupColumn(**saved["group_column"]),
            "matcher": AcquisitionMatcher.from_dict(saved["matcher"]),
            "pipeline": FeaturePipeline.from_dict(saved["pipeline"]),
            "splits": np.array(saved["splits"].split()),
            "digests": np.array(saved["digests"].split()),
            "seen": [IdentitySet(**identities) for identities in saved["seen"]],
            "tested": IdentitySet(**saved["tested"]),
            "novelty": saved["novelty"] and NoveltyDetector.from_dict(saved["novelty"]),
        }
        if covariates := saved.get("covariates"):
            decoded["covariates"] = CovariateModel.from_dict(covariates)
        return cls(**saved | decoded)


def get_min_length(
    window: int | None, pipeline: FeaturePipeline, input_names: Sequence[InputName]
) -> int:
    """Return the fewest frames that can be scored: half a window, or all of one for `series`."""
    if "series" in input_names:
        return max(MIN_FRAMES, window or 0)
    return max(MIN_FRAMES if pipeline.uses_connectivity(input_names) else 1, (window or 0) // 2)
