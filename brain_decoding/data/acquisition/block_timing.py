"""Cut all blocks to the same frames after their onset, if their extent differs by class.

The response's rise and fall would otherwise reveal a block's duration through its activation.
"""

from dataclasses import replace

import numpy as np

from brain_decoding.core.samples import SampleSet
from brain_decoding.data.acquisition.association import TrainingLabels
from brain_decoding.data.acquisition.matcher import AcquisitionMatcher
from brain_decoding.data.acquisition.variables import are_blocks, require_separable

TOLERANCE_FRAMES = 1
"""Rounding an event's times to frames varies a block's length by this much."""
DECAY_SECONDS = 4
"""Before the end of a block that was shifted by the delay, its response is already falling."""


def fit_block_timing(
    matcher: AcquisitionMatcher, samples: SampleSet, training: TrainingLabels
) -> AcquisitionMatcher:
    """Match the first and the last uncensored frame of blocks, if they are associated."""
    if samples.kind != "series" or not are_blocks(samples, training.indices):
        return matcher
    extents = np.empty((len(training.indices), 2))
    for extent, index in zip(extents, training.indices, strict=True):
        _, start, stop = samples.views[index]
        frames = samples.get_run(index).get_frame_indices(start, stop) - start
        extent[:] = np.array([frames[0], frames[-1] + 1]) / matcher.get_step(samples, index)
    firsts, ends = extents.round().T
    starts_differ, ends_differ = (
        np.ptp(training.compute_class_quantiles(values, 0.5)) > tolerance
        and training.is_associated(values)
        for values, tolerance in ((firsts, 0), (ends, TOLERANCE_FRAMES))
    )
    if not (starts_differ or ends_differ):
        return matcher
    first = int(training.compute_worst_quantile(firsts)) if starts_differ else 0
    end = int(training.compute_class_quantiles(ends, 0.1).min())
    if ends_differ and (seconds := matcher.repetition_time or samples.repetition_time):
        end -= min(round(DECAY_SECONDS / seconds), (end - first) // 3)
    cause = "no frame after a block's onset is uncensored in every class. Censor fewer frames"
    require_separable(first < end, samples, "block_timing", cause)
    return replace(matcher, block_frames=[first, end])
