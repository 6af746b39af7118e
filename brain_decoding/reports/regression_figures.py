"""The figures of a regression's test samples."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from brain_decoding.core.targets import INTERVAL_LEVEL
from brain_decoding.reports.figures import COLORS, create_square_axes

MAX_VECTOR_POINTS = 5000
"""More points are embedded as an image, which keeps vector files small and quick to open."""


def plot_predicted_values(
    outputs: np.ndarray, targets: np.ndarray, name: str, title: str, scores: Sequence[str] = ()
) -> Figure:
    """Plot predicted against observed values, with the identity and the least-squares line.

    Args:
        outputs: The predicted values and their intervals, (samples, 3).
        targets: The observed values, (samples,).
        name: The measurement's name.
        title: The figure's title.
        scores: Lines of text for the upper left corner.
    """
    figure, axes = create_square_axes(f"Observed {name}", f"Predicted {name}", title)
    predicted = outputs[:, 0]
    _draw_points(axes, targets, predicted, color=COLORS[0])
    (left, right), (bottom, top) = axes.get_xlim(), axes.get_ylim()
    limits = min(left, bottom), max(right, top)
    axes.plot(limits, limits, ":", color="grey")
    if np.ptp(targets) and np.isfinite(predicted).all():
        ends = np.array([targets.min(), targets.max()])
        axes.plot(
            ends,
            np.polynomial.Polynomial.fit(targets, predicted, 1)(ends),
            color="black",
            linewidth=1,
        )
    axes.set(xlim=limits, ylim=limits)
    axes.text(0.03, 0.97, "\n".join(scores), va="top", fontsize=9, transform=axes.transAxes)
    return figure


def plot_residuals(outputs: np.ndarray, targets: np.ndarray, name: str, title: str) -> Figure:
    """Plot residuals against predicted values. The arguments are `plot_predicted_values`'s."""
    figure, axes = create_square_axes(f"Predicted {name}", "Observed minus predicted", title)
    predicted, low, high = outputs.T
    residuals, is_outside = targets - predicted, (targets < low) | (targets > high)
    axes.axhline(0, color="grey", linestyle=":")
    label = f"Within the {INTERVAL_LEVEL:.0%} interval"
    _draw_points(axes, predicted[~is_outside], residuals[~is_outside], color=COLORS[0], label=label)
    if not np.isnan(low).any():
        options = {"color": COLORS[1], "marker": "x", "label": "Outside"}
        _draw_points(axes, predicted[is_outside], residuals[is_outside], **options)
        axes.margins(y=0.15)  # room for the legend
        axes.legend(loc="upper center", ncols=2, fontsize=8, frameon=False)
    return figure


def _draw_points(axes: Axes, x: np.ndarray, y: np.ndarray, **options: Any) -> None:
    options = {"marker": "o", "markeredgewidth": 0 if "marker" not in options else 1} | options
    size, is_rasterized = 5 if len(x) < 200 else 3.5, len(x) > MAX_VECTOR_POINTS
    axes.plot(x, y, linestyle="", markersize=size, alpha=0.6, rasterized=is_rasterized, **options)
