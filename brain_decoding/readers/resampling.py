"""Resample series to one repetition time, so that a window always spans the same duration."""

import logging
from dataclasses import replace
from fractions import Fraction

import numpy as np

from brain_decoding.core.samples import SampleSet

log = logging.getLogger(__name__)

RELATIVE_TOLERANCE = 0.02


def needs_resampling(repetition_times: np.ndarray, target: float) -> np.ndarray:
    """Return whether each repetition time is known, and differs from `target`."""
    return np.abs(repetition_times / target - 1) > RELATIVE_TOLERANCE


def resample_samples(samples: SampleSet, target: float | None) -> SampleSet:
    """Resample to `target` seconds per frame. Samples of unknown repetition time are unchanged."""
    times = samples.repetition_times
    if target is None or times is None or not (differs := needs_resampling(times, target)).any():
        return samples
    log.info("Resampling %d samples to a repetition time of %g s.", differs.sum(), target)
    notes = [f"resampled from {time:g} s to {target:g} s per frame" for time in times]
    return replace(
        samples.map_samples(
            lambda i, values: resample_series(values, times[i], target) if differs[i] else values
        ),
        repetition_times=np.where(differs, target, times),
        notes=np.where(differs, notes, ""),
    )


def resample_series(values: np.ndarray, repetition_time: float, target: float) -> np.ndarray:
    """Resample (frames, regions) to `target` seconds per frame, with an anti-aliasing filter."""
    from scipy.signal import resample_poly

    ratio = max(Fraction(repetition_time / target).limit_denominator(100), Fraction(1, 100))
    # Centered, or the filter's ripple would turn raw BOLD's large mean into a shared signal.
    mean = values.mean(axis=0, dtype=np.float64)
    centered = np.where(np.ptp(values, axis=0) == 0, 0, values - mean)
    resampled = resample_poly(centered, ratio.numerator, ratio.denominator, padtype="symmetric")
    return (resampled[: int((len(values) - 1) * ratio) + 1] + mean).astype(np.float32)
