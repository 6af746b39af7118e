import numpy as np
import pandas as pd
import pytest
import torch
from numpy.testing import assert_allclose
from tsfresh import extract_features

from brain_decoding.errors import InputError
from brain_decoding.features.statistics import PAPER_STATISTICS, node_statistics, statistic_names


def make_noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def assert_matches_tsfresh(windows, calculators):
    series = windows.mT.flatten(0, 1).double().numpy()
    table = pd.DataFrame(
        {"id": np.arange(len(series)).repeat(series.shape[1]), "x": series.ravel()}
    )
    expected = extract_features(
        table, column_id="id", default_fc_parameters=calculators, n_jobs=0, disable_progressbar=True
    )
    names = [f"x__{name}" for name in statistic_names(calculators)]
    assert sorted(names) == sorted(expected.columns)
    actual = node_statistics(windows, calculators).flatten(0, 1)
    assert_allclose(actual, expected[names].fillna(0), rtol=1e-6, atol=1e-12)


@pytest.mark.parametrize(
    "windows",
    [
        pytest.param(make_noise(2, 284, 70), id="several chunks"),
        pytest.param(make_noise(2, 50, 5) * 30 + 10_000, id="raw BOLD"),
        pytest.param(make_noise(2, 50, 5) * 1e-3, id="small"),
        pytest.param(make_noise(2, 50, 5) * torch.logspace(-30, 9, 50)[:, None], id="wide range"),
        pytest.param((make_noise(2, 50, 5) * 4).round() * 100, id="round numbers and zeros"),
        pytest.param(torch.tensor([0, 0.1, 10_000.1]).expand(1, 30, 3), id="constant"),
        *(pytest.param(make_noise(1, n, 4), id=f"{n} frames") for n in (1, 2, 3, 14, 15)),
    ],
)
def test_paper_statistics_match_tsfresh(windows):
    assert_matches_tsfresh(windows, PAPER_STATISTICS)


def test_paper_statistics_match_tsfresh_on_real_scan(real_data_directory):
    run = np.load(min((real_data_directory / "glasser360").glob("*.npy")))
    assert_matches_tsfresh(torch.from_numpy(run[None, :284]).float(), PAPER_STATISTICS)


def test_other_parameters_and_calculators_match_tsfresh():
    windows = make_noise(2, 40, 3)
    windows[0, :, 1] = 2
    calculators = {
        "c3": [{"lag": 1}, {"lag": 30}],
        "kurtosis": None,
        "cid_ce": [{"normalize": False}],
        "autocorrelation": [{"lag": 1}, {"lag": 2}],
        "quantile": [{"q": 0}, {"q": 0.9}, {"q": 1}],
        "fft_coefficient": [{"coeff": 1, "attr": "abs"}, {"coeff": 99, "attr": "real"}],
        "change_quantiles": [{"ql": 0.2, "qh": 0.8, "isabs": True, "f_agg": "mean"}],
    }
    assert_matches_tsfresh(windows, calculators)


def test_float32_overflow_gives_finite_values():
    assert node_statistics(make_noise(1, 30, 2) * 1e30, PAPER_STATISTICS).isfinite().all()


def test_empty_calculators_give_zero_features():
    assert node_statistics(make_noise(2, 30, 4), {}).shape == (2, 4, 0)


@pytest.mark.parametrize(
    ("calculators", "message"),
    [
        ({"kurtossis": None}, "closest names are kurtosis"),
        ({"c3": None}, "give lag as a non-negative integer"),
        ({"c3": {"lag": 7}}, "a list of mappings"),
        ({"quantile": [{"q": 25}]}, "give q as a number from 0 to 1"),
        ({"variance": [{"ddof": 1}]}, "give null"),
        ({"autocorrelation": [{"lags": 1}]}, "autocorrelation fails"),
        ({"fft_coefficient": None}, "fft_coefficient fails"),
        ({"linear_trend_timewise": [{"attr": "slope"}]}, "needs a datetime index"),
    ],
)
def test_invalid_calculator_raises_descriptive_error(calculators, message):
    with pytest.raises(InputError, match=message):
        statistic_names(calculators)
    with pytest.raises(InputError, match=message):
        node_statistics(make_noise(1, 30, 2), calculators)
