"""The acquisition control: what each run would be if it held no information about the label."""

from dataclasses import replace

import numpy as np

from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.data.acquisition.frames import get_acquired_frames, regress_confounds
from brain_decoding.data.acquisition.noise_level import NoiseMeter, resample_matrix
from brain_decoding.readers.resampling import resample_samples
from brain_decoding.storage.rows import RowWriter

TIME_CONSTANT_SECONDS = 3.0
DEFAULT_REPETITION_TIME = 2.0
WHITE_NOISE_STDS = (0.1, 1.5)
"""In alternate regions: smooth ones reveal censoring, and noisy ones reveal resampling."""
NETWORK_COUNT = 4
ASSUMED_CONFOUND_COUNT = 6
MIN_FRAMES_PER_CONFOUND = 4


def simulate_acquisition(samples: SampleSet, rng: np.random.Generator) -> SampleSet:
    """Replace every run by one random process, which passes through that run's acquisition."""
    writer, region_count = RowWriter(), samples.space.size
    loadings = rng.normal(0.2, 0.4, (NETWORK_COUNT, region_count))
    if samples.kind == "connectivity":
        matrices = list(map(samples.get_run_values, range(len(samples.runs))))
        meter = NoiseMeter.from_matrices(matrices)
    for index, run in enumerate(samples.runs):
        if samples.kind == "series":
            values = _simulate_series(run, loadings, rng)
        elif samples.kind == "activation":
            values = rng.standard_normal((1, region_count))
        else:
            variance = meter.find_variance(meter.mean_matrix, meter.measure(matrices[index]), rng)
            values = resample_matrix(meter.mean_matrix, variance, rng)
            values[run.missing_regions] = 0
            np.fill_diagonal(values, 0)
        values[:, run.missing_regions] = 0
        writer.append(values)
    kept = (
        "source",
        "metadata",
        "kind",
        "space",
        "measure",
        "is_detrended",
        "has_inferred_groups",
        "is_regression",
    )
    surrogates = SampleSet.from_runs(
        samples.runs,
        writer.to_array().reshape(-1, region_count),
        samples.views,
        **{name: getattr(samples, name) for name in kept},
    )
    if samples.repetition_times is None:
        return replace(surrogates, repetition_times=None)
    return resample_samples(surrogates, samples.repetition_time)


def _simulate_series(run: Run, loadings: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return correlated AR(1) signals plus white noise, censored and denoised like `run`."""
    from scipy.signal import lfilter

    frames, region_count = get_acquired_frames(run), loadings.shape[1]
    decay = np.exp(-(run.repetition_time or DEFAULT_REPETITION_TIME) / TIME_CONSTANT_SECONDS)
    innovations = rng.standard_normal((frames[-1] + 1, region_count))
    innovations += rng.standard_normal((len(innovations), NETWORK_COUNT)) @ loadings
    innovations[1:] *= np.sqrt(1 - decay**2)
    values = lfilter([1], [1, -decay], innovations, axis=0)[frames]
    values += np.resize(WHITE_NOISE_STDS, region_count) * rng.standard_normal(values.shape)
    confounds = run.confounds
    if confounds is None:  # a pipeline may have regressed out motion
        count = min(ASSUMED_CONFOUND_COUNT, len(frames) // MIN_FRAMES_PER_CONFOUND)
        confounds = rng.standard_normal((len(frames), count)).cumsum(axis=0)
    return regress_confounds(values, frames, confounds, run.cosine_count)
