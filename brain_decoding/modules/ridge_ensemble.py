"""Ridge regressions of connectivity and spectra, weighted and calibrated on held-out groups."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import reduce
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from brain_decoding.modules.focus import compute_focused_variants
from brain_decoding.modules.linear_fit import LinearFit, TrainingSet
from brain_decoding.modules.ridge_design import (
    RidgeDesign,
    count_ridge_features,
    get_upper_triangle,
)
from brain_decoding.modules.ridge_path import solve_ridge_path
from brain_decoding.modules.sample_matrix import CHUNK_VALUE_COUNT, combine_rows

# A solve takes cubic time in its samples, and holds all their features.
MAX_SHARD_SAMPLES = 6000
MAX_SHARD_VALUES = 2**29  # 1 GB in float16
CALIBRATION_FOLD_COUNT, MIN_CROSS_FITTED_SAMPLES = 4, 20
MAX_FULL_GRID_SAMPLES, PILOT_FRACTION = 2400, 1 / 3
"""With more samples, that fraction of them chooses two dynamics shares, as each costs a solve."""


class RidgeFit(NamedTuple):
    """One ridge regression.

    Attributes:
        block_weights: Each block's weight in the kernel.
        duals: Without each fold and then with all, (folds + 1, samples, classes).
        out_of_fold: Each sample's scores by the fit without its fold, (samples, classes).
    """

    block_weights: tuple[float, ...]
    duals: Tensor
    out_of_fold: Tensor


@dataclass(frozen=True)
class RidgeEnsemble:
    """One ridge regression per combination of the settings, which are `RidgeClassifier`'s.

    Attributes:
        is_blended: Whether the out-of-fold logits will be weighed against another model's.
        batch_size: Windows to compute at a time.
        device: Where the features are computed and the regressions are solved.
        reads_activation: Whether the features are the activation, in place of all others.
    """

    penalties: tuple[float, ...]
    dynamics_shares: tuple[float, ...]
    focus: bool
    calibrated: bool
    is_blended: bool
    batch_size: int
    device: torch.device
    reads_activation: bool = False

    def fit(self, training: TrainingSet) -> tuple[LinearFit, float]:
        """Return the ensemble, and the mean dynamics share of its members."""
        feature_count = count_ridge_features(training.dataset, self.reads_activation)
        shards = training.assign_shards(min(MAX_SHARD_SAMPLES, MAX_SHARD_VALUES // feature_count))
        focus = self.focus and training.dataset.pipeline.config.rows and not self.reads_activation
        options = self.batch_size, self.device, self.reads_activation
        subsets = (training.select(shards == index) for index in shards.unique())
        fits, shares = zip(
            *(self._fit_shard(RidgeDesign.from_samples(each, *options), focus) for each in subsets),
            strict=True,
        )
        return LinearFit.from_shards(fits, shards), sum(shares) / len(shares)

    def without_focus(self) -> Self:
        """Return these settings without the slowest one."""
        return replace(self, focus=False)

    def _fit_shard(self, design: RidgeDesign, focus: bool) -> tuple[LinearFit, float]:
        calibrator = design.calibrator
        shares = self.dynamics_shares
        if design.blocks[1:] and shares[2:] and len(design.folds) > MAX_FULL_GRID_SAMPLES:
            draws = torch.from_numpy(np.random.default_rng(0).random(len(design.folds)))
            pilot = design.select_kernels(draws < PILOT_FRACTION)
            estimate = self._fit_grid(pilot, shares)[2]
            shares = tuple(sorted(shares, key=lambda share: abs(share - estimate))[:2])
        fits, factors, dynamics_share = self._fit_grid(design, shares)
        first = fits[0].duals
        duals = first.new_zeros(len(first), len(design.blocks), *first.shape[1:])
        for factor, fit in zip(factors, fits, strict=True):
            block_weights = duals.new_tensor(fit.block_weights)[:, None, None]
            duals.addcmul_(fit.duals[:, None], block_weights, value=float(factor))

        variant_scores = _score_variants(design, duals[:-1], focus)
        factors = calibrator.compute_ensemble_weights(list(variant_scores))[0]
        scores = torch.tensordot(factors, variant_scores, 1)
        mixing, offsets = calibrator.calibrate(scores, per_class=self.calibrated)
        variants = _create_variants(design, next(_iter_coefficients(design, duals[-1:])), focus)
        stacked = torch.cat([x.expand(len(factors), -1, -1) for x in variants], dim=2)
        coefficients = mixing.T @ torch.tensordot(factors, stacked.cpu().double(), 1)

        weight, bias = _undo_standardization(design, coefficients, offsets)
        logits = scores @ mixing + offsets
        if self.is_blended and self.calibrated and len(scores) >= MIN_CROSS_FITTED_SAMPLES:
            logits = calibrator.calibrate_out_of_fold(scores, design.folds % CALIBRATION_FOLD_COUNT)
        return LinearFit(weight, bias, logits), dynamics_share

    def _fit_grid(
        self, design: RidgeDesign, shares: tuple[float, ...]
    ) -> tuple[list[RidgeFit], Tensor, float]:
        """Return the regressions, their factors in the ensemble, and their mean dynamics share."""
        weightings: list[tuple[float, ...]] = [(1 - share, share) for share in shares]
        weightings = weightings if design.blocks[1:] else [(1,)]
        fits = [fit for weighting in weightings for fit in self._fit_path(design, weighting)]
        factors, weights = design.calibrator.compute_ensemble_weights([x.out_of_fold for x in fits])
        share = weights @ weights.new_tensor([1 - fit.block_weights[0] for fit in fits])
        return fits, factors, float(share)

    def _fit_path(self, design: RidgeDesign, block_weights: tuple[float, ...]) -> list[RidgeFit]:
        kernel = design.combine_kernels(block_weights)
        targets = (design.targets - design.targets.mean(dim=0)).to(kernel.device)
        duals, scores = solve_ridge_path(
            kernel, targets, design.folds, targets.new_tensor(self.penalties), design.covariates
        )
        pairs = zip(duals, scores.cpu().double(), strict=True)
        return [RidgeFit(block_weights, *pair) for pair in pairs]


def _score_variants(design: RidgeDesign, duals: Tensor, focus: bool) -> Tensor:
    """Map duals (folds, blocks, samples, classes) to scores (variants, samples, classes)."""
    scores = []
    for fold, coefficients in enumerate(_iter_coefficients(design, duals)):
        is_held_out = design.folds == fold
        by_block = zip(_create_variants(design, coefficients, focus), design.blocks, strict=True)
        own = reduce(torch.add, (x @ block.values[is_held_out].float().T for x, block in by_block))
        own += own.sum(dim=2, keepdim=True) / (~is_held_out).sum()  # centered on the other folds
        scores.append(own.mT)
    return torch.cat(scores, dim=1).cpu()[:, design.folds.argsort(stable=True).argsort()].double()


def _create_variants(
    design: RidgeDesign, coefficients: tuple[Tensor, ...], focus: bool
) -> list[Tensor]:
    """Give each block's (classes, features) a first axis: the variants, or 1 if they are equal."""
    variants = [block[None] for block in coefficients]
    if focus:
        triangle = get_upper_triangle(region_count := design.node_shape[0])
        rows, columns, factors = (tensor.to(coefficients[0].device) for tensor in triangle)
        matrices = coefficients[0].new_empty(len(coefficients[0]), region_count, region_count)
        matrices[:, rows, columns] = matrices[:, columns, rows] = coefficients[0] / factors
        focused = compute_focused_variants(matrices).flatten(2)
        variants[0] = focused.index_select(2, rows * region_count + columns).mul_(factors)
    return variants


def _undo_standardization(
    design: RidgeDesign, coefficients: Tensor, intercepts: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the equivalent weight and bias for node features before centring and scaling."""
    columns, mean, scale = (
        torch.cat([getattr(block, name) for block in design.blocks]).cpu()
        for name in ("columns", "mean", "scale")
    )
    weight = torch.zeros(len(coefficients), *design.node_shape)
    weight.flatten(1)[:, columns] = (coefficients * scale).float()
    return weight, intercepts - (coefficients * scale) @ mean.double()


def _iter_coefficients(design: RidgeDesign, duals: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Yield each fit's coefficients per block, for duals (fits, blocks, samples, classes)."""
    size = duals.shape[-1] * sum(len(block.columns) for block in design.blocks)
    for chunk in duals.split(max(1, CHUNK_VALUE_COUNT // size)):  # several per pass over the data
        by_block = zip(chunk.mT.unbind(1), design.blocks, strict=True)
        yield from zip(*(combine_rows(dual, block.values) for dual, block in by_block), strict=True)
