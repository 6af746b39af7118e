"""Explain one model: with activation patterns if it is linear, else with integrated gradients."""

from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import torch
from torch import Tensor

from brain_decoding.core.predictions import Predictions
from brain_decoding.core.progress import create_progress_bar
from brain_decoding.core.samples import SampleSet
from brain_decoding.errors import require
from brain_decoding.explanation import gradients
from brain_decoding.explanation.activation import compute_activation_maps
from brain_decoding.explanation.attention import AttentionRecorder
from brain_decoding.explanation.inputs import PackedNetwork
from brain_decoding.explanation.moments import Moments, RegressionMoments
from brain_decoding.explanation.removal import run_removal_check
from brain_decoding.explanation.results import AttentionSummary, Explanation
from brain_decoding.explanation.windows import (
    MIN_CORRELATION_SIZE,
    HeldOutWindows,
    RegressionWindows,
)
from brain_decoding.inference.predictor import Predictor
from brain_decoding.inference.scoring import predict_for_explanation
from brain_decoding.networks.linear import LinearNetwork, RegionReadout
from brain_decoding.splitting.groups import get_within_values

LINEAR_NETWORKS = (LinearNetwork, RegionReadout)
"""Matched by exact type, as a subclass need not be linear. Branches are allowed: a pattern needs
only the logits, and folds with and without branches must have importance in one unit."""


@dataclass(frozen=True)
class AttributionConfig:
    """The computational budget of an explanation.

    Args:
        max_windows: Windows per class, or per quantile bin of a measurement, for gradients,
            attention and the removal check. null: 10,000 / regions, and at least 32.
        steps: Points on the path of integrated gradients.
    """

    max_windows: int | None = None
    steps: int = 8

    def __post_init__(self) -> None:
        for option, value in {"max_windows": self.max_windows, "steps": self.steps}.items():
            require(value is None or value >= 2, f"`{option}` is {value}. Use 2 or more.")


@dataclass(frozen=True)
class _Attribution:
    """The result of either method. Tensors are (classes, regions, columns) of `PackedNetwork`."""

    importance: Tensor
    half_importances: list[Tensor]
    contributions: Tensor
    attention: AttentionSummary | None = None
    integration_error: float = 0.0


def explain_model(
    predictor: Predictor, samples: SampleSet, config: AttributionConfig
) -> Explanation:
    """Explain a model on the samples that `test` scores, or a final model on its training samples.

    Args:
        predictor: The model, whose network may take any of nodes, adjacency, series and activation.
        samples: The data as loaded; this function aligns it with the model.
        config: The computational budget.
    """
    state, is_regression = predictor.state, predictor.state.target_spec.is_regression
    samples = predictor.align(samples).with_attributes(is_regression=is_regression)
    predictions = predict_for_explanation(predictor, samples)
    predictions = predictions.select(predictions.has_target)
    model, indices = PackedNetwork(predictor), predictions.sample_indices
    is_linear = type(model.network) in LINEAR_NETWORKS
    has_branches = is_linear and bool(getattr(model.network, "branches", ()))
    max_windows = config.max_windows or max(32, 10_000 // model.region_count)
    windows_type = RegressionWindows if is_regression else HeldOutWindows
    moments_type = RegressionMoments if is_regression else Moments

    def load_windows(scored: Predictions) -> tuple[HeldOutWindows, list[Moments]]:
        frames = state.create_evaluation_windows(samples, scored.sample_indices)
        dataset = state.create_dataset(samples, frames, model.network.input_names)
        windows = windows_type(dataset, scored, max_windows)
        return windows, [moments_type.from_half(model, windows, half) for half in (0, 1)]

    windows, halves = load_windows(predictions)
    moments = halves[0] + halves[1]
    has_training_samples = state.is_own_data(samples) and predictions.provenance.split == "test"
    uses_reference = has_training_samples and windows.needs_reference
    if uses_reference:
        scored = _predict_reference(predictor, samples, predictions, max_windows)
        reference_windows, (first, second) = load_windows(scored)
        reference = first + second
    else:
        _require_contrast(predictor, samples, predictions, is_linear)
        reference = moments
    center = moments.choose_center(reference)
    offsets = moments.compute_offsets(center)
    with_target, pattern = reference.compute_correlations()

    if not is_linear:
        result = _attribute_with_gradients(model, windows, center, config.steps)
    else:
        scale = _compute_scale(model)
        if uses_reference:
            importance, *by_half = _multiply_with_reference([moments, *halves], reference, pattern)
        else:
            importance, by_half = _multiply_halves(halves, windows, pattern * with_target)
        contributions = gradients.compute_jacobian(model, center.mean) * offsets
        by_half = [values * scale for values in by_half]
        result = _Attribution(importance * scale, by_half, contributions)

    half_maps = list(map(model.aggregate_maps, result.half_importances))
    ranking_maps, seed = half_maps[::-1], 0
    if uses_reference:
        if is_linear:
            ranking = pattern * with_target * scale
        else:
            arguments = model, reference_windows, reference, config.steps
            ranking = _attribute_with_gradients(*arguments).importance
        # With one seed, all small folds would lose the same few sets of random regions.
        ranking_maps, seed = [model.aggregate_maps(ranking)] * 2, int(indices[0])
    removals = []
    if ranking_maps:
        removals = run_removal_check(model, windows, ranking_maps, reference.mean, seed)

    contributions_by_kind, activation = model.aggregate_by_kind(result.contributions), None
    if has_branches:  # the other features are linear, so the remainder is due to activation
        total = (moments.own_logits - center.mean_logits).cpu().numpy()
        contributions_by_kind["activation"] += total - sum(contributions_by_kind.values())
    if "activation" in model.column_kinds and type(model.network) is not LinearNetwork:
        pairs = (
            [(moments, reference)] if uses_reference else [*zip(halves, halves[::-1], strict=True)]
        )
        activation = compute_activation_maps(model, windows, reference, pairs)
    within, within_value = state.group_column.within, None
    if within and not predictions.provenance.protocol.outside_count:
        within_value = str(get_within_values(samples, within)[indices[0]])
    return Explanation(
        predictions=predictions,
        maps=model.aggregate_maps(result.importance),
        half_maps=half_maps,
        is_constant=_find_constant_regions(samples, indices),
        connectivity_change=model.extract_connections(offsets) / model.output_scale,
        uses_gradients=not is_linear,
        pattern=model.extract_connections(pattern) if is_linear or is_regression else None,
        spectrum_pattern=model.extract_spectrum(pattern) if is_regression else None,
        frequencies=model.frequencies,
        repetition_time=state.matcher.repetition_time or state.repetition_time,
        contributions=contributions_by_kind,
        # With as many frames as regions, a token's shape does not show which of the two it is.
        attention=None if model.widths.get("series") == model.region_count else result.attention,
        removals=removals,
        window_count=len(windows.subset),
        integration_error=result.integration_error,
        uses_reference=uses_reference,
        activation=activation,
        has_branches=has_branches,
        adjustment=state.covariates.describe() if state.covariates else None,
        within_value=within_value,
    )


def _find_constant_regions(samples: SampleSet, indices: np.ndarray) -> np.ndarray:
    """Return whether each region is constant, or in a single row zero, in most of these samples."""
    counts = np.zeros(samples.space.size, int)
    for values in map(samples.get_values, indices):
        counts += (np.ptp(values, axis=0) if len(values) > 1 else values[0]) == 0
    return counts > len(indices) / 2


def _require_contrast(
    predictor: Predictor, samples: SampleSet, predictions: Predictions, is_linear: bool
) -> None:
    """Refuse held-out samples that, without a reference, determine no importance."""
    subject = f"{samples.source}: the samples that {predictor.path} has not seen"
    noun = "values" if predictions.target_spec.is_regression else "classes"
    require(
        len(set(predictions.targets)) > 1,
        f"{subject} have fewer than two {noun}, and importance compares {noun}. Set "
        "`data.source` to data with two or more.",
    )
    require(
        not is_linear or len(predictions) >= MIN_CORRELATION_SIZE,
        f"{subject} are only {len(predictions)}, so every feature separates them equally well. "
        "Set `data.source` to more samples, or to the run's own data.",
    )


def _predict_reference(
    predictor: Predictor, samples: SampleSet, held_out: Predictions, max_count: int
) -> Predictions:
    """Score up to `max_count` random training samples of each class or quantile bin."""
    state, rng = predictor.state, np.random.default_rng(held_out.sample_indices)
    targets = state.target_spec.encode(samples.labels)
    candidates = pd.Series(rng.permutation(np.flatnonzero(state.splits == "train")))
    strata = samples.get_strata(candidates.to_numpy())
    indices = np.sort(candidates.groupby(strata).head(max_count))
    return replace(
        held_out.select(np.zeros(len(indices), int)),  # its groups only define halves
        metadata=samples.metadata.iloc[indices],
        outputs=predictor.predict_outputs(samples, indices),
        targets=targets[indices],
    )


def _compute_scale(model: PackedNetwork) -> Tensor:
    """Return the weight of each input of a linear network in the importance, (regions, columns)."""
    is_used = (model.column_kinds == "adjacency") == isinstance(model.network, LinearNetwork)
    if isinstance(model.network, RegionReadout) and model.pipeline.cosine_count:
        weights = model.network.head.weight.unflatten(1, (model.region_count, -1))
        # If the solver skipped the other features, their number must not outweigh the activation.
        if not weights[..., : -model.pipeline.cosine_count].any():
            is_used = model.column_kinds == "activation"
    scale = torch.from_numpy(is_used).float().to(model.device).repeat(model.region_count, 1)
    for block in model.connection_blocks:  # each connection occurs twice
        scale[:, block] *= (1 + torch.eye(model.region_count, device=model.device)) / 2
    return scale


def _multiply_halves(
    halves: list[Moments], windows: HeldOutWindows, fallback: Tensor
) -> tuple[Tensor, list[Tensor]]:
    """Multiply each input's activation pattern by its correlation with the target.

    A pattern alone is large wherever the data vary most, even under random weights. The product
    is positive only where the logit and the target covary with the input in the same direction.
    Its factors come from different groups, as shared noise would make every product positive.

    Returns:
        The product, or `fallback` if a half is too small or lacks a class; and the product within
        each half, unless one is too small.
    """
    if not windows.has_half_correlations:
        return fallback, []
    (target_a, pattern_a), (target_b, pattern_b) = (half.compute_correlations() for half in halves)
    by_half = [pattern_a * target_a, pattern_b * target_b]
    if not np.array_equal(*(windows.half_counts > 0)):
        return fallback, by_half
    return (pattern_a * target_b + pattern_b * target_a) / 2, by_half


def _multiply_with_reference(
    parts: list[Moments], reference: Moments, pattern: Tensor
) -> list[Tensor]:
    """Return the product of `_multiply_halves` for each of `parts`, with the reference's `pattern`.

    The held-out samples enter only through their offsets, so the folds' weighted mean pools them.
    Pooling the folds' logits instead would be biased: each model was trained on the other folds,
    so its pattern would share their noise.
    """
    offsets = (part.compute_offsets(part.choose_center(reference)) for part in parts)
    return [pattern * reference.convert_to_correlations(values) for values in offsets]


def _attribute_with_gradients(
    model: PackedNetwork, windows: HeldOutWindows, center: Moments, steps: int
) -> _Attribution:
    """Summarise integrated gradients, and record attention on the same windows.

    The summary is their mean in each class, or their slope on a measurement. Their plain mean
    would cancel between high and low values.
    """
    recorder = AttentionRecorder(model.network)
    baseline = gradients.find_neutral_baseline(model, center)
    contrast = center.compute_contrast(windows.compute_responses().to(model.device))
    weights = windows.compute_weights(windows.subset).to(model.device)
    in_half = torch.from_numpy(np.eye(2, dtype=np.float32)[windows.halves]).to(model.device)
    half_weights = in_half[:, :, None] * weights[:, None, :]  # (windows, 2, classes)
    sums = baseline.new_zeros(*half_weights.shape[1:], *baseline.shape)
    with torch.no_grad():
        baseline_logits = model.compute_logits(baseline[None].clone())
    total_error = total_change = 0.0
    with create_progress_bar("Integrated gradients", len(windows.subset)) as progress:
        for indices, batch in model.iter_batches(windows.dataset, windows.subset):
            targets = weights[indices].argmax(dim=1)
            with torch.no_grad(), recorder.record_batch(weights[indices]):
                logits = model.compute_logits(batch.clone())
            change = (logits - baseline_logits).gather(1, targets[:, None])[:, 0]
            values = gradients.compute_integrated_gradients(model, batch, targets, baseline, steps)
            factors = half_weights[indices] * contrast[indices, None, None]
            sums += torch.tensordot(factors, values, ([0], [0]))
            total_error += (values.sum(dim=(1, 2)) - change).abs().sum().item()
            total_change += change.abs().sum().item()
            progress.update(len(batch))
    totals = half_weights.sum(dim=0)[..., None, None]
    means, error = sums.sum(dim=0) / totals.sum(dim=0), total_error / max(total_change, 1e-12)
    return _Attribution(means, list(sums / totals), means, recorder.compute_summary(), error)
