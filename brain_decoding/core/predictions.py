"""A model's outputs for a set of samples."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import pandas as pd

from brain_decoding.core.provenance import Provenance
from brain_decoding.core.targets import NO_TARGET, RegressionSpec, TargetSpec

NOVELTY_NOTE = "unlike the training data"
SHORT_NOTE = "shorter than the model's window"


@dataclass(frozen=True)
class Predictions:
    """One output per sample, with everything needed to evaluate it.

    Attributes:
        metadata: The samples' manifest rows, indexed by their position in the `SampleSet`.
        outputs: The columns `target_spec.output_columns`: class probabilities, or the predicted
            value and its interval.
        targets: The encoded true targets, (samples,).
        groups: The name of each sample's group, which is the unit of resampling, (samples,).
        target_spec: What the outputs and targets mean.
        provenance: Where the samples and the model come from.
        notes: A warning for each sample, or "", (samples,).
        is_seen: Whether each sample's group was seen in training, (samples,).
        training_means: If regressions are pooled, the mean label that each sample's model was
            trained on, (samples,).
    """

    metadata: pd.DataFrame
    outputs: np.ndarray
    targets: np.ndarray
    groups: np.ndarray
    target_spec: TargetSpec
    provenance: Provenance
    notes: np.ndarray
    is_seen: np.ndarray
    training_means: np.ndarray | None = None

    def __len__(self) -> int:
        return len(self.targets)

    @property
    def sample_indices(self) -> np.ndarray:
        """The samples' indices in their `SampleSet`, (samples,)."""
        return self.metadata.index.to_numpy()

    @property
    def has_target(self) -> np.ndarray:
        """Whether each sample has a label that the model knows, (samples,)."""
        return self.target_spec.is_known(self.targets)

    @property
    def is_correct(self) -> np.ndarray:
        """Whether each sample's most probable class is its target, (samples,)."""
        return self.outputs.argmax(axis=1) == self.targets

    @property
    def sample_scores(self) -> np.ndarray:
        """Each sample's correctness or absolute error, whose mean is `target_spec.mean_metric`."""
        return self.target_spec.compute_sample_scores(self.outputs, self.targets)

    @property
    def is_novel(self) -> np.ndarray:
        """Whether each sample is unlike the training data, (samples,)."""
        return np.array([NOVELTY_NOTE in note for note in self.notes], bool)

    def select(self, mask: np.ndarray) -> Self:
        """Return the predictions that a boolean mask or an array of positions selects."""
        names = "outputs", "targets", "groups", "notes", "is_seen", "training_means"
        arrays = {name: x[mask] for name in names if (x := getattr(self, name)) is not None}
        return replace(self, metadata=self.metadata.iloc[mask], **arrays)

    @classmethod
    def concatenate(cls, parts: list[Self]) -> Self:
        """Join predictions, over the union of their classes, with the first one's provenance."""
        spec = parts[0].target_spec
        outputs, targets = [part.outputs for part in parts], [part.targets for part in parts]
        if not spec.is_regression:
            spec = TargetSpec(sorted({name for part in parts for name in part.target_spec.classes}))
            for index, part in enumerate(parts):
                columns = spec.encode(np.array(part.target_spec.classes))
                outputs[index] = part.outputs @ np.eye(spec.output_count)[columns]
                targets[index] = np.where(part.has_target, columns[part.targets], NO_TARGET)
        groups, notes, is_seen = (
            np.concatenate([getattr(part, name) for part in parts])
            for name in ("groups", "notes", "is_seen")
        )
        metadata, provenance = pd.concat(part.metadata for part in parts), parts[0].provenance
        arrays = np.concatenate(outputs), np.concatenate(targets), groups
        means = (
            np.concatenate([part._get_training_means() for part in parts])
            if spec.is_regression
            else None
        )
        return cls(metadata, *arrays, spec, provenance, notes, is_seen, means)

    def without_training_means(self) -> Self:
        """Subtract from a regression's outputs the mean label of each model's training set.

        That mean lies opposite to the held-out fold's, so it lowers a pooled r.
        """
        return replace(self, outputs=self.outputs - self._get_training_means()[:, None])

    def _get_training_means(self) -> np.ndarray:
        if self.training_means is None and isinstance(self.target_spec, RegressionSpec):
            return np.full(len(self), self.target_spec.mean)
        return np.asarray(self.training_means)
