"""Simulated blocks, trials and voxels."""

from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from scipy.signal import detrend
from scipy.stats import zscore
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GroupKFold, cross_val_score

from brain_decoding.core.geometry import iter_structures
from brain_decoding.errors import InputError
from brain_decoding.readers.simulator import SimulationConfig, simulate_samples
from brain_decoding.readers.simulator_voxels import VoxelGrid


def compute_accuracy(samples):
    features = samples.values
    if samples.kind == "series":
        runs = map(samples.get_run_values, range(len(samples.runs)))
        runs = [zscore(detrend(values, axis=0)) for values in runs]
        features = [runs[index][start:stop].mean(axis=0) for index, start, stop in samples.views]
    groups, model = samples.get_column("subject"), LogisticRegression(max_iter=300)
    return cross_val_score(model, features, samples.labels, groups=groups, cv=GroupKFold(3)).mean()


@pytest.mark.parametrize(
    "options", [{"design": "blocks"}, {"design": "trials"}, {"design": "blocks", "voxels": 300}]
)
def test_conditions_are_decodable_only_with_signal(options):
    assert 0.7 < compute_accuracy(simulate_samples(SimulationConfig(12, **options))) < 0.95
    null_samples = simulate_samples(SimulationConfig(12, signal=0, **options))
    assert compute_accuracy(null_samples) == pytest.approx(1 / 7, abs=0.04)


@pytest.mark.parametrize(("tasks", "runs"), [(4, 4), (3, 6)])
def test_blocks_are_counterbalanced_views_of_runs(tasks, runs):
    frames = 13 + 12 * tasks  # one block per condition
    config = SimulationConfig(1, tasks=tasks, frames=frames, design="blocks", runs=runs)
    samples = simulate_samples(config)
    assert [run.frame_count for run in samples.runs] == [frames] * runs
    assert set(samples.lengths) == {8}
    orders = samples.labels.reshape(runs, tasks)
    positions = Counter(item for order in orders for item in enumerate(order))
    transitions = Counter(pair for order in orders for pair in pairwise(order))
    assert list(positions.values()) == [runs // tasks] * tasks**2
    assert list(transitions.values()) == [runs // tasks] * (tasks * (tasks - 1))


def test_trials_are_repeatable_and_identified_by_run_and_onset():
    config = SimulationConfig(2, tasks=3, design="trials", runs=2, trial_spacing=3, voxels=50)
    samples = simulate_samples(config)
    assert (samples.kind, samples.values.shape) == ("activation", (2 * 2 * 24, 50))
    assert samples.space.is_dense
    assert not samples.metadata.duplicated(["path", "onset"]).any()
    assert samples.fingerprint == simulate_samples(config).fingerprint


@pytest.mark.parametrize("voxel_count", [2, 999, 200_000])
def test_geometry_has_exactly_the_requested_voxels(voxel_count):
    grid = VoxelGrid(voxel_count)
    [(_, indices, _)] = iter_structures(grid.geometry)
    assert len(indices) == voxel_count
    np.testing.assert_array_equal(indices, np.flatnonzero(grid.mask))


def test_voxel_maps_are_smooth_with_unit_variance():
    grid = VoxelGrid(2000)
    volumes = np.zeros((20, *grid.mask.shape))
    volumes[:, grid.mask] = maps = grid.draw_maps(np.random.default_rng(0), 20)
    assert maps.std() == pytest.approx(1, abs=0.05)
    is_pair = grid.mask[1:] & grid.mask[:-1]
    covariance = (volumes[:, 1:] * volumes[:, :-1])[:, is_pair].mean()
    assert covariance == pytest.approx(np.exp(-1 / 4), abs=0.07)  # of a Gaussian with sigma 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"voxels": 100}, "no effect on the design runs"),
        ({"design": "blocks", "trial_spacing": 3}, "design` to trials"),
        ({"design": "blocks", "frames": 96}, "at least 97"),
        ({"design": "trials", "voxels": 200_001}, "2 to 200000"),
        ({"design": "trials", "voxels": 200_000}, "exceeds the limit"),
    ],
)
def test_invalid_options_are_rejected(options, message):
    with pytest.raises(InputError, match=message):
        SimulationConfig(**options)
