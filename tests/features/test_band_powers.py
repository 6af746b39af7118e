"""Equalising band powers, against SciPy's discrete cosine transform."""

import numpy as np
import torch
from scipy.fft import dct

from brain_decoding.features.band_powers import equalize_band_powers, fit_band_powers

WINDOWS = torch.randn(20, 49, 5, generator=torch.Generator().manual_seed(0)).cumsum(dim=1)


def test_every_window_gets_the_mean_power_of_each_component_and_band():
    components, powers = fit_band_powers(WINDOWS)
    equalized = equalize_band_powers(WINDOWS, components, powers)
    scaled = equalized / WINDOWS.std(dim=1, correction=0, keepdim=True) @ components
    coefficients = dct(scaled.numpy(), axis=1, norm="ortho")[:, 1:]
    bands = np.split(coefficients, [6, 8, 12, 17, 24, 34], axis=1)
    for band, expected in zip(bands, powers, strict=True):
        np.testing.assert_allclose((band**2).mean(axis=1), expected.expand(20, -1), rtol=1e-3)


def test_constant_region_stays_constant():
    windows = WINDOWS.clone()
    windows[0, :, 2] = 7
    assert (equalize_band_powers(windows, *fit_band_powers(WINDOWS))[0, :, 2] == 7).all()
