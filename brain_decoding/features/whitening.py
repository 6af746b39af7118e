"""Amplitude scaling and partial whitening, which precede the log-covariance and the spectrum."""

from dataclasses import dataclass

import torch
from torch import Tensor

from brain_decoding.errors import require
from brain_decoding.features.connectivity import (
    compute_zscores,
    map_eigenvalues,
)

ACTIVATION_WHITENING_STRENGTH = 0.2


@dataclass(frozen=True)
class Whitening:
    """Preprocessing options for the `log_covariance`, `spectrum` and `activation` features.

    Args:
        amplitude: Exponent applied to the relative amplitudes of regions: 0 z-scores every region,
            and 1 only rescales the window as a whole.
        covariance: Strength, in [0, 1), of the whitening by the mean training covariance before
            `log_covariance`. Full whitening, as in tangent space, also amplifies noise.
        spectrum: Strength of the same whitening before `spectrum`.
        floor: Variance added in every direction before the logarithm, as a fraction of the mean
            variance. If null, it rises from 0.1 at 20 regions to 0.5 at 100, because low-variance
            directions are noisier in larger atlases.
        subject: Strength of a whitening of `activation` by all of the subject's runs in the source,
            without their labels. A sample's prediction then depends on those runs.
    """

    amplitude: float = 0.5
    covariance: float = 0.1
    spectrum: float = 0.8
    floor: float | None = None
    subject: float = 0.0

    def __post_init__(self) -> None:
        require(
            0 <= self.amplitude <= 1
            and 0 <= self.covariance < 1
            and 0 <= self.spectrum < 1
            and 0 <= self.subject < 1
            and (self.floor is None or self.floor > 0),
            f"`data.features.whitening` is {vars(self)}. Set amplitude in [0, 1], "
            "covariance, spectrum and subject in [0, 1), and floor above 0.",
        )

    def get_floor(self, region_count: int) -> float:
        """Return `floor`, or its default for an atlas of `region_count` regions."""
        return self.floor or min(max(region_count / 200, 0.1), 0.5)


def rescale_amplitudes(windows: Tensor, amplitude: float) -> Tensor:
    """Center each region and raise the regions' relative amplitudes to a power.

    Args:
        windows: (batch, frames, regions).
        amplitude: The exponent, from 0 (equal amplitudes) to 1 (original ratios).

    Returns:
        (batch, frames, regions) with unit mean square, independent of input scale and offset.
    """
    zscores, std = compute_zscores(windows)
    max_std = std.amax(dim=2, keepdim=True)
    scale = torch.where(std > 0, (std / max_std) ** amplitude, 0)
    return zscores.mul_(normalize_power(scale))


def compute_partial_whitening(mean_covariance: Tensor, strength: float) -> Tensor:
    """Compute the whitening matrix (strength * C + (1 - strength) * I)^(-1/2).

    Args:
        mean_covariance: C, (regions, regions), with a mean variance of 1.
        strength: From 0 (identity) to 1 (full whitening).

    Returns:
        (regions, regions), symmetric.
    """
    return map_eigenvalues(mean_covariance, lambda x: (strength * x + 1 - strength).rsqrt())


def compute_activation_whitening(patterns: Tensor) -> Tensor:
    """Compute the partial whitening (regions, regions) of `patterns` (patterns, regions)."""
    scatter = patterns.T @ patterns
    covariance = scatter / scatter.diagonal().mean().clamp(min=1e-12)
    return compute_partial_whitening(covariance, ACTIVATION_WHITENING_STRENGTH)


def normalize_power(signals: Tensor) -> Tensor:
    """Scale each of (batch, frames, regions) to a mean square of 1, unless it is all zeros."""
    power = signals.square().mean(dim=(1, 2), keepdim=True)
    return signals * power.masked_fill(power == 0, 1).rsqrt()
