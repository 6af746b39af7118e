import io

import numpy as np
import pytest
import torch

from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.features import pipeline as pipeline_module
from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.edges import Edges
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.readers.simulator import SimulationConfig

WINDOWS = torch.randn(3, 20, 6, generator=torch.Generator().manual_seed(0))
INPUT_NAMES = "series", "adjacency", "nodes"


def fail_if_called(*args):
    pytest.fail("An undeclared input was computed.")


@pytest.fixture(
    scope="module",
    params=[
        FeatureConfig("log_covariance", spectrum=True),
        FeatureConfig("tangent", Edges(share=0.5), statistics="paper", shuffle_graph=True),
    ],
)
def fitted_pipeline(request):
    """A pipeline with the run-length correction. Between them, the two have every buffer."""
    rng, labels = np.random.default_rng(0), np.arange(10) % 2
    scans = [rng.normal(size=(30 + 10 * label, 6)) for label in labels]
    options = {"features": request.param, "cached_windows": 2}
    return BrainDataModule.from_arrays(scans, labels, np.arange(10) // 2, **options).state.pipeline


def compute_inputs(pipeline, device="cpu"):
    has_descriptors = pipeline.config.has_descriptors
    descriptors = pipeline.compute_descriptors(WINDOWS).to(device) if has_descriptors else None
    return pipeline(WINDOWS.to(device), INPUT_NAMES, descriptors)


def test_round_trip_through_weights_only_file_is_bitwise_identical(fitted_pipeline):
    torch.save(fitted_pipeline.to_dict(), file := io.BytesIO())
    saved = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    restored = FeaturePipeline.from_dict(saved)
    assert restored.config == fitted_pipeline.config
    actual = compute_inputs(restored)
    assert list(actual) == list(INPUT_NAMES)
    torch.testing.assert_close(actual, compute_inputs(fitted_pipeline), rtol=0, atol=0)


def test_buffers_follow_the_module_to_a_device(fitted_pipeline):
    pipeline = FeaturePipeline.from_dict(fitted_pipeline.to_dict()).to("meta")
    buffers = dict(pipeline.named_buffers())
    assert list(buffers) == list(fitted_pipeline.state_dict())
    assert "connectivity_nuisance_directions" in buffers
    assert all(buffer.is_meta for buffer in buffers.values())
    assert all(tensor.is_meta for tensor in compute_inputs(pipeline, "meta").values())


def test_nodes_alone_need_no_edge_selection(monkeypatch):
    monkeypatch.setattr(pipeline_module, "select_edges", fail_if_called)
    pipeline = FeaturePipeline(FeatureConfig(edges=Edges(share=0.5)), "series")
    assert list(pipeline(WINDOWS, ["nodes"])) == ["nodes"]


def test_cached_descriptors_alone_need_no_connectivity(monkeypatch):
    monkeypatch.setattr(FeaturePipeline, "compute_connectivity", fail_if_called)
    pipeline = FeaturePipeline(FeatureConfig(rows=False, statistics="paper"), "series")
    pipeline.set_buffers(descriptor_mean=torch.ones(9), descriptor_scale=torch.full((9,), 0.5))
    descriptors = torch.randn(3, 6, 9)
    assert torch.equal(pipeline(WINDOWS, ["nodes"], descriptors)["nodes"], (descriptors - 1) / 2)


def test_series_alone_needs_no_connectivity_descriptors_or_fitting(monkeypatch):
    for method in ("compute_connectivity", "compute_descriptors"):
        monkeypatch.setattr(FeaturePipeline, method, fail_if_called)
    simulation = SimulationConfig(subjects=5, regions=6, tasks=2, frames=30)
    features = FeatureConfig("tangent", statistics="paper")
    data = BrainDataModule(simulation=simulation, features=features)
    data.input_names = ("series",)
    assert list(next(iter(data.train_dataloader())).inputs) == ["series"]
    assert not data.state.pipeline.state_dict()
    batch = next(iter(data.test_dataloader()))
    window = data.samples.get_values(batch.sample_indices[0])[: data.node_features]
    expected = (window - window.mean(axis=0)) / window.std(axis=0)
    np.testing.assert_allclose(batch.inputs["series"][0], expected, atol=1e-5)
