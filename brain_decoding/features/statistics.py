"""Per-region time-series statistics that match tsfresh.

The nine statistics of Saeidi et al. (2022), "Decoding task-based fMRI data with graph neural
networks, considering individual differences", are vectorized over regions. All other calculators
are delegated to tsfresh.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from brain_decoding.errors import require
from brain_decoding.features import tsfresh_backend

CalculatorParameters = Sequence[Mapping[str, Any]] | None
Calculators = Mapping[str, CalculatorParameters]

PAPER_STATISTICS: dict[str, list[dict[str, Any]] | None] = {
    "absolute_sum_of_changes": None,
    "benford_correlation": None,
    "c3": [{"lag": 7}],
    "cid_ce": [{"normalize": True}],
    "longest_strike_above_mean": None,
    "variance": None,
    "standard_deviation": None,
    "skewness": None,
    "quantile": [{"q": 0.25}],
}
CHUNK_VALUE_COUNT = 2**15  # a chunk and its temporaries fit in the CPU cache
DECIMAL_SCALES = (1 + 2e-13) * 10.0 ** -np.floor(np.log10(2) * np.arange(-1023, 1025))
"""By a float64's exponent bits, the power of ten that scales it into [1, 20).

The epsilon prevents rounding errors such as a leading digit of 2 for 300.
"""


def node_statistics(windows: Tensor, calculators: Calculators) -> Tensor:
    """Compute statistics of each region's series in double precision, without rescaling it.

    Args:
        windows: (batch, frames, regions).
        calculators: tsfresh's mapping from a calculator's name to None or a list of its
            parameters, such as `PAPER_STATISTICS`.

    Returns:
        (batch, regions, features), float32, in the order of `statistic_names`. NaN and
        infinite values are replaced with 0.
    """
    batch_size, frame_count, region_count = windows.shape
    series = windows.detach().cpu().mT.reshape(-1, frame_count).double().numpy()
    validated = {name: _validate_parameters(name, sets) for name, sets in calculators.items()}
    with np.errstate(all="ignore"):
        values = _run_vectorized(series, {n: validated[n] for n in validated if n in VECTORIZED})
        for name, parameter_sets in validated.items():
            if name not in values:
                values[name] = tsfresh_backend.run_calculator(series, name, parameter_sets)
    columns = [np.empty((len(series), 0)), *(values[name] for name in calculators)]
    features = torch.from_numpy(np.hstack(columns)).float().nan_to_num(0, 0, 0)
    return features.reshape(batch_size, region_count, features.shape[-1]).to(windows.device)


def statistic_names(calculators: Calculators) -> list[str]:
    """Validate `calculators` and return tsfresh's column names, such as `c3__lag_7`.

    Args:
        calculators: As for `node_statistics`.

    Returns:
        One name per feature of `node_statistics`, in the same order.
    """
    names = []
    for name, settings in calculators.items():
        parameter_sets = _validate_parameters(name, settings)
        if name in VECTORIZED:
            names += [tsfresh_backend.format_column_name(name, params) for params in parameter_sets]
        else:
            names += tsfresh_backend.get_column_names(name, parameter_sets)
    return names


def _validate_parameters(name: str, settings: CalculatorParameters) -> list[Mapping[str, Any]]:
    parameter_sets = settings or [{}]
    require(
        isinstance(parameter_sets, Sequence)
        and all(isinstance(params, Mapping) for params in parameter_sets),
        f"The statistic {name} has the parameters {settings}; "
        "give null or a list of mappings, as in c3: [{lag: 7}].",
    )
    if name in VECTORIZED:
        expected = list(inspect.signature(VECTORIZED[name]).parameters)[1:]
        remedy = " and ".join(f"{key} as {PARAMETER_RULES[key][0]}" for key in expected) or "null"
        for params in parameter_sets:
            require(
                set(params) == set(expected)
                and all(PARAMETER_RULES[key][1](value) for key, value in params.items()),
                f"The statistic {name} has the parameters {dict(params)}; give {remedy}.",
            )
    return list(parameter_sets)


class _SeriesChunk:
    """Series (series, frames), with the intermediate results that calculators share."""

    def __init__(self, values: np.ndarray) -> None:
        self.values, self.frame_count = values, values.shape[1]

    @cached_property
    def centered(self) -> np.ndarray:
        return _subtract_mean(self.values)

    @cached_property
    def variance(self) -> np.ndarray:
        return np.vecdot(self.centered, self.centered) / self.frame_count

    @cached_property
    def changes(self) -> np.ndarray:
        return np.diff(self.values)


def _run_vectorized(
    series: np.ndarray, calculators: Mapping[str, list[Mapping[str, Any]]]
) -> dict[str, np.ndarray]:
    """Return each calculator's values, (series, parameter sets)."""
    values = {name: np.empty((len(series), len(sets))) for name, sets in calculators.items()}
    chunk_size = max(1, CHUNK_VALUE_COUNT // series.shape[1])
    for start in range(0, len(series), chunk_size):
        rows = slice(start, start + chunk_size)
        chunk = _SeriesChunk(series[rows])
        for name, parameter_sets in calculators.items():
            for column, parameters in enumerate(parameter_sets):
                values[name][rows, column] = VECTORIZED[name](chunk, **parameters)
    return values


# Each calculator below returns (series,).


def _compute_absolute_sum_of_changes(chunk: _SeriesChunk) -> np.ndarray:
    return np.abs(chunk.changes).sum(axis=1)


def _compute_benford_correlation(chunk: _SeriesChunk) -> np.ndarray:
    magnitudes = np.abs(chunk.values)
    scaled = magnitudes * DECIMAL_SCALES.take(magnitudes.view(np.int64) >> 52, mode="clip")
    bins = scaled.astype(np.int32).clip(0, 10) + 11 * np.arange(len(scaled))[:, None]
    counts = np.bincount(bins.ravel(), minlength=11 * len(scaled)).reshape(-1, 11)
    counts[:, 1] += counts[:, 10]  # 10 to 19 begin with 1
    observed = _subtract_mean(counts[:, 1:10])
    expected = _subtract_mean(np.log10(1 + 1 / np.arange(1, 10)))
    return np.vecdot(observed, expected) / (_compute_norm(observed) * _compute_norm(expected))


def _compute_c3(chunk: _SeriesChunk, lag: int) -> np.ndarray:
    term_count = max(0, chunk.frame_count - 2 * lag)
    first, second, third = (chunk.values[:, k * lag : k * lag + term_count] for k in range(3))
    return np.vecdot(first * second, third) / term_count


def _compute_cid_ce(chunk: _SeriesChunk, normalize: bool) -> np.ndarray:
    return _compute_norm(chunk.changes) / (_compute_std(chunk) if normalize else 1)


def _compute_longest_strike_above_mean(chunk: _SeriesChunk) -> np.ndarray:
    is_break = np.ones((len(chunk.values), chunk.frame_count + 1), bool)  # one ends each series
    np.less_equal(chunk.centered, 0, out=is_break[:, :-1])
    breaks = np.flatnonzero(is_break)
    first_breaks = breaks.searchsorted(np.arange(0, is_break.size, is_break.shape[1]))
    return np.maximum.reduceat(np.diff(breaks, prepend=-1), first_breaks) - 1


def _compute_variance(chunk: _SeriesChunk) -> np.ndarray:
    return chunk.variance


def _compute_std(chunk: _SeriesChunk) -> np.ndarray:
    return np.sqrt(chunk.variance)


def _compute_skewness(chunk: _SeriesChunk) -> np.ndarray:
    """Return the adjusted Fisher-Pearson coefficient."""
    frame_count, centered = chunk.frame_count, chunk.centered
    ratio = np.vecdot(np.square(centered), centered) / frame_count / chunk.variance**1.5
    return ratio * np.sqrt(frame_count * (frame_count - 1)) / max(0, frame_count - 2)


def _compute_quantile(chunk: _SeriesChunk, q: float) -> np.ndarray:
    # A full sort uses SIMD and is faster than the selection in np.quantile.
    ordered, position = np.sort(chunk.values), q * (chunk.frame_count - 1)
    lower, upper = ordered[:, int(position)], ordered[:, int(np.ceil(position))]
    return lower + (upper - lower) * (position % 1)


def _subtract_mean(values: np.ndarray) -> np.ndarray:
    return values - values.mean(axis=-1, keepdims=True)


def _compute_norm(vectors: np.ndarray) -> np.ndarray:
    return np.sqrt(np.vecdot(vectors, vectors))


VECTORIZED: dict[str, Callable[..., np.ndarray]] = {
    "absolute_sum_of_changes": _compute_absolute_sum_of_changes,
    "benford_correlation": _compute_benford_correlation,
    "c3": _compute_c3,
    "cid_ce": _compute_cid_ce,
    "longest_strike_above_mean": _compute_longest_strike_above_mean,
    "variance": _compute_variance,
    "standard_deviation": _compute_std,
    "skewness": _compute_skewness,
    "quantile": _compute_quantile,
}
PARAMETER_RULES: dict[str, tuple[str, Callable[[Any], bool]]] = {
    "lag": ("a non-negative integer", lambda lag: type(lag) is int and lag >= 0),
    "normalize": ("true or false", lambda normalize: normalize in (True, False)),
    "q": ("a number from 0 to 1", lambda q: isinstance(q, int | float) and 0 <= q <= 1),
}
