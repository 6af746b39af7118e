"""The design matrix of the ridge classifier, in bounded memory."""

from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor

from brain_decoding.data.dataset import WindowDataset
from brain_decoding.data.shared_features import SharedFeatures, can_average_nodes
from brain_decoding.modules.calibration import OutOfFoldCalibrator
from brain_decoding.modules.linear_fit import TrainingSet
from brain_decoding.modules.sample_matrix import (
    accumulate_rows,
    compute_gram,
    select_dtype,
    standardize_columns,
)

MAX_FOLD_COUNT = 20


@dataclass
class FeatureBlock:
    """Features of one kind, centered and scaled to a mean squared norm of 1.

    Attributes:
        columns: Their indices among a window's flattened node features, (features,).
        values: (samples, features).
        mean: What was subtracted, (features,).
        scale: What they were then multiplied by, (features,).
        kernel: `values @ values.T`.
    """

    columns: Tensor
    values: Tensor
    mean: Tensor
    scale: Tensor
    kernel: Tensor


@dataclass
class RidgeDesign:
    """One row per sample: its mean window, whose linear score is the mean of its windows' scores.

    Attributes:
        blocks: The connectivity, then the other node features except activation, if present; or
            only the activation.
        calibrator: Holds the samples' targets and weights.
        folds: Each sample's tuning fold, (samples,).
        node_shape: The regions, and the features per node.
        targets: What the regressions fit, (samples, outputs).
        covariates: As in `TrainingSet`.
    """

    blocks: list[FeatureBlock]
    calibrator: OutOfFoldCalibrator
    folds: Tensor
    node_shape: tuple[int, int]
    targets: Tensor
    covariates: Tensor | None

    @classmethod
    def from_samples(
        cls,
        training: TrainingSet,
        batch_size: int,
        device: torch.device,
        reads_activation: bool = False,
    ) -> Self:
        """Average each sample's windows into blocks on `device`. All else is on the CPU."""
        dataset, sample_count = training.dataset, len(training)
        layout = get_block_layout(dataset, reads_activation)
        dtype = select_dtype(sample_count, count_ridge_features(dataset, reads_activation))
        layout = [(columns.to(device), factors.to(device)) for columns, factors in layout]
        means = [x.new_zeros(sample_count, len(x), dtype=dtype) for x, _ in layout]
        if not reads_activation and can_average_nodes(dataset, device):
            shared = SharedFeatures(dataset.samples, dataset.pipeline)
            for row, nodes in enumerate(shared.iter_mean_nodes(dataset.windows)):
                for mean, (columns, _) in zip(means, layout, strict=True):
                    mean[row] = nodes.to(device).take(columns)
        else:
            window_rows = training.window_rows.to(device)
            counts, batches = window_rows.bincount(), dataset.iter_batches(batch_size, device)
            for batch, rows in zip(batches, window_rows.split(batch_size), strict=True):
                nodes = batch.inputs["nodes"].flatten(1)
                for mean, (columns, _) in zip(means, layout, strict=True):
                    terms = nodes.gather(1, columns.expand(len(nodes), -1))
                    accumulate_rows(mean, terms.div_(counts[rows, None]), rows)
        blocks = [
            FeatureBlock(
                columns, values, *standardize_columns(values, factors), compute_gram(values)
            )
            for (columns, factors), values in zip(layout, means, strict=True)
        ]
        region_count = dataset.samples.space.size
        node_shape = region_count, dataset.pipeline.count_node_features(region_count)
        folds = training.assign_folds(MAX_FOLD_COUNT)
        return cls(
            blocks,
            training.create_calibrator(),
            folds,
            node_shape,
            training.create_ridge_targets(),
            training.covariates,
        )

    def select_kernels(self, is_selected: Tensor) -> Self:
        """Return the design of some samples, whose blocks have kernels but no `values`."""
        blocks = [
            replace(
                block, values=block.values[:0], kernel=block.kernel[is_selected][:, is_selected]
            )
            for block in self.blocks
        ]
        return type(self)(
            blocks,
            self.calibrator.select_samples(is_selected),
            self.folds[is_selected].unique(return_inverse=True)[1],
            self.node_shape,
            self.targets[is_selected],
            None if self.covariates is None else self.covariates[is_selected],
        )

    def combine_kernels(self, block_weights: tuple[float, ...]) -> Tensor:
        """Return the weighted sum of the blocks' kernels, (samples, samples)."""
        total = torch.zeros_like(self.blocks[0].kernel)
        for block, weight in zip(self.blocks, block_weights, strict=True):
            total.add_(block.kernel, alpha=weight)
        return total


def count_ridge_features(dataset: WindowDataset, reads_activation: bool = False) -> int:
    """Return the number of columns of the design matrix."""
    return sum(len(columns) for columns, _ in get_block_layout(dataset, reads_activation))


def get_upper_triangle(region_count: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return rows, columns and factors that vectorise a symmetric matrix, preserving its norm."""
    rows, columns = torch.triu_indices(region_count, region_count)
    return rows, columns, torch.where(rows == columns, 1, 2**0.5)


def get_block_layout(
    dataset: WindowDataset, reads_activation: bool = False
) -> list[tuple[Tensor, Tensor]]:
    """Return each block's columns and their factors."""
    region_count, pipeline = dataset.samples.space.size, dataset.pipeline
    feature_count, has_rows = pipeline.count_node_features(region_count), pipeline.config.rows
    indices, layout = torch.arange(region_count * feature_count).view(region_count, -1), []
    if has_rows and not reads_activation:
        rows, columns, factors = get_upper_triangle(region_count)
        layout.append((indices[rows, columns], factors))
    first, last = region_count if has_rows else 0, feature_count - pipeline.cosine_count
    if len(others := (indices[:, last:] if reads_activation else indices[:, first:last]).flatten()):
        layout.append((others, torch.ones(len(others))))
    return layout
