"""The claims of the paragraph on the statistics."""

import numpy as np
import pandas as pd
import pytest

from support.methods_claims.assertions import count_units
from support.methods_claims.registry import register_claim


@register_claim(r"Scores are (pooled over|computed on) the (\d+) test samples, for the seed (\d+)")
def check_pooling(p, verb, count, seed):
    assert (verb == "pooled over") == (len(p.runs) > 1)
    assert int(count) == len(p.tested) == p.read("scores")["scans"][0]
    assert {int(seed)} == {run.config["seed_everything"] for run in p.runs}


@register_claim("The AUROC is the mean over classes of each class against the rest")
def check_auroc(p):
    assert p.read("scores")["auroc"][0] == pytest.approx(p.read("class_scores")["auroc"].mean())


@register_claim(
    "The score r is Pearson's correlation of predicted and observed values, and R² is .+"
)
def check_regression_metrics(p):
    table = pd.concat(run.predictions for run in p.runs)[["label", "predicted"]].astype(float)
    (observed, predicted), scores = table.to_numpy().T, p.read("scores").iloc[0]
    assert scores["r"] == pytest.approx(np.corrcoef(observed, predicted)[0, 1])
    assert scores["r2"] == pytest.approx(1 - np.mean((observed - predicted) ** 2) / observed.var())


def has_intervals(table):
    return table.filter(regex="^(accuracy|mae)_low$").iloc[:, 0].notna()


@register_claim(
    r"The 95% confidence intervals are .+ 2000 .+ of the test ([\w ]+)s \(n = (\d+)\), and .+"
)
def check_intervals(p, unit, count):
    assert has_intervals(p.read("scores"))[0]
    assert int(count) == count_units(p.tested, unit)


@register_claim(
    r"The (?:pooled )?scores have no confidence intervals, as the test (.+)s \(n = (\d+)\) .+"
)
def check_no_intervals(p, unit, count):
    assert not has_intervals(p.read("scores"))[0]
    assert int(count) == count_units(p.tested, unit)


@register_claim("For a proportion near 0 or 1, they are widened to binomial bounds")
def check_binomial_bounds(p):
    scores = p.read("scores").iloc[0]
    metric = "coverage" if "coverage" in scores else "accuracy"
    assert scores[f"{metric}_low"] < scores[f"{metric}_high"]  # even for a perfect score


@register_claim("No single subject's scores have intervals, which need 5 runs")
def check_no_within_intervals(p):
    assert not has_intervals(p.read("within_scores")).any()


@register_claim("The unweighted mean over subjects has Student's interval, or a binomial one if .+")
def check_within_mean(p):
    means = p.read("within_means")
    assert means["accuracy"][0] == pytest.approx(p.read("within_scores")["accuracy"].mean())
    assert has_intervals(means).all()


@register_claim(
    "Balanced accuracy was compared with chance, 1 / classes, by a one-sided sign-flip .+"
)
def check_within_test(p):
    scores = p.read("within_scores")
    assert (scores["balanced_accuracy"] > 1 / p.used["label"].nunique()).all()
    assert p.read("within_means")["p"][0] == 2.0 ** -len(scores)


@register_claim(
    r"Differences in mean absolute error between .+ over subjects, with .+ (\d+) comparisons"
)
def check_comparisons(p, count):
    comparisons, errors = p.read("comparisons"), p.read("scores")["mae"]
    assert int(count) == comparisons["p_holm"].count()
    assert comparisons["difference"][0] == pytest.approx(errors[0] - errors[1])


@register_claim(
    "To measure what the model added, a linear regression on the covariates was fitted .+"
)
def check_covariate_increment(p):
    alone, together, difference = p.read("covariates")["r2"][:3]
    assert together == pytest.approx(alone + difference)
    assert p.runs[0].state.target_spec.is_regression


@register_claim(
    r"To detect confounds, .+ variables \(n = (\d+)\), in 5-fold grouped cross-validation"
)
def check_confound_analysis(p, count):
    assert int(count) == (p.read("audit")["predicts_label"] != "constant or unknown").sum()
