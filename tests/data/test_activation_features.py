"""Activation features: windows relative to their runs. All data are simulated."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.fft import dct
from scipy.stats import zscore

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource
from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.data.baselines import require_baselines
from brain_decoding.data.config import DataConfig
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.errors import InputError
from brain_decoding.features.activation import compute_activation
from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.spatial_filters import create_smoothing_filter, fit_whitening_filter
from brain_decoding.features.whitening import Whitening
from brain_decoding.inference.alignment import align_samples
from brain_decoding.readers.options import ReadOptions
from brain_decoding.readers.simulator import SimulationConfig, simulate_samples
from brain_decoding.splitting.config import SplitConfig

ACTIVATION = FeatureConfig(rows=False, activation=True)
REGION_COUNT = 5


def create_samples(values, starts, length, censored_frames=()):
    """Return blocks of `values` (runs, frames, regions), with two runs per subject."""
    runs = [Run(values.shape[1], list(censored_frames)) for _ in values]
    views = np.array([(run, t, t + length) for run in range(len(runs)) for t in starts])
    columns = {"path": views[:, 0], "subject": views[:, 0] // 2, "label": np.arange(len(views)) % 2}
    stored = np.delete(values, list(censored_frames), axis=1).reshape(-1, values.shape[2])
    return SampleSet.from_runs(
        runs,
        stored.astype(np.float32),
        views,
        source=DataSource("blocks"),
        metadata=pd.DataFrame(columns).astype(str),
        kind="series",
        space=FeatureSpace(values.shape[2]),
    )


def create_datamodule(samples, features=ACTIVATION, input_names=("nodes",), **options):
    options = {"window": "longest", "split": SplitConfig(val=0, test=0)} | options
    data = BrainDataModule.from_config(DataConfig("", features=features, **options), samples)
    data.input_names = input_names
    return data


def compute_nodes(data, batch_size=10**6):
    batches = data.graphs("train").iter_batches(batch_size)
    return torch.cat([batch.inputs["nodes"] for batch in batches]).numpy()


def compute_expected(normalized):
    frame_count, region_count = normalized.shape
    power = (np.square(normalized).sum(axis=1, keepdims=True) + 8) / (region_count + 8)
    return dct(normalized / power**0.5, axis=0, norm="ortho")[:8].T / frame_count**0.5


def zscore_run(values, frames):
    frames = frames[len(frames) // 4 :]  # after the initial transient
    trend = np.polynomial.polynomial.polyfit(frames, values[frames], 2)
    residuals = values - np.polynomial.polynomial.polyval(np.arange(len(values)), trend).T
    return residuals / residuals[frames].std(axis=0)


@pytest.mark.parametrize("censored_frames", [(), (3, 4, 70)])
def test_activation_matches_the_cosines_of_the_detrended_run(censored_frames):
    rng = np.random.default_rng(0)
    drift = np.linspace(0, 3, 80)[:, None] ** 2 * rng.normal(size=REGION_COUNT)
    values = 1000 + 7 * rng.normal(size=(4, 80, REGION_COUNT)) + 20 * drift
    data = create_datamodule(create_samples(values, (15, 40), 12, censored_frames))
    frames = np.delete(np.arange(80), list(censored_frames))
    expected = [
        compute_expected(zscore_run(run, frames)[t : t + 12]) for run in values for t in (15, 40)
    ]
    np.testing.assert_allclose(compute_nodes(data), expected, atol=1e-4)
    np.testing.assert_allclose(compute_nodes(data, 1), expected, atol=1e-4)


def test_subject_whitening_uses_all_runs_of_the_subject_and_no_others():
    values = np.random.default_rng(0).normal(size=(4, 80, REGION_COUNT)).cumsum(axis=2)
    features = FeatureConfig(rows=False, activation=True, whitening=Whitening(subject=0.5))
    actual = compute_nodes(create_datamodule(create_samples(values, (15, 40), 12), features))
    runs = [zscore_run(run, np.arange(80)) for run in values[:2]]
    eigenvalues, vectors = np.linalg.eigh(np.corrcoef(np.concatenate([run[20:] for run in runs]).T))
    whitening = vectors / np.sqrt(0.5 * eigenvalues + 0.5) @ vectors.T
    np.testing.assert_allclose(actual[0], compute_expected(runs[0][15:27] @ whitening), atol=1e-4)


def test_blocks_saved_one_by_one_keep_their_means_unless_they_are_raw():
    values = np.random.default_rng(0).normal(size=(8, 10, REGION_COUNT))
    values[1::2] += 3
    baselines = 1000 + 100 * np.arange(8)[:, None, None]
    normalized, shifted, raw = (
        create_datamodule(create_samples(values + offset, [0], 10))
        for offset in (0, 100, baselines)
    )
    assert compute_nodes(normalized)[1::2, :, 0].min() > 0.3
    np.testing.assert_allclose(compute_nodes(shifted), compute_nodes(normalized), atol=1e-4)
    assert abs(compute_nodes(raw)[..., 0]).max() < 0.2
    with pytest.raises(InputError, match="in the same units"):
        require_baselines(raw.samples, np.arange(8), normalized.state.pipeline)


def test_block_without_its_run_is_refused():
    values = np.random.default_rng(0).normal(size=(4, 80, REGION_COUNT))
    pipeline = create_datamodule(create_samples(values, (15, 40), 12)).state.pipeline
    with pytest.raises(InputError, match="must have 24 frames"):
        require_baselines(create_samples(values[:, :12], [0], 12), np.arange(4), pipeline)


def test_training_block_saved_without_its_run_is_refused():
    values = np.random.default_rng(0).normal(size=(4, 80, REGION_COUNT))
    data = create_datamodule(create_samples(values, (15, 40), 12))
    assert len(align_samples(data.samples, data.state, Path("model"))) == 8
    with pytest.raises(InputError, match="must have 24 frames"):
        align_samples(create_samples(values[:, 15:27], [0], 12), data.state, Path("model"))


def test_model_of_whole_runs_only_centers_a_short_run():
    values = np.random.default_rng(0).normal(size=(4, 80, REGION_COUNT))
    state = create_datamodule(create_samples(values, [0], 80), window=12).state
    short, indices = create_samples(values[:, :12], [0], 12), np.arange(4)
    require_baselines(short, indices, state.pipeline)
    dataset = state.create_dataset(
        short, state.create_evaluation_windows(short, indices), ["nodes"]
    )
    actual = next(dataset.iter_batches(4)).inputs["nodes"][0]
    np.testing.assert_allclose(actual, compute_expected(zscore(values[0, :12])), atol=1e-4)


@pytest.mark.parametrize(
    ("labels", "options", "is_excluded"),
    [
        ("abababab", {}, True),
        ("abbaabba", {}, False),
        ("abababab", {"allow_confounds": "block_order"}, False),
        ("abababab", {"read": ReadOptions(events=True)}, False),
    ],
)
def test_one_block_order_excludes_the_carryover(labels, options, is_excluded):
    values = np.random.default_rng(0).normal(size=(4, 80, REGION_COUNT))
    samples = create_samples(values, (15, 40), 12).with_columns(label=list(labels))
    data = create_datamodule(samples.with_attributes(repetition_times=np.full(8, 1.6)), **options)
    dataset = data.graphs("train")
    expected = next(dataset.iter_batches(1)).inputs["nodes"][0]  # also fixes the run's statistics
    samples.get_values(0)[:3] += 5
    actual = next(dataset.iter_batches(1)).inputs["nodes"][0]
    assert np.allclose(actual, expected, atol=1e-5) == is_excluded
    assert bool(data.state.list_corrections()) == is_excluded


@pytest.mark.parametrize(("labels", "expected"), [("abba" * 10, 0), ("abab" * 10, 1)])
def test_trend_of_a_short_run_is_removed_only_if_position_predicts_the_label(labels, expected):
    values = np.random.default_rng(0).normal(size=(20, 80, REGION_COUNT))
    samples = create_samples(values, (12, 45), 30).with_columns(label=list(labels))
    assert create_datamodule(samples).state.pipeline.trend_degree == expected


@pytest.mark.parametrize("cause", ["duration", "censoring"])
def test_blocks_are_cut_to_the_frames_that_every_class_has(cause):
    values = np.random.default_rng(0).normal(size=(20, 80, REGION_COUNT))
    samples = create_samples(values, (15, 40), 12, range(40, 43) if cause == "censoring" else ())
    if cause == "duration":
        views = samples.views + np.outer(np.arange(40) % 2, [0, 0, 10])
        fields = {name: getattr(samples, name) for name in ("source", "metadata", "kind", "space")}
        samples = SampleSet.from_runs(samples.runs, samples.run_values, views, **fields)
    matched, first = create_datamodule(samples).matched_samples, 3 if cause == "censoring" else 0
    for index, start in enumerate((15, 40)):
        expected = values[0, start + first : start + 12].astype(np.float32)
        np.testing.assert_array_equal(matched.get_values(index), expected)
    allowed = create_datamodule(samples, allow_confounds="block_timing").matched_samples
    np.testing.assert_array_equal(allowed.lengths, samples.lengths)


def test_noise_level_of_maps_does_not_shift_their_activation():
    rng = np.random.default_rng(0)
    maps = 3 * rng.normal(size=50) + rng.normal(size=(400, 1, 50)) * np.resize([1, 2], (400, 1, 1))
    samples = create_samples(maps, [0], 1).with_attributes(kind="activation")
    projections = compute_nodes(create_datamodule(samples))[..., 0] @ maps.mean(axis=(0, 1))
    assert abs(projections[::2].mean() - projections[1::2].mean()) < 0.3 * projections.std()


def test_constant_region_has_no_activation():
    values = np.random.default_rng(0).normal(size=(4, 80, REGION_COUNT))
    values[:, :, 2] = 1234.5
    assert not compute_nodes(create_datamodule(create_samples(values, (15, 40), 12)))[:, 2].any()


def test_short_window_has_zeros_for_the_cosines_that_it_cannot_resolve():
    activation = compute_activation(torch.randn(2, 3, REGION_COUNT), 6)
    assert activation[..., :3].all()
    assert not activation[..., 3:].any()


@pytest.mark.parametrize(
    ("starts", "length", "has_activation", "has_rows"),
    [
        ([0], 200, False, True),
        ((20, 110), 80, True, True),
        ((20, 110), 2, True, False),
        ((20, 110), 1, True, False),
    ],
)
def test_automatic_features_follow_the_samples(starts, length, has_activation, has_rows):
    values = np.random.default_rng(0).normal(size=(4, 200, REGION_COUNT))
    features = FeatureConfig("log_covariance", spectrum=True, activation="auto")
    data = create_datamodule(create_samples(values, starts, length), features)
    config = data.state.pipeline.config
    assert (config.activation, config.rows, config.spectrum) == (has_activation, has_rows, has_rows)
    assert compute_nodes(data).shape[1:] == (REGION_COUNT, data.node_features)


def test_graph_network_refuses_voxels_and_names_a_config_that_works():
    samples = simulate_samples(SimulationConfig(2, tasks=2, design="blocks", runs=1, voxels=50))
    with pytest.raises(InputError, match=r"voxels or grayordinates.*recommended"):
        assert create_datamodule(samples, FeatureConfig(), ("nodes", "adjacency")).state


def test_network_can_declare_activation_as_its_only_input():
    values = np.random.default_rng(0).normal(size=(4, 80, REGION_COUNT))
    samples = create_samples(values, (15, 40), 12)
    data = create_datamodule(samples, FeatureConfig(), ("activation",))
    actual = next(data.graphs("train").iter_batches(8)).inputs
    assert data.node_features == 8
    np.testing.assert_array_equal(actual["activation"], compute_nodes(create_datamodule(samples)))


@pytest.mark.parametrize("row_count", [6, 40])
def test_whitening_filter_matches_the_inverse_square_root(row_count):
    rows = torch.randn(row_count, 15).double()
    scatter = (rows.T @ rows).numpy()
    eigenvalues, vectors = np.linalg.eigh(scatter * min(row_count, 15) / scatter.trace())
    expected = vectors / np.sqrt(1 + 0.25 * eigenvalues) @ vectors.T
    actual = fit_whitening_filter(rows)(torch.eye(15).double())
    np.testing.assert_allclose(actual, expected, atol=1e-8)


def test_smoothing_filter_adds_the_neighbors_within_the_mask():
    from scipy.ndimage import convolve, generate_binary_structure

    from brain_decoding.readers.feature_image import create_feature_image

    config = SimulationConfig(1, tasks=2, design="blocks", runs=1, voxels=80)
    space, values = simulate_samples(config).space, torch.rand(1, 80) + 1
    volume = create_feature_image(space, values.numpy(), ["map"]).get_fdata().squeeze()
    kernel = 0.25 * generate_binary_structure(3, 1)
    kernel[1, 1, 1] = 1
    expected = convolve(volume, kernel, mode="constant")[volume > 0]
    np.testing.assert_allclose(create_smoothing_filter(space)(values)[0], expected, rtol=1e-5)
    assert create_smoothing_filter(FeatureSpace(80)) is None
