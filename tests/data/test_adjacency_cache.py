import numpy as np
import pytest
import torch

from brain_decoding.data import adjacency_cache
from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.edges import Edges


@pytest.mark.parametrize("max_bytes", [0, 2**28])
def test_cached_adjacency_equals_computed_adjacency_in_any_order(monkeypatch, max_bytes):
    monkeypatch.setattr(adjacency_cache, "MIN_REGION_COUNT", 0)
    monkeypatch.setattr(adjacency_cache, "MAX_MEMORY_BYTES", max_bytes)
    rng, labels = np.random.default_rng(0), np.arange(10) % 2
    scans = [rng.normal(size=(30 + 10 * label, 12)) for label in labels]
    features = FeatureConfig("fisher_z", Edges("nearest", nearest=2), False, "paper")
    data = BrainDataModule.from_arrays(scans, labels, np.arange(10) // 2, features=features)
    dataset = data.graphs("train")
    order = rng.permutation(len(dataset))
    expected = next(dataset.with_inputs("adjacency").iter_batches(len(order))).inputs["adjacency"]
    first = torch.cat([batch.inputs["adjacency"] for batch in dataset.iter_batches(3)])
    torch.testing.assert_close(first, expected)
    if max_bytes:
        monkeypatch.setattr(dataset.pipeline, "compute_connectivity", pytest.fail)
    second = next(dataset.iter_batches(len(order), order=order)).inputs["adjacency"]
    assert torch.equal(second, first[order])
