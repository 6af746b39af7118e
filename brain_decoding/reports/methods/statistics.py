"""The paragraph on scores, confidence intervals and tests."""

import numpy as np

from brain_decoding.errors import format_count
from brain_decoding.evaluation.bootstrap import MIN_GROUP_COUNT, RESAMPLE_COUNT
from brain_decoding.evaluation.confounds import FOLD_COUNT
from brain_decoding.reports.methods.phrases import join_sentences
from brain_decoding.reports.references import cite
from brain_decoding.reports.results import ConditionResult, describe_resampling_units


def describe_statistics(result: ConditionResult, comparison_count: int, confound_count: int) -> str:
    """Describe the scores and the statistics that the report gives; see `describe_methods`."""
    seeds, units = result.seeds, describe_resampling_units([result])
    pooling = "pooled over the" if len(result.runs) > len(seeds) else "computed on the"
    sentences = [
        f"Scores are {pooling} {format_count(len(result.predictions[0]), 'test sample')}, "
        f"{'and are means over the seeds' if seeds[1:] else 'for the seed'} "
        f"{', '.join(map(str, seeds))}.",
        _describe_metrics(result),
        _describe_intervals(result),
        describe_within_statistics(result) if result.has_several_values else "",
    ]
    if comparison_count:
        metric = "mean absolute error" if result.is_regression else "accuracy"
        correction = (
            f", with Holm's correction {cite('holm1979')} for {comparison_count} comparisons"
        )
        sentences.append(
            f"Differences in {metric} between conditions were tested on their shared samples, by "
            f"two-sided sign-flip tests over {units}"
            f"{' or by the bootstrap if seed variance made p larger' if seeds[1:] else ''}"
            f"{correction if comparison_count > 1 else ''}."
        )
    if result.config.data.adjust_for and not result.source.control:
        model = "linear" if result.is_regression else "logistic"
        sentences.append(
            f"To measure what the model added, a {model} regression on the covariates was fitted "
            "to each training set, and tested alone and with the model's output added to its own."
        )
    if confound_count:
        sentences.append(
            f"To detect confounds, we predicted the label from single acquisition or manifest "
            f"variables (n = {confound_count}), in {FOLD_COUNT}-fold grouped cross-validation."
        )
    return join_sentences(*sentences)


def describe_within_statistics(result: ConditionResult) -> str:
    """Describe the scores of each value of `data.split.within`, and the test across values."""
    within, unit = result.protocol.within, result.group_unit
    counts = [len(set(part.predictions[0].groups)) for part in result.by_within_value.values()]
    interval_count = sum(count >= MIN_GROUP_COUNT for count in counts)
    text = f"Each {within}'s scores have intervals from a bootstrap of its {unit}s."
    if not interval_count:
        text = f"No single {within}'s scores have intervals, which need {MIN_GROUP_COUNT} {unit}s."
    elif interval_count < len(counts):
        text = (
            f"The scores of {interval_count} of the {len(counts)} {within}s, those with at least "
            f"{MIN_GROUP_COUNT} {unit}s, have intervals from a bootstrap of these."
        )
    if result.is_regression:
        text += f" For each {within}'s r, predictions were centred on each model's training mean."
    if not result.has_several_values:
        return text
    test = (
        "Pearson's r, without each model's training mean, was compared with 0"
        if result.is_regression
        else "Balanced accuracy was compared with chance, 1 / classes,"
    )
    return (
        f"{text} The unweighted mean over {within}s has Student's interval"
        f"{'' if result.is_regression else ', or a binomial one if all scores are equal'}. "
        f"{test} by a one-sided sign-flip test over {within}s."
    )


def _describe_metrics(result: ConditionResult) -> str:
    if result.is_regression:
        return (
            "The score r is Pearson's correlation of predicted and observed values, and R² is 1 "
            "minus the ratio of the mean squared error to the test samples' variance."
        )
    if len(result.classes) > 2:
        return "The AUROC is the mean over classes of each class against the rest."
    return ""


def _describe_intervals(result: ConditionResult) -> str:
    units, count = describe_resampling_units([result]), len(result.bootstrap.groups)
    if count < MIN_GROUP_COUNT:
        scores = "The pooled scores have" if result.has_several_values else "The scores have"
        return (
            f"{scores} no confidence intervals, as the test {units} (n = {count}) were fewer than "
            f"{MIN_GROUP_COUNT}."
        )
    has_proportions = not (result.is_regression and np.isnan(result.bootstrap.draws["coverage"][0]))
    return join_sentences(
        f"The 95% confidence intervals are expanded percentiles {cite('hesterberg2015')} of "
        f"{RESAMPLE_COUNT} bootstrap resamples of the test {units} (n = {count})"
        f"{' and of the seeds' if result.seeds[1:] else ''}, and do not include variance due to "
        "the choice of training set.",
        f"For a proportion near 0 or 1, they are widened to binomial bounds {cite('clopper1934')}."
        if has_proportions
        else "",
    )
