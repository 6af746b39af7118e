"""Reduce a series to a slower repetition time, more censoring and a shorter denoising span."""

import numpy as np
from numpy.typing import ArrayLike

from brain_decoding.core.samples import Run

GAP_SIZE_COUNT = 5
UPSAMPLING_FACTOR = 15
"""Odd, which puts a fine sample exactly on each frame."""
NOISE_BAND = 0.8
"""Above this fraction of the Nyquist frequency, a run is taken to hold only white noise."""
SEGMENT_TOLERANCE = 0.1
"""The fraction of a segment by which a sample can exceed its segments and be cropped."""


def get_acquired_frames(run: Run) -> np.ndarray:
    """Return each stored frame's index in the acquisition, (run.length,)."""
    return run.get_acquisition_indices()[run.get_frame_indices()]


def measure_gaps(frames: np.ndarray) -> np.ndarray:
    """Return the length of each gap between ascending frame indices."""
    steps = np.diff(frames)
    return steps[steps > 1] - 1


def subsample_frames(frames: np.ndarray, origin: int, step: float) -> tuple[np.ndarray, ...]:
    """Select the frames nearest to the times at which a slower scanner would have sampled.

    An anti-aliasing filter would average the noise of several frames, which the slower scanner
    does not, and so reveal the original repetition time.

    Args:
        frames: Acquisition indices, ascending.
        origin: An acquisition index that is sampled exactly.
        step: The target repetition time, in frames; at least 1.

    Returns:
        Positions in `frames`, their indices in the slower acquisition, and each one's distance to
        its exact sampling time in frames.
    """
    slow_frames = np.round((frames - origin) / step).astype(int)
    offsets = origin + slow_frames * step - frames
    positions = np.flatnonzero((offsets > -0.5) & (offsets <= 0.5))
    return positions, slow_frames[positions], offsets[positions]


def shift_smooth_component(values: np.ndarray, rows: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    """Return `values[rows]`, with its smooth component evaluated `offsets` frames later.

    Interpolating white noise would correlate it in time, and not interpolating a smooth signal
    would add jitter. A Wiener filter separates the two.
    """
    if abs(offsets).max() < 0.5 / UPSAMPLING_FACTOR:
        return values[rows]
    from scipy.fft import dct, idct
    from scipy.ndimage import uniform_filter1d

    coefficients = dct(values - values.mean(axis=0), axis=0, norm="ortho")
    power = np.square(coefficients / np.maximum(values.std(axis=0), 1e-30)).mean(axis=1)
    noise_power = power[int(NOISE_BAND * len(power)) :].mean()
    power = uniform_filter1d(power, 1 + len(power) // 16).clip(min=1e-30)
    coefficients *= (1 - noise_power / power).clip(min=0)[:, None]
    factor, shifted = UPSAMPLING_FACTOR, values[rows]
    centers = rows * factor + factor // 2
    targets = (centers + np.round(offsets * factor).astype(int)).clip(0, len(values) * factor - 1)
    for region, column in enumerate(coefficients.T):
        fine = idct(column, n=len(values) * factor, norm="ortho") * factor**0.5
        shifted[:, region] += fine[targets] - fine[centers]
    return shifted


def count_gaps(frames: np.ndarray) -> np.ndarray:
    """Return the number of gaps of 1, 2 to 3, 4 to 7 frames and so on, (GAP_SIZE_COUNT,)."""
    return np.bincount(get_gap_sizes(measure_gaps(frames)), minlength=GAP_SIZE_COUNT)


def get_gap_sizes(lengths: ArrayLike) -> np.ndarray:
    """Return each gap length's position in the result of `count_gaps`."""
    return np.log2(lengths).astype(int).clip(max=GAP_SIZE_COUNT - 1)


def add_gaps(
    frames: np.ndarray,
    rates: list[float],
    fraction: float,
    gap_lengths: list[int],
    rng: np.random.Generator,
) -> np.ndarray:
    """Return `frames` with gaps added at random. The first and the last frame always remain.

    Args:
        frames: Acquisition indices, ascending.
        rates: The gaps per frame to reach for each size of `count_gaps`; empty for no target.
        fraction: The censored fraction to reach after that.
        gap_lengths: The lengths to draw from.
        rng: The source of randomness.
    """
    span, lengths = frames[-1] - frames[0] + 1, np.array(gap_lengths)
    for size, rate in reversed(list(enumerate(rates))):  # a long gap can swallow short ones
        for _ in range(round(rate * span) - count_gaps(frames)[size]):
            frames = _add_gap(frames, rng.choice(lengths[get_gap_sizes(lengths) == size]), rng)
    while (excess := len(frames) - max(2, round(span * (1 - fraction)))) > 0:
        frames = _add_gap(frames, min(excess, int(rng.choice(lengths))), rng)
    return frames


def _add_gap(frames: np.ndarray, length: int, rng: np.random.Generator) -> np.ndarray:
    """Remove `length` frames, where that does not merge with an existing gap if possible."""
    spans = frames[length + 1 :] - frames[: -length - 1]
    if not len(spans):
        return frames
    start = 1 + rng.choice(np.flatnonzero(spans == spans.min()))
    return np.delete(frames, slice(start, start + length))


def plan_segments(first: int, last: int, run_length: int, length: int) -> list[slice]:
    """Return slices of `length` rows of a run that cover the rows from `first` to before `last`."""
    if last - first <= length:
        start = 0 if last <= length else min(first, max(0, run_length - length))
        return [slice(start, start + length)]
    count = int(np.ceil((last - first) / length - SEGMENT_TOLERANCE))
    starts = np.linspace(first, last - length, count).round().astype(int)
    return [slice(start, start + length) for start in starts]


def regress_confounds(
    values: np.ndarray, frames: np.ndarray, confounds: np.ndarray, cosine_count: int
) -> np.ndarray:
    """Remove a linear trend, `confounds` and the slowest cosines from one segment.

    Whatever an earlier regression on a longer span subtracted lies in the span of these
    regressors. The result is therefore as if only this segment had ever been denoised.

    Args:
        values: (frames, regions).
        frames: Their acquisition indices, (frames,).
        confounds: (frames, confounds).
        cosine_count: Number of discrete cosines, besides the constant.
    """
    time = (frames - frames[0] + 0.5) / (frames[-1] - frames[0] + 1)
    cosines = np.cos(np.pi * time[:, None] * np.arange(1, cosine_count + 1))
    design = np.column_stack([time, cosines, confounds])
    design -= design.mean(axis=0)
    design /= np.linalg.norm(design, axis=0).clip(min=1e-30)
    centered = np.where(np.ptp(values, axis=0) == 0, 0, values - values.mean(axis=0))
    return centered - design @ (np.linalg.pinv(design, rtol=1e-6) @ centered)
