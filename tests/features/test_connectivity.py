import numpy as np
import pytest
import torch
from nilearn.connectome import ConnectivityMeasure
from numpy.testing import assert_allclose
from scipy.stats import zscore

from brain_decoding.features import connectivity
from brain_decoding.features.connectivity import (
    fisher_z,
    ledoit_wolf,
    partial_correlation,
    pearson,
    standardize,
    tangent,
    tangent_reference,
)

MEASURES = [pearson, ledoit_wolf, partial_correlation]


def make_correlated_windows(frame_count=60, region_count=12):
    rng = np.random.default_rng(0)
    mixing = np.eye(region_count) + 0.3 * rng.standard_normal((8, region_count, region_count)) + 0.3
    return torch.from_numpy(rng.standard_normal((8, frame_count, region_count)) @ mixing).float()


def compute_reference_zscores(windows):
    return zscore(windows.double().numpy(), axis=1)


@pytest.mark.parametrize(("scale", "offset"), [(1, 0), (1, 10_000), (1e-25, 0), (1e25, 0)])
def test_standardize_matches_zscore_at_any_scale(scale, offset):
    windows = make_correlated_windows() * scale + offset
    assert_allclose(standardize(windows), compute_reference_zscores(windows), atol=1e-5)


def test_pearson_matches_numpy():
    windows = make_correlated_windows()
    assert_allclose(
        pearson(windows), [np.corrcoef(window.T) for window in windows.numpy()], atol=1e-5
    )


def test_fisher_z_is_arctanh_off_diagonal_and_finite_at_one():
    transformed = fisher_z(torch.tensor([[[1, 0.5, -1], [0.5, 1, 1], [-1, 1, 1]]]))[0]
    assert transformed[0, 1] == pytest.approx(np.arctanh(0.5))
    assert 7 < transformed[1, 2] == -transformed[0, 2] < 8
    assert not transformed.diagonal().any()


@pytest.mark.parametrize("shape", [(60, 12), (15, 40)])
@pytest.mark.parametrize(
    ("measure", "kind"),
    [(ledoit_wolf, "correlation"), (partial_correlation, "partial correlation")],
)
def test_shrinkage_estimators_match_nilearn(measure, kind, shape):
    windows = make_correlated_windows(*shape)
    expected = ConnectivityMeasure(kind=kind).fit_transform(compute_reference_zscores(windows))
    assert_allclose(measure(windows), expected, atol=1e-4)


@pytest.mark.parametrize("measure", [standardize, pearson, ledoit_wolf])
def test_gradients_match_finite_differences(measure):
    assert torch.autograd.gradcheck(
        measure, make_correlated_windows(9, 3)[:1].double().requires_grad_()
    )


def test_ledoit_wolf_matches_nilearn_with_constant_region():
    windows = make_correlated_windows()
    windows[..., 3] = 0
    expected = ConnectivityMeasure(kind="correlation").fit_transform(windows.double().numpy())
    assert_allclose(ledoit_wolf(windows), expected, atol=1e-5)


@pytest.mark.parametrize("shape", [(60, 12), (15, 40)])
def test_tangent_space_matches_nilearn(shape, monkeypatch):
    monkeypatch.setattr(connectivity, "CHUNK_ENTRY_COUNT", 3 * shape[1] ** 2)
    windows = make_correlated_windows(*shape)
    oracle = ConnectivityMeasure(kind="tangent")
    expected = oracle.fit_transform(compute_reference_zscores(windows))
    covariances = ledoit_wolf(windows)
    whitening = tangent_reference(covariances)
    assert_allclose(whitening, oracle.whitening_, atol=1e-3)
    assert_allclose(tangent(covariances, whitening), expected, atol=1e-3)
    assert_allclose(tangent(covariances[:1], whitening), expected[:1], atol=1e-3)


def test_tangent_space_matches_nilearn_on_real_scans(real_data_directory):
    paths = sorted((real_data_directory / "hcp" / "series").glob("*.npy"))
    windows = torch.from_numpy(np.stack([np.load(path)[:176] for path in paths])).float()
    covariances = ledoit_wolf(windows)
    expected = ConnectivityMeasure(kind="tangent").fit_transform(compute_reference_zscores(windows))
    assert_allclose(tangent(covariances, tangent_reference(covariances)), expected, atol=1e-3)


@pytest.mark.parametrize("measure", MEASURES)
def test_constant_region_has_zero_connectivity(measure):
    windows = make_correlated_windows()
    windows[..., 3] = 10_000.1
    assert not standardize(windows)[..., 3].any()
    assert torch.equal(measure(windows)[:, 3], torch.eye(12)[3].expand(8, -1))


@pytest.mark.parametrize(
    "windows",
    [
        torch.zeros(2, 9, 4),
        make_correlated_windows(2),
        make_correlated_windows(20, 1).repeat(1, 1, 4),
    ],
    ids=["all constant", "two frames", "identical regions"],
)
def test_degenerate_windows_give_finite_values(windows):
    assert all(measure(windows).isfinite().all() for measure in MEASURES)
    covariances = ledoit_wolf(windows)
    assert tangent(covariances, tangent_reference(covariances)).isfinite().all()


@pytest.mark.parametrize("measure", MEASURES)
def test_measures_do_not_synchronize_with_device(measure):
    assert measure(torch.empty(2, 30, 5, device="meta")).shape == (2, 5, 5)
