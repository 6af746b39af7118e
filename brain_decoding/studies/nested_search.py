"""The design `optuna`: tune each condition within the training groups of each outer fold."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from brain_decoding.config import RunConfig
from brain_decoding.core.targets import RegressionSpec, TargetSpec
from brain_decoding.errors import InputError, require
from brain_decoding.reports.page import Report, to_file_stem
from brain_decoding.reports.results import ConditionResult, format_factors
from brain_decoding.reports.search import SearchResult, add_searches
from brain_decoding.studies.config import StudyConfig
from brain_decoding.studies.designs import Comparison
from brain_decoding.studies.plan import Condition, prefix_errors
from brain_decoding.studies.runner import Job
from brain_decoding.studies.search_space import SearchSpace, normalize_option, parse_dimensions
from brain_decoding.studies.trial_jobs import INNER_TEST_FRACTION, create_trial_jobs
from brain_decoding.studies.tuning import Tuner, apply_settings, run_searches

SearchKey = tuple[int, str | int | None, str | int | None]
"""A condition's index, a value of `data.split.within`, and the outer fold or None."""
BEST_CONFIG_STEM = "best_config"


class NestedSearch(Comparison):
    """Each outer fold has a search of its own, whose best settings alone are tested on that fold.

    One more search, on all groups, selects the settings of a final model. Without
    `study.cross_validate`, the single split's search does.
    """

    fixes_threads = True  # a rounding difference can change every later trial

    def __init__(self, study: StudyConfig, run_args: list[str]) -> None:
        self._dimensions = parse_dimensions(study.space)
        tokens = [*run_args, *(token for args in study.variants.values() for token in args)]
        given = [*study.grid, *(t[2:].partition("=")[0] for t in tokens if t.startswith("--"))]
        for option in self._dimensions:
            require(
                normalize_option(option) not in map(normalize_option, given),
                f"--{option} is what this study searches. Set it only in --study.space.",
            )
        super().__init__(study, run_args)
        study.require_valid_objective(self.planner.samples.is_regression)
        self._tuners: dict[SearchKey, Tuner] = {}
        self._final_jobs: dict[SearchKey, Job] = {}
        for index, condition in enumerate(self.conditions):
            self._plan_searches(index, condition)

    def plan_conditions(self) -> Iterator[Condition]:
        for condition in super().plan_conditions():
            is_named = self.study.variants or self.study.grid
            yield condition if is_named else replace(condition, factors={"model": "tuned model"})

    def resolve_conditions(self, root: Path) -> None:
        run_searches(list(self._tuners.values()), root, self.study)
        for tuner in self._tuners.values():
            if all(causes := [trial.failure for trial in tuner.result.trials]):
                cause, count = Counter(causes).most_common(1)[0]
                raise InputError(
                    f"All {len(causes)} trials of the search {tuner.result.description} failed. "
                    f"Change --study.space, or the other settings. {count} failed with: {cause}"
                )
        for index, condition in enumerate(self.conditions):
            condition.jobs = [self._apply_best_settings(index, job) for job in condition.jobs]

    def format_extra_files(self) -> dict[str, str]:
        files = {}
        for key, job in self._final_jobs.items():
            values = self._apply_best_settings(key[0], job).config.with_absolute_paths().to_dict()
            del values["name"]
            files[self._tuners[key].result.config_name] = json.dumps(values, indent=2) + "\n"
        return files

    def create_report(self, results: list[ConditionResult]) -> Report:
        report, study = super().create_report(results), self.study
        unit = results[0].protocol.grouping.unit
        unit = unit if results[0].protocol.split_by == "subject" else "sample"
        inner_split = (
            f"{study.inner_folds} inner folds of the training {unit}s"
            if study.inner_folds > 1
            else f"a held-out {INNER_TEST_FRACTION:.0%} of the training {unit}s"
        )
        searches = [tuner.result for tuner in self._tuners.values()]
        add_searches(report, searches, inner_split, study.random_trials, study.sampler_seed)
        return report

    def find_primary_result(self, results: list[ConditionResult]) -> ConditionResult | None:
        return results[0] if len(self.conditions) == 1 else None

    def _plan_searches(self, index: int, condition: Condition) -> None:
        space = SearchSpace(self._dimensions, condition.jobs[0].config)
        spec_class = RegressionSpec if self.planner.samples.is_regression else TargetSpec
        jobs: dict[SearchKey, Job] = {}
        for job in condition.jobs:  # the first seed's
            jobs.setdefault(_get_search_key(index, job), job)
        for job in list(jobs.values()):
            final_job = replace(job, config=_create_final_config(job.config))
            key = _get_search_key(index, final_job)
            self._final_jobs.setdefault(key, final_job)
            jobs.setdefault(key, final_job)
        for key, job in jobs.items():
            split = job.config.data.split
            result = SearchResult(
                condition=format_factors(condition.factors) if self.conditions[1:] else "",
                within_value=str(split.within_value or ""),
                fold="" if split.fold is None else str(split.fold),
                is_final=split.is_final,
                objective=self.study.objective,
                primary_metric=spec_class.primary_metric,
            )
            if key in self._final_jobs:
                result.config_name = self._name_config(result)
            with prefix_errors([f"in the search {result.description}"]):
                samples = self.planner.get_controlled_samples(job.config)
                base_jobs = create_trial_jobs(job, samples, self.study.inner_folds)
            self._tuners[key] = Tuner(result, base_jobs, space, self.study)

    def _name_config(self, result: SearchResult) -> str:
        stem = to_file_stem(f"{BEST_CONFIG_STEM} {result.condition} {result.within_value}")
        names = [tuner.result.config_name for tuner in self._tuners.values()]
        return f"{stem}_{len(names)}.json" if f"{stem}.json" in names else f"{stem}.json"

    def _apply_best_settings(self, condition_index: int, job: Job) -> Job:
        tuner = self._tuners[_get_search_key(condition_index, job)]
        return apply_settings(job, tuner.space.parse_settings(tuner.result.best_trial.settings))


def _get_search_key(condition_index: int, job: Job) -> SearchKey:
    return condition_index, job.config.data.split.within_value, job.config.data.split.fold


def _create_final_config(config: RunConfig) -> RunConfig:
    """Remove the test set: its score would be optimistic, once a search has seen every group."""
    split = replace(config.data.split, test=0.0, fold=None, val_from_fold=None, test_on=None)
    return replace(config, data=replace(config.data, split=split)).without_unused_validation()
