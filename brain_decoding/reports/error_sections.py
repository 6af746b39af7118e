"""The report's sections on where a model errs: by class, or along a measurement."""

import numpy as np
import pandas as pd

from brain_decoding.core.predictions import Predictions
from brain_decoding.core.targets import INTERVAL_LEVEL
from brain_decoding.evaluation.metrics import compute_calibration_curve, compute_confusion_matrix
from brain_decoding.evaluation.roc import (
    compute_class_scores,
    compute_curve_area,
    compute_roc_curves,
)
from brain_decoding.reports import figures
from brain_decoding.reports.metric_labels import format_metric, format_score
from brain_decoding.reports.page import Section
from brain_decoding.reports.regression_figures import plot_predicted_values, plot_residuals
from brain_decoding.reports.results import ConditionResult, describe_resampling_units

MAX_CURVES = 6


def create_error_sections(results: list[ConditionResult]) -> list[Section]:
    """Return the sections on the first condition's errors, with others' curves for comparison."""
    if results[0].is_regression:
        return [_create_regression_section(results[0])]
    return [_create_class_section(results), _create_calibration_section(results)]


def _create_class_section(results: list[ConditionResult]) -> Section:
    first = results[0]
    table = compute_class_scores(first.predictions)
    text = (
        f"Each class against the rest, for {first.name}. A sample is assigned to its most probable "
        "class."
    )
    if any(np.isfinite([rate.low for rate in (*table["sensitivity"], *table["specificity"])])):
        text += (
            " Sensitivity and specificity have 95% confidence intervals from a bootstrap of "
            f"{describe_resampling_units([first])}."
        )
    section = Section("Sensitivity, specificity and ROC", text, tables={"class_scores": table})
    if not (curves := compute_roc_curves(first.predictions[0])):
        return section
    section.long_tables["roc_curves"] = pd.concat(curves, names=["class"]).reset_index("class")
    if len(first.classes) == 2:  # the two curves are mirror images, so compare the conditions
        positive = table["class"][::-1][table["scans"][::-1].idxmin()]
        compared = [r for r in results if r.classes == first.classes][:MAX_CURVES]
        lines = {r.figure_label: _list_seed_curves(r, positive) for r in compared}
        title = f"Positive class: {positive[:30]}"
    else:
        by_seed = list(map(compute_roc_curves, first.predictions))
        lines = {name: [seed[name] for seed in by_seed] for name in curves}
        title = first.figure_label
    labelled = {
        f"{name[:40]}, AUROC {np.mean(list(map(compute_curve_area, seeds))):.3f}": seeds
        for name, seeds in lines.items()
        if seeds
    }
    section.figures["ROC curves"] = figures.plot_roc_curves(labelled, title)
    if first.seeds[1:]:
        section.text += " Each seed has a curve; tables/roc_curves.csv has the first seed's."
    return section


def _list_seed_curves(result: ConditionResult, class_name: str) -> list[pd.DataFrame]:
    by_seed = map(compute_roc_curves, result.predictions)
    return [curves[class_name] for curves in by_seed if class_name in curves]


def _create_calibration_section(results: list[ConditionResult]) -> Section:
    first = results[0]
    pooled = {r.figure_label: Predictions.concatenate(r.predictions) for r in results[:MAX_CURVES]}
    own = Predictions.concatenate(first.predictions)
    counts = compute_confusion_matrix(own.outputs, own.targets)
    curves = {
        name: compute_calibration_curve(p.outputs, p.targets)[0] for name, p in pooled.items()
    }
    plots = {
        "Confusion matrix": figures.plot_confusion_matrix(
            counts, first.classes, first.figure_label
        ),
        "Calibration": figures.plot_calibration_curves(curves),
    }
    counted = "every seed's predictions" if first.seeds[1:] else "the test samples"
    text = (
        f"The confusion matrix counts {counted} for {first.name}, and is shaded by their fraction "
        "of the true class. A calibrated model follows the dotted line; a marker's area is "
        "proportional to its number of samples."
    )
    return Section("Errors and calibration", text, plots)


def _create_regression_section(result: ConditionResult) -> Section:
    predictions, name = result.predictions[0], result.target_name
    text = (
        f"Each point is a test sample of {result.name}"
        f"{f', with the seed {result.seeds[0]}' if result.seeds[1:] else ''}. Perfect predictions "
        "lie on the dotted line, and the solid line is the least-squares fit. A slope below 1 is "
        "expected: an imperfect model shrinks its predictions towards the training mean, so its "
        "errors correlate with the observed value."
    )
    if not np.isnan(predictions.outputs[:, 1]).all():
        text += (
            f" The residuals are marked by whether the {INTERVAL_LEVEL:.0%} prediction interval "
            "contains the observed value."
        )
    # The scores of several seeds are means, which the points of one seed would not give.
    shown = () if result.seeds[1:] else ("r", "mae")
    scores = [
        f"{format_metric(m)} = {format_score(result.bootstrap.get_interval(m))}" for m in shown
    ]
    arrays = predictions.outputs, predictions.targets
    plots = {
        "Predicted against observed": plot_predicted_values(
            *arrays, name, result.figure_label, scores
        ),
        "Residuals": plot_residuals(*arrays, name, result.figure_label),
    }
    return Section("Predicted and observed values", text, plots)
