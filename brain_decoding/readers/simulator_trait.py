"""A simulated resting-state cohort whose label is a continuous trait, with age and site."""

from collections.abc import Iterator

import numpy as np

from brain_decoding.readers.event_samples import Row
from brain_decoding.readers.scan import Scan
from brain_decoding.readers.simulator_activation import NETWORK_COUNT
from brain_decoding.readers.simulator_config import SimulationConfig
from brain_decoding.readers.simulator_signals import (
    LOCAL_TIME_CONSTANT,
    NETWORK_TIME_CONSTANT,
    filter_ar1,
)

TRAIT_MEAN, TRAIT_SCALE = 100.0, 15.0
MIN_AGE, MAX_AGE = 20.0, 60.0
INDIVIDUAL_SCALE = 0.15
"""Of a subject's random deviation from the shared network loadings, which are 0 or 1."""
EFFECT_SCALE = 0.15
"""Converts `signal` and `covariate_signal` to loadings per standard deviation. It is small, so that
connectivity is nearly linear in the trait and the covariates."""


def generate_trait_runs(config: SimulationConfig) -> Iterator[tuple[Row, Scan]]:
    """Yield the manifest row and the series of each subject.

    The trait is the sum of a part that age and site determine and an independent part. Each of the
    independent part, age and site shifts the regions' network loadings by its own random pattern.
    If `config.signal` is 0, only the covariates therefore link the series to the trait.
    """
    rng, region_count = np.random.default_rng(config.seed), config.regions
    networks = np.arange(region_count) * min(NETWORK_COUNT, region_count) // region_count
    membership = np.eye(NETWORK_COUNT)[:, networks]
    patterns = EFFECT_SCALE * rng.normal(size=(2 + config.sites, *membership.shape))
    trait_pattern, age_pattern, *site_patterns = patterns
    site_scores = np.arange(config.sites) - (config.sites - 1) / 2
    site_scores /= site_scores.std() or 1
    frames, correlation = np.arange(config.frame_count), config.covariate_correlation

    def draw_noise(column_count: int, time_constant: float) -> np.ndarray:
        coefficient = np.exp(-config.repetition_time / time_constant)
        return filter_ar1(rng.normal(size=(len(frames), column_count)), coefficient)

    for subject_index in range(config.subjects):
        site, age = subject_index % config.sites, round(rng.uniform(MIN_AGE, MAX_AGE), 1)
        age_score = (age - (MIN_AGE + MAX_AGE) / 2) / (MAX_AGE - MIN_AGE) * 12**0.5
        covariate_score = (age_score + site_scores[site]) / min(config.sites, 2) ** 0.5
        independent_score = rng.normal()
        trait = correlation * covariate_score + (1 - correlation**2) ** 0.5 * independent_score
        loadings = (
            membership
            + INDIVIDUAL_SCALE * rng.normal(size=membership.shape)
            + config.signal * independent_score * trait_pattern
            + config.covariate_signal * (age_score * age_pattern + site_patterns[site])
        )
        series = draw_noise(NETWORK_COUNT, NETWORK_TIME_CONSTANT) @ loadings
        series += draw_noise(region_count, LOCAL_TIME_CONSTANT)
        subject = f"simulated-{config.seed}-{subject_index:03d}"
        row = {
            "path": f"{subject}/rest",
            "subject": subject,
            "label": f"{TRAIT_MEAN + TRAIT_SCALE * trait:.2f}",
            "age": f"{age:.1f}",
            "site": f"site_{site + 1}",
        }
        values = series.astype(np.float32)
        yield row, Scan(values, repetition_time=config.repetition_time, frame_numbers=frames)
