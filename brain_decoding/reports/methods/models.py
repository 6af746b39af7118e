"""The paragraph on the model: the solved ones with their tuning folds, and the other conditions."""

import numpy as np

from brain_decoding.core.samples import SampleSet
from brain_decoding.core.targets import INTERVAL_LEVEL
from brain_decoding.data.windows import create_evenly_spaced_windows
from brain_decoding.errors import format_count, format_truncated_list
from brain_decoding.features.spectrum import build_frequency_grid
from brain_decoding.modules import (
    activation_ensemble,
    connectome,
    linear,
    ridge_design,
    ridge_ensemble,
)
from brain_decoding.reports.methods.features import describe_connectivity, uses_connectivity
from brain_decoding.reports.methods.networks import describe_network
from brain_decoding.reports.methods.phrases import (
    format_range,
    join_phrases,
    join_sentences,
    qualify_statement,
)
from brain_decoding.reports.references import cite
from brain_decoding.reports.results import ConditionResult, RunResult
from brain_decoding.splitting.groups import compute_group_names

MAX_DESCRIBED_CONDITIONS = 6
CONTROL_INPUTS = {
    "noise": "white noise with the samples' lengths",
    "acquisition": "noise that was acquired and denoised like each run",
    "permutation": "permuted labels",
}


def describe_model(samples: SampleSet, result: ConditionResult) -> str:
    """Describe the model, how it was tuned or trained, and its prediction intervals."""
    match result.config.model.class_path:
        case "brain_decoding.modules.ridge.RidgeClassifier":
            text = _describe_ensemble(samples, result)
        case path if path in BASELINE_DESCRIBERS:
            text = f"The model was {BASELINE_DESCRIBERS[path](samples, result)}."
        case _:
            text = describe_network(result)
    return join_sentences(text, _describe_prediction_intervals(result))


def describe_other_conditions(samples: SampleSet, results: list[ConditionResult]) -> str:
    """Describe the linear baselines and the controls after the first condition; name the rest."""
    first, sentences, names = results[0], [], []
    for result in results[1:]:
        name, features = f'The condition "{result.name}"', result.config.data.features
        if len(results) > MAX_DESCRIBED_CONDITIONS:
            names.append(f'"{result.name}"')
        elif (control := result.source.control) and result.config.model == first.config.model:
            sentences.append(f"{name} was the same model on {CONTROL_INPUTS[control]}.")
        elif result.protocol.is_across_orders and not first.protocol.is_across_orders:
            sentences.append(
                f"{name} was the same model, trained on one of two sets of block orders and "
                "tested on the other, and then the reverse."
            )
        elif (describe := BASELINE_DESCRIBERS.get(result.config.model.class_path)) and not (
            features.has_descriptors or features.spectrum or (features.rows and features.activation)
        ):
            inputs = describe_connectivity(features, result.protocol.kind == "series")
            inputs = inputs if features.rows else "the activation"
            sentences.append(f"{name} used {inputs}, and {describe(samples, result)}.")
        else:
            names.append(f'"{result.name}"')
    if names:
        sentences.append(
            f'These settings are those of "{first.name}"; we also ran '
            f"{format_truncated_list(names)}."
        )
    return join_sentences(*sentences)


def _describe_linear_model(samples: SampleSet, result: ConditionResult) -> str:
    arguments = result.config.model.init_args
    strengths, counts = sorted(arguments["strengths"]), _count_training_groups(samples, result)
    name = "ridge regression" if result.is_regression else "L2-regularised logistic regression"
    if len(strengths) == 1:
        return f"{name} with an inverse penalty of C = {strengths[0]:g}"
    grid = f"{len(strengths)} values of C from {strengths[0]:g} to {strengths[-1]:g}"
    fallback = f"C = {strengths[len(strengths) // 2]:g}, as one {result.split_unit} gives no folds"
    if result.is_regression:
        folds, fallback = _describe_folds(samples, result, arguments["folds"]), ""
    elif tuned := [min(count, arguments["folds"]) for count in counts if count > 1]:
        folds = _format_folds(tuned, result.split_unit)
    else:
        return f"{name} with {fallback}"
    text = (
        f"{name}, with its inverse penalty selected among {grid} by cross-validation within the "
        f"training set ({folds})"
    )
    if _count_tuning_rows(samples, result) > linear.MAX_TUNING_ROWS:
        rows = "samples" if result.is_regression else "windows"
        text += f", on a subsample of at most {linear.MAX_TUNING_ROWS:,} {rows}"
    if fallback and 1 in counts:
        text += f"; {counts.count(1)} of the {len(counts)} models had {fallback}"
    return text


def _count_tuning_rows(samples: SampleSet, result: ConditionResult) -> int:
    """Return the most rows that a run of the linear model had: samples, or their windows."""
    counts = []
    for run in result.runs:
        indices, window = np.flatnonzero(run.is_training_sample), run.training.window
        step = run.config.data.window_step
        is_windowed = window and not result.is_regression
        rows = (
            create_evenly_spaced_windows(samples, indices, window, step) if is_windowed else indices
        )
        counts.append(len(rows))
    return max(counts)


def _describe_connectome_model(samples: SampleSet, result: ConditionResult) -> str:
    folds = _describe_folds(samples, result, connectome.FOLD_COUNT)
    return (
        f"connectome-based predictive modelling {cite('shen2017')}, a linear regression on the "
        "sums of the edges that correlated positively and negatively with the label in the "
        f"training set at p < {result.config.model.init_args['threshold']:g}, with residuals from "
        f"cross-validation within that set ({folds})"
    )


BASELINE_DESCRIBERS = {
    "brain_decoding.modules.linear.LinearClassifier": _describe_linear_model,
    "brain_decoding.modules.connectome.ConnectomeRegressor": _describe_connectome_model,
}


def _describe_ensemble(samples: SampleSet, result: ConditionResult) -> str:
    trainings = [run.training for run in result.runs]
    has_weights = [t.activation and t.activation.has_weights for t in trainings]
    network_counts = [t.activation.network_count if t.activation else 0 for t in trainings]
    ridge_folds = _describe_folds(samples, result, ridge_design.MAX_FOLD_COUNT)
    linear_name, linear_folds = "ridge regressions of activation", ridge_folds
    if not result.is_regression:
        linear_name = "shrinkage linear discriminants of activation"
        sample_counts = (run.is_training_sample.sum() for run in result.runs)
        fold_counts = list(map(activation_ensemble.count_discriminant_folds, sample_counts))
        linear_folds = _describe_folds(samples, result, fold_counts)
    features = result.config.data.features
    has_spectrum = features.spectrum and result.protocol.kind == "series"
    inputs = join_phrases(
        ["connectivity" if features.rows else "", "spectra" if has_spectrum else ""]
    )
    inputs = "the node features" if features.has_descriptors else inputs
    network_folds = _describe_folds(samples, result, activation_ensemble.NETWORK_FOLD_COUNT)
    networks = format_count(max(network_counts), "small neural network")
    members = (
        (f"{linear_name} (cross-validated in {linear_folds})", has_weights),
        (
            f"ridge regressions of {inputs} (cross-validated in {ridge_folds})",
            map(uses_connectivity, trainings),
        ),
        (f"{networks} of activation (each holding out one of {network_folds})", network_counts),
    )
    names = join_phrases(qualify_statement(*member) for member in members)
    text = (
        f"The model was a weighted ensemble of {names}. Those folds divided the training set, and "
        "their out-of-fold predictions set the members' weights and calibrated the output."
    )
    if count := sum(bool(getattr(r.predictions.target_spec, "link", None)) for r in result.runs):
        text += (
            f" In {count} of {len(result.runs)} models, the calibration was a monotone piecewise "
            "linear curve, shrunk to a straight line unless those predictions favoured it."
        )
    if any(_is_sharded(samples, result, run) for run in result.runs):
        text += (
            " A training set that was too large for one solve was divided into parts, each with up "
            "to that many folds, and their solutions were averaged."
        )
    return text


def _is_sharded(samples: SampleSet, result: ConditionResult, run: RunResult) -> bool:
    """Return whether a member of the ensemble was fitted on parts of the training set."""
    size, features, training = samples.space.size, result.config.data.features, run.training
    feature_counts, limits = [], []
    if uses_connectivity(training):
        frequency_count = (
            len(build_frequency_grid(training.window or 0)) if features.spectrum else 0
        )
        feature_counts.append(
            (size * (size + 1) // 2 if features.rows else 1) + size * frequency_count
        )
    if training.activation and training.activation.has_weights:
        count = size * training.activation.cosine_count
        if result.is_regression:
            feature_counts.append(count)
        else:
            limits.append(activation_ensemble.MAX_VALUE_COUNT // count)
            limits += (
                [activation_ensemble.MAX_SYSTEM_SIZE]
                if count > activation_ensemble.MAX_SYSTEM_SIZE
                else []
            )
    limits += [
        min(ridge_ensemble.MAX_SHARD_SAMPLES, ridge_ensemble.MAX_SHARD_VALUES // n)
        for n in feature_counts
    ]
    return any(run.is_training_sample.sum() > limit for limit in limits)


def _describe_prediction_intervals(result: ConditionResult) -> str:
    if getattr(result.target_spec, "half_width", None) is None:
        return ""
    residuals = "out-of-fold" if result.config.model.is_solved else "validation"
    count = sum(bool(getattr(r.predictions.target_spec, "width_trend", None)) for r in result.runs)
    trend = (
        f" In {count} of {len(result.runs)} models the absolute residuals had a linear trend in "
        "the prediction, so they were first divided by it, and the half-width follows it."
    )
    return (
        f"The half-width of the {INTERVAL_LEVEL:.0%} prediction intervals was the "
        f"{100 * INTERVAL_LEVEL:.0f}th percentile of the absolute {residuals} residuals, with "
        f"{result.split_unit}s weighted equally, times the ratio of Student's quantile, for the "
        "effective number of independent residuals, to the normal one."
        f"{trend if count else ''}"
    )


def _count_training_groups(samples: SampleSet, result: ConditionResult) -> list[int]:
    """Return each run's number of the units that its tuning folds keep whole."""
    if result.protocol.split_by != "subject":
        return [int(run.is_training_sample.sum()) for run in result.runs]
    groups = compute_group_names(samples, result.protocol.grouping)
    return [len(set(groups[run.is_training_sample])) for run in result.runs]


def _describe_folds(samples: SampleSet, result: ConditionResult, max_count: int | list[int]) -> str:
    """Describe the folds of `assign_stratified_tuning_folds`; `max_count` may differ by run."""
    counts = np.array(_count_training_groups(samples, result))
    sample_counts = [run.is_training_sample.sum() for run in result.runs]
    by_group = np.minimum(counts, max_count)[counts > 1].tolist()
    by_sample = np.minimum(sample_counts, max_count)[counts == 1].tolist()
    phrases = [_format_folds(by_group, result.split_unit)] if by_group else []
    if by_sample:
        models = f"in {format_count(len(by_sample), 'model')} with" if by_group else "as there was"
        unit = f"one training {result.split_unit}"
        phrases.append(f"{_format_folds(by_sample, 'sample')}, {models} {unit}")
    return "; or ".join(phrases)


def _format_folds(counts: list[int], unit: str) -> str:
    return f"{format_range(counts, 'fold')} by {unit}"
