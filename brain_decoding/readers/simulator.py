"""Simulated fMRI, for trying the program and for tests with a known ground truth."""

import numpy as np

from brain_decoding.core.provenance import DataSource
from brain_decoding.core.samples import SampleSet
from brain_decoding.readers.collector import collect_scans
from brain_decoding.readers.scan import Scan
from brain_decoding.readers.simulator_activation import NETWORK_COUNT, simulate_activation
from brain_decoding.readers.simulator_config import HCP_RUN_LENGTHS, SimulationConfig
from brain_decoding.readers.simulator_trait import generate_trait_runs

SOURCE = DataSource("simulated", is_from_simulator=True)
REPETITION_TIME = 0.72
BURN_IN_FRAMES = 48
"""Dropped from each run's start, so that noise and response are stationary."""


def simulate_samples(config: SimulationConfig) -> SampleSet:
    """Generate the samples of `config.design`."""
    if config.design == "trait":
        rows, scans = zip(*generate_trait_runs(config), strict=True)
        return collect_scans(SOURCE, rows, scans, "series")
    return _simulate_tasks(config) if config.design == "runs" else simulate_activation(config)


def _simulate_tasks(config: SimulationConfig) -> SampleSet:
    """Generate one sample per task and subject.

    Regions belong to networks, whose slow spontaneous activity is mixed differently in each
    subject. A task drives its own spatial pattern in blocks, through a haemodynamic response, with
    subject-specific amplitude and deviations. Block timing is random, so it is uninformative.
    """
    rng, region_count = np.random.default_rng(config.seed), config.regions
    networks = np.arange(region_count) * min(NETWORK_COUNT, region_count) // region_count
    membership = np.eye(NETWORK_COUNT)[:, networks]
    patterns = 0.8 * rng.normal(size=(config.tasks, NETWORK_COUNT)) @ membership
    patterns += 0.6 * rng.normal(size=patterns.shape)
    patterns /= np.sqrt((patterns**2).mean(axis=1, keepdims=True))
    rows, scans = [], []
    for subject_index in range(config.subjects):
        subject = f"simulated-{config.seed}-{subject_index:03d}"
        coupling = np.eye(NETWORK_COUNT) + 0.15 + 0.25 * rng.normal(size=(NETWORK_COUNT,) * 2)
        mixing = coupling @ (membership + 0.2 * rng.normal(size=membership.shape))
        for task, pattern in enumerate(patterns):
            run_length = config.frames or HCP_RUN_LENGTHS[task % len(HCP_RUN_LENGTHS)]
            frame_count = run_length + BURN_IN_FRAMES
            activation = rng.lognormal(0, 0.35) * (pattern + 0.6 * rng.normal(size=region_count))
            series = (
                0.7 * _draw_ar1_noise(rng, (frame_count, NETWORK_COUNT), 0.8) @ mixing
                + 0.7 * _draw_ar1_noise(rng, (frame_count, region_count), 0.4)
                + config.signal * np.outer(_draw_block_response(rng, frame_count), activation)
            )
            label, values = f"task_{task + 1}", series[BURN_IN_FRAMES:].astype(np.float32)
            rows.append({"path": f"{subject}/{label}", "subject": subject, "label": label})
            scans.append(
                Scan(values, repetition_time=REPETITION_TIME, frame_numbers=np.arange(run_length))
            )
    return collect_scans(SOURCE, rows, scans, "series")


def _draw_ar1_noise(
    rng: np.random.Generator, shape: tuple[int, int], coefficient: float
) -> np.ndarray:
    """Draw first-order autoregressive noise of unit variance, (frames, columns)."""
    from scipy.signal import lfilter

    return lfilter([np.sqrt(1 - coefficient**2)], [1, -coefficient], rng.normal(size=shape), axis=0)


def _draw_block_response(rng: np.random.Generator, frame_count: int) -> np.ndarray:
    """Convolve on-off blocks of 12 to 24 s with the double-gamma response; about unit variance."""
    from scipy.stats import gamma

    seconds = np.arange(frame_count) * REPETITION_TIME
    blocks = np.sign(np.sin(np.pi * (seconds / rng.uniform(12, 24) + rng.uniform(0, 2))))
    response = gamma.pdf(seconds[:BURN_IN_FRAMES], 6) - gamma.pdf(seconds[:BURN_IN_FRAMES], 16) / 6
    return np.convolve(blocks, response / response.sum())[:frame_count]
