"""Estimate the activation of every event of a run with one ridge-regularised GLM.

The functions take onsets and durations only, so an estimate cannot depend on a label.
"""

from functools import cache

import numpy as np

from brain_decoding.readers.scan import Scan

RIDGE_PENALTY = 1.0
"""For regressors with a peak of 1. `benchmarks/trials.py` compares it with other estimators."""
COMMON_RESPONSE_WEIGHT = 0.5
"""The common response's errors and its variation between subjects are in all of a run's trials, so
1 costs accuracy. 0 would remove the difference between conditions that have separate runs."""
MIN_COMMON_SUM_OF_SQUARES = 1.0
"""Bounds the noise of the common response if the events' sum is almost a drift."""
MIN_HIGH_PASS = 1 / 256
"""In Hz. The usual 1 / 128 removes much of the difference between long events."""
RESPONSE_SECONDS, RESPONSE_STEP_SECONDS = 32.0, 0.02
MAX_LOST_FRACTION = 0.5
"""Of the sum of squares of an event's response, in censored frames or outside the run."""
MIN_GAIN = 0.01
"""Below this, an event's regressor cannot be separated from the drift or from other events."""
CHUNK_VALUE_COUNT = 2**22


def estimate_trials(
    scan: Scan,
    times: np.ndarray,
    onsets: np.ndarray,
    durations: np.ndarray,
    high_pass: float | None = None,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Fit the events' common response, and each event's deviation from it.

    Only the deviations are shrunk. A shrunk common response would remain in the neighbouring
    events' estimates, in an amount that identifies the spacing and the repetition time.

    Args:
        scan: The run, with its repetition time and censoring mask.
        times: The time of each of its frames on the events' clock, in seconds, (frames,).
        onsets: In seconds, (events,).
        durations: In seconds, (events,).
        high_pass: The cutoff in Hz, if the run was filtered.

    Returns:
        Each event's deviation plus the weighted common response, as peaks in standard deviations
        of the run's residuals, (events, features), which are 0 for a constant feature; whether
        that estimate is valid, (events,); and the fraction of its response that is censored or
        outside the run, (events,).
    """
    assert scan.censored is not None
    assert scan.repetition_time
    # The grid extends beyond the run, to measure how much of each response the run misses.
    margin = int(RESPONSE_SECONDS / scan.repetition_time)
    frames = ((times - times[0]) / scan.repetition_time).round().astype(int)
    grid = times[0] + scan.repetition_time * np.arange(-margin, frames[-1] + 1 + margin)
    responses = compute_regressors(grid, onsets, durations)
    regressors = responses[margin + frames[~scan.censored]]
    lost_fractions = 1 - (regressors**2).sum(axis=0) / (responses**2).sum(axis=0).clip(min=1e-30)

    basis = _build_nuisance_basis(scan, frames, high_pass)
    regressors -= basis @ (basis.T @ regressors)
    gram = regressors.T @ regressors + RIDGE_PENALTY * np.eye(len(onsets))
    operator = np.linalg.solve(gram, regressors.T)
    # Dividing by the gains undoes the shrinkage of an event's own deviation.
    gains = np.einsum("ef,fe->e", operator, regressors)
    operator /= np.maximum(gains, MIN_GAIN)[:, None]
    common = regressors.sum(axis=1)
    common_operator = common / max(common @ common, MIN_COMMON_SUM_OF_SQUARES)
    operator += np.outer(COMMON_RESPONSE_WEIGHT - operator @ common, common_operator)
    estimates = _apply_operator(operator, basis, common, common_operator, scan)
    return estimates, (lost_fractions < MAX_LOST_FRACTION) & (gains > MIN_GAIN), lost_fractions


def compute_regressors(times: np.ndarray, onsets: np.ndarray, durations: np.ndarray) -> np.ndarray:
    """Convolve each event with SPM's response and scale it to a peak of 1, (times, events)."""
    seconds, step_response = _compute_step_response()
    durations = np.maximum(durations, RESPONSE_STEP_SECONDS)

    def compute_response(lags: np.ndarray) -> np.ndarray:
        rise, fall = np.interp([lags, lags - durations], seconds, step_response)
        return rise - fall

    peaks = compute_response(np.zeros_like(durations) + seconds[::5, None]).max(axis=0)
    return compute_response(times[:, None] - onsets) / peaks


@cache
def _compute_step_response() -> tuple[np.ndarray, np.ndarray]:
    """Return times and the response to a step at 0 s. An event is the difference of two steps."""
    from nilearn.glm.first_level import compute_regressor

    seconds = np.arange(-1, RESPONSE_SECONDS, RESPONSE_STEP_SECONDS)
    step = np.array([[0], [2 * RESPONSE_SECONDS], [1]])
    return seconds, compute_regressor(step, "spm", seconds, oversampling=1)[0][:, 0]


def _build_nuisance_basis(scan: Scan, frames: np.ndarray, high_pass: float | None) -> np.ndarray:
    """Return an orthonormal basis of the drift and the confounds, (uncensored frames, rank).

    It includes what denoising removed from the series, which the regressors must lose too.
    """
    from nilearn.glm.first_level import make_first_level_design_matrix
    from scipy.linalg import orth

    assert scan.censored is not None
    assert scan.repetition_time
    times = scan.repetition_time * np.arange(frames[-1] + 1)
    removed_cutoff = (scan.cosine_count + 0.5) / (2 * len(times) * scan.repetition_time)
    cutoff = max(MIN_HIGH_PASS, high_pass or 0, removed_cutoff)
    drift = make_first_level_design_matrix(times, drift_model="cosine", high_pass=cutoff)
    design = np.column_stack([drift, times])[frames[~scan.censored]]
    design = design if scan.confounds is None else np.column_stack([design, scan.confounds])
    norms = np.linalg.norm(design, axis=0)
    return orth(design[:, norms > 0] / norms[norms > 0], rcond=1e-7)


def _apply_operator(
    operator: np.ndarray,
    basis: np.ndarray,
    common: np.ndarray,
    common_operator: np.ndarray,
    scan: Scan,
) -> np.ndarray:
    """Apply `operator` to the scaled residuals of the nuisance regression, in bounded memory.

    The scale excludes the response to the regressor `common`, whose variance depends on spacing.
    """
    assert scan.censored is not None
    feature_count = scan.values.shape[1]
    estimates = np.empty((len(operator), feature_count), np.float32)
    chunk_size = max(1, CHUNK_VALUE_COUNT // len(basis))
    for start in range(0, feature_count, chunk_size):
        columns = slice(start, start + chunk_size)
        values = scan.values[~scan.censored, columns].astype(np.float64)
        rounding_error = np.finfo(np.float32).eps * np.abs(values[0])
        values -= basis @ (basis.T @ values)
        residuals = values - np.outer(common, common_operator @ values)
        deviations = np.sqrt(np.einsum("ij,ij->j", residuals, residuals) / len(values))
        is_varying = deviations > rounding_error
        estimates[:, columns] = operator @ values / np.where(is_varying, deviations, np.inf) + 0.0
    return estimates
