"""The scores of training on one value of a column and testing on another, and their section."""

import json
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from brain_decoding.core.predictions import Predictions
from brain_decoding.evaluation.bootstrap import ConfidenceInterval
from brain_decoding.evaluation.within import WithinScores
from brain_decoding.reports.metric_labels import format_metric, format_score
from brain_decoding.reports.page import Report, Section, expand_intervals
from brain_decoding.reports.results import ConditionResult, describe_resampling_units
from brain_decoding.reports.search import get_methods_section

METRICS = {False: ("balanced_accuracy", "accuracy"), True: ("r", "r2", "mae")}
"""By whether the target is a measurement. The heat map shows the first."""
MAX_FINDINGS = 6
MAX_ANNOTATED_SIZE = 6
"""A larger heat map has no room for intervals."""


@dataclass(frozen=True)
class CrossDecodingMatrix:
    """The result of `--cross_decode`.

    Attributes:
        column: The column whose values are the rows and the columns.
        cells: By the values trained and tested on: a result of `score_cell`.
    """

    column: str
    cells: dict[tuple[str, str], dict[str, Any]]

    def tabulate_cells(self, is_regression: bool) -> pd.DataFrame:
        """Return one row per cell."""
        missing = dict.fromkeys(METRICS[is_regression], ConfidenceInterval(*[np.nan] * 3))
        missing_row = missing | {"chance": np.nan, "scans": 0, "note": ""}
        return pd.DataFrame(
            {"trained_on": trained, "tested_on": tested, **missing_row | cell}
            for (trained, tested), cell in self.cells.items()
        )

    def to_dict(self, is_regression: bool) -> dict[str, Any]:
        """Return the entry of metrics.json."""
        table = expand_intervals(self.tabulate_cells(is_regression))
        return {"column": self.column, "cells": json.loads(table.to_json(orient="records"))}


def score_cell(result: ConditionResult, indices: np.ndarray) -> dict[str, Any]:
    """Return the metrics, `chance` and `scans` of the samples at `indices`; or a `note`."""

    def select_cell(seeds: list[Predictions]) -> list[Predictions]:
        return [seed.select(np.isin(seed.sample_indices, indices)) for seed in seeds]

    by_value = {v: select_cell(part.predictions) for v, part in result.by_within_value.items()}
    by_value = {v: seeds for v, seeds in by_value.items() if len(np.unique(seeds[0].targets)) > 1}
    if not by_value:
        return {"note": "Fewer than two labels have a sample that could be tested."}
    # One value keeps the interval over its own groups.
    scores = WithinScores.compute(str(result.protocol.within), by_value)
    row = scores.mean if len(by_value) > 1 else next(iter(scores.scores.values()))
    count = sum(len(seeds[0]) for seeds in by_value.values())
    return {name: row[name] for name in (*METRICS[result.is_regression], "chance")} | {
        "scans": count
    }


def add_cross_decoding(report: Report, matrix: CrossDecodingMatrix, model: ConditionResult) -> None:
    """Add the findings, the section and the Methods sentences of `model`'s matrix."""
    table, column = matrix.tabulate_cells(model.is_regression), matrix.column
    metric = METRICS[model.is_regression][0]
    scored = table[table["note"] == ""]
    if len(scored) <= MAX_FINDINGS:
        report.findings += [
            f"Trained on {column} {row['trained_on']} and tested on {row['tested_on']}: "
            f"{format_metric(metric)} {format_score(row[metric])}, against chance "
            f"{row['chance']:.3f}."
            for _, row in scored.iterrows()
        ]
    else:
        report.findings.append(f"tables/cross_decoding.csv has the scores across {column}s.")
    if unscored_count := len(table) - len(scored):
        first = table[table["note"] != ""].iloc[0]
        report.warnings.append(
            f"{unscored_count} of {len(table)} cross-decoding cells have no score. The first is "
            f"trained on {first['trained_on']} and tested on {first['tested_on']}: {first['note']}"
        )
    intervals = f"from a bootstrap of {describe_resampling_units([model])}"
    if model.has_several_values:
        intervals = f"Student's, of the mean over {model.protocol.within}s"
    methods = (
        f"For cross-decoding, the model was trained in each fold on the training samples of one "
        f"{column}, and tested on the held-out samples of each {column}. The 95% interval of each "
        f"score was {intervals}, without correction for the number of scores."
    )
    get_methods_section(report).text += f" {methods}"
    text = (
        f"{methods}\n\nThe diagonal is cross-validated too, on the same folds. Compare cells "
        "within a column, which share their test samples; rows can differ in their amount of "
        "training data."
    )
    if not model.is_regression:
        text += (
            " Chance is 1 / the number of tested classes, the highest balanced accuracy that is "
            "expected without information."
        )
    if not unscored_count:
        table = table.drop(columns="note")
    figures = {"Cross-decoding matrix": _plot_matrix(table, metric, column)}
    report.sections.insert(1, Section("Cross-decoding", text, figures, {"cross_decoding": table}))


def _plot_matrix(table: pd.DataFrame, metric: str, column: str) -> Figure:
    rows, columns = (list(dict.fromkeys(table[name])) for name in ("trained_on", "tested_on"))
    intervals = np.array(table[metric].tolist()).reshape(len(rows), len(columns), 3)
    is_small = max(intervals.shape[:2]) <= MAX_ANNOTATED_SIZE
    cell_size = 1.1 if is_small else 0.5
    label_size = 0.08 * min(30, max(map(len, rows + columns)))
    size = 2.4 + cell_size * len(columns) + label_size, 1.2 + cell_size * len(rows) + label_size
    figure = Figure(figsize=size, layout="constrained")
    axes, chance = figure.subplots(), np.nan_to_num(table["chance"].min())
    image = axes.pcolormesh(
        intervals[..., 0], cmap="Blues", vmin=chance, vmax=1, edgecolors="white"
    )
    label = f"{format_metric(metric, capitalize=True)} (white: chance or less)"
    figure.colorbar(image, label=label.replace(" (", "\n("))
    for (row, position), value in np.ndenumerate(intervals[..., 0]):
        low, high = intervals[row, position, 1:]
        text = "n/a" if np.isnan(value) else f"{value:.2f}"
        text += f"\n[{low:.2f}, {high:.2f}]" if is_small and not np.isnan(low) else ""
        color = "white" if value > chance + 0.55 * (1 - chance) else "black"
        axes.text(position + 0.5, row + 0.5, text, ha="center", va="center", color=color, size=9)
    for set_ticks, names in ((axes.set_xticks, columns), (axes.set_yticks, rows)):
        set_ticks(np.arange(len(names)) + 0.5, [name[:30] for name in names], parse_math=False)
    if 0.09 * max(map(len, columns)) > cell_size:
        axes.tick_params("x", labelrotation=90)
    axes.invert_yaxis()
    axes.set_xlabel(f"Tested on {column}", parse_math=False)
    axes.set_ylabel(f"Trained on {column}", parse_math=False)
    return figure
