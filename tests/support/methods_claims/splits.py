"""The claims of the paragraph on the splits."""

import pandas as pd

from support.methods_claims.assertions import (
    RANGE,
    assert_disjoint,
    assert_range,
    assert_sizes,
    count_units,
)
from support.methods_claims.registry import register_claim


def assert_random_draw(p, text):
    strata = "quantiles of the label" if p.runs[0].state.target_spec.is_regression else "class"
    assert text == f"at random, stratified by {strata}, with seed {p.data['split']['seed']}"


@register_claim(r"The data were split once, by ([\w ]+) \((.+)\)")
def check_single_split(p, unit, draw):
    assert len(p.runs) == 1
    assert p.data["split"]["fold"] is None
    assert_disjoint(p, unit)
    assert_random_draw(p, draw)


@register_claim(r"Each model was trained and tested on the samples of one (\w+)")
def check_within(p, column):
    assert {run.select("train", "val", "test")[column].nunique() for run in p.runs} == {1}


@register_claim(rf"We tested on {RANGE} held-out folds( per subject)? \((.+)\), split by ([\w ]+)")
def check_folds(p, counts, per_subject, definition, unit):
    tests = [run.select("test") for run in p.runs]
    owners = pd.Series(test["subject"].iloc[0] if per_subject else "" for test in tests)
    assert_range(counts, owners.value_counts())
    assert_disjoint(p, unit)
    if definition == "leave-one-run-out":
        assert {count_units(test, "run") for test in tests} == {1}
    elif column := definition.partition("defined by the column ")[2]:
        assert sorted(name for t in tests for name in set(t[column])) == sorted(set(p.used[column]))
    else:
        assert_random_draw(p, definition.removeprefix("drawn "))


@register_claim(r"(Each|The) model was trained on (.+?)(?:, validated on (.+))? and tested on (.+)")
def check_split_sizes(p, article, training, validation, test):
    assert (article == "Each") == (len(p.runs) > 1)
    assert_sizes(training, [run.training for run in p.runs])
    assert_sizes(test, [run.predictions for run in p.runs])
    if validation:
        assert_sizes(validation, [run.select("val") for run in p.runs])
    else:
        assert all(run.state.is_refitted or run.select("val").empty for run in p.runs)


@register_claim("Of the training set, (.+) were also scored out of fold, as validation")
def check_refit(p, sizes):
    assert_sizes(sizes, [run.select("val") for run in p.runs])
    assert len(p.runs[0].state.validation_logits) == len(p.runs[0].select("val"))


@register_claim(
    "Another (.+), whose labels were withheld or missing, were available only to steps .+"
)
def check_unlabelled(p, sizes):
    assert_sizes(sizes, [run.select("pretrain") for run in p.runs])


@register_claim(
    r"Subjects were not held out: (\d+) of the (\d+) test subjects also had samples in .+"
)
def check_subject_overlap(p, seen_count, count):
    subjects = set(p.tested["subject"])
    assert int(count) == len(subjects)
    assert int(seen_count) == len(subjects & set(p.runs[0].training["subject"]))
