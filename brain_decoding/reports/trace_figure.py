"""The figure of the state over time."""

from pathlib import PurePath
from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from brain_decoding.core.targets import INTERVAL_LEVEL, parse_measurements
from brain_decoding.reports.figures import COLORS, TITLE_OPTIONS

MAX_RUNS = 8
STRIP_HEIGHT = 0.11
"""Height of a strip of states, on the scale of the probabilities."""


def plot_trace(trace: pd.DataFrame, title: str) -> Figure:
    """Plot each run's predicted value, or its class probabilities under strips of the states.

    Args:
        trace: The table that `predict --trace` writes, indexed by sample.
        title: The figure's title.
    """
    is_regression = "predicted_low" in trace
    classes = [name.removeprefix("p_") for name in trace.filter(regex="^p_")]
    colors = dict(zip(classes, _create_palette(len(classes)), strict=True))
    runs = list(trace.groupby("path", sort=False))
    if len(runs) > MAX_RUNS:
        title += f"; the first {MAX_RUNS} of {len(runs)} runs"
    runs, legend_rows = runs[:MAX_RUNS], max(1, -(-len(classes) // 5))
    figure = Figure(figsize=(11, 0.6 + 0.25 * legend_rows + 2.3 * len(runs)), layout="constrained")
    figure.suptitle(title, parse_math=False, wrap=True)
    all_axes = figure.subplots(len(runs), squeeze=False, sharey=is_regression)[:, 0]
    title_options = TITLE_OPTIONS | {"fontsize": 10}
    for axes, (path, run) in zip(all_axes, runs, strict=True):
        # No directories, as the figure may be published.
        names = run.iloc[0].get("subject", ""), PurePath(str(path)).name[-80:]
        axes.set_title(", ".join(filter(None, names)), loc="left", **title_options)
        run = run.assign(midpoint=(run["window_start"] + run["window_stop"] - 1) / 2)
        if is_regression:
            _draw_values(axes, run)
        else:
            _draw_states(axes, run, colors)
        axes.set_xlabel("Frame at the window's middle")
        axes.margins(x=0)
        axes.spines[["top", "right"]].set_visible(False)
    # The space: matplotlib hides "_name".
    entries: dict[str, Any] = {f" {name}": Patch(color=color) for name, color in colors.items()}
    for axes in all_axes if is_regression else ():
        entries |= {
            label: handle for handle, label in zip(*axes.get_legend_handles_labels(), strict=True)
        }
    legend = figure.legend(
        list(entries.values()),
        [name if is_regression else name[:25] for name in entries],
        loc="outside lower center",
        ncols=-(-len(entries) // legend_rows),
        frameon=False,
    )
    for text in legend.get_texts():
        text.set_parse_math(False)
    return figure


def _draw_values(axes: Any, run: pd.DataFrame) -> None:
    """Draw one run of a regression. If it has several samples, no line joins those."""
    for _, sample in run.groupby(level=0):
        midpoints, marker = sample["midpoint"], "." if len(sample) < 3 else None
        axes.plot(midpoints, sample["predicted"], color=COLORS[0], marker=marker, label="Predicted")
        if sample["predicted_low"].notna().all():
            label = f"{INTERVAL_LEVEL:.0%} interval, as calibrated for whole samples"
            bounds = sample["predicted_low"], sample["predicted_high"]
            axes.fill_between(
                midpoints, *bounds, color=COLORS[0], alpha=0.15, linewidth=0, label=label
            )
        if (
            "label" in sample
            and not np.isnan(observed := parse_measurements(sample["label"])).all()
        ):
            axes.plot(
                midpoints,
                observed,
                "--",
                color="black",
                linewidth=1,
                marker=marker,
                label="Observed",
            )
    axes.set_ylabel("Value")


def _draw_states(axes: Any, run: pd.DataFrame, colors: dict[str, Any]) -> None:
    """Draw one run of a classifier. If it has several samples, no line joins those."""
    strips = {"predicted": "predicted"}
    if "label" in run and run["label"].isin(list(colors)).any():
        strips["label"] = "true"
    for _, sample in run.groupby(level=0):
        midpoints = sample["midpoint"].to_numpy()
        marker = "." if len(sample) < 3 else None
        for name, color in colors.items():
            axes.plot(midpoints, sample[f"p_{name}"], color=color, linewidth=1.2, marker=marker)
        ends = sample["window_start"].min() - 0.5, sample["window_stop"].max() - 0.5
        edges = np.r_[ends[0], (midpoints[1:] + midpoints[:-1]) / 2, ends[1]]
        for level, column in enumerate(strips):
            axes.broken_barh(
                list(zip(edges[:-1], np.diff(edges), strict=True)),
                (1.05 + 1.2 * STRIP_HEIGHT * level, STRIP_HEIGHT),
                facecolors=[colors.get(state, "white") for state in sample[column]],
                antialiased=False,
            )
    heights = 1.05 + STRIP_HEIGHT * (0.5 + 1.2 * np.arange(len(strips)))
    axes.set_yticks([0, 0.5, 1, *heights], ["0", "0.5", "1", *strips.values()])
    axes.set(ylim=(-0.02, heights[-1] + STRIP_HEIGHT / 2), ylabel="Probability")


def _create_palette(count: int) -> np.ndarray:
    if count > 20:
        return colormaps["turbo"](np.linspace(0, 1, count))
    return colormaps["tab10" if count <= 10 else "tab20"](np.arange(count))
