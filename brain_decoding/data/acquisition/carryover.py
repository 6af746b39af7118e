"""Hide the preceding block's response, which one fixed order would make a cue to the label."""

import numpy as np

from brain_decoding.core.samples import SampleSet
from brain_decoding.readers.options import ReadOptions
from brain_decoding.splitting.block_orders import find_task_orders

CARRYOVER_SECONDS = 5
"""From a block's onset, before its own haemodynamic response dominates."""
MAX_WINDOW_FRACTION = 1 / 3


def count_carryover_frames(
    samples: SampleSet, indices: np.ndarray, window: int | None, options: ReadOptions
) -> int:
    """Return how many frames at a window's start to exclude, if the order is fixed.

    With several orders in training, a model learns by itself how far to trust those frames.

    Args:
        samples: The data.
        indices: The labelled training samples.
        window: Frames per window.
        options: Supplies the delay of events.
    """
    if not window or not (repetition_time := samples.repetition_time):
        return 0
    uses_events = options.events or "events_file" in samples.metadata
    seconds = CARRYOVER_SECONDS - (options.delay if uses_events else 0)
    count = min(round(seconds / repetition_time), int(MAX_WINDOW_FRACTION * window))
    # Most windows of a longer block begin after the carryover.
    return max(0, count) if np.median(samples.lengths[indices]) <= window + count else 0


def has_fixed_order(samples: SampleSet, indices: np.ndarray) -> bool:
    """Return whether most of these samples are blocks of tasks that have only one order."""
    tasks = find_task_orders(samples, np.isin(np.arange(len(samples)), indices))
    fixed_count = sum(len(task.sample_indices) for task in tasks if not task.has_several_orders)
    return fixed_count > len(indices) / 2
