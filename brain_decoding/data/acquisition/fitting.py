"""Decide from the training samples which acquisition variables to match, and to what values."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from functools import cache

import numpy as np

from brain_decoding.core.samples import MIN_FRAMES, SampleSet
from brain_decoding.data.acquisition.association import TARGET_QUANTILE, TrainingLabels
from brain_decoding.data.acquisition.coverage import find_unequal_coverage
from brain_decoding.data.acquisition.frames import count_gaps, measure_gaps
from brain_decoding.data.acquisition.matcher import AcquisitionMatcher
from brain_decoding.data.acquisition.noise_level import (
    MAX_REFERENCE_MATRICES,
    NoiseMatcher,
    NoiseMeter,
    is_correlation_matrix,
)
from brain_decoding.data.acquisition.variables import (
    TRANSIENT_FRAME_COUNT,
    find_initial_samples,
    require_separable,
)
from brain_decoding.readers.denoising import DETRENDED
from brain_decoding.readers.resampling import RELATIVE_TOLERANCE

NOISE_QUANTILE = 0.8
CHECKED_MATRIX_COUNT = 4
MIN_CLASS_SIZE = 6
NOISE_SIGNIFICANCE_LEVEL = 0.001
MIN_NOISE_EFFECT = 0.3
"""Cramér's V. The noise level also varies with brain state, and matching it costs accuracy."""
MIN_GAP_COUNT_EFFECT = 0.4
"""Cramér's V. Matching gaps of every size censors far more than matching their total."""
MAX_LOST_FRACTION = 0.5
MAX_DRAWN_VALUES = 256
LENGTH_TOLERANCE = 0.02
EXTRA_COSINE_COUNT = 2
"""A longer run's cosines, cut to a segment, lie in the span of slightly more of the segment's."""


def fit_matcher(
    samples: SampleSet, training: TrainingLabels, allowed: Collection[str], matches_length: bool
) -> AcquisitionMatcher:
    """Match each acquisition variable that is associated with the training labels.

    Args:
        samples: The data.
        training: The labelled training samples.
        allowed: The items of `data.allow_confounds`.
        matches_length: Whether the run-length correction is enabled.
    """
    matcher = AcquisitionMatcher()
    if "missing_regions" not in allowed:
        matcher = _fit_missing_regions(matcher, samples, training)
    if samples.kind == "connectivity":
        return _fit_noise_level(matcher, samples, training) if matches_length else matcher
    if samples.kind == "activation":
        return matcher
    if "run_start" not in allowed:
        matcher = _fit_run_start(matcher, samples, training)
    if "repetition_time" not in allowed and samples.repetition_times is not None:
        matcher = _fit_repetition_time(matcher, samples, training)
    has_gaps = any(run.censored_frames or run.absent_frames for run in samples.runs)
    if "censoring" not in allowed and has_gaps:
        matcher = _fit_censoring(matcher, samples, training)
    return _fit_denoising(matcher, samples, training) if matches_length else matcher


def has_length_association(
    matcher: AcquisitionMatcher, samples: SampleSet, training: TrainingLabels
) -> bool:
    """Return whether the runs differ by class in their frame count or their duration."""
    frame_counts = np.array([samples.get_run(index).length for index in training.indices])
    steps = np.array([matcher.get_step(samples, index) for index in training.indices])
    for lengths in (frame_counts, frame_counts / steps):
        lowest, highest = (training.compute_class_quantiles(lengths, q) for q in (0.1, 0.9))
        if highest.max() > (1 + LENGTH_TOLERANCE) * lowest.min() and training.is_associated(
            lengths
        ):
            return True
    return False


def _fit_run_start(
    matcher: AcquisitionMatcher, samples: SampleSet, training: TrainingLabels
) -> AcquisitionMatcher:
    is_initial = find_initial_samples(samples)[training.indices]
    if not training.is_associated(is_initial):
        return matcher
    half_length = int(np.median(samples.lengths[training.indices][is_initial])) // 2
    return replace(matcher, skipped_frames=min(half_length, TRANSIENT_FRAME_COUNT))


def _fit_repetition_time(
    matcher: AcquisitionMatcher, samples: SampleSet, training: TrainingLabels
) -> AcquisitionMatcher:
    times = np.array([samples.get_run(i).repetition_time for i in training.indices], float)
    require_separable(
        not training.is_associated(np.isnan(times)),
        samples,
        "repetition_time",
        "it is unknown mostly in some classes. Give it for every run",
    )
    known = times[~np.isnan(times)]
    if not len(known) or known.max() <= (1 + RELATIVE_TOLERANCE) * known.min():
        return matcher
    if not training.is_associated(times):
        return matcher
    return replace(matcher, repetition_time=training.compute_worst_quantile(times))


def _fit_censoring(
    matcher: AcquisitionMatcher, samples: SampleSet, training: TrainingLabels
) -> AcquisitionMatcher:
    def list_frames(matcher: AcquisitionMatcher) -> list[np.ndarray]:
        selections = (matcher.select_frames(samples, index) for index in training.indices)
        return [selection.frames[selection.sample] for selection in selections]

    def match_fraction(matcher: AcquisitionMatcher) -> AcquisitionMatcher:
        fractions = 1 - np.array(list(map(len, list_frames(matcher)))) / spans
        if not training.is_associated(fractions):
            return matcher
        require_separable(
            (target := training.compute_worst_quantile(fractions)) <= MAX_LOST_FRACTION,
            samples,
            "censoring",
            f"matching it would censor {target:.0%} of every sample. Exclude the worst runs",
        )
        return replace(matcher, censored_fraction=target, gap_lengths=gap_lengths)

    frames = list_frames(matcher)
    spans, gaps = (
        np.array(list(map(np.ptp, frames))) + 1,
        np.hstack(list(map(measure_gaps, frames))),
    )
    gap_lengths = sorted(_draw_values(gaps) + np.unique(gaps).tolist())
    matched = match_fraction(matcher)
    # Many short gaps affect the spectrum more than one long gap with as many frames.
    counts = np.array([len(measure_gaps(kept)) for kept in list_frames(matched)])
    if not training.is_associated(counts / spans, MIN_GAP_COUNT_EFFECT):
        return matched
    gap_counts = np.array(list(map(count_gaps, frames))).T
    rates = list(map(training.compute_worst_quantile, gap_counts / spans))
    return match_fraction(replace(matcher, gap_rates=rates, gap_lengths=gap_lengths))


def _fit_denoising(
    matcher: AcquisitionMatcher, samples: SampleSet, training: TrainingLabels
) -> AcquisitionMatcher:
    runs = list(map(samples.get_run, training.indices))
    if not any(DETRENDED in run.steps or run.confounds is not None for run in runs):
        return matcher
    if not has_length_association(matcher, samples, training):
        return matcher
    lengths = np.array([len(matcher.select_frames(samples, i).rows) for i in training.indices])
    length = int(training.compute_class_quantiles(lengths, 0.1).min())
    cosines = np.array([run.cosine_count for run in runs]) * length / lengths
    cosine_count = int(np.ceil(np.quantile(cosines, TARGET_QUANTILE)))
    cosine_count += EXTRA_COSINE_COUNT if cosine_count else 0
    confound_count = max(0 if run.confounds is None else run.confounds.shape[1] for run in runs)
    require_separable(
        length > confound_count + cosine_count + MIN_FRAMES,
        samples,
        None,
        f"segments of the shortest class's {length} frames are too short to denoise with "
        f"{confound_count + cosine_count} regressors. Select fewer with `data.read.confounds`",
    )
    return replace(matcher, segment_length=length, cosine_count=cosine_count)


def _fit_missing_regions(
    matcher: AcquisitionMatcher, samples: SampleSet, training: TrainingLabels
) -> AcquisitionMatcher:
    def list_missing() -> list[set[int]]:
        drawn = (matcher.draw_missing_regions(samples, index) for index in training.indices)
        return [set(regions).difference(matcher.masked_regions) for regions in drawn]

    def mask_associated(min_fraction: float) -> AcquisitionMatcher:
        missing, masked = list_missing(), list(matcher.masked_regions)
        patterns = defaultdict(list)  # thousands of voxels are missing in the same samples
        for position, regions in enumerate(missing):
            for region in regions:
                patterns[region].append(position)

        @cache
        def is_confounded(positions: tuple[int, ...]) -> bool:
            is_missing = np.isin(np.arange(len(missing)), positions)
            is_frequent = training.compute_worst_quantile(is_missing, 1 - min_fraction)
            return bool(is_frequent) and training.is_associated(is_missing)

        masked += [region for region, found in patterns.items() if is_confounded(tuple(found))]
        return replace(matcher, masked_regions=sorted(masked))

    matcher = replace(matcher, masked_regions=find_unequal_coverage(samples, training))
    matcher = mask_associated(0.5)
    # If regions are missing in scattered samples, masking them all would leave too few.
    if training.is_associated(counts := list(map(len, missing := list_missing()))):
        drawn = _draw_values(np.concatenate(list(map(sorted, missing))))
        matcher = replace(
            matcher,
            missing_count=int(training.compute_worst_quantile(counts)),
            missing_candidates=drawn + sorted(set().union(*missing).difference(drawn)),
        )
    matcher = mask_associated(0)
    lost_count = len(matcher.masked_regions) + matcher.missing_count
    remedy = f"Use {'a mask' if samples.space.geometry else 'an atlas'} that all runs cover"
    require_separable(
        lost_count <= MAX_LOST_FRACTION * samples.space.size,
        samples,
        "missing_regions",
        f"matching them would mask {lost_count} of {samples.space.size} {samples.space.unit}. "
        f"{remedy}",
    )
    return matcher


def _fit_noise_level(
    matcher: AcquisitionMatcher, samples: SampleSet, training: TrainingLabels
) -> AcquisitionMatcher:
    masked = matcher.apply(samples)  # a missing region also changes the level
    matrices = list(map(masked.get_values, training.indices))
    checked = matrices[:: -(-len(matrices) // CHECKED_MATRIX_COUNT)]
    are_correlations = all(map(is_correlation_matrix, checked))
    levels = _measure_within_classes(matrices, training.labels, are_correlations)
    if not training.is_associated(levels, MIN_NOISE_EFFECT, NOISE_SIGNIFICANCE_LEVEL):
        return matcher
    require_separable(
        are_correlations,
        samples,
        None,
        "the matrices' noise differs by class, and can be matched only in unthresholded "
        "correlation matrices. Supply those or the series",
    )
    meter = NoiseMeter.from_matrices(matrices)
    levels = np.array(list(map(meter.measure, matrices)))
    target = training.compute_worst_quantile(levels, NOISE_QUANTILE)
    return replace(matcher, noise=NoiseMatcher.fit(matrices, levels, target, meter))


def _measure_within_classes(
    matrices: list[np.ndarray], labels: np.ndarray, are_correlations: bool
) -> np.ndarray:
    """Return each matrix's noise about its own class's mean, which excludes a real effect."""
    if np.unique(labels, return_counts=True)[1].min() < MIN_CLASS_SIZE:
        labels = np.zeros(len(labels))  # few matrices are all about equally far from their mean
    levels = np.empty(len(matrices))
    for label in np.unique(labels):
        members = [matrices[index] for index in np.flatnonzero(labels == label)]
        meter, count = NoiseMeter.from_matrices(members), min(len(members), MAX_REFERENCE_MATRICES)
        values = [
            meter.measure(x) if are_correlations else np.square(x - meter.mean_matrix).sum()
            for x in members
        ]
        # A small class's mean holds part of each member's noise.
        levels[labels == label] = np.array(values) * count / max(1, count - 1)
    return levels


def _draw_values(values: np.ndarray) -> list[int]:
    """Return a bounded random sample of `values`, as the distribution that a checkpoint stores."""
    return sorted(
        np.random.default_rng(0).permutation(values)[:MAX_DRAWN_VALUES].astype(int).tolist()
    )
