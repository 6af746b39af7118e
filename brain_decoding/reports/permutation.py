"""The result of a permutation test, and its section of the report."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from brain_decoding.errors import format_count
from brain_decoding.modules.permuted_ridge import PENALTIES
from brain_decoding.reports.figures import COLORS
from brain_decoding.reports.metric_labels import format_metric
from brain_decoding.reports.page import Report, Section
from brain_decoding.reports.references import cite
from brain_decoding.reports.results import ConditionResult
from brain_decoding.reports.search import get_methods_section

TIE_TOLERANCE = 1e-9
MAX_UNCHANGED_FRACTION = 0.025


class RidgeRefit(NamedTuple):
    """The kernel ridge regression that is refitted instead of the model.

    Attributes:
        fold_count: The maximum number of its tuning folds.
        kernel_count: Number of kernels that it selects among.
        max_sample_count: The size to which larger training and test sets were reduced, if any was.
    """

    fold_count: int
    kernel_count: int
    max_sample_count: int | None


@dataclass(frozen=True)
class PermutationTest:
    """One procedure's scores under the observed and the permuted labels.

    Attributes:
        scores_by_value: By value of `data.split.within`, or under "": a row for the observed labels
            and then one per permutation. The first column is the test statistic.
        scheme: Which labels were exchanged, from `ExchangeabilityTree.describe`.
        unchanged_count: Number of permutations that reproduced the observed labels.
        is_adjusted: Whether `data.adjust_for` is set.
        ridge: What was refitted; None for the model itself.
    """

    scores_by_value: dict[str, pd.DataFrame]
    scheme: str
    unchanged_count: int
    is_adjusted: bool
    ridge: RidgeRefit | None = None

    @cached_property
    def scores(self) -> pd.DataFrame:
        """The mean of `scores_by_value`."""
        return pd.concat(self.scores_by_value.values()).groupby(level=0).mean()

    def to_dict(self) -> dict[str, Any]:
        """Return the entry of metrics.json."""
        entry = {"refitted": "kernel_ridge" if self.ridge else "model"}
        entry |= _summarize_scores(self.scores) | {"exchanged": self.scheme}
        if len(self.scores_by_value) > 1:
            within = {value: _summarize_scores(s) for value, s in self.scores_by_value.items()}
            return entry | {"within": within}
        return entry


def compute_p_value(scores: np.ndarray) -> float:
    """Return the fraction of all `scores` that reach the first, which is the observed one."""
    return float(np.mean(scores >= scores[0] - TIE_TOLERANCE))


def add_permutation_test(report: Report, test: PermutationTest, model: ConditionResult) -> None:
    """Add the finding, the section and the Methods sentences of the test of `model`."""
    summary, statistic = _summarize_scores(test.scores), _name_statistic(test, model)
    count = summary["permutations"]
    refitted = f"ridge regression on the features of {model.name}" if test.ridge else model.name
    report.findings.append(
        f"Permutation test of {refitted}: {statistic} {summary['observed']:.3f}, against "
        f"{summary['null_mean']:.3f} on average and at most {summary['null_max']:.3f} in "
        f"{format_count(count, 'permutation')}: p = {summary['p']:.2g}."
    )
    if test.unchanged_count > MAX_UNCHANGED_FRACTION * count:
        report.warnings.append(
            f"{test.unchanged_count} of {count} permutations reproduce the observed labels, so p "
            f"cannot be below {(1 + test.unchanged_count) / (1 + count):.2g}: there are few "
            "exchangeable units. Fewer folds give more distinct permutations."
        )
    methods = _describe_test(test, model)
    get_methods_section(report).text += f" {methods}"
    text = (
        f"{methods} The smallest possible p is 1 / {1 + count}. The null mean can exceed chance "
        "if units that cannot be exchanged, such as the runs of two tasks, differ in their labels."
    )
    if test.ridge:
        text += (
            "\n\nThe observed score in this section is the ridge regression's, so it differs from "
            "the model's score above. A small p shows that the features carry information about "
            "the label. To refit the model itself, pass --refit_permutations true."
        )
    rows = [summary]
    if len(test.scores_by_value) > 1:
        rows = [{"within": "mean", **summary}] + [
            {"within": value, **_summarize_scores(scores)}
            for value, scores in test.scores_by_value.items()
        ]
        text += f" The p-value of each {model.protocol.within} is not corrected for their number."
    table = pd.DataFrame(rows)
    table.insert(0, "refitted", refitted)
    null = test.scores[1:].reset_index(drop=True).rename_axis("permutation").reset_index()
    figure = _plot_null_distribution(test.scores.iloc[:, 0].to_numpy(), statistic, refitted)
    tables, long_tables = {"permutation_test": table}, {"permutations": null}
    section = Section("Permutation test", text, {"Null distribution": figure}, tables, long_tables)
    report.sections.insert(-2, section)


def _summarize_scores(scores: pd.DataFrame) -> dict[str, Any]:
    values = scores.iloc[:, 0].to_numpy()
    return {
        "statistic": scores.columns[0],
        "observed": float(values[0]),
        "null_mean": float(values[1:].mean()),
        "null_95th_percentile": float(np.quantile(values[1:], 0.95)),
        "null_max": float(values[1:].max()),
        "permutations": len(values) - 1,
        "p": compute_p_value(values),
    }


def _name_statistic(test: PermutationTest, model: ConditionResult) -> str:
    name = format_metric(test.scores.columns[0])
    return f"mean {name}" if model.has_several_values else name


def _describe_test(test: PermutationTest, model: ConditionResult) -> str:
    count, permuted = len(test.scores) - 1, "the labels"
    if test.is_adjusted and test.ridge:
        permuted += f"' residuals after regression on the covariates {cite('freedman1983')}"
    sentences = [
        f"Significance was assessed by {format_count(count, 'permutation')} of {permuted}, "
        f"exchanged {test.scheme} {cite('winkler2015')}."
    ]
    if test.ridge:
        sentences += _describe_ridge(test.ridge, test.is_adjusted, model.is_regression)
    else:
        seed = ", with the first training seed" if model.seeds[1:] else ""
        sentences.append(
            f"The whole cross-validation was repeated for each permutation{seed} "
            f"{cite('ojala2010')}."
        )
        if test.is_adjusted:
            sentences.append(
                "The covariates were not permuted with the labels, so the test is approximate."
            )
    statistic = f"the {format_metric(test.scores.columns[0])} of the pooled test predictions"
    if test.ridge and test.scores.columns[0] == "r":
        values = "values" if model.is_regression else "class indicators"
        baseline = "prediction of the covariates alone" if test.is_adjusted else "training mean"
        statistic = (
            f"the correlation of observed and predicted {values} in the pooled test sets, each "
            f"minus the {baseline}"
        )
    if model.has_several_values:
        statistic += f", averaged over {model.protocol.within}s"
    sentences.append(
        f"The statistic was {statistic}, and p = (1 + b) / (1 + {count}), where b permutations "
        f"reached its observed value {cite('phipson2010')}."
    )
    return " ".join(sentences)


def _describe_ridge(ridge: RidgeRefit, is_adjusted: bool, is_regression: bool) -> list[str]:
    unpenalized = ", with unpenalised covariates" if is_adjusted else ""
    kernel = " and its kernel (one kind of feature, or all)" if ridge.kernel_count > 1 else ""
    sentences = [
        "For the observed and the permuted labels alike, the test refitted a linear kernel ridge "
        f"regression on the model's features and folds{unpenalized}, and not the model itself.",
        f"Its penalty ({PENALTIES[0]:g} to {PENALTIES[-1]:g}){kernel} "
        f"{'were' if kernel else 'was'} selected anew for each permutation, by the squared error "
        f"in up to {ridge.fold_count} folds of each training set.",
    ]
    if not is_regression and not is_adjusted:
        sentences.append(
            "It predicted the class with the highest ratio of score to training proportion."
        )
    if ridge.max_sample_count:
        sentences.append(
            f"Larger training and test sets were reduced to {ridge.max_sample_count:,} random "
            "samples."
        )
    return sentences


def _plot_null_distribution(scores: np.ndarray, statistic: str, title: str) -> Figure:
    figure = Figure(figsize=(6, 3.4), layout="constrained")
    axes = figure.subplots()
    axes.hist(scores[1:], bins="sturges", color="silver", label="Permuted labels")
    label = f"Observed labels, p = {compute_p_value(scores):.2g}"
    axes.axvline(scores[0], color=COLORS[1], label=label)
    axes.set(xlabel=format_metric(statistic, capitalize=True), ylabel="Permutations")
    axes.set_title(f"Refitted: {title}", fontsize="medium", parse_math=False)
    figure.legend(loc="outside lower center", ncols=2, frameon=False)
    return figure
