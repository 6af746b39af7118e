"""Time-resolved decoding: one prediction for each sliding window of a sample."""

import numpy as np
import pandas as pd

from brain_decoding.core.samples import SampleSet
from brain_decoding.data.windows import create_sliding_windows
from brain_decoding.errors import require
from brain_decoding.inference.predictor import Predictor

DEFAULT_STEPS_PER_WINDOW = 10
BLOCK_COLUMNS = ["label", "start", "stop"]


def require_traceable(predictor: Predictor, step: int | None) -> None:
    """Refuse a model without a window, and a `step` that is not a positive integer."""
    require(
        predictor.state.pipeline.kind != "activation",
        f"{predictor.path} was trained on trial estimates or activation maps, which have no time "
        "axis to trace. Train on blocks of frames: events with `data.read.trials` false, or rows "
        "with start and stop.",
    )
    require(
        predictor.state.window,
        f"{predictor.path} was trained on whole runs or on matrices, so it has no window to trace "
        "with. Train on series, with `data.window` auto or a number of frames.",
    )
    require(
        step is None or (isinstance(step, int | np.integer) and step >= 1),
        f"The trace's step is {step}. Use a whole number of frames, 1 or more.",
    )


def expand_blocks_to_runs(samples: SampleSet) -> SampleSet:
    """Replace the blocks of each run by the whole run, without a label. Others stay as they are.

    A block is about one window long, so its own trace would be a single point.

    Args:
        samples: Series as they were read, before alignment.
    """
    is_block, views = find_blocks(samples), samples.views.copy()
    if not is_block.any():
        return samples
    frame_counts = np.array([run.frame_count for run in samples.runs])[views[:, 0]]
    views[is_block, 1], views[is_block, 2] = 0, frame_counts[is_block]
    metadata = samples.metadata.copy()
    metadata.loc[is_block, metadata.columns.intersection(BLOCK_COLUMNS)] = ""
    indices = np.sort(np.unique(views, axis=0, return_index=True)[1])
    times = samples.repetition_times
    return SampleSet.from_runs(
        samples.runs,
        samples.run_values,
        views[indices],
        source=samples.source,
        metadata=metadata.iloc[indices].reset_index(drop=True),
        kind=samples.kind,
        space=samples.space,
        repetition_times=None if times is None else times[indices],
    )


def label_windows(trace: pd.DataFrame, traced: SampleSet, samples: SampleSet) -> np.ndarray:
    """Return each window's label: its sample's, or that of a block that holds its middle frame.

    Args:
        trace: The trace of `traced`.
        traced: The result of `expand_blocks_to_runs(samples)`.
        samples: The samples with their blocks.
    """
    labels, run_indices = traced.labels[trace.index].astype(object), traced.views[trace.index, 0]
    middles = ((trace["window_start"] + trace["window_stop"] - 1) / 2).to_numpy()
    is_block = find_blocks(samples)
    for (run, start, stop), label in zip(
        samples.views[is_block], samples.labels[is_block], strict=True
    ):
        labels[(run_indices == run) & (start <= middles) & (middles <= stop - 1)] = label
    return labels


def find_blocks(samples: SampleSet) -> np.ndarray:
    """Return whether each sample is at most half of its run, (samples,)."""
    frame_counts = np.array([run.frame_count for run in samples.runs])[samples.views[:, 0]]
    return 2 * np.ptp(samples.views[:, 1:], axis=1) <= frame_counts


def compute_trace(predictor: Predictor, samples: SampleSet, step: int | None) -> pd.DataFrame:
    """Return one row per window, indexed by its sample.

    Args:
        predictor: The model.
        samples: The samples, aligned with it.
        step: The stride, in the model's frames; None is a tenth of its window.

    Returns:
        `window_start` and `window_stop` in the file's frames, `seconds` if the repetition time is
        known, `predicted` and `p_<class>`.
    """
    require_traceable(predictor, step)
    length, target_spec = predictor.state.window or 0, predictor.state.target_spec
    stride, rows = step or max(1, length // DEFAULT_STEPS_PER_WINDOW), []
    windows = create_sliding_windows(samples, length, stride)
    for index in range(len(samples)):
        frames = samples.get_file_frames(index)
        times = samples.get_run(index).get_frame_times()[frames]
        own = windows[np.arange(*windows.sample_indices.searchsorted([index, index + 1]))]
        for first, last in zip(own.starts, own.starts + own.lengths - 1, strict=True):
            rows.append((frames[first], frames[last] + 1, round(times[first : last + 1].mean(), 3)))
    table = pd.DataFrame(rows, columns=["window_start", "window_stop", "seconds"])
    outputs = target_spec.compute_outputs(predictor.compute_window_logits(samples, windows))
    table = table.dropna(axis=1, how="all").join(target_spec.tabulate_outputs(outputs))
    order = np.lexsort((table["window_start"], windows.sample_indices))  # segments can overlap
    return table.set_index(pd.Index(windows.sample_indices)).iloc[order]
