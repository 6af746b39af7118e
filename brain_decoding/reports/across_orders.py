"""The report's comparison of a model's usual score with its score across block orders."""

from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from brain_decoding.core.predictions import Predictions
from brain_decoding.core.targets import TargetSpec
from brain_decoding.errors import format_truncated_list
from brain_decoding.evaluation.block_order import TaskDesign
from brain_decoding.evaluation.bootstrap import Bootstrap
from brain_decoding.evaluation.significance import run_contrast_test
from brain_decoding.reports.block_order import format_task
from brain_decoding.reports.page import Report, Section
from brain_decoding.reports.results import ConditionResult, describe_resampling_units


def format_across_order_name(name: str) -> str:
    """Return the name of the condition that scores the model `name` across block orders."""
    return f"{name} across orders"


def add_across_order_scores(
    report: Report, designs: list[TaskDesign], results: list[ConditionResult]
) -> None:
    """Append the section and its finding, if the first condition was also run across orders."""
    usual, name = results[0], format_across_order_name(results[0].name)
    across = next((r for r in results if r.name == name and r.protocol.is_across_orders), None)
    if across is None:
        return
    shared = np.intersect1d(
        usual.predictions[0].sample_indices, across.predictions[0].sample_indices
    )
    spec = across.predictions[0].target_spec
    tasks = {
        format_task(design): np.intersect1d(design.sample_indices, shared) for design in designs
    }
    tasks = {task: indices for task, indices in tasks.items() if len(indices)}
    subsets = {"all": shared} | tasks if len(tasks) > 1 else tasks
    rows = [
        {"task": task, **_compare_scores(usual, across, indices, spec)}
        for task, indices in subsets.items()
    ]
    text = (
        f"Each task's orders are divided into two sets. In every fold, {name} is trained on the "
        "training samples of one set and tested on the held-out samples of the other, and then "
        f"the reverse. The usual accuracy is that of {usual.name} on the same samples and among "
        f"the same {spec.output_count} classes. The difference has a paired bootstrap interval "
        f"over {describe_resampling_units([across])}. A lower accuracy across orders suggests that "
        "the model uses a block's position or the preceding condition. It also results from the "
        "halved training set, and from whatever changes with the order, such as the "
        "phase-encoding direction. Whatever the two sets share, such as a fixed first block, "
        "remains a confound."
    )
    if excluded := sorted(set(usual.classes) - set(spec.classes)):
        text += f" Classes without several orders are excluded: {format_truncated_list(excluded)}."
    tables = {"across_orders": pd.DataFrame(rows)}
    report.sections.append(Section("Accuracy across block orders", text, tables=tables))
    report.findings.append(_format_finding(usual.name, rows[0], spec.output_count))


def _compare_scores(
    usual: ConditionResult, across: ConditionResult, indices: np.ndarray, spec: TargetSpec
) -> dict[str, Any]:
    usual_seeds, across_seeds = (
        [_restrict_predictions(seed, indices, spec) for seed in result.predictions]
        for result in (usual, across)
    )
    return {
        "scans": len(indices),
        "usual_accuracy": Bootstrap(usual_seeds, with_auroc=False).get_interval("accuracy"),
        "accuracy_across_orders": Bootstrap(across_seeds, with_auroc=False).get_interval(
            "accuracy"
        ),
        "difference": run_contrast_test([(1, across_seeds), (-1, usual_seeds)])[0],
    }


def _restrict_predictions(
    predictions: Predictions, indices: np.ndarray, spec: TargetSpec
) -> Predictions:
    """Return the predictions of the samples at `indices`, conditional on the classes of `spec`."""
    selected = predictions.select(np.isin(predictions.sample_indices, indices))
    outputs = selected.outputs[:, selected.target_spec.encode(np.array(spec.classes))]
    outputs = outputs.clip(min=np.finfo(float).tiny)
    return replace(
        selected,
        outputs=outputs / outputs.sum(axis=1, keepdims=True),
        targets=spec.encode(selected.metadata["label"].to_numpy(str)),
        target_spec=spec,
    )


def _format_finding(name: str, row: dict[str, Any], class_count: int) -> str:
    text = (
        f"On block orders that were not in training, {name} has an accuracy of "
        f"{row['accuracy_across_orders']}, against its usual {row['usual_accuracy']} on the same "
        f"{row['scans']} samples of {class_count} classes: {row['difference']:+}."
    )
    if row["difference"].high < 0:
        text += (
            " The usual score may depend on block order, although the halved training set also "
            "lowers the score across orders. Report both."
        )
    return text
