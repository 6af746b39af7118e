from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource
from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.data.controls import ControlConfig, apply_control
from brain_decoding.data.identities import IdentitySet
from brain_decoding.errors import InputError
from brain_decoding.evaluation.confounds import analyze_confounds
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.folds import assign_folds
from brain_decoding.splitting.groups import resolve_group_column
from brain_decoding.splitting.splits import create_split_plan
from brain_decoding.splitting.within import list_within_values, require_shared_classes

WITHIN_SUBJECT = SplitConfig(within="subject")


def create_samples(seed=0, **run_columns):
    """One file per item of the columns, each with a block of the class x and one of y."""
    table = pd.DataFrame({name: list(cells) for name, cells in run_columns.items()}).astype(str)
    run_count = len(table)
    table = table.assign(path=[f"{index}.npy" for index in range(run_count)])
    return SampleSet.from_runs(
        [Run(60)] * run_count,
        np.random.default_rng(seed).standard_normal((60 * run_count, 20), np.float32),
        np.array([(index, start, start + 30) for index in range(run_count) for start in (0, 30)]),
        source=DataSource("test"),
        metadata=table.loc[table.index.repeat(2)]
        .reset_index(drop=True)
        .assign(label=["x", "y"] * run_count),
        kind="series",
        space=FeatureSpace(20),
    )


def list_run_folds(samples, **options):
    return assign_folds(samples, replace(WITHIN_SUBJECT, **options))[::2].tolist()


@pytest.mark.parametrize("options", [{}, {"group": "run", "folds": "run"}])
def test_each_fold_tests_one_run_and_trains_on_that_subjects_other_runs(options):
    samples = create_samples(subject="aaabbbb", run="1231234", fold="0001111", family="fffffff")
    config, table = replace(WITHIN_SUBJECT, **options), samples.metadata
    assert list_within_values(samples, config) == ["a", "b"]
    for subject, run in zip("aaabbbb", "1231234", strict=True):
        splits = create_split_plan(samples, replace(config, within_value=subject, fold=run)).splits
        assert ((splits == "unused") == (table.subject != subject)).all()
        assert ((splits == "test") == ((table.subject == subject) & (table.run == run))).all()
        assert table.path[splits == "val"].value_counts().tolist() == [2]


@pytest.mark.parametrize(
    ("columns", "expected"),
    [
        ({"run": "12", "session": "12"}, ["1", "2"]),
        ({"run": "11", "session": "12"}, ["session 1, run 1", "session 2, run 1"]),
        ({"run": "11", "direction": "LR"}, ["direction L, run 1", "direction R, run 1"]),
        ({"direction": "LL"}, ["0.npy", "1.npy"]),
        ({"run": ["1", "n/a"]}, ["1", "1.npy"]),
        (
            {"run": "11", "subject": ["1_ses-a", "1_ses-b"]},
            [f"subject 1_ses-{s}, run 1" for s in "ab"],
        ),
    ],
)
def test_runs_are_named_by_what_distinguishes_them(columns, expected):
    assert list_run_folds(create_samples(**{"subject": "aa"} | columns)) == expected


def test_default_folds_of_single_class_runs_hold_one_run_per_class():
    samples = create_samples(subject="aaaaaa", session="123312")
    samples = samples.with_columns(label=np.repeat(list("xxxyyy"), 2))
    assert list_run_folds(samples) == list("012201")
    assert len(set(list_run_folds(samples, folds="run"))) == 6


def test_within_site_holds_out_that_sites_subjects():
    samples = create_samples(subject="aabbccddee", site="uuuuuuvvvv", run="1212121212")
    config = SplitConfig(within="site", within_value="u", folds=3, fold=0)
    by_split = samples.metadata.groupby(create_split_plan(samples, config).splits).subject
    assert by_split.nunique().to_dict() == {"train": 1, "val": 1, "test": 1, "unused": 2}
    assert set(by_split.get_group("unused")) == {"d", "e"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, r"one model for each of a, b\. Use crossval.*`data.split.subjects` \[a\]"),
        ({"within_value": "c"}, "has the values a, b"),
        ({"within": "site"}, "`data.split.within` is site, but test has only"),
        ({"subjects": ["a"]}, r"2 run\(s\) are too few.*set `data.split.val` to 0"),
        ({"subjects": ["b"], "folds": "label", "fold": "x"}, "run of 2.npy.* in two splits"),
        ({"subjects": ["b"], "group": "label", "fold": "x"}, "group of 2.npy.* in two splits"),
        ({"by": "scan"}, "Omit `data.split.by`"),
        ({"group": "subject"}, "leaves nothing to hold out"),
        ({"within": None, "within_value": "a"}, "Set `data.split.within`"),
    ],
)
def test_invalid_within_split_is_refused(options, message):
    samples = create_samples(subject="aabbb", run="12123")
    with pytest.raises(InputError, match=message):
        create_split_plan(samples, replace(WITHIN_SUBJECT, **options))


def test_subject_without_a_class_or_sample_without_a_subject_is_refused():
    samples = create_samples(subject="aabb")
    with pytest.raises(InputError, match=r"missing for b \(y\).*`data.split.subjects`"):
        require_shared_classes(samples.with_columns(label=list("xyxyxxxx")), WITHIN_SUBJECT)
    with pytest.raises(InputError, match=r"no subject is known for 1\.npy"):
        list_within_values(create_samples(subject=["a", ""]), WITHIN_SUBJECT)


def test_training_runs_are_recognised_by_id_or_by_scan_and_new_runs_are_not():
    training = create_samples(subject="aa", run="12")
    column = resolve_group_column(training, WITHIN_SUBJECT)
    seen = IdentitySet.from_samples(training, np.arange(4), column)
    others = create_samples(seed=1, subject="aab", run="131")
    assert seen.match_samples(others, column)[::2].tolist() == [True, False, False]
    assert seen.find_outside_samples(others, "subject")[::2].tolist() == [False, False, True]
    assert seen.match_samples(create_samples(subject="aa", run="78"), column).all()
    assert not seen.match_samples(create_samples(seed=1, subject="aa"), column).any()
    # A model across subjects that starts from this encoder has seen the whole subject.
    assert seen.match_samples(others)[::2].tolist() == [True, True, False]


def test_permutation_shuffles_labels_within_each_run():
    samples = create_samples(subject="a" * 12, run=range(12))
    labels = apply_control(samples, ControlConfig("permutation"), WITHIN_SUBJECT).labels
    assert set(map("".join, labels.reshape(12, 2))) == {"xy", "yx"}


def test_confound_analysis_of_one_subject_holds_out_runs():
    samples = create_samples(subject="a" * 12, run=range(12))
    results = {result.variable: result for result in analyze_confounds(samples, WITHIN_SUBJECT)}
    assert results["position in the run"].predicts_label
    assert "column run" not in results
