"""Fit the covariates' effects on a network's inputs, in memory that does not grow with the samples.

Sites get ComBat's location and scale model (Johnson et al. 2007). Its locations are not shrunk
here: what shrinkage leaves of a site, in each of thousands of features, biases held-out scores.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from brain_decoding.data.acquisition.variables import is_site_column
from brain_decoding.data.covariates.model import CovariateModel
from brain_decoding.data.dataset import WindowDataset
from brain_decoding.errors import require

BATCH_SIZE = 32
MIN_SITE_SIZE = 5
"""A smaller site's variance cannot be estimated, and is left as it is."""


def fit_input_effects(model: CovariateModel, dataset: WindowDataset) -> None:
    """Store in `model.effects` the effects on the unadjusted windows of `dataset`."""
    adjustable = ["nodes", "activation"] + (
        ["adjacency"] if dataset.pipeline.config.edges.is_dense else []
    )
    names = [name for name in dataset.input_names if name in adjustable]
    require(
        names and set(dataset.input_names) <= {*adjustable, "adjacency"},
        "`data.adjust_for` removes covariates from features, and this network takes series or "
        "their graphs. Use a config such as recommended, gcjepa or gcjepa_series.",
    )
    indices, rows, counts = np.unique(
        dataset.windows.sample_indices, return_inverse=True, return_counts=True
    )
    design = torch.from_numpy(model.encode(dataset.samples, indices)[indices])
    with_intercept = torch.cat([torch.ones(len(design), 1), design - design.mean(dim=0)], dim=1)
    weights = torch.from_numpy(1 / counts[rows]).float()  # each sample counts once
    solver = torch.linalg.pinv(with_intercept, rtol=1e-9).float()[:, rows] * weights
    sums: dict[str, Tensor] = {}
    for name, positions, values in _iter_inputs(dataset := dataset.with_inputs(*names)):
        sums[name] = solver[:, positions] @ values + sums.get(name, 0)
    for name, coefficients in sums.items():
        slopes = coefficients[1:].clone()
        mean = coefficients[0] - design.mean(dim=0).float() @ slopes
        model.effects[name] = {"mean": mean, "slopes": slopes}
    _fit_site_scales(model, dataset, design.float()[rows], weights)
    if "nodes" in names and (count := dataset.pipeline.cosine_count):
        # A solver may read the activation apart from the nodes, whose last features it is.
        model.effects["activation"] = {
            key: tensor.unflatten(-1, (dataset.samples.space.size, -1))[..., -count:]
            .flatten(-2)
            .clone()
            for key, tensor in model.effects["nodes"].items()
        }


def compute_site_variances(squares: Tensor, sizes: Tensor) -> Tensor:
    """Return ComBat's empirical Bayes variances, relative to each feature's pooled variance.

    Args:
        squares: Each site's sums of squared residuals, (sites, features).
        sizes: Each site's sample count, (sites, 1).
    """
    pooled = squares.sum(dim=0) / sizes.sum()
    varies = pooled > 1e-10 * pooled.max()
    standardized = squares[:, varies] / pooled[varies]
    estimates = standardized / (sizes - 1).clamp(min=1)
    # An inverse gamma prior with the estimates' mean and variance over features.
    mean, variance = (
        estimates.mean(dim=1, keepdim=True),
        estimates.var(1, correction=0, keepdim=True),
    )
    shape = 2 + mean**2 / variance.clamp(min=1e-12)
    variances = torch.ones_like(squares)
    variances[:, varies] = (standardized / 2 + mean * (shape - 1)) / (sizes / 2 + shape - 1)
    return variances.where((sizes >= MIN_SITE_SIZE) & (variances > 1e-6), 1)


def _fit_site_scales(
    model: CovariateModel, dataset: WindowDataset, design: Tensor, weights: Tensor
) -> None:
    """Add `log_scales` for the first site column. `design` and `weights` have a row per window."""
    start = 0
    for site in model.covariates:
        if is_site_column(site.name) and site.categories[1:]:
            break
        start += len(site.term_means)
    else:
        return
    columns = slice(start, start + len(site.categories))
    members = (design[:, columns] + torch.tensor(site.term_means)).round().T * weights
    squares: dict[str, Tensor] = {}
    for name, positions, values in _iter_inputs(dataset):
        residuals = (
            model.adjust_input(name, values, design[positions]) - model.effects[name]["mean"]
        )
        squares[name] = members[:, positions] @ residuals.square() + squares.get(name, 0)
    for name, effect in model.effects.items():
        variances = compute_site_variances(squares[name], members.sum(dim=1, keepdim=True).round())
        effect["log_scales"] = torch.zeros_like(effect["slopes"])
        effect["log_scales"][columns] = variances.log() / 2


def _iter_inputs(dataset: WindowDataset) -> Iterator[tuple[str, slice, Tensor]]:
    """Yield each batch's inputs: the name, the windows' positions and values (batch, values)."""
    for index, batch in enumerate(dataset.iter_batches(BATCH_SIZE)):
        positions = slice(index * BATCH_SIZE, (index + 1) * BATCH_SIZE)
        for name, values in batch.inputs.items():
            yield name, positions, values.flatten(1)
