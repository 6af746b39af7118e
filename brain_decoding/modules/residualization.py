"""Remove covariates anew inside a tuning fold.

Features that were adjusted on all training samples are negatively correlated between folds, so
out-of-fold scores would fall below chance.
"""

import torch
from torch import Tensor


def compute_basis(design: Tensor) -> Tensor:
    """Return orthonormal columns (samples, rank) that span the centered `design`."""
    vectors, singular_values, _ = torch.linalg.svd(design - design.mean(dim=0), full_matrices=False)
    return vectors[:, singular_values > 1e-6]


def residualize_fold(values: Tensor, design: Tensor | None, is_training: Tensor) -> Tensor:
    """Return `values` (samples, ...) without the effects that the training rows show.

    Args:
        values: The features. Without covariates, they are returned as they are.
        design: The covariates' terms, (samples, terms), in float64.
        is_training: Whether each sample is of the fold's training set, (samples,).
    """
    if design is None:
        return values
    centered = design - design[is_training].mean(dim=0)
    solver = torch.linalg.pinv(centered * is_training[:, None], rtol=1e-9).to(values)
    flat = values.reshape(len(values), -1)
    return torch.addmm(flat, centered.to(values), solver @ flat, alpha=-1).view(values.shape)
