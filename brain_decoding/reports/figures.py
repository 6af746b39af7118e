"""The figures of reports. They do not use pyplot, so they need no display.

User-supplied text is drawn with `parse_math=False`, so that a dollar sign is literal.
"""

import textwrap
from itertools import cycle
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from brain_decoding.evaluation.bootstrap import ConfidenceInterval
from brain_decoding.reports.metric_labels import format_metric

COLORS = ("#0072B2", "#D55E00", "#009E73", "#CC79A7", "#E69F00", "#56B4E9", "#000000", "#999999")
"""Distinguishable with every common colour vision deficiency."""
MAX_DENSE_CLASSES = 5
"""A larger confusion matrix leaves its zeros blank."""
TITLE_OPTIONS: dict[str, Any] = {"fontsize": 11, "parse_math": False, "y": 1}
"""Without `y`, matplotlib measures every tick label at each draw, to find that same position."""


def create_square_axes(x_label: str, y_label: str, title: str) -> tuple[Figure, Axes]:
    """Return a figure with fixed margins; a layout engine would draw it twice."""
    figure = Figure(figsize=(5, 5))
    axes = figure.add_axes((0.15, 0.11, 0.81, 0.81))
    axes.set_xlabel(x_label, parse_math=False)
    axes.set_ylabel(y_label, parse_math=False)
    axes.set_title(textwrap.shorten(title, 55, placeholder="..."), **TITLE_OPTIONS)
    return figure, axes


def plot_confusion_matrix(counts: np.ndarray, classes: list[str], title: str) -> Figure:
    """Plot `counts` (true class, predicted class), shaded by their fraction of the true class."""
    fractions = counts / counts.sum(axis=1, keepdims=True).clip(min=1)
    ticks, names = range(len(classes)), [name[:30] for name in classes]
    # Long tick labels would otherwise leave the layout engine no room for the axes.
    size = min(20, 2.8 + 0.4 * len(classes) + 0.13 * max(0, max(map(len, names)) - 10))
    figure = Figure(figsize=(size, size), layout="constrained")
    axes = figure.subplots()
    axes.pcolormesh(ticks, ticks, fractions, cmap="Blues", vmin=0, vmax=1)  # imshow is a raster
    axes.invert_yaxis()
    axes.set_xticks(ticks, names, rotation=45, ha="right", parse_math=False)
    axes.set_yticks(ticks, names, parse_math=False)
    axes.set(xlabel="Predicted class", ylabel="True class", aspect="equal")
    axes.set_title(title, wrap=True, **TITLE_OPTIONS)
    for row, column in np.argwhere((counts > 0) | (len(classes) <= MAX_DENSE_CLASSES)):
        color = "white" if fractions[row, column] > 0.5 else "black"
        axes.text(column, row, counts[row, column], ha="center", va="center", color=color)
    return figure


def plot_scores(
    names: list[str], intervals: list[ConfidenceInterval], metric: str, chance: float
) -> Figure:
    """Plot each name's accuracy or r with its confidence interval, and a line at `chance`."""
    figure = Figure(figsize=(7, 1 + 0.3 * len(intervals)), layout="constrained")
    axes = figure.subplots()
    values, lows, highs = np.array(intervals).T
    positions = np.arange(len(intervals))
    axes.hlines(positions, lows, highs, color=COLORS[0], clip_on=False)
    axes.plot(values, positions, "o", color=COLORS[0], clip_on=False)
    axes.axvline(chance, color="grey", linestyle=":")
    axes.set_yticks(positions, names, parse_math=False)
    label, left = "Accuracy (dotted: 1 / classes)", 0.0
    if metric == "r":
        label, left = "Pearson's r", np.nanmin([0, *values, *lows]) - 0.05
    axes.set(xlim=(left, 1), ylim=(len(intervals) - 0.5, -0.5), xlabel=label)
    axes.grid(axis="x", alpha=0.3)
    return figure


def plot_calibration_curves(curves: dict[str, pd.DataFrame]) -> Figure:
    """Plot named curves of `compute_calibration_curve`; marker area shows each bin's count."""
    figure, axes = create_square_axes("Confidence", "Accuracy", "Calibration")
    axes.plot([0, 1], [0, 1], ":", color="grey")
    for color, (name, curve) in zip(cycle(COLORS), curves.items()):
        axes.plot("confidence", "accuracy", data=curve, label=name, linewidth=1, color=color)
        area = 300 * curve["count"] / curve["count"].sum()
        axes.scatter(
            curve["confidence"], curve["accuracy"], area, color=color, alpha=0.7, clip_on=False
        )
    axes.set(xlim=(0, 1), ylim=(0, 1))
    _add_legend(axes)
    return figure


def plot_roc_curves(curves: dict[str, list[pd.DataFrame]], title: str) -> Figure:
    """Plot the curves of `compute_roc_curves`: for each legend entry, one per seed."""
    figure, axes = create_square_axes("False positive rate (1 - specificity)", "Sensitivity", title)
    axes.plot([0, 1], [0, 1], ":", color="grey")
    has_legend = len(curves) <= len(COLORS)  # with more, colours would be ambiguous
    for color, (name, seeds) in zip(cycle(COLORS if has_legend else COLORS[:1]), curves.items()):
        options: dict[str, Any] = {
            "color": color,
            "linewidth": 1.4 if has_legend and not seeds[1:] else 0.8,
        }
        for index, curve in enumerate(seeds):
            label = None if index else f" {name}"  # the space: matplotlib hides "_name"
            axes.plot(
                curve["false_positive_rate"], curve["true_positive_rate"], label=label, **options
            )
    axes.set(xlim=(-0.01, 1.01), ylim=(-0.01, 1.01))
    if has_legend:
        _add_legend(axes, loc="lower right")
    else:
        axes.text(
            0.97, 0.03, f"One curve for each of {len(curves)} classes", ha="right", fontsize=8
        )
    return figure


def plot_sweep(scores: pd.DataFrame, x_factor: str, line_factors: list[str]) -> Figure:
    """Plot accuracy, macro F1 and MCC, or r, R2 and MAE, against one factor.

    Args:
        scores: One row per condition, with its factors and an `Interval` per metric.
        x_factor: The factor on the horizontal axis.
        line_factors: The other factors; each combination of their levels is one line.
    """
    figure = Figure(figsize=(10, 3.4), layout="constrained")
    levels = list(dict.fromkeys(scores[x_factor]))
    names = scores[line_factors].agg(", ".join, axis=1) if line_factors else lambda _: ""
    metrics = ("r", "r2", "mae") if "rmse" in scores else ("accuracy", "f1_macro", "mcc")
    for axes, metric in zip(figure.subplots(1, 3), metrics, strict=True):
        for name, rows in scores.groupby(names, sort=False):
            positions = rows[x_factor].map(levels.index)
            values, lows, highs = np.array(rows[metric].tolist()).T
            axes.plot(positions, values, "o-", label=name)
            axes.fill_between(positions, lows, highs, alpha=0.1)
        axes.set_xticks(range(len(levels)), levels, parse_math=False)
        axes.set_xlabel(x_factor.replace("_", " "), parse_math=False)
        axes.set_ylabel(format_metric(metric, capitalize=True))
    if line_factors:
        _add_legend(axes, loc="upper left", bbox_to_anchor=(1, 1))
    return figure


def plot_distributions(panels: dict[str, dict[str, np.ndarray]]) -> Figure:
    """Draw a box plot with jittered points for each named array, in one panel per title."""
    figure = Figure(figsize=(4 * len(panels), 3.6), layout="constrained")
    rng, all_axes = np.random.default_rng(0), figure.subplots(1, len(panels), squeeze=False)[0]
    for axes, (title, arrays) in zip(all_axes, panels.items(), strict=True):
        axes.boxplot(list(arrays.values()), showfliers=False, showmeans=True, widths=0.5)
        for position, values in enumerate(arrays.values(), 1):
            axes.plot(position + rng.uniform(-0.15, 0.15, len(values)), values, ".", alpha=0.5)
        axes.set_xticks(range(1, len(arrays) + 1), list(arrays), parse_math=False)
        axes.set_title(title)
    return figure


def _add_legend(axes: Any, **options: Any) -> None:
    for text in axes.legend(fontsize=8, **options).get_texts():
        text.set_parse_math(False)
