"""Adapter that runs tsfresh's calculators one series at a time. tsfresh is imported lazily."""

import difflib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from brain_decoding.errors import InputError, format_truncated_list, require

ParameterSets = Sequence[Mapping[str, Any]]


def format_column_name(name: str, parameters: Mapping[str, Any]) -> str:
    """Return tsfresh's column name for the calculator `name` with these `parameters`."""
    parts = (
        f'{key}_"{value}"' if isinstance(value, str) else f"{key}_{value}"
        for key, value in sorted(parameters.items())
    )
    return "__".join([name, *parts])


def get_column_names(name: str, parameter_sets: ParameterSets) -> list[str]:
    """Return the column names of the calculator `name` by running it on a synthetic series."""
    probe_series = np.random.default_rng(0).standard_normal(128)
    return list(_evaluate_calculator(_find_calculator(name), probe_series, parameter_sets))


def run_calculator(series: np.ndarray, name: str, parameter_sets: ParameterSets) -> np.ndarray:
    """Apply a tsfresh calculator to each series.

    Args:
        series: (series, frames).
        name: Name of the calculator.
        parameter_sets: Keyword arguments, one mapping per evaluation.

    Returns:
        (series, columns), in the order of `get_column_names`. Undefined values are NaN.
    """
    calculator, columns = _find_calculator(name), get_column_names(name, parameter_sets)
    values = np.empty((len(series), len(columns)))
    for row, row_series in enumerate(series):
        results = _evaluate_calculator(calculator, row_series, parameter_sets)
        values[row] = [results.get(column, np.nan) for column in columns]
    return values


def _find_calculator(name: str) -> Callable[..., Any]:
    from tsfresh.feature_extraction import feature_calculators

    members = vars(feature_calculators)
    calculators = {key: member for key, member in members.items() if hasattr(member, "fctype")}
    if name not in calculators:
        close_matches = difflib.get_close_matches(str(name), calculators, cutoff=0)
        raise InputError(
            f"The statistic {name} is not one of tsfresh's calculators; "
            f"the closest names are {format_truncated_list(close_matches)}."
        )
    require(
        not hasattr(calculators[name], "index_type"),
        f"The statistic {name} needs a datetime index, which frames do not have; remove it.",
    )
    return calculators[name]


def _evaluate_calculator(
    calculator: Any, series: np.ndarray, parameter_sets: ParameterSets
) -> dict[str, float]:
    import pandas as pd

    name = calculator.__name__
    data = pd.Series(series) if getattr(calculator, "input", None) == "pd.Series" else series
    try:
        with warnings.catch_warnings(action="ignore"):  # tsfresh warns for each undefined value
            if calculator.fctype == "combiner":
                pairs = calculator(data, param=parameter_sets)
                return {f"{name}__{key}": float(value) for key, value in pairs}
            return {
                format_column_name(name, params): float(calculator(data, **params))
                for params in parameter_sets
            }
    except Exception as error:  # tsfresh does not validate parameters and can raise any type
        raise InputError(
            f"The statistic {name} fails on {len(series)} frames with the parameters "
            f"{parameter_sets} ({type(error).__name__}: {error}); see the tsfresh documentation."
        ) from error
