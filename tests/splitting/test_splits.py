import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.model_selection import train_test_split

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource
from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.core.split_plan import GroupColumn
from brain_decoding.errors import InputError
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.folds import assign_folds
from brain_decoding.splitting.groups import compute_group_names
from brain_decoding.splitting.splits import create_split_plan
from brain_decoding.splitting.stratification import compute_strata


def create_samples(subjects, labels, **columns):
    """Return distinct 2 x 2 matrices with these metadata columns."""
    table = pd.DataFrame({"path": "x", "subject": subjects, "label": labels, **columns}).astype(str)
    return SampleSet.from_runs(
        [Run(2)] * len(table),
        np.arange(len(table) * 4, dtype=np.float32).reshape(-1, 2),
        source=DataSource("test"),
        metadata=table,
        kind="connectivity",
        space=FeatureSpace(2),
    )


def assign_splits(samples, config):
    return create_split_plan(samples, config).splits


def is_undivided(partitions, groups):
    return pd.Series(partitions).groupby(np.asarray(groups)).nunique().max() == 1


@settings(derandomize=True, deadline=None, database=None, max_examples=60)
@given(
    st.lists(st.tuples(st.integers(0, 15), st.sampled_from(["a", "b", "c", ""])), min_size=20),
    st.integers(0, 5),
)
def test_no_subject_is_in_two_splits(rows, seed):
    subjects, labels = map(np.array, zip(*rows, strict=True))
    try:
        splits = assign_splits(create_samples(subjects, labels), SplitConfig(seed=seed))
    except InputError:
        return
    is_used = splits != "unused"
    assert is_undivided(np.where(splits == "pretrain", "train", splits)[is_used], subjects[is_used])
    assert set(labels[~is_used]) <= {""}
    assert "" not in labels[np.isin(splits, ["train", "val", "test"])]
    assert set(labels[splits == "train"]) >= set(labels) - {""}


def test_splits_are_stratified_by_class():
    labels = np.repeat(["common", "rare"], [80, 20])
    splits = assign_splits(create_samples(range(100), labels), SplitConfig())
    assert pd.crosstab(splits, labels).to_numpy().tolist() == [[16, 4], [56, 14], [8, 2]]
    assert (splits != assign_splits(create_samples(range(100), labels), SplitConfig(seed=1))).any()


def test_subjects_with_an_identical_sample_share_a_split():
    samples = create_samples(np.arange(40) // 2, ["a", "b"] * 20)
    samples.values[40::4] = samples.values[:40:4]
    samples.values[41::4] = samples.values[1:40:4]
    splits = assign_splits(samples, SplitConfig())
    assert (splits[:20] == splits[20:]).all()


def test_predefined_test_set_is_kept_and_validation_is_drawn_from_training():
    subjects = np.arange(40) // 2
    split_column = np.where(subjects < 5, "test", "train")
    samples = create_samples(subjects, ["a", "b"] * 20, split=split_column, fold=subjects % 4)
    for config, is_test in (
        (SplitConfig(), subjects < 5),
        (SplitConfig(fold=2), subjects % 4 == 2),
    ):
        splits = assign_splits(samples, config)
        assert ((splits == "test") == is_test).all()
        assert (splits == "val").sum() == 4
    with pytest.raises(InputError, match="are 0, 1, 2, 3"):
        assign_splits(samples, SplitConfig(fold=7))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"test": 0}, ["train", "val", "train", "unused"]),
        ({"test": 0, "val": 0}, ["train", "train", "train", "unused"]),
        ({"val": 0}, ["train", "val", "test", "unused"]),
    ],
)
def test_zero_test_fraction_overrides_the_split_column(options, expected, caplog):
    column = np.repeat(["train", "val", "test", "unused"], 4)
    samples = create_samples(np.arange(16) // 2, ["a", "b"] * 8, split=column)
    assert (
        assign_splits(samples, SplitConfig(**options)).tolist() == np.repeat(expected, 4).tolist()
    )
    assert ("samples marked as held out" in caplog.text) == ("test" in options)


def test_zero_test_fraction_keeps_a_fold_as_the_test_set():
    samples = create_samples(np.arange(40) // 2, ["a", "b"] * 20)
    splits = assign_splits(samples, SplitConfig(fold=1, test=0))
    assert splits.tolist() == assign_splits(samples, SplitConfig(fold=1)).tolist()
    assert (splits == "test").sum() == 8


def test_strata_equal_those_of_a_pandas_crosstab():
    rng = np.random.default_rng(0)
    groups, labels = rng.integers(5, 40, 60), rng.choice(["b", "a", "c"], 60)
    has_class = pd.crosstab(groups, labels) > 0
    # Saved splits depend on this numbering: by the last class first.
    codes = has_class.to_numpy() @ [1, 2, 4]
    ids, stratum_indices = compute_strata(groups, labels)
    assert ids.tolist() == has_class.index.tolist()
    assert stratum_indices.tolist() == pd.factorize(codes, sort=True)[0].tolist()


def test_scan_and_benchmark_splits_match_published_protocols():
    labels = np.arange(7443) % 7
    samples = create_samples("", labels)
    splits = assign_splits(samples, SplitConfig(by="scan"))
    assert [(splits == split).sum() for split in ("train", "val", "test")] == [5210, 744, 1489]

    rest, test = train_test_split(range(7443), test_size=0.2, stratify=labels, random_state=123)
    inner = range(len(rest))
    _, val = train_test_split(inner, test_size=0.125, stratify=labels[rest], random_state=123)
    splits = assign_splits(samples, SplitConfig(by="benchmark"))
    assert set(np.flatnonzero(splits == "test")) == set(test)
    assert set(np.flatnonzero(splits == "val")) == set(np.array(rest)[val])


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, "..............TTvv..TT....TT....TT..vv.."),
        ({"seed": 3, "label_share": 0.5}, "..TTpp..pp..........ppTTvvppTTppTTppvvpp"),
        ({"fold": 2, "val_from_fold": 0.5}, "..............TT....vv....TT....vv......"),
        ({"by": "scan"}, "T..v....T...T..v......v.Tv........TTTT.."),
    ],
)
def test_seed_gives_the_same_splits_as_in_format_1_runs(options, expected):
    samples = create_samples(np.arange(40) // 2, list("abacbcaa") * 5)
    codes = {"train": ".", "pretrain": "p", "val": "v", "test": "T"}
    assert "".join(map(codes.get, assign_splits(samples, SplitConfig(**options)))) == expected


def test_seed_gives_the_same_folds_as_in_format_1_runs():
    samples = create_samples(np.arange(40) // 2, list("abacbcaa") * 5)
    assert (
        "".join(assign_folds(samples, SplitConfig(folds=3, seed=1))[::2]) == "00112202121021210100"
    )


@pytest.mark.parametrize(
    ("column", "group"), [("family", None), ("Family", None), ("site", "site")]
)
@pytest.mark.parametrize(
    "options", [{}, {"label_share": 0.5}, {"fold": 1}, {"fold": 0, "val_from_fold": 0.5}]
)
def test_no_split_or_fold_divides_a_group(column, group, options):
    subjects = np.arange(120) // 2
    samples = create_samples(subjects, ["a", "b"] * 60, **{column: subjects % 20})
    config = SplitConfig(group=group, **options)
    plan = create_split_plan(samples, config)
    assert {"train", "val", "test"} <= set(plan.splits)
    assert len(set(plan.groups)) == 20
    for partitions in (plan.splits, plan.groups, assign_folds(samples, config)):
        assert is_undivided(partitions, subjects % 20)


def test_grouping_by_subject_ignores_the_family_column():
    subjects, labels = np.arange(60) // 2, ["a", "b"] * 30
    related = create_samples(subjects, labels, family=subjects % 10)
    expected = assign_splits(create_samples(subjects, labels), SplitConfig())
    assert assign_splits(related, SplitConfig(group="subject")).tolist() == expected.tolist()


@pytest.mark.parametrize(
    ("subjects", "families", "expected"),
    [
        ("1 2 3 4 5 6", "x x - - n/a n/a", "1 1 3 4 5 6"),  # missing cells link nothing
        ("1 1 2 3", "x - x y", "1 1 1 3"),  # one cell covers all samples of its subject
        ("4 3 3 2 2 1 5", "x x y y z z w", "1 1 1 1 1 1 5"),  # a subject in two families joins them
        ("1 - 2", "x x y", "1 1 2"),  # a family stands in for a missing subject
    ],
)
def test_groups_are_connected_components_of_subjects_and_families(subjects, families, expected):
    subjects, families = (cells.replace("-", "").split(" ") for cells in (subjects, families))
    samples = create_samples(subjects, "a", family=families)
    assert compute_group_names(samples, GroupColumn("family")).tolist() == expected.split()


@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({}, {"group": "site"}, "`data.split.group` is site, .* columns path, subject, label"),
        ({}, {"group": "site", "by": "scan"}, "`data.split.by` scan ignores groups"),
        ({"family": "x"}, {}, r"1 family group\(s\) are too few .* `data.split.group` subject"),
        ({"family": list("xxxxyyyy")}, {"fold": 0}, r"2 labelled family group\(s\) .* 5 folds"),
        (
            {"family": list("xxxxyyzz"), "split": ["test"] * 2 + ["train"] * 6},
            {},
            "the family x in two splits.* `data.split.group` subject",
        ),
        (
            {"family": ["", "", *"xxyyzz"], "split": ["test"] + ["train"] * 7},
            {},
            "the subject 0 in two splits.* `data.split.by` scan",
        ),
    ],
)
def test_group_errors_name_the_column_and_a_remedy(columns, options, message):
    samples = create_samples(np.arange(8) // 2, ["a", "b"] * 4, **columns)
    with pytest.raises(InputError, match=message):
        create_split_plan(samples, SplitConfig(**options))
