"""A cohort that is stored as regions x frames is rejected, and no other cohort is."""

import numpy as np
import pytest
from scipy.signal import lfilter
from support.pipelines import generate_series, load_source

from brain_decoding.errors import InputError
from brain_decoding.readers.in_memory import read_arrays
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.simulator import SimulationConfig, simulate_samples

MESSAGE = "appear to be regions x frames"


def generate_cohort(temporal=0.0, spatial=0.0, network_size=None, shape=(120, 36), scan_count=8):
    """Return noise that is AR(1) in time and across regions, plus one signal per network."""
    scans = []
    for seed in range(scan_count):
        values = generate_series(seed, *shape)
        if network_size:
            values += generate_series(-1 - seed, *shape)[:, np.arange(shape[1]) // network_size]
        scans.append(lfilter([1], [1, -spatial], lfilter([1], [1, -temporal], values, axis=0)))
    return scans


def load_arrays(scans, **options):
    return read_arrays(scans, "series", ReadOptions(**options))


@pytest.mark.parametrize("options", [{}, {"low_pass": 0.1, "repetition_time": 1}])
def test_transposed_files_are_rejected_until_layout_is_set(tmp_path, options):
    scans = generate_cohort(temporal=0.3)
    for index, values in enumerate(scans):
        np.save(tmp_path / f"{index}.npy", values.T)
    with pytest.raises(InputError, match=f"{MESSAGE}.*`data.read.layout` to regions_by_frames"):
        load_source(tmp_path, **options)
    samples = load_source(tmp_path, layout="regions_by_frames")
    np.testing.assert_allclose(samples.values, np.vstack(scans), rtol=1e-6)
    assert load_source(tmp_path, layout="frames_by_regions").space.size == 120


def test_transposed_arrays_are_rejected_until_layout_is_confirmed():
    scans = [values.T for values in generate_cohort(temporal=0.3)]
    for layout in (None, "regions_by_frames"):
        with pytest.raises(InputError, match=f"{MESSAGE}.*Transpose each array"):
            load_arrays(scans, layout=layout)
    assert load_arrays(scans, layout="frames_by_regions").space.size == 120
    assert read_arrays(scans, "series", ReadOptions(), for_training=False).space.size == 120


def test_transposed_runs_of_different_lengths_are_not_blamed_on_the_atlas():
    scans = generate_cohort(temporal=0.5, network_size=6)
    with pytest.raises(InputError, match=MESSAGE):
        load_arrays([values[index:].T for index, values in enumerate(scans)])


@pytest.mark.parametrize("scan_count", [1, 20])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"shape": (10, 200)},
        {"temporal": 0.5, "spatial": 0.7},
        {"network_size": 6},
        {"network_size": 18},
        {"network_size": 14, "shape": (60, 100)},
        {"network_size": 30, "shape": (30, 200), "temporal": 0.2},
    ],
)
def test_correlated_adjacent_regions_are_not_mistaken_for_frames(settings, scan_count):
    assert len(load_arrays(generate_cohort(**settings, scan_count=scan_count))) == scan_count


def test_simulated_scans_are_rejected_only_if_transposed():
    samples = simulate_samples(SimulationConfig(subjects=3))
    scans = [samples.get_values(index) for index in range(len(samples))]
    load_arrays(scans)
    with pytest.raises(InputError, match=MESSAGE):
        load_arrays([values.T for values in scans])


@pytest.mark.parametrize("name", ["hcp", "nimh", "abide"])
def test_real_cohorts_are_rejected_only_if_transposed(real_data_directory, name):
    scans = [np.load(path) for path in sorted((real_data_directory / name).rglob("*.npy"))[:40]]
    load_arrays(scans)
    with pytest.raises(InputError, match=MESSAGE):
        load_arrays([values.T for values in scans])
