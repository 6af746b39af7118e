import numpy as np
import pytest
import torch
from scipy.fft import dct, idct
from scipy.signal import detrend

from brain_decoding.data.datamodule import BrainDataModule
from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.edges import Edges
from brain_decoding.features.embeddings import Embedding, embed
from brain_decoding.features.pipeline import FeaturePipeline

FEATURES = FeatureConfig(
    "fisher_z", Edges("nearest", nearest=3), False, "paper", embedding=Embedding("netmf")
)
WINDOWS = torch.randn(3, 20, 12, generator=torch.Generator().manual_seed(0))


def fit_pipeline(is_denoised, seed=0):
    rng, labels = np.random.default_rng(seed), np.arange(10) % 2
    scans = [rng.normal(size=(30 + 10 * label, 12)) for label in labels]
    scans = [detrend(scan, axis=0) for scan in scans] if is_denoised else scans
    options = {"features": FEATURES, "cached_windows": 1}
    return BrainDataModule.from_arrays(scans, labels, np.arange(10) // 2, **options).state.pipeline


@pytest.fixture(scope="module")
def pipeline():
    """Fitted on denoised runs, restored from its saved form and copied as for a worker process."""
    return FeaturePipeline.from_dict(fit_pipeline(True).to_dict()).copy_for_descriptors()


def test_embedding_is_that_of_the_corrected_graph(pipeline):
    buffers = {
        name.replace("embedded_graph", "connectivity"): tensor
        for name, tensor in pipeline.named_buffers()
    }
    reference = FeaturePipeline(FEATURES, "series")
    uncorrected = reference(WINDOWS, ["adjacency"])["adjacency"]
    reference.set_buffers(**buffers)
    corrected = reference(WINDOWS, ["adjacency"])["adjacency"]
    assert not torch.allclose(corrected, uncorrected, atol=0.01)
    expected = embed(corrected, FEATURES.embedding)
    torch.testing.assert_close(pipeline.compute_descriptors(WINDOWS)[..., 9:], expected)


def test_statistics_ignore_each_regions_amplitude_spectrum(pipeline):
    gains = np.random.default_rng(0).uniform(0.2, 2, WINDOWS.shape)
    filtered = torch.from_numpy(idct(dct(WINDOWS.numpy(), axis=1) * gains, axis=1)).float()
    actual, expected = (pipeline.compute_descriptors(x)[..., :9] for x in (filtered, WINDOWS))
    torch.testing.assert_close(actual, expected)
    # The amplitudes determine cid_ce, the variance and the standard deviation.
    expected_std = torch.tensor([1.0, 1, 1, 0, 1, 0, 0, 1, 1]).expand(3, -1)
    torch.testing.assert_close(actual.std(dim=1, correction=0), expected_std)


def test_cache_key_depends_on_training_samples_only_if_they_were_denoised(pipeline):
    assert pipeline.describe_descriptors() != fit_pipeline(True, seed=1).describe_descriptors()
    assert len({fit_pipeline(False, seed).describe_descriptors() for seed in (0, 1)}) == 1
