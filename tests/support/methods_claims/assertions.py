"""Assertions that the claims of several paragraphs share."""

import re

import pandas as pd

RANGE = r"([\d.]+(?: to [\d.]+)?)"


def assert_range(text, values):
    bounds = list(map(float, text.split(" to ")))
    assert (bounds[0], bounds[-1]) == (min(values), max(values)), text


def count_units(table, unit):
    columns = {"subject": ["subject"], "family group": ["family"], "run": ["subject", "run"]}
    return len(table) if unit == "sample" else len(table[columns[unit]].drop_duplicates())


def assert_sizes(text, tables):
    """Check a phrase such as "8 to 9 samples of 3 subjects"."""
    for part in text.split(" of "):
        counts, unit = re.fullmatch(rf"{RANGE} (.+?)s?", part).groups()
        assert_range(counts, [count_units(table, unit) for table in tables])


def assert_disjoint(p, unit):
    for run in p.runs:
        parts = run.training, run.select("test")
        assert count_units(pd.concat(parts), unit) == sum(count_units(t, unit) for t in parts)


def assert_folds(p, text, runs):
    """Check the tuning folds in `text` against the calls of the splitters."""
    phrases = re.findall(rf"{RANGE} folds by (subject|run|family group|sample)", text)
    assert phrases
    for counts, unit in phrases:
        group_counts = {count_units(run.training, unit) for run in runs}
        bounds = list(map(int, counts.split(" to ")))
        for bound, group_count in ((bounds[0], min(group_counts)), (bounds[-1], max(group_counts))):
            assert (bound, group_count) in p.tuning, text
