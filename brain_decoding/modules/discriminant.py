"""Linear discriminant analysis of activation, in memory that is linear in the features.

Regions are partially whitened and then weighted by their F statistic. Whitening comes first, as it
removes the shared noise that hides a region's own effect.
"""

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain, compress, groupby, product
from operator import attrgetter
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import one_hot

from brain_decoding.features.relevance import EPSILON, split_variance
from brain_decoding.features.spatial_filters import SpatialFilter, fit_whitening_filter
from brain_decoding.modules.calibration import OutOfFoldCalibrator
from brain_decoding.modules.residualization import residualize_fold
from brain_decoding.modules.sample_matrix import CHUNK_VALUE_COUNT, compute_gram

SHRINKAGES = (0.3, 1.0, 3.0)
"""Added to the scatter matrix's eigenvalues, as multiples of the mean nonzero one."""
RELEVANCE_EXPONENTS = (0.0, 0.5, 1.0)
COSINE_EXPONENT = 0.25
MIN_COSINE_RELEVANCE = 0.01
"""As a fraction of the most relevant cosine's."""
MIN_SETTING_WEIGHT = 0.005
"""As a fraction of the best setting's ensemble weight. Further folds would only lower it."""


class Setting(NamedTuple):
    """The hyperparameters of one discriminant."""

    smooth: SpatialFilter
    exponent: float
    shrinkage: float


def fit_discriminants(
    values: Tensor,
    calibrator: OutOfFoldCalibrator,
    folds: Tensor,
    smoothers: list[SpatialFilter],
    covariates: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Fit one discriminant per setting, and average them by their out-of-fold loss.

    After each fold, the settings with a negligible weight are dropped.

    Args:
        values: Each sample's activation, (samples, cosines, regions), on the device to solve on.
        calibrator: Holds the samples' targets and weights.
        folds: Each sample's tuning fold, (samples,).
        smoothers: The filters to try first.
        covariates: Terms that were removed from `values`, (samples, terms).

    Returns:
        The weight (classes, cosines, regions) and bias (classes,) of calibrated logits, and each
        sample's logits by the fits without its fold, (samples, classes).
    """
    targets = one_hot(calibrator.labels, calibrator.class_count).to(values)
    settings = [Setting(*x) for x in product(smoothers, RELEVANCE_EXPONENTS, SHRINKAGES)]
    scores = torch.empty(len(settings), *targets.shape, dtype=torch.float64)
    for fold in folds.unique():
        is_held_out, is_scored, parts = folds == fold, folds <= fold, []
        adjusted = residualize_fold(values, covariates, ~is_held_out)
        for smooth, group in groupby(settings, attrgetter("smooth")):
            whiten, mean = whiten_samples(training := smooth(adjusted[~is_held_out]))
            held_out = whiten(smooth(adjusted[is_held_out]) - mean).flatten(1)
            solutions = _iter_solutions(training, targets[~is_held_out], list(group))
            parts += [held_out @ weights.mT for weights in solutions]
            del training, whiten
        scores[:, is_held_out] = torch.cat(parts).to(scores)
        is_kept, factors, offsets = _select_settings(
            scores[:, is_scored], calibrator.select_samples(is_scored)
        )
        settings, scores = list(compress(settings, is_kept)), scores[is_kept]

    weight = values.new_zeros(calibrator.class_count, *values.shape[1:])
    bias, remaining = factors @ offsets + calibrator.log_prior, iter(factors.tolist())
    logits = torch.tensordot(factors, scores, 1) + bias
    for smooth, group in groupby(settings, attrgetter("smooth")):
        whiten, mean = whiten_samples(training := smooth(values.clone()))
        total = torch.zeros_like(weight)
        for solution in chain.from_iterable(_iter_solutions(training, targets, list(group))):
            total.add_(solution.view_as(total), alpha=next(remaining))
        total = whiten(total)
        weight += smooth(total)
        bias -= (total.flatten(1) @ mean.flatten()).cpu()
    return weight.cpu(), bias, logits


def _select_settings(
    scores: Tensor, calibrator: OutOfFoldCalibrator
) -> tuple[Tensor, Tensor, Tensor]:
    """Weigh out-of-fold `scores`, (settings, samples, classes).

    Returns:
        A mask of the settings to keep, and their factors (kept,) and class offsets (kept, classes).
    """
    indicators = one_hot(calibrator.labels, calibrator.class_count)
    # Half of each class's own mean score. In training samples, their noise would inflate it.
    offsets = -0.5 * (scores * indicators).sum(dim=1) / indicators.sum(dim=0).clamp(min=1)
    calibrator = replace(calibrator, centers_scores=False)
    factors, weights = calibrator.compute_ensemble_weights(list(scores + offsets[:, None]))
    is_kept = weights >= MIN_SETTING_WEIGHT * weights.max()
    return is_kept, factors[is_kept] / weights[is_kept].sum(), offsets[is_kept]


def whiten_samples(values: Tensor) -> tuple[SpatialFilter, Tensor]:
    """Center and whiten (samples, cosines, regions) in place; return the filter and the mean."""
    mean = values.mean(dim=0)
    whiten = fit_whitening_filter(values.sub_(mean).flatten(0, 1))
    for chunk in values.split(max(1, CHUNK_VALUE_COUNT // mean.numel())):
        chunk.copy_(whiten(chunk))
    return whiten, mean


def _iter_solutions(values: Tensor, targets: Tensor, settings: list[Setting]) -> Iterator[Tensor]:
    """Yield weights (settings, classes, features) per exponent. `values` is overwritten."""
    means, between, within = split_variance(values, targets)
    residuals = values.flatten(1)
    region_relevance = between.sum(dim=0) / within.sum(dim=0)
    excess = between.sum(dim=1) / within.sum(dim=1) - 1
    cosine_relevance = excess.clamp(min=MIN_COSINE_RELEVANCE * float(excess.max().abs()))
    scales = (cosine_relevance**COSINE_EXPONENT / within.sum(dim=1).sqrt())[:, None]
    scales = scales / within.sum(dim=0).sqrt()
    region_relevance /= region_relevance.max() + EPSILON
    scatter = compute_gram(residuals.T) if residuals.shape[1] <= len(residuals) else None
    system = residuals.new_empty(2 * [min(residuals.shape)])
    scaled = torch.empty_like(residuals if scatter is None else scatter)
    for exponent, group in groupby(settings, attrgetter("exponent")):
        shrinkages = [setting.shrinkage for setting in group]
        scale = (scales * region_relevance**exponent).flatten()
        scaled_means = means * scale
        if scatter is not None:
            gram, right = torch.mul(scatter, scale, out=scaled).mul_(scale[:, None]), scaled_means
        else:  # by the Woodbury identity
            gram = compute_gram(torch.mul(residuals, scale, out=scaled))
            right = scaled_means @ scaled.T
        unit = gram.diagonal().mean() + 1e-6 * scaled_means.square().sum() + EPSILON
        weights = right.new_empty(len(shrinkages), *right.shape)
        for shrinkage, solution in zip(shrinkages, weights, strict=True):
            system.copy_(gram).diagonal().add_(shrinkage * unit)
            torch.linalg.cholesky(system.T, out=system.T)  # column-major: LAPACK makes no copy
            solution.copy_(torch.cholesky_solve(right.T, system.T).T)
        if scatter is None:
            weights = (-weights @ scaled).add_(scaled_means)
        # Of unit norm, so that one calibration serves fits with any number of samples.
        norms = weights.mul_(scale).square().sum(dim=(1, 2), keepdim=True).sqrt()
        yield weights.div_(norms.clamp(min=EPSILON))
