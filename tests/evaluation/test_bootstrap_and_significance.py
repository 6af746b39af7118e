"""Confidence intervals and significance tests against SciPy and statsmodels."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.special import softmax
from statsmodels.stats.multitest import multipletests

from brain_decoding.core.predictions import Predictions
from brain_decoding.core.targets import TargetSpec
from brain_decoding.evaluation.bootstrap import Bootstrap, draw_counts
from brain_decoding.evaluation.metrics import compute_metrics
from brain_decoding.evaluation.significance import (
    apply_holm_correction,
    run_clustered_welch_test,
    run_contrast_test,
)


def simulate_predictions(seed=0, subject_count=30, effect=1.0, class_count=3):
    """Six samples per subject. Effect sizes vary by subject, so samples are not independent."""
    rng, count = np.random.default_rng(seed), 6 * subject_count
    subjects, targets = np.repeat(range(subject_count), 6), np.arange(count) % class_count
    effects = rng.normal(effect, 1.5, subject_count)[subjects, None]
    logits = rng.normal(size=(count, class_count)) + effects * np.eye(class_count)[targets]
    return Predictions(
        metadata=pd.DataFrame(index=range(count)),
        outputs=softmax(logits.round(1), axis=1),
        targets=targets,
        groups=subjects,
        target_spec=TargetSpec(list("abc"[:class_count])),
        provenance=None,
        notes=np.full(count, ""),
        is_seen=np.zeros(count, bool),
    )


@pytest.mark.parametrize("class_count", [2, 3])
def test_bootstrap_draws_equal_metrics_of_resampled_subjects(class_count):
    predictions = simulate_predictions(class_count=class_count)
    draws = Bootstrap([predictions]).draws
    for index, counts in enumerate(draw_counts(30, 0)[:4].astype(int)):
        resample = predictions.select(predictions.sample_indices.repeat(counts[predictions.groups]))
        expected = compute_metrics(resample.outputs, resample.targets)
        assert {name: values[index] for name, values in draws.items()} == pytest.approx(expected)


def test_interval_matches_scipy_bootstrap_of_subjects():
    predictions = simulate_predictions(subject_count=300)
    accuracies = predictions.is_correct.reshape(300, -1).mean(axis=1)
    expected = stats.bootstrap((accuracies,), np.mean, method="percentile", rng=1)
    interval = Bootstrap([predictions]).get_interval("accuracy")
    assert interval[1:] == pytest.approx(tuple(expected.confidence_interval), abs=0.005)


def test_interval_is_undefined_for_two_subjects():
    assert np.isnan(Bootstrap([simulate_predictions(subject_count=2)]).get_interval("accuracy").low)


def test_interval_has_nominal_coverage_with_few_subjects():
    true_accuracy = simulate_predictions(subject_count=20000).is_correct.mean()
    bootstraps = (Bootstrap([simulate_predictions(seed, 12)]) for seed in range(300))
    intervals = [bootstrap.get_interval("accuracy") for bootstrap in bootstraps]
    assert 0.91 <= np.mean([low <= true_accuracy <= high for _, low, high in intervals]) <= 0.99


def create_predictions_with_errors(error_count, subject_count=20):
    """The first `error_count` subjects are wrong in every sample, and the others in none."""
    predictions = simulate_predictions(subject_count=subject_count, class_count=2)
    predicted = predictions.targets ^ (predictions.groups < error_count)
    return replace(predictions, outputs=np.eye(2)[predicted])


@pytest.mark.parametrize("error_count", [0, 20])
def test_extreme_score_has_the_exact_binomial_interval_of_its_groups(error_count):
    bootstrap = Bootstrap([create_predictions_with_errors(error_count)] * 3)
    expected = np.array(stats.binomtest(20 - error_count, 20).proportion_ci())
    for metric in ("accuracy", "balanced_accuracy", "f1_macro", "auroc"):
        assert bootstrap.get_interval(metric)[1:] == pytest.approx(expected)
    assert bootstrap.get_interval("mcc")[1:] == pytest.approx(2 * expected - 1)


def test_interval_has_nominal_coverage_near_a_perfect_score():
    bootstraps = (Bootstrap([create_predictions_with_errors(count)]) for count in range(21))
    _, lows, highs = np.array([bootstrap.get_interval("accuracy") for bootstrap in bootstraps]).T
    for accuracy in np.arange(0.8, 1, 0.01):
        error_counts = np.flatnonzero((lows <= accuracy) & (accuracy <= highs))
        assert stats.binom.pmf(error_counts, 20, 1 - accuracy).sum() >= 0.95


def test_contrast_test_matches_paired_t_test_with_many_subjects():
    first, second = simulate_predictions(1, 200), simulate_predictions(2, 200, effect=0.75)
    hit_counts = [p.is_correct.reshape(200, -1).sum(axis=1) for p in (first, second)]
    _, p_value = run_contrast_test([(1, [first]), (-1, [second])])
    assert p_value == pytest.approx(stats.ttest_rel(*hit_counts).pvalue, abs=0.03)
    assert run_contrast_test([(1, [first]), (-1, [first])]) == ((0, 0, 0), 1)


def test_one_outlier_seed_does_not_make_a_difference_significant():
    good, poor = simulate_predictions(1, 200, effect=2), simulate_predictions(1, 200, effect=0)
    assert run_contrast_test([(1, [good] * 3), (-1, [good, good, poor])])[1] > 0.05
    assert run_contrast_test([(1, [good] * 3), (-1, [poor] * 3)])[1] < 0.001


def test_holm_correction_matches_statsmodels():
    p_values = np.random.default_rng(0).uniform(0, 0.3, 9)
    expected = multipletests(p_values, method="holm")[1]
    np.testing.assert_allclose(apply_holm_correction(p_values), expected)


def test_t_test_with_unequal_variances_matches_welch_test():
    first, second = np.random.default_rng(0).normal([0, 1], [1, 3], (20, 2)).T
    expected = stats.ttest_ind(first, second, equal_var=False)
    interval, p = run_clustered_welch_test(pd.Series(first), pd.Series(second, range(20, 40)))
    assert (p, *interval[1:]) == pytest.approx((expected.pvalue, *expected.confidence_interval()))


def test_clustered_test_of_identical_twins_equals_welch_test_of_families():
    first, second = np.random.default_rng(0).normal([0, 1], [1, 3], (20, 2)).T
    twins = pd.Series(first).repeat(2), pd.Series(second, range(20, 40)).repeat(2)
    expected = stats.ttest_ind(first, second, equal_var=False)
    assert run_clustered_welch_test(*twins)[1] == pytest.approx(expected.pvalue)


def test_clustered_test_of_families_in_both_subgroups_equals_paired_t_test():
    rng = np.random.default_rng(0)
    first, second = rng.normal(size=(2, 20)) + 3 * rng.normal(size=20)
    _, p_value = run_clustered_welch_test(pd.Series(first), pd.Series(second))
    assert p_value == pytest.approx(stats.ttest_rel(first, second).pvalue)


def test_clustered_test_is_undefined_for_a_subgroup_of_one_family():
    first, second = pd.Series([0.1, 0.5], ["x", "x"]), pd.Series([0.2, 0.9], ["y", "z"])
    assert np.isnan(run_clustered_welch_test(first, second)[1])
