"""The validity checks of an explanation: the score, removal of regions, and stability."""

from collections.abc import Callable
from dataclasses import replace
from operator import attrgetter
from typing import Any

import numpy as np
import pandas as pd
from scipy.stats import binomtest, pearsonr

from brain_decoding.core.predictions import Predictions
from brain_decoding.errors import format_count, format_truncated_list
from brain_decoding.evaluation.bootstrap import Bootstrap
from brain_decoding.evaluation.metrics import compute_metrics
from brain_decoding.evaluation.significance import run_contrast_test
from brain_decoding.explanation.fold_averaging import PooledExplanation
from brain_decoding.explanation.results import ImportanceMaps, compute_nanmean
from brain_decoding.reports.explanation.figures import plot_removal
from brain_decoding.reports.explanation.tables import drop_class_column
from brain_decoding.reports.explanation.wording import get_wording
from brain_decoding.reports.metric_labels import format_score
from brain_decoding.reports.page import Report, Section

MAX_INTEGRATION_ERROR = 0.1


def add_score(report: Report, pooled: PooledExplanation) -> None:
    """Add the accuracy or r on the explained samples, and warnings about the data and model."""
    predictions = pooled.predictions
    provenance, protocol = predictions.provenance, predictions.provenance.protocol
    if provenance.source.is_simulated:
        report.warnings.append("The data are simulated.")
    elif provenance.training_source.is_simulated:
        report.warnings.append("The model was trained on simulated data.")
    if protocol.is_training_set:
        report.warnings.append(
            "The model has no test set, so it is explained on its training samples. No score here "
            "is held out, and importance can reflect overfitting. Pass a --data.source of other "
            "subjects, or explain a crossval directory."
        )
    elif protocol.has_subject_overlap or protocol.has_inferred_groups:
        report.warnings.append(
            "The model may have seen these subjects, so importance can reflect subject identity."
        )
    if protocol.uses_whole_runs:
        report.warnings.append("The model sees whole runs, so importance can reflect run length.")
    wording = get_wording(pooled)
    score, failure = (_describe_correlation if pooled.is_regression else _describe_accuracy)(pooled)
    report.findings.append(
        f"{score} on the {len(set(predictions.sample_indices))} {_get_split_name(pooled)} samples "
        f"explained here, of {format_count(len(set(predictions.groups)), protocol.grouping.unit)}."
    )
    if adjustment := pooled.folds[0].adjustment:
        target = " and the target's residual on the covariates" if pooled.is_regression else ""
        report.findings.append(
            f"The model is adjusted: {adjustment}. Importance, patterns and the removal check use "
            f"the adjusted features{target}."
        )
    if failure:
        report.warnings.append(
            f"{failure}. The importance is then noise, and says nothing about the brain."
        )
    if pooled.uses_reference:
        report.findings.append(
            f"A test set has too few samples to be split in two. {wording.small_test_set} "
            "statistics of the model's training samples, which also rank the features to remove."
        )
    if absent := sorted({*predictions.target_spec.classes} - {*pooled.output_names}):
        report.warnings.append(f"Classes omitted for lack of test samples: {', '.join(absent)}.")
    if (error := max(fold.integration_error for fold in pooled.folds)) > MAX_INTEGRATION_ERROR:
        report.warnings.append(
            f"Integrated gradients miss {error:.0%} of the change in the {wording.outputs}. Raise "
            "--steps; if that does not help, the network is discontinuous between the baseline and "
            "a window."
        )


def add_removal(report: Report, pooled: PooledExplanation, unit: str) -> None:
    """Add the comparison of removing the most important regions with removing random ones."""
    rows, folds = [], [fold for fold in pooled.folds if fold.removals]
    if not folds:
        report.warnings.append(f"The samples are too few for the check by removal of {unit}s.")
        return
    for results in zip(*(fold.removals for fold in folds), strict=True):
        variants = zip(*([result.top, *result.random] for result in results), strict=True)
        top, *random = (Predictions.concatenate(list(parts)) for parts in variants)
        row: dict[str, Any] = {"regions_removed": results[0].region_count}
        top_scores, *draws = (_compute_scores(pooled, variant) for variant in (top, *random))
        for index, (name, score) in enumerate(top_scores.items()):
            row[f"{name}_top"] = score
            row[f"{name}_random"] = np.mean([draw[name] for draw in draws])
            if index == 0:
                row["difference"] = run_contrast_test([(1, [top]), (-1, random)])[0]
        rows.append(row)
    table, row = pd.DataFrame(rows), rows[min(2, len(rows) - 1)]
    spec = pooled.predictions.target_spec
    metric, noun = spec.mean_metric, "the MAE" if pooled.is_regression else "accuracy"
    scores = rows[0][f"{metric}_top"], row[f"{metric}_top"], row[f"{metric}_random"]
    window_count = sum(fold.window_count for fold in folds)
    intact, without_top, without_random = map(format_score, scores)
    report.findings.append(
        f"Without the {row['regions_removed']} most important {unit}s, {noun} in {window_count} "
        f"sampled windows goes from {intact} to {without_top}, and without as many random ones to "
        f"{without_random}: a difference of {format_score(row['difference'], '+')}."
    )
    groups = f"{pooled.predictions.provenance.protocol.grouping.unit}s"
    exception = ", or in a small test set the training samples," if pooled.uses_reference else ""
    text = (
        f"All inputs that describe a removed {unit} are set to their means; the model is not "
        f"retrained. The {_get_split_name(pooled)} {groups} are split in two, and each half loses "
        f"the {unit}s that the other half{exception} ranks first. The check uses "
        f"{window_count} windows. The 95% interval is a "
        f"bootstrap of {groups}; {get_wording(pooled).removal_scores}."
    )
    chance = 0 if pooled.is_regression else 1 / len(pooled.folds[0].output_names)
    figures = {"Removal": plot_removal(table, spec.primary_metric, chance, unit)}
    report.sections.append(Section(f"Removing {unit}s", text, figures, {"removal": table}))


def add_stability(report: Report, pooled: PooledExplanation, unit: str) -> Section | None:
    """Add and return the section on the correlation of importance between folds or halves."""
    if not pooled.replicates:
        report.warnings.append("The samples are too few to measure the stability of importance.")
        return None
    getters: dict[str, Callable[[ImportanceMaps], np.ndarray]] = {f"{unit}s": attrgetter("regions")}
    if pooled.has_connections:
        getters["connections"] = _extract_upper_triangle
    if len(pooled.frequencies) > 1 and pooled.maps.spectrum.any():
        getters["frequencies"] = lambda maps: maps.spectrum.sum(axis=1)
    # The folds of two subjects' models are not replicates of one map.
    parts = list(pooled.by_within.values()) or [pooled]
    measures = {
        name: compute_nanmean([part.compute_stability(get_values) for part in parts])
        for name, get_values in getters.items()
    }
    within = pooled.predictions.provenance.protocol.within
    if pooled.is_cross_validated:
        compared = f"the folds of each {within}" if parts[1:] else f"the {len(pooled.folds)} folds"
        caveat = "Folds have different test samples, but can share training samples."
    else:
        compared = f"two halves of the {_get_split_name(pooled)} samples"
        caveat = "Both use one model; explain a crossval directory to include retraining."
    means = {name: compute_nanmean(values) for name, values in measures.items()}
    if texts := [f"{mean:.2f} for {name}" for name, mean in means.items() if np.isfinite(mean)]:
        report.findings.append(f"Importance correlates between {compared} at {', '.join(texts)}.")
    # Below this, the replicates' mean has a Spearman-Brown reliability under 0.5.
    count = min(len(part.replicates) for part in parts)
    min_correlation = 1 / (count + 1)
    if pooled.is_cross_validated and pooled.uses_reference:
        # The same criterion, where sharing training samples makes noise correlate at 1/(count-1).
        min_correlation = (3 * count - 2) / ((count + 2) * (count - 1))
        caveat += f" Noise alone would correlate at up to {1 / (count - 1):.2f}."
    for name, values in measures.items():
        if unstable := [pooled.output_names[i] for i in np.flatnonzero(values < min_correlation)]:
            classes = "" if pooled.is_regression else f" of {format_truncated_list(unstable, 8)}"
            report.warnings.append(
                f"The {name}{classes} correlate weakly between {compared}. Do not interpret "
                f"individual {name}."
            )
    text = (
        f"The mean Pearson correlation of importance between {compared}, excluding constant "
        f"{unit}s. {caveat}"
    )
    table = drop_class_column(pooled, pd.DataFrame({"class": pooled.output_names, **measures}))
    if parts[1:]:
        between = pooled.compute_stability(attrgetter("regions"), [part.maps for part in parts])
        table[f"{unit}s_across_{within}"] = between
        report.findings.append(
            f"Each {within} has separate models. The figures show the mean of all {len(parts)}, "
            f"which assumes that their {unit}s correspond. Their importance correlates from one "
            f"{within} to another at {compute_nanmean(between):.2f}."
        )
    report.sections.append(Section("Stability", text, tables={"stability": table}))
    return report.sections[-1]


def _get_split_name(pooled: PooledExplanation) -> str:
    return "training" if pooled.predictions.provenance.protocol.is_training_set else "test"


def _extract_upper_triangle(maps: ImportanceMaps) -> np.ndarray:
    return maps.connections[:, *np.triu_indices(maps.regions.shape[1], 1)]


def _describe_accuracy(pooled: PooledExplanation) -> tuple[str, str | None]:
    """Return a clause on the score and, unless it is significant, one that says so."""
    predictions = pooled.predictions
    # The accuracy of random predictions with the model's own class frequencies.
    one_hot = np.eye(predictions.outputs.shape[1])[predictions.outputs.argmax(axis=1)]
    chance = float(one_hot.mean(axis=0)[predictions.targets].mean())
    test = binomtest(int(predictions.is_correct.sum()), len(predictions), chance, "greater")
    failure = f"The accuracy on these samples is not significantly above chance ({chance:.3f})"
    return f"Accuracy is {test.statistic:.3f}", failure if test.pvalue > 0.05 else None


def _describe_correlation(pooled: PooledExplanation) -> tuple[str, str | None]:
    """Return the clauses of `_describe_accuracy` for a regression."""
    centered = _center_within(pooled, pooled.predictions)
    interval = Bootstrap([centered]).get_interval("r")
    is_significant = interval.low > 0
    if np.isnan(interval.low) and np.isfinite(interval.value):  # too few groups to resample
        test = pearsonr(centered.outputs[:, 0], centered.targets, alternative="greater")
        is_significant = test.pvalue < 0.05
    within = pooled.predictions.provenance.protocol.within
    scope = f" within each {within}" if within else ""
    score = (
        f"Predicted and observed values correlate{scope} at r = {interval}, with a mean absolute "
        f"error (MAE) of {format_score(pooled.predictions.sample_scores.mean())},"
    )
    failure = "The correlation of predicted with observed values is not significantly above 0"
    return score, None if is_significant else failure


def _center_within(pooled: PooledExplanation, predictions: Predictions) -> Predictions:
    """Subtract the means of each value of `data.split.within`, which its own model knows."""
    keys = {
        i: fold.within_value or "" for fold in pooled.folds for i in fold.predictions.sample_indices
    }
    values = pd.DataFrame(np.column_stack([predictions.targets, predictions.outputs]))
    means = values.groupby(np.array([keys[i] for i in predictions.sample_indices])).transform(
        "mean"
    )
    centered = (values - means).to_numpy()
    return replace(predictions, targets=centered[:, 0], outputs=centered[:, 1:])


def _compute_scores(pooled: PooledExplanation, predictions: Predictions) -> dict[str, float]:
    """Return the scores of the removal check; first the one whose difference is tested."""
    if pooled.is_regression:
        centered = _center_within(pooled, predictions)
        correlation = compute_metrics(centered.outputs, centered.targets).get("r", np.nan)
        return {"mae": predictions.sample_scores.mean(), "r": correlation}
    probabilities = predictions.outputs[np.arange(len(predictions)), predictions.targets]
    return {"accuracy": predictions.is_correct.mean(), "right_probability": probabilities.mean()}
