"""The simulator's event schedules, haemodynamic responses and noise."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

BASELINE = 100.0
DRIFT_COSINE_COUNT = 3
NETWORK_TIME_CONSTANT, LOCAL_TIME_CONSTANT = 3.2, 1.5
"""Seconds in which the autocorrelation of each noise component falls to 1 / e."""
NOISE_AMPLITUDE = 0.7
"""Of each of those two components, so that their sum has about unit variance."""


class Schedule(NamedTuple):
    """A run's events: onsets in seconds, their common duration, and condition indices."""

    onsets: np.ndarray
    duration: float
    conditions: np.ndarray


def build_latin_square(size: int) -> np.ndarray:
    """Return Williams's design, in whose rows each value follows each other equally often."""
    steps = np.arange(size)
    first_row = np.where(steps % 2, (steps + 1) // 2, -(steps // 2))
    square = (first_row + steps[:, None]) % size
    return np.vstack([square, square[:, ::-1]]) if size % 2 else square


def compute_responses(schedule: Schedule, times: np.ndarray, time_scale: float) -> np.ndarray:
    """Return each event's double-gamma response with a peak of 1, (frames, events).

    `time_scale` stretches the response, so that it differs from the one that a GLM assumes.
    """
    from scipy.special import gammainc

    def compute_response(lags: np.ndarray) -> np.ndarray:
        limits = np.maximum([lags, lags - schedule.duration], 0) / time_scale
        upper, lower = gammainc(6, limits) - gammainc(16, limits) / 6
        return upper - lower

    peak = compute_response(np.linspace(0, 20, 201)).max()
    return compute_response(times[:, None] - schedule.onsets) / peak


def filter_ar1(innovations: np.ndarray, coefficient: float) -> np.ndarray:
    """Turn white noise into stationary autoregressive noise of the same variance, in place."""
    for previous, current in pairwise(innovations):
        current *= (1 - coefficient**2) ** 0.5
        current += coefficient * previous
    return innovations


def compute_background(
    rng: np.random.Generator, local_noise: np.ndarray, networks: np.ndarray, repetition_time: float
) -> np.ndarray:
    """Return a run without a task: baseline, drift, and autocorrelated network and local noise.

    Args:
        rng: The random number generator.
        local_noise: Temporally white noise of unit variance, (frames, features). It is overwritten.
        networks: The spatial maps of spontaneous activity, (networks, features).
        repetition_time: Seconds per frame.
    """
    frame_count, feature_count = local_noise.shape
    series = filter_ar1(local_noise, float(np.exp(-repetition_time / LOCAL_TIME_CONSTANT)))
    activity = rng.normal(size=(frame_count, len(networks)))
    activity = filter_ar1(activity, np.exp(-repetition_time / NETWORK_TIME_CONSTANT))
    frequencies = np.arange(DRIFT_COSINE_COUNT + 1)
    cosines = np.cos(np.pi * np.outer(np.linspace(0, 1, frame_count), frequencies))
    drift_weights = rng.normal(size=(len(frequencies), feature_count))
    courses = np.hstack([activity / len(networks) ** 0.5, cosines / np.maximum(frequencies, 1)])
    series += courses.astype(np.float32) @ np.vstack([networks, drift_weights], dtype=np.float32)
    series *= NOISE_AMPLITUDE
    series += BASELINE
    return series
