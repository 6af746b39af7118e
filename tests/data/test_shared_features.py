from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from brain_decoding.data import shared_features
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.data.shared_features import SharedFeatures
from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.inference.predictor import Predictor
from brain_decoding.modules.ridge import RidgeClassifier
from brain_decoding.networks.linear import RegionReadout
from brain_decoding.splitting.config import SplitConfig

SUBJECT_COUNT, REGION_COUNT, RUN_LENGTHS = 20, 24, (40, 70)
FEATURES = FeatureConfig(connectivity="log_covariance", spectrum=True)


@pytest.fixture(autouse=True)
def share_small_cohorts(monkeypatch, tmp_path):
    monkeypatch.setenv("BRAIN_DECODING_CACHE", str(tmp_path / "cache"))
    for name in ("SHARED_REGIONS", "SHARED_FRAMES", "GROUP_COUNT", "FRAMES_PER_REGION"):
        monkeypatch.setattr(shared_features, f"MIN_{name}", 8)


def create_scans():
    rng = np.random.default_rng(0)
    mixing = rng.normal(size=(REGION_COUNT, REGION_COUNT))
    return [rng.normal(size=(n, REGION_COUNT)) @ mixing for n in RUN_LENGTHS * SUBJECT_COUNT]


def create_datamodule(fold, scans=None, window=20, **options):
    labels, subjects = ["a", "b"] * SUBJECT_COUNT, np.arange(SUBJECT_COUNT).repeat(2)
    options = {"refit": True, "features": FEATURES, "window_step": 0.5, "window": window} | options
    data = BrainDataModule.from_arrays(
        scans or create_scans(), labels, subjects, split=SplitConfig(fold=fold), **options
    )
    data.input_names = ["nodes"]
    return data


def get_buffers(data):
    return dict(data.state.pipeline.named_buffers())


def fit_and_predict(data):
    network = RegionReadout(regions=data.regions, features=data.node_features, classes=2)
    with torch.no_grad():
        RidgeClassifier(network).solve(data.graphs("train", "val"), data.split_plan.groups, 32)
    predictor = Predictor(network, data.state, None)
    return predictor.predict_logits(data.matched_samples, data.split_plan.get_indices("test"))


@pytest.mark.parametrize("window", [20, 30], ids=["fewer frames than regions", "more"])
def test_mean_nodes_match_the_mean_of_each_window(monkeypatch, window):
    monkeypatch.setattr(shared_features, "VALUES_PER_BATCH", 2 * window * REGION_COUNT)
    dataset = create_datamodule(0, window=window).graphs("test")
    assert hasattr(dataset.pipeline, "connectivity_nuisance_directions")
    batch = next(dataset.iter_batches(10**6))
    nodes, indices = batch.inputs["nodes"], batch.sample_indices
    expected = torch.stack([nodes[indices == index].mean(dim=0) for index in indices.unique()])
    shared = SharedFeatures(dataset.samples, dataset.pipeline)
    computed, cached = (torch.stack([*shared.iter_mean_nodes(dataset.windows)]) for _ in range(2))
    torch.testing.assert_close(computed, expected, atol=1e-4, rtol=0)
    assert torch.equal(computed, cached)


def test_logits_match_those_from_batches_of_windows(monkeypatch):
    data = create_datamodule(0)
    actual = fit_and_predict(data)
    monkeypatch.setattr(shared_features, "MIN_SHARED_REGIONS", 1000)
    torch.testing.assert_close(actual, fit_and_predict(data), atol=1e-3, rtol=0)


@pytest.mark.parametrize("fold", range(5))
def test_shared_buffers_do_not_depend_on_test_samples(fold):
    data, scans = create_datamodule(fold), create_scans()
    for index in data.split_plan.get_indices("test"):
        scans[index] = np.random.default_rng(index).normal(size=scans[index].shape)
    expected, actual = get_buffers(data), get_buffers(create_datamodule(fold, scans))
    assert {"is_shared", "covariance_whitening", "spectrum_nuisance_directions"} < set(expected)
    torch.testing.assert_close(actual, expected, atol=0, rtol=0)


@pytest.mark.parametrize("window", [20, "longest"])
def test_five_folds_compute_each_sample_twice(monkeypatch, window):
    scans = [scan[index // 4 :] for index, scan in enumerate(create_scans())]
    calls, compute = [], FeaturePipeline.compute_mean_nodes
    monkeypatch.setattr(
        FeaturePipeline, "compute_mean_nodes", lambda *args: calls.append(1) or compute(*args)
    )
    for fold in range(5):
        fit_and_predict(create_datamodule(fold, scans, window))
    assert len(calls) == 2 * len(scans)


def test_results_do_not_depend_on_the_cache(monkeypatch, tmp_path):
    fit_and_predict(create_datamodule(0))
    from_cache = fit_and_predict(create_datamodule(2))
    (unwritable := tmp_path / "file").touch()
    for directory in (tmp_path / "empty", unwritable):
        monkeypatch.setenv("BRAIN_DECODING_CACHE", str(directory))
        assert torch.equal(fit_and_predict(create_datamodule(2)), from_cache)


def test_changed_values_are_not_read_from_the_cache():
    data, scans = create_datamodule(0), create_scans()
    before, changed = fit_and_predict(data), data.split_plan.get_indices("test")[0]
    scans[changed] = scans[changed][:, ::-1].copy()
    after = fit_and_predict(create_datamodule(0, scans))
    assert not torch.allclose(after[0], before[0])
    assert torch.equal(after[1:], before[1:])


@pytest.mark.parametrize(
    ("fold", "options", "min_group_count"), [(None, {}, 8), (0, {"refit": False}, 8), (0, {}, 9)]
)
def test_all_training_samples_are_used_otherwise(monkeypatch, fold, options, min_group_count):
    monkeypatch.setattr(shared_features, "MIN_GROUP_COUNT", min_group_count)
    actual = get_buffers(create_datamodule(fold, **options))
    monkeypatch.setattr(shared_features, "MIN_SHARED_REGIONS", 1000)
    torch.testing.assert_close(actual, get_buffers(create_datamodule(fold, **options)))


def test_entry_is_computed_if_its_lock_is_not_released(monkeypatch):
    monkeypatch.setattr(shared_features, "TIMEOUT_SECONDS_PER_WINDOW", 1e-3)
    dataset, expected = create_datamodule(0).graphs("test"), {"values": torch.arange(3.0)}
    shared = SharedFeatures(dataset.samples, dataset.pipeline)

    def load_entry(compute):
        return shared.load_or_compute("nodes", dataset.windows, compute)

    with ThreadPoolExecutor(1) as pool:  # the second load starts while the first holds the lock
        actual = load_entry(lambda: pool.submit(load_entry, lambda: expected).result(30))
    torch.testing.assert_close(actual, expected)
