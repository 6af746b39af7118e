"""Warnings on what limits or biases a report's pooled scores."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from brain_decoding.core.predictions import Predictions
from brain_decoding.core.samples import SampleSet
from brain_decoding.reports.results import ConditionResult
from brain_decoding.splitting.groups import describe_linked_subjects

MAX_FOLD_VARIATION = 0.25
MAX_VALUE_VARIATION = 0.1


def iter_score_warnings(samples: SampleSet, results: list[ConditionResult]) -> Iterator[str]:
    """Yield the warnings on the data, the protocol and the first condition's pooling."""
    first = results[0]
    if all(result.source.is_simulated for result in results):
        yield "The data are simulated."
    if any(r.protocol.has_subject_overlap or r.protocol.uses_whole_runs for r in results):
        yield (
            "The papers' protocol is in use: scores under it can reflect run length or subject "
            "identity, and do not show generalisation to new subjects."
        )
    if first.protocol.split_by == "subject":
        yield from describe_linked_subjects(samples)
    parts, within = first.by_within_value.values(), first.protocol.within
    difference, parameter, score = "Class proportions differ", "class priors", "balanced accuracy"
    if first.is_regression:
        difference, parameter, score = "The label's mean differs", "mean", "r"
    if _measure_variation([part.predictions[0] for part in parts]) > MAX_VALUE_VARIATION:
        yield (
            f"{difference} by {within}, and each model learns its own. That biases pooled scores "
            f"upwards; use the mean {score} by {within}."
        )
    by_part = (_measure_variation([run.predictions for run in part.runs]) for part in parts)
    if max(by_part) > MAX_FOLD_VARIATION:
        yield (
            f"{difference} between folds. Each fold's model then has the wrong {parameter}, which "
            "biases pooled scores downwards; the table of runs has per-fold scores."
        )


def _measure_variation(parts: list[Predictions]) -> float:
    """Return how much the labels differ between `parts`, from 0 to 1.

    That is the largest difference in a class's proportion, or the fraction of a measurement's
    variance that lies between the parts.
    """
    if parts[0].target_spec.is_regression:
        means = np.concatenate([np.full(len(part), part.targets.mean()) for part in parts])
        variance = np.concatenate([part.targets for part in parts]).var()
        return means.var() / variance if variance else 0
    proportions = pd.DataFrame(p.metadata["label"].value_counts(normalize=True) for p in parts)
    return np.ptp(proportions.fillna(0).to_numpy(), axis=0).max()
