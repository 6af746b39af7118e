"""Resizing and alignment of embeddings, to make them comparable between graphs."""

from functools import lru_cache

import numpy as np
import torch
from torch import Tensor


@lru_cache(maxsize=8)
def sample_orthonormal_basis(region_count: int, dimension_count: int, seed: int) -> Tensor:
    """Return seeded random orthonormal columns. The result is cached and must not be modified.

    Args:
        region_count: Number of rows.
        dimension_count: Maximum number of columns.
        seed: Seed of the Gaussian matrix that is orthonormalized.

    Returns:
        (region_count, min(region_count, dimension_count)).
    """
    # RandomState's stream is stable across NumPy versions, so checkpoints keep their features.
    gaussian = np.random.RandomState(seed).standard_normal((region_count, dimension_count))
    return torch.from_numpy(np.linalg.qr(gaussian).Q).float()


def resize_vectors(vectors: Tensor, dimension_count: int) -> Tensor:
    """Zero-pad embeddings, or project them onto their leading singular directions.

    Args:
        vectors: (regions, any width).
        dimension_count: Output width.

    Returns:
        (regions, dimension_count).
    """
    if vectors.shape[1] > dimension_count:
        left, singular_values, _ = torch.linalg.svd(vectors, full_matrices=False)
        vectors = (left * singular_values)[:, :dimension_count]
    return torch.nn.functional.pad(vectors, (0, dimension_count - vectors.shape[1]))


def align_vectors(vectors: Tensor, seed: int) -> Tensor:
    """Rotate embeddings towards a seeded random anchor (orthogonal Procrustes).

    Distances between regions are preserved, and embeddings that differ only by a rotation become
    equal. The anchor is independent of the data, so nothing leaks between samples.

    Args:
        vectors: (regions, dimensions).
        seed: Seed of the anchor.

    Returns:
        (regions, dimensions).
    """
    region_count, dimension_count = vectors.shape
    anchor = sample_orthonormal_basis(region_count, dimension_count, seed)
    left, _, right = torch.linalg.svd(vectors.T @ anchor, full_matrices=False)
    return resize_vectors(vectors @ (left @ right), dimension_count)
