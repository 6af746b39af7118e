"""Windows: frame ranges of samples. Equal lengths keep a model from inferring run length."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache

import numpy as np

from brain_decoding.core.samples import MIN_FRAMES, SampleSet

MAX_AUTOMATIC_LENGTH = 1200
"""The HCP's resting runs. The spectrum has one feature per region for every two frames."""
RESPONSE_SECONDS = 16
"""The duration of a haemodynamic response."""


@dataclass(frozen=True)
class Windows:
    """Frame ranges of samples, each attribute (windows,). They are created in sample order.

    Attributes:
        sample_indices: Each window's sample.
        starts: Its first frame within that sample.
        lengths: Its number of frames.
    """

    sample_indices: np.ndarray
    starts: np.ndarray
    lengths: np.ndarray

    def __len__(self) -> int:
        return len(self.starts)

    def __getitem__(self, index: np.ndarray | slice) -> "Windows":
        return Windows(self.sample_indices[index], self.starts[index], self.lengths[index])


def choose_window_length(lengths: np.ndarray, labels: np.ndarray, longest: bool = False) -> int:
    """Return two thirds of the 10th percentile of the shortest class's sample lengths.

    An outlier cannot set it, and windows of every class can start anywhere. With `longest`, return
    the percentile itself if classes have similar lengths; otherwise only the shortest class's
    windows would always begin at the start of the run.
    """
    lengths, labels = lengths[labels != ""], labels[labels != ""]
    length = _compute_reference_length(lengths, labels)
    uses_full_length = longest and not has_length_confound(lengths, labels)
    window = length if uses_full_length else length * 2 // 3
    return int(np.clip(window, min(length, MIN_FRAMES), MAX_AUTOMATIC_LENGTH))


def count_response_frames(repetition_time: float | None) -> int:
    """Return the frames in `RESPONSE_SECONDS`; an unknown repetition time counts as 1 s."""
    return max(round(RESPONSE_SECONDS / (repetition_time or 1)), MIN_FRAMES)


def choose_response_length(
    lengths: np.ndarray, labels: np.ndarray, repetition_time: float | None
) -> int:
    """Return the frames in `RESPONSE_SECONDS`, or the shortest class's length if that is less."""
    window = count_response_frames(repetition_time)
    return min(window, _compute_reference_length(lengths[labels != ""], labels[labels != ""]))


def has_length_confound(lengths: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether the classes' mean lengths differ by over 10%, ignoring short outliers."""
    clipped = lengths.clip(min=_compute_reference_length(lengths, labels))
    means = [clipped[labels == label].mean() for label in np.unique(labels)]
    return bool(max(means) > 1.1 * min(means))


def create_evenly_spaced_windows(
    samples: SampleSet, indices: np.ndarray, length: int | None, step: float
) -> Windows:
    """Cover each sample evenly, with a stride of at most `step * length`; None: whole samples."""

    def get_starts(max_start: int) -> np.ndarray:
        count = int(np.ceil(max_start / max(1, step * (length or 1)))) + 1
        return np.linspace(0, max_start, count).round().astype(np.int64)

    starts = _list_starts(samples, indices, length, get_starts)
    return _create_windows(samples, indices, starts, length)


def create_sliding_windows(samples: SampleSet, length: int, stride: int) -> Windows:
    """Return windows `stride` frames apart over every sample, and one that ends with it."""
    indices = np.arange(len(samples))
    starts = _list_starts(samples, indices, length, lambda last: np.r_[0:last:stride, last])
    return _create_windows(samples, indices, starts, length)


def create_disjoint_windows(samples: SampleSet, indices: np.ndarray, length: int) -> Windows:
    """Partition each sample into equal windows of about `length` frames."""
    lengths = []
    for frame_count in samples.lengths[indices]:
        count = round(frame_count / length)
        lengths.append(frame_count // count + (np.arange(count) < frame_count % count))
    starts = np.concatenate([parts.cumsum() - parts for parts in lengths])
    return Windows(np.repeat(indices, list(map(len, lengths))), starts, np.concatenate(lengths))


def create_training_windows(
    samples: SampleSet, indices: np.ndarray, length: int | None, max_count: int | None = None
) -> Windows:
    """Return every window of each sample, or `max_count` of them at random.

    The draw is seeded by the sample's digest, so that all runs share the cached descriptors.
    """
    starts = _list_starts(samples, indices, length, lambda last: np.arange(last + 1))
    if max_count is not None:
        starts = [
            np.sort(np.random.default_rng(int(digest, 16)).permutation(candidates)[:max_count])
            for digest, candidates in zip(samples.digests[indices], starts, strict=True)
        ]
    return _create_windows(samples, indices, starts, length)


def draw_windows(windows: Windows, count: int, rng: np.random.Generator) -> np.ndarray:
    """Draw `count` window indices, cycling through shuffled samples so that all count equally."""
    _, first, counts = np.unique(windows.sample_indices, return_index=True, return_counts=True)
    permutations = [rng.permutation(len(first)) for _ in range(-(-count // len(first)))]
    drawn = np.concatenate(permutations)[:count]
    return first[drawn] + rng.integers(counts[drawn])


def _compute_reference_length(lengths: np.ndarray, labels: np.ndarray) -> int:
    per_class = (lengths[labels == label] for label in np.unique(labels))
    return min(int(np.quantile(values, 0.1, method="higher")) for values in per_class)


def _list_starts(
    samples: SampleSet,
    indices: np.ndarray,
    length: int | None,
    get_starts: Callable[[int], np.ndarray],
) -> list[np.ndarray]:
    """Return each sample's window starts: `get_starts(last possible start)` in each segment."""

    @cache
    def list_sample_starts(frame_count: int) -> np.ndarray:
        span = min(frame_count, samples.segment_length or frame_count)
        starts = get_starts(max(0, span - (length or span)))
        return np.add.outer(np.arange(0, frame_count - span + 1, span), starts).ravel()

    return list(map(list_sample_starts, samples.lengths[indices].tolist()))


def _create_windows(
    samples: SampleSet, indices: np.ndarray, starts: list[np.ndarray], length: int | None
) -> Windows:
    sample_indices = np.repeat(indices, list(map(len, starts)))
    lengths = samples.lengths[sample_indices]
    return Windows(sample_indices, np.concatenate(starts), np.minimum(lengths, length or lengths))
