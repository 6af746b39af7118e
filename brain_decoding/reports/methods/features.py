"""The paragraph on windows, corrections and the features that the fitted models read."""

import re
from collections import defaultdict

from brain_decoding.core.samples import SampleSet
from brain_decoding.errors import format_count
from brain_decoding.evaluation.training_summary import ActivationSummary, TrainingSummary
from brain_decoding.features.config import FeatureConfig
from brain_decoding.features.edges import Edges
from brain_decoding.reports.methods.phrases import (
    format_range,
    join_phrases,
    join_sentences,
    qualify_statement,
)
from brain_decoding.reports.references import cite
from brain_decoding.reports.results import ConditionResult
from brain_decoding.reports.short_samples import (
    find_excluded_short_samples,
    find_tested_short_samples,
)

TREND_DESCRIPTIONS = ("mean", "linear trend", "quadratic trend")
EMBEDDINGS = {
    "netmf": ("NetMF", "qiu2018"),
    "randne": ("RandNE", "zhang2018randne"),
    "node2vec": ("node2vec", "grover2016"),
    "walklets": ("Walklets", "perozzi2017"),
}
"""Each method's name and reference."""
NEGATIVE_POLICIES = {"drop": "dropped", "absolute": "taken by absolute value", "keep": "kept"}
COUNT_PATTERN = re.compile(r"(?<![\w.:])(\d+)(?![\w.:])")


def describe_features(samples: SampleSet, result: ConditionResult) -> str:
    """Describe the windows and corrections, and the features that were computed from them."""
    sentences = [_describe_windows(samples, result), _describe_acquisition_corrections(result)]
    features, is_series = result.config.data.features, result.protocol.kind == "series"
    if set(result.config.model.input_names) == {"series"}:
        return join_sentences(
            *sentences, f"The network received the {samples.space.unit}' time series."
        )
    trainings = [run.training for run in result.runs]
    measure = f"Connectivity was {describe_connectivity(features, is_series)}"
    if text := qualify_statement(measure, map(uses_connectivity, trainings)):
        sentences += [f"{text}.", _describe_edges(result), _describe_node_features(result)]
    if summaries := [training.activation for training in trainings if training.activation]:
        text = _describe_activation(samples.space.unit[:-1], summaries, result)
        sentences.append(f"{qualify_statement(text, (t.activation for t in trainings))}.")
    if summaries and (strength := features.whitening.subject):
        sentences.append(
            f"Activation was partially whitened (strength {strength:g}) by all of each subject's "
            "data, without labels."
        )
    return join_sentences(*sentences, _describe_covariates(result), _describe_adjustment(result))


def describe_corrections(result: ConditionResult) -> list[str]:
    """Return a sentence on the runs' acquisition corrections, and one on their covariates."""
    return list(
        filter(None, [_describe_acquisition_corrections(result), _describe_covariates(result)])
    )


def describe_connectivity(features: FeatureConfig, is_series: bool) -> str:
    """Return a noun phrase for the measure, of series or of supplied matrices."""
    correlation = "Pearson correlation" if is_series else "supplied matrix"
    shrunk = f"Ledoit-Wolf estimate {cite('ledoit2004')} of the correlation matrix"
    return {
        "pearson": f"the {correlation}",
        "fisher_z": f"the Fisher z-transformed {correlation}",
        "ledoit_wolf": f"the {shrunk}",
        "partial": f"the partial correlation from the {shrunk}",
        "tangent": f"the {shrunk if is_series else 'shrunk supplied matrix'}, projected onto the "
        f"tangent space at the training samples' geometric mean {cite('varoquaux2010')}",
        "log_covariance": "the regularised matrix logarithm of the "
        f"{'covariance' if is_series else 'supplied matrix'}, after partial whitening (strength "
        f"{features.whitening.covariance:g}) by a mean over training samples",
    }[features.connectivity]


def uses_connectivity(training: TrainingSummary) -> bool:
    """Return whether a fitted model reads features other than activation."""
    return not training.activation or training.activation.uses_connectivity


def _describe_acquisition_corrections(result: ConditionResult) -> str:
    # `DataState.list_corrections` puts the clause on covariates last.
    runs = [r.training.corrections[: -1 if r.config.data.adjust_for else None] for r in result.runs]
    clauses = _merge_clauses(runs)
    return f"To correct differences in acquisition, {clauses}." if clauses else ""


def _describe_covariates(result: ConditionResult) -> str:
    runs = [r.training.corrections[-1:] if r.config.data.adjust_for else [] for r in result.runs]
    clauses = _merge_clauses(runs)
    return f"To adjust for covariates, {clauses}." if clauses else ""


def _describe_adjustment(result: ConditionResult) -> str:
    """Add the references, and the effects on training, to `_describe_covariates`."""
    if not result.config.data.adjust_for:
        return ""
    text = f"This is confound regression within each training set {cite('snoek2019')}"
    if any("ComBat" in clause for run in result.runs for clause in run.training.corrections):
        text += (
            "; site means were least-squares estimates, and site variances empirical Bayes "
            f"estimates {cite('johnson2007', 'fortin2018')}"
        )
    if result.is_regression:
        return f"{text}. The model was trained on the label's residual from the covariates."
    if result.config.model.is_solved:
        return f"{text}."
    return (
        f"{text}. The network's targets were the class frequencies plus a multiple of the label's "
        "residual from a logistic regression on the covariates."
    )


def _merge_clauses(runs: list[list[str]]) -> str:
    """Join each run's clauses. Those that differ only in counts are merged, with their ranges."""
    parts_by_text = defaultdict(list)
    for parts in (COUNT_PATTERN.split(clause) for clauses in runs for clause in clauses):
        parts_by_text[tuple(parts[::2])].append(parts)
    merged = []
    for variants in parts_by_text.values():
        text = "".join(
            format_range(map(int, values)) if index % 2 else values[0]
            for index, values in enumerate(zip(*variants, strict=True))
        )
        merged.append(qualify_statement(text, (k < len(variants) for k in range(len(runs)))))
    return "; ".join(merged)


def _describe_windows(samples: SampleSet, result: ConditionResult) -> str:
    if result.protocol.kind != "series":
        return ""
    if result.protocol.uses_whole_runs:
        return "The input was whole samples, so their length was visible to the model."
    text = f"The input was {result.protocol.describe_input()}."
    if any(
        samples.lengths[run.splits == "test"].max() > (run.training.window or 0)
        for run in result.runs
    ):
        text += (
            " A longer sample's prediction was the mean output of evenly spaced windows, with a "
            f"stride of at most {result.config.data.window_step:.0%} of their length."
        )
    if count := find_excluded_short_samples(samples, [result]).sum():
        text += (
            f" We excluded {format_count(count, 'sample')} from training or testing as too short."
        )
    if count := find_tested_short_samples(samples, result.runs).sum():
        text += f" We tested {format_count(count, 'sample')} on fewer frames than a window."
    return text


def _describe_activation(
    feature: str, summaries: list[ActivationSummary], result: ConditionResult
) -> str:
    """Describe the activation of each `feature`, such as "voxel". Folds may differ."""
    degrees = sorted({s.trend_degree for s in summaries if s.trend_degree is not None})
    baselines = []
    if any(summary.trend_degree is None for summary in summaries):
        baselines.append("standardising it by the training mean and scale")
    if trends := " or ".join(TREND_DESCRIPTIONS[degree] for degree in degrees):
        baselines.append(f"removing its {trends} and z-scoring it over the whole run")
    if result.protocol.kind != "series":
        return f"The features were the {feature}s' values, after {', or '.join(baselines)}"
    # A window has no more cosines than frames.
    counts = format_range(min([s.cosine_count, *result.protocol.windows[-1:]]) for s in summaries)
    return (
        f"Each {feature}'s activation was its projection onto the window's {counts} slowest "
        f"cosines, including the constant, after {', or '.join(baselines)}, and scaling each frame "
        "to about unit power"
    )


def _describe_edges(result: ConditionResult) -> str:
    features = result.config.data.features
    if (edges := features.edges) == Edges(keep="all", negative="keep"):
        text = ""
    else:
        rule = {
            "all": "all connections",
            "threshold": f"connections of at least {edges.threshold:g}",
            "share": f"the strongest {100 * edges.share:g}% of all connections",
            "nearest": f"each region's {edges.nearest} strongest connections",
        }[edges.keep]
        text = (
            f"Edges were {rule} ({'weighted' if edges.weighted else 'unweighted'}; negative "
            f"connections were {NEGATIVE_POLICIES[edges.negative]})."
        )
    control = "As a control, the adjacency matrix's regions were permuted."
    return join_sentences(text, control if features.shuffle_graph else "")


def _describe_node_features(result: ConditionResult) -> str:
    """List each region's features, unless they are only its connectivity row or not an input."""
    features, is_series = result.config.data.features, result.protocol.kind == "series"
    if "nodes" not in result.config.model.input_names:
        return ""
    parts = []
    if features.statistics and is_series:
        names = ", ".join(name.replace("_", " ") for name in features.calculators)
        parts.append(
            f"statistics of its series as tsfresh defines them {cite('christ2018')} ({names})"
        )
        if features.select:
            parts[-1] += (
                f", selected on the training set at a false discovery rate of {features.select:g}"
            )
    if method := features.embedding.method:
        name, *keys = EMBEDDINGS.get(method.lower(), [method])
        citation = f" {cite(*keys)}" if keys else ""
        parts.append(f"a {features.embedding.dimensions}-dimensional {name} embedding{citation}")
    if features.spectrum and is_series:
        parts.append("its amplitude spectrum")
    if not parts:
        return ""
    has_activation = (run.training.activation for run in result.runs)
    parts = [
        "its connectivity row" if features.rows else "",
        *parts,
        qualify_statement("its activation", has_activation),
    ]
    return f"Each region's features were {join_phrases(parts)}."
