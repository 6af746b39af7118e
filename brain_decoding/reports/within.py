"""The report's section on models that are trained within each subject, or each site."""

from typing import Any

import pandas as pd

from brain_decoding.errors import format_count
from brain_decoding.evaluation.within import WithinScores
from brain_decoding.reports.figures import plot_scores
from brain_decoding.reports.methods.statistics import describe_within_statistics
from brain_decoding.reports.metric_labels import format_metric, format_score
from brain_decoding.reports.page import Report, Section
from brain_decoding.reports.results import ConditionResult

MAX_LISTED_VALUES = 30
MAX_FINDINGS = 8


def add_within_scores(report: Report, results: list[ConditionResult]) -> None:
    """Add the scores of each value of `data.split.within`, for the conditions that set it."""
    scored = [(result, _compute_scores(result)) for result in results if result.protocol.within]
    if not scored:
        return
    first, first_scores = scored[0]
    column, unit = first_scores.column, first.protocol.grouping.unit
    rows = [
        {"condition": result.name, scores.column: value, **row}
        for result, scores in scored
        for value, row in scores.scores.items()
    ]
    section = Section(f"Scores by {column}", describe_within_statistics(first))
    if several := [(result, scores) for result, scores in scored if result.has_several_values]:
        section.tables["within_means"] = pd.DataFrame(
            {"condition": result.name, **scores.mean, "values": len(scores.scores), "p": scores.p}
            for result, scores in several
        )
        section.text += (
            f" A small p shows that the label can be decoded in at least some {column}s. It does "
            f"not show that it can in most, that {column}s share a pattern, or that a model "
            f"transfers to another {column}; a confound also gives a small p. It is not corrected "
            "for the number of conditions."
        )
        report.findings += [_format_mean(*pair) for pair in several[:MAX_FINDINGS]]
    section.tables["within_scores"] = pd.DataFrame(rows)
    report.sections.append(section)
    if len(first_scores.scores) > MAX_LISTED_VALUES:
        report.findings.append(f"tables/within_scores.csv has the scores of each {column}.")
        return
    report.findings += [
        f"{first.name}, {column} {value}: {_format_row(row)}, in "
        f"{format_count(row['groups'], unit)}."
        for value, row in first_scores.scores.items()
    ]
    if first.has_several_values:
        metric = first.target_spec.primary_metric
        intervals = [row[metric] for row in first_scores.scores.values()]
        figure = plot_scores(list(first_scores.scores), intervals, metric, first.chance)
        section.figures[f"{format_metric(metric, capitalize=True)} by {column}"] = figure


def _compute_scores(result: ConditionResult) -> WithinScores:
    predictions = {value: part.predictions for value, part in result.by_within_value.items()}
    return WithinScores.compute(str(result.protocol.within), predictions)


def _format_row(row: dict[str, Any]) -> str:
    """Format two scores, of which the last is the one that is tested against chance."""
    if "r" in row:
        return f"MAE {format_score(row['mae'])}, r {row['r']}"
    return f"accuracy {row['accuracy']}, balanced {row['balanced_accuracy']}"


def _format_mean(result: ConditionResult, scores: WithinScores) -> str:
    count, mean = len(scores.scores), scores.mean
    limit = f" (the smallest possible p is {2**-count:g})" if 2**-count > 0.05 else ""
    return (
        f"{result.name}, mean of {count} {scores.column}s: {_format_row(mean)}, against chance "
        f"{mean['chance']:.3f}: p = {scores.p:.2g}{limit}."
    )
