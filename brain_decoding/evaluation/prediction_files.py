"""predictions.csv and metrics.json, which are the same from every command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import pandas as pd

from brain_decoding.core.predictions import Predictions
from brain_decoding.errors import InputError
from brain_decoding.evaluation.metrics import compute_confusion_matrix, compute_metrics
from brain_decoding.evaluation.roc import summarize_classes
from brain_decoding.storage.files import write_text
from brain_decoding.storage.schema import read_json
from brain_decoding.storage.tables import write_table


def compute_prediction_metrics(predictions: Predictions) -> dict[str, float]:
    """Return the metrics of the labelled samples; empty if there are none."""
    labelled = predictions.select(predictions.has_target)
    return compute_metrics(labelled.outputs, labelled.targets) if len(labelled) else {}


def write_predictions(predictions: Predictions, path: Path, **extra_fields: Any) -> None:
    """Write the table to `path` and then, if labels are known, metrics.json beside it.

    Args:
        predictions: What to write.
        path: A .csv or .tsv file.
        **extra_fields: Further entries of metrics.json.
    """
    results = predictions.target_spec.tabulate_outputs(predictions.outputs)
    if (predictions.notes != "").any():
        results["prediction_note"] = predictions.notes
    write_table(path, join_metadata(predictions.metadata, results))
    metrics_path, labelled = (
        path.with_name("metrics.json"),
        predictions.select(predictions.has_target),
    )
    if not len(labelled):
        if get_predictions_name(metrics_path) == path.name:
            metrics_path.unlink()  # it scored the predictions that were just replaced
        return
    provenance = predictions.provenance
    description = {
        "scans": len(labelled),
        "data": str(provenance.source),
        "trained_on": str(provenance.training_source),
        "checkpoint": provenance.checkpoint,
        "protocol": str(provenance.protocol),
        "split": provenance.split,
        "scans_left_out_as_seen": provenance.excluded_count,
    }
    metrics = compute_prediction_metrics(labelled) | {
        k: v for k, v in description.items() if v is not None
    }
    metrics |= extra_fields | {"predictions": path.name}
    if predictions.is_seen.any():
        metrics[f"unseen_{provenance.protocol.grouping.smallest_unit}s"] = (
            compute_prediction_metrics(labelled.select(~labelled.is_seen)) or None
        )
    if (spec := predictions.target_spec).is_regression:
        metrics["target"] = vars(spec)
    else:
        counts = compute_confusion_matrix(labelled.outputs, labelled.targets)
        metrics |= {"classes": spec.classes, "confusion_matrix": counts.tolist()}
        metrics["by_class"] = summarize_classes(labelled)
    metrics["provenance"] = asdict(provenance)
    write_text(metrics_path, json.dumps(metrics, indent=2, ensure_ascii=False) + "\n")


def join_metadata(metadata: pd.DataFrame, results: pd.DataFrame) -> pd.DataFrame:
    """Append `results` to `metadata` by position, replacing any columns of the same name."""
    parts = metadata.loc[:, ~metadata.columns.isin(results.columns)], results
    return pd.concat([part.reset_index(drop=True) for part in parts], axis=1)


def get_predictions_name(metrics_path: Path) -> str | None:
    """Return the file name of the predictions that a metrics.json scores; None for other files."""
    try:
        return read_json(metrics_path, {"predictions": str}, "metrics file", "")["predictions"]
    except InputError:
        return None
