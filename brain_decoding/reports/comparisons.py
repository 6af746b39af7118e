"""Paired comparisons between conditions."""

from dataclasses import replace
from functools import reduce
from itertools import combinations

import numpy as np
import pandas as pd

from brain_decoding.core.predictions import Predictions
from brain_decoding.evaluation.significance import apply_holm_correction, run_contrast_test
from brain_decoding.reports.metric_labels import format_metric, format_score
from brain_decoding.reports.page import Report, Section
from brain_decoding.reports.results import ConditionResult, describe_resampling_units

Terms = list[tuple[float, ConditionResult]]
"""The weights and conditions of a weighted sum of accuracies, or of mean absolute errors."""
Contrast = tuple[str, Terms]

MIN_SHARED_FRACTION = 0.8
"""Conditions with other windows may drop a few short samples; other splits share far fewer."""
MAX_FINDINGS = 8


def list_pairwise_contrasts(results: list[ConditionResult]) -> list[Contrast]:
    """Return the difference of every two conditions that differ in one factor.

    A score across block orders can have fewer classes, so it is compared in its own section.
    """
    return [
        (f"{first.name} minus {second.name}", [(1, first), (-1, second)])
        for first, second in combinations(results, 2)
        if first.factors.keys() == second.factors.keys()
        and first.protocol.is_across_orders == second.protocol.is_across_orders
        and len(first.factors.items() - second.factors.items()) == 1
    ]


def add_comparisons(report: Report, contrasts: list[Contrast]) -> int:
    """Add each contrast whose conditions share their test samples; return how many have a p."""
    rows, tested = [], []
    for name, terms in contrasts:
        if paired := _pair_predictions(terms):
            difference, p = run_contrast_test(paired)
            count = len(paired[0][1][0])
            rows.append({"comparison": name, "difference": difference, "scans": count, "p": p})
            tested.append(terms)
    if not rows:
        return 0
    results = [result for terms in tested for _, result in terms]
    metric, table = format_metric(results[0].target_spec.mean_metric), pd.DataFrame(rows)
    table["p_holm"] = apply_holm_correction(table["p"].to_numpy())
    is_significant = (table["p_holm"] < 0.05).to_numpy()
    if len(table) > 3:
        report.findings.append(
            f"{is_significant.sum()} of {len(table)} paired comparisons show a significant "
            f"difference in {metric} after Holm's correction."
            if table["p"].notna().any()
            else f"There are too few groups to test the differences in {metric}."
        )
    indices = np.flatnonzero(is_significant | (len(table) <= 3))[:MAX_FINDINGS]
    report.findings += [_format_finding(table.iloc[index], tested[index]) for index in indices]
    if any(len(result.seeds) == 1 and not result.config.model.is_solved for result in results):
        report.warnings.append(
            "A network was trained with one seed, so its comparisons do not include seed "
            "variance. Use several seeds before relying on a small difference."
        )
    units = describe_resampling_units(results)
    seeds = " and of seeds" if any(result.seeds[1:] for result in results) else ""
    text = f"Differences in {metric} on the same samples"
    text += "; a negative one favours the first condition." if results[0].is_regression else "."
    if any(np.isfinite(difference.low) for difference in table["difference"]):
        text += (
            f" The 95% confidence interval is from a paired bootstrap of {units}{seeds}, and is "
            "not corrected."
        )
    text += (
        f" p is from a two-sided sign-flip test over {units}"
        f"{', or from the bootstrap if seed variance makes that larger' if seeds else ''}. "
        "Holm's correction is applied across the table."
    )
    if omitted_count := len(contrasts) - len(rows):
        text += f" {omitted_count} more are omitted, as their data or test sets differ."
    report.sections.append(Section("Comparisons", text, tables={"comparisons": table}))
    return int(table["p"].count())


def _pair_predictions(terms: Terms) -> list[tuple[float, list[Predictions]]] | None:
    """Restrict each term's predictions to the shared samples; None if those are too few."""
    firsts = [result.predictions[0] for _, result in terms]
    shared = reduce(np.intersect1d, [first.sample_indices for first in firsts])
    has_one_source = len({result.source for _, result in terms}) == 1
    if not has_one_source or len(shared) < MIN_SHARED_FRACTION * max(map(len, firsts)):
        return None
    # Conditions can differ in `data.split.group`, but a paired test needs one unit: the coarsest.
    groupings = [first.groups[np.isin(first.sample_indices, shared)] for first in firsts]
    groups = min(groupings, key=lambda names: len(set(names)))

    def select_shared(seed: Predictions) -> Predictions:
        return replace(seed.select(np.isin(seed.sample_indices, shared)), groups=groups)

    return [(weight, list(map(select_shared, result.predictions))) for weight, result in terms]


def _format_finding(row: pd.Series, terms: Terms) -> str:
    difference, is_significant = row["difference"], row["p_holm"] < 0.05
    is_error = terms[0][1].is_regression
    contrast = (
        f"{row['comparison']}: {format_score(difference, '+')}{' in MAE' if is_error else ''}"
    )
    if np.isnan(row["p"]):
        return f"{contrast}; too few groups for a significance test."
    ending = f"{'' if is_significant else ', not significant'} (Holm p = {row['p_holm']:.2g})."
    if [weight for weight, _ in terms] != [1, -1] or not difference.value:
        return contrast + ending
    higher, lower = (result.name for _, result in terms)
    if difference.value < 0:
        higher, lower, difference = lower, higher, -difference
    if is_error:
        return f"{lower} has a lower MAE than {higher} by {format_score(difference)}{ending}"
    verb = "outperforms" if is_significant else "scores above"
    return f"{higher} {verb} {lower} by {difference:+}{ending}"
