"""The report of a run, a cross-validation or a study."""

import platform
from importlib.metadata import version
from typing import Any

import numpy as np
import pandas as pd

from brain_decoding import __version__
from brain_decoding.core.predictions import Predictions
from brain_decoding.core.samples import SampleSet
from brain_decoding.core.targets import INTERVAL_LEVEL
from brain_decoding.errors import format_count
from brain_decoding.evaluation.analysis import ConfoundAnalysis
from brain_decoding.evaluation.bootstrap import MIN_GROUP_COUNT
from brain_decoding.evaluation.metrics import compute_calibration_curve
from brain_decoding.evaluation.prediction_files import compute_prediction_metrics
from brain_decoding.reports import figures
from brain_decoding.reports.across_orders import add_across_order_scores
from brain_decoding.reports.block_order import add_block_orders
from brain_decoding.reports.comparisons import Contrast, add_comparisons, list_pairwise_contrasts
from brain_decoding.reports.confounds import add_confound_analysis
from brain_decoding.reports.covariates import add_covariate_scores
from brain_decoding.reports.error_sections import create_error_sections
from brain_decoding.reports.figure_files import format_figure_note
from brain_decoding.reports.methods.compose import describe_methods
from brain_decoding.reports.metric_labels import format_metric, format_score, list_reported_metrics
from brain_decoding.reports.page import METHODS_TITLE, Report, Section
from brain_decoding.reports.results import ConditionResult, describe_resampling_units
from brain_decoding.reports.score_warnings import iter_score_warnings
from brain_decoding.reports.short_samples import add_short_sample_scores
from brain_decoding.reports.within import add_within_scores

LIBRARIES = "torch lightning torch-geometric torchmetrics numpy scipy scikit-learn"
MAX_FINDINGS = 8


def compose_report(
    title: str,
    samples: SampleSet,
    results: list[ConditionResult],
    contrasts: list[Contrast] | None = None,
    analysis: ConfoundAnalysis | None = None,
) -> Report:
    """Score and compare conditions, and analyse potential confounds.

    Args:
        title: The report's title.
        samples: The samples that all conditions used.
        results: The conditions. The first is described in detail.
        contrasts: The comparisons to test; by default, all pairs that differ in one factor.
        analysis: That of the first condition's split settings; by default it is computed.
    """
    analysis = analysis or ConfoundAnalysis.compute(samples, results[0].config.data.split)
    scores = pd.DataFrame(map(_compute_scores, results))
    header = {key: " | ".join(scores[key].unique()) for key in ("data", "protocol")}
    report = Report(title, header, list(iter_score_warnings(samples, results)))
    # If only some conditions are controls, their `figure_label` marks them.
    if len(notes := {format_figure_note(result.source) for result in results}) == 1:
        report.figure_note = notes.pop()
    elif all(result.source.is_simulated for result in results):
        report.figure_note = format_figure_note(results[0].source)
    if len(results) <= MAX_FINDINGS:
        report.findings += map(_format_finding, results, scores.to_dict("records"))
    redundant = [key for key in header if scores[key].nunique() == 1]
    if all(r.protocol.group_column == "subject" or r.pools_subject_models for r in results):
        redundant.append("groups")
    report.sections.append(_create_scores_section(results, scores.drop(columns=redundant)))
    add_across_order_scores(report, analysis.designs, results)
    add_within_scores(report, results)
    comparison_count = add_comparisons(report, contrasts or list_pairwise_contrasts(results))
    report.sections += create_error_sections(results)
    add_short_sample_scores(report, samples, results)
    if len(alphas := _tabulate_alphas(results)):
        text = "Each layer's alpha in the best checkpoint: mean, minimum and maximum over runs."
        report.sections.append(Section("Learned graph bias", text, tables={"alphas": alphas}))
    add_covariate_scores(report, samples, results)
    add_confound_analysis(report, analysis.confounds, results)
    add_block_orders(report, analysis.designs, results[0])
    confound_count = sum(not confound.is_constant for confound in analysis.confounds)
    methods = describe_methods(samples, results, comparison_count, confound_count)
    report.sections += [Section(METHODS_TITLE, methods), _create_runs_section(results)]
    return report


def _format_finding(result: ConditionResult, row: dict[Any, Any]) -> str:
    metrics = ("r", "mae") if result.is_regression else ("accuracy", "auroc")
    scores = ", ".join(f"{format_metric(name)} {format_score(row[name])}" for name in metrics)
    subjects = f" of {format_count(row['subjects'], 'subject')}" if row["subjects"] else ""
    mark = " (simulated)" if result.source.is_simulated else ""
    return f"{result.name}: {scores}, on {row['scans']} samples{subjects}{mark}."


def _compute_scores(result: ConditionResult) -> dict[str, Any]:
    seeds, bootstrap = result.predictions, result.bootstrap
    metrics = list_reported_metrics(result.is_regression)
    row: dict[str, Any] = {
        **result.factors,
        **{name: bootstrap.get_interval(name) for name in metrics},
    }
    if not result.is_regression:
        pooled = Predictions.concatenate(seeds)
        row["ece"] = compute_calibration_curve(pooled.outputs, pooled.targets)[1]
    return row | {
        "scans": len(seeds[0]),
        "subjects": len(set(seeds[0].metadata.get("subject", ())) - {""}),
        "groups": len(bootstrap.groups),
        "seeds": len(seeds),
        "seed_range": np.ptp([seed.sample_scores.mean() for seed in seeds]) if seeds[1:] else None,
        "data": str(result.source),
        "protocol": str(result.protocol),
    }


def _describe_scores(results: list[ConditionResult]) -> str:
    has_seeds = any(result.seeds[1:] for result in results)
    text = f"Pooled over test samples{' and averaged over seeds' if has_seeds else ''}"
    units = describe_resampling_units(results)
    if any(len(result.bootstrap.groups) >= MIN_GROUP_COUNT for result in results):
        text += f", with 95% confidence intervals from a bootstrap of {units}."
    else:
        text += f". Confidence intervals need at least {MIN_GROUP_COUNT} test {units}."
    if results[0].is_regression:
        text += (
            " MAE and RMSE are the mean absolute and root-mean-square errors, in the label's unit. "
            "R² is negative if the test samples' own mean predicts better than the model. Coverage "
            f"is the fraction of observed values within their {INTERVAL_LEVEL:.0%} prediction "
            "intervals."
        )
    else:
        text += " ECE is the expected calibration error in ten bins."
    if has_seeds:
        metric = format_metric(results[0].target_spec.mean_metric)
        text += f" The seed range is the difference in {metric} between the best and worst seed."
    return text


def _create_scores_section(results: list[ConditionResult], scores: pd.DataFrame) -> Section:
    factors = list(dict.fromkeys(key for result in results for key in result.factors))
    scores = scores[[*factors, *scores.columns.drop(factors)]]  # a later row may add a factor
    section = Section("Scores", _describe_scores(results), tables={"scores": scores})
    complete = scores.dropna(subset=factors)
    if len(complete) > 1 and pd.to_numeric(complete[factors[-1]], "coerce").notna().all():
        figure = figures.plot_sweep(complete, factors[-1], factors[:-1])
        section.figures["Scores along a factor"] = figure
    elif len(results) > 1:
        metric = results[0].target_spec.primary_metric
        names = [result.figure_label for result in results]
        figure = figures.plot_scores(names, list(scores[metric]), metric, results[0].chance)
        section.figures[f"{format_metric(metric, capitalize=True)} of each condition"] = figure
    scores[factors] = scores[factors].fillna("")
    return section


def _tabulate_alphas(results: list[ConditionResult]) -> pd.DataFrame:
    rows = [
        (result.name, int(name.rpartition("_")[2]), value)
        for result in results
        for run in result.runs
        for name, value in run.training.watched.items()
        if name.startswith("alpha/")
    ]
    table = pd.DataFrame(rows, columns=["condition", "layer", "alpha"])
    grouped = table.groupby(["condition", "layer"], sort=False)["alpha"]
    return grouped.agg(mean="mean", lowest="min", highest="max").reset_index()


def _create_runs_section(results: list[ConditionResult]) -> Section:
    has_within = any(result.protocol.within for result in results)
    has_orders = any(result.protocol.is_across_orders for result in results)
    names = ("r", "r2", "mae") if results[0].is_regression else ("accuracy", "mcc", "auroc")
    runs = pd.DataFrame(
        {
            "condition": result.name,
            "seed": run.seed,
            **({"within": run.within_value} if has_within else {}),
            "fold": "" if run.fold is None else str(run.fold),
            **({"held_out_order": run.held_out_order} if has_orders else {}),
            "scans": len(run.predictions),
            **{metric: metrics.get(metric) for metric in names},
            "validation_loss": run.training.validation_loss,
            "best_epoch": run.training.best_epoch,
            "hardware": run.training.hardware,
            "folder": "/".join(run.log_directory.parts[-3:]),
        }
        for result in results
        for run in result.runs
        for metrics in [compute_prediction_metrics(run.predictions)]
    )
    libraries = ", ".join(f"{name} {version(name)}" for name in LIBRARIES.split())
    text = f"brain_decoding {__version__}, Python {platform.python_version()}, {libraries}."
    return Section("Runs, seeds and versions", text, tables={"runs": runs})
