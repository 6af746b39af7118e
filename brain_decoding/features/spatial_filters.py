"""Symmetric linear filters of regions or voxels, none of which needs a large square matrix."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.geometry import iter_structures
from brain_decoding.features.connectivity import MIN_EIGENVALUE

SpatialFilter = Callable[[Tensor], Tensor]
"""Maps (..., regions) to (..., regions). It is symmetric, and so applies to weights too."""

WHITENING_STRENGTH = 0.25
MAX_WHITENING_RANK = 1024
NEIGHBOR_WEIGHT = 0.25
"""About a Gaussian kernel whose full width at half maximum is 1.4 voxels."""


def fit_whitening_filter(rows: Tensor) -> SpatialFilter:
    """Return (I + WHITENING_STRENGTH * C)^(-1/2) for centered `rows`, (observations, regions).

    C is their covariance, scaled so that its nonzero eigenvalues have a mean of 1.
    """
    is_square = rows.shape[1] <= min(len(rows), MAX_WHITENING_RANK)
    if not is_square:  # a copy, which the filter keeps
        rows = rows[np.random.default_rng(0).permutation(len(rows))[:MAX_WHITENING_RANK]]
    eigenvalues, vectors = torch.linalg.eigh(rows.T @ rows if is_square else rows @ rows.T)
    strength = WHITENING_STRENGTH / eigenvalues.mean().clamp(min=MIN_EIGENVALUE)
    roots = (1 + strength * eigenvalues.clamp(min=0)).sqrt()
    if is_square:
        matrix = vectors / roots @ vectors.T
        return lambda values: values @ matrix
    core = vectors * (strength / (roots * (1 + roots))) @ vectors.T
    return lambda values: (values @ rows.T @ core @ rows).neg_().add_(values)


def create_smoothing_filter(space: FeatureSpace) -> SpatialFilter | None:
    """Return a filter that adds each voxel's six neighbours; None if `space` has no voxels."""
    from scipy.sparse import coo_array, eye_array

    if not space.geometry or not (shape := space.geometry["shape"]):
        return None
    columns, offset = np.full(shape, -1), 0
    for _, indices, vertex_count in iter_structures(space.geometry):
        if vertex_count is None:  # a CIFTI file does not say which vertices are neighbours
            columns.flat[indices] = offset + np.arange(len(indices))
        offset += len(indices)
    slabs = (np.moveaxis(columns, axis, 0) for axis in range(3))
    pairs = np.hstack([np.stack([slab[:-1].ravel(), slab[1:].ravel()]) for slab in slabs])
    pairs = pairs[:, (pairs >= 0).all(axis=0)]
    upper = coo_array((np.full(pairs.shape[1], NEIGHBOR_WEIGHT), pairs), (offset, offset))
    kernel = (eye_array(offset) + upper + upper.T).astype(np.float32).tocsr()

    def smooth(values: Tensor) -> Tensor:
        smoothed = torch.empty(values.shape)
        for row, output in zip(values.cpu().flatten(0, -2), smoothed.flatten(0, -2), strict=True):
            output.copy_(torch.from_numpy(kernel @ row.numpy()))
        return smoothed.to(values.device)

    return smooth
