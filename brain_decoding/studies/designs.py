"""Study designs: which conditions to run, and what to add to their report."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from brain_decoding.config import RunConfig
from brain_decoding.errors import require
from brain_decoding.parsing.config_files import find_config
from brain_decoding.reports.comparisons import Contrast
from brain_decoding.reports.compose import compose_report
from brain_decoding.reports.page import Report, Section
from brain_decoding.reports.results import ConditionResult, format_factors
from brain_decoding.reports.search import get_methods_section
from brain_decoding.studies.config import StudyConfig, format_option_value
from brain_decoding.studies.plan import Condition, Planner
from brain_decoding.studies.runner import Job


class Comparison:
    """The base design: every condition on the same folds. It is planned on construction.

    Args:
        study: The study's options.
        run_args: The user's options of `fit`, which apply to every run.
    """

    fixes_threads = False
    """Whether a run's thread count, and hence its rounding, is independent of `study.workers`."""

    def __init__(self, study: StudyConfig, run_args: list[str]) -> None:
        self.study, self.run_args, self.planner = study, run_args, Planner()
        for option in study.grid:
            require(
                not any(token.partition("=")[0] == f"--{option}" for token in run_args),
                f"--{option} is what this study varies. Set its values with --study.grid.",
            )
        self.conditions = list(self.plan_conditions())
        _share_pretraining(self.conditions)

    def plan_conditions(self) -> Iterator[Condition]:
        """Yield the conditions, in the order of the report."""
        seeds = range(self.study.seeds)
        for factors, config in self.iter_configs():
            yield self.planner.create_condition(factors, config, seeds, self.study.cross_validate)

    def iter_configs(self) -> Iterator[tuple[dict[str, str], RunConfig]]:
        """Yield the factors and the config of each variant at each grid point."""
        grid = self.study.grid
        names = [option.rpartition(".")[2] for option in grid]
        names = names if len(set(names)) == len(names) else list(grid)
        for variant, variant_args in (self.study.variants or {"": []}).items():
            for point in product(*grid.values()):
                values = list(map(format_option_value, point))
                factors = {"model": variant or "model"} if variant or not grid else {}
                factors |= dict(zip(names, values, strict=True))
                grid_args = [f"--{key}={value}" for key, value in zip(grid, values, strict=True)]
                yield factors, self.parse_config(*variant_args, *grid_args)

    def parse_config(self, *condition_args: str) -> RunConfig:
        """Parse a condition. `run_args` override its config files, but not its other options."""
        configs = [token for token in condition_args if token.startswith("--config=")]
        options = [token for token in condition_args if token not in configs]
        tokens = [*self.study.base, *configs, *self.run_args, *options]
        return self.planner.parse_config(list(map(_resolve_config_path, tokens)))

    def resolve_conditions(self, root: Path) -> None:
        """Do any training that the conditions' settings depend on, under the directory `root`."""

    def analyze_results(self, results: list[ConditionResult], root: Path) -> dict[str, Any]:
        """Do any analysis that `create_report` depends on; return its entries of metrics.json."""
        return {}

    def format_extra_files(self) -> dict[str, str]:
        """Return the text of the design's own output files, by name."""
        return {}

    def create_report(self, results: list[ConditionResult]) -> Report:
        """Create the report of the finished conditions."""
        contrasts = self._list_contrasts(results)
        return compose_report(self.study.title, self.planner.samples, results, contrasts)

    def find_primary_result(self, results: list[ConditionResult]) -> ConditionResult | None:
        """Return the condition to pool in predictions.csv and metrics.json, if there is one."""
        return None

    def _list_contrasts(self, results: list[ConditionResult]) -> list[Contrast]:
        """Return the study's contrasts at each grid point where all their variants finished."""
        points: dict[str, dict[str, ConditionResult]] = {}
        for result in results:
            others = {key: level for key, level in result.factors.items() if key != "model"}
            points.setdefault(format_factors(others), {})[result.factors.get("model", "")] = result
        return [
            (f"{name}, {point}" if point else name, [(w, variants[v]) for v, w in weights.items()])
            for point, variants in points.items()
            for name, weights in self.study.contrasts.items()
            if weights.keys() <= variants.keys()
        ]


class Search(Comparison):
    """Selects a condition by validation loss within each fold, independently of the test set."""

    def plan_conditions(self) -> Iterator[Condition]:
        for condition in super().plan_conditions():
            require(
                condition.jobs[0].config.data.split.val,
                "A search selects by validation loss, and this model has no validation set. The "
                "linear model tunes its own penalty; use --study.design compare.",
            )
            yield condition

    def create_report(self, results: list[ConditionResult]) -> Report:
        # (conditions, runs per condition)
        losses = np.array(
            [[run.training.validation_loss for run in r.runs] for r in results], float
        )
        best_indices, mean_losses = losses.argmin(axis=0), losses.mean(axis=1)
        best_runs = [results[best].runs[index] for index, best in enumerate(best_indices)]
        selected = ConditionResult({"model": "chosen on validation loss"}, best_runs)
        report = super().create_report([selected, *results])
        table = pd.DataFrame(
            {
                **results[index].factors,
                "validation_loss": mean_losses[index],
                "times_chosen": (best_indices == index).sum(),
            }
            for index in mean_losses.argsort(kind="stable")
        )
        metric = selected.predictions[0].target_spec.primary_metric
        score = report.sections[0].tables["scores"][metric][0]
        report.findings.insert(
            0,
            f"The lowest mean validation loss is at {results[mean_losses.argmin()].name}. "
            f"Selecting by validation loss within each fold gives a test {metric} of {score}.",
        )
        get_methods_section(report).text += (
            f" The settings {', '.join(self.study.grid) or 'of the variants'} were selected in "
            "each fold by validation loss; those above are the first fold's."
        )
        text = "Report the chosen row's scores: the best other row is selected on the test samples."
        report.sections.insert(0, Section("Hyperparameter search", text, tables={"search": table}))
        return report


def _resolve_config_path(token: str) -> str:
    option, _, name = token.partition("=")
    require(token != "--config", "In a study's lists, join option and value: --config=gcn.")
    # The options of `fit` in a study's own file arrive as JSON text.
    is_path = option == "--config" and not name.startswith("{")
    return f"--config={find_config(name)}" if is_path else token


def _share_pretraining(conditions: list[Condition]) -> None:
    """Make jobs that differ only in `data.split.label_share` reuse the first one's encoder."""
    first_jobs: dict[str, Job] = {}
    for condition in conditions:
        for index, job in enumerate(condition.jobs):
            # Feature selection, unlike pretraining, depends on the labels.
            if job.config.pretrain.is_enabled and not job.config.data.features.select:
                key = replace(job, config=job.config.override({"data.split.label_share": 1})).key
                if (first := first_jobs.setdefault(key, job)).key != job.key:
                    condition.jobs[index] = replace(job, encoder_job=first)
