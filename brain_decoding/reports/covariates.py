"""The report's sections on what a model adds to covariates, and on its score within sites."""

from dataclasses import replace

import numpy as np
import pandas as pd

from brain_decoding.core.predictions import Predictions
from brain_decoding.core.samples import SampleSet
from brain_decoding.data.acquisition.variables import is_site_column, list_categories
from brain_decoding.data.covariates.design import resolve_covariate_names
from brain_decoding.evaluation.bootstrap import Bootstrap, compute_interval
from brain_decoding.evaluation.covariates import center_within_sites, predict_with_covariates
from brain_decoding.reports.metric_labels import format_metric
from brain_decoding.reports.page import Report, Section
from brain_decoding.reports.results import ConditionResult, describe_resampling_units

CLASSIFICATION_METRICS = ("auroc", "accuracy", "balanced_accuracy", "loss")
REGRESSION_METRICS = ("r2", "r", "mae")
MIN_FOLD_MEAN_EFFECT = 0.05


def add_covariate_scores(
    report: Report, samples: SampleSet, results: list[ConditionResult]
) -> None:
    """Append the sections that apply to these conditions. Negative controls are left out."""
    results = [result for result in results if not result.source.control]
    if adjusted := [result for result in results if result.config.data.adjust_for]:
        _add_increments(report, samples, adjusted)
    if results and results[0].is_regression:
        _add_fold_mean_finding(report, results[0])
        for column, sites in list_categories(samples).items():
            is_adjusted = column in resolve_covariate_names(
                samples, results[0].config.data.adjust_for
            )
            if is_site_column(column) and len(set(sites)) > 1 and not is_adjusted:
                _add_within_site_scores(report, results, column, sites)
                break


def _add_fold_mean_finding(report: Report, result: ConditionResult) -> None:
    """Give r without the folds' training means, if they change it. Within values, that is done."""
    if len(result.runs) > len(result.seeds) and not result.has_several_values:
        r = Bootstrap([p.without_training_means() for p in result.predictions]).get_interval("r")
        if abs(r.value - result.bootstrap.draws["r"][0]) > MIN_FOLD_MEAN_EFFECT:
            report.findings.append(
                f"The folds differ in their mean label, which lowers the pooled r. With each "
                f"model's training mean subtracted from its predictions, {result.name} has r {r}."
            )


def _add_increments(report: Report, samples: SampleSet, results: list[ConditionResult]) -> None:
    metrics = REGRESSION_METRICS if results[0].is_regression else CLASSIFICATION_METRICS
    rows = []
    for result in results:
        alone, together = (Bootstrap(seeds) for seeds in _pool_predictions(samples, result))
        gains = {m: together.draws[m] - alone.draws[m] for m in metrics}
        scores = {
            "covariates alone": {m: alone.get_interval(m) for m in metrics},
            "covariates and model": {m: together.get_interval(m) for m in metrics},
            "difference": {m: compute_interval(gains[m], len(alone.groups)) for m in metrics},
        }
        rows += [{"condition": result.name, "predictors": k, **v} for k, v in scores.items()]
    alone_score, together_score, gain = (row[metrics[0]] for row in rows[:3])
    names = resolve_covariate_names(samples, results[0].config.data.adjust_for)
    report.findings.append(
        f"The covariates alone ({', '.join(names)}) give {format_metric(metrics[0])} "
        f"{alone_score}. With {results[0].name} it is {together_score}, a difference of {gain:+}."
    )
    model = "linear" if results[0].is_regression else "logistic"
    text = (
        "The scores above are of the adjusted features alone, so they exclude what the covariates "
        f"explain. Here, a {model} regression on the covariates is fitted to each training set and "
        "scored on its test set, alone and with the model's output added to its own. Intervals are "
        f"from a paired bootstrap of {describe_resampling_units(results)}."
    )
    tables = {"covariates": pd.DataFrame(rows)}
    report.sections.append(Section("What the model adds to the covariates", text, tables=tables))


def _pool_predictions(samples: SampleSet, result: ConditionResult) -> list[list[Predictions]]:
    """Return each seed's predictions by the covariates alone, and then those with the model."""
    pooled: list[list[Predictions]] = [[], []]
    for seed, reference in zip(result.seeds, result.predictions, strict=True):
        pairs = []
        for run in (run for run in result.runs if run.seed == seed):
            splits = ["train", "val"] if run.training.is_refitted else ["train"]
            training, option = (
                np.flatnonzero(np.isin(run.splits, splits)),
                run.config.data.adjust_for,
            )
            pairs.append(predict_with_covariates(samples, str(option), training, run.predictions))
        for seeds, parts in zip(pooled, zip(*pairs, strict=True), strict=True):
            joined = Predictions.concatenate(list(parts))
            seeds.append(
                replace(reference, outputs=joined.outputs[joined.sample_indices.argsort()])
            )
    return pooled


def _add_within_site_scores(
    report: Report, results: list[ConditionResult], column: str, sites: np.ndarray
) -> None:
    rows = []
    for result in results:
        seeds = [center_within_sites(p, sites[p.sample_indices]) for p in result.predictions]
        overall, within = result.bootstrap.get_interval("r"), Bootstrap(seeds).get_interval("r")
        rows.append({"condition": result.name, "r": overall, "r_within_sites": within})
    report.findings.append(
        f"{results[0].name}, within each {column}: r {rows[0]['r_within_sites']}, against "
        f"{rows[0]['r']} overall. Only the first excludes differences between sites."
    )
    text = (
        f"The correlation after subtracting each {column}'s mean from both the observed and the "
        "predicted values. The overall scores include whatever the model learned from sites that "
        f"differ in the target; data.adjust_for {column} removes that from the features."
    )
    tables = {"within_sites": pd.DataFrame(rows)}
    report.sections.append(Section("Scores within sites", text, tables=tables))
