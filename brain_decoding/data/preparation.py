"""Split the samples, choose the window and fit the features, from the training samples alone."""

import logging
from collections.abc import Sequence

import numpy as np
import torch

from brain_decoding.core.batch import RUN_GRAPH_INPUTS, InputName
from brain_decoding.core.samples import SampleSet
from brain_decoding.core.split_plan import TRAINING_SPLITS, SplitPlan
from brain_decoding.core.targets import RegressionSpec, TargetSpec
from brain_decoding.data.acquisition.association import TrainingLabels
from brain_decoding.data.acquisition.planning import (
    TrainingPlan,
    needs_nuisance_directions,
    plan_training,
)
from brain_decoding.data.acquisition.run_length import (
    MAX_WINDOW_LENGTH,
    fit_descriptor_correction,
    fit_nuisance_directions,
    fit_series_correction,
    retains_drift,
)
from brain_decoding.data.config import DataConfig
from brain_decoding.data.covariates.design import compute_covariate_digest
from brain_decoding.data.covariates.effects import fit_input_effects
from brain_decoding.data.covariates.model import CovariateModel
from brain_decoding.data.dataset import WindowDataset
from brain_decoding.data.feature_fitting import fit_activation, fit_pipeline
from brain_decoding.data.feature_resolution import resolve_features
from brain_decoding.data.identities import IdentitySet
from brain_decoding.data.novelty import NoveltyDetector
from brain_decoding.data.run_graphs import fit_graph_length
from brain_decoding.data.shared_features import select_shared_samples
from brain_decoding.data.state import DataState, get_min_length
from brain_decoding.data.windows import (
    choose_response_length,
    choose_window_length,
    create_training_windows,
)
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.features.pipeline import FeaturePipeline
from brain_decoding.splitting.groups import describe_linked_subjects, resolve_group_column
from brain_decoding.splitting.runs import parse_trial_onsets

log = logging.getLogger(__name__)


def prepare_data(
    samples: SampleSet, config: DataConfig, input_names: Sequence[InputName]
) -> tuple[DataState, SampleSet]:
    """Return the state for training a network with these inputs, and the matched samples."""
    training_plan = plan_training(samples, config)
    plan, matcher = training_plan.split_plan, training_plan.matcher
    _log_corrections(samples, training_plan, config)
    unmatched, samples = samples, matcher.apply(samples)
    can_share = _can_share_features(samples, training_plan, config)
    shared = select_shared_samples(unmatched, plan, config.split) if can_share else np.arange(0)
    window = _resolve_window(
        samples, shared if len(shared) else plan.get_indices(*TRAINING_SPLITS), config
    )
    require(
        window or "series" not in input_names,
        "The network takes series of one length. Supply series, and set `data.window` to auto or "
        "to a number of frames.",
    )
    features = resolve_features(config.features, samples, plan, window, input_names)
    pipeline = FeaturePipeline(features, samples.kind)
    if samples.kind == "series":
        min_length = get_min_length(window, pipeline, input_names)
        plan = _exclude_short_samples(samples, plan, window, min_length)
    labels, training = samples.labels, plan.get_indices("train")
    target_spec = (RegressionSpec if samples.is_regression else TargetSpec).fit(labels[training])
    for split in ("val", "test"):
        absent = sorted(set(target_spec.classes) - set(labels[plan.splits == split]))
        if absent and split in plan.splits:
            names = format_truncated_list(absent)
            log.warning("Too few subjects: no %s sample has the class %s.", split, names)

    uses_connectivity = pipeline.uses_connectivity(input_names)
    has_length_effects = config.corrects_run_length and needs_nuisance_directions(
        samples, plan, matcher
    )
    corrects_length = has_length_effects and (uses_connectivity or "series" in input_names)
    require(
        not corrects_length or (window or 0) <= MAX_WINDOW_LENGTH,
        f"`data.window` is {window}, past the run-length correction's limit of "
        f"{MAX_WINDOW_LENGTH} frames. Use auto, or a shorter window.",
    )
    # Nuisance directions cover neither raw series nor the statistics' spread over regions.
    uses_spectrum = bool(features.statistics or "series" in input_names)
    pipeline.flattens_spectrum = corrects_length and uses_spectrum
    is_refitted = training_plan.is_refitted & (plan.splits == "train")
    group_column = resolve_group_column(samples, config.split)
    seen, tested = (
        IdentitySet.from_samples(samples, plan.get_indices(*splits), group_column)
        for splits in ([*TRAINING_SPLITS, "val"], ["test"])
    )
    state = DataState(
        source=samples.source,
        fingerprint=samples.fingerprint,
        target_spec=target_spec,
        space=samples.space,
        matcher=matcher,
        excluded_counts=training_plan.excluded_counts,
        pipeline=pipeline,
        window=window,
        window_step=config.window_step,
        split_by=config.split.by,
        group_column=group_column,
        splits=np.where(is_refitted, "val", plan.splits),
        digests=samples.digests,
        seen=[seen],
        tested=tested,
        repetition_time=unmatched.repetition_time,
        measure=samples.measure,
        is_detrended=samples.is_detrended,
        has_inferred_groups=samples.has_inferred_groups,
        novelty=NoveltyDetector.fit(samples, plan, window),
        uses_trials=parse_trial_onsets(samples) is not None,
        is_refitted=bool(is_refitted.any()),
        train_on=config.split.train_on,
        test_on=config.split.test_on,
        is_across_orders=config.split.held_out_order is not None,
    )
    if features.shuffle_graph:
        order = np.random.default_rng(0).permutation(samples.space.size)
        pipeline.set_buffers(region_permutation=torch.from_numpy(order))
    if set(input_names) & set(RUN_GRAPH_INPUTS):
        pipeline.set_buffers(graph_length=fit_graph_length(samples, training, matcher))
    if features.activation:
        labelled = TrainingLabels.from_plan(samples, plan)
        pipeline.set_buffers(
            **fit_activation(samples, labelled, window, config, has_length_effects)
        )
    if uses_connectivity:
        corrects_descriptors = corrects_length and features.has_descriptors
        if window and corrects_descriptors and not retains_drift(samples, training):
            fit_descriptor_correction(samples, training, window, pipeline)
        indices = plan.get_indices(*TRAINING_SPLITS)
        if len(shared) and pipeline.has_linear_correction:
            pipeline.set_buffers(is_shared=torch.tensor(True))
            indices = np.intersect1d(shared, indices)
        dataset = create_training_dataset(samples, indices, state, config, input_names)
        is_unlabelled = plan.splits[dataset.windows.sample_indices] != "train"
        dataset.targets[is_unlabelled] = target_spec.missing_value
        fit_pipeline(dataset)
        if window and corrects_length:
            fit_nuisance_directions(samples, np.intersect1d(training, indices), window, pipeline)
    if window and corrects_length and "series" in input_names:
        fit_series_correction(samples, training, window, pipeline)
    if config.adjust_for:
        model = CovariateModel.fit(samples, config.adjust_for, training, target_spec)
        dataset = create_training_dataset(samples, training, state, config, input_names)
        if not dataset.descriptors:  # the windows that the solvers average
            dataset = dataset.with_windows(state.create_evaluation_windows(samples, training))
        fit_input_effects(model, dataset)
        state.covariates = model
        state.covariate_digest = compute_covariate_digest(samples, model.names)
    return state, samples


def create_training_dataset(
    samples: SampleSet,
    indices: np.ndarray,
    state: DataState,
    config: DataConfig,
    input_names: Sequence[InputName],
) -> WindowDataset:
    """Return the windows of the samples at `indices` that training draws from."""
    is_cached = "nodes" in input_names and state.pipeline.config.has_descriptors
    max_count = config.cached_windows if is_cached else None
    windows = create_training_windows(samples, indices, state.window, max_count)
    return state.create_dataset(samples, windows, input_names)


def _log_corrections(samples: SampleSet, plan: TrainingPlan, config: DataConfig) -> None:
    for message in describe_linked_subjects(samples) if config.split.by == "subject" else ():
        log.warning("%s: %s", samples.source, message)
    for name, count in plan.excluded_counts.items():
        log.warning(
            "%s is associated with the label, so %d training samples are excluded to balance the "
            "classes. To keep them, set `data.allow_confounds` to %s.",
            *(name, count, name),
        )
    if steps := plan.matcher.list_steps(samples.space.unit):
        log.info("As the classes were acquired differently, %s.", "; ".join(steps))


def _can_share_features(samples: SampleSet, plan: TrainingPlan, config: DataConfig) -> bool:
    """Return whether folds have log-covariances, and differ only in their test samples."""
    is_alike = config.trains_on_validation and not plan.excluded_counts and not config.adjust_for
    measure = config.features.connectivity
    return is_alike and samples.kind == "series" and measure == "log_covariance"


def _resolve_window(samples: SampleSet, indices: np.ndarray, config: DataConfig) -> int | None:
    if isinstance(config.window, int):
        supplied = "matrices" if samples.kind == "connectivity" else "activation estimates"
        require(samples.kind == "series", f"`data.window` cannot cut supplied {supplied}. Omit it.")
        require(
            config.window <= (samples.segment_length or config.window),
            f"`data.window` is {config.window}, but the shortest class's runs have "
            f"{samples.segment_length} frames. Use at most that, or auto.",
        )
        return config.window
    if samples.kind != "series" or config.window == "whole":
        return None
    lengths, labels = samples.lengths[indices], samples.get_strata(indices)
    if config.window == "response":
        window = choose_response_length(lengths, labels, samples.repetition_time)
    else:
        window = choose_window_length(lengths, labels, longest=config.window == "longest")
    return min(window, samples.segment_length or window)


def _exclude_short_samples(
    samples: SampleSet, plan: SplitPlan, window: int | None, min_test_length: int
) -> SplitPlan:
    min_lengths = np.where(plan.splits == "test", min_test_length, window or min_test_length)
    is_short = (samples.lengths < min_lengths) & (plan.splits != "unused")
    splits, training = np.where(is_short, "unused", plan.splits), plan.get_indices("train")
    labels = samples.get_strata(training)
    lost_classes = set(labels) - set(labels[~is_short[training]]) - {""}
    lost = {f"the class {label}" for label in lost_classes}
    lost |= {f"the {split} set" for split in {"val", "test"} & set(plan.splits) - set(splits)}
    cause = (
        " after acquisition matching (see `data.allow_confounds`)" if samples.file_frames else ""
    )
    require(
        not lost,
        f"`data.window`: no sample of {format_truncated_list(sorted(lost))} has "
        f"{window or min_test_length} frames{cause}. Use a shorter window, or longer scans.",
    )
    if is_short.any():
        names = format_truncated_list(map(samples.get_name, np.flatnonzero(is_short)))
        log.warning("Excluded, as too short for windows of %s frames: %s", window, names)
    return SplitPlan(splits, plan.groups)
