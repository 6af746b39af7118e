"""Reweighting of fitted connection weights towards their dominant networks and regions.

A task engages few networks and regions, whereas estimation noise is spread over all of them.
"""

import torch
from torch import Tensor

NETWORK_EXPONENTS = (0.125, 0.25, 0.375)
REGION_EXPONENTS = (0.25, 0.5)


def compute_focused_variants(weights: Tensor) -> Tensor:
    """Return variants G W G of symmetric weights W, each rescaled to the norm of W.

    Let S be the sum of W W over classes. G is either a power of S, which emphasizes its leading
    eigenvectors (networks), or a power of its diagonal, which emphasizes the strongest regions.

    Args:
        weights: (classes, regions, regions).

    Returns:
        (variants, classes, regions, regions); the first is `weights`.
    """
    norm = weights.norm()
    normalized = weights / norm.clamp(min=1e-30)
    gram = (normalized @ normalized).sum(dim=0)
    eigenvalues, vectors = torch.linalg.eigh(gram.double())
    eigenvalues, vectors = eigenvalues.clamp(min=0).to(normalized), vectors.to(normalized)
    rotated = vectors.T @ normalized @ vectors
    variants = [normalized]
    for exponent in NETWORK_EXPONENTS:
        variants.append(vectors @ _scale_symmetrically(rotated, eigenvalues**exponent) @ vectors.T)
    for exponent in REGION_EXPONENTS:
        variants.append(_scale_symmetrically(normalized, gram.diagonal() ** exponent))
    return torch.stack([variant * (norm / variant.norm().clamp(min=1e-30)) for variant in variants])


def _scale_symmetrically(matrices: Tensor, scales: Tensor) -> Tensor:
    return scales[:, None] * matrices * scales
