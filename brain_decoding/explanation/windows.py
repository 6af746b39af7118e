"""The windows on which a model is explained, with their halves and weights."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from brain_decoding.core.predictions import Predictions
from brain_decoding.core.targets import RegressionSpec
from brain_decoding.data.dataset import WindowDataset
from brain_decoding.explanation.results import get_output_indices

MIN_CLASS_SIZE = 2
"""Per half. With fewer samples of a class, the test set needs training samples as a reference."""
MIN_MEASUREMENT_COUNT = 5
"""Likewise for the independent values of a measurement."""
MIN_CORRELATION_SIZE = 3
"""Every correlation of two samples is 1 or -1."""


@dataclass(frozen=True)
class HeldOutWindows:
    """The evaluation windows of samples with a class.

    Attributes:
        dataset: The windows.
        predictions: The model's predictions for their samples, in the same order.
        max_windows: The maximum number of windows per stratum in `subset`.
    """

    dataset: WindowDataset
    predictions: Predictions
    max_windows: int

    @cached_property
    def rows(self) -> np.ndarray:
        """Each window's row of `predictions`, (windows,)."""
        return np.searchsorted(self.predictions.sample_indices, self.dataset.windows.sample_indices)

    @cached_property
    def halves(self) -> np.ndarray:
        """Each window's half, 0 or 1, (windows,). No group is divided, unless there is only one."""
        groups = self.predictions.groups
        units = groups if len(set(groups)) > 1 else self.predictions.sample_indices
        by_target = pd.unique(units[np.argsort(self.predictions.targets, kind="stable")])
        return (pd.Index(by_target).get_indexer(units) % 2)[self.rows]

    @cached_property
    def half_counts(self) -> np.ndarray:
        """The number of samples of each of the model's classes in each half, (2, outputs)."""
        first_windows = np.unique(self.rows, return_index=True)[1]
        counts = np.zeros((2, self.predictions.target_spec.output_count), int)
        np.add.at(counts, (self.halves[first_windows], self.output_indices[first_windows]), 1)
        return counts

    @property
    def needs_reference(self) -> bool:
        """Whether a half is too small for a pattern and a ranking of its own."""
        return bool(self.half_counts.min() < MIN_CLASS_SIZE)

    @property
    def has_half_correlations(self) -> bool:
        """Whether a correlation with the target is informative within each half."""
        counts = self.half_counts
        has_two_classes = (counts > 0).sum(axis=1) > 1
        return bool((has_two_classes & (counts.sum(axis=1) >= MIN_CORRELATION_SIZE)).all())

    @cached_property
    def output_indices(self) -> np.ndarray:
        """The output that each window explains, (windows,)."""
        return get_output_indices(self.predictions)[self.rows]

    @cached_property
    def subset(self) -> np.ndarray:
        """Ascending window indices, drawn round-robin from the samples of each stratum."""
        order = np.random.default_rng(0).permutation(len(self.rows))
        strata = self.dataset.samples.get_strata(self.predictions.sample_indices)[self.rows]
        windows = pd.DataFrame({"row": self.rows, "stratum": strata}).iloc[order]
        rounds = windows.groupby("row").cumcount().to_numpy()
        by_stratum = windows.iloc[np.argsort(rounds, kind="stable")].groupby("stratum")
        return np.sort(by_stratum.head(self.max_windows).index.to_numpy())

    def get_scored_predictions(self) -> Predictions:
        """Return `predictions` with the targets that the network is trained to predict."""
        return self.predictions

    def compute_weights(self, indices: np.ndarray) -> Tensor:
        """Return weights (windows, outputs) that are zero outside the windows at `indices`.

        Each output sums to 1, and its samples have equal totals.
        """
        rows, outputs = self.rows[indices], self.output_indices[indices]
        sample_counts = np.bincount(get_output_indices(self.predictions)[np.unique(rows)])
        weights = np.zeros((len(self.rows), self.predictions.target_spec.output_count), np.float32)
        weights[indices, outputs] = 1 / (np.bincount(rows)[rows] * sample_counts[outputs])
        return torch.from_numpy(weights)

    def compute_responses(self) -> Tensor:
        """Return one-hot classes, then the samples' centered logits, (windows, 2 * classes)."""
        logits = np.log(self.predictions.outputs.clip(min=1e-300))
        one_hot = np.eye(logits.shape[1])[self.predictions.targets]
        responses = np.hstack([one_hot, logits - logits.mean(axis=1, keepdims=True)])
        return torch.from_numpy(responses[self.rows]).float()


class RegressionWindows(HeldOutWindows):
    """The evaluation windows of samples with a measurement."""

    @cached_property
    def half_counts(self) -> np.ndarray:
        """The number of independent values in each half, or 0 if they are all equal, (2, 1)."""
        # A subject's samples often repeat one value of a trait, which then counts once.
        samples = pd.DataFrame(
            {"group": self.predictions.groups, "value": self.predictions.targets}
        )
        values = samples.iloc[self.rows].assign(half=self.halves).drop_duplicates()
        by_half = (values["value"][values["half"] == half] for half in (0, 1))
        return np.array([[len(part) if part.nunique() > 1 else 0] for part in by_half])

    @property
    def needs_reference(self) -> bool:
        return bool(self.half_counts.min() < MIN_MEASUREMENT_COUNT)

    @property
    def has_half_correlations(self) -> bool:
        return bool(self.half_counts.min() >= MIN_CORRELATION_SIZE)

    @property
    def spec(self) -> RegressionSpec:
        """The measurement's mean and scale in training."""
        assert isinstance(self.predictions.target_spec, RegressionSpec)
        return self.predictions.target_spec

    def get_scored_predictions(self) -> Predictions:
        # The dataset's targets are standardised residuals on any covariates.
        targets = self.dataset.targets[np.unique(self.rows, return_index=True)[1]].astype(float)
        return replace(self.predictions, targets=self.spec.mean + self.spec.scale * targets)

    def compute_responses(self) -> Tensor:
        """Return the dataset's targets, and the standardised predictions, (windows, 2)."""
        predicted = (self.predictions.outputs[self.rows, 0] - self.spec.mean) / self.spec.scale
        return torch.from_numpy(np.column_stack([self.dataset.targets, predicted])).float()
