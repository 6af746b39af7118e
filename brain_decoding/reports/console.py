"""Summaries of predictions for the terminal."""

import numpy as np

from brain_decoding.core.predictions import NOVELTY_NOTE, Predictions
from brain_decoding.core.samples import format_sample_name
from brain_decoding.core.targets import INTERVAL_LEVEL
from brain_decoding.data.state import DataState
from brain_decoding.errors import format_count
from brain_decoding.evaluation.prediction_files import compute_prediction_metrics
from brain_decoding.reports.metric_labels import format_metric, format_score, list_reported_metrics

MAX_LISTED_SAMPLES = 10


def format_scores(predictions: Predictions) -> str:
    """Describe the data and, if labels are known, the protocol and the main metrics."""
    provenance, count = predictions.provenance, format_count(len(predictions), "sample")
    lines = [f"  data         {provenance.source} ({provenance.split}, {count})"]
    if provenance.training_source != provenance.source:
        lines.append(f"  trained on   {provenance.training_source}")
    if metrics := compute_prediction_metrics(predictions):
        labelled = predictions.select(predictions.has_target)
        qualifiers = " (simulated)" if provenance.is_simulated else ""
        qualifiers += " (not held out)" if labelled.is_seen.any() else ""
        is_regression = predictions.target_spec.is_regression
        primary, *others = list_reported_metrics(is_regression)
        labels = {
            "balanced_accuracy": "balanced",
            "coverage": f"{INTERVAL_LEVEL:.0%} interval coverage",
        }
        scores = (
            f"{labels.get(name) or format_metric(name)} {format_score(metrics[name])}"
            for name in others
            if name in metrics
        )
        score = format_score(metrics[primary]) if primary in metrics else "undefined"
        classes = "" if is_regression else f" of {len(set(labelled.targets))} classes"
        lines += [
            f"  protocol     {provenance.protocol}",
            f"  {primary:12} {score} on {len(labelled)} labelled samples{classes}{qualifiers}",
            f"               {', '.join(scores)}",
        ]
    return "\n".join(lines)


def format_predictions(predictions: Predictions) -> str:
    """List each sample's prediction or, above `MAX_LISTED_SAMPLES`, summarise them."""
    is_regression = predictions.target_spec.is_regression
    if len(predictions) > MAX_LISTED_SAMPLES:
        lines = (_summarize_values if is_regression else _summarize_classes)(predictions)
    else:
        outputs = (_list_values if is_regression else _list_classes)(predictions)
        rows = zip(
            outputs, predictions.metadata.to_dict("records"), predictions.is_novel, strict=True
        )
        lines = [
            f"{output}  {format_sample_name(row)}{f' ({NOVELTY_NOTE})' if is_novel else ''}"
            for output, row, is_novel in rows
        ]
    return "  predicted    " + f"\n{'':15}".join(lines)


def format_final_model(state: DataState) -> str:
    """Describe a run without a test set. It gives no score, as validation selected the epoch."""
    training_count, validation_count = ((state.splits == name).sum() for name in ("train", "val"))
    lines = [
        "Final model, not tested (--data.split.test 0)",
        f"  data         {state.source} (trained on {training_count} labelled samples)",
    ]
    if validation_count:
        lines.append(
            f"  validation   {validation_count} more samples; --data.split.val 0 trains on them too"
        )
    metric = state.target_spec.primary_metric
    lines.append(f"  {metric:12} not measured; use crossval, or test with another --data.source")
    return "\n".join(lines)


def _list_classes(predictions: Predictions) -> list[str]:
    labels = [predictions.target_spec.classes[k] for k in predictions.outputs.argmax(axis=1)]
    pairs, width = zip(labels, predictions.outputs.max(axis=1), strict=True), max(map(len, labels))
    return [f"{label:{width}}  probability {probability:.3f}" for label, probability in pairs]


def _summarize_classes(predictions: Predictions) -> list[str]:
    classes = predictions.target_spec.classes
    counts = np.bincount(predictions.outputs.argmax(axis=1), minlength=len(classes))
    pairs, width = zip(classes, counts, strict=True), max(map(len, classes))
    return [f"{label:{width}}  {format_count(count, 'sample')}" for label, count in pairs]


def _list_values(predictions: Predictions) -> list[str]:
    return [
        f"{value:#.4g}"
        + ("" if np.isnan(low) else f"  {INTERVAL_LEVEL:.0%} interval {low:#.4g} to {high:#.4g}")
        for value, low, high in predictions.outputs
    ]


def _summarize_values(predictions: Predictions) -> list[str]:
    values, _, highs = predictions.outputs.T
    lines = [f"mean {values.mean():.4g}, from {values.min():.4g} to {values.max():.4g}"]
    if not np.isnan(half_width := np.mean(highs - values)):
        lines.append(
            f"{INTERVAL_LEVEL:.0%} prediction intervals of +/- {half_width:.3g} on average"
        )
    return lines
