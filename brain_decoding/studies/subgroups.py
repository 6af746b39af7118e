"""Test whether the decoding score differs between two subgroups of subjects."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from brain_decoding.core.predictions import Predictions
from brain_decoding.core.samples import SampleSet
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.evaluation.bootstrap import ConfidenceInterval
from brain_decoding.evaluation.prediction_files import compute_prediction_metrics
from brain_decoding.evaluation.significance import (
    compute_group_scores,
    run_clustered_welch_test,
    run_student_test,
)
from brain_decoding.readers.tables import is_missing, parse_covariate
from brain_decoding.reports.figures import plot_distributions
from brain_decoding.reports.page import Report, Section
from brain_decoding.reports.results import ConditionResult
from brain_decoding.splitting.stratification import compute_strata
from brain_decoding.studies.designs import Comparison
from brain_decoding.studies.plan import Condition

MATCHED_FACTORS = {"model": "both, matched"}


class Subgroups(Comparison):
    """A subject-level test, the GCN paper's test on reruns, and each subgroup's own scores."""

    @cached_property
    def subgroups(self) -> dict[str, list[str]]:
        """The subjects of each of the two subgroups."""
        return divide_subjects(self.planner.samples, self.study.column)

    def plan_conditions(self) -> Iterator[Condition]:
        base, seeds = self.parse_config(), range(self.study.seeds)
        require(
            not base.data.split.within,
            "A subgroups study trains across subjects. Omit --data.split.within.",
        )
        samples, create_condition = self.planner.samples, self.planner.create_condition
        matched = match_subgroups(
            samples, self.subgroups, base.data.split.seed, self.study.match_on
        )
        matched_config = base.override({"data.split.subjects": matched})
        yield create_condition(MATCHED_FACTORS, matched_config, seeds)
        for name, subjects in self.subgroups.items():
            subset = {"data.split.subjects": subjects}
            for factors, config in self.iter_configs():
                levels = factors if self.study.variants or self.study.grid else {}
                yield create_condition({"group": name} | levels, config.override(subset), seeds)
            reruns = []
            for seed in range(self.study.repeats):  # each tests on the first of five new folds
                config = base.override(subset | {"data.split.folds": 5, "data.split.seed": seed})
                reruns.append(create_condition({}, config, range(seed, seed + 1)).jobs[0])
            yield Condition({"reruns": name}, reruns)

    def create_report(self, results: list[ConditionResult]) -> Report:
        reruns = {r.factors["reruns"]: r.runs for r in results if "reruns" in r.factors}
        matched = next((result for result in results if result.factors == MATCHED_FACTORS), None)
        report = super().create_report([r for r in results if "reruns" not in r.factors] or results)
        if not matched or len(reruns) < 2:
            return report

        is_regression = self.planner.samples.is_regression
        score_name, rerun_metric, rerun_name, stratum = (
            ("mean absolute error", "r", "r", "quantile of the label")
            if is_regression
            else ("accuracy", "mcc", "MCC", "class")
        )
        scores = {
            name: compute_subject_scores(matched.predictions, subjects)
            for name, subjects in self.subgroups.items()
        }
        rerun_scores = {
            name: pd.Series(
                [compute_prediction_metrics(run.predictions).get(rerun_metric) for run in runs],
                dtype=float,
            ).dropna()
            for name, runs in reruns.items()
        }
        rows = (
            _compare_subgroups(
                f"subjects' {score_name}, matched groups", scores, run_clustered_welch_test
            ),
            _compare_subgroups(
                f"reruns' {rerun_name}, as in the GCN paper", rerun_scores, run_student_test
            ),
        )
        table, (first, second) = pd.DataFrame(rows), scores
        primary, paper = table.itertuples()
        outcome = "differs significantly" if primary.p < 0.05 else "does not differ significantly"
        sizes = " and ".join(str(len(subjects)) for subjects in self.subgroups.values())
        report.findings[:0] = [
            f"{score_name.capitalize()} {'cannot be tested' if np.isnan(primary.p) else outcome} "
            f"between {first} and {second}: {primary.difference:+}, p = {primary.p:.2g}, in "
            f"subgroups of {primary.first_n} subjects matched on "
            f"{' and '.join([stratum, *self.study.match_on])}"
            ". Any other difference between the subgroups is a potential confound.",
            f"The GCN paper's test gives p = {paper.p:.2g} on {self.study.repeats} reruns per "
            f"subgroup (of {sizes} subjects). Reruns share their subjects, so that p is too small.",
        ]
        text = (
            "The subject-level test draws equal numbers of subjects from each subgroup and "
            f"{stratum}, cross-validates one model on all of them, and compares the subjects' "
            f"held-out {score_name} by Welch's t-test, with cluster-robust standard errors where "
            "subjects "
            "share a group, such as a family. The paper's test trains on each whole subgroup "
            "repeatedly, with new splits and seeds, and applies the Shapiro-Wilk test and "
            f"Student's t-test to those runs' {rerun_name}."
        )
        panels = {
            f"{score_name.capitalize()} of each subject": scores,
            f"{rerun_name} of each rerun": rerun_scores,
        }
        figures = {"Both tests": plot_distributions(panels)}
        section = Section(f"{first} against {second}", text, figures, {"subgroups": table})
        report.sections.insert(0, section)
        return report


def compute_subject_scores(seeds: list[Predictions], subjects: Sequence[str]) -> pd.Series:
    """Return the mean `sample_scores` of each scored one of `subjects`, indexed by its group."""
    by_subject = [replace(seed, groups=seed.metadata["subject"].to_numpy(str)) for seed in seeds]
    scores = compute_group_scores(by_subject)["mean"]
    groups = dict(zip(by_subject[0].groups, seeds[0].groups, strict=True))
    return scores[scores.index.isin(subjects)].rename(groups)


def _compare_subgroups(
    test_name: str,
    scores: dict[str, pd.Series],
    run_test: Callable[[pd.Series, pd.Series], tuple[ConfidenceInterval, float]],
) -> dict[str, Any]:
    """Return a row of the table of tests."""
    from scipy import stats  # slow to import, and every crossval imports this module

    difference, p = run_test(*scores.values())
    row: dict[str, Any] = {"test": test_name, "difference": difference, "p": p}
    for prefix, (name, values) in zip(("first", "second"), scores.items(), strict=True):
        normality = stats.shapiro(values).pvalue if len(values) > 2 and np.ptp(values) else np.nan
        row |= {prefix: name, f"{prefix}_n": len(values), f"{prefix}_mean": values.mean()}
        row[f"{prefix}_shapiro_p"] = normality
    return row


def divide_subjects(samples: SampleSet, column: str | None) -> dict[str, list[str]]:
    """Divide the subjects into two named subgroups by `column`, omitting missing values."""
    require(
        column in samples.metadata and "subject" in samples.metadata,
        f"--study.column is {column}, but {samples.source} has the columns "
        f"{format_truncated_list(samples.metadata, 12)}. Name the one that divides the subjects.",
    )
    table = samples.metadata[(samples.labels != "") & (samples.get_column("split") != "unused")]
    by_subject = table[column].mask(is_missing(table[column])).groupby(table["subject"])
    is_varying = by_subject.nunique() > 1
    require(
        not is_varying.any(),
        f"--study.column: {column} changes within the subject "
        f"{format_truncated_list(is_varying.index[is_varying])}. Give each subject one value.",
    )
    values = by_subject.first().dropna()
    names = f"{column} " + values
    if values.nunique() > 2 and (numbers := parse_covariate(values)) is not None:
        median = numbers.median()
        is_low, low, high = numbers < median, "<", "≥"
        if not is_low.any():
            is_low, low, high = numbers <= median, "≤", ">"
        names = f"{column} " + is_low.map({True: low, False: high}) + f" {median:g}"
    require(
        names.nunique() == 2,
        f"--study.column: {column} gives the subgroups {format_truncated_list(sorted(set(names)))}"
        ". Use a numeric or binary column; subjects with an empty cell are excluded.",
    )
    return {name: list(members.index) for name, members in names.groupby(names)}


def match_subgroups(
    samples: SampleSet, subgroups: dict[str, list[str]], seed: int, columns: Sequence[str] = ()
) -> list[str]:
    """Draw equally many subjects from each subgroup, per stratum of labels and `columns`."""
    missing = format_truncated_list(name for name in columns if name not in samples.metadata)
    require(not missing, f"--study.match_on: {samples.source} has no column {missing}.")
    indices = np.flatnonzero(samples.labels != "")
    table = samples.metadata.iloc[indices].assign(label=samples.get_strata(indices))
    keys = table[["label", *columns]].agg("|".join, axis=1).to_numpy(str)
    subjects, strata = compute_strata(table["subject"].to_numpy(str), keys)
    rng, matched = np.random.default_rng(seed), []
    for stratum in np.unique(strata):
        pools = [np.intersect1d(subjects[strata == stratum], ids) for ids in subgroups.values()]
        for pool in pools:
            matched += rng.permutation(pool)[: min(map(len, pools))].tolist()
    require(matched, "--study.column: the two subgroups have no labels in common to match on.")
    return sorted(matched)
