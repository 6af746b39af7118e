import numpy as np
import pytest
import torch
from scipy.fft import dct, idct
from scipy.linalg import fractional_matrix_power, logm

from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.errors import InputError
from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.log_covariance import compute_log_covariance
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.features.spectrum import (
    build_frequency_grid,
    compute_amplitude_spectrum,
    flatten_spectrum,
)
from brain_decoding.features.whitening import (
    Whitening,
    compute_partial_whitening,
    rescale_amplitudes,
)
from brain_decoding.readers.simulator import SimulationConfig

RECOMMENDED = FeatureConfig(connectivity="log_covariance", spectrum=True)


def make_signals(frame_count, region_count):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(3, frame_count, region_count)) @ rng.normal(
        size=(region_count, region_count)
    )
    return values - values.mean(axis=1, keepdims=True)


@pytest.fixture(scope="module")
def data():
    simulation = SimulationConfig(subjects=6, regions=9, tasks=2, frames=40)
    return BrainDataModule(simulation=simulation, features=RECOMMENDED, window="longest")


@pytest.mark.parametrize(("frame_count", "region_count"), [(40, 6), (6, 40)])
def test_log_covariance_matches_scipy_logm(frame_count, region_count):
    windows = make_signals(frame_count, region_count)
    actual = compute_log_covariance(torch.tensor(windows).float(), floor=0.3)
    for window, matrix in zip(windows, actual, strict=True):
        covariance = window.T @ window / frame_count
        expected = logm(np.eye(region_count) + covariance / covariance.diagonal().mean() / 0.3)
        np.testing.assert_allclose(matrix, expected, atol=1e-4)


def test_flatten_spectrum_inverts_shared_filter_and_preserves_scale_and_mean():
    rng = np.random.default_rng(0)
    cosines = rng.normal(size=(1, 64, 200)) * (np.arange(64) > 0)[:, None]
    gains = np.linspace(0.5, 1.5, 64)[:, None]
    unfiltered, filtered = (
        flatten_spectrum(torch.tensor(500 + 3 * idct(coefficients, axis=1, norm="ortho"))).numpy()
        for coefficients in (cosines, cosines * gains)
    )
    assert np.corrcoef(unfiltered.ravel(), filtered.ravel())[0, 1] > 0.999
    np.testing.assert_allclose(unfiltered.mean(axis=1), 500)
    assert unfiltered.std() == pytest.approx(3, rel=0.02)


def test_flatten_spectrum_preserves_constant_regions_and_stop_bands():
    low_pass = np.random.default_rng(0).normal(size=(2, 64, 9)) * (np.arange(64) < 20)[:, None]
    low_pass[0, :, 3] = low_pass[1] = 0
    windows = torch.tensor(100 + idct(low_pass, axis=1, norm="ortho")).float()
    flattened = flatten_spectrum(windows).numpy()
    assert np.ptp(flattened[0, :, 3]) == np.ptp(flattened[1]) == 0
    assert abs(dct(flattened.astype(float), axis=1, norm="ortho")[:, 20:]).max() < 1e-3


def test_run_length_correction_removes_smooth_spectral_gain_but_not_peaks():
    data = BrainDataModule(simulation=SimulationConfig(subjects=6, regions=9), features=RECOMMENDED)
    pipeline = data.state.pipeline
    mean = next(data.graphs("train").iter_batches(10**6)).inputs["nodes"][..., 9:].mean(dim=0)
    directions, frequencies = pipeline.spectrum_nuisance_directions, pipeline.frequencies
    slope, peak = 1 - frequencies, frequencies == frequencies[40]
    fractions = [
        (directions @ (mean * gain).flatten()).norm() / (mean * gain).norm()
        for gain in (slope, peak)
    ]
    assert fractions[0] > 0.99
    assert fractions[1] < 0.6


def test_partial_whitening_matches_matrix_power_of_shrunk_covariance():
    covariance = np.corrcoef(make_signals(30, 5)[0].T)
    expected = fractional_matrix_power(0.8 * covariance + 0.2 * np.eye(5), -0.5)
    np.testing.assert_allclose(compute_partial_whitening(torch.tensor(covariance), 0.8), expected)


def test_spectrum_matches_tapered_fft_amplitude():
    windows = make_signals(41, 4)
    taper = np.hanning(43)[1:-1] ** 0.25
    unit = windows / windows.std(axis=(1, 2), keepdims=True)
    expected = np.abs(np.fft.rfft(unit * taper[:, None] / np.linalg.norm(taper), 82, axis=1))
    actual = compute_amplitude_spectrum(torch.tensor(windows).float(), build_frequency_grid(41))
    np.testing.assert_allclose(actual, expected[:, 1:25].transpose(0, 2, 1), atol=1e-4)


@pytest.mark.parametrize("power", [0, 0.5, 1])
def test_balance_raises_relative_amplitudes_to_exponent(power):
    windows = make_signals(30, 5)
    actual = rescale_amplitudes(torch.tensor(windows), power).numpy().std(axis=1)
    expected = windows.std(axis=1) ** power
    np.testing.assert_allclose(actual / actual[:, :1], expected / expected[:, :1])


@pytest.mark.parametrize("unit", [1000, 1e-12, 1e12])
def test_features_are_invariant_to_scale_and_offset(data, unit):
    windows = torch.tensor(make_signals(40, 9)).float()
    shifted = (windows + 5 * torch.arange(9)) * unit
    nodes = [data.state.pipeline(inputs)["nodes"] for inputs in (windows, shifted)]
    torch.testing.assert_close(*nodes, atol=1e-3, rtol=0)


@pytest.mark.parametrize("frame_count", [40, 21, 5])
def test_short_windows_and_constant_regions_give_finite_fixed_width_features(data, frame_count):
    windows = torch.tensor(make_signals(frame_count, 9)).float()
    windows[0, :, 2], windows[1] = 7, 0
    nodes = data.state.pipeline(windows)["nodes"]
    assert nodes.shape == (3, 9, data.node_features) == (3, 9, 9 + 24)
    assert nodes.isfinite().all()


def test_whitening_is_fitted_on_training_subjects_only(data):
    other = BrainDataModule(
        simulation=data.config.simulation, features=RECOMMENDED, window="longest"
    )
    for index in data.split_plan.get_indices("val", "test"):
        other.samples.get_values(index)[:] **= 3
    torch.testing.assert_close(other.state.pipeline.state_dict(), data.state.pipeline.state_dict())


def test_connectivity_input_omits_spectrum_and_ignores_diagonal():
    pipeline = FeaturePipeline(RECOMMENDED.resolve_for("connectivity"), "connectivity")
    pipeline.set_buffers(covariance_whitening=torch.eye(5))
    matrix = torch.tensor(np.corrcoef(make_signals(30, 5)[0].T)).float()
    nodes = pipeline(torch.stack([matrix, matrix.clone().fill_diagonal_(0)]))["nodes"]
    np.testing.assert_allclose(nodes[0], logm(np.eye(5) + matrix.numpy() / 0.1), atol=1e-4)
    assert torch.equal(nodes[0], nodes[1])


def test_full_whitening_strength_raises():
    with pytest.raises(InputError, match=r"`data\.features\.whitening`"):
        Whitening(spectrum=1)
