"""Amplitude spectra, and spectral flattening."""

import torch
from torch import Tensor

from brain_decoding.features.connectivity import compute_zscores
from brain_decoding.features.whitening import normalize_power

MIN_RELATIVE_POWER = 0.01
"""Floor on band power as a fraction of the mean, so that stop-band noise is not amplified."""
MAX_BASIS_ENTRIES = 2**22


def build_frequency_grid(frame_count: int) -> Tensor:
    """Return frequencies up to 0.3 cycles per frame for windows of `frame_count` frames.

    The spacing is half the Fourier spacing, so that peaks between Fourier bins are resolved.
    """
    return torch.arange(1, frame_count * 3 // 5 + 1) / (2 * frame_count)


def compute_amplitude_spectrum(signals: Tensor, frequencies: Tensor) -> Tensor:
    """Compute each region's tapered amplitude spectrum. Phase (window onset) is discarded.

    Args:
        signals: (batch, frames, regions), with zero mean over frames.
        frequencies: In cycles per frame, (frequencies,).

    Returns:
        (batch, regions, frequencies), on a scale independent of the window length.
    """
    time = torch.arange(1, signals.shape[1] + 1).to(signals)
    taper = (torch.pi * time / (len(time) + 1)).sin().sqrt()
    normalized, parts = normalize_power(signals).mT, []
    # A product is faster than an FFT for usual windows; chunks bound its memory for long ones.
    for chunk in frequencies.split(max(1, MAX_BASIS_ENTRIES // len(time))):
        angle = 2 * torch.pi * time[:, None] * chunk
        basis = torch.cat([angle.cos(), angle.sin()], dim=1) * (taper / taper.norm())[:, None]
        parts.append(torch.hypot(*(normalized @ basis).chunk(2, dim=2)))
    return torch.cat(parts, dim=2) if parts[1:] else parts[0]


def build_cosine_basis(frame_count: int, max_count: int | None = None) -> Tensor:
    """Return the orthonormal DCT-II basis without its constant row.

    Args:
        frame_count: Length of each basis vector.
        max_count: Return at most this many rows.

    Returns:
        (frame_count - 1, frame_count). Row k completes (k + 1) / 2 cycles.
    """
    half_cycles = torch.arange(1, frame_count)[:max_count]
    time = (torch.arange(frame_count) + 0.5) / frame_count
    return (torch.pi * half_cycles[:, None] * time).cos() * (2 / frame_count) ** 0.5


def flatten_spectrum(windows: Tensor) -> Tensor:
    """Apply one filter to all regions so that their mean spectrum is flat.

    This inverts any temporal filter shared by the regions, except in its stop bands.

    Args:
        windows: (batch, frames, regions).

    Returns:
        (batch, frames, regions), in the same unit and with the same means.
    """
    basis = build_cosine_basis(windows.shape[1]).to(windows)
    zscores, std = compute_zscores(windows)
    amplitudes = basis @ zscores
    power = normalize_power(amplitudes).square().mean(dim=2, keepdim=True)
    flattened = basis.T @ (amplitudes * power.clamp(min=MIN_RELATIVE_POWER).rsqrt())
    return windows.mean(dim=1, keepdim=True) + flattened * std


def flatten_region_spectra(windows: Tensor) -> Tensor:
    """Give every cosine of every region the same amplitude, keeping only its sign.

    Args:
        windows: (batch, frames, regions).

    Returns:
        (batch, frames, regions), with zero means. Constant regions become zero.
    """
    basis = build_cosine_basis(windows.shape[1]).to(windows)
    return basis.T @ (basis @ compute_zscores(windows)[0]).sign()
