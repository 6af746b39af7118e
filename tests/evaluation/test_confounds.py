"""The confound analysis, on simulated metadata."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource
from brain_decoding.core.samples import Run, SampleSet, TrialAcquisition
from brain_decoding.evaluation.confounds import analyze_confounds
from brain_decoding.splitting.config import SplitConfig

SUBJECTS, LABELS = np.repeat(np.arange(20), 2), np.tile([0, 1], 20)
RUN = Run(40, repetition_time=2.0, steps=["text"])


def create_samples(subjects=SUBJECTS, labels=LABELS, runs=None, views=None, **columns):
    runs = runs or [RUN] * len(labels)
    values = np.random.default_rng(0).random((sum(run.length for run in runs), 2), np.float32)
    metadata = pd.DataFrame({"subject": subjects, "label": labels, **columns}).astype(str)
    fields = {"source": DataSource("test"), "kind": "series", "space": FeatureSpace(2)}
    return SampleSet.from_runs(runs, values, views, metadata=metadata.fillna(""), **fields)


def get_results(samples, **split):
    return {result.variable: result for result in analyze_confounds(samples, SplitConfig(**split))}


def find_confounds(samples, **split):
    return {name for name, result in get_results(samples, **split).items() if result.predicts_label}


def simulate_null_samples(rng, design, subject_count, class_count):
    """Return samples whose covariates are independent of the label in the population."""
    subjects = np.repeat(np.arange(subject_count), 2 * class_count)
    if design == "within subjects":
        labels = np.tile(np.arange(class_count), 2 * subject_count)
    else:
        probabilities = np.arange(1, class_count + 1) ** 2
        subject_labels = rng.choice(
            class_count, subject_count, p=probabilities / sum(probabilities)
        )
        subject_labels[:class_count] = range(class_count)
        labels = subject_labels[subjects]
    orders = rng.permuted(np.tile(np.arange(class_count), (subject_count, 1)), axis=1)
    return create_samples(
        subjects,
        labels,
        age=rng.normal(size=subject_count)[subjects],
        sex=rng.choice(["f", "m"], subject_count)[subjects],
        site=rng.choice(list("abcdef"), subject_count)[subjects],
        motion=rng.normal(size=len(subjects)),
        counterbalanced_order=orders[subjects, labels],
    )


@pytest.mark.parametrize("design", ["within subjects", "between subjects"])
@pytest.mark.parametrize(("subject_count", "class_count"), [(8, 2), (20, 3), (100, 2)])
def test_familywise_false_positive_rate_is_at_most_5_percent(design, subject_count, class_count):
    rng = np.random.default_rng(0)
    cohorts = (simulate_null_samples(rng, design, subject_count, class_count) for _ in range(100))
    assert sum(bool(find_confounds(samples)) for samples in cohorts) <= 5


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, set()),
        ({"frame_count": 50}, {"run length"}),
        ({"repetition_time": 0.8}, {"repetition time"}),
        ({"repetition_time": None}, {"repetition time"}),
        ({"frame_count": 42, "censored_frames": [3, 4]}, {"censored fraction", "gaps per frame"}),
        ({"missing_regions": [1]}, {"missing region count", "set of missing regions"}),
        ({"coverage": np.array([100, 80], np.uint8)}, {"mean coverage of the regions"}),
        ({"steps": ["text", "detrended"]}, {"reading procedure"}),
    ],
)
def test_planted_acquisition_confound_is_detected(changes, expected):
    runs = [replace(RUN, **changes) if label else RUN for label in LABELS]
    assert find_confounds(create_samples(runs=runs)) == expected


@pytest.mark.parametrize(
    ("frame_count", "frames", "expected"),
    [
        (40, (0, 30), "sample length"),
        (40, (20, 40), "position in the run"),
        (90, (0, 20), "run length"),
    ],
)
def test_samples_are_distinguished_from_their_runs(frame_count, frames, expected):
    runs = [replace(RUN, frame_count=frame_count) if label else RUN for label in LABELS]
    views = np.array([(i, *(frames if label else (0, 20))) for i, label in enumerate(LABELS)])
    assert find_confounds(create_samples(runs=runs, views=views)) == {expected}


@pytest.mark.parametrize(
    ("facts", "expected"),
    [
        ((0.8, 0, 1), "repetition time"),
        ((2, 0.3, 1), "censored fraction"),
        ((2, 0, 4), "trial duration"),
    ],
)
def test_acquisition_of_trials_is_analysed(facts, expected):
    runs = [Run(1, trial=TrialAcquisition(*(facts if label else (2, 0, 1)))) for label in LABELS]
    assert find_confounds(replace(create_samples(runs=runs), kind="activation")) == {expected}


def test_noisy_covariate_scores_near_its_bayes_accuracy():
    rng, labels = np.random.default_rng(0), np.repeat([0, 1], [300, 100])
    age = pd.Series(rng.normal(size=400) + labels).map("{:.3f}".format).str.replace(".", ",")
    age[::50] = "n/a"
    result = get_results(create_samples(np.arange(400), labels, age=age))["column age"]
    assert result.predicts_label
    assert result.score.low < 0.691 < result.score.high  # Phi(1/2)


def test_column_that_defines_folds_or_groups_is_not_tested():
    sites = SUBJECTS // 2
    samples = create_samples(labels=sites % 2, site=np.char.add("site ", sites.astype(str)))
    assert find_confounds(samples) == {"column site"}
    assert "column site" not in get_results(samples, folds="site", fold="site 0")
    assert "column site" not in get_results(samples, group="site")
    assert not find_confounds(samples.with_columns(city=samples.metadata["site"]), group="site")


def test_subject_identifier_scores_exactly_chance():
    samples = create_samples(labels=SUBJECTS % 2, alias=np.char.add("id", SUBJECTS.astype(str)))
    assert get_results(samples)["column alias"].score.value == 0.5


def test_unlabelled_and_unused_samples_are_ignored():
    is_used = SUBJECTS < 12
    samples = create_samples(scanner=np.where(is_used, LABELS, 1 - LABELS))
    for columns in (
        {"label": np.where(is_used, samples.labels, "")},
        {"split": np.where(is_used, "", "unused")},
    ):
        result = get_results(samples.with_columns(**columns))["column scanner"]
        assert result.score.value == 1


def test_too_few_groups_or_classes_give_no_verdict():
    samples = create_samples(SUBJECTS % 4, scanner=LABELS)
    assert get_results(samples)["column scanner"].predicts_label is None
    assert not get_results(samples.with_columns(label="rest"))
