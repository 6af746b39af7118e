"""The `study` options."""

import json
from dataclasses import dataclass, field
from typing import Any, Literal, get_args

from brain_decoding.errors import require
from brain_decoding.studies.cluster_config import ClusterConfig

ClassificationObjective = Literal["loss", "accuracy", "balanced_accuracy", "auroc"]
RegressionObjective = Literal["loss", "r", "r2", "mae", "rmse"]


@dataclass(frozen=True)
class StudyConfig:
    """A study. Its conditions are all combinations of the variants and the grid points.

    Args:
        title: The report's title.
        design: `compare` reports the conditions. `search` also selects one in each fold, by
            validation loss. `subgroups` runs them in two subgroups of subjects, and compares those.
            `optuna` tunes each condition over `space`, within each fold's training groups.
        base: The options, as for `fit`, that every condition starts from.
        variants: Named lists of additional options.
        grid: Options, each with the values to try.
        contrasts: Named comparisons, as weights of variants. By default all pairs are compared.
        seeds: Training seeds per condition.
        cross_validate: Test on every fold, instead of on one split.
        workers: Concurrent runs. null: one per GPU, or else about one per core; on SLURM, 256.
        column: For `subgroups`: a binary column, or a numeric one to split at its median.
        match_on: For `subgroups`: additional columns, such as site, to match the subgroups on.
        repeats: For `subgroups`: reruns per subgroup for the GCN paper's test.
        space: For `optuna`: options, each with a list of choices or a range, such as
            `{low: 0.0001, high: 0.01, log: true}` or `{low: 16, high: 64, step: 8}`.
        trials: For `optuna`: trials per search. A higher number continues a finished search.
        random_trials: For `optuna`: trials that are drawn at random before TPE starts.
        inner_folds: For `optuna`: folds of the training groups that score a trial. 1 holds out a
            quarter of those groups.
        objective: For `optuna`: the metric of the inner held-out samples that selects a trial.
            The loss of a measurement is the mean squared error.
        sampler_seed: For `optuna`: the seed of the sampler.
        cluster: Where the runs execute. Its options are outside the `study` section.
    """

    title: str = "Study"
    design: Literal["compare", "search", "subgroups", "optuna"] = "compare"
    base: list[str] = field(default_factory=list)
    variants: dict[str, list[str]] = field(default_factory=dict)
    grid: dict[str, list[Any]] = field(default_factory=dict)
    contrasts: dict[str, dict[str, float]] = field(default_factory=dict)
    seeds: int = 1
    cross_validate: bool = True
    workers: int | None = None
    column: str | None = None
    match_on: list[str] = field(default_factory=list)
    repeats: int = 35
    space: dict[str, Any] = field(default_factory=dict)
    trials: int = 30
    random_trials: int = 10
    inner_folds: int = 1
    objective: Literal[ClassificationObjective, RegressionObjective] = "loss"
    sampler_seed: int = 0
    cluster: ClusterConfig = field(default_factory=ClusterConfig)

    def __post_init__(self) -> None:
        require_minima(self, "--study.", seeds=1, repeats=3, workers=1)
        require_minima(self, "--study.", trials=1, random_trials=1, inner_folds=1)
        require(
            0 <= self.sampler_seed < 2**32,
            f"--study.sampler_seed is {self.sampler_seed}. Use 0 to {2**32 - 1}.",
        )
        require(
            bool(self.space) == (self.design == "optuna"),
            "--study.space and --study.design optuna need each other. Set both, or neither.",
        )
        for name, weights in self.contrasts.items():
            require(
                weights.keys() <= self.variants.keys() and abs(sum(weights.values())) < 1e-6,
                f"--study.contrasts: {name} must weight this study's variants, summing to 0.",
            )
        require(all(self.grid.values()), "--study.grid has an option without values. Give it some.")

    def require_valid_objective(self, is_regression: bool) -> None:
        """Refuse an `objective` that the type of the labels does not have."""
        choices = get_args(RegressionObjective if is_regression else ClassificationObjective)
        require(
            self.objective in choices,
            f"--study.objective is {self.objective}, but the labels are "
            f"{'a measurement' if is_regression else 'classes'}. Use one of {', '.join(choices)}.",
        )


def format_option_value(value: Any) -> str:
    """Return a value of `grid` or `space` as it is written on the command line."""
    return value if isinstance(value, str) else json.dumps(value)


def require_minima(options: object, flag_prefix: str, **minima: int) -> None:
    """Require each named attribute of `options` to be None or at least its minimum."""
    for name, minimum in minima.items():
        value = getattr(options, name)
        message = f"{flag_prefix}{name} is {value}. Use {minimum} or more."
        require(value is None or value >= minimum, message)
