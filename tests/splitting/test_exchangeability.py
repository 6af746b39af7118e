from collections import Counter

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from brain_decoding.core.feature_space import FeatureSpace
from brain_decoding.core.provenance import DataSource
from brain_decoding.core.samples import Run, SampleSet
from brain_decoding.data.controls import ControlConfig, apply_control
from brain_decoding.splitting.config import SplitConfig
from brain_decoding.splitting.exchangeability import ExchangeabilityTree


def create_samples(**columns):
    """Each character of a column is a sample's cell. A file's samples adjoin."""
    table = pd.DataFrame({name: list(cells) for name, cells in columns.items()})
    table["path"] = table.get("path", table.index.astype(str))
    runs, starts = pd.factorize(table["path"])[0], 10 * table.groupby("path").cumcount()
    return SampleSet.from_runs(
        [Run(10 * int(count)) for count in np.bincount(runs)],
        np.random.default_rng(0).standard_normal((10 * len(table), 20), np.float32),
        np.column_stack([runs, starts, starts + 10]),
        source=DataSource("test"),
        metadata=table,
        kind="series",
        space=FeatureSpace(20),
    )


def count_labelings(columns, split=SplitConfig(), folds=None, draw_count=300):
    samples, rng = create_samples(**columns), np.random.default_rng(0)
    tree = ExchangeabilityTree.from_samples(samples, split, folds and np.array(list(folds)))
    labels = samples.labels[tree.sample_indices]
    return Counter("".join(labels[tree.draw_permutation(rng)]) for _ in range(draw_count))


@pytest.mark.parametrize(
    ("columns", "options", "expected"),
    [
        ({"subject": "aaabc", "label": "xxxyy"}, {}, "xxxyy yyyxy yyyyx"),
        ({"subject": "aabb", "label": "xyxy"}, {}, "xyxy xyyx yxxy yxyx"),
        # Only families of equal size are exchanged.
        ({"subject": "abcd", "family": "ffgh", "label": "1234"}, {}, "1234 2134 1243 2143"),
        ({"subject": "abcde", "family": "ffggh", "label": "xxxyy"}, {}, "xxxyy xxyxy xyxxy yxxxy"),
        # A measurement that changes between sessions also moves between subjects.
        ({"subject": "aabb", "label": "1234"}, {}, "1234 2134 1243 2143 3412 3421 4312 4321"),
        ({"subject": "aaaaa", "path": "11122", "label": "xxxyy"}, {}, "xxxyy yyyxx"),
        ({"subject": "aaaa", "session": "1122", "label": "xxyy"}, {}, "xxyy yyxx"),
        ({"subject": "aaaa", "path": "1111", "label": "xxyy"}, {}, "xxyy yyxx"),
        ({"subject": "aaa", "path": "111", "label": "xxy"}, {}, "xxy xyx yxx"),
        ({"subject": "abcd", "label": "xyxy"}, {"folds": "0011"}, "xyxy xyyx yxxy yxyx"),
        ({"subject": "abc", "label": "xxy"}, {"folds": "012"}, "xxy xyx yxx"),
        (
            {"subject": "aaaaaa", "kind": "111223", "label": "xyzxyx"},
            {"split": SplitConfig(train_on="kind=1", test_on="kind=2")},
            "xyzxy xzyxy yxzxy yzxxy zxyxy zyxxy xyzyx xzyyx yxzyx yzxyx zxyyx zyxyx",
        ),
    ],
)
def test_labelings_are_uniform_over_those_that_keep_the_structure(columns, options, expected):
    counts = count_labelings(columns, **options)
    assert set(counts) == set(expected.split())
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


def test_control_keeps_the_class_counts_of_a_fold_column():
    samples = create_samples(subject="abcdefgh", fold="00000111", label="xxxxyxyy")
    labelings = {
        "".join(apply_control(samples, ControlConfig("permutation", seed), SplitConfig()).labels)
        for seed in range(8)
    }
    assert len(labelings) > 2
    assert {labels[:5].count("y") for labels in labelings} == {1}


def test_description_names_only_the_distinct_levels():
    samples = create_samples(subject="abcdef", family="ffgghi", label="xyxyxy")
    tree = ExchangeabilityTree.from_samples(samples, SplitConfig(), np.array(list("001101")))
    assert tree.describe() == (
        "between subjects within each family group and fold, and between whole family groups "
        "and folds of equal size"
    )
