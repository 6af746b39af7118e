"""Detect a cohort that is stored as regions x frames, from evidence pooled over its scans.

Time is a stationary axis: every pair of adjacent frames correlates, and the correlation decays
with the lag. Adjacent regions may correlate more on average, but not at network boundaries.
"""

import numpy as np

MAX_SCAN_COUNT, MAX_AXIS_LENGTH = 100, 200
MIN_ROW_COUNT, MIN_COLUMN_COUNT = 5, 16
DECAY_LAG = 8
MIN_ADJACENT_CORRELATION = 0.05
PERCENTILE = 5
"""Of adjacent pairs. It disregards motion spikes and the boundaries of concatenated runs."""


class LayoutEvidence:
    """Pools the correlations of adjacent rows and adjacent columns over a cohort's first scans."""

    def __init__(self) -> None:
        self._correlations: list[tuple[np.ndarray, ...]] = []

    def add_scan(self, values: np.ndarray) -> None:
        """Record a two-dimensional array as it is stored, before any denoising."""
        if len(self._correlations) == MAX_SCAN_COUNT:
            return
        values = values[:MAX_AXIS_LENGTH, :MAX_AXIS_LENGTH].astype(float)
        values = values[np.isfinite(values).all(axis=1) & values.any(axis=1)]
        if len(values) < MIN_ROW_COUNT or values.shape[1] < MIN_COLUMN_COUNT:
            return
        values -= values.mean(axis=0)  # removes baselines and the global signal in either layout
        values -= values.mean(axis=1, keepdims=True)
        series = (values.T, 1), (values, 1), (values, DECAY_LAG)
        self._correlations.append(tuple(_correlate_columns(*arguments) for arguments in series))

    def is_transposed(self, scan_count: int) -> bool:
        """Return whether columns behave like frames and rows do not, in most of `scan_count`."""
        if len(self._correlations) <= min(scan_count, MAX_SCAN_COUNT) / 2:
            return False
        rows, columns, distant_columns = map(_average_scans, zip(*self._correlations, strict=True))
        row_minimum, column_minimum = (np.percentile(r, PERCENTILE) for r in (rows, columns))
        return bool(
            row_minimum < MIN_ADJACENT_CORRELATION < column_minimum
            and columns.min() > -columns.mean() / 4  # the boundary of two large networks
            and rows.mean() < columns.mean() + 0.1
            and distant_columns.mean() < columns.mean() / 2
        )


def _correlate_columns(centered: np.ndarray, lag: int) -> np.ndarray:
    """Return the correlation of each column with the one `lag` columns further on."""
    normalized = centered / np.maximum(np.linalg.norm(centered, axis=0), 1e-30)
    return np.einsum("ij,ij->j", normalized[:, :-lag], normalized[:, lag:])


def _average_scans(correlations: tuple[np.ndarray, ...]) -> np.ndarray:
    length = min(map(len, correlations))
    return np.mean([values[:length] for values in correlations], axis=0)
