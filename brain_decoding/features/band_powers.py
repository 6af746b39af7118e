"""Equalise the power of a series' principal components in a few frequency bands.

Confound regression spreads slow network signals over all frequencies, the more so in a short run.
No filter that the regions share can undo that. The bands are too wide to remove a task's peak.
"""

import numpy as np
import torch
from torch import Tensor

from brain_decoding.features.connectivity import compute_zscores
from brain_decoding.features.spectrum import build_cosine_basis

BAND_COUNT = 7
FIRST_BAND_SIZE = 6


def fit_band_powers(windows: Tensor) -> tuple[Tensor, Tensor]:
    """Return the components (regions, regions) and their mean powers (bands, regions)."""
    zscores = compute_zscores(windows)[0]
    components = torch.linalg.eigh((frames := zscores.flatten(0, 1)).T @ frames).eigenvectors
    powers = [band.square().mean(dim=(0, 1)) for band in _split_bands(zscores @ components)]
    return components.contiguous(), torch.stack(powers)


def equalize_band_powers(windows: Tensor, components: Tensor, powers: Tensor) -> Tensor:
    """Give each of (batch, frames, regions) these powers. Means and units are kept."""
    zscores, std = compute_zscores(windows)
    bands = [
        band * (power / band.square().mean(dim=1, keepdim=True).clamp(min=1e-12)).sqrt()
        for band, power in zip(_split_bands(zscores @ components), powers, strict=True)
    ]
    equalized = build_cosine_basis(windows.shape[1]).to(windows).T @ torch.cat(bands, dim=1)
    return windows.mean(dim=1, keepdim=True) + equalized @ components.T * std


def _split_bands(signals: Tensor) -> tuple[Tensor, ...]:
    """Return the cosine coefficients of (batch, frames, components), in log-spaced bands."""
    count = signals.shape[1] - 1
    edges = np.unique(np.geomspace(min(FIRST_BAND_SIZE, count), count, BAND_COUNT).round())
    coefficients = build_cosine_basis(count + 1).to(signals) @ signals
    return coefficients.tensor_split(edges[:-1].astype(int).tolist(), dim=1)
