"""Decide what activation is measured against, and refuse new samples that lack that baseline."""

import numpy as np
import torch
from torch import Tensor

from brain_decoding.core.samples import SampleSet
from brain_decoding.data.acquisition.association import TrainingLabels
from brain_decoding.data.acquisition.carryover import has_fixed_order
from brain_decoding.data.acquisition.variables import are_blocks
from brain_decoding.errors import format_truncated_list, require
from brain_decoding.features.pipeline import FeaturePipeline

MAX_TREND_DEGREE = 2
BLOCKS_PER_DEGREE = 6
"""A trend with fewer would absorb the response."""
WINDOWS_PER_DEGREE = 2
"""In place of that, if drift could predict the label or if samples are whole runs."""
MAX_SCALE_SAMPLES = 256
MAX_STD_RATIO = 3
"""To the median column's. Beyond it, a column is taken to have another unit."""
CENTERED_RATIO = 1e-6
"""If the variance of samples' means is below this fraction of theirs, each was centered."""
MAX_POWER_RATIO = 100
"""Of samples' means to their variance, and of new samples to the training samples."""
MIN_COMPARED_VALUES = 100


def fit_baseline(
    samples: SampleSet, training: TrainingLabels, window: int | None, allows_order: bool
) -> dict[str, Tensor]:
    """Return the buffers for `RunNormalizer`: the runs' trend degree, or a fixed mean and scale.

    Supplied estimates have no run. Neither have blocks that were cut from normalised runs and
    saved one by one, whose means are the activation.

    Args:
        samples: The data.
        training: The labelled training samples.
        window: Frames per window.
        allows_order: Whether `data.allow_confounds` includes block_order.
    """
    indices = training.indices
    run_lengths = np.array([samples.get_run(index).length for index in indices])
    shortest = int(np.quantile(run_lengths, 0.1))
    degree = shortest // (WINDOWS_PER_DEGREE * window) if window else 0
    if has_blocks := are_blocks(samples, indices):
        positions = samples.views[indices, 1:].mean(axis=1) / run_lengths
        # A few labelled subjects cannot show the association that one order implies.
        if allows_order or not (
            has_fixed_order(samples, indices) or training.is_associated(positions)
        ):
            degree = int(np.median(run_lengths / samples.lengths[indices])) // BLOCKS_PER_DEGREE
    elif not degree:
        drawn = _subsample_indices(indices)
        means = np.array([samples.get_values(index).mean(0, float) for index in drawn])
        variances = np.mean([samples.get_values(index).var(0, float) for index in drawn], axis=0)
        between, within = means.var(axis=0).mean(), variances.mean()
        if shortest == 1 or CENTERED_RATIO * within < between < MAX_POWER_RATIO * within:
            return {
                "activation_mean": torch.from_numpy(means.mean(axis=0)).float(),
                "activation_scale": _fit_scales(np.sqrt(means.var(axis=0) + variances)),
            }
    baseline_length = min(WINDOWS_PER_DEGREE * (window or 0), (shortest + (window or 0)) // 2)
    return {
        "trend_degree": torch.tensor(min(degree, MAX_TREND_DEGREE)),
        "baseline_length": torch.tensor(baseline_length),
        # A whole run's label has no contrast with its own mean, so a short one loses little.
        "needs_baseline": torch.tensor(has_blocks),
    }


def require_baselines(samples: SampleSet, indices: np.ndarray, pipeline: FeaturePipeline) -> None:
    """Refuse new samples that cannot be normalised as the training samples were."""
    if getattr(pipeline, "needs_baseline", False):
        lengths = np.array([run.length for run in samples.runs])[samples.views[:, 0]]
        min_length = int(pipeline.get_buffer("baseline_length"))
        short = indices[(lengths * _get_frame_ratios(samples))[indices] < min_length]
        require(
            not len(short),
            f"{format_truncated_list(map(samples.get_name, short), 2)}: the model measures "
            f"activation against the rest of the run, which must have {min_length} frames. Supply "
            "whole runs, with events or with start and stop, or train with "
            "`data.features.activation` false.",
        )
    if hasattr(pipeline, "activation_scale") and len(indices):
        mean, scale = (
            pipeline.get_buffer(f"activation_{x}").cpu().numpy() for x in ("mean", "scale")
        )
        drawn = _subsample_indices(indices)
        powers = [np.square((samples.get_values(index) - mean) / scale).mean() for index in drawn]
        power, value_count = np.median(powers), samples.space.size * samples.lengths[drawn].sum()
        # Few values can all be near the training mean by chance.
        min_power = 1 / MAX_POWER_RATIO if value_count >= MIN_COMPARED_VALUES else 0
        require(
            min_power <= power <= MAX_POWER_RATIO,
            f"{samples.source}: its values deviate from the training mean {power**0.5:.2g} "
            "times as much as the training samples' did. The model takes them as activation, so "
            "supply them in the same units and with the same baseline.",
        )


def _subsample_indices(indices: np.ndarray) -> np.ndarray:
    return indices[:: -(-len(indices) // MAX_SCALE_SAMPLES)]


def _fit_scales(stds: np.ndarray) -> Tensor:
    """Return divisors (regions,) for a mean variance of 1, which differ only for other units."""
    ratios = np.where(stds > 0, stds / (np.median(stds[stds > 0]) if stds.any() else 1), 1)
    units = ratios / ratios.clip(1 / MAX_STD_RATIO, MAX_STD_RATIO)
    return torch.from_numpy(units * (np.sqrt(np.square(stds / units).mean()) or 1)).float()


def _get_frame_ratios(samples: SampleSet) -> np.ndarray:
    """Return each sample's current frames per frame of its run, which resampling changes."""
    if samples.repetition_times is None:
        return np.ones(len(samples))
    times = np.array([run.repetition_time for run in samples.runs], float)[samples.views[:, 0]]
    return np.nan_to_num(times / samples.repetition_times, nan=1)
