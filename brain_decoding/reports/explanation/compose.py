"""Compose the report of `explain`."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from brain_decoding.errors import format_truncated_list
from brain_decoding.explanation.fold_averaging import PooledExplanation
from brain_decoding.reports.explanation import checks, figures, tables
from brain_decoding.reports.explanation.activation import ActivationSections
from brain_decoding.reports.explanation.anatomy import Anatomy
from brain_decoding.reports.explanation.grid import MAX_PANEL_COUNT, SliceLayout
from brain_decoding.reports.explanation.wording import get_panel_titles, get_wording
from brain_decoding.reports.figure_files import format_figure_note
from brain_decoding.reports.page import Report, Section

MAX_CLASSES_IN_FINDINGS = 10

PATTERN_DESCRIPTION = (
    "Importance comes from activation patterns and not from the model's weights, which also serve "
    "to cancel noise. {method} It shows where the signal that the model reads is expressed."
)


def compose_explanation_report(
    title: str, pooled: PooledExplanation, anatomy: Anatomy, fold_names: list[str]
) -> Report:
    """Return a report with every section that applies to the network's inputs.

    Args:
        title: The report's title.
        pooled: The explanations.
        anatomy: The regions.
        fold_names: The name of each of `pooled.folds`.
    """
    provenance = pooled.predictions.provenance
    protocols = dict.fromkeys(str(fold.predictions.provenance.protocol) for fold in pooled.folds)
    header = {"data": str(provenance.source), "protocol": " | ".join(protocols)}
    note = format_figure_note(provenance.source) or format_figure_note(provenance.training_source)
    report = Report(title, header, figure_note=note, with_png=True)
    if provenance.training_source != provenance.source:
        report.header["trained_on"] = str(provenance.training_source)
    checks.add_score(report, pooled)
    is_dense, slices = anatomy.space.is_dense, None
    if anatomy.unit == "voxel":
        slices = SliceLayout(anatomy.space, pooled.maps.regions.mean(axis=0))
    _add_regions(report, pooled, anatomy, slices)
    if not is_dense:
        _add_brains(report, pooled, anatomy)
    if pooled.activation:
        sections = ActivationSections(pooled, pooled.activation, anatomy, slices)
        report.sections += sections.compose_sections()
    if pooled.has_connections:
        _add_connections(report, pooled, anatomy)
    if pooled.maps.spectrum.any():
        _add_frequencies(report, pooled, anatomy)
    _add_feature_kinds(report, pooled)
    if pooled.folds[0].attention:
        _add_attention(report, pooled, anatomy)
    checks.add_removal(report, pooled, anatomy.unit)
    stability = checks.add_stability(report, pooled, anatomy.unit)
    if stability and pooled.is_cross_validated and not is_dense:
        stability.long_tables["regions_by_fold"] = tables.tabulate_folds(
            pooled, anatomy, fold_names
        )
    return report


def _iter_leading_features(
    pooled: PooledExplanation, leading: pd.DataFrame, unit: str
) -> Iterator[str]:
    """Yield a finding for each output, from the table of `tabulate_top_features`."""
    if len(pooled.output_names) > MAX_CLASSES_IN_FINDINGS:
        return
    rows = leading[leading["region_importance"] > 0]
    labels = rows["region"]
    lower, higher = get_wording(pooled).directions if pooled.is_regression else ("lower", "higher")
    if pooled.has_only_activation:  # or a reader would take every leading region as activated
        labels = labels + np.where(rows["activation_pattern"] > 0, f" ({higher})", f" ({lower})")
    if not pooled.is_regression:
        for name, names in labels.groupby(rows["class"]):
            yield f"{name}: the leading {unit}s are {format_truncated_list(names[:3])}."
        return
    if len(labels):
        yield f"The leading {unit}s are {format_truncated_list(labels[:3])}."
    if pooled.has_connections and (top := leading.iloc[0])["connection_importance"] > 0:
        direction = higher if top["with_higher_prediction"] == "higher" else lower
        yield f"The leading connection, {top['connection']}, is {direction}."


def _add_regions(
    report: Report, pooled: PooledExplanation, anatomy: Anatomy, slices: SliceLayout | None
) -> None:
    leading, unit = tables.tabulate_top_features(pooled, anatomy), anatomy.unit
    report.findings += _iter_leading_features(pooled, leading, unit)
    wording = get_wording(pooled)
    method = PATTERN_DESCRIPTION.format(method=wording.pattern_method)
    method = wording.gradient_method if pooled.folds[0].uses_gradients else method
    connections = " and half of each of its connections" if pooled.has_connections else ""
    text = (
        f"{method} A {unit}'s importance is the sum over its own inputs{connections}. "
        f"{wording.importance}"
    )
    leading = leading.rename(columns={"region": unit, "region_importance": f"{unit}_importance"})
    section = Section(f"{unit.capitalize()}s", text, tables={"leading": leading})
    importance, classes = pooled.maps.regions, get_panel_titles(pooled)
    label = wording.relative_label.format(quantity="Importance")
    if anatomy.space.is_dense:
        section.text += f" maps/ holds the values of all {anatomy.space.size:,} {unit}s."
    else:
        section.figures["Regions"] = figures.plot_regions(importance, classes, anatomy.names, label)
        section.long_tables["regions"] = tables.tabulate_regions(pooled, anatomy)
    if slices:
        relative = figures.normalize_per_class(importance)
        section.figures["Importance"] = slices.plot_maps(
            relative, classes, label, figures.IMPORTANCE_COLORMAP
        )
        section.text += f" Grey is outside the mask. {slices.orientation}"
        if len(classes) > MAX_PANEL_COUNT:
            section.text += f" Slices are shown for the first {MAX_PANEL_COUNT} classes."
    elif anatomy.space.is_dense and anatomy.networks:
        section.tables["structures"] = tables.tabulate_structures(pooled, anatomy.networks)
        section.text += " View these CIFTI files on a surface, as in Connectome Workbench."
    report.sections.append(section)


def _add_brains(report: Report, pooled: PooledExplanation, anatomy: Anatomy) -> None:
    section, maps = Section("On the brain", anatomy.coordinate_note), pooled.maps
    if anatomy.coordinates is not None:
        connections = " and the leading connections" if pooled.has_connections else ""
        subject = "The regions" if pooled.is_regression else "Each class's regions"
        section.text = f"{subject}{connections}. {section.text}"
        kind = "Connectome" if pooled.has_connections else "Regions"
        legend, points = get_wording(pooled).directions, anatomy.coordinates
        directions = pooled.connection_directions
        for index, name in enumerate(get_panel_titles(pooled)):
            arrays = maps.regions[index], maps.connections[index], directions[index]
            figure = figures.plot_brain(name, points, *arrays, legend, anatomy.is_mni)
            section.figures[f"{kind} {index + 1} {name}" if name else "Brain"] = figure
    if not anatomy.is_mni:
        report.findings.append(anatomy.coordinate_note)
    if anatomy.volume is not None:
        section.text += " maps/ holds the regions' values as NIfTI images."
    report.sections.append(section)


def _add_connections(report: Report, pooled: PooledExplanation, anatomy: Anatomy) -> None:
    wording, names = get_wording(pooled), anatomy.names
    matrices = {"importance": pooled.maps.connections, "change": pooled.connectivity_change}
    if pooled.is_regression:
        matrices["pattern"] = pooled.connection_directions
    section = Section("Connections", f"{wording.connections} ")
    section.long_tables["connections"] = tables.tabulate_connections(pooled, anatomy)
    if anatomy.networks:
        columns: tables.Columns = {}
        for quantity, values in matrices.items():
            matrices[quantity], names = tables.average_by_network(values, anatomy.networks)
            columns |= tables.build_class_columns(pooled, quantity, matrices[quantity])
        keys = "network_a", "network_b"
        section.long_tables["networks"] = tables.tabulate_pairs(names, keys, columns)
        section.text += "A cell is the mean over the connections between two networks."
    else:
        section.text += "To see them by network, pass --regions with a network column."
    relative = figures.normalize_per_class(matrices["importance"])
    relative_label = wording.relative_label.format(quantity="Importance")
    directions = matrices.get("pattern", matrices["change"])
    for title, label, values, colormap in (
        ("Connections", relative_label, relative, figures.IMPORTANCE_COLORMAP),
        (*wording.direction_figure, directions, figures.CHANGE_COLORMAP),
    ):
        panels = dict(zip(get_panel_titles(pooled), values, strict=True))
        section.figures[title] = figures.plot_matrices(panels, names, label, colormap)
    report.sections.append(section)


def _add_frequencies(report: Report, pooled: PooledExplanation, anatomy: Anatomy) -> None:
    spectrum, frequencies, unit = pooled.maps.spectrum, pooled.frequencies, pooled.frequency_unit
    wording, titles = get_wording(pooled), get_panel_titles(pooled)
    section = Section("Frequencies", wording.frequencies)
    label = wording.relative_label.format(quantity="Importance")
    section.figures["Frequencies"] = figures.plot_frequencies(
        spectrum, frequencies, unit, titles, label
    )
    if pooled.spectrum_pattern is not None:
        section.figures["Spectrum pattern"] = figures.plot_spectrum_pattern(
            pooled.spectrum_pattern[0], frequencies, unit, "Correlation with the prediction"
        )
    if len(titles) <= MAX_CLASSES_IN_FINDINGS:
        peaks = frequencies[spectrum.sum(axis=1).argmax(axis=1)]
        texts = (f"{name} {peak:.3f}".lstrip() for name, peak in zip(titles, peaks, strict=True))
        report.findings.append(f"Leading frequency ({unit}): {', '.join(texts)}.")
    section.long_tables["frequencies"] = tables.tabulate_frequencies(pooled, anatomy)
    report.sections.append(section)


def _add_feature_kinds(report: Report, pooled: PooledExplanation) -> None:
    wording, folds = get_wording(pooled), pooled.folds
    rows = {
        kind: pooled.average_folds(
            [fold.contributions.get(kind, np.zeros(len(fold.output_names))) for fold in folds]
        )
        for kind in dict.fromkeys(kind for fold in folds for kind in fold.contributions)
    }
    values, name = np.array(list(rows.values()), float).T, wording.contribution_column
    columns = {name: values.mean(axis=0)} | tables.build_class_columns(pooled, name, values)
    table, text = pd.DataFrame(columns, list(rows))[values.any(axis=0)], wording.feature_kinds
    if "embedding" in rows:
        text += " Embeddings derive from the graph, but count for a region, not its connections."
    kinds = {"feature_kinds": table.rename_axis("features").reset_index()}
    report.sections.append(Section("Kinds of features", text, tables=kinds))


def _add_attention(report: Report, pooled: PooledExplanation, anatomy: Anatomy) -> None:
    summaries = [fold.attention for fold in pooled.folds if fold.attention]
    terms = pd.concat(pd.DataFrame(summary.graph_term) for summary in summaries)
    table = terms.groupby(terms.index + 1).mean().rename_axis("layer").reset_index()
    if pooled.is_cross_validated:
        table["alpha_sd_over_folds"] = terms.groupby(level=0)["alpha"].std().to_numpy()
    if table["alpha"].any():
        moved = table["attention_moved"]
        report.findings.append(
            f"The graph term moves {moved.min():.0%} to {moved.max():.0%} of a layer's attention; "
            f"alpha is {', '.join(f'{alpha:.2f}' for alpha in table['alpha'])}."
        )
    text = (
        "Mean attention over heads, from a row's regions to a column's, as a multiple of uniform "
        f"attention: {get_wording(pooled).attention_panels}. It shows where information flows, "
        "which need not determine the prediction. Attention moved is the total variation distance "
        "from the layer's attention without alpha G; the score share is the variance of alpha G "
        "along a row, divided by that plus the variance of the query-key term."
    )
    section = Section("Attention", text, tables={"graph_term": table})
    by_layer = np.mean([summary.by_layer for summary in summaries], axis=0)
    by_class = pooled.average_folds([summary.by_class for summary in summaries])
    columns = [f"layer_{layer}" for layer in table["layer"]]
    columns += tables.build_class_columns(pooled, "attention", by_class)
    matrices, names = np.concatenate([by_layer, by_class]) * len(anatomy.names), anatomy.names
    section.long_tables["attention"] = tables.tabulate_pairs(
        names, ("from_region", "to_region"), dict(zip(columns, matrices, strict=True))
    )
    if anatomy.networks:
        matrices, names = tables.average_by_network(matrices, anatomy.networks, with_diagonal=True)
        section.long_tables["network_attention"] = tables.tabulate_pairs(
            names, ("from_network", "to_network"), dict(zip(columns, matrices, strict=True))
        )
    groups = {"layer": ([f"layer {layer}" for layer in table["layer"]], matrices[: len(by_layer)])}
    if not pooled.is_regression:
        groups["class"] = pooled.output_names, matrices[len(by_layer) :]
    for kind, (titles, panels) in groups.items():
        section.figures[f"Attention by {kind}"] = figures.plot_matrices(
            dict(zip(titles, panels, strict=True)), names, "Attention (1: uniform)", "viridis"
        )
    report.sections.append(section)
