"""Figures of importance and attention."""

from typing import Any

import numpy as np
import pandas as pd
from matplotlib import colormaps
from matplotlib.collections import LineCollection
from matplotlib.colors import ListedColormap, Normalize
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from brain_decoding.reports.explanation.wording import Wording

MAX_TICK_COUNT = 34
MAX_CELL_COUNT = 400
"""Per side of a matrix. With more, a PNG panel would have fewer pixels than cells."""
MAX_COLUMN_COUNT = 4
MAX_REGION_COUNT = 40
MAX_BAR_COUNT = 20
MAX_EDGE_COUNT = 25
MAX_NAME_LENGTH = 34
CHANGE_COLORMAP = "RdBu_r"
IMPORTANCE_COLORMAP = "PuOr_r"
EDGE_COLORS = ["#2166ac", "#c0272d"]
"""Of a negative and of a positive direction."""
NODE_COLOR = "#333333"
NODE_STYLE: dict[str, Any] = {"alpha": 0.6, "linewidths": 0}
EDGE_STYLE: dict[str, Any] = {"linewidth": 1.2, "alpha": 0.8}


def normalize_per_class(importance: np.ndarray) -> np.ndarray:
    """Scale each class of `importance` (classes, ...) to [-1, 1], so that none dominates."""
    maxima = np.nanmax(np.abs(importance), axis=tuple(range(1, importance.ndim)), keepdims=True)
    return importance / np.where(maxima > 0, maxima, 1)


def plot_regions(
    importance: np.ndarray,
    classes: list[str],
    names: list[str],
    label: str,
    signed: np.ndarray | None = None,
) -> Figure:
    """Plot the top regions of each class as a heat map, or those of a regression as bars.

    Args:
        importance: Selects and orders the regions, (classes, regions).
        classes: The names of the rows; [""] for a regression.
        names: The names of all regions.
        label: Of the values.
        signed: Values (classes, regions) to show instead of the importance.
    """
    importance = normalize_per_class(importance)
    values = importance if signed is None else signed
    colormap = IMPORTANCE_COLORMAP if signed is None else CHANGE_COLORMAP
    if classes == [""]:
        shown = np.argsort(-importance[0], kind="stable")[:MAX_BAR_COUNT]
        return _plot_bars(values[0, shown], [names[region] for region in shown], label, colormap)
    best_ranks = (-importance).argsort(axis=1).argsort(axis=1).min(axis=0)
    shown = np.argsort(best_ranks, kind="stable")[:MAX_REGION_COUNT]
    shown = shown[np.lexsort((-importance.max(axis=0)[shown], importance.argmax(axis=0)[shown]))]
    height = 1.6 + 0.3 * max(len(classes), 4) + 0.055 * _get_label_length(names)
    figure = Figure(figsize=(max(6, 2.5 + 0.24 * len(shown)), height), layout="constrained")
    axes, norm = figure.subplots(), create_symmetric_norm(values)
    image = axes.imshow(values[:, shown], colormap, norm, aspect="auto")
    _set_ticks(axes.xaxis, [names[region] for region in shown], rotation=90)
    _set_ticks(axes.yaxis, classes)
    figure.colorbar(image, label=label, pad=0.01)
    return figure


def plot_matrices(
    matrices: dict[str, np.ndarray], names: list[str], label: str, colormap: str
) -> Figure:
    """Plot square matrices on one colour scale.

    Args:
        matrices: Each panel's title and values, (len(names), len(names)).
        names: The tick labels.
        label: The colour bar's label.
        colormap: Centered on zero if it is one of this module's, and else starting at zero.
    """
    has_ticks = len(names) <= MAX_TICK_COUNT
    width = max(2.5, 0.125 * len(names)) if has_ticks else 2.6
    width = max(width, 4) if len(matrices) == 1 else width
    margin = 0.06 * _get_label_length(names) if has_ticks else 0
    figure, panels = _create_panels(list(matrices), (width, width + 0.3), margin)
    values = np.array(list(matrices.values()))
    norm = create_symmetric_norm(values)
    if colormap not in (IMPORTANCE_COLORMAP, CHANGE_COLORMAP):
        norm = Normalize(0, norm.vmax)
    # Vector files then embed one pixel per cell. Resampled colours would compress poorly.
    style = (
        {"interpolation": "none"}
        if len(names) <= MAX_CELL_COUNT
        else {"interpolation_stage": "data"}
    )
    for axes, matrix in zip(panels, values, strict=True):
        image = axes.imshow(matrix, colormap, norm, **style)
        if has_ticks:
            _set_ticks(axes.xaxis, names, rotation=90, fontsize=7)
            _set_ticks(axes.yaxis, names, fontsize=7)
    if not has_ticks:
        figure.supxlabel("Region index", fontsize=10)
    extend = "neither" if np.nanmax(np.abs(values)) <= norm.vmax else "both" if norm.vmin else "max"
    figure.colorbar(image, ax=panels, label=label, extend=extend, aspect=30, shrink=0.8, pad=0.01)
    return figure


def plot_frequencies(
    spectrum: np.ndarray, frequencies: np.ndarray, unit: str, classes: list[str], label: str
) -> Figure:
    """Plot `spectrum` (classes, regions, frequencies) per class, and summed over regions."""
    titles = ["All regions", *classes]
    figure, (total, *panels) = _create_panels(titles, (2.8, 2.3), 0.3, shares_labels=False)
    for index, values in enumerate(spectrum.sum(axis=1)):
        total.plot(frequencies, values, f"C{index % 10}", marker=".", markersize=3, linewidth=1)
    total.set_ylabel("Importance")
    for index, (axes, values) in enumerate(zip(panels, normalize_per_class(spectrum), strict=True)):
        image = _draw_spectrum(axes, values, frequencies, IMPORTANCE_COLORMAP, Normalize(-1, 1))
        axes.title.set_color(f"C{index % 10}")
    legend = "; a line has the colour of its class's title" if any(classes) else ""
    figure.supxlabel(f"Frequency ({unit}){legend}", fontsize=10)
    figure.colorbar(image, ax=[total, *panels], label=label, aspect=30, pad=0.01)
    return figure


def plot_spectrum_pattern(
    pattern: np.ndarray, frequencies: np.ndarray, unit: str, label: str
) -> Figure:
    """Plot a regression's `pattern` (regions, frequencies)."""
    figure, (axes,) = _create_panels([""], (2.8, 2.3), 0.3)
    norm = create_symmetric_norm(pattern)
    image = _draw_spectrum(axes, pattern, frequencies, CHANGE_COLORMAP, norm)
    figure.supxlabel(f"Frequency ({unit})", fontsize=10)
    figure.colorbar(image, label=label, aspect=30, pad=0.01)
    return figure


def plot_time_courses(
    courses: np.ndarray, times: np.ndarray, unit: str, classes: list[str], wording: Wording
) -> Figure:
    """Plot `courses` (classes, 2, frames), which `wording` names."""
    figure, panels = _create_panels(classes, (2.3, 1.7) if classes[1:] else (4, 2.6), 0.3)
    for axes, (own, others) in zip(panels, courses, strict=True):
        axes.axhline(0, color="#dddddd", linewidth=1)
        lines = axes.plot(times, own, "C3", times, others, "C7--")
        if axes is not panels[0]:
            axes.sharey(panels[0])
    panels[0].autoscale(axis="y")
    figure.legend(lines, wording.course_labels, loc="outside upper right", ncols=2)
    figure.supxlabel(f"Time in the window ({unit})", fontsize=10)
    figure.supylabel(wording.course_axis, fontsize=10)
    return figure


def plot_brain(
    title: str,
    points: np.ndarray,
    regions: np.ndarray,
    connections: np.ndarray,
    directions: np.ndarray,
    direction_names: tuple[str, str],
    is_mni: bool,
) -> Figure:
    """Plot one class's regions and top connections in three projections.

    Args:
        title: The class's name.
        points: RAS coordinates, (regions, 3). A region with NaN is omitted.
        regions: Their importance, which sets the marker size, (regions,).
        connections: The importance of connections, (regions, regions), or (0, 0) to draw none.
        directions: Values like `connections`, whose sign sets the edge colour.
        direction_names: The legend of a negative and of a positive sign.
        is_mni: Whether to draw the outline of the MNI brain.
    """
    figure, is_shown = Figure(figsize=(6.2, 2.5)), ~np.isnan(points).any(axis=1)
    sizes = 1 + 50 * (regions.clip(min=0) / max(regions.max(), 1e-30)) ** 2
    edges, handles = np.zeros((len(points), len(points))), []
    if connections.any():
        upper = np.triu(connections, 1).clip(min=0)
        top = upper * (upper >= np.sort(upper, axis=None)[-min(MAX_EDGE_COUNT, len(points))])
        edges = (top + top.T) * np.sign(directions + directions.T)
        handles = [Line2D([], [], color=EDGE_COLORS[i], label=direction_names[i]) for i in (1, 0)]
    draw_graph = _draw_glass_brain if is_mni else _draw_projections
    draw_graph(figure, points[is_shown], sizes[is_shown], edges[np.ix_(is_shown, is_shown)])
    figure.suptitle(title[:60], parse_math=False)
    handles.append(Line2D([], [], c=NODE_COLOR, marker="o", ls="", label="larger: more important"))
    anchor = {"bbox_to_anchor": (0.5, 0), "bbox_transform": figure.transFigure}
    figure.legend(handles=handles, loc="lower center", ncols=3, frameon=False, fontsize=8, **anchor)
    return figure


def plot_removal(table: pd.DataFrame, metric: str, chance: float, unit: str) -> Figure:
    """Plot the removal table's `metric`, accuracy or r, against the number of removed regions."""
    figure = Figure(figsize=(5.5, 3.4), layout="constrained")
    axes = figure.subplots()
    for kind, name in {"top": "Most important", "random": "Random"}.items():
        axes.plot(table["regions_removed"], table[f"{metric}_{kind}"], "o-", label=name)
    axes.axhline(chance, color="grey", linestyle=":", label="1 / classes" if chance else "Chance")
    label = "r of predicted with observed" if metric == "r" else "Accuracy"
    limits = min(0, axes.get_ylim()[0]), 1.03
    axes.set(xlabel=f"{unit.capitalize()}s removed", ylabel=label, ylim=limits)
    axes.locator_params("x", integer=True)
    axes.legend(fontsize=8)
    return figure


def _plot_bars(values: np.ndarray, names: list[str], label: str, colormap: str) -> Figure:
    size = 4 + 0.07 * _get_label_length(names), 0.8 + 0.19 * len(names)
    figure = Figure(figsize=size, layout="constrained")
    axes = figure.subplots()
    axes.barh(range(len(names)), values, color=colormaps[colormap](0.5 + 0.35 * np.sign(values)))
    axes.axvline(0, color=NODE_COLOR, linewidth=0.8)
    _set_ticks(axes.yaxis, names)
    axes.set(xlabel=label, ylim=(len(names) - 0.4, -0.6))
    axes.locator_params("x", nbins=5)
    return figure


def _draw_spectrum(
    axes: Any, values: np.ndarray, frequencies: np.ndarray, colormap: str, norm: Normalize
) -> Any:
    """Draw `values` (regions, frequencies), and return the image."""
    half_bin = frequencies[0] / 2
    extent = half_bin, frequencies[-1] + half_bin, len(values) - 0.5, -0.5
    axes.set_ylabel("Region index", fontsize=8)
    axes.locator_params("y", integer=True)
    return axes.imshow(
        values, colormap, norm, aspect="auto", interpolation="nearest", extent=extent
    )


def _draw_glass_brain(
    figure: Figure, points: np.ndarray, sizes: np.ndarray, edges: np.ndarray
) -> None:
    from nilearn.plotting import plot_glass_brain

    display = plot_glass_brain(None, figure=figure, axes=figure.add_axes((0, 0.08, 1, 0.82)))
    if not edges.any():
        display.add_markers(points, NODE_COLOR, sizes, **NODE_STYLE)
        return
    display.add_graph(
        edges,
        points,
        node_color=NODE_COLOR,
        node_size=sizes,
        edge_cmap=ListedColormap(EDGE_COLORS),
        edge_kwargs=dict(EDGE_STYLE),
        node_kwargs=dict(NODE_STYLE),
    )


def _draw_projections(
    figure: Figure, points: np.ndarray, sizes: np.ndarray, edges: np.ndarray
) -> None:
    """Draw the views of a glass brain on plain axes, which imply no template."""
    pairs = np.argwhere(np.triu(edges))
    colors = np.array(EDGE_COLORS)[(edges[*pairs.T] > 0).astype(int)]
    centers = (points.min(axis=0) + points.max(axis=0)) / 2
    limits = centers[:, None] + np.array([-0.55, 0.55]) * max(np.ptp(points, axis=0).max(), 1)
    margins = {"left": 0.08, "right": 0.99, "bottom": 0.26, "top": 0.88, "wspace": 0.35}
    panels = figure.subplots(1, 3, gridspec_kw=margins)
    for axes, (first, second) in zip(panels, ((0, 2), (1, 2), (0, 1)), strict=True):
        projected = points[:, [first, second]]
        axes.add_collection(LineCollection(list(projected[pairs]), colors=colors, **EDGE_STYLE))
        axes.scatter(*projected.T, sizes, NODE_COLOR, zorder=3, **NODE_STYLE)
        axes.set(aspect="equal", xlim=limits[first], ylim=limits[second])
        axes.set_xlabel(f"{'xyz'[first]} (mm)", fontsize=7, labelpad=1)
        axes.set_ylabel(f"{'xyz'[second]} (mm)", fontsize=7, labelpad=1)
        axes.tick_params(labelsize=6)


def _create_panels(
    titles: list[str], size: tuple[float, float], margin: float, shares_labels: bool = True
) -> tuple[Figure, list[Any]]:
    """Create a grid of titled axes; `size` (per panel) and `margin` are in inches."""
    row_count = -(-len(titles) // MAX_COLUMN_COUNT)
    column_count = -(-len(titles) // row_count)
    figsize = column_count * size[0] + margin + 1.2, row_count * size[1] + margin + 0.3
    figure, panels = Figure(figsize=figsize, layout="constrained"), []
    for index, title in enumerate(titles):
        panels.append(axes := figure.add_subplot(row_count, column_count, index + 1))
        axes.set_title(title[:MAX_NAME_LENGTH], parse_math=False, fontsize=10)
        axes.tick_params(labelsize=8)
        if shares_labels:
            axes.tick_params(labelleft=index % column_count == 0)
            axes.tick_params(labelbottom=index + column_count >= len(titles))
    return figure, panels


def create_symmetric_norm(values: np.ndarray) -> Normalize:
    """Centre the scale on zero, and clip a large matrix's outliers, which would dominate it."""
    magnitudes = np.abs(values[np.isfinite(values)])
    quantile = 0.999 if magnitudes.size > 5000 else 1
    limit = (np.quantile(magnitudes, quantile) if magnitudes.size else 0) or 1
    return Normalize(-limit, limit)


def _set_ticks(axis: Any, names: list[str], fontsize: int = 8, **style: Any) -> None:
    # The end of a long name distinguishes regions; its start is usually the atlas's prefix.
    labels = [n if len(n) <= MAX_NAME_LENGTH else f"…{n[1 - MAX_NAME_LENGTH :]}" for n in names]
    axis.set_ticks(range(len(names)), labels, parse_math=False, fontsize=fontsize, **style)


def _get_label_length(names: list[str]) -> int:
    return min(max(map(len, names)), MAX_NAME_LENGTH)
