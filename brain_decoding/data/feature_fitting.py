"""Fit the buffers of a `FeaturePipeline` on training windows."""

import logging
from functools import reduce

import numpy as np
import torch

from brain_decoding.core.samples import SampleSet
from brain_decoding.data.acquisition.association import TrainingLabels
from brain_decoding.data.acquisition.carryover import count_carryover_frames, has_fixed_order
from brain_decoding.data.acquisition.run_length import retains_drift
from brain_decoding.data.baselines import fit_baseline
from brain_decoding.data.config import DataConfig
from brain_decoding.data.dataset import WindowDataset
from brain_decoding.data.shared_features import SharedFeatures
from brain_decoding.data.window_batches import Segment, iter_window_batches
from brain_decoding.data.windows import create_disjoint_windows, draw_windows
from brain_decoding.errors import require
from brain_decoding.features.activation import COSINE_COUNT, DENSE_COSINE_COUNT
from brain_decoding.features.connectivity import tangent_reference
from brain_decoding.features.spectrum import build_frequency_grid
from brain_decoding.features.statistics import statistic_names
from brain_decoding.features.threads import iter_in_threads, limit_threads
from brain_decoding.features.whitening import compute_partial_whitening
from brain_decoding.readers.options import split_option_list

log = logging.getLogger(__name__)

MAX_REFERENCE_WINDOWS = 256
"""A mean needs no more, and each costs several eigendecompositions."""
MAX_EXACT_SCALER_SAMPLES, SCALER_SUBSAMPLE_SIZE = 1000, 256
"""With a scaler from a subsample, training starts before all descriptors are computed."""
BATCH_SIZE, MAX_BATCH_VALUES = 32, 2**21


def fit_activation(
    samples: SampleSet,
    training: TrainingLabels,
    window: int | None,
    config: DataConfig,
    has_length_effects: bool,
) -> dict[str, torch.Tensor]:
    """Return the pipeline's buffers for the activation features.

    Args:
        samples: The data.
        training: The labelled training samples.
        window: Frames per window.
        config: The data options.
        has_length_effects: Whether a pipeline's denoising, if there was any, differs by class.
    """
    indices = training.indices
    allows_order = "block_order" in split_option_list(config.allow_confounds)
    buffers = fit_baseline(samples, training, window, allows_order)
    cosine_count = DENSE_COSINE_COUNT if samples.space.is_dense else COSINE_COUNT
    cosine_count = min(cosine_count, window or int(samples.lengths[indices].max()))
    is_fixed = not allows_order and has_fixed_order(samples, indices)
    carryover_count = (
        count_carryover_frames(samples, indices, window, config.read) if is_fixed else 0
    )
    has_matched_denoising = "trend_degree" in buffers and (
        not has_length_effects or retains_drift(samples, indices)
    )
    return buffers | {
        "activation_cosines": torch.arange(cosine_count),
        "carryover_frames": torch.arange(carryover_count),
        "has_matched_denoising": torch.tensor(has_matched_denoising),
        # Noise varies along a run, so under one order it differs by class as well.
        "has_matched_noise": torch.tensor(has_matched_denoising and not is_fixed),
    }


def fit_pipeline(dataset: WindowDataset) -> None:
    """Fit the whitening, scaler and feature selection that `dataset.pipeline` needs."""
    pipeline, config = dataset.pipeline, dataset.pipeline.config
    if config.connectivity == "tangent":
        count = min(len(dataset), MAX_REFERENCE_WINDOWS)
        windows = dataset.windows[draw_windows(dataset.windows, count, np.random.default_rng(0))]
        covariances = [
            pipeline.compute_shrunk_covariances(signals)
            for segments in iter_window_batches(dataset.samples, windows, BATCH_SIZE)
            for _, signals in segments
        ]
        whitening = tangent_reference(covariances, tolerance=1e-3)
        pipeline.set_buffers(tangent_whitening=whitening)
    if config.connectivity == "log_covariance" or config.spectrum:
        _fit_partial_whitening(dataset)
    if dataset.descriptors:
        indices = np.unique(dataset.windows.sample_indices)
        count = SCALER_SUBSAMPLE_SIZE if len(indices) > MAX_EXACT_SCALER_SAMPLES else len(indices)
        subsample = np.sort(np.random.default_rng(0).permutation(indices)[:count])
        std, mean = torch.std_mean(dataset.descriptors.load_samples(subsample), dim=(0, 1))
        # The variance of a z-scored series is 1 up to rounding, which must not become a feature.
        scale = torch.where(std > 1e-4 * mean.abs(), 1 / std, 0)
        pipeline.set_buffers(descriptor_mean=mean, descriptor_scale=scale)
        if config.select:
            _select_statistics(dataset, dataset.descriptors.load_samples(indices), config.select)


def _fit_partial_whitening(dataset: WindowDataset) -> None:
    pipeline, config, samples = dataset.pipeline, dataset.pipeline.config, dataset.samples
    length = int(dataset.windows.lengths.min())
    # Every frame counts once. If a short sample's frames counted more, they would be whitened more
    # than a long one's, and the model would learn a difference that new samples lack.
    windows = create_disjoint_windows(samples, np.unique(dataset.windows.sample_indices), length)
    windows = windows[windows.lengths.argsort(kind="stable")]

    batch_size = int(np.clip(MAX_BATCH_VALUES // (length * samples.space.size), 1, BATCH_SIZE))

    def sum_batch(segments: list[Segment]) -> torch.Tensor:
        return reduce(torch.add, (pipeline.compute_scatter_matrix(x) for _, x in segments))

    def sum_batches() -> dict[str, torch.Tensor]:
        sums = iter_in_threads(sum_batch, iter_window_batches(samples, windows, batch_size))
        return {"total": reduce(torch.add, sums)}

    shared = SharedFeatures(samples, pipeline)
    total = shared.load_or_compute("scatter", windows, sum_batches)["total"]
    with limit_threads(1):  # so that folds can share what depends on the whitening
        mean, strengths = total / total.diagonal().mean(), config.whitening
        if config.connectivity == "log_covariance":
            whitening = compute_partial_whitening(mean, strengths.covariance)
            pipeline.set_buffers(covariance_whitening=whitening)
        if config.spectrum:
            whitening = compute_partial_whitening(mean, strengths.spectrum)
            frequencies = build_frequency_grid(length)
            pipeline.set_buffers(spectrum_whitening=whitening, frequencies=frequencies)


def _select_statistics(dataset: WindowDataset, descriptors: torch.Tensor, fdr: float) -> None:
    """Zero the scale of each statistic in each region where it is not relevant to the target."""
    from brain_decoding.features.selection import select_relevant

    pipeline = dataset.pipeline
    mean, scale = map(pipeline.get_buffer, ("descriptor_mean", "descriptor_scale"))
    statistic_count = len(statistic_names(pipeline.config.calculators))
    # The tests assume independent observations, so each sample gives one, and not each window.
    indices = dataset.windows.sample_indices
    _, first, counts = np.unique(indices, return_index=True, return_counts=True)
    scaled = ((descriptors - mean) * scale)[..., :statistic_count].flatten(1)
    means = torch.segment_reduce(scaled, "mean", lengths=torch.from_numpy(counts))
    is_known = dataset.target_spec.is_known(targets := dataset.targets[first])
    is_relevant = select_relevant(means[is_known], targets[is_known], fdr)
    scale = scale.repeat(dataset.samples.space.size, 1)
    scale[:, :statistic_count] *= is_relevant.view(-1, statistic_count)
    pipeline.set_buffers(descriptor_scale=scale)
    require(
        scale.any() or pipeline.config.rows,
        f"`data.features.select` {fdr} keeps no feature at all. Increase it, or set it to null.",
    )
    log.info("FRESH kept %d of %d region statistics.", is_relevant.sum(), len(is_relevant))
