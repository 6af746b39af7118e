"""ROC curves, sensitivity and specificity against scikit-learn and SciPy."""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from sklearn.metrics import recall_score, roc_auc_score, roc_curve

from brain_decoding.core.predictions import Predictions
from brain_decoding.core.targets import TargetSpec
from brain_decoding.evaluation.roc import (
    compute_class_scores,
    compute_roc_curves,
    summarize_classes,
)


def create_predictions(targets, groups, class_count, seed=0, signal=1.0):
    """Return predictions whose rounded probabilities have many ties."""
    noise = np.random.default_rng(seed).normal(size=(len(targets), class_count))
    weights = np.exp((signal * np.eye(class_count)[targets] + noise).round())
    outputs, spec = weights / weights.sum(1, keepdims=True), TargetSpec([*"abcd"[:class_count]])
    notes, is_seen = np.full(len(targets), ""), np.zeros(len(targets), bool)
    return Predictions(
        pd.DataFrame(index=range(len(targets))),
        outputs,
        targets,
        groups,
        spec,
        None,
        notes,
        is_seen,
    )


@pytest.mark.parametrize("class_count", [2, 4])
def test_curves_and_rates_match_scikit_learn(class_count):
    targets = np.random.default_rng(1).integers(class_count, size=150)
    predictions = create_predictions(targets, np.arange(150) // 3, class_count)
    curves, summary = compute_roc_curves(predictions), summarize_classes(predictions)
    for index, row in compute_class_scores([predictions]).iterrows():
        is_true, scores = targets == index, predictions.outputs[:, index]
        is_predicted = predictions.outputs.argmax(axis=1) == index
        expected = {
            "sensitivity": recall_score(is_true, is_predicted),
            "specificity": recall_score(~is_true, ~is_predicted),
            "auroc": roc_auc_score(is_true, scores),
        }
        assert summary[row["class"]] == pytest.approx(expected)
        actual = row["sensitivity"].value, row["specificity"].value, row["auroc"]
        assert actual == pytest.approx(tuple(expected.values()))
        *rates, thresholds = roc_curve(is_true, scores, drop_intermediate=False)
        curve = curves[row["class"]].set_index("threshold")
        np.testing.assert_allclose(
            curve, pd.DataFrame(np.transpose(rates), thresholds).loc[curve.index]
        )


def test_interval_resamples_groups_and_not_samples():
    single = create_predictions(np.arange(200) % 2, np.arange(200), 2)
    repeated = single.select(np.arange(200).repeat(10))
    interval, repeated_interval = (
        compute_class_scores([p])["sensitivity"][0] for p in (single, repeated)
    )
    assert repeated_interval == pytest.approx(interval)
    expected = stats.binomtest(round(100 * interval.value), 100).proportion_ci(method="wilson")
    assert interval[1:] == pytest.approx(expected, abs=0.02)


def test_perfect_rate_has_the_binomial_interval_of_its_groups():
    targets = np.repeat([0, 1], [16, 40])
    row = compute_class_scores(
        [create_predictions(targets, np.arange(56) // 2, 2, signal=20)]
    ).iloc[0]
    for rate, group_count in ((row["sensitivity"], 8), (row["specificity"], 20)):
        assert rate[1:] == pytest.approx(stats.binomtest(group_count, group_count).proportion_ci())


def test_scores_are_means_over_seeds():
    seeds = [create_predictions(np.arange(60) % 3, np.arange(60), 3, seed) for seed in range(3)]
    expected = pd.DataFrame(summarize_classes(seed)["b"] for seed in seeds).mean()
    row = compute_class_scores(seeds).iloc[1]
    assert [row["sensitivity"].value, row["specificity"].value, row["auroc"]] == pytest.approx(
        list(expected)
    )


def test_absent_class_and_few_groups_have_no_estimate_or_interval():
    predictions = create_predictions(np.arange(8) % 2, np.arange(8) // 2, 3)
    table = compute_class_scores([predictions])
    assert list(compute_roc_curves(predictions)) == ["a", "b"]
    assert np.isnan(
        [*table["sensitivity"][2], table["auroc"][2], table["sensitivity"][0].low]
    ).all()
    assert summarize_classes(predictions)["c"]["sensitivity"] is None
