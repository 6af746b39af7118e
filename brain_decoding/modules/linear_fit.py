"""A linear model with its out-of-fold logits, and the blending of such models."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import one_hot

from brain_decoding.data.dataset import WindowDataset
from brain_decoding.evaluation.prediction_intervals import compute_effective_weights
from brain_decoding.modules.calibration import OutOfFoldCalibrator, RegressionCalibrator
from brain_decoding.modules.sample_matrix import accumulate_rows, select_dtype
from brain_decoding.networks.linear import LinearNetwork, RegionReadout
from brain_decoding.splitting.stratification import assign_stratified_tuning_folds


@dataclass(frozen=True)
class TrainingSet:
    """The labelled samples that a solver tunes on.

    Attributes:
        dataset: Their windows.
        all_groups: The group id of every sample of `dataset.samples`.
        class_count: Number of classes, or 1 for a measurement.
    """

    dataset: WindowDataset
    all_groups: np.ndarray
    class_count: int

    def __len__(self) -> int:
        return len(self.indices)

    @cached_property
    def indices(self) -> np.ndarray:
        """The samples' indices in `dataset.samples`, in ascending order."""
        return np.unique(self.dataset.windows.sample_indices)

    @cached_property
    def window_rows(self) -> Tensor:
        """The position in `indices` of each window's sample, (windows,)."""
        return torch.from_numpy(self.indices.searchsorted(self.dataset.windows.sample_indices))

    @cached_property
    def targets(self) -> np.ndarray:
        """The samples' class indices or z-scores, (samples,)."""
        return self.dataset.targets[self.dataset.windows.sample_indices.searchsorted(self.indices)]

    @cached_property
    def covariates(self) -> Tensor | None:
        """The samples' terms of `data.adjust_for`, if it is set, (samples, terms)."""
        design = self.dataset.covariates
        return None if design is None else torch.from_numpy(design[self.indices])

    def create_ridge_targets(self) -> Tensor:
        """Return the z-scores or the classes' indicators, less any covariates' prediction."""
        model, design = self.dataset.covariate_model, self.covariates
        if model and design is not None and self.class_count > 1:
            return torch.from_numpy(model.compute_soft_targets(design.numpy(), self.targets))
        targets = torch.from_numpy(self.targets)
        return (
            one_hot(targets, self.class_count).float() if self.class_count > 1 else targets[:, None]
        )

    def create_calibrator(self) -> OutOfFoldCalibrator:
        """Count the samples of a group with one label, such as a diagnosis, as one observation."""
        groups, labels = self.all_groups[self.indices], torch.from_numpy(self.targets)
        if self.class_count == 1:
            weights = compute_effective_weights(self.targets, groups)
            return RegressionCalibrator(labels, torch.from_numpy(weights), 1)
        by_group = pd.Series(self.targets).groupby(groups)
        weights = np.where(by_group.transform("nunique") == 1, 1 / by_group.transform("size"), 1)
        return OutOfFoldCalibrator(labels, torch.from_numpy(weights), self.class_count)

    def assign_folds(self, fold_count: int, min_group_count: int = 2) -> Tensor:
        """Return each sample's tuning fold among at most `fold_count`, (samples,)."""
        groups = self.all_groups[self.indices]
        folds = assign_stratified_tuning_folds(groups, self.targets, fold_count, min_group_count)
        return torch.from_numpy(folds)

    def select(self, is_selected: Tensor) -> Self:
        """Return the subset of these samples, given a mask (samples,)."""
        return replace(self, dataset=self.dataset.select_samples(self.indices[is_selected.numpy()]))

    def assign_shards(self, max_sample_count: int) -> Tensor:
        """Return each sample's shard among the fewest that have about `max_sample_count` or less.

        Averaging the shards' solutions keeps the time linear in the samples. See Zhang, Duchi and
        Wainwright (2015), "Divide and conquer kernel ridge regression".
        """
        count = -(-len(self) // max_sample_count)
        return self.assign_folds(count, 4 * count)


@dataclass(frozen=True)
class LinearFit:
    """A linear model of node features, whose logits are calibrated.

    Attributes:
        weight: (classes, regions, node features).
        bias: (classes,).
        logits: Each training sample's logits by a fit without its group, (samples, classes).
    """

    weight: Tensor
    bias: Tensor
    logits: Tensor

    @classmethod
    def from_shards(cls, fits: Sequence[Self], shards: Tensor) -> Self:
        """Average the fits of the shards that `TrainingSet.assign_shards` gave."""
        logits = torch.cat([fit.logits for fit in fits])[shards.argsort(stable=True).argsort()]
        weight, bias = fits[0].weight.clone(), fits[0].bias.clone()
        for fit in fits[1:]:
            weight += fit.weight
            bias += fit.bias
        return cls(weight / len(fits), bias / len(fits), logits)

    def rescale(self, factor: float, offsets: Tensor | float = 0) -> Self:
        """Return the model whose logits are `factor` times these plus `offsets`, (classes,)."""
        return type(self)(
            self.weight * factor, self.bias * factor + offsets, self.logits * factor + offsets
        )

    def __add__(self, other: Self) -> Self:
        return type(self)(
            self.weight + other.weight, self.bias + other.bias, self.logits + other.logits
        )


def load_head_inputs(
    network: LinearNetwork | RegionReadout, dataset: WindowDataset, rows: Tensor, batch_size: int
) -> Tensor:
    """Return the mean input of `network.head` for each of the windows' ascending `rows`."""
    device = network.head.weight.device
    counts = (rows := rows.to(device)).bincount()
    shape = len(counts), network.head.in_features
    means = torch.zeros(shape, dtype=select_dtype(*shape), device=device)
    for batch, own in zip(
        dataset.iter_batches(batch_size, device), rows.split(batch_size), strict=True
    ):
        terms = network.extract_features(*batch.inputs.values()) / counts[own, None]
        accumulate_rows(means, terms, own)
    return means
