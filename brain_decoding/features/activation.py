"""Activation features: each region's slow time course within a window, or its supplied estimate."""

import torch
from torch import Tensor

from brain_decoding.features.spectrum import build_cosine_basis

COSINE_COUNT = 8
"""Enough for the rise and fall of a haemodynamic response within a block."""
DENSE_COSINE_COUNT = 3
"""Voxels are too noisy for more, and each costs as much memory as a volume."""
PRIOR_REGION_COUNT = 8
"""A frame's power is shrunk to 1 as by this many regions, so a small atlas keeps amplitudes."""


def compute_activation(frames: Tensor, cosine_count: int) -> Tensor:
    """Scale each frame to about unit power, and project each region onto the slowest cosines.

    Args:
        frames: (batch, frames, regions), with a mean square of about 1 over their runs.
        cosine_count: Number of cosines, of which the first is the constant.

    Returns:
        (batch, regions, cosine_count), on a scale independent of the window length. Cosines that
        a short window cannot resolve are zero.
    """
    return project_onto_cosines(frames, cosine_count, compute_frame_gains(frames)[:, None])


def compute_frame_gains(frames: Tensor) -> Tensor:
    """Return the factors (..., frames) that give (..., frames, regions) about unit power."""
    power = frames.square().sum(dim=-1).add_(PRIOR_REGION_COUNT)
    return (power / (frames.shape[-1] + PRIOR_REGION_COUNT)).rsqrt()


def project_onto_cosines(frames: Tensor, cosine_count: int, gains: Tensor | float = 1) -> Tensor:
    """Map (batch, frames, regions), times `gains` per frame, to (batch, regions, cosine_count)."""
    frame_count = frames.shape[1]
    basis = build_activation_basis(frame_count, cosine_count).to(frames)
    return ((basis * frame_count**-0.5 * gains) @ frames).mT


def build_activation_basis(frame_count: int, cosine_count: int) -> Tensor:
    """Return orthonormal cosines from the constant, (cosine_count, frame_count), or zero rows."""
    basis = torch.zeros(cosine_count, frame_count)
    basis[0] = frame_count**-0.5
    basis[1:frame_count] = build_cosine_basis(frame_count, cosine_count - 1)
    return basis
