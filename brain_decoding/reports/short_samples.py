"""Samples that are shorter than the window, and the scores of the sites that they come from.

Such samples do not train a model and are tested on fewer frames, so a site with short scans can
score far below the others.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from brain_decoding.core.predictions import SHORT_NOTE
from brain_decoding.core.samples import SampleSet
from brain_decoding.data.acquisition.variables import list_categories
from brain_decoding.errors import format_count, format_truncated_list
from brain_decoding.evaluation.bootstrap import Bootstrap, ConfidenceInterval
from brain_decoding.reports.metric_labels import format_metric, format_score
from brain_decoding.reports.page import Report, Section, to_file_stem
from brain_decoding.reports.results import ConditionResult, RunResult
from brain_decoding.splitting.groups import find_included_samples
from brain_decoding.splitting.selection import select_samples

MIN_SHORT_FRACTION = 0.5
"""Of a site's samples, from which its score is reported beside the others'."""


@dataclass(frozen=True)
class ShortCategory:
    """An acquisition variable, such as the site, of which some values have short samples.

    Attributes:
        name: The variable's name.
        table: One row per value, with its counts of samples and its score.
        warnings: A sentence for each value that has mostly short samples.
    """

    name: str
    table: pd.DataFrame
    warnings: list[str]


def find_excluded_short_samples(samples: SampleSet, results: list[ConditionResult]) -> np.ndarray:
    """Return whether any run excluded each sample as shorter than its window, (samples,)."""
    is_short = np.zeros(len(samples), bool)
    for run in (run for result in results for run in result.runs):
        is_dropped = (run.splits == "unused") & (samples.lengths < (run.training.window or 0))
        if (is_dropped & find_included_samples(samples, split := run.config.data.split)).any():
            is_selected = np.any(select_samples(samples, split), axis=0)
            is_short |= is_dropped & is_selected
    return is_short


def find_tested_short_samples(samples: SampleSet, runs: list[RunResult]) -> np.ndarray:
    """Return whether any run tested each sample on fewer frames than its window, (samples,)."""
    is_short = np.zeros(len(samples), bool)
    for predictions in (run.predictions for run in runs):
        # The notes, unlike `samples.lengths`, are from after acquisition matching.
        is_short[predictions.sample_indices] |= np.char.find(predictions.notes, SHORT_NOTE) >= 0
    return is_short


def list_short_categories(samples: SampleSet, result: ConditionResult) -> list[ShortCategory]:
    """Return the variables with a value whose samples are mostly shorter than the window."""
    is_short = find_excluded_short_samples(samples, [result])
    is_short |= find_tested_short_samples(samples, result.runs)
    if not is_short.any():
        return []
    is_used = is_short | np.any([run.splits != "unused" for run in result.runs], axis=0)
    categories, folds = list_categories(samples), result.config.data.split.folds
    if isinstance(folds, str) and folds in samples.metadata:
        categories[folds] = samples.get_column(folds)
    short_categories = []
    for name, values in categories.items():
        values = np.where(values == "", "none", values)
        fractions = pd.Series(is_short[is_used]).groupby(values[is_used]).mean()
        if fractions.min() < MIN_SHORT_FRACTION <= fractions.max():
            members = {str(value): is_used & (values == value) for value in fractions.index}
            short_categories.append(_score_category(samples, result, name, members, is_short))
    return short_categories


def add_short_sample_scores(
    report: Report, samples: SampleSet, results: list[ConditionResult]
) -> None:
    """Add warnings on short samples and, for the first condition, the scores of their sites."""
    if (is_short := find_excluded_short_samples(samples, results)).any():
        names = format_truncated_list(map(samples.get_name, np.flatnonzero(is_short)), 3)
        report.warnings.append(
            f"{is_short.sum()} sample(s) are shorter than a window, and were excluded from "
            f"training or, if shorter than half a window, from testing too: {names}."
        )
    if categories := list_short_categories(samples, results[0]):
        report.warnings += [text for category in categories for text in category.warnings]
        text = (
            f"The scores of {results[0].name}, which uses {results[0].protocol.describe_input()}. "
            "A shorter sample is left out of training, and is tested on the frames that it has. "
            "A shorter --data.window treats all samples alike."
        )
        tables = {f"short_samples_{to_file_stem(c.name)}": c.table for c in categories}
        report.sections.append(Section("Samples shorter than the window", text, tables=tables))


def _score_category(
    samples: SampleSet,
    result: ConditionResult,
    name: str,
    members: dict[str, np.ndarray],
    is_short: np.ndarray,
) -> ShortCategory:
    """Score each value of the variable `name`, given the mask (samples,) of its `members`."""
    metric, rows = result.target_spec.mean_metric, []
    for value, is_member in members.items():
        seeds = [seed.select(is_member[seed.sample_indices]) for seed in result.predictions]
        score = ConfidenceInterval(np.nan, np.nan, np.nan)
        if len(seeds[0]):
            score = Bootstrap(seeds, with_auroc=False).get_interval(metric)
        counts = is_member.sum(), (is_member & is_short).sum(), len(seeds[0])
        rows.append((value, int(np.median(samples.lengths[is_member])), *map(int, counts), score))
    columns = ["value", "median_frames", "scans", "short_samples", "test_samples", metric]
    table = pd.DataFrame(rows, columns=columns)
    is_flagged = table["short_samples"] >= MIN_SHORT_FRACTION * table["scans"]
    others = [score.value for score in table[metric][~is_flagged & (table["test_samples"] > 0)]]
    bounds = dict.fromkeys(map(format_score, [min(others), max(others)] if others else []))
    comparison = f", against {' to '.join(bounds)} for the other{'s' if others[1:] else ''}"
    warnings = []
    for value, frames, count, short_count, test_count, score in table[is_flagged].to_numpy():
        outcome = "None of them was tested."
        if test_count:
            outcome = (
                f"Its {format_metric(metric)} on {format_count(test_count, 'test sample')} is "
                f"{format_score(score)}{comparison if others else ''}."
            )
        warnings.append(
            f"For {name} {value}, {short_count} of {count} samples (median {frames} frames) are "
            f"shorter than the model's {result.protocol.describe_input()}. {outcome}"
        )
    return ShortCategory(name, table.rename(columns={"value": name}), warnings)
