"""The results of nested hyperparameter searches, and their section of the report."""

import math
from collections import Counter
from dataclasses import dataclass, field
from importlib.metadata import version
from typing import Any

import pandas as pd
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from brain_decoding.errors import format_count, format_truncated_list
from brain_decoding.reports.page import METHODS_TITLE, Report, Section
from brain_decoding.reports.references import cite

MAX_LEGEND_ENTRIES = 12
MINIMIZED_METRICS = ("loss", "mae", "rmse")


@dataclass(frozen=True)
class Trial:
    """One point of a search space.

    Attributes:
        number: Its position in its search, counted from 1.
        settings: Each searched option's value, as on the command line.
        scores: Each of `SearchResult.metrics` on the inner held-out samples.
        sample_count: Number of those samples.
        failure: Why it has no scores, or "".
    """

    number: int
    settings: dict[str, str]
    scores: dict[str, float] = field(default_factory=dict)
    sample_count: int = 0
    failure: str = ""

    def get_cost(self, metric: str) -> float:
        """Return the score with the sign for which lower is better; infinity for a failure."""
        if self.failure:
            return math.inf
        return self.scores[metric] if metric in MINIMIZED_METRICS else -self.scores[metric]


@dataclass
class SearchResult:
    """One search.

    Attributes:
        condition: The condition's name, or "" if the study has only one.
        within_value: Its samples' value of `data.split.within`, or "".
        fold: The outer fold, or "" if there is a single split or no test set.
        is_final: Whether it uses all groups, so that its settings are not tested.
        objective: The metric that selects a trial.
        primary_metric: That of the `TargetSpec`.
        config_name: The file with its best settings for `fit`, or "".
        trials: Its trials so far.
    """

    condition: str
    within_value: str
    fold: str
    is_final: bool
    objective: str
    primary_metric: str = "accuracy"
    config_name: str = ""
    trials: list[Trial] = field(default_factory=list)

    @property
    def description(self) -> str:
        """The words that identify it after "the search"."""
        held_out = f"the fold {self.fold}" if self.fold else "the test set"
        names = ", ".join(filter(None, [self.condition, self.within_value]))
        text = "on all data" if self.is_final else f"without {held_out}"
        return f"{text} ({names})" if names else text

    @property
    def metrics(self) -> tuple[str, ...]:
        """The metrics that its trials record."""
        return self.objective, "loss", self.primary_metric

    @property
    def best_trial(self) -> Trial:
        """The trial with the best objective. The loss breaks ties, and then the order."""
        return min(self.trials, key=lambda t: (t.get_cost(self.objective), t.get_cost("loss")))


def get_methods_section(report: Report) -> Section:
    """Return the section with the Methods paragraph."""
    return next(section for section in report.sections if section.title == METHODS_TITLE)


def add_searches(
    report: Report, searches: list[SearchResult], inner_split: str, random_count: int, seed: int
) -> None:
    """Add the chosen settings and all trials after the scores, with findings and methods.

    Args:
        report: The report of the runs with the chosen settings.
        searches: The finished searches.
        inner_split: A description of the samples that scored a trial.
        random_count: `study.random_trials`.
        seed: `study.sampler_seed`.
    """
    first, objective = searches[0], searches[0].objective.replace("_", " ")
    trials = pd.DataFrame(
        _tabulate_trial(search, trial)
        | {"chosen": trial is search.best_trial, "failure": trial.failure}
        for search in searches
        for trial in search.trials
    )
    chosen = pd.DataFrame(
        _tabulate_trial(search, search.best_trial) | {"config": search.config_name}
        for search in searches
    )
    text = (
        f"Each test set has a search of its own, which scores its trials by the {objective} on "
        f"{inner_split}. Only the chosen settings are trained again and tested. Report the scores "
        "above: the inner scores were used for selection, and are optimistic."
    )
    figures = {"Best inner score by trial": _plot_progress(searches)}
    tables = {"chosen_settings": chosen, "trials": trials}
    report.sections.insert(1, Section("Hyperparameter search", text, figures, tables))
    final = [search for search in searches if search.config_name]
    settings = ", ".join(f"{key} {value}" for key, value in final[0].best_trial.settings.items())
    report.findings.append(
        f"For a final model, pass one of {format_truncated_list(s.config_name for s in final)} to "
        "fit as --config."
        if final[1:]
        else f"The search {final[0].description} chose {settings}. For a final model, pass "
        f"{final[0].config_name} to fit as --config."
    )
    if causes := Counter(filter(None, trials["failure"])):
        report.warnings.append(
            f"{causes.total()} of {len(trials)} trials failed, and were not selected. The most "
            f"frequent cause: {causes.most_common(1)[0][0]}"
        )
    get_methods_section(report).text += (
        f" The settings {', '.join(first.trials[0].settings)} were selected separately for each "
        f"test set, by the {objective} on {inner_split}, from "
        f"{format_count(len(first.trials), 'trial')} of Optuna {version('optuna')}'s "
        f"tree-structured Parzen estimator {cite('bergstra2011', 'akiba2019')}. The first "
        f"{min(random_count, len(first.trials))} were random, and the sampler's seed was {seed}. "
        "The values above are those of the first test set."
    )


def _tabulate_trial(search: SearchResult, trial: Trial) -> dict[str, Any]:
    names = {"condition": search.condition, "within": search.within_value}
    return {
        **{column: name for column, name in names.items() if name},
        "held_out_fold": "none" if search.is_final else search.fold or "test",
        "trial": trial.number,
        **trial.settings,
        **{f"inner_{metric}": trial.scores.get(metric, math.nan) for metric in search.metrics},
    }


def _plot_progress(searches: list[SearchResult]) -> Figure:
    figure, objective = Figure(figsize=(8, 4), layout="constrained"), searches[0].objective
    axes = figure.subplots()
    for search in searches:
        scores = pd.Series({t.number: t.scores.get(objective, math.nan) for t in search.trials})
        best = (scores.cummin() if objective in MINIMIZED_METRICS else scores.cummax()).ffill()
        label = search.description.replace("$", r"\$")
        axes.plot(best, ".-", drawstyle="steps-post", linewidth=1, label=label)
    axes.set(xlabel="Trial", ylabel=f"Best inner {objective.replace('_', ' ')} so far")
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    if len(searches) <= MAX_LEGEND_ENTRIES:
        figure.legend(loc="outside right upper", fontsize="small", frameon=False)
    return figure
