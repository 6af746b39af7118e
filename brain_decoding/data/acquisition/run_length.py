"""Fit the run-length correction for runs that a pipeline may have denoised.

Detrending and confound regression remove more variance from a short run than from a long one,
above all at low frequencies, so even windows of one length differ. Without the pipeline's
regressors that cannot be matched, so the features are made insensitive to further denoising.
"""

from collections.abc import Iterator
from functools import partial, reduce

import numpy as np
import torch
from torch import Tensor

from brain_decoding.core.samples import SampleSet
from brain_decoding.data.shared_features import SharedFeatures
from brain_decoding.data.window_batches import iter_window_batches
from brain_decoding.data.windows import Windows, create_evenly_spaced_windows, draw_windows
from brain_decoding.features.band_powers import fit_band_powers
from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.connectivity import standardize
from brain_decoding.features.pipeline import CORRELATION_ESTIMATORS, EMBEDDED_PART, FeaturePipeline
from brain_decoding.features.spectrum import build_cosine_basis, flatten_spectrum
from brain_decoding.features.threads import iter_in_threads, limit_threads

HIGH_PASS_CUTOFFS = (0.25, 0.5, 1, 2)
"""In cycles per window."""
FRAMES_PER_CONFOUND = 8
PATTERN_COUNT, MIN_PATTERN_REGIONS = 3, 40
"""In a smaller atlas, the measured shifts suffice, and the leading patterns hold much signal."""
SLOW_FREQUENCY_COUNT = 16
MIN_FEATURES_PER_DIRECTION = 16
WINDOW_STEP = 0.5
MAX_WINDOW_LENGTH = 5000
"""The filters are (frames, frames) matrices."""
MAX_WINDOWS = 1024
MAX_WINDOWS_WITH_STATISTICS = 256
MAX_SERIES_VALUES = 2**23
VALUES_PER_BATCH = 2**17
MIN_RELATIVE_SINGULAR_VALUE = 1e-3
REFERENCE_COSINES, MIN_DRIFT_RATIO = slice(3, 12), 0.5
MAX_DRIFT_RUNS, MAX_DRIFT_REGIONS = 16, 500


def retains_drift(samples: SampleSet, indices: np.ndarray) -> bool:
    """Return whether every class's runs look undenoised: their slowest cosine kept its power.

    Detrending, filtering and motion regression all remove most of it.
    """
    run_indices, labels = samples.views[indices, 0], samples.get_strata(indices)
    regions = slice(None, None, -(-samples.space.size // MAX_DRIFT_REGIONS))
    for label in np.unique(labels):
        powers = torch.zeros(REFERENCE_COSINES.stop)
        for run_index in np.unique(run_indices[labels == label])[:MAX_DRIFT_RUNS]:
            values = standardize(
                torch.from_numpy(samples.get_run_values(run_index))[None, :, regions]
            )
            basis = build_cosine_basis(values.shape[1], len(powers))
            powers[: len(basis)] += (basis @ values[0]).square().mean(dim=1)
        if powers[0] < MIN_DRIFT_RATIO * powers[REFERENCE_COSINES].mean():
            return False
    return True


def fit_nuisance_directions(
    samples: SampleSet, indices: np.ndarray, window: int, pipeline: FeaturePipeline
) -> None:
    """Store in `pipeline` the directions in which further denoising shifts the mean features.

    Args:
        samples: The data.
        indices: The labelled training samples.
        window: Frames per window.
        pipeline: A pipeline whose other buffers are fitted.
    """
    rng = np.random.default_rng(0)
    windows, weights = _select_windows(samples, indices, window, pipeline, rng)
    compute_means = partial(_compute_means, samples, windows, weights, pipeline, rng)
    part_means = SharedFeatures(samples, pipeline).load_or_compute(
        "denoised", windows, compute_means, len(indices)
    )
    if pipeline.config.connectivity in CORRELATION_ESTIMATORS:
        # Denoising also changes the correlations' sampling variance, which a network can use.
        mean = part_means["connectivity"][0].clone()
        distance = (part_means.pop("square") - mean.square().sum()).clamp(min=0).sqrt()
        pipeline.set_buffers(connectivity_mean=mean, connectivity_distance=distance)
    for part, means in part_means.items():
        with limit_threads(1):  # so that folds can share what depends on the directions
            shifts = _list_shifts(part, means.view(len(means), samples.space.size, -1)).flatten(1)
            _, strengths, directions = torch.linalg.svd(shifts, full_matrices=False)
            directions = directions[strengths > MIN_RELATIVE_SINGULAR_VALUE * strengths[0]]
            # A tiny atlas would otherwise lose all its features.
            directions = directions[: means.shape[1] // MIN_FEATURES_PER_DIRECTION]
            pipeline.register_buffer(f"{part}_nuisance_directions", directions.clone())
            pipeline.register_buffer(f"{part}_nuisance_mean", directions @ means[0])


def fit_descriptor_correction(
    samples: SampleSet, indices: np.ndarray, window: int, pipeline: FeaturePipeline
) -> None:
    """Store in `pipeline` the corrections that precede statistics and embeddings.

    Both are non-linear, so nuisance directions cannot correct them afterwards.
    """
    if pipeline.config.statistics:
        pipeline.set_buffers(flattens_regions=torch.tensor(True))
    if not pipeline.config.embedding.method:
        return
    graph_pipeline = FeaturePipeline(FeatureConfig(pipeline.config.connectivity), pipeline.kind)
    fit_nuisance_directions(samples, indices, window, graph_pipeline)
    for name, tensor in graph_pipeline.named_buffers():
        pipeline.register_buffer(name.replace("connectivity", EMBEDDED_PART), tensor)


def fit_series_correction(
    samples: SampleSet, indices: np.ndarray, window: int, pipeline: FeaturePipeline
) -> None:
    """Store in `pipeline` the band powers that every window of `series` is given."""
    windows = create_evenly_spaced_windows(samples, indices, window, WINDOW_STEP)
    count = int(np.clip(MAX_SERIES_VALUES // (window * samples.space.size), 1, MAX_WINDOWS))
    drawn = windows[draw_windows(windows, count, np.random.default_rng(0))]
    [(_, signals)] = next(iter_window_batches(samples, drawn, count))
    components, powers = fit_band_powers(flatten_spectrum(signals))
    pipeline.set_buffers(band_components=components, band_powers=powers)


def _select_windows(
    samples: SampleSet,
    indices: np.ndarray,
    window: int,
    pipeline: FeaturePipeline,
    rng: np.random.Generator,
) -> tuple[Windows, Tensor]:
    """Return the windows of a subsample, and their weights, which sum to 1."""
    max_windows = MAX_WINDOWS_WITH_STATISTICS if pipeline.config.statistics else MAX_WINDOWS
    window_count = len(create_evenly_spaced_windows(samples, indices, window, WINDOW_STEP))
    sample_count = max(2, len(indices) * max_windows // window_count)
    subsample = rng.permutation(indices)[:sample_count]
    windows = create_evenly_spaced_windows(samples, np.sort(subsample), window, WINDOW_STEP)
    sample_starts = np.split(windows.starts, np.flatnonzero(np.diff(windows.sample_indices)) + 1)
    frames = np.array([_count_effective_frames(starts, window) for starts in sample_starts])
    counts = list(map(len, sample_starts))
    return windows, torch.from_numpy(np.repeat(frames / frames.sum() / counts, counts)).float()


def _compute_means(
    samples: SampleSet,
    windows: Windows,
    weights: Tensor,
    pipeline: FeaturePipeline,
    rng: np.random.Generator,
) -> dict[str, Tensor]:
    """Return each part's mean, (denoising variants, features), and correlations' mean `square`."""
    region_count, window = samples.space.size, int(windows.lengths[0])
    row_count = window if pipeline.has_linear_correction else max(window, region_count)
    batch_size = max(1, VALUES_PER_BATCH // (region_count * row_count))

    confound_shape = window, max(1, window // FRAMES_PER_CONFOUND)

    def iter_batches() -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        segments = iter_window_batches(samples, windows, batch_size)
        for [(_, signals)], batch_weights in zip(segments, weights.split(batch_size), strict=True):
            noise = rng.standard_normal((len(signals), *confound_shape), np.float32)
            yield signals, torch.from_numpy(noise), batch_weights

    def sum_batch(batch: tuple[Tensor, Tensor, Tensor]) -> dict[str, Tensor]:
        signals, noise, batch_weights = batch
        variants = list(_iter_denoised_variants(signals, noise))
        sums = pipeline.sum_uncorrected_parts(torch.cat(variants), batch_weights)
        sums = {part: values.flatten(1) for part, values in sums.items()}
        if pipeline.config.connectivity in CORRELATION_ESTIMATORS:
            matrices = pipeline.compute_connectivity(variants[0])
            sums["square"] = batch_weights @ matrices.square().sum(dim=(1, 2))
        return sums

    batches = iter_in_threads(sum_batch, iter_batches())
    return reduce(lambda total, sums: {x: total[x].add_(sums[x]) for x in total}, batches)


def _count_effective_frames(starts: np.ndarray, window: int) -> float:
    """Return a sample's weight: the frames that its windows cover, allowing for their overlap.

    The directions then hold as much of a short sample's noise as of a long one's. Any difference
    would separate the training samples' classes, and not those of new samples.
    """
    overlaps = (window - abs(starts[:, None] - starts)).clip(min=0)
    return float((len(starts) * window) ** 2 / overlaps.sum())


def _list_shifts(part: str, means: Tensor) -> Tensor:
    """Return changes of a part that approximately span any denoising's, (shifts, regions, columns).

    The measured shifts alone do not: their sampling error grows with the atlas, and a pipeline
    changes each network by its own amount. Their components in the mean's basis cover both.

    Args:
        part: The name of the part.
        means: As from `_compute_means`, (denoising variants, regions, columns).
    """
    mean, shifts = means[0], means[1:] - means[0]
    if part == "spectrum":
        tilts = _apply_smooth_gains(mean)
        shifts = torch.cat([shifts, tilts * shifts.norm() / tilts.norm().clamp(min=1e-30)])
    if part == "descriptors" or len(mean) < MIN_PATTERN_REGIONS:
        return shifts
    patterns = torch.linalg.svd(mean, full_matrices=False).U
    if part == "connectivity":  # single patterns stay, as a class can be one network's strength
        components = patterns * (patterns * (shifts @ patterns)).sum(dim=1)[:, None] @ patterns.T
    else:
        leading = patterns.T[:PATTERN_COUNT]
        by_pattern = (leading[:, :, None] * (leading @ shifts)[:, :, None]).flatten(0, 1)
        # Regressors and filters change the slow frequencies' common amplitude in any shape.
        frequencies = torch.eye(mean.shape[1])[:SLOW_FREQUENCY_COUNT, None] * shifts.norm()
        components = torch.cat([by_pattern, patterns[:, :1] * frequencies])
    return torch.cat([shifts, components * (mean != 0)])  # a diagonal or region of zeros stays so


def _apply_smooth_gains(spectrum: Tensor) -> Tensor:
    """Multiply a spectrum (regions, frequencies) by gains too smooth to affect a task's peak.

    After a band-pass filter, the denoised variants alone miss how much the remaining bands rise.
    """
    frequency_count = spectrum.shape[1]
    cosines = build_cosine_basis(frequency_count)[: np.clip(frequency_count // 8 - 1, 2, 7)]
    gains = torch.cat([torch.full((1, frequency_count), frequency_count**-0.5), cosines])
    return gains[:, None] * spectrum


def _iter_denoised_variants(windows: Tensor, noise: Tensor) -> Iterator[Tensor]:
    """Yield windows (batch, frames, regions) centered, high-passed, and less confounds `noise`."""
    frame_count = windows.shape[1]
    windows = windows - windows[:, :1]  # leaves a constant region exactly zero
    yield (windows := windows - windows.mean(dim=1, keepdim=True))
    cycles, cosines = torch.arange(1, frame_count) / 2, build_cosine_basis(frame_count)
    for cutoff in HIGH_PASS_CUTOFFS:
        yield cosines.T * (cycles**2 / (cycles**2 + cutoff**2)) @ (cosines @ windows)
    for confounds in (noise, noise.cumsum(dim=1)):
        basis = torch.linalg.qr(confounds - confounds.mean(dim=1, keepdim=True)).Q
        yield windows - basis @ (basis.mT @ windows)
