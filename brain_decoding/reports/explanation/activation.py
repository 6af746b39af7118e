"""The report's sections on activation: patterns, weights and time courses."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from brain_decoding.explanation.activation import TIME_COURSE_FRACTION
from brain_decoding.explanation.fold_averaging import PooledExplanation
from brain_decoding.explanation.results import ActivationMaps
from brain_decoding.features.spectrum import build_cosine_basis
from brain_decoding.reports.explanation import figures, tables
from brain_decoding.reports.explanation.anatomy import Anatomy
from brain_decoding.reports.explanation.grid import SliceLayout
from brain_decoding.reports.explanation.wording import get_panel_titles, get_wording
from brain_decoding.reports.page import Section


@dataclass(frozen=True)
class ActivationSections:
    """Composes the sections on the activation of a model that has some.

    Attributes:
        pooled: The explanations.
        maps: Their `activation`.
        anatomy: The regions.
        slices: For the voxels of a NIfTI mask.
    """

    pooled: PooledExplanation
    maps: ActivationMaps
    anatomy: Anatomy
    slices: SliceLayout | None

    def compose_sections(self) -> list[Section]:
        """Return the sections that apply."""
        sections = [self._compose_patterns()]
        if self.maps.weights is not None:
            sections.append(self._compose_weights(self.maps.weights))
        if self.maps.cosine_count > 1:
            sections.append(self._compose_time_courses())
        return sections

    def _compose_patterns(self) -> Section:
        pooled, anatomy, unit = self.pooled, self.anatomy, self.anatomy.unit
        quantity = "mean over the window" if self.maps.cosine_count > 1 else "activation"
        wording = get_wording(pooled)
        text = (
            f"{wording.patterns.format(unit=unit, quantity=quantity)} This is the map to interpret "
            "as activation. It is not thresholded, and is no significance test."
        )
        if pooled.uses_reference:
            text += " For a small test set, it is computed on the training samples."
        if not anatomy.space.is_dense:
            text += " Figures show the regions whose activation is most important."
        section = Section("Activation patterns", text)
        if not (pooled.has_only_activation or anatomy.space.is_dense):
            section.text += " The first shows that part of their importance alone."
            label = wording.relative_label.format(quantity="Importance")
            section.figures["Activation importance"] = figures.plot_regions(
                pooled.maps.activation, get_panel_titles(pooled), anatomy.names, label
            )
        section.figures |= self._plot_maps("Patterns", self.maps.pattern, "Pattern")
        if not anatomy.space.is_dense:
            section.long_tables["activation"] = tables.tabulate_activation(pooled, anatomy)
            if pooled.by_within:
                section.long_tables["activation_within"] = pd.concat(
                    {
                        value: tables.tabulate_activation(part, anatomy)
                        for value, part in pooled.by_within.items()
                    },
                    names=["within"],
                ).reset_index("within")
        return section

    def _compose_weights(self, weights: np.ndarray) -> Section:
        unit, wording = self.anatomy.unit, get_wording(self.pooled)
        duration = " throughout the window" if self.maps.cosine_count > 1 else ""
        text = (
            f"{wording.weights} when a {unit}'s normalised activation rises by 1{duration}. Do not "
            f"read weights as activation: a {unit} without any response can have a large weight "
            "because it cancels noise in others, and one with a strong response can have a small "
            "or opposite weight because others carry the same signal."
        )
        if self.pooled.has_branches:
            text += " The model's nonlinear networks enter with their mean gradient."
        relative = figures.normalize_per_class(weights[..., 0])
        section = Section("Weights", text)
        label = wording.relative_label.format(quantity="Weight")
        section.figures = self._plot_maps("Weights", relative, label)
        if self.maps.cosine_count > 1 and not self.anatomy.space.is_dense:
            section.long_tables["cosine_weights"] = tables.tabulate_cosine_weights(
                self.pooled, self.anatomy, weights
            )
        return section

    def _compose_time_courses(self) -> Section:
        frame_count, cosine_count = self.maps.frame_count, self.maps.cosine_count
        cosines = build_cosine_basis(frame_count, cosine_count - 1).numpy() * frame_count**0.5
        basis = np.vstack([np.ones(frame_count), cosines])
        courses = self.maps.time_courses[..., : len(basis)] @ basis
        repetition_time, classes = self.pooled.folds[0].repetition_time, self.pooled.output_names
        unit, wording = self.anatomy.unit, get_wording(self.pooled)
        times = np.arange(frame_count) * (repetition_time or 1)
        time_unit = "seconds" if repetition_time else "frames"
        text = (
            f"{wording.time_courses.format(fraction=TIME_COURSE_FRACTION, unit=unit)} The "
            f"{unit}s are selected on separate samples, so noise alone leaves no gap "
            f"between the curves. The curves are smooth because the model sees {cosine_count} "
            "cosines. Time counts from the window's start, which for a block follows its onset by "
            "any --data.read.delay; several windows of one sample are averaged."
        )
        table = pd.DataFrame(
            {
                "class": np.repeat(classes, frame_count),
                time_unit: np.tile(times, len(classes)),
                **dict(zip(wording.course_columns, np.hstack(list(courses)), strict=True)),
            }
        )
        table, titles = tables.drop_class_column(self.pooled, table), get_panel_titles(self.pooled)
        figure = figures.plot_time_courses(courses, times, time_unit, titles, wording)
        return Section("Time courses", text, {"Time courses": figure}, {}, {"time_courses": table})

    def _plot_maps(self, title: str, values: np.ndarray, label: str) -> dict[str, Figure]:
        classes, names = get_panel_titles(self.pooled), self.anatomy.names
        if self.slices:
            return {title: self.slices.plot_maps(values, classes, label, figures.CHANGE_COLORMAP)}
        if self.anatomy.space.is_dense:
            return {}
        importance = self.pooled.maps.activation
        return {title: figures.plot_regions(importance, classes, names, label, values)}
