"""Confound analysis: how well each variable other than brain activity predicts the label.

`inspect` runs it too, so it imports none of torch, scikit-learn and SciPy.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from statistics import NormalDist

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike

from brain_decoding.core.samples import SampleSet
from brain_decoding.core.targets import parse_measurements
from brain_decoding.data.acquisition.association import discretize_values
from brain_decoding.data.acquisition.frames import measure_gaps
from brain_decoding.data.acquisition.noise_level import NoiseMeter
from brain_decoding.data.acquisition.variables import is_site_column, list_categories
from brain_decoding.evaluation.bootstrap import MIN_GROUP_COUNT, ConfidenceInterval
from brain_decoding.readers.manifest import KNOWN_COLUMNS
from brain_decoding.readers.tables import parse_covariate
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.groups import (
    compute_group_names,
    find_included_samples,
    list_held_out_columns,
    resolve_group_column,
)
from brain_decoding.splitting.runs import parse_trial_onsets

FOLD_COUNT = 5
VARIANCE_INFLATION = 1.5
"""Folds share training samples, so their scores are correlated. Calibrated on null simulations."""

MATCHED_NOTE = "The score may reflect it, unless training lists a correction for it."
LENGTH_NOTE = "Its effects on denoising can reach a model, unless training lists a correction."
POSITION_NOTE = "It is a potential confound if the signal drifts."
TRIAL_NOTE = "It changes the noise of the trials' estimates, which a model may use."
SITE_NOTE = "The score includes it, unless it is adjusted for; see the score within sites."
INDIRECT_NOTE = "It is a potential confound if it affects the signal."


@dataclass(frozen=True)
class ConfoundResult:
    """How well one variable predicts the label in held-out groups.

    Attributes:
        variable: Its name, such as "run length" or "column age".
        score: With a 95% interval that is simultaneous over all variables. The bounds are NaN if
            there are too few groups.
        chance: The score of guessing.
        note: A sentence on how the variable is corrected, or can reach a model.
        is_constant: Whether all samples have one value, or none is known.
        metric: What `score` is: balanced_accuracy or r.
    """

    variable: str
    score: ConfidenceInterval
    chance: float
    note: str
    is_constant: bool
    metric: str = "balanced_accuracy"

    @property
    def predicts_label(self) -> bool | None:
        """Whether the interval lies above chance; None if there is no interval."""
        low = self.score.low
        return None if np.isnan(low) else bool(low > self.chance)

    def __str__(self) -> str:
        return (
            f"Confound: {self.variable} alone predicts the label "
            f"({self.metric.replace('_', ' ')} {self.score}, chance {self.chance:.3f}). {self.note}"
        )


def analyze_confounds(samples: SampleSet, split: SplitConfig) -> list[ConfoundResult]:
    """Cross-validate a histogram model on each acquisition variable and covariate.

    Args:
        samples: The data. Only the labelled samples that `split` includes are used.
        split: Defines the groups that are held out. A column that defines its groups or folds is
            not tested, as a model is never scored on a value that it was trained on.

    Returns:
        One result per variable; none if there are fewer than two distinct labels.
    """
    is_used = find_included_samples(samples, split) & (samples.labels != "")
    classes, targets = np.unique(samples.get_strata(is_used), return_inverse=True)
    if len(classes) < 2:
        return []
    group_column = resolve_group_column(samples, split)
    groups = pd.factorize(compute_group_names(samples, group_column)[is_used])[0]
    excluded_columns = list_held_out_columns(samples, split)
    variables = [
        (name, _bin_values(values, is_used, len(classes)), note)
        for name, values, note in _iter_variables(samples, excluded_columns)
    ]
    # Bonferroni correction; a constant variable cannot give a false positive.
    test_count = max(1, sum(bins.any() for _, bins, _ in variables))
    z_score = NormalDist().inv_cdf(1 - 0.025 / test_count)
    folds, results = _assign_folds(targets, groups), []
    measurements = parse_measurements(samples.labels[is_used]) if samples.is_regression else None
    for name, bins, note in variables:
        if measurements is not None:
            metric, chance = "r", 0.0
            interval = _compute_binned_correlation(bins, measurements, folds, groups, z_score)
            note = SITE_NOTE if is_site_column(name.removeprefix("column ")) else note
        else:
            metric, chance = "balanced_accuracy", 1 / len(classes)
            scores = _cross_validate(bins, targets, folds)
            interval = _compute_balanced_accuracy(scores, targets, groups, z_score)
        results.append(ConfoundResult(name, interval, chance, note, not bins.any(), metric))
    return results


def list_covariates(samples: SampleSet) -> list[str]:
    """Return the metadata columns that reading and splitting do not interpret."""
    return [name for name in samples.metadata if name not in (*KNOWN_COLUMNS, "repetition_time")]


def _iter_variables(
    samples: SampleSet, excluded_columns: list[str]
) -> Iterator[tuple[str, ArrayLike, str]]:
    """Yield each variable's name, its values as acquired (samples,), and its note."""
    runs = [samples.runs[index] for index in samples.views[:, 0].tolist()]
    if samples.kind == "series":
        starts, stops = samples.views[:, 1:].T
        lengths = stops - starts
        for index, run in enumerate(runs):
            if run.censored_frames:
                lengths[index] = len(run.get_frame_indices(starts[index], stops[index]))
        run_lengths = [run.length for run in runs]
        if (lengths != run_lengths).any():
            yield "sample length", lengths, LENGTH_NOTE
        yield "run length", run_lengths, LENGTH_NOTE
        yield "position in the run", starts, POSITION_NOTE
        times = np.array([run.repetition_time for run in runs], float)
        yield "repetition time", times, MATCHED_NOTE
        fractions, gap_rates = _measure_censoring(samples)
        yield "censored fraction", fractions, MATCHED_NOTE
        if gap_rates.any():
            yield "gaps per frame", gap_rates, MATCHED_NOTE
    elif samples.kind == "connectivity":
        matrices = list(map(samples.get_values, range(len(samples))))
        levels = list(map(NoiseMeter.from_matrices(matrices).measure, matrices))
        note = f"It depends on brain state and on run length. {MATCHED_NOTE}"
        yield "the matrices' sampling noise", levels, note
    elif (onsets := parse_trial_onsets(samples)) is not None:
        yield "position in the run", onsets, POSITION_NOTE
        excluded_columns = [*excluded_columns, "onset"]
    if trials := [run.trial for run in runs if run.trial]:
        names = "repetition time", "censored fraction", "trial duration"
        for name, values in zip(names, np.array(trials).T, strict=True):
            yield name, values, TRIAL_NOTE
    if any(run.coverage is not None for run in runs):
        means = [100 if run.coverage is None else run.coverage.mean() for run in runs]
        yield "mean coverage of the regions", means, MATCHED_NOTE
    yield "missing region count", [len(run.missing_regions) for run in runs], MATCHED_NOTE
    if any(run.missing_regions for run in runs):
        keys = [f"set {hash(tuple(run.missing_regions))}" for run in runs]  # voxels' lists are long
        yield "set of missing regions", keys, MATCHED_NOTE
    categories = list_categories(samples)
    yield "reading procedure", [", ".join(run.steps) for run in runs], MATCHED_NOTE
    for name in list_covariates(samples):
        if name not in excluded_columns:
            numbers = parse_covariate(column := samples.metadata[name])
            if name in categories:
                yield f"column {name}", categories[name], MATCHED_NOTE
            else:
                yield f"column {name}", column if numbers is None else numbers, INDIRECT_NOTE


def _measure_censoring(samples: SampleSet) -> np.ndarray:
    """Return the censored frames and the gaps per acquired frame of each sample, (2, samples)."""
    rates = np.zeros((2, len(samples)))
    for index, (run_index, start, stop) in enumerate(samples.views.tolist()):
        run = samples.runs[run_index]
        if run.censored_frames or run.absent_frames:
            acquired = run.get_acquisition_indices()
            span = acquired[stop - 1] - acquired[start] + 1
            frames = acquired[run.get_frame_indices(start, stop)]
            rates[:, index] = 1 - len(frames) / span, len(measure_gaps(frames)) / span
    return rates


def _bin_values(values: ArrayLike, is_used: np.ndarray, class_count: int) -> np.ndarray:
    bin_count = np.clip(is_used.sum() // 10, class_count, 4 * class_count)
    return discretize_values(np.asarray(values)[is_used], bin_count, 2 * class_count)


def _assign_folds(targets: np.ndarray, groups: np.ndarray) -> np.ndarray:
    """Return each sample's fold, with groups stratified by their first sample's class."""
    group_targets = targets[np.unique(groups, return_index=True)[1]]
    order = np.lexsort((np.random.default_rng(0).random(len(group_targets)), group_targets))
    return order.argsort()[groups] % FOLD_COUNT


def _cross_validate(bins: np.ndarray, targets: np.ndarray, folds: np.ndarray) -> np.ndarray:
    """Predict the class under which a sample's bin is most likely in the other folds.

    Returns:
        Each sample's accuracy, (samples,): 1/k if its class is one of k that tie, else 0.
    """
    shape = FOLD_COUNT, bins.max() + 1, targets.max() + 1
    cells = np.ravel_multi_index((folds, bins, targets), shape)
    fold_counts = np.bincount(cells, minlength=math.prod(shape)).reshape(shape)
    counts = fold_counts.sum(axis=0) - fold_counts
    likelihoods = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    is_best = likelihoods == likelihoods.max(axis=2, keepdims=True)
    return (is_best / is_best.sum(axis=2, keepdims=True)).ravel()[cells]


def _compute_binned_correlation(
    bins: np.ndarray, values: np.ndarray, folds: np.ndarray, groups: np.ndarray, z_score: float
) -> ConfidenceInterval:
    """Return the r of `values` with their bin's mean in the other folds, with Fisher's interval."""
    predicted, centered = np.zeros(len(values)), values - values.mean()
    for fold in np.unique(folds) if bins.any() else ():
        is_test = folds == fold
        # Deviations from the other folds' mean, which itself correlates negatively with the fold's.
        deviations = centered[~is_test] - centered[~is_test].sum() / max(1, (~is_test).sum())
        sums, counts = (np.bincount(bins[~is_test], x, bins.max() + 1) for x in (deviations, None))
        predicted[is_test] = (sums / (counts + 1))[bins[is_test]]
    predicted -= predicted.mean()
    products = predicted * centered / max(predicted.std() * centered.std(), 1e-300)
    value, group_count = float(products.mean()), groups.max() + 1
    if group_count < MIN_GROUP_COUNT:
        return ConfidenceInterval(value, np.nan, np.nan)
    # Cluster-robust, but never below the variance of independent samples.
    variance = (np.bincount(groups, products - value) ** 2).sum() / len(values) ** 2
    variance = max(variance * group_count / (group_count - 1), 1 / (len(values) - 3))
    radius = z_score * np.sqrt(VARIANCE_INFLATION * variance)
    center = np.arctanh(np.clip(value, -0.999999, 0.999999))
    return ConfidenceInterval(value, np.tanh(center - radius), np.tanh(center + radius))


def _compute_balanced_accuracy(
    scores: np.ndarray, targets: np.ndarray, groups: np.ndarray, z_score: float
) -> ConfidenceInterval:
    """Return the mean recall, with a Wilson interval at the groups' effective sample size."""
    class_sizes, group_count = np.bincount(targets), groups.max() + 1
    recalls = np.bincount(targets, scores) / class_sizes
    value, weights = float(recalls.mean()), 1 / (len(class_sizes) * class_sizes[targets])
    if group_count < MIN_GROUP_COUNT:
        return ConfidenceInterval(value, np.nan, np.nan)
    # A group's samples of one class count as one observation, or as less if the cluster-robust
    # variance says so. That variance alone would be 0 for a perfect score.
    cells = pd.factorize(groups * len(class_sizes) + targets)[0]
    residuals = np.bincount(groups, weights * (scores - recalls[targets]))
    variance = (residuals**2).sum() * group_count / (group_count - 1)
    inverse_size = max(
        (np.bincount(cells, weights) ** 2).sum(), variance / max(value * (1 - value), 1e-9)
    )
    scale = VARIANCE_INFLATION * z_score**2 * inverse_size
    center, radius = value + scale / 2, np.sqrt(scale * abs(value * (1 - value)) + scale**2 / 4)
    return ConfidenceInterval(
        value, (center - radius) / (1 + scale), (center + radius) / (1 + scale)
    )
