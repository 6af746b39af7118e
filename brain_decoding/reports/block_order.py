"""Sentences and tables on block order, for `inspect` and the reports."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from brain_decoding.core.predictions import Predictions
from brain_decoding.errors import format_count, format_truncated_list
from brain_decoding.evaluation.block_order import TaskDesign

if TYPE_CHECKING:  # `inspect` imports neither torch nor matplotlib
    from brain_decoding.reports.page import Report
    from brain_decoding.reports.results import ConditionResult

MAX_LISTED_BLOCKS = 24
VERDICTS = {True: "yes", False: "no", None: "too few groups"}


def add_block_orders(report: Report, designs: list[TaskDesign], result: ConditionResult) -> None:
    """Append the "Block order" section with the accuracies of `result`, and any warnings."""
    from brain_decoding.reports.page import Section

    if not designs:
        return
    overlap = ", whose training runs may have the same order"
    overlap = "" if result.protocol.is_across_orders else overlap
    text = (
        f"{'. '.join(map(describe_orders, designs))}. The response to a block outlasts "
        "it, so a model can use the preceding condition, as well as drift. The accuracy of each "
        f"order is that of {result.name}{overlap}. The "
        "confound analysis is repeated within each task; the chance level of the preceding "
        "condition is its accuracy when each run's blocks are shuffled."
    )
    tables = {"block_orders": tabulate_orders(designs, result.predictions[0])}
    rows = [
        {
            "task": format_task(design),
            "variable": confound.variable,
            "balanced_accuracy": confound.score,
            "chance": confound.chance,
            "predicts_label": VERDICTS[design.get_verdict(confound)],
        }
        for design in designs
        for confound in design.confounds
    ]
    tables["block_order_audit"] = pd.DataFrame(rows)
    report.sections.append(Section("Block order", text, tables=tables))
    report.findings += iter_order_warnings(designs)


def format_task(design: TaskDesign) -> str:
    """Name a task by its classes."""
    return format_truncated_list(design.classes, 3)


def describe_orders(design: TaskDesign) -> str:
    """State how many orders a task has, and whether they predict the label."""
    counts = format_count(len(design.orders), "order"), format_count(design.run_count, "run")
    if design.predicts_label is None:
        verdict = "too few groups to test whether order predicts the label"
    else:
        verdict = f"order {'predicts' if design.predicts_label else 'does not predict'} the label"
    kind = " (randomised)" if design.is_randomized else ""
    return f"{format_task(design)}: {' in '.join(counts)}{kind}; {verdict}"


def iter_order_warnings(designs: list[TaskDesign]) -> Iterator[str]:
    """Yield a warning for each task whose score may depend on its block order."""
    for design in designs:
        if design.run_count < 2:
            continue
        prefix, largest = f"Block order of {format_task(design)}:", design.orders[0].run_count
        scores = " and ".join(
            f"{confound.variable} (balanced accuracy {confound.score.value:.3f}, "
            f"chance {confound.chance:.3f})"
            for confound in design.confounds
            if design.get_verdict(confound)
        )
        if not design.has_several_orders:
            runs = "all" if largest == design.run_count else f"{largest} of"
            yield (
                f"{prefix} {runs} {design.run_count} runs have one order, so a score cannot be "
                "separated from a block's position and the preceding condition."
            )
        elif scores:
            yield (
                f"{prefix} the label is predicted by {scores}. A score may not transfer to an "
                "order that was not in training."
            )


def tabulate_orders(designs: list[TaskDesign], predictions: Predictions) -> pd.DataFrame:
    """Return one row per order, with the accuracy of its test samples; one if it is randomised."""
    rows = []
    for design in designs:
        subsets = [design.orders] if design.is_randomized else [[order] for order in design.orders]
        for orders in subsets:
            indices = np.concatenate([order.sample_indices for order in orders])
            is_correct = predictions.is_correct[np.isin(predictions.sample_indices, indices)]
            blocks = format_truncated_list(orders[0].labels, MAX_LISTED_BLOCKS)
            row = {
                "task": format_task(design),
                "order": "randomised" if design.is_randomized else blocks,
                "runs": sum(order.run_count for order in orders),
                "test_samples": len(is_correct),
                "accuracy": is_correct.mean() if len(is_correct) else np.nan,
            }
            rows.append(row)
    return pd.DataFrame(rows)
