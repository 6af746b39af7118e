"""Convert new samples to a model's region order, acquisition and kind of array."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import get_args

import numpy as np
import torch

from brain_decoding.core.samples import SampleSet
from brain_decoding.data.baselines import require_baselines
from brain_decoding.data.state import DataState
from brain_decoding.errors import format_count, format_truncated_list, require
from brain_decoding.features.pipeline import CORRELATION_ESTIMATORS
from brain_decoding.readers.options import Measure
from brain_decoding.readers.resampling import resample_samples

log = logging.getLogger(__name__)

MIN_FRAMES_FOR_MATRIX = 20
MAX_UPSAMPLING_FOR_SERIES = 1.25
MAX_UPSAMPLING_FOR_SPECTRUM = 2.0
"""The spectrum keeps only the lower half of the frequencies."""


def align_samples(
    samples: SampleSet, state: DataState, model_path: Path, uses_series: bool = False
) -> SampleSet:
    """Return `samples` as the model expects them, or raise `InputError` if that is impossible.

    Args:
        samples: The data to score.
        state: The model's data state.
        model_path: What to call the model in messages.
        uses_series: Whether the network takes the series themselves.
    """
    kind = state.pipeline.kind
    require(
        samples.kind == kind or (samples.kind, kind) == ("series", "connectivity"),
        f"{samples.source} holds {samples.kind} arrays, but {model_path} was trained on {kind} "
        "arrays. Supply those, preprocessed as its training data were.",
    )
    samples = _align_regions(samples, state, model_path)
    if kind == "activation":
        require(
            None in (samples.measure, state.measure) or samples.measure == state.measure,
            f"{samples.source} gives {samples.measure} maps, but {model_path} was trained on "
            f"{state.measure} maps. Supply those, and select them with `data.read.statistic`.",
        )
        _require_baselines(samples, state)
        return state.matcher.apply(samples)
    if kind == "connectivity":
        return state.matcher.apply(_convert_to_matrices(samples, state, model_path))
    aligned, times = resample_samples(samples, state.repetition_time), samples.repetition_times
    _require_baselines(aligned, state)
    model_time = state.matcher.repetition_time or state.repetition_time
    if model_time and times is not None:
        features = state.pipeline.config  # connectivity tolerates any repetition time
        max_ratio = MAX_UPSAMPLING_FOR_SPECTRUM if features.spectrum else np.inf
        max_ratio = MAX_UPSAMPLING_FOR_SERIES if features.statistics or uses_series else max_ratio
        if len(slow := np.flatnonzero(times > max_ratio * model_time)):
            slow = slow[~np.isin(aligned.digests[slow], state.digests)]  # the run's own outliers
        names = format_truncated_list((f"{samples.get_name(i)} ({times[i]:g} s)" for i in slow), 2)
        require(
            not len(slow),
            f"{names}: {model_path} uses fluctuations at a repetition time of "
            f"{model_time:g} s, which resampling cannot restore. Train on scans like "
            "these or, if the files are wrong, set `data.read.repetition_time`.",
        )
        if unknown_count := np.isnan(times).sum():
            log.info(
                "Found no repetition time for %s; assuming the model's %g s. If that is wrong, "
                "set `data.read.repetition_time`.",
                format_count(unknown_count, "sample"),
                model_time,
            )
    return state.matcher.apply(aligned)


def _require_baselines(samples: SampleSet, state: DataState) -> None:
    is_new = ~np.isin(samples.digests, state.digests)  # the run's own outliers were accepted
    if getattr(state.pipeline, "needs_baseline", False):  # a block keeps its hash without its run
        is_new |= samples.lengths >= [samples.get_run(i).length for i in range(len(samples))]
    require_baselines(samples, np.flatnonzero(is_new), state.pipeline)


def _align_regions(samples: SampleSet, state: DataState, model_path: Path) -> SampleSet:
    size, unit = state.space.size, state.space.unit
    is_transposed = samples.kind == "series" and (samples.lengths == size).all()
    remedy = "Parcellate with the same atlas."
    if state.space.is_dense:
        remedy = "Use the model's mask: omit `data.read.mask`, or extract arrays with that mask."
    elif samples.space.is_dense:
        remedy = "Omit `data.read.mask`, and use the model's atlas."
    if is_transposed:
        remedy = (
            "If they are regions x frames, transpose them or, for files, set `data.read.layout`."
        )
    require(
        samples.space.size == size,
        f"{samples.source}: found {samples.space.size} {samples.space.unit}, but {model_path} was "
        f"trained on {size}{'' if samples.space.unit == unit else f' {unit}'}. {remedy}",
    )
    order = samples.space.find_permutation(state.space, str(samples.source), str(model_path))
    if order is None:
        return samples
    if order != sorted(order):
        samples = samples.permute_regions(order)
    space = replace(samples.space, names=state.space.names, geometry=state.space.geometry)
    return samples.with_attributes(space=space)


def _convert_to_matrices(samples: SampleSet, state: DataState, model_path: Path) -> SampleSet:
    require(
        None in (samples.measure, state.measure) or samples.measure == state.measure,
        f"{samples.source} gives {samples.measure} matrices, but {model_path} was trained on "
        f"{state.measure} ones. Supply series, with `data.kind` series.",
    )
    if samples.kind == "connectivity":
        return samples
    measure = state.measure or samples.measure
    require(
        measure,
        f"{samples.source} holds series, but {model_path} was trained on supplied matrices. State "
        f"how those were computed: `data.read.measure` {' or '.join(get_args(Measure))}.",
    )
    short = np.flatnonzero(samples.lengths < MIN_FRAMES_FOR_MATRIX)
    require(
        not len(short),
        f"{format_truncated_list(map(samples.get_name, short))}: too short for a model of whole "
        f"runs' matrices, which needs {MIN_FRAMES_FOR_MATRIX} frames. Leave them out.",
    )
    log.info("Computing each sample's %s matrix, as the model was trained on those.", measure)

    def compute_matrix(_: int, values: np.ndarray) -> np.ndarray:
        return (
            CORRELATION_ESTIMATORS[str(measure)](torch.from_numpy(values)[None])[0]
            .fill_diagonal_(0)
            .numpy()
        )

    return replace(samples.map_samples(compute_matrix), kind="connectivity", repetition_times=None)
