import os
from dataclasses import replace

import numpy as np
import pytest
import torch

from brain_decoding.data import descriptors, feature_fitting
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.data.windows import create_evenly_spaced_windows
from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.edges import Edges
from brain_decoding.features.embeddings import Embedding
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.readers.simulator import SimulationConfig, simulate_samples
from brain_decoding.storage import cache


@pytest.fixture
def list_entries(tmp_path, monkeypatch):
    monkeypatch.setenv("BRAIN_DECODING_CACHE", str(tmp_path))
    return lambda: sorted(tmp_path.rglob("*.npy"))


def create_store_and_windows(window=30, offset=0.0, edge_fraction=0.3, **embedding):
    samples = simulate_samples(SimulationConfig(subjects=2, regions=9, tasks=2, frames=50))
    values = samples.values.copy()
    values[3, 3] += offset
    samples = replace(samples, values=values)
    embedding = Embedding(**{"method": "node2vec", "dimensions": 4} | embedding)
    features = FeatureConfig(
        statistics="paper", edges=Edges(share=edge_fraction), embedding=embedding
    )
    windows = create_evenly_spaced_windows(samples, np.arange(4), window, 0.5)
    pipeline = FeaturePipeline(features.resolve_for("series"), "series")
    return descriptors.DescriptorStore(samples, windows, pipeline), windows


def compute_descriptors(**settings):
    return create_store_and_windows(**settings)[0].load_samples(np.arange(4))


def test_only_missing_entries_are_computed(list_entries):
    expected = compute_descriptors()
    deleted, *kept = list_entries()
    deleted.unlink()
    inodes = [path.stat().st_ino for path in kept]
    assert torch.equal(compute_descriptors(), expected)
    assert [path.stat().st_ino for path in kept] == inodes


@pytest.mark.parametrize(
    ("change", "new_entry_count"),
    [({"offset": 1.0}, 1), ({"window": 31}, 4), ({"edge_fraction": 0.5}, 4), ({"q": 2.0}, 4)],
)
def test_cache_key_covers_values_windows_and_settings(list_entries, change, new_entry_count):
    assert not torch.equal(compute_descriptors(), compute_descriptors(**change))
    assert len(list_entries()) == 4 + new_entry_count


@pytest.mark.parametrize("limits", [{}, {"MAX_MEMORY_BYTES": 0}, {"MIN_PARALLEL_SECONDS": 0}])
def test_batches_are_bitwise_identical_from_memory_disk_and_workers(
    list_entries, monkeypatch, limits
):
    expected = compute_descriptors()
    for path in list_entries():
        path.unlink()
    for name, value in limits.items():
        monkeypatch.setattr(descriptors, name, value)
    store, windows = create_store_and_windows()
    order = np.random.default_rng(0).integers(len(windows), size=40)
    assert torch.equal(torch.cat(list(store.iter_batches(windows[order], 3))), expected[order])


@pytest.mark.parametrize("replacement", [b"", bytes(64)], ids=["shortened", "zeroed"])
def test_damaged_entry_is_recomputed(list_entries, replacement):
    expected = compute_descriptors()
    contents = (path := list_entries()[0]).read_bytes()
    path.write_bytes(contents[:200] + replacement + contents[264:])
    assert torch.equal(compute_descriptors(), expected)
    assert path.read_bytes() == contents


@pytest.mark.parametrize("min_parallel_seconds", [0, 1000])
def test_unwritable_cache_gives_the_same_descriptors(
    list_entries, monkeypatch, min_parallel_seconds
):
    expected = compute_descriptors()
    monkeypatch.setenv("BRAIN_DECODING_CACHE", str(list_entries()[0] / "cache"))
    monkeypatch.setattr(descriptors, "MIN_PARALLEL_SECONDS", min_parallel_seconds)
    monkeypatch.setattr(descriptors, "MAX_MEMORY_BYTES", 0)
    store, windows = create_store_and_windows()
    store.precompute(np.arange(4))
    assert torch.equal(torch.cat(list(store.iter_batches(windows, 3))), expected)


def test_run_larger_than_the_cache_stays_within_the_limit(list_entries, monkeypatch):
    expected = compute_descriptors()
    entry_bytes = list_entries()[0].stat().st_size
    for path in list_entries():
        path.unlink()
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", int(2.5 * entry_bytes))
    monkeypatch.setattr(descriptors, "MAX_MEMORY_BYTES", 0)
    store, windows = create_store_and_windows()
    assert torch.equal(store.load_samples(np.arange(4)), expected)
    assert len(entries := list_entries()) == 2
    assert torch.equal(torch.cat(list(store.iter_batches(windows, 3))), expected)
    assert list_entries() == entries  # cyclic eviction would make every lookup a miss


def test_training_starts_before_all_descriptors_are_computed(list_entries, monkeypatch):
    monkeypatch.setattr(feature_fitting, "MAX_EXACT_SCALER_SAMPLES", 10)
    monkeypatch.setattr(feature_fitting, "SCALER_SUBSAMPLE_SIZE", 3)
    simulation, features = (
        SimulationConfig(subjects=10, regions=5),
        FeatureConfig(statistics="paper"),
    )
    data = BrainDataModule(simulation=simulation, features=features, batch_size=2)
    data.val_dataloader()
    batches = iter(data.train_dataloader())
    next(batches)
    assert len(list_entries()) <= 3 + 2
    list(batches)
    assert len(list_entries()) == len(data.split_plan.get_indices("train"))


def test_cache_evicts_least_recently_used_entries_not_in_use(list_entries, monkeypatch):
    def precompute(window):
        existing = set(list_entries())
        create_store_and_windows(window, method=None)[0].load_samples(np.arange(4))
        return set(list_entries()) - existing

    reused, stale = precompute(30), precompute(31)
    for timestamp, paths in enumerate((reused, stale), 1):
        for path in paths:
            os.utime(path, (timestamp, timestamp))
    assert not precompute(30)
    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", sum(p.stat().st_size for p in reused | stale))
    newest = precompute(32)
    assert set(list_entries()) == reused | newest

    monkeypatch.setattr(cache, "MAX_CACHE_BYTES", sum(p.stat().st_size for p in newest))
    for path in newest:
        os.utime(path, (0, 0))
    newest.pop().unlink()
    assert len(precompute(32)) == 1  # the store's other entries are neither evicted nor recomputed
    assert set(list_entries()) > newest
    assert not set(list_entries()) & reused
